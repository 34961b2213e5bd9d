"""The transaction behind `ctx.db`, in which a tool's own writes commit with its staged result."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from typing import Any

import psycopg
from sqlalchemy import event, exc, text
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, create_async_engine

from helix_dbos.errors import InvalidInputError, SetupError
from helix_dbos.store.app_transaction import Joined
from helix_dbos.store.database import Database, DriverFailure, Parameters, Row, connection_options, deadline
from helix_dbos.store.location import sqlalchemy_url_of

# A frozen process's try at this same call would hold its row locks until it woke. It can no longer commit.
_END_EARLIER_TRY = text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = :tag AND usename = current_user AND pid <> pg_backend_pid()
""")
_TAG = text("SELECT current_setting('transaction_isolation'), set_config('application_name', :tag, true)")
# The session's lock comes next, and must not be held idle for as long as a read-back waits for it.
_LIMIT_IDLING = text("SELECT set_config('idle_in_transaction_session_timeout', '4s', true)")


def tool_engine(db: Database, size: int) -> AsyncEngine:
    """A pool apart from the store's, so that tools cannot hold the connections that commits need."""
    return create_async_engine(
        sqlalchemy_url_of(db.conninfo),
        connect_args=connection_options(db.conninfo),
        isolation_level="READ COMMITTED",
        pool_size=size,
        max_overflow=0,
        pool_timeout=None,
        pool_pre_ping=True,
        hide_parameters=True,
    )


def was_rolled_back_by_chance(error: BaseException | None) -> bool:
    """Whether the database, not the tool, ended the transaction, so that running the tool again may work."""
    if not isinstance(error, exc.DBAPIError):
        return False
    return error.connection_invalidated or DriverFailure.of(error).sqlstate in ("40001", "40P01")


class ToolTransaction:
    """As an `Executor`, it runs the staging statement and commits if that was accepted."""

    def __init__(self, db: Database, session: AsyncSession) -> None:
        self.session = session
        self._db = db
        self._ours = False
        self._driver: object = None
        self._root: object = None

    async def _begin(self, tag: str, *, repeated: bool) -> None:
        connection = await self.session.connection()
        raw = await connection.get_raw_connection()
        if getattr(raw.dbapi_connection, "autocommit", False):
            raise SetupError(
                "session_factory gives autocommit sessions; a transactional tool needs a transaction."
            )
        self._driver = raw.driver_connection
        event.listen(connection.sync_connection, "commit", self._refuse_commit)
        self.session.commit = self._refuse_async_commit  # type: ignore[method-assign]
        with self._deadline({}):
            if repeated:
                await connection.execute(_END_EARLIER_TRY, {"tag": tag})
            isolation = await connection.scalar(_TAG, {"tag": tag})
        if isolation != "read committed":  # The stream's writes to the session's row would keep failing it.
            raise SetupError(f"session_factory gives {isolation} sessions; ctx.db needs read committed ones.")
        self._root = self.session.sync_session.get_transaction()

    def _refuse_commit(self, *_: Any) -> None:
        if not self._ours:
            raise InvalidInputError("Do not commit ctx.db: it commits with the tool's result. Use flush().")

    async def _refuse_async_commit(self) -> None:
        self._refuse_commit()

    def _deadline(self, parameters: Parameters) -> AbstractContextManager[None]:
        if isinstance(self._driver, psycopg.AsyncConnection):
            return deadline(self._driver, self._db.allowance(parameters))
        return nullcontext()

    async def finish_writes(self) -> None:
        """Send what the ORM still holds and check deferred constraints, so that any fault is the tool's own."""
        if self.session.sync_session.get_transaction() is not self._root:
            raise InvalidInputError(
                "ctx.db was closed or rolled back, so the tool's writes are gone. Use it without `async with`, "
                "and use begin_nested() to undo only a part."
            )
        await self.session.flush()
        await self.session.execute(text("SET CONSTRAINTS ALL IMMEDIATE"))

    async def execute(self, statement: str, parameters: Parameters) -> list[Row]:
        try:
            with self._deadline(parameters):
                await self.session.execute(_LIMIT_IDLING)
                rows = await Joined(self._db, self.session).execute(statement, parameters)
                if rows[0][0].isdigit():
                    self._ours = True
                    await type(self.session).commit(self.session)
                return rows
        except (exc.SQLAlchemyError, OSError) as error:
            raise DriverFailure.of(error) from error


@asynccontextmanager
async def tool_transaction(
    db: Database, factory: Callable[[], AsyncSession], key: str, *, repeated: bool
) -> AsyncIterator[ToolTransaction]:
    """Open a transaction, waiting out any outage. Whatever it has not committed by the end is rolled back."""
    while True:
        transaction = ToolTransaction(db, factory())
        if not isinstance(transaction.session, AsyncSession):
            raise SetupError("session_factory must return a SQLAlchemy AsyncSession.")
        try:
            try:
                await transaction._begin(f"helix-dbos {key}", repeated=repeated)
            except (exc.DBAPIError, exc.TimeoutError, OSError) as error:
                if (failure := DriverFailure.of(error)).kind == "rejected":
                    raise failure.as_error("open the tool's transaction") from error
            else:
                yield transaction
                return
        finally:
            with suppress(exc.SQLAlchemyError, OSError), transaction._deadline({}):
                await transaction.session.close()
        await asyncio.sleep(0.25)
