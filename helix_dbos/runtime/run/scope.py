"""What the parts of one run share."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from helix_dbos.errors import HelixError
from helix_dbos.limits import Usage
from helix_dbos.messages import Message
from helix_dbos.models import Model
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.run.journal import Journal
from helix_dbos.runtime.run.stages import CallInfo, Stages
from helix_dbos.runtime.run.user_code import Context, call_typed, context_of, copy_json
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import log_for, through_outages
from helix_dbos.session.commits import Commit
from helix_dbos.store import files
from helix_dbos.store.database import Database


class RunFailure(Exception):
    """Fails the whole run with `error`.

    It is not a `HelixError`, so the code that handles a failed call or a failed write does not catch it.

    `drop_writes` says that the open step's state writes caused the error, and must be discarded.
    `rerun` is the id of a call whose start mark is to be cleared, so that a later entry runs it again.
    """

    def __init__(self, error: HelixError, *, drop_writes: bool = False, rerun: str | None = None) -> None:
        super().__init__(error.message)
        self.error = error
        self.drop_writes = drop_writes
        self.rerun = rerun


class Scope:
    """What the parts of one run share in this process: its agent, session, journal and stages."""

    def __init__(
        self,
        agent: LoadedAgent,
        earlier_agents: Sequence[LoadedAgent],
        journal: Journal,
        db: Database,
        settings: Settings,
        winding_down: asyncio.Event,
    ) -> None:
        self.agent = agent
        self.earlier_agents = earlier_agents
        """The agents that had the session before a handoff."""
        self.journal = journal
        self.session = journal.session
        self.db = db
        self.settings = settings
        self.winding_down = winding_down
        """Set when shutdown is near, so that no new step or tool begins."""
        self.stages = Stages()
        self.log = log_for(self.session.id, self.session.run_id)
        self.text_so_far: list[str] = []
        """The deltas of the reply in progress, which an interrupt keeps."""
        self.sent_back: list[Message] = []
        """This step's replies that `screen_reply` rejected, each followed by its feedback. Only the model sees them."""

    def context(self, kind: type[Context], **fields: Any) -> Context:
        """Build a context for user code, with the session's committed state."""
        return context_of(
            kind, self.session, self.agent.state, self.settings.deps, self.session.state, **fields
        )

    def call_context(self, kind: type[Context], info: CallInfo, **fields: Any) -> Context:
        """Build a `CallContext` or a subclass of it, with the state that the call starts from."""
        call = info.call
        named = {"tool_call_id": call.tool_call_id, "tool_name": call.tool_name}
        fields = {**named, "arguments": copy_json(call.arguments), **fields}
        return context_of(kind, self.session, self.agent.state, self.settings.deps, info.state, **fields)

    async def call(self, what: str, function: Callable[..., Any], argument: object) -> Any:
        """Call user code whose failure fails the run. A typed error keeps its code."""
        try:
            return await call_typed(what, self.agent.name, function, argument)
        except HelixError as error:
            raise RunFailure(error) from error.__cause__

    def wrapped(self, model: Model) -> Model:
        """Apply this run's `wrap_model` stage to a model."""
        for wrap in self.stages.wrap_model:
            model = wrap(model)
        return model

    async def made_whole(self, messages: Sequence[Message], *, results: bool = True) -> list[Message]:
        """Put the files' bytes back into stored messages. With `results`, restore each large result too."""
        return await through_outages(
            partial(files.made_whole, self.db, self.session.id, messages, results=results)
        )

    def overrun(self, more: Usage | None = None) -> HelixError | None:
        """The error for a usage limit that the run has passed, or would pass if it used `more`."""
        for check in self.stages.check_usage:
            if error := check(self.journal.usage + more if more else self.journal.usage):
                return error
        return None

    async def before_retry(self, failure: HelixError) -> None:
        for stage in self.stages.before_retry if failure.retryable else ():
            await stage(failure)

    async def after_commit(self, commit: Commit) -> None:
        for stage in self.stages.after_commit:
            await stage(commit)

    def let_go(self) -> None:
        for stage in self.stages.let_go:
            stage()


Feature: TypeAlias = Callable[[Scope], None]
"""Adds its functions to a run's stages, if the run's agent uses it."""
