"""Storing the start marks and the outcomes of one step's calls, under the size rules."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from helix_dbos.errors import (
    CommitNotAppliedError,
    HelixError,
    MailboxFullError,
    RunSupersededError,
    StateSizeExceededError,
)
from helix_dbos.messages import ToolCall
from helix_dbos.runtime.run.scope import RunFailure, Scope
from helix_dbos.runtime.run.stages import CallInfo
from helix_dbos.session import outcomes, stream
from helix_dbos.session.effects.base import LooseEffect
from helix_dbos.session.model import StagedCall
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.planners.writes import folded_state
from helix_dbos.session.sizes import ALWAYS_FITS_BYTES, SizeCheck
from helix_dbos.session.stream import NewChunk
from helix_dbos.store.database import Queryable
from helix_dbos.store.writes import check_state_fits, measure_writes
from helix_dbos.values.patches import changed_keys


@dataclass(frozen=True, slots=True)
class Place:
    """Where an outcome belongs: its call, the call's parallel group, and whether someone approved it."""

    info: CallInfo
    group: int
    approved: bool


class Recorder:
    """Stores one step's start marks and outcomes. `outstanding` is how many of its calls have no result yet."""

    def __init__(self, scope: Scope, outstanding: int) -> None:
        self._scope = scope
        self._session = scope.session
        self._limits = scope.settings.limits
        self._outstanding = outstanding
        self._closed = False
        self._folding = asyncio.Lock()

    def close(self) -> None:
        """Drop whatever a cancelled tool still returns."""
        self._closed = True

    async def mark(self, call: ToolCall, chunks: Sequence[NewChunk] = ()) -> None:
        """Store one more start mark. Call this before the call has any effect."""
        await self._stage(call, StagedCall(starts=self._session.starts_of(call) + 1), chunks)

    async def record(self, place: Place, outcome: Outcome) -> Outcome:
        """Store an outcome or, if that is refused, a failure in its place. Returns the one that was kept."""
        call = place.info.call
        try:
            outcome = await self._shaped(place, outcome)
        except StateSizeExceededError as refusal:
            outcome = outcomes.too_large(call, refusal)
        except (HelixError, RunFailure) as failure:
            if not (isinstance(failure, RunFailure) and failure.rerun):
                self._keep_in_memory(place, outcomes.withheld(call))
            raise
        try:
            return await self._store(place, outcome)
        except StateSizeExceededError as refusal:
            return await self._store(place, outcomes.too_large(call, refusal))
        except MailboxFullError as refusal:
            return await self._store(place, outcomes.write_lost(call, refusal))
        except HelixError as error:
            if isinstance(error, CommitNotAppliedError) and place.approved:
                raise RunFailure(error, rerun=call.tool_call_id) from error
            if error.code == "state_store_rejected" and place.approved:
                return self._keep_in_memory(place, outcomes.write_lost(call, error))
            if not (self._closed or outcome.effects or outcome.wait):
                self._keep_in_memory(place, outcome)  # The run fails, but its history says what the tool did.
            raise

    async def commit_with(self, place: Place, outcome: Outcome, transaction: Queryable) -> Outcome:
        """Store an outcome in the tool's own transaction.

        If this raises, or returns a failure, nothing was stored and that transaction did not commit.
        """
        outcome = await self._shaped(place, outcome)
        return outcome if outcome.failed else await self._store(place, outcome, transaction)

    async def _shaped(self, place: Place, outcome: Outcome) -> Outcome:
        outcome = outcome.noting(self._session.questions.get(place.info.call.tool_call_id))
        for shape in self._scope.stages.shape_result:
            outcome = await shape(place.info, outcome)
        return outcome

    async def _store(self, place: Place, outcome: Outcome, transaction: Queryable | None = None) -> Outcome:
        session, call = self._session, place.info.call
        outcome = outcome.noting(session.questions.get(call.tool_call_id))
        staged = self._staged(place, outcome, final=transaction is not None)
        size = (
            len(measure_writes(session, call.tool_call_id, staged, self._limits)[1]) if staged.writes else 0
        )
        async with self._folding if place.approved and size else nullcontext():
            if place.approved and size:
                await self._check_folded(call, staged)
            if not (transaction or outcome.effects or outcome.wait) and self._may_skip_staging(size):
                return self._keep_in_memory(place, outcome)
            chunks = [] if outcome.wait else [stream.tool_end(session.progress.step, outcome.message)]
            await self._stage(call, staged, chunks, outcome.effects, transaction)
        self._outstanding -= not outcome.wait
        return outcome

    def _may_skip_staging(self, write_size: int) -> bool:
        """The last result need not be staged: the step's commit follows at once, and stores it as durably."""
        last = self._outstanding == 1
        return last and self._scope.stages.last_result_may_skip_staging and write_size < ALWAYS_FITS_BYTES

    def _staged(
        self, place: Place, outcome: Outcome, *, final: bool = False, stored: bool = True
    ) -> StagedCall:
        before = self._session.staged.get(place.info.call.tool_call_id, StagedCall())
        if before.wait is not None:  # Its writes were stored with the wait, and stay however that ends.
            return replace(before, result=outcome.message, wait=None, stored=stored)
        result = None if outcome.wait else outcome.message
        return StagedCall(before.starts, result, outcome.writes, place.group, final, stored, outcome.wait)

    def _keep_in_memory(self, place: Place, outcome: Outcome) -> Outcome:
        """Keep an outcome in memory, without staging it. The step's commit or `stage_held_results` stores it."""
        self._check_open()
        call_id = place.info.call.tool_call_id
        outcome = outcome.noting(self._session.questions.get(call_id))
        self._session.staged[call_id] = self._staged(place, outcome, stored=False)
        self._outstanding -= 1
        return outcome

    async def _check_folded(self, call: ToolCall, staged: StagedCall) -> None:
        """Raise if an approved call's writes would make the state too large, so that only this call fails.

        For any other call, the step's commit finds that out, and the whole run fails.
        """
        session = self._session
        state = folded_state(replace(session, staged=session.staged | {call.tool_call_id: staged}))
        check = SizeCheck("The state", "state", session.id, changed_keys(staged.writes), call.tool_call_id)
        await check_state_fits(self._scope.db, check, state, self._limits.max_state_bytes)

    async def _stage(
        self,
        call: ToolCall,
        staged: StagedCall,
        chunks: Sequence[NewChunk],
        effects: Sequence[LooseEffect] = (),
        through: Queryable | None = None,
    ) -> None:
        self._check_open()
        await self._scope.journal.stage(call.tool_call_id, staged, chunks, effects=effects, through=through)

    def _check_open(self) -> None:
        if self._closed:
            raise RunSupersededError("The step ended before this call did.")


async def stage_held_results(scope: Scope) -> None:
    """Stage the results that are only in memory, when the step's commit will not follow after all."""
    for call_id, staged in list(scope.session.staged.items()):
        if staged.result is not None and not staged.stored:
            chunks = [stream.tool_end(scope.session.progress.step, staged.result)]
            await scope.journal.stage(call_id, replace(staged, stored=True), chunks)
