"""A run while this process holds it: claiming it, taking its steps, and ending or abandoning it."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from helix_dbos.errors import CommitStoppedError, HelixError, NotFoundError, RunSupersededError, describe
from helix_dbos.results import RunResult, finish_reason_of
from helix_dbos.runtime import tracing
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.calls.executor import ToolExecutor
from helix_dbos.runtime.engine.functions import StepRecord
from helix_dbos.runtime.run.journal import Journal
from helix_dbos.runtime.run.scope import Feature, RunFailure, Scope
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.steps.endings import LOST, count_ending, fail_run, stop_run
from helix_dbos.runtime.steps.step import begin_run, take_step
from helix_dbos.runtime.streams.feed import Feed
from helix_dbos.runtime.streams.flusher import Flusher
from helix_dbos.runtime.tasks import log_for, through_outages
from helix_dbos.session.formats import NewerSessionError
from helix_dbos.session.model import Session, Stop
from helix_dbos.store import loading, ownership
from helix_dbos.store.database import Database
from helix_dbos.store.ownership import Lease

MAX_FRUITLESS_CLAIMS = 10
"""A run fails once it has been claimed more often than this without a commit in between."""
_CLEAN_UP_SECONDS = 0.4
"""How long cancelled user code gets to clean up before a stop cancels it again."""


@dataclass(frozen=True, kw_only=True)
class Replica:
    """What all the runs of one worker have in common. `id` is what the database calls their owner."""

    id: str
    db: Database
    settings: Settings
    feed: Feed
    flusher: Flusher
    agents: Mapping[str, LoadedAgent]
    features: list[Feature] = field(default_factory=list)
    executors: list[ToolExecutor[Any]] = field(default_factory=list)
    winding_down: asyncio.Event = field(default_factory=asyncio.Event)


class Runner:
    """Executes one epoch of one run.

    `gone` becomes true when the run ends, or when this process gives it up. `on_gone` is then called. It gets the
    session if the run has ended, and otherwise `None`.
    """

    def __init__(
        self,
        replica: Replica,
        lease: Lease,
        agent: LoadedAgent,
        on_gone: Callable[["Runner", Session | None], None],
    ) -> None:
        self.lease = lease
        self.agent = agent
        self.gone = False
        self.idle_since: float | None = None
        """When it began to wait for DBOS to ask for its next step. `None` during a step."""
        self.context = contextvars.Context()
        self._replica = replica
        self._on_gone = on_gone
        self._log = log_for(lease.session_id, lease.run_id)
        self._owned = False  # Whether the database is known to have made this process the owner.
        self._scope: Scope | None = None
        self._span = tracing.Span()
        self._begun = False
        self._stop: Stop | None = None
        self._cancel_again_at = 0.0
        self._setup_error: HelixError | None = (
            None  # Found while setting the run up. The next step fails with it.
        )
        self._working: asyncio.Task[object] | None = None

    @property
    def running(self) -> bool:
        return self._scope is not None and self._scope.journal.open

    @property
    def expects_to_own(self) -> bool:
        """Whether the database should be naming this process as the run's owner right now."""
        journal = self._scope.journal if self._scope else None
        return self._owned and not self.gone and (journal is None or (journal.open and not journal.busy))

    def attach(self, session: Session) -> Scope:
        """Prepare to execute a session's run, which this process already owns."""
        replica = self._replica
        journal = Journal(replica.db, replica.settings.limits, session, replica.flusher, replica.feed)
        scope = self._enter_scope(journal)
        self._owned, self._stop = True, self._stop or session.stop
        replica.feed.arrive(session.run_id, session.head)
        attributes = {
            "gen_ai.agent.name": session.agent,
            "gen_ai.conversation.id": session.id,
            "helix.run.id": session.run_id,
        }
        self._span = tracing.begin("invoke_agent", session.agent, attributes, content=False)
        return scope

    def _enter_scope(self, journal: Journal) -> Scope:
        """Build the scope for the session's active agent.

        The run is already committed, so a problem is not raised here. It is kept, and the next step fails the run.
        """
        replica, session = self._replica, journal.session
        if (agent := replica.agents.get(session.active_agent)) is None:
            agent, self._setup_error = self.agent, self._setup_error or _no_such_agent(session)
        # After a handoff to an agent with no state_type, the state must still fit the type of the session's own agent.
        session.shape = (agent if agent.definition.state_type else self.agent).state
        session.state_checked &= agent is self.agent and self._scope is None
        self._begun = False
        earlier = [replica.agents[name] for name in session.earlier_agents if name in replica.agents]
        scope = self._scope = Scope(
            agent, earlier, journal, replica.db, replica.settings, replica.winding_down
        )
        try:
            for plug_in in replica.features:
                plug_in(scope)
        except Exception as error:
            self._log.exception("A feature could not be plugged in")
            self._setup_error = self._setup_error or HelixError(
                f"The run could not be set up: {describe(error)}"
            )
        return scope

    def request_stop(self, stop: Stop) -> None:
        """Cancel the current step. The worker repeats this until the run ends, as user code may swallow it."""
        self._stop = stop
        if self._working is not None and time.monotonic() > self._cancel_again_at:
            self._cancel_again_at = time.monotonic() + _CLEAN_UP_SECONDS
            self._working.cancel()

    def abandon(self) -> None:
        """Give the run up without writing anything more. Whoever takes the run over goes on from what is stored."""
        if not self.gone:
            self._leave(None)
            if self._working is not None:
                self._working.cancel()

    async def step(self) -> StepRecord:
        """Take one step or end the run, and return the record for DBOS. Never raises."""
        self.idle_since = None
        before = self._scope.session.checkpoint_id if self._scope else None
        try:
            if self._replica.winding_down.is_set() and self._stop is None:
                self.abandon()
            if not self.gone:
                await self._step(self._scope or await self._claim())
        except (*LOST, NotFoundError, NewerSessionError):
            self._log.info("The run is no longer this process's")
            self.abandon()
        except asyncio.CancelledError:
            self.abandon()
        except Exception:
            self._log.exception("The run could not be ended, and is given up for a later try")
            await asyncio.sleep(self._replica.settings.failover_after / 2)
            self.abandon()
        self.idle_since = time.monotonic()
        return self._record(before)

    def _record(self, checkpoint_before: str | None) -> StepRecord:
        if self._scope is None:
            return StepRecord.released(self.lease)
        session = self._scope.session
        checkpoint = None if session.checkpoint_id == checkpoint_before else session.checkpoint_id
        status = "released" if self.gone and session.running else session.status
        return StepRecord(session.id, session.progress.step, checkpoint, status)

    async def _claim(self) -> Scope:
        db, lease, owner = self._replica.db, self.lease, self._replica.id
        if (claims := await through_outages(partial(ownership.claim, db, lease, owner))) is None:
            raise RunSupersededError("Another process has the run.")
        self._owned = True
        read = partial(loading.load_or_salvage, db, lease.session_id, loading.FOR_A_RUN)
        session, self._setup_error = await through_outages(read)
        # A run that is claimed only to be stopped keeps what its last process had streamed.
        text = await through_outages(partial(loading.unfinished_text, db, session)) if session.stop else ""
        if self.gone or (session.run_id, session.epoch, session.owner) != (lease.run_id, lease.epoch, owner):
            raise RunSupersededError("Another process has the run.")
        if claims > MAX_FRUITLESS_CLAIMS and self._setup_error is None:
            self._setup_error = HelixError(
                f"The run lost its process {MAX_FRUITLESS_CLAIMS} times without making progress, so it may be "
                "what kills them. Find the cause in the logs, then retry."
            )
        scope = self.attach(session)
        scope.text_so_far.append(text)
        return scope

    async def _step(self, scope: Scope) -> None:
        try:
            await self._work(scope)
        except LOST:
            raise
        except asyncio.CancelledError:
            if self.gone or self._stop is None:
                raise
            await stop_run(scope, self._stop)
        except CommitStoppedError:
            stops = await through_outages(partial(ownership.owned, self._replica.db, self._replica.id))
            if (stop := stops.get(self.lease)) is None:
                raise RunSupersededError("Another process has the run.") from None
            await stop_run(scope, stop)
        except RunFailure as failure:
            await fail_run(scope, failure)
        except HelixError as error:
            await fail_run(scope, RunFailure(error))
        except Exception as error:
            self._log.exception("The run failed unexpectedly")
            await fail_run(scope, RunFailure(HelixError(f"The run failed unexpectedly: {describe(error)}")))
        if not scope.session.running:
            await self._finish(scope)
        elif scope.session.active_agent != scope.agent.name and not self.gone:
            scope.let_go()
            self._enter_scope(scope.journal)

    async def _work(self, scope: Scope) -> None:
        """The part of a step that a stop cancels. Committing a stop or a failure happens outside it, uncancelled."""
        if self._stop is not None:
            raise asyncio.CancelledError
        if self._setup_error is not None:
            raise self._setup_error
        task = self._working = asyncio.current_task()
        try:
            self._span.make_current()
            if not self._begun:
                self._begun = True
                await begin_run(scope)
            await take_step(scope, self._replica.executors)
        finally:
            self._working = None
            while task is not None and task.uncancel():
                pass

    async def _finish(self, scope: Scope) -> None:
        session, commit = scope.session, scope.journal.last_commit
        assert commit is not None and commit.ending is not None
        result = RunResult(
            session_id=session.id,
            run_id=session.run_id,
            status=commit.ending.status,
            text=session.history.latest_text(),
            output=commit.ending.output,
            state=session.state,
            usage=session.progress.usage,
            pending=session.pending(),
            error=commit.ending.error,
            finish_reason=finish_reason_of(session.history.latest_reply_message()),
        )
        if result.error is not None:
            self._log.warning("The run failed (%s): %s", result.error.code, result.error)
            self._span.fail(result.error)
        else:
            self._log.debug("The run is %s", result.status)
        try:
            for stage in scope.stages.after_run:
                await stage(result, commit)
        except (HelixError, RunFailure) as failure:
            self._log.error("%s", failure, exc_info=failure.__cause__)
        self._span.used(result.usage)
        count_ending(session.agent, commit.ending)
        self._leave(result)

    def _leave(self, result: RunResult | None) -> None:
        if self.gone:
            return
        self.gone = True
        self._span.end()
        if self._scope is not None:
            self._scope.journal.close()
            self._scope.let_go()
            self._scope.session.spares.clear()
            self._replica.feed.leave(self.lease.run_id, self._scope.session.head, result)
        self._on_gone(self, self._scope.session if self._scope and result else None)


def _no_such_agent(session: Session) -> HelixError:
    return NotFoundError(
        f"The session was handed to agent '{session.active_agent}', which is not defined here. "
        "Pass it to Helix(agents=[...]), and then retry."
    )
