"""What the parts of one run share, and the contexts and hook events that they hand to user code."""

from __future__ import annotations

from collections.abc import Callable
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from helix_dbos.context import RunContext
from helix_dbos.errors import HelixError, describe
from helix_dbos.hooks import MessageStored
from helix_dbos.runtime.agents import Known
from helix_dbos.runtime.run.journal import Journal
from helix_dbos.runtime.tasks import call_user, log_for, must_propagate
from helix_dbos.session.model import Session
from helix_dbos.values.json import JsonObject, dumps, loads
from helix_dbos.values.state import StateDraft

if TYPE_CHECKING:
    from helix_dbos.runtime.wiring import Runtime

Context = TypeVar("Context", bound=RunContext)


def private(value: Any) -> Any:
    """A copy of stored JSON for user code, which must not be able to change what we hold."""
    return loads(dumps(value)) if isinstance(value, dict | list) else value


def context_of(
    kind: type[Context],
    runtime: Runtime,
    session: Session,
    known: Known,
    state: JsonObject | None = None,
    **fields: Any,
) -> Context:
    """Build a context or an event, with its own draft of `state` or of the stored state."""
    return kind(
        session_id=session.id,
        run_id=session.run_id,
        agent_name=session.agent,
        step=session.progress.step,
        user_id=session.user_id,
        context=MappingProxyType(private(session.context) if session.context else {}),
        deps=runtime.settings.deps,
        _draft=StateDraft(known.state, session.state if state is None else state),
        **fields,
    )


class Scope:
    """One run in this process."""

    def __init__(self, runtime: Runtime, known: Known, journal: Journal) -> None:
        self.runtime = runtime
        self.known = known
        self.agent = known.agent
        self.journal = journal
        self.session = journal.session
        self.session.shape = known.state
        self.log = log_for(self.session.id, self.session.run_id)
        self.text_so_far: list[str] = []
        """The deltas of the reply in progress, which an interrupt keeps."""
        messages = self.session.messages
        self._announced = len(messages)
        while self._announced and messages[self._announced - 1].run_id == self.session.run_id:
            self._announced -= 1
        self.recovered = any(message.role == "assistant" for message in messages[self._announced :])
        if self.recovered:
            self._announced = len(messages)

    def context(self, kind: type[Context], state: JsonObject | None = None, **fields: Any) -> Context:
        return context_of(kind, self.runtime, self.session, self.known, state, **fields)

    def hook(self, name: str) -> Callable[[Any], object] | None:
        return getattr(self.agent.hooks, name, None)

    async def call(self, what: str, function: Callable[..., Any], argument: object) -> Any:
        """Call user code whose failure fails the run."""
        try:
            return await call_user(function, argument)
        except BaseException as error:
            if must_propagate(error):
                raise
            raise HelixError(f"The {what} of agent '{self.agent.name}' raised {describe(error)}") from error

    async def fire(self, name: str, kind: type[Context], **fields: Any) -> Context | None:
        """Call a hook, if the agent has it, and return its event."""
        if (hook := self.hook(name)) is None:
            return None
        event = self.context(kind, **fields)
        await self.call(f"{name} hook", hook, event)
        return event

    async def announce_messages(self) -> None:
        """Call `on_message` for each message stored since it was last called."""
        while self.hook("on_message") and self._announced < len(self.session.messages):
            self._announced += 1
            await self.fire("on_message", MessageStored, message=self.session.messages[self._announced - 1])
