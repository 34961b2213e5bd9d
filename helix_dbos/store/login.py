"""Opening a connection: where to, with which credentials, and why Postgres refused the last one."""

import asyncio
import concurrent.futures
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import psycopg

from helix_dbos.errors import InvalidInputError, describe
from helix_dbos.signatures import can_take
from helix_dbos.store.refusals import FUNCTION_FAILED, Refusal, refusal_of

Secret: TypeAlias = str | tuple[str, str]
Credentials: TypeAlias = Callable[[], Secret | Awaitable[Secret]]

CREDENTIALS_SECONDS = 10.0

logger = logging.getLogger("helix_dbos")


class Login:
    """Opens every connection of one `Helix`, from any thread or event loop. It raises only psycopg's errors."""

    def __init__(self, conninfo: str, credentials: Credentials | None = None) -> None:
        if credentials is not None and not (callable(credentials) and can_take(credentials, 0)):
            raise InvalidInputError(
                "credentials must be a function of no arguments that returns the database password, "
                "or a (user, password) pair."
            )
        self.conninfo = conninfo
        self.refusal: Refusal | None = None
        """Why the latest attempt was refused, if it was. Pools hide that from whoever waits for them."""
        self.loop: asyncio.AbstractEventLoop | None = None
        """Where an async `credentials` runs: the app's loop, to which its clients may belong."""
        self.source = "that the credentials function gives" if credentials else "in the database URL"
        self._credentials = credentials

    def connect(self, **options: Any) -> psycopg.Connection[Any]:
        with self._attempt():
            if self._credentials is not None:
                with _in_time():
                    options |= self._fetch(self._credentials).result(CREDENTIALS_SECONDS)
            return psycopg.connect(self.conninfo, **options)

    async def connect_async(self, **options: Any) -> psycopg.AsyncConnection[Any]:
        with self._attempt():
            if self._credentials is not None:
                with _in_time():
                    async with asyncio.timeout(CREDENTIALS_SECONDS):
                        options |= await asyncio.wrap_future(self._fetch(self._credentials))
            return await psycopg.AsyncConnection.connect(self.conninfo, **options)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            earlier, self.refusal = self.refusal, refusal_of(error)
            if self.refusal not in (None, earlier):
                logger.warning("A new database connection was refused: %s", error)
            raise
        self.refusal = None

    def _fetch(self, credentials: Credentials) -> concurrent.futures.Future[dict[str, str]]:
        """Call the app's function on a daemon thread, so that one that hangs holds up no loop and no exit."""
        future: concurrent.futures.Future[dict[str, str]] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def fetch() -> None:
            try:
                given = credentials()
                future.set_result(_parameters(self._awaited(given) if inspect.isawaitable(given) else given))
            except BaseException as error:
                future.set_exception(_failure(f"raised {describe(error)}", error))

        threading.Thread(target=fetch, name="helix-dbos-credentials", daemon=True).start()
        return future

    def _awaited(self, given: Awaitable[Secret]) -> Secret:
        waiting = asyncio.wait_for(given, CREDENTIALS_SECONDS)
        if self.loop is None or self.loop.is_closed():  # DBOS can outlive the Helix that launched it.
            return asyncio.run(waiting)
        return asyncio.run_coroutine_threadsafe(waiting, self.loop).result(CREDENTIALS_SECONDS)


def _parameters(given: object) -> dict[str, str]:
    match given:
        case str(password):
            return {"password": password}
        case (str(user), str(password)):
            return {"user": user, "password": password}
    raise TypeError(f"it must return a password or a (user, password) pair, not {type(given).__name__}")


@contextmanager
def _in_time() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise _failure(f"did not answer within {CREDENTIALS_SECONDS:g} seconds", error) from error


def _failure(what: str, cause: BaseException) -> psycopg.OperationalError:
    """psycopg's own class, because only that makes the pools and DBOS try again."""
    failure = psycopg.OperationalError(f"{FUNCTION_FAILED} {what}")
    failure.__cause__ = cause
    return failure
