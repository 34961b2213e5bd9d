"""Running our statements inside a transaction that is the app's: SQLAlchemy, psycopg or Django."""

import asyncio
import contextvars
import re
import sys
from collections import namedtuple
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import psycopg
from psycopg.rows import tuple_row

from helix_dbos.errors import CommitNotAppliedError, HelixError, InvalidInputError
from helix_dbos.store.database import Database, DriverFailure, Parameters, Row

_Run: TypeAlias = Callable[[str, Parameters], Awaitable[list[Row]]]
_PARAMETER = re.compile(r"%\((\w+)\)s")
_NOT_OPEN = "transaction= needs an open transaction, and this connection is in autocommit mode."
_FAILED = "The given transaction has already failed; roll it back."

TOOL_SESSION = "helix_session_id"
"""In the `info` of a tool's `ctx.db`: the id of the tool's session."""

_turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
"""A lock for each connection that has an entry under way, by its `id`."""


class AppTransaction:
    """A `Queryable` on the app's connection. Make it on the thread that owns that connection."""

    def __init__(self, db: Database, transaction: object) -> None:
        self._db = db
        self._connection = _connection_of(transaction)
        self._run = _runner(self._connection)

    async def execute(self, statement: str, parameters: Parameters) -> list[Row]:
        try:
            return await self._run(self._db.qualify(statement), parameters)
        except HelixError:
            raise
        except Exception as error:  # The driver is the app's choice, so its error classes are unknown.
            if _is(error, "sqlalchemy.exc", "PendingRollbackError"):
                raise InvalidInputError(_FAILED) from None
            if not _is_driver_error(error):
                raise InvalidInputError(
                    f"The given transaction could not be used: it raised {type(error).__name__}."
                ) from error
            failure = DriverFailure.of(error)
            raise _unusable_error(failure.sqlstate) or failure from error

    def check_not_of_tool_in(self, session_id: str) -> None:
        """Refuse a tool's `ctx.db` for a write to that tool's own session.

        The write would lock the session. The tool and the other calls of its step would then wait for each other.
        """
        info = getattr(self._connection, "info", None)
        if isinstance(info, dict) and info.get(TOOL_SESSION) == session_id:
            raise InvalidInputError(
                "A tool sends to its own session with ctx.send(), which commits with its result."
            )

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[None]:
        """Undo the block's writes and locks if it raises, leaving the app's transaction usable.

        Blocks on one connection take turns, or one's rollback would undo another's run.
        """
        async with _turns.setdefault(id(self._connection), asyncio.Lock()):
            await self._control("SAVEPOINT helix_entry")
            try:
                yield
            except BaseException:
                with suppress(HelixError):
                    await self._control("ROLLBACK TO SAVEPOINT helix_entry")
                    await self._control("RELEASE SAVEPOINT helix_entry")
                raise
            await self._control("RELEASE SAVEPOINT helix_entry")

    async def _control(self, statement: str) -> None:
        try:
            await self.execute(statement, {})
        except DriverFailure as failure:
            if failure.sqlstate == "25P01":
                raise InvalidInputError(_NOT_OPEN) from failure.cause
            if failure.sqlstate == "25P02":
                raise InvalidInputError(_FAILED) from None
            raise failure.as_error("join the transaction") from failure.cause


def _is_driver_error(error: Exception) -> bool:
    """Whether the error is from the database, its driver or the network, and not from the app's own code."""
    return (
        isinstance(error, OSError)
        or type(error).__module__.partition(".")[0] in ("psycopg", "psycopg2", "asyncpg")
        or _is(error, "sqlalchemy.exc", "DBAPIError", "DisconnectionError", "TimeoutError")
    )


def _unusable_error(sqlstate: str | None) -> HelixError | None:
    """The error for a transaction in which sending the entry again could never succeed."""
    match sqlstate:
        case "25006":
            return InvalidInputError("The given transaction is read-only. Pass one that can write.")
        case "42P01" | "3F000":
            return InvalidInputError(
                "The given transaction cannot see the agent tables. It must be on the same database as Helix."
            )
        case "40001":
            return CommitNotAppliedError(
                "Nothing was written, because the given transaction conflicts with a later one. "
                "Roll it back, and repeat all of it."
            )
    return None


def _connection_of(given: Any) -> Any:
    """The connection or session behind a transaction object, or behind a handle that is resolved per thread."""
    if isinstance(given, psycopg.Transaction | psycopg.AsyncTransaction):
        return given.connection
    if _is(given, "sqlalchemy", "Transaction") or _is(given, "sqlalchemy.ext.asyncio", "AsyncTransaction"):
        return given.connection
    if _is(given, "sqlalchemy.orm", "SessionTransaction") or _is(
        given, "sqlalchemy.ext.asyncio", "AsyncSessionTransaction"
    ):
        return given.session
    if _is(given, "sqlalchemy.orm", "scoped_session") or _is(
        given, "sqlalchemy.ext.asyncio", "async_scoped_session"
    ):
        return given()
    if _is(given, "django.db.transaction", "Atomic"):
        return sys.modules["django.db.transaction"].get_connection(given.using)
    if _is(given, "django.utils.connection", "ConnectionProxy"):
        return sys.modules["django.db"].connections[given.alias]
    return given


def _runner(transaction: Any) -> _Run:
    if isinstance(transaction, psycopg.AsyncConnection):
        return lambda statement, parameters: _on_psycopg(transaction, statement, parameters)
    if isinstance(transaction, psycopg.Connection):
        return _on_thread(lambda statement, values: _on_cursor(_plain_cursor(transaction), statement, values))
    if _is(transaction, "sqlalchemy.ext.asyncio", "AsyncSession", "AsyncConnection"):
        return lambda statement, parameters: _on_async_sqlalchemy(transaction, statement, parameters)
    if _is(transaction, "sqlalchemy.orm", "Session"):
        # Not through the session itself, where the app's own flush could fail as our statement.
        return _on_thread(
            lambda statement, values: _on_sqlalchemy(transaction.connection(), statement, values)
        )
    if _is(transaction, "sqlalchemy", "Connection"):
        return _on_thread(lambda statement, values: _on_sqlalchemy(transaction, statement, values))
    if getattr(transaction, "vendor", None) == "postgresql" and hasattr(transaction, "in_atomic_block"):
        transaction.ensure_connection()
        # Django's wrapper refuses other threads; the driver's connection does not.
        raw = transaction.connection
        if isinstance(raw, psycopg.Connection):
            return _runner(raw)
        return _on_thread(lambda statement, values: _on_cursor(raw.cursor(), statement, values))
    raise InvalidInputError(
        "transaction= takes a SQLAlchemy Session or Connection, a psycopg connection, or "
        f"django.db.connection, not {type(transaction).__name__}."
    )


def _is(value: object, module: str, *names: str) -> bool:
    """`isinstance` for classes of an optional library. If its module is not imported, no instance can exist."""
    return module in sys.modules and isinstance(
        value, tuple(getattr(sys.modules[module], name) for name in names)
    )


def _on_thread(run: Callable[[str, Parameters], list[Row]]) -> _Run:
    """Run a sync driver on a thread of its own. A shared pool could fill with callers that wait for our locks."""
    thread = ThreadPoolExecutor(1, "helix-dbos-transaction")
    context = contextvars.copy_context()  # A Flask session finds its engine there.
    return lambda statement, values: asyncio.wrap_future(thread.submit(context.run, run, statement, values))


def _plain_cursor(connection: psycopg.Connection[Any]) -> psycopg.Cursor[Row]:
    return psycopg.Cursor(connection, row_factory=tuple_row)


@cache
def _row_class(names: tuple[str, ...]) -> Any:
    return namedtuple("Row", names, rename=True)


def _named(description: Sequence[Any], rows: Sequence[tuple[Any, ...]]) -> list[Row]:
    """Name the columns ourselves, since psycopg2's cursors have no row factory."""
    return list(map(_row_class(tuple(column[0] for column in description))._make, rows))


def _on_cursor(cursor: Any, statement: str, parameters: Parameters) -> list[Row]:
    with cursor:
        cursor.execute(statement, parameters)
        return _named(cursor.description, cursor.fetchall()) if cursor.description else []


async def _on_psycopg(
    connection: psycopg.AsyncConnection[Any], statement: str, parameters: Parameters
) -> list[Row]:
    async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as cursor:
        await cursor.execute(statement, parameters)
        return _named(cursor.description, await cursor.fetchall()) if cursor.description else []


def _on_sqlalchemy(connection: Any, statement: str, parameters: Parameters) -> list[Row]:
    return _rows(connection.execute(_text(statement), parameters))


async def _on_async_sqlalchemy(transaction: Any, statement: str, parameters: Parameters) -> list[Row]:
    if not _is(transaction, "sqlalchemy.ext.asyncio", "AsyncConnection"):
        transaction = await transaction.connection()
    return _rows(await transaction.execute(_text(statement), parameters))


def _text(statement: str) -> Any:
    from sqlalchemy import text

    return text(_PARAMETER.sub(r":\1", statement))


def _rows(result: Any) -> list[Row]:
    return list(result) if result.returns_rows else []
