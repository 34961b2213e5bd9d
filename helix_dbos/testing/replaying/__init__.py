"""Replaying an exported session against today's agent. It all happens in memory, so nothing is stored or billed."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from helix_dbos.agent import Agent
from helix_dbos.errors import InvalidInputError
from helix_dbos.helix import Helix
from helix_dbos.testing.replaying.agents import Agents
from helix_dbos.testing.replaying.findings import Difference, Differs, cannot_replay
from helix_dbos.testing.replaying.recording import read_document
from helix_dbos.testing.replaying.sessions import SessionReplay

__all__ = ["Difference", "replay"]


async def replay(
    helix: Helix, document: Mapping[str, Any], agent: Agent[Any, Any] | str
) -> Difference | None:
    """Put a document from `export` through today's agent, and return the first difference, or `None`.

    The recorded replies and results are used, so no model, tool or hook is called. `helix` supplies the `deps`, and
    any agent that is given only by name.

    If nothing differs but something could not be checked, this raises a `HelixError` with the code
    `framework_replay_unsupported`.
    """
    if not isinstance(helix, Helix):
        raise InvalidInputError(f"replay() takes a Helix first, not a {type(helix).__name__}.")
    recording = read_document(document)
    unchecked: list[str] = []
    async with AsyncExitStack() as connections:
        agents = Agents(helix._catalog.agents, helix._settings.deps, connections)
        session = SessionReplay(recording, agents.root(agent), agents, unchecked)
        try:
            await session.run()
        except Differs as found:
            return found.difference
    if unchecked:
        raise cannot_replay(f"Nothing else differs, but {unchecked[0]}")
    if not session.requests:
        raise cannot_replay(
            f"Session '{recording.session_id}' has no reply of a model, so nothing was compared."
        )
    return None
