"""Storing a call's outcome, under the size rules."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from helix_dbos.errors import CommitNotAppliedError, HelixError, RunSupersededError, StateSizeExceededError
from helix_dbos.messages import ToolCall
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.session import outcomes as rows
from helix_dbos.session import sizes
from helix_dbos.session.codec import message_body
from helix_dbos.session.model import Staged
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.planners.closing import folded_state
from helix_dbos.store.database import Executor
from helix_dbos.store.stream_log import Line
from helix_dbos.store.writes import measure_writes
from helix_dbos.values.patches import changed_keys


class MustRunAgain(Exception):
    """An approved call's result could not be stored. Its start mark is cleared, and a later entry runs it."""

    def __init__(self, error: HelixError, call_id: str) -> None:
        self.error = error
        self.call_id = call_id


@dataclass(frozen=True, slots=True)
class Slot:
    """Where an outcome belongs."""

    call: ToolCall
    wave: int
    approved: bool = False


class Recorder:
    """Stages the results of one step. `outstanding` is how many of its calls have none yet."""

    def __init__(self, scope: Scope, outstanding: int) -> None:
        self._scope = scope
        self._limits = scope.runtime.settings.limits
        self._outstanding = outstanding
        self._closed = False
        self._folding = asyncio.Lock()

    def close(self) -> None:
        """Drop whatever a cancelled tool still returns."""
        self._closed = True

    def starts(self, call: ToolCall) -> int:
        staged = self._scope.session.staged.get(call.tool_call_id)
        return staged.starts if staged else 0

    async def mark(self, call: ToolCall, lines: Sequence[Line] = ()) -> None:
        """Count a start, before the call has any effect."""
        await self._stage(call, Staged(starts=self.starts(call) + 1), lines)

    async def record(self, slot: Slot, outcome: Outcome) -> Outcome:
        """Store an outcome, or the failure that takes its place, and return which."""
        try:
            return await self._keep(slot, outcome)
        except StateSizeExceededError as refusal:
            return await self._keep(slot, refused(slot.call, refusal))
        except HelixError as error:
            if isinstance(error, CommitNotAppliedError) and slot.approved:
                raise MustRunAgain(error, slot.call.tool_call_id) from error
            if error.code == "state_store_rejected" and slot.approved:
                return self._hold(slot, rows.write_lost(slot.call, error))
            if not self._closed:
                self._hold(slot, outcome)  # The run fails, but its history says what the tool did.
            raise

    async def commit_with(self, slot: Slot, outcome: Outcome, transaction: Executor) -> Outcome:
        """Store an outcome in the tool's own transaction. If this raises, that transaction did not commit."""
        return await self._keep(slot, outcome, transaction)

    async def _keep(self, slot: Slot, outcome: Outcome, through: Executor | None = None) -> Outcome:
        session, call = self._scope.session, slot.call
        outcome = outcome.noting(session.questions.get(call.tool_call_id))
        staged = self._staged(slot, outcome, final=through is not None)
        if not outcome.failed:
            measured = sizes.Measured("The result", "step", session.id, (), call.tool_call_id)
            measured.check(len(message_body(outcome.row)), self._limits.max_message_bytes)
        size = (
            len(measure_writes(session, call.tool_call_id, staged, self._limits)[1]) if staged.writes else 0
        )
        async with self._folding if slot.approved and size else nullcontext():
            if slot.approved and size:
                await self._check_folded(call, staged)
            if self._rides_in_the_commit(size) and through is None:
                return self._hold(slot, outcome)
            await self._stage(call, staged, [rows.end_line(outcome.row, session.progress.step)], through)
        self._outstanding -= 1
        return outcome

    def _rides_in_the_commit(self, write_size: int) -> bool:
        """The last result need not be staged: the step's commit follows at once, and stores it as durably."""
        return (
            self._outstanding == 1
            and self._scope.agent.hooks is None
            and write_size < sizes.ALWAYS_FITS_BYTES
        )

    def _staged(self, slot: Slot, outcome: Outcome, *, final: bool = False, stored: bool = True) -> Staged:
        return Staged(self.starts(slot.call), outcome.row, outcome.writes, slot.wave, final, stored)

    def _hold(self, slot: Slot, outcome: Outcome) -> Outcome:
        self._check_open()
        session = self._scope.session
        outcome = outcome.noting(session.questions.get(slot.call.tool_call_id))
        session.staged[slot.call.tool_call_id] = self._staged(slot, outcome, stored=False)
        self._outstanding -= 1
        return outcome

    async def _check_folded(self, call: ToolCall, staged: Staged) -> None:
        """Someone approved this call, so a state too large for the step's commit fails it alone."""
        session = self._scope.session
        state = folded_state(replace(session, staged=session.staged | {call.tool_call_id: staged}))
        measured = sizes.Measured(
            "The state", "state", session.id, changed_keys(staged.writes), call.tool_call_id
        )
        await sizes.check_state(self._scope.runtime.db, measured, state, self._limits.max_state_bytes)

    async def _stage(
        self, call: ToolCall, staged: Staged, lines: Sequence[Line], through: Executor | None = None
    ) -> None:
        self._check_open()
        await self._scope.journal.stage(call.tool_call_id, staged, lines, through=through)

    def _check_open(self) -> None:
        if self._closed:
            raise RunSupersededError("The step ended before this call did.")


def refused(call: ToolCall, refusal: StateSizeExceededError) -> Outcome:
    """The failure that replaces a result or a write which is too large."""
    return (rows.result_too_large if refusal.operation == "step" else rows.write_rejected)(call, refusal)


async def stage_held(scope: Scope) -> None:
    """Stage the results that are only in hand, when the step's commit will not follow after all."""
    for call_id, staged in list(scope.session.staged.items()):
        if staged.result is not None and not staged.stored:
            lines = [rows.end_line(staged.result, scope.session.progress.step)]
            await scope.journal.stage(call_id, replace(staged, stored=True), lines)
