"""A run while this process holds it: taking it up, stepping it, and ending it however it goes."""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from helix_dbos.errors import (
    CommitStoppedError,
    HelixError,
    NotFoundError,
    RunSupersededError,
    StaleStateError,
    describe,
)
from helix_dbos.hooks import AgentFail, AgentPause
from helix_dbos.results import RunResult
from helix_dbos.runtime import tracing
from helix_dbos.runtime.agents import Known
from helix_dbos.runtime.calls.recorder import MustRunAgain, stage_held
from helix_dbos.runtime.features.local_child import prepare_to_stop_children
from helix_dbos.runtime.run.journal import Journal
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.steps import step
from helix_dbos.runtime.tasks import log_for, through_outages
from helix_dbos.session.commits import Commit, Ending
from helix_dbos.session.model import Session, Stop
from helix_dbos.session.planners.closing import failure_commit, stop_commit
from helix_dbos.store import ownership
from helix_dbos.store.loading import load_to_end
from helix_dbos.store.ownership import Lease
from helix_dbos.values.patches import Patch

if TYPE_CHECKING:
    from helix_dbos.runtime.cluster.worker import Worker

STEPS_PER_DBOS_STEP = 10
"""Recovery goes by our own commits and never replays DBOS's record, which costs as much as a whole step."""
MAX_FRUITLESS_CLAIMS = 10
_CLEAN_UP_SECONDS = 0.4
_LOST = (RunSupersededError, StaleStateError)


class Runner:
    """One epoch of one run. It is `gone` once the run has ended or is someone else's to go on with."""

    def __init__(self, worker: Worker, lease: Lease, known: Known, *, needs_slot: bool) -> None:
        self.lease = lease
        self.needs_slot = needs_slot
        self.has_slot = False
        self.has_workflow = False
        self.owned = False
        """The database is known to have made this process the owner."""
        self.gone = False
        self.idle_since: float | None = None
        """When it was last left waiting for DBOS."""
        self.context = contextvars.Context()
        self._worker = worker
        self._runtime = worker.runtime
        self._known = known
        self._log = log_for(lease.session_id, lease.run_id)
        self._scope: Scope | None = None
        self._span = tracing.Span()
        self._begun = False
        self._stop: Stop | None = None
        self._cancel_again_at = 0.0
        self._doomed: HelixError | None = None
        self._last_changes: Patch = []
        """What the commit of a stop or a failure did to the state."""
        self._working: asyncio.Task[object] | None = None

    @property
    def agent(self) -> str:
        return self._known.agent.name

    @property
    def running(self) -> bool:
        return self._scope is not None and self._scope.journal.open

    @property
    def settled(self) -> bool:
        """Whether the database should be naming this process as the run's owner right now."""
        journal = self._scope.journal if self._scope else None
        return self.owned and not self.gone and (journal is None or (journal.open and not journal.busy))

    def attach(self, session: Session) -> Scope:
        """Take up a session whose run this process owns."""
        runtime = self._runtime
        journal = Journal(runtime.db, runtime.settings.limits, session, self._worker.flusher, runtime.feed)
        self._scope, self.owned = Scope(runtime, self._known, journal), True
        self._stop = self._stop or session.stop
        runtime.feed.arrive(session.run_id, session.head)
        attributes = {
            "gen_ai.agent.name": session.agent,
            "gen_ai.conversation.id": session.id,
            "helix.run.id": session.run_id,
        }
        self._span = tracing.begin("invoke_agent", session.agent, attributes, content=False)
        return self._scope

    def request_stop(self, stop: Stop) -> None:
        """Called at each check until the run ends, since user code may swallow a cancellation."""
        self._stop = stop
        if self._working is not None and time.monotonic() > self._cancel_again_at:
            self._cancel_again_at = time.monotonic() + _CLEAN_UP_SECONDS
            self._working.cancel()

    def abandon(self) -> None:
        """Let go without writing anything more. Whoever takes the run over goes on from what is stored."""
        if not self.gone:
            self._leave(None)
            if self._working is not None:
                self._working.cancel()

    async def steps(self) -> bool:
        """Take one DBOS step's worth of agent steps, and return whether more are due. Never raises."""
        self.idle_since = None
        for _ in range(STEPS_PER_DBOS_STEP):
            await self._step()
            if self.gone:
                break
        self.idle_since = time.monotonic()
        return not self.gone

    async def _step(self) -> None:
        try:
            if self._runtime.winding_down and self._stop is None:
                self.abandon()
            if not self.gone and (ending := await self._step_or_end()):
                await self._finish(ending)
        except (*_LOST, NotFoundError):
            self._log.info("The run is no longer this process's")
            self.abandon()
        except asyncio.CancelledError:
            self.abandon()
        except Exception:
            self._log.exception("The run could not be ended, and is given up for a later try")
            await asyncio.sleep(self._runtime.settings.failover_after / 2)
            self.abandon()

    async def _step_or_end(self) -> Ending | None:
        if (scope := self._scope or await self._claim()) is None:
            raise RunSupersededError("Another process has the run.")
        try:
            return await self._interruptible(scope)
        except _LOST:
            raise
        except asyncio.CancelledError:
            if self.gone or self._stop is None:
                raise
            return await self._carry_out(scope, self._stop)
        except CommitStoppedError:
            stops = await through_outages(partial(ownership.owned, self._runtime.db, self._worker.id))
            if (stop := stops.get(self.lease)) is None:
                raise RunSupersededError("Another process has the run.") from None
            return await self._carry_out(scope, stop)
        except step.WritesRefused as refused:
            return await self._fail(scope, refused.error, refusal=refused.error)
        except MustRunAgain as again:
            return await self._fail(scope, again.error, rerun=again.call_id)
        except HelixError as error:
            return await self._fail(scope, error)
        except Exception as error:
            self._log.exception("The run failed unexpectedly")
            return await self._fail(scope, HelixError(f"The run failed unexpectedly: {describe(error)}"))

    async def _claim(self) -> Scope | None:
        db, session_id = self._runtime.db, self.lease.session_id
        active = self._worker.take_slot(self)
        claims = await through_outages(
            partial(ownership.claim, db, self.lease, self._worker.id, active=active)
        )
        if claims is None:
            return None
        self.owned = True
        if claims > MAX_FRUITLESS_CLAIMS:
            self._doomed = HelixError(
                f"The run lost its process {MAX_FRUITLESS_CLAIMS} times without making progress, so it may be "
                "what kills them. Find the cause in the logs, then retry."
            )
        session, damage = await through_outages(partial(load_to_end, db, session_id))
        self._doomed = damage or self._doomed
        ours = (session.run_id, session.epoch, session.owner) == (
            self.lease.run_id,
            self.lease.epoch,
            self._worker.id,
        )
        return self.attach(session) if ours and not self.gone else None

    async def _interruptible(self, scope: Scope) -> Ending | None:
        """The part of a step that a stop cuts short. The commit that ends a run is never cut."""
        if self._stop is not None:
            raise asyncio.CancelledError
        if self._doomed is not None:
            raise self._doomed
        task = self._working = asyncio.current_task()
        try:
            self._span.make_current()
            if not self._begun:
                if not self._worker.take_slot(self):
                    await self._worker.wait_for_slot(self)
                if scope.session.status == "queued":
                    activate = partial(
                        ownership.claim, self._runtime.db, self.lease, self._worker.id, active=True
                    )
                    if await through_outages(activate) is None:
                        raise RunSupersededError("An idle replica took the run while it waited here.")
                self._begun = True
                await step.begin(scope)
            return await step.take_step(scope)
        finally:
            self._working = None
            while task is not None and task.uncancel():
                pass

    async def _carry_out(self, scope: Scope, stop: Stop) -> Ending:
        await scope.journal.quiet()
        if scope.journal.ending is not None:  # The commit under way when the stop came ended the run.
            return scope.journal.ending
        text, replying = "".join(scope.text_so_far), scope.journal.replying
        if stop.kind == "abort":
            await self._stage_held(scope)

        def plan(refusal: HelixError | None) -> Commit:
            return stop_commit(
                scope.session, stop, refusal, replying=replying, text_so_far="" if refusal else text
            )

        return await self._end(scope, plan, abort=stop.kind == "abort")

    async def _fail(
        self, scope: Scope, error: HelixError, refusal: HelixError | None = None, rerun: str | None = None
    ) -> Ending:
        await scope.journal.quiet()
        if refusal is None:
            await self._stage_held(scope)

        def plan(late: HelixError | None) -> Commit:
            return failure_commit(
                scope.session, error, refusal or late, replying=scope.journal.replying, rerun=rerun
            )

        return await self._end(scope, plan, abort=True)

    async def _stage_held(self, scope: Scope) -> None:
        """A retry goes on from staging, and must not take a call that finished for one that was cut off."""
        try:
            await stage_held(scope)
        except _LOST:
            raise
        except HelixError as error:
            self._log.warning("A finished call's result is kept only in the history: %s", error)

    async def _end(self, scope: Scope, plan: Callable[[HelixError | None], Commit], *, abort: bool) -> Ending:
        """Commit an ending. If the step's writes stand in its way, commit it over the stored state."""
        stop_children = prepare_to_stop_children(self._runtime, scope.session, abort=abort)
        try:
            await scope.journal.commit(commit := plan(None))
        except _LOST:
            raise
        except HelixError as refusal:
            await scope.journal.commit(commit := plan(refusal))
        self._last_changes = commit.changes
        stop_children()
        assert scope.journal.ending is not None
        return scope.journal.ending

    async def _finish(self, ending: Ending) -> None:
        assert self._scope is not None
        scope, session = self._scope, self._scope.session
        result = RunResult(
            session_id=session.id,
            run_id=session.run_id,
            status=ending.status,
            text=step.reply_text(scope),
            output=ending.output,
            state=session.state,
            usage=session.progress.usage,
            pending=session.pending(),
            error=ending.error,
        )
        if ending.error is not None:
            self._log.warning("The run failed (%s): %s", ending.error.code, ending.error)
            self._span.fail(ending.error)
        else:
            self._log.debug("The run is %s", ending.status)
        if scope.agent.hooks is not None:
            await self._report(scope, result)
        self._span.set(
            {
                "gen_ai.usage.input_tokens": result.usage.input_tokens,
                "gen_ai.usage.output_tokens": result.usage.output_tokens,
            }
        )
        self._leave(result)
        if ending.status == "completed":
            self._runtime.recent.put(session)

    async def _report(self, scope: Scope, result: RunResult) -> None:
        """The run has ended, so these hooks can no longer fail it."""
        try:
            if result.error is not None:
                await scope.fire("on_agent_fail", AgentFail, error=result.error)
            elif result.status == "paused":
                await scope.fire("on_agent_pause", AgentPause, pending=result.pending)
            await step.announce_changes(scope, self._last_changes)
            await scope.announce_messages()
        except HelixError as error:
            self._log.error("%s", error, exc_info=error.__cause__)

    def _leave(self, result: RunResult | None) -> None:
        if self.gone:
            return
        self.gone = True
        self._span.end()
        if self._scope is not None:
            self._scope.journal.close()
            self._runtime.feed.leave(self.lease.run_id, self._scope.session.head, result)
        self._worker.drop(self, finished=result is not None)
