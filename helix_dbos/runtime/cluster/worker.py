"""The runs that this process holds: how many, their workflows' threads, and handing them over."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import time
from collections import deque
from collections.abc import Callable, Coroutine, Set
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from helix_dbos.runtime.agents import Known
from helix_dbos.runtime.engine import workflow
from helix_dbos.runtime.run.journal import Flusher
from helix_dbos.runtime.steps.runner import Runner
from helix_dbos.runtime.tasks import Background, logged, threads
from helix_dbos.session.model import Session, new_id
from helix_dbos.store import ownership
from helix_dbos.store.ownership import Lease

if TYPE_CHECKING:
    from helix_dbos.runtime.wiring import Runtime

T = TypeVar("T")

_REPORT_SECONDS = 0.02
_LATEST_REPORT_SECONDS = 1.5


class Worker:
    """Only root runs take slots, so a waiting parent never starves its children.

    Nor do the runs of an agent with `QueueLimits`: its queue bounds them, and they never crowd out live chat.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.id = new_id()
        self.flusher = Flusher(runtime.db, self.id)
        self.held: dict[Lease, Runner] = {}
        self.accepting = True
        self.on_room: Callable[[str], None] = lambda agent: None
        """Told when a run from an agent's queue has left."""
        self._loop = asyncio.get_running_loop()
        self._steps = Background()
        self.free_slots = runtime.settings.max_concurrent_runs
        self._waiting: deque[tuple[Runner, asyncio.Future[None]]] = deque()
        self._next_report = 0.0
        self._workflows: set[str] = set()
        self._agents: dict[tuple[str, str], Runner] = {}

    def reserve(self, lease: Lease, known: Known, *, child: bool) -> Runner | None:
        """Make room for a run that is about to be committed, or return `None` if it has to queue."""
        if (
            known.agent.queue is not None
            or self.runtime.winding_down
            or not (child or (self.accepting and self.free_slots))
        ):
            return None
        runner = self._hold(lease, known, child)
        self.take_slot(runner)
        return runner

    def begin(self, runner: Runner, session: Session) -> None:
        """Start a reserved run, whose commit has landed. DBOS retries for ever, so nothing waits on it here."""
        if not runner.gone:
            runner.attach(session)
            runner.idle_since = time.monotonic()
            self.start_workflow(runner.lease, session.agent, child=session.parent is not None)

    def start_workflow(self, lease: Lease, agent: str, *, child: bool) -> None:
        name = workflow.workflow_id(self.runtime.tag, lease.run_id, lease.epoch)
        self._workflows.add(name)

        def run() -> None:
            try:
                contextvars.Context().run(workflow.run_here, self.runtime.tag, lease, agent, child)
            finally:
                self._workflows.discard(name)

        threads.start(run)

    def _hold(self, lease: Lease, known: Known, child: bool) -> Runner:
        runner = Runner(self, lease, known, needs_slot=not child and known.agent.queue is None)
        self.held[lease] = self._agents[lease.session_id, lease.run_id] = runner
        return runner

    def agent_running(self, session_id: str, run_id: str) -> str | None:
        """The agent of a run, if this process is in the middle of it."""
        runner = self._agents.get((session_id, run_id))
        return runner.agent if runner is not None and runner.running else None

    def take_slot(self, runner: Runner) -> bool:
        """Whether a run may go ahead now."""
        if runner.needs_slot and not runner.has_slot and self.free_slots:
            self.free_slots -= 1
            runner.has_slot = True
        return runner.has_slot or not runner.needs_slot

    async def wait_for_slot(self, runner: Runner) -> None:
        turn = self._loop.create_future()
        self._waiting.append((runner, turn))
        await turn

    def drop(self, runner: Runner, *, finished: bool) -> None:
        """Forget a run. If it is unfinished and still ours, the next check releases it."""
        del self.held[runner.lease]
        if self._agents.get(key := (runner.lease.session_id, runner.lease.run_id)) is runner:
            del self._agents[key]
        self.free_slots += runner.has_slot
        while self._waiting and self.free_slots:
            waiter, turn = self._waiting.popleft()
            if not turn.done() and not waiter.gone:
                self.take_slot(waiter)
                turn.set_result(None)
        if not finished:
            self.runtime.wake_worker()

    def fitness(self, lease: Lease, agent: str) -> tuple[bool, bool]:
        return lease in self.held, self.accepting and agent in self.runtime.known

    def drive(
        self, lease: Lease, agent: str, child: bool, step: Callable[[Callable[[], bool]], bool]
    ) -> None:
        """The workflow's body, on its thread."""
        runner = self.held.get(lease)
        queued = runner is None
        if runner is None or runner.has_workflow:
            runner = self._on_loop(partial(self._take_up, lease, agent, child), contextvars.Context())
        if runner is None:
            return
        runner.has_workflow = True
        try:
            while step(lambda: bool(self._on_loop(partial(self._steps_of, runner, queued), runner.context))):
                pass
        finally:
            with suppress(RuntimeError):  # The loop has closed.
                if not runner.gone:
                    self._loop.call_soon_threadsafe(runner.abandon)
                if queued:
                    self._loop.call_soon_threadsafe(self.on_room, agent)

    async def _steps_of(self, runner: Runner, queued: bool) -> bool:
        """Take a DBOS step's worth. While others stream, runs that end together are reported to DBOS in turn.

        Its record of an end costs as much CPU as a hundred tokens, and only a queue waits for it.
        """
        more = await runner.steps()
        if not (more or queued) and self.accepting and self.flusher.streaming:
            now = self._loop.time()
            self._next_report = min(
                max(self._next_report + _REPORT_SECONDS, now), now + _LATEST_REPORT_SECONDS
            )
            await asyncio.sleep(self._next_report - now)
        return more

    def _on_loop(self, work: Callable[[], Coroutine[Any, Any, T]], context: contextvars.Context) -> T | None:
        """Wait for work on the event loop. `None` if the worker has shut down."""
        done: concurrent.futures.Future[T | None] = concurrent.futures.Future()

        def report(task: asyncio.Task[T]) -> None:
            done.set_result(None if task.cancelled() or task.exception() else task.result())

        try:
            self._loop.call_soon_threadsafe(
                lambda: self._steps.spawn(work(), context=context).add_done_callback(report)
            )
        except RuntimeError:
            return None
        while not self._loop.is_closed():
            with suppress(TimeoutError):
                return done.result(timeout=2)
        return None

    async def _take_up(self, lease: Lease, agent: str, child: bool) -> Runner | None:
        known = self.runtime.known.get(agent)
        if lease in self.held:
            return None
        if known is None or not self.accepting:
            await logged("hand a run back", ownership.release(self.runtime.db, lease, None))
            return None
        return self._hold(lease, known, child)

    async def check_runs(self) -> None:
        """Set what this process holds against what the database says it owns."""
        settled = [runner for runner in self.held.values() if runner.settled]
        owned = await ownership.owned(self.runtime.db, self.id)
        for runner in settled:
            if runner.lease not in owned and runner.settled:
                runner.abandon()
        stalled = time.monotonic() - self.runtime.settings.failover_after
        for lease, stop in owned.items():
            if (held := self.held.get(lease)) is None:
                await ownership.release(self.runtime.db, lease, self.id, blameless=not self.accepting)
            elif held.idle_since is not None and held.idle_since < stalled:
                held.abandon()  # DBOS is backing off, or stuck on a dead connection. A new workflow will not be.
            elif stop is not None:
                held.request_stop(stop)

    async def wait_for_workflows(self, names: Set[str] | None, seconds: float) -> None:
        """Give DBOS time to record the ends of workflows that were started here: some, or all."""
        deadline = self._loop.time() + seconds
        while (
            self._workflows if names is None else names & self._workflows.copy()
        ) and self._loop.time() < deadline:
            await asyncio.sleep(0.005)

    async def drain(self, seconds: float) -> None:
        """Let runs go on for half the time, then let each finish its step, then give up what is left."""
        self.accepting = False
        for runner, _ in list(self._waiting):
            runner.abandon()
        try:
            await self._wait_until_empty(seconds / 2)
            self.runtime.winding_down = True
            await self._wait_until_empty(seconds / 2)
        finally:
            self.runtime.winding_down = True
            for runner in list(self.held.values()):
                runner.abandon()
        await self._steps.close(patience=0.5)

    async def _wait_until_empty(self, seconds: float) -> None:
        deadline = self._loop.time() + seconds
        while self.held and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
