"""Sending requests to a Helix server: which may be repeated, and what each way of failing means."""

import asyncio
import random
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar

import httpx

from helix_dbos.errors import (
    CommitOutcomeUnknownError,
    HelixError,
    InvalidInputError,
    RemoteEntryOutcomeUnknownError,
    SetupError,
    StreamDropError,
    TransportError,
)
from helix_dbos.values.json import Json, JsonObject, dumps, loads
from helix_dbos.wire.events import decode_frame
from helix_dbos.wire.failures import error_of
from helix_dbos.wire.frames import Frame
from helix_dbos.wire.headers import IDEMPOTENCY_KEY, RUN_ID, SESSION_ID, from_header, to_header
from helix_dbos.wire.sse import EventDecoder

Read = TypeVar("Read")

# Each stream holds a connection, so a cap on connections would let streams starve other requests. An idle connection
# is dropped before uvicorn drops it at five seconds: an entry sent just as the server hangs up has an unknown outcome.
_POOL = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
_BUSY = (408, 429)


def present(**values: Json) -> JsonObject:
    """A query or a body of the values that are not `None`."""
    return {key: value for key, value in values.items() if value is not None}


async def back_off(failures: int) -> None:
    """Wait 50 ms after a first failure, doubling up to 5 s, less some jitter."""
    await asyncio.sleep(min(0.05 * 2 ** min(failures, 10), 5) * random.uniform(0.5, 1))


class Transport:
    """The connections to one server. See `HelixClient` for the options."""

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str],
        auth: httpx.Auth | tuple[str, str] | None,
        timeout: float | None,
        max_retries: int,
        http_client: httpx.AsyncClient | None,
    ) -> None:
        self.max_retries = max_retries
        self._url = url.rstrip("/")
        self._headers = headers
        self._auth: Any = httpx.USE_CLIENT_DEFAULT if auth is None else auth
        self._timeout = timeout
        self._borrowed = http_client is not None
        self._http = http_client or httpx.AsyncClient(limits=_POOL)

    async def aclose(self) -> None:
        if not self._borrowed:
            await self._http.aclose()

    async def post_once(
        self,
        path: str,
        body: JsonObject,
        read: Callable[[JsonObject], Read],
        headers: Mapping[str, str] | None = None,
    ) -> Read:
        """Post a request that is not safe to repeat.

        Raises `RemoteEntryOutcomeUnknownError` unless the server's answer says whether the request took effect.
        """
        session_id, request = body.get("sessionId"), self._request(path, body=body, headers=headers)
        try:
            response = await self._send(request)
            if response.is_success:
                return _decoded(response, read)
        except HelixError as error:
            raise _outcome_unknown(error, session_id) from error
        typed = _error_in(response)
        if response.status_code < 500 or (typed is not None and typed.retryable):
            raise typed or _unexpected_response(response)
        cause = typed or _unexpected_response(response)
        raise _outcome_unknown(cause, _session_of(response) or session_id) from cause

    async def post_with_key(
        self, path: str, body: JsonObject, read: Callable[[JsonObject], Read], key: str
    ) -> Read:
        """Post a request that its idempotency key makes safe to repeat, and repeat it until its outcome is known."""
        failures, in_doubt = 0, False
        while True:
            try:
                return await self.post_once(path, body, read, {IDEMPOTENCY_KEY: to_header(key)})
            except HelixError as error:
                unknown = isinstance(error, RemoteEntryOutcomeUnknownError)
                in_doubt |= unknown
                if failures >= self.max_retries or not (unknown or error.retryable):
                    if not in_doubt:
                        raise
                    # A refusal of the repeat says nothing of the attempt whose reply was lost.
                    raise RemoteEntryOutcomeUnknownError(
                        f"The server may have acted on this request. Send it again with idempotency_key={key!r}. "
                        f"{error.__cause__ if unknown else error}",
                        session_id=body.get("sessionId"),
                    ) from error
            await back_off(failures)
            failures += 1

    async def retrying(
        self,
        path: str,
        read: Callable[[JsonObject], Read],
        *,
        query: JsonObject | None = None,
        body: JsonObject | None = None,
    ) -> Read:
        """Send a read or a stop, and repeat it while it fails with a retryable error."""
        return _decoded(await self._until_answered(path, query, body), read)

    async def download(self, path: str, query: JsonObject) -> tuple[str, bytes]:
        """A file's media type and bytes. It is repeated like any read."""
        response = await self._until_answered(path, query, None)
        if not response.headers.get("content-disposition", "").startswith("attachment"):
            raise _unexpected_response(response)
        return response.headers.get("content-type", "application/octet-stream"), response.content

    async def _until_answered(
        self, path: str, query: JsonObject | None, body: JsonObject | None
    ) -> httpx.Response:
        failures = 0
        while True:
            try:
                response = await self._send(self._request(path, query=query, body=body))
                if response.is_success:
                    return response
                raise _read_failure(response)
            except HelixError as error:
                if not error.retryable or failures >= self.max_retries:
                    raise
            await back_off(failures)
            failures += 1

    async def attach(self, query: JsonObject) -> AsyncGenerator[tuple[str | None, Frame], None]:
        """Yield the frames of one connection, each with the id of the run that the server is following."""
        request = self._request("/sse", query=query, headers={"Accept": "text/event-stream"})
        response = await self._send(request, stream=True)
        async with aclosing(response):
            with _network_errors_as(StreamDropError):
                if not response.is_success:
                    await response.aread()
                    raise _read_failure(response)
                if not response.headers.get("content-type", "").startswith("text/event-stream"):
                    raise _unexpected_response(response)
                decoder, run_id = EventDecoder(), response.headers.get(RUN_ID)
                async for piece in response.aiter_bytes():
                    for event in decoder.feed(piece):
                        if (frame := decode_frame(event)) is not None:
                            yield run_id, frame

    def _request(
        self,
        path: str,
        *,
        query: JsonObject | None = None,
        body: JsonObject | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> httpx.Request:
        """Build a request. If this raises, nothing has been sent."""
        if self._http.is_closed:
            raise SetupError("This HelixClient is closed. Its runs go on; reach them through a new one.")
        content_type = {} if body is None else {"Content-Type": "application/json"}
        try:
            return self._http.build_request(
                "GET" if body is None else "POST",
                self._url + path,
                params=query,
                content=None if body is None else dumps(body),
                headers={**self._headers, **content_type, **(headers or {})},
                timeout=self._timeout,
            )
        except (UnicodeError, httpx.InvalidURL) as error:
            raise InvalidInputError(
                "An id, a cursor or a header is too long, or holds a character that HTTP cannot carry."
            ) from error

    async def _send(self, request: httpx.Request, *, stream: bool = False) -> httpx.Response:
        with _network_errors_as(TransportError):
            return await self._http.send(request, auth=self._auth, stream=stream, follow_redirects=False)


@contextmanager
def _network_errors_as(failure: type[HelixError]) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        # Only the class is named, since its text can hold a URL or a header.
        raise failure(f"The connection to the server failed ({type(error).__name__}).") from error


def _decoded(response: httpx.Response, read: Callable[[JsonObject], Read]) -> Read:
    try:
        return read(loads(response.content))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _unexpected_response(response) from error


def _session_of(response: httpx.Response) -> str | None:
    return from_header(response.headers.get(SESSION_ID, "")) or None


def _error_in(response: httpx.Response) -> HelixError | None:
    """The error that a response reports, or `None` if the response is not a Helix server's."""
    try:
        return error_of(response.status_code, loads(response.content), _session_of(response))
    except ValueError:
        return None


def _unexpected_response(response: httpx.Response) -> HelixError:
    return HelixError(
        f"The answer, with status {response.status_code}, is not a Helix server's. "
        "Check the URL, and any proxy on the way.",
        code="transport_unexpected_response",
        retryable=response.status_code in _BUSY,
    )


def _read_failure(response: httpx.Response) -> HelixError:
    """The error for a failed read or stop. Those are safe to repeat, so a 5xx makes the error retryable."""
    error = _error_in(response) or _unexpected_response(response)
    error.retryable |= response.is_server_error and not isinstance(error, CommitOutcomeUnknownError)
    return error


def _outcome_unknown(cause: HelixError, session_id: str | None) -> RemoteEntryOutcomeUnknownError:
    return RemoteEntryOutcomeUnknownError(
        f"The server may have acted on this request, so read the session's status first. {cause}",
        session_id=session_id,
    )
