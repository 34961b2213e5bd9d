"""Tools for testing agents: a scripted model, replays, a connection-cutting proxy and `helix_database_url`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from helix_dbos.testing.proxy import CuttingProxy
    from helix_dbos.testing.replaying import Difference, replay
    from helix_dbos.testing.scripted import Call, Reply, ScriptedModel

__all__ = ["Call", "CuttingProxy", "Difference", "Reply", "ScriptedModel", "replay"]
_MODULES = {"CuttingProxy": ".proxy", "Difference": ".replaying", "replay": ".replaying"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # pytest imports this package for its plugin in every run, needed or not.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES.get(name, ".scripted"), __name__), name)
