"""The runs that this process holds: how many it takes, feeding their workflows, and handing them over."""

import asyncio
import contextvars
import queue
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from helix_dbos import metrics
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.cluster.recent import RecentSessions
from helix_dbos.runtime.cluster.slots import Slots
from helix_dbos.runtime.engine.functions import StepRecord, TakeStep
from helix_dbos.runtime.engine.queues import Queues
from helix_dbos.runtime.engine.workflows import Workflows
from helix_dbos.runtime.steps.runner import Replica, Runner
from helix_dbos.runtime.tasks import Background, logged
from helix_dbos.session.model import Session
from helix_dbos.store import ownership
from helix_dbos.store.ownership import Lease

T = TypeVar("T")

_REPORT_SECONDS = 0.02
_LATEST_REPORT_SECONDS = 1.5


class Worker:
    """Holds this process's runners, and decides whether there is room for another.

    Only root runs take slots, so a waiting parent never starves its children. The runs of an agent with `QueueLimits`
    take none either: its queue bounds them, and they never crowd out live chat.
    """

    def __init__(
        self,
        replica: Replica,
        agents: Mapping[str, LoadedAgent],
        workflows: Workflows,
        queues: Queues,
        recent: RecentSessions,
    ) -> None:
        self.id = replica.id
        self.held: dict[Lease, Runner] = {}
        self.started = False
        self.accepting = False
        self.slots = Slots(replica.settings.max_concurrent_runs)
        self.runs_wait = False
        """Whether any run is known to be waiting. A slot that comes free is then offered at once."""
        self.slots_awaited = False
        """Whether runs are waiting because every slot was taken. A new one then waits behind them."""
        self.lanes_waiting: set[str | None] = set()
        """The lanes that have used their share of the slots, and may have runs waiting. Their new runs wait too."""
        self.wake = asyncio.Event()
        """Set when there may be a run to dispatch."""
        self._replica = replica
        self._agents = agents
        self._workflows = workflows
        self._queues = queues
        self._recent = recent
        self._loop = asyncio.get_running_loop()
        self._tasks = Background()
        self._driven: set[Runner] = set()
        self._by_run: dict[tuple[str, str], Runner] = {}
        self._next_report = 0.0

    def reserve(self, lease: Lease, agent: LoadedAgent, lane: str | None, *, child: bool) -> Runner | None:
        """Make room for a run that is about to be committed, or return `None` if it has to wait its turn."""
        if agent.definition.queue is not None or not self.started or self._replica.winding_down.is_set():
            return None
        behind_others = self.slots_awaited or lane in self.lanes_waiting
        may_go_ahead = child or (self.accepting and not behind_others)
        return self.hold(lease, agent, lane, child=child) if may_go_ahead else None

    def hold(self, lease: Lease, agent: LoadedAgent, lane: str | None, *, child: bool) -> Runner | None:
        """Make a run's runner, unless it needs a slot and can have none."""
        if not child and agent.definition.queue is None and not self.slots.take(lease, lane):
            self.runs_wait, self.slots_awaited = True, self.slots_awaited or not self.slots.free
            return None
        runner = Runner(self._replica, lease, agent, self._forget)
        self.held[lease] = self._by_run[lease.session_id, lease.run_id] = runner
        metrics.ACTIVE_RUNS.record(1, {metrics.AGENT: agent.name})
        return runner

    def start(self, runner: Runner, *, child: bool, session: Session | None = None) -> None:
        """Give a runner its workflow. Without the `session` of a commit made here, it claims the run first."""
        if not runner.gone:
            if session is not None:
                runner.attach(session)
            runner.idle_since = time.monotonic()
            self._workflows.start_here(runner.lease, runner.agent.name, child=child)

    def agent_running(self, session_id: str, run_id: str) -> str | None:
        """The agent of a run, if this process is in the middle of it."""
        runner = self._by_run.get((session_id, run_id))
        return runner.agent.name if runner is not None and runner.running else None

    def _forget(self, runner: Runner, ended: Session | None) -> None:
        """Drop a runner. If its run has not ended and this process still owns it, `check_runs` releases it."""
        del self.held[runner.lease]
        if self._by_run.get(key := (runner.lease.session_id, runner.lease.run_id)) is runner:
            del self._by_run[key]
        self.slots.give_back(runner.lease)
        metrics.ACTIVE_RUNS.record(-1, {metrics.AGENT: runner.agent.name})
        if ended is not None and ended.status == "completed":
            self._recent.put(ended)
        if ended is None or self.runs_wait:
            self.wake.set()

    def holds(self, lease: Lease) -> bool:
        return lease in self.held

    def can_take(self, agent: str) -> bool:
        return self.accepting and agent in self._agents

    @contextmanager
    def steps(self, lease: Lease, agent: str, child: bool) -> Iterator[Iterator[TakeStep]]:
        """See `Driver`. This runs on the workflow's thread."""
        runner = self.held.get(lease)
        queued = runner is None
        if runner is None or runner in self._driven:
            runner = self._on_loop(partial(self._take_from_queue, lease, agent, child), contextvars.Context())
        if runner is None:
            yield iter(())
            return
        self._driven.add(runner)
        try:
            yield self._steps_of(runner, queued)
        finally:
            self._driven.discard(runner)
            with suppress(RuntimeError):  # The loop has closed.
                if not runner.gone:
                    self._loop.call_soon_threadsafe(runner.abandon)
                if queued:  # The queue has room once DBOS has recorded the workflow's end, in a moment.
                    wake_soon = partial(self._loop.call_later, 0.02, self._queues.wake, [agent])
                    self._loop.call_soon_threadsafe(wake_soon)

    def _steps_of(self, runner: Runner, queued: bool) -> Iterator[TakeStep]:
        shut_down = False

        def take() -> StepRecord:
            nonlocal shut_down
            record = self._on_loop(partial(self._step, runner, queued), runner.context)
            shut_down = record is None
            return record or StepRecord.released(runner.lease)

        while not (runner.gone or shut_down):
            yield take

    async def _step(self, runner: Runner, queued: bool) -> StepRecord:
        """Take a step. If it ends the run while other runs are streaming, wait a little before returning to DBOS.

        DBOS spends as much CPU on recording a workflow's end as we do on a hundred tokens, so ends that come together
        are spaced out. Only a queue waits for that record, so a queued run is not delayed.
        """
        record = await runner.step()
        if runner.gone and not queued and self.accepting and self._replica.flusher.streaming:
            now = self._loop.time()
            self._next_report = min(
                max(self._next_report + _REPORT_SECONDS, now), now + _LATEST_REPORT_SECONDS
            )
            await asyncio.sleep(self._next_report - now)
        return record

    def _on_loop(self, work: Callable[[], Coroutine[Any, Any, T]], context: contextvars.Context) -> T | None:
        """Wait for work on the event loop. `None` if the worker has shut down."""
        done: queue.SimpleQueue[T | None] = queue.SimpleQueue()

        def report(task: asyncio.Task[T]) -> None:
            done.put(None if task.cancelled() or task.exception() else task.result())

        try:
            self._loop.call_soon_threadsafe(
                lambda: self._tasks.spawn(work(), context=context).add_done_callback(report)
            )
        except RuntimeError:
            return None
        while not self._loop.is_closed():
            with suppress(queue.Empty):
                return done.get(timeout=2)
        return None

    async def _take_from_queue(self, lease: Lease, agent: str, child: bool) -> Runner | None:
        if lease in self.held:
            return None
        if self.can_take(agent) and (runner := self.hold(lease, self._agents[agent], None, child=child)):
            return runner
        await logged("hand a run back", ownership.release(self._replica.db, lease, None))
        return None

    async def check_runs(self) -> None:
        """Compare this process's runs with those that the database says it owns.

        Abandon those that it has lost, release those that it owns but does not hold, and pass on any stops.
        """
        db = self._replica.db
        expected = [runner for runner in self.held.values() if runner.expects_to_own]
        owned = await ownership.owned(db, self.id)
        for runner in expected:
            if runner.lease not in owned and runner.expects_to_own:
                runner.abandon()
        stalled = time.monotonic() - self._replica.settings.failover_after
        for runner in list(self.held.values()):
            if runner.idle_since is not None and runner.idle_since < stalled:
                runner.abandon()  # DBOS is backing off, or stuck on a dead connection. A new workflow will not be.
        for lease, stop in owned.items():
            if (held := self.held.get(lease)) is None:
                await ownership.release(db, lease, self.id, blameless=not self.accepting)
            elif stop is not None:
                held.request_stop(stop)

    async def drain(self, seconds: float) -> None:
        """Let runs go on for half the time, then let each finish its step, then give up what is left."""
        self.accepting = False
        try:
            await self._wait_until_empty(seconds / 2)
            self._replica.winding_down.set()
            await self._wait_until_empty(seconds / 2)
        finally:
            self._replica.winding_down.set()
            for runner in list(self.held.values()):
                runner.abandon()
        await self._tasks.close(patience=0.5)

    async def _wait_until_empty(self, seconds: float) -> None:
        deadline = self._loop.time() + seconds
        while self.held and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
