"""A worker's life cycle: joining DBOS, starting its heartbeat and upkeep, draining, and handing its runs over."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from helix_dbos.errors import SetupError, TransportError, describe
from helix_dbos.runtime.cluster.heartbeat import Heartbeat
from helix_dbos.runtime.cluster.sweep import Sweep
from helix_dbos.runtime.cluster.worker import Worker
from helix_dbos.runtime.engine import functions, host
from helix_dbos.runtime.engine.queues import Queues
from helix_dbos.runtime.engine.workflows import Workflows
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.streams.flusher import Flusher
from helix_dbos.runtime.tasks import FAREWELL_SECONDS, Background, in_thread, logged, logger, uninterrupted
from helix_dbos.store.database import Database

AWAITING_LAUNCH = "This process has configured DBOS, and executes no runs until it calls DBOS.launch()."
_LAUNCH_SECONDS = 5


@dataclass(kw_only=True)
class Membership:
    settings: Settings
    db: Database
    worker: Worker
    workflows: Workflows
    queues: Queues
    heartbeat: Heartbeat
    sweep: Sweep
    flusher: Flusher
    background: Background

    async def join(self, stack: AsyncExitStack) -> None:
        """Work until `stack` closes: from now on, or from when the host has launched its own DBOS."""
        if await in_thread(host.awaits_launch):
            waiting = Background()
            waiting.spawn(self._work_once_launched(await stack.enter_async_context(AsyncExitStack())))
            stack.push_async_callback(waiting.close)
        else:
            await stack.enter_async_context(self._working())

    async def _work_once_launched(self, stack: AsyncExitStack) -> None:
        """Wait for the host's `DBOS.launch()`, and then start working.

        A launch recovers the host's workflows at once. They may use Helix, so Helix must be able to open first.
        """
        reminder = asyncio.get_running_loop().call_later(_LAUNCH_SECONDS, logger.warning, AWAITING_LAUNCH)
        try:
            while await in_thread(host.awaits_launch):
                await asyncio.sleep(0.05)
        finally:
            reminder.cancel()
        while True:
            await logged("join the host's DBOS", stack.enter_async_context(self._working()))
            if self.worker.started:
                return
            await asyncio.sleep(_LAUNCH_SECONDS)

    @asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        worker, tag, upkeep = self.worker, self.workflows.tag, Background()
        async with AsyncExitStack() as stack:
            functions.drivers.setdefault(tag, []).append(worker)
            stack.callback(functions.drivers[tag].remove, worker)

            async def attach() -> str:
                version = await in_thread(host.attach, self.settings)
                stack.push_async_callback(host.leave, 4 * FAREWELL_SECONDS)
                return version

            self.heartbeat.version = await uninterrupted(self.background.spawn(attach()))
            stack.push_async_callback(self._hand_over)
            await self.heartbeat.start()
            try:
                await self.queues.register(partitioned=not self.heartbeat.beside_first_release)
            except TransportError:
                raise
            except Exception as error:
                raise SetupError(f"DBOS could not register the agents' queues: {describe(error)}") from error
            stack.push_async_callback(upkeep.close)
            stack.push_async_callback(worker.drain, self.settings.drain_timeout)
            stack.callback(self.queues.close)
            worker.started = worker.accepting = True
            upkeep.spawn(self.flusher.run())
            self.sweep.start(upkeep)
            yield

    async def _hand_over(self) -> None:
        """Release the remaining runs and end the lease. If the database is down, the lease lapses by itself."""
        await self.heartbeat.stop()

        async def farewell() -> None:
            await self.worker.check_runs()
            await self.heartbeat.beat(self.db, alive=False)

        await asyncio.wait(
            [self.background.spawn(logged("hand runs over", farewell()))], timeout=FAREWELL_SECONDS
        )
        await self.workflows.wait_for_ends(FAREWELL_SECONDS)
