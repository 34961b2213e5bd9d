"""Where transactional tools get their connections, and how they take turns at them."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from weakref import WeakValueDictionary

import psycopg
from sqlalchemy import exc
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_sessionmaker, create_async_engine

from helix_dbos import metrics
from helix_dbos.errors import SetupError
from helix_dbos.store.app_transaction import TOOL_SESSION
from helix_dbos.store.database import Database, DriverFailure, connection_options
from helix_dbos.store.location import sqlalchemy_url_of
from helix_dbos.store.pools import IdleConnections, PoolSizes
from helix_dbos.store.refusals import NO_ROOM, refusal_of
from helix_dbos.store.tool_transaction import ToolTransaction

_WARN_SECONDS = 1

logger = logging.getLogger("helix_dbos")


class PoolExhausted(Exception):
    """No connection came free in time. Its text says so, and names the option to raise."""


class ToolPool:
    """The app's session factory, or else a pool apart from the store's, so that tools cannot hold commits up.

    A call waits in up to three lines, each a semaphore. The first is its session's, which may use half the pool. The
    second is its lane's, so that one tenant or user never has more than a poolful of calls ahead of another's. The
    third is everyone's. With the app's factory there is only the first.
    """

    def __init__(self, db: Database, factory: Callable[[], AsyncSession] | None, sizes: PoolSizes) -> None:
        self._db = db
        self._engine = None if factory else _engine(db, sizes.tools)
        self._factory = factory or async_sessionmaker(self._engine, expire_on_commit=False)
        self._idle = None
        if self._engine is not None:
            self._idle = IdleConnections(self._engine.sync_engine, keep=0, seconds=sizes.idle_seconds)
        self._sizes = sizes
        self._everyone = asyncio.Semaphore(sizes.tools)
        self._sessions: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._lanes: WeakValueDictionary[str | None, asyncio.Semaphore] = WeakValueDictionary()
        self._freed_at = self._warned_at = 0.0

    def give_up_idle(self) -> None:
        if self._idle is not None:
            self._idle.give_up()

    def new_session(self) -> AsyncSession:
        """A session that connects when it is first used, without waiting in any line."""
        if not isinstance(session := self._factory(), AsyncSession):
            raise SetupError("session_factory must return a SQLAlchemy AsyncSession.")
        return session

    async def close(self) -> None:
        if self._engine is not None:
            await self._engine.dispose()

    @asynccontextmanager
    async def transaction(
        self, session_id: str, lane: str | None, tag: str, *, repeated: bool, patience: float
    ) -> AsyncIterator[ToolTransaction]:
        """Open a transaction. Whatever it has not committed by the end is rolled back.

        This waits through an outage, and for as long as other calls keep freeing connections. It raises
        `PoolExhausted` if none comes free for `patience` seconds.
        """
        asked_at = time.monotonic()
        async with AsyncExitStack() as stack:
            for turn in self._turns(session_id, lane):
                await self._take(turn, asked_at, patience)
                stack.callback(turn.release)
            transaction = await self._begin(tag, repeated, asked_at, patience)
            transaction.session.info[TOOL_SESSION] = session_id
            stack.callback(self._note_freed)
            stack.push_async_callback(transaction.close)
            metrics.POOL_WAIT.record(time.monotonic() - asked_at, {"helix.pool": "tools"})
            yield transaction

    def _turns(self, session_id: str, lane: str | None) -> list[asyncio.Semaphore]:
        size = self._sizes.tools
        session = self._sessions.setdefault(session_id, asyncio.Semaphore(max(size // 2, 1)))
        if self._engine is None:  # The size of the app's pool is not known.
            return [session]
        return [session, self._lanes.setdefault(lane, asyncio.Semaphore(size)), self._everyone]

    def _note_freed(self) -> None:
        self._freed_at = time.monotonic()

    async def _take(self, turn: asyncio.Semaphore, asked_at: float, patience: float) -> None:
        if not turn.locked():
            await turn.acquire()
            return
        # A task of its own keeps its place in the line while we wake up to check that the line is moving.
        taking = asyncio.ensure_future(turn.acquire())
        try:
            while not (await asyncio.wait([taking], timeout=min(patience / 4, _WARN_SECONDS)))[0]:
                self._check_moving(asked_at, patience, self._sizes.set_by)
        except BaseException:
            if not taking.cancel():
                turn.release()
            raise

    def _check_moving(self, asked_at: float, patience: float, remedy: str) -> None:
        now = time.monotonic()
        stalled = now - max(asked_at, self._freed_at)
        if stalled > min(patience / 2, _WARN_SECONDS) and now > self._warned_at + 10:
            self._warned_at = now
            logger.warning(
                "Transactional tools are waiting for a connection. Look for one that hangs, or raise %s.",
                remedy,
            )
        if stalled > patience:
            raise PoolExhausted(
                f"no database connection came free for {patience:g} s (the app can raise {remedy})"
            )

    async def _begin(self, tag: str, repeated: bool, asked_at: float, patience: float) -> ToolTransaction:
        while True:
            transaction = ToolTransaction(self._db, self.new_session())
            try:
                await transaction.begin(f"helix-dbos {tag}", repeated=repeated)
                return transaction
            except BaseException as error:
                await transaction.close()
                if isinstance(error, exc.TimeoutError):
                    self._check_moving(asked_at, patience, "the size of session_factory's pool")
                elif not isinstance(error, exc.DBAPIError | OSError):
                    raise
                elif refusal_of(error) is NO_ROOM:
                    self._check_moving(asked_at, patience, "Postgres's CONNECTION LIMIT or max_connections")
                elif (failure := DriverFailure.of(error)).kind == "rejected":
                    raise failure.as_error("open the tool's transaction") from error
            await asyncio.sleep(0.25)


def _engine(db: Database, size: int) -> AsyncEngine:
    def connect() -> Awaitable[psycopg.AsyncConnection[Any]]:
        _, options = engine.dialect.create_connect_args(engine.url)  # They hold SQLAlchemy's type adapters.
        return db.login.connect_async(**{**options, **connection_options(db.login.conninfo)})

    engine = create_async_engine(
        sqlalchemy_url_of(db.login.conninfo),
        async_creator=connect,
        isolation_level="READ COMMITTED",
        pool_size=size,
        max_overflow=0,
        pool_timeout=None,
        pool_use_lifo=True,
        hide_parameters=True,
    )
    return engine
