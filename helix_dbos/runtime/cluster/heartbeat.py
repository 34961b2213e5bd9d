"""A replica's heartbeat, on its own thread and connection so that a busy event loop cannot starve it."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import cancel_all, in_thread, logger
from helix_dbos.store import ownership
from helix_dbos.store.database import Database

_BEATS_PER_LEASE = 8


class Heartbeat:
    def __init__(self, settings: Settings, replica: str, agents: Sequence[str]) -> None:
        self.witnessed: datetime | None = None
        """The database's time when it had last been answering for long enough that every live replica has beaten.

        Only a heartbeat that had lapsed by then counts as a death. Going by the present would make the first
        replica back after an outage take all the others for dead.
        """
        self.version = ""
        """The application version of this process's DBOS, which is known once that has launched."""
        self._settings = settings
        self._lease = settings.failover_after
        self._replica, self._agents = replica, agents
        self._contact: tuple[datetime, datetime] | None = None
        """The first and the last of an unbroken run of beats."""
        self._answered = time.monotonic()
        self._stopping: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=self._run, name="helix-dbos-heartbeat", daemon=True)

    @property
    def lapsed(self) -> bool:
        """Whether other replicas may be taking this one for dead."""
        return time.monotonic() - self._answered > self._lease

    async def beat(self, db: Database, *, alive: bool = True) -> None:
        now = await ownership.beat(db, self._replica, self._lease if alive else 0, self.version, self._agents)
        lease = timedelta(seconds=self._lease)
        since, last = self._contact or (now, now)
        if not last <= now < last + lease / 2:  # An outage, or a new primary whose clock is behind.
            since = now
        self._contact, self._answered = (since, now), time.monotonic()
        self.witnessed = now if now - since > lease * 0.6 else None

    def start(self) -> None:
        self._thread.start()

    async def stop(self) -> None:
        if self._thread.is_alive():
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

    async def _keep_beating(self, db: Database) -> None:
        failing = False
        while True:
            await asyncio.sleep(self._lease / _BEATS_PER_LEASE)
            try:
                await self.beat(db)
            except Exception as error:  # If the beats stopped, this replica would lose all its runs.
                if not failing:
                    logger.warning("This replica's heartbeat is failing. %s", error)
                failing = True
            else:
                if failing:
                    logger.warning("This replica's heartbeat is reaching the database again")
                failing = False
