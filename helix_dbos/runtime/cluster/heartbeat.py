"""A replica's heartbeat, on its own thread and connection so that a busy event loop cannot starve it."""

import asyncio
import concurrent.futures
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from helix_dbos.errors import TransportError
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import cancel_all, in_thread, logger
from helix_dbos.store import ownership
from helix_dbos.store.database import Database
from helix_dbos.store.refusals import NO_ROOM

_BEATS_PER_LEASE = 8


class Heartbeat:
    """`spare` is a pool on the app's event loop. It carries the beats while Postgres has no room for our connection."""

    def __init__(self, settings: Settings, replica: str, agents: Sequence[str], spare: Database) -> None:
        self.witnessed: datetime | None = None
        """The database's time at our latest beat, or `None` if the database has not been answering for long.

        It is set once every live replica has had time to beat, and only a heartbeat that had lapsed by this time
        counts as a death. Otherwise the first replica back after an outage would take all the others for dead.
        """
        self.version = ""
        """The application version of this process's DBOS, which is known once that has launched."""
        self.beside_first_release = False
        """Whether a replica of the first release is alive."""
        self._settings, self._spare = settings, spare
        self._lease = settings.failover_after
        self._replica, self._agents = replica, agents
        self._contact: tuple[datetime, datetime] | None = None
        """The first and the last of an unbroken run of beats."""
        self._answered = self._asked_at = time.monotonic()
        self._loop_turned = threading.Event()
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._began: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._stopping: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread: threading.Thread | None = None

    @property
    def lapsed(self) -> bool:
        """Whether other replicas may be taking this one for dead."""
        return time.monotonic() - self._answered > self._lease

    async def beat(self, db: Database, *, alive: bool = True) -> None:
        now, self.beside_first_release = await ownership.beat(
            db, self._replica, self._lease if alive else 0, self.version, self._agents
        )
        lease = timedelta(seconds=self._lease)
        since, last = self._contact or (now, now)
        if not last <= now < last + lease / 2:  # An outage, or a new primary whose clock is behind.
            since = now
        self._contact, self._answered = (since, now), time.monotonic()
        self.witnessed = now if now - since > lease * 0.6 else None

    async def start(self) -> None:
        """Return once the first beat has gone through the connection that all later ones use."""
        self._began, self._stopping = concurrent.futures.Future(), concurrent.futures.Future()
        self._loop_turned.set()
        self._thread = threading.Thread(target=self._run, name="helix-dbos-heartbeat", daemon=True)
        self._thread.start()
        await asyncio.shield(asyncio.wrap_future(self._began))

    async def stop(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._stopping.set_result(None)
            await in_thread(self._thread.join, 2)

    def _run(self) -> None:
        asyncio.run(self._until_stopped())

    async def _until_stopped(self) -> None:
        db = Database(self._settings.login, self._settings.schema, size=1, timeout=max(self._lease / 3, 1.5))
        await db.open()
        beating = asyncio.create_task(self._keep_beating(db))
        await asyncio.wrap_future(self._stopping)
        await cancel_all([beating], grace=0.5)
        with suppress(Exception):
            await db.close()

    async def _first_beat(self, db: Database) -> None:
        """A login can take longer than one beat may, so wait for it as long as the other pools do."""
        deadline = time.monotonic() + self._settings.database_timeout / 3
        while True:
            try:
                return await self.beat(db)
            except TransportError:
                if db.login.refusal is not None or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.05)

    async def _keep_beating(self, db: Database) -> None:
        try:
            await self._first_beat(db)
        except Exception as error:
            self._began.set_exception(error)
            return
        self._began.set_result(None)
        failing = False
        while True:
            await asyncio.sleep(self._lease / _BEATS_PER_LEASE)
            await self._wait_for_the_loop()
            try:
                await self._beat_somehow(db)
            except Exception as error:  # If the beats stopped, this replica would lose all its runs.
                if not failing:
                    logger.warning("This replica's heartbeat is failing. %s", error)
                failing = True
            else:
                if failing:
                    logger.warning("This replica's heartbeat is reaching the database again")
                failing = False

    async def _beat_somehow(self, db: Database) -> None:
        try:
            await self.beat(db)
        except TransportError:
            if db.login.refusal is not NO_ROOM:
                raise
            async with asyncio.timeout(db.timeout):
                await asyncio.wrap_future(
                    asyncio.run_coroutine_threadsafe(self.beat(self._spare), self._loop)
                )

    async def _wait_for_the_loop(self) -> None:
        """Let the lease lapse while the app's event loop is hung, since nothing here can move its runs on."""
        if self._loop_turned.is_set():
            self._loop_turned.clear()
            self._asked_at = time.monotonic()
            with suppress(RuntimeError):  # A loop that has closed never turns again.
                self._loop.call_soon_threadsafe(self._loop_turned.set)
        elif self._asked_at < time.monotonic() - self._settings.hung_after:
            frame = sys._current_frames().get(self._loop_thread)
            logger.error(
                "The event loop has been blocked for over hung_after=%g seconds, so other replicas take its runs. "
                "It is here:\n%s",
                self._settings.hung_after,
                "".join(traceback.format_stack(frame, limit=8)) if frame else "",
            )
            while not self._loop_turned.is_set():
                await asyncio.sleep(0.1)
