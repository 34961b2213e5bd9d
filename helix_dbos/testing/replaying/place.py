"""Where a replay stands in one session, and what user code is shown there."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from helix_dbos.context import RunContext
from helix_dbos.errors import HelixError
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.features.guards.chain import Chain
from helix_dbos.runtime.run.user_code import call_typed, context_of
from helix_dbos.session.model import Session
from helix_dbos.testing.replaying.findings import Difference, Differs, Kind
from helix_dbos.testing.replaying.recording import Recording


@dataclass(kw_only=True)
class Place:
    """A point in a replay. `session` is the recording as it stood just before the message being checked."""

    recording: Recording
    session: Session
    agent: LoadedAgent
    earlier_agents: list[LoadedAgent] = field(default_factory=list)
    deps: object
    unchecked: list[str]

    @property
    def guards(self) -> Chain:
        return Chain(self.agent, self.earlier_agents, self.session, self.deps)

    def differs(self, kind: Kind, detail: str) -> NoReturn:
        where = {"session_id": self.session.id, "agent": self.agent.name}
        raise Differs(Difference(kind=kind, **where, position=self.session.history.end, detail=detail))

    def cannot_check(self, why: str) -> None:
        """Note something that cannot be checked. The replay goes on, since it may still find a real difference."""
        where = f"message {self.session.history.end} of session '{self.session.id}'"
        self.unchecked.append(f"{where} cannot be checked. {why}")

    async def ask(self, kind: Kind, what: str, function: Callable[..., Any]) -> Any:
        """Call one of the agent's functions. It did not fail the recorded run, so its failure is a difference."""
        context = context_of(RunContext, self.session, self.agent.state, self.deps, self.session.state)
        try:
            return await call_typed(what, self.agent.name, function, context)
        except HelixError as error:
            self.differs(kind, error.message)
