"""One open `Helix`: its parts, wired together, and the order in which they start and stop."""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from helix_dbos.runtime.agents import Catalog, Known
from helix_dbos.runtime.cluster import retention
from helix_dbos.runtime.cluster.heartbeat import Heartbeat
from helix_dbos.runtime.cluster.recent import Recent
from helix_dbos.runtime.cluster.sweep import Sweep
from helix_dbos.runtime.cluster.worker import Worker
from helix_dbos.runtime.engine import host as dbos_host
from helix_dbos.runtime.engine import workflow
from helix_dbos.runtime.features.companions import companion_tools
from helix_dbos.runtime.service.answers import Answers
from helix_dbos.runtime.service.entries import Entries
from helix_dbos.runtime.service.reads import Reads
from helix_dbos.runtime.service.stops import Stops
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.streams.feed import Feed
from helix_dbos.runtime.tasks import Background, in_thread, logged, logger, uninterrupted
from helix_dbos.store import ownership
from helix_dbos.store.database import Database
from helix_dbos.store.preflight import preflight

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession

AWAITING_LAUNCH = "This process has configured DBOS, and executes no runs until it calls DBOS.launch()."
_LAUNCH_SECONDS = 5
_FAREWELL_SECONDS = 3


class Runtime:
    """Use `open_runtime`. `worker` is `None` in a process that executes no runs."""

    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self.settings = settings
        self.catalog = catalog
        self.loop = asyncio.get_running_loop()
        self.known = {name: Known(agent, companion_tools(agent)) for name, agent in catalog.agents.items()}
        self.db = Database(
            settings.conninfo, settings.schema, size=settings.pool_size, timeout=settings.database_timeout
        )
        self.feed = Feed(self.db)
        self.recent = Recent()
        self.errands = Background()
        """Short tasks that should outlive the caller who began them."""
        self.child_stops: WeakValueDictionary[str, asyncio.Task[None]] = WeakValueDictionary()
        """The errands that are stopping children, by the child's id."""
        self.entries = Entries(self)
        self.answers = Answers(self)
        self.stops = Stops(self)
        self.reads = Reads(self)
        self.tag = ""
        self.worker: Worker | None = None
        self.heartbeat: Heartbeat | None = None
        self.wake_worker: Callable[[], None] = lambda: None
        self.winding_down = False
        """Shutdown is near, so no new step or tool begins."""
        self._tool_sessions = settings.session_factory
        self._closers = AsyncExitStack()

    def tool_sessions(self) -> "Callable[[], AsyncSession]":
        """What makes `ctx.db`. Our own engine is built on first use."""
        if self._tool_sessions is None:
            from sqlalchemy.ext.asyncio import async_sessionmaker

            from helix_dbos.store.tool_transaction import tool_engine

            engine = tool_engine(self.db, self.settings.pool_size)
            self._closers.push_async_callback(engine.dispose)
            self._tool_sessions = async_sessionmaker(engine, expire_on_commit=False)
        return self._tool_sessions


@asynccontextmanager
async def open_runtime(settings: Settings, catalog: Catalog) -> AsyncIterator[Runtime]:
    """Check the database, connect, and start working if this is a worker. Leaving drains and hands over."""
    runtime = Runtime(settings, catalog)
    await preflight(settings.conninfo, settings.schema)
    async with AsyncExitStack() as stack:
        await runtime.db.open()
        stack.push_async_callback(runtime.db.close)
        await stack.enter_async_context(runtime._closers)
        runtime.tag = workflow.store_tag(await ownership.store_identity(runtime.db))
        for known in runtime.known.values():
            await stack.enter_async_context(known.in_use())
        upkeep = Background()
        stack.push_async_callback(upkeep.close)
        stack.callback(runtime.feed.close)
        stack.push_async_callback(runtime.errands.close, patience=_FAREWELL_SECONDS)
        upkeep.spawn(runtime.feed.poll())
        if settings.worker and await in_thread(dbos_host.awaits_launch):
            waiting = Background()
            waiting.spawn(_work_once_launched(runtime, await stack.enter_async_context(AsyncExitStack())))
            stack.push_async_callback(waiting.close)
        elif settings.worker:
            await stack.enter_async_context(_working(runtime))
        yield runtime


async def _work_once_launched(runtime: Runtime, stack: AsyncExitStack) -> None:
    """A launch recovers the host's workflows at once. If they use Helix, it has to be open before that."""
    loop = asyncio.get_running_loop()
    reminder = loop.call_later(_LAUNCH_SECONDS, logger.warning, AWAITING_LAUNCH)
    try:
        while await in_thread(dbos_host.awaits_launch):
            await asyncio.sleep(0.05)
    finally:
        reminder.cancel()
    while True:
        await logged("join the host's DBOS", stack.enter_async_context(_working(runtime)))
        if runtime.worker is not None:
            return
        await asyncio.sleep(_LAUNCH_SECONDS)


@asynccontextmanager
async def _working(runtime: Runtime) -> AsyncIterator[None]:
    settings = runtime.settings
    queues = {
        dbos_host.queue_name(runtime.tag, name): known.agent.queue for name, known in runtime.known.items()
    }
    async with AsyncExitStack() as stack:
        worker = Worker(runtime)
        worker.accepting = False
        workflow.drivers.setdefault(runtime.tag, []).append(worker)
        stack.callback(workflow.drivers[runtime.tag].remove, worker)

        async def attach() -> str:
            version = await in_thread(dbos_host.attach, settings, queues)
            stack.push_async_callback(_leave_dbos)
            return version

        version = await uninterrupted(runtime.errands.spawn(attach()))
        heartbeat = runtime.heartbeat = Heartbeat(settings, worker.id, version, list(runtime.known))
        stack.push_async_callback(_hand_over, runtime, worker, heartbeat)
        await heartbeat.beat(runtime.db)
        heartbeat.start()
        upkeep, sweep = Background(), Sweep(worker, heartbeat)
        stack.push_async_callback(upkeep.close)
        stack.push_async_callback(_drain, worker, settings.drain_timeout)
        runtime.worker, runtime.wake_worker, worker.accepting = worker, sweep.wake.set, True
        upkeep.spawn(worker.flusher.run())
        sweep.start(upkeep)
        retention.keep_expiring(runtime, upkeep)
        yield


async def _drain(worker: Worker, seconds: float) -> None:
    worker.accepting = False
    try:
        await in_thread(dbos_host.stop_dequeuing)
    finally:
        await worker.drain(seconds)


async def _hand_over(runtime: Runtime, worker: Worker, heartbeat: Heartbeat) -> None:
    """Release what is left, and say goodbye. If the database is away, the lapsing heartbeat says it instead."""
    await heartbeat.stop()

    async def farewell() -> None:
        await worker.check_runs()
        await heartbeat.beat(runtime.db, alive=False)

    await asyncio.wait(
        [runtime.errands.spawn(logged("hand runs over", farewell()))], timeout=_FAREWELL_SECONDS
    )
    await worker.wait_for_workflows(None, _FAREWELL_SECONDS)


async def _leave_dbos() -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(in_thread(dbos_host.detach), 4 * _FAREWELL_SECONDS)
    # A host's async workflow makes DBOS put its own executor on the loop, and that one is now shut down.
    loop: Any = asyncio.get_running_loop()
    if type(getattr(loop, "_default_executor", None)).__module__.startswith("dbos"):
        loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(thread_name_prefix="asyncio"))
