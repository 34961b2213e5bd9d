"""The connection pool, and what each way that a statement can fail means."""

import asyncio
import os
import select
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal, NoReturn, Protocol, TypeAlias

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import namedtuple_row
from psycopg_pool import AsyncConnectionPool

from helix_dbos import metrics
from helix_dbos.errors import HelixError, TransportError
from helix_dbos.store.login import Login
from helix_dbos.store.refusals import Refusal

Row: TypeAlias = Any
"""A named tuple, whose fields are the columns that its query selects."""
Parameters: TypeAlias = Mapping[str, object]
FailureKind: TypeAlias = Literal["unsent", "lost", "outage", "contended", "size", "rejected"]

_NETWORK_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives": 1,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "application_name": "helix-dbos",
}
_SLOWEST_BYTES_PER_SECOND = 1_000_000


class DriverFailure(Exception):
    """A failed statement. It never leaves the store.

    Its `kind` says what is known:

    - `unsent`: there was no connection, so the statement did not run.
    - `lost`: the connection broke, so the statement may have run.
    - `outage`, `contended`: the server refused it, and trying again may work.
    - `size`, `rejected`: the server refused it, and would again. `size` is SQLSTATE 54000.
    """

    def __init__(self, kind: FailureKind, cause: BaseException, refusal: Refusal | None = None) -> None:
        self.kind = kind
        self.refusal = refusal
        self.cause = cause
        self.sqlstate = sqlstate_of(cause)

    @staticmethod
    def of(error: BaseException) -> "DriverFailure":
        """Classify by SQLSTATE alone: psycopg raises `OperationalError` for most of these."""
        state = sqlstate_of(error)
        if state is None or state.startswith(("08", "57P", "58")) or state in ("25P03", "25P04", "40003"):
            return DriverFailure("lost", error)
        if state.startswith("53") or state == "25006":
            return DriverFailure("outage", error)
        if state.startswith(("40", "55")) or state == "57014":
            return DriverFailure("contended", error)
        return DriverFailure("size" if state == "54000" else "rejected", error)

    @property
    def locked(self) -> bool:
        return self.sqlstate == "55P03"

    @property
    def reason(self) -> str:
        """The cause in words that hold no SQL, host or data."""
        if self.refusal is not None:
            return self.refusal.reason
        if self.locked:
            return "another transaction has the session locked (55P03)"
        if self.sqlstate is None:
            return "the database could not be reached" if self.kind == "unsent" else "the connection was lost"
        with suppress(KeyError):
            return f"Postgres answered {psycopg.errors.lookup(self.sqlstate).__name__} ({self.sqlstate})"
        return f"Postgres answered SQLSTATE {self.sqlstate}"

    def advice(self, repeat: str) -> str:
        """What the caller should do: `repeat`, after any fix that has to come first."""
        return f"{self.refusal.fix}, and then {repeat}." if self.refusal else f"{repeat.capitalize()}."

    def as_error(self, action: str) -> HelixError:
        """The typed error for a statement whose outcome does not matter, or was definite."""
        if self.kind not in ("size", "rejected"):
            return TransportError(f"Could not {action}: {self.reason}. {self.advice('try again')}")
        fix = " Run: helix-dbos migrate --grant ROLE" if self.sqlstate == "42501" else ""
        return HelixError(f"Could not {action}: {self.reason}.{fix}", code="state_store_rejected")


def sqlstate_of(error: BaseException) -> str | None:
    """The SQLSTATE of a driver's error, also when SQLAlchemy wraps it."""
    error = getattr(error, "orig", None) or error
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def connection_options(conninfo: str) -> dict[str, Any]:
    """Options that suit a transaction pooler, and make a silent network fail. The URL may set its own timeouts."""
    given = conninfo_to_dict(conninfo)
    defaults = {name: value for name, value in _NETWORK_DEFAULTS.items() if name not in given}
    return defaults | {"prepare_threshold": None, "client_encoding": "UTF8"}


@contextmanager
def deadline(connection: psycopg.AsyncConnection[Any], seconds: float) -> Iterator[None]:
    """Break the connection if the block takes too long. Cancelling would wait on the same dead peer."""
    timer = asyncio.get_running_loop().call_later(seconds, break_connection, connection)
    try:
        yield
    finally:
        timer.cancel()


def break_connection(connection: psycopg.BaseConnection[Any]) -> None:
    """Make whoever is waiting on a connection fail at once."""
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as link:
        link.shutdown(socket.SHUT_RDWR)


def was_closed_while_idle(connection: psycopg.BaseConnection[Any]) -> bool:
    """A server sends data on an idle connection only when it closes it, so this check needs no round trip."""
    if not hasattr(select, "poll"):
        return False
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    return bool(poller.poll(0))


class Queryable(Protocol):
    """Something that runs one statement: the pool, or a transaction that is not ours."""

    async def execute(self, statement: str, parameters: Parameters) -> list[Row]:
        """Run a statement in which `{schema}` stands for ours. Raises `DriverFailure`."""
        ...


async def query(db: Queryable, action: str, statement: str, /, **parameters: object) -> list[Row]:
    """Run a statement that is safe to repeat, and repeat it once if its connection was lost."""
    for last in (not isinstance(db, Database), True):
        try:
            return await db.execute(statement, parameters)
        except DriverFailure as failure:
            if last or failure.kind != "lost":
                raise failure.as_error(action) from failure.cause
    raise AssertionError("unreachable")


async def _cancel_again() -> NoReturn:
    """Raise a cancellation that the driver has swallowed. Without it, a loop that retries would never end."""
    await asyncio.sleep(0)  # An anyio scope catches only its own cancellation, and repeats that here.
    raise asyncio.CancelledError


def _connection_class(login: Login) -> type[psycopg.AsyncConnection[Row]]:
    """A connection class that connects through `login`. The pool has no other way to customise connecting."""

    class Connection(psycopg.AsyncConnection[Row]):
        @classmethod
        async def connect(cls, conninfo: str = "", **options: Any) -> Any:
            return await login.connect_async(**options)

    return Connection


class Database:
    """A pool of autocommit connections. Every statement has a deadline, and none is ever prepared."""

    def __init__(
        self, login: Login, schema: str, *, size: int = 10, timeout: float = 15.0, idle_seconds: float = 10.0
    ) -> None:
        self.login = login
        self.schema = schema
        self.timeout = timeout
        self._qualified: dict[str, str] = {}
        # The pool rotates its connections. We keep back the one used last, because its backend's caches are warm.
        self._warm: psycopg.AsyncConnection[Row] | None = None
        self._asking = 0
        self._pool: AsyncConnectionPool[psycopg.AsyncConnection[Row]] = AsyncConnectionPool(
            connection_class=_connection_class(login),
            kwargs=connection_options(login.conninfo) | {"autocommit": True, "row_factory": namedtuple_row},
            min_size=0,
            max_size=size,
            max_idle=idle_seconds / size,  # It closes one connection in each such period.
            open=False,
            timeout=timeout / 3,
            # Give up soon and let the next caller try, or backoff would outlast an outage.
            reconnect_timeout=1.5,
            name="helix-dbos",
        )

    async def open(self) -> None:
        await self._pool.open()

    async def close(self) -> None:
        await self._pool.close(timeout=1)
        await self._release_warm()

    def qualify(self, statement: str) -> str:
        """Put the schema's name in a statement."""
        if (text := self._qualified.get(statement)) is None:
            text = self._qualified[statement] = statement.replace("{schema}", f'"{self.schema}"')
        return text

    def allowance(self, parameters: Parameters) -> float:
        """How long a statement with these parameters may take."""
        size = sum(len(value) for value in parameters.values() if isinstance(value, str))
        return self.timeout + size / _SLOWEST_BYTES_PER_SECOND

    async def execute(self, statement: str, parameters: Parameters) -> list[Row]:
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        try:
            return await self._execute(statement, parameters)
        except DriverFailure:
            # A failure can take the place of a cancellation: in a pool that closes, and in early psycopg 3.3.
            if task.cancelling() > cancellations:
                await _cancel_again()
            raise

    async def _execute(self, statement: str, parameters: Parameters) -> list[Row]:
        connection = await self._take()
        try:
            with deadline(connection, self.allowance(parameters)):
                cursor = await connection.execute(self.qualify(statement), parameters)
                return await cursor.fetchall() if cursor.rownumber is not None else []
        except psycopg.Error as error:
            failure = DriverFailure.of(error)
            if failure.kind in ("lost", "outage"):
                await connection.close()
                await self._release_warm()
                await self._pool.drain()  # The others are probably broken too, or on the same demoted server.
            raise failure from error
        finally:
            await self._give_back(connection)

    async def _take(self) -> psycopg.AsyncConnection[Row]:
        warm, self._warm = self._warm, None
        self._asking += 1
        try:
            connection = warm or await self._wait_for_one()
            while was_closed_while_idle(connection):
                await connection.close()
                await self._pool.putconn(connection)
                connection = await self._wait_for_one()
        except psycopg.Error as error:
            raise DriverFailure("unsent", error, self.login.refusal) from error
        finally:
            self._asking -= 1
        return connection

    async def _wait_for_one(self) -> psycopg.AsyncConnection[Row]:
        task = asyncio.current_task()
        assert task is not None
        asked_at, cancellations = time.monotonic(), task.cancelling()
        try:
            connection = await self._pool.getconn()
        finally:
            metrics.POOL_WAIT.record(time.monotonic() - asked_at, {"helix.pool": "store"})
        # On Python 3.11, the pool swallows a cancellation that comes at the same moment as a connection.
        if task.cancelling() > cancellations:
            await self._pool.putconn(connection)
            await _cancel_again()
        return connection

    async def _give_back(self, connection: psycopg.AsyncConnection[Row]) -> None:
        idle = connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE
        if idle and self._warm is None and not self._asking and not self._pool.closed:
            self._warm = connection
        else:
            await self._pool.putconn(connection)

    async def _release_warm(self) -> None:
        warm, self._warm = self._warm, None
        if warm is not None:
            await self._pool.putconn(warm)
