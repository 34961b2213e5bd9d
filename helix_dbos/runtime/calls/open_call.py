"""One call of the open step, with the things that any executor may do to it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from helix_dbos.context import Approval
from helix_dbos.results import PendingKind
from helix_dbos.runtime.calls.recorder import Place, Recorder
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.run.stages import CallInfo
from helix_dbos.runtime.tasks import must_propagate
from helix_dbos.session import outcomes
from helix_dbos.session.ids import call_secret
from helix_dbos.session.model import Question
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.stream import NewChunk
from helix_dbos.values.json import JsonObject

T = TypeVar("T")


class OpenCall:
    """A call that has no result yet, as its executor sees it.

    `marked` says that this process has just stored the call's first start mark, in the reply's commit.
    """

    def __init__(self, scope: Scope, recorder: Recorder, info: CallInfo, group: int, *, marked: bool) -> None:
        self.scope = scope
        self.recorder = recorder
        self.info = info
        self.call = info.call
        self.question = scope.session.questions.get(info.call.tool_call_id)
        answer = self.question and self.question.answer
        self.approval = Approval(answer.by, answer.at) if answer and answer.kind == "approved" else None
        self.place = Place(info, group, approved=self.approval is not None)
        self._marked = marked

    @property
    def earlier_starts(self) -> int:
        """How often the call has been started. A mark that was just stored with the reply does not count yet."""
        return 0 if self._marked else self.scope.session.starts_of(self.call)

    async def mark(self, chunks: Sequence[NewChunk] = ()) -> None:
        """Store that the call begins. Do this before anything that must not happen twice unnoticed."""
        if not self._marked:
            await self.recorder.mark(self.call, chunks)
        self._marked = False

    def secret(self, purpose: str) -> str:
        """An id that cannot be guessed, and is the same each time that this call runs."""
        session = self.scope.session
        return call_secret(purpose, session.id, session.history.last, self.call.tool_call_id)

    def ask(
        self, kind: PendingKind, timeout: float | None, result_schema: JsonObject | None = None
    ) -> Question:
        now = datetime.now(UTC)
        return Question(
            call_id=self.call.tool_call_id,
            kind=kind,
            tool_name=self.call.tool_name,
            arguments=self.call.arguments,
            created_at=now,
            expires_at=now + timedelta(seconds=timeout) if timeout else None,
            result_schema=result_schema,
        )

    async def attempt(self, work: Callable[[], Awaitable[T]], timeout: float | None = None) -> T | Outcome:
        """Run user code. If that raises or takes too long, return the call's failed outcome."""
        clock = asyncio.timeout(timeout)
        try:
            async with clock:
                return await work()
        except BaseException as error:
            if must_propagate(error):
                raise
            if timeout is not None and clock.expired():
                return outcomes.timed_out(self.call, timeout)
            self.scope.log.info("Tool '%s' failed", self.call.tool_name, exc_info=error)
            return outcomes.raised(self.call, error)
