"""The transaction behind `ctx.db`, in which a tool's own writes commit with its staged result."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import psycopg
from sqlalchemy import event, exc, text
from sqlalchemy.ext.asyncio import AsyncSession

from helix_dbos.errors import InvalidInputError, SetupError
from helix_dbos.store.app_transaction import AppTransaction
from helix_dbos.store.database import Database, DriverFailure, Parameters, Row, deadline
from helix_dbos.store.queries import load_queries

SQL = {name: text(statement) for name, statement in load_queries("tool_transaction").items()}


def was_ended_by_database(error: BaseException | None) -> bool:
    """Whether the database, not the tool, ended the transaction, so that running the tool again may work."""
    if not isinstance(error, exc.DBAPIError):
        return False
    return error.connection_invalidated or DriverFailure.of(error).sqlstate in ("40001", "40P01")


def driver_deadline(driver: object, seconds: float) -> AbstractContextManager[None]:
    """A deadline on the connection under a SQLAlchemy session, if its driver is the one that we can set it on."""
    return deadline(driver, seconds) if isinstance(driver, psycopg.AsyncConnection) else nullcontext()


class ToolTransaction:
    """A tool's open transaction. Its `execute` runs the staging statement, and commits if that was accepted."""

    def __init__(self, db: Database, session: AsyncSession) -> None:
        self.session = session
        self._db = db
        self._ours = False
        self._driver: object = None
        self._root: object = None

    async def begin(self, tag: str, *, repeated: bool) -> None:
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
                await connection.execute(SQL["end_earlier_try"], {"tag": tag})
            isolation = await connection.scalar(SQL["tag"], {"tag": tag})
        if isolation != "read committed":  # The stream's writes to the session's row would keep failing it.
            raise SetupError(f"session_factory gives {isolation} sessions; ctx.db needs read committed ones.")
        self._root = self.session.sync_session.get_transaction()

    def _refuse_commit(self, *_: Any) -> None:
        if not self._ours:
            raise InvalidInputError("Do not commit ctx.db: it commits with the tool's result. Use flush().")

    async def _refuse_async_commit(self) -> None:
        self._refuse_commit()

    def _deadline(self, parameters: Parameters) -> AbstractContextManager[None]:
        return driver_deadline(self._driver, self._db.allowance(parameters))

    async def finish_writes(self) -> None:
        """Send what the ORM still holds and check deferred constraints, so that any fault is the tool's own."""
        if self.session.sync_session.get_transaction() is not self._root:
            raise InvalidInputError(
                "ctx.db was closed or rolled back, so the tool's writes are gone. Use it without `async with`, "
                "and use begin_nested() to undo only a part."
            )
        await self.session.flush()
        await self.session.execute(SQL["check_constraints"])

    async def execute(self, statement: str, parameters: Parameters) -> list[Row]:
        try:
            with self._deadline(parameters):
                await self.session.execute(SQL["limit_idling"])
                rows = await AppTransaction(self._db, self.session).execute(statement, parameters)
                if rows[0].answer.isdigit():
                    self._ours = True
                    await type(self.session).commit(self.session)
                return rows
        except (exc.SQLAlchemyError, OSError) as error:
            raise DriverFailure.of(error) from error

    async def close(self) -> None:
        with suppress(exc.SQLAlchemyError, OSError), self._deadline({}):
            await self.session.close()
