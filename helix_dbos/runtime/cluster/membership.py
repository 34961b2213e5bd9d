"""A worker's time among the replicas: joining DBOS, working, draining, and saying goodbye."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from helix_dbos.runtime.cluster.retention import Retention
from helix_dbos.runtime.cluster.sweep import Sweep
from helix_dbos.runtime.engine import functions, host
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.streams.flusher import Flusher
from helix_dbos.runtime.tasks import FAREWELL_SECONDS, Background, in_thread, logged, logger, uninterrupted

AWAITING_LAUNCH = "This process has configured DBOS, and executes no runs until it calls DBOS.launch()."
_LAUNCH_SECONDS = 5


class Membership:
    def __init__(
        self, settings: Settings, sweep: Sweep, flusher: Flusher, retention: Retention, background: Background
    ) -> None:
        self._settings = settings
        self._sweep = sweep
        self._worker, self._workflows, self._heartbeat = sweep.worker, sweep.workflows, sweep.heartbeat
        self._flusher = flusher
        self._retention = retention
        self._background = background

    async def join(self, stack: AsyncExitStack) -> None:
        """Work until `stack` closes: from now on, or from when the host has launched its own DBOS."""
        if await in_thread(host.awaits_launch):
            waiting = Background()
            waiting.spawn(self._work_once_launched(await stack.enter_async_context(AsyncExitStack())))
            stack.push_async_callback(waiting.close)
        else:
            await stack.enter_async_context(self._working())

    async def _work_once_launched(self, stack: AsyncExitStack) -> None:
        """A launch recovers the host's workflows at once. If they use Helix, it has to be open before that."""
        reminder = asyncio.get_running_loop().call_later(_LAUNCH_SECONDS, logger.warning, AWAITING_LAUNCH)
        try:
            while await in_thread(host.awaits_launch):
                await asyncio.sleep(0.05)
        finally:
            reminder.cancel()
        while True:
            await logged("join the host's DBOS", stack.enter_async_context(self._working()))
            if self._worker.started:
                return
            await asyncio.sleep(_LAUNCH_SECONDS)

    @asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        worker, sweep, tag = self._worker, self._sweep, self._workflows.tag
        queues = {
            self._workflows.queue_of(name): agent.definition.queue
            for name, agent in sweep.agents.items()
            if agent.definition.queue is not None
        }
        async with AsyncExitStack() as stack:
            functions.drivers.setdefault(tag, []).append(worker)
            stack.callback(functions.drivers[tag].remove, worker)

            async def attach() -> str:
                version = await in_thread(host.attach, self._settings, queues)
                stack.push_async_callback(host.leave, 4 * FAREWELL_SECONDS)
                return version

            self._heartbeat.version = await uninterrupted(self._background.spawn(attach()))
            stack.push_async_callback(self._hand_over)
            await self._heartbeat.beat(sweep.db)
            self._heartbeat.start()
            stack.push_async_callback(sweep.tasks.close)
            stack.push_async_callback(self._drain)
            worker.started = worker.accepting = True
            sweep.tasks.spawn(self._flusher.run())
            sweep.tasks.repeat("expire old rows", self._retention.expire, self._retention.interval)
            sweep.start()
            yield

    async def _drain(self) -> None:
        self._worker.accepting = False
        try:
            await in_thread(host.stop_dequeuing)
        finally:
            await self._worker.drain(self._settings.drain_timeout)

    async def _hand_over(self) -> None:
        """Release what is left, and say goodbye. If the database is away, the lapsing heartbeat says it instead."""
        await self._heartbeat.stop()

        async def farewell() -> None:
            await self._worker.check_runs()
            await self._heartbeat.beat(self._sweep.db, alive=False)

        await asyncio.wait(
            [self._background.spawn(logged("hand runs over", farewell()))], timeout=FAREWELL_SECONDS
        )
        await self._workflows.wait_for_ends(FAREWELL_SECONDS)
