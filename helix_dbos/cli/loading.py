"""Finding the agent that `FILE.py:AGENT` names."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from helix_dbos.agent import Agent
from helix_dbos.errors import InvalidInputError, SetupError, describe


def load_agent(target: str, model: str | None) -> Agent[Any, Any]:
    """Import `FILE.py:NAME` or `package.module:NAME`. The name may be left out if there is one agent."""
    source, _, name = target.rpartition(":") if ":" in target else (target, "", "")
    agents = {key: value for key, value in vars(_load(source)).items() if isinstance(value, Agent)}
    if not name and len(agents) == 1:
        [name] = agents
    if name in agents:
        return agents[name] if model is None else agents[name].override(model=model)
    if not agents:
        raise InvalidInputError(f"{source} has no Agent at its top level.")
    problem = f"{source} has no Agent named '{name}'" if name else f"{source} has several agents"
    raise InvalidInputError(f"{problem}. Choose one of: {', '.join(f'{source}:{key}' for key in agents)}")


def _load(source: str) -> ModuleType:
    path = Path(source)
    is_file = path.suffix == ".py" and path.is_file()
    if not is_file and (path.suffix == ".py" or not all(map(str.isidentifier, source.split(".")))):
        raise InvalidInputError(f"There is no Python file {source!r}. Name the agent as FILE.py:AGENT.")
    sys.path[:0] = [str(path.resolve().parent), str(Path.cwd())]
    try:
        return _import_file(path) if is_file else importlib.import_module(source)
    except Exception as error:
        raise SetupError(f"Could not import {source}: {describe(error)}{_location_of(error)}") from error


def _import_file(path: Path) -> ModuleType:
    # Under its own name, so that a neighbour which imports it gets the same agents.
    name = f"_agent_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _location_of(error: Exception) -> str:
    """The last line of the user's own code that the error passed through."""
    libraries = ("<", sys.prefix + "/lib", sys.base_prefix + "/lib", str(Path(__file__).parents[1]) + "/")
    own = [at for at in traceback.extract_tb(error.__traceback__) if not at.filename.startswith(libraries)]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
