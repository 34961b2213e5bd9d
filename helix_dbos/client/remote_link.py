"""A parent's link to a child in another service.

The parent chooses the child's id. So after a lost reply or a crash, it can ask whether the child exists.
"""

import asyncio
import inspect
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import cache, partial
from typing import Any

import httpx

from helix_dbos.answers import Answer
from helix_dbos.client.http import HelixClient
from helix_dbos.client.remote_address import RemoteService, checked_headers, origin_of
from helix_dbos.client.remote_vetting import vetted_chunk, vetted_detail, vetted_result
from helix_dbos.client.transport import back_off
from helix_dbos.context import CallContext
from helix_dbos.errors import ABANDONED, HelixError, NotFoundError, RemoteEntryOutcomeUnknownError, describe
from helix_dbos.messages import DEPTH
from helix_dbos.results import PendingKind, RunResult
from helix_dbos.signatures import is_async
from helix_dbos.wire.frames import ChunkFrame, End, Frame

_FIRST_CONTACT_RETRIES = 10
"""An unreachable service is given up on sooner at the start, when there is no child's work to lose."""
_ANSWER_SENDS = 4
_LATE_START_SECONDS = (0.5, 1, 2)
_TIMED_OUT = "No answer came in time."

_POOL = httpx.Limits(keepalive_expiry=2)  # An entry must not meet a server that is hanging up.
_logger = logging.getLogger("helix_dbos")
_ssl_context = cache(httpx.create_ssl_context)  # Loading the certificates takes longer than a request does.


class _FreshHeaders(httpx.Auth):
    """Asks for credentials before each request, since a child can outlast a token.

    Nothing has been sent when the function fails, so it is asked again even for an entry.
    """

    def __init__(self, function: Callable[[CallContext], Any], call: CallContext, max_retries: int) -> None:
        self._function = function
        self._call = call
        self._max_retries = max_retries

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        request.headers.update(checked_headers(await self._ask(), "a remote agent"))
        yield request

    async def _ask(self) -> object:
        give, failures = partial(self._function, self._call), 0
        while True:
            try:
                given = give() if is_async(self._function) else await asyncio.to_thread(give)
                return await given if inspect.isawaitable(given) else given
            except Exception as error:
                if failures >= self._max_retries:
                    raise HelixError(f"Its headers function raised {describe(error)}") from error
            await back_off(failures)
            failures += 1


class RemoteLink:
    """The `ChildLink` of a remote agent."""

    def __init__(self, service: RemoteService, session_id: str, call: CallContext, depth: int) -> None:
        self._service = service
        self._id = session_id
        self._call = call
        self._depth = depth
        self._http = service.http_client
        self._ended: RunResult | None = None

    def _client(self, max_retries: int | None = None) -> HelixClient:
        service = self._service
        retries = service.max_retries if max_retries is None else min(max_retries, service.max_retries)
        self._http = self._http or httpx.AsyncClient(verify=_ssl_context(), limits=_POOL)
        return HelixClient(
            service.url,
            headers=None if callable(service.headers) else service.headers,
            auth=_FreshHeaders(service.headers, self._call, retries) if callable(service.headers) else None,
            max_retries=retries,
            http_client=self._http,
        )

    @contextmanager
    def _attributing_errors(self) -> Iterator[None]:
        """Name the remote agent in any error. The error is rebuilt, so that the service cannot choose its class."""
        who = f"Remote agent '{self._service.agent_name}' at {origin_of(self._service.url, 'The URL')}"
        try:
            yield
        except RemoteEntryOutcomeUnknownError as error:
            raise RemoteEntryOutcomeUnknownError(
                f"{who} may or may not have got the request: it gave no answer.", session_id=self._id
            ) from error
        except HelixError as error:
            code = vetted_detail(error)["code"]
            raise HelixError(f"{who}: {error.message}", code=code, retryable=error.retryable) from error
        except Exception as error:
            raise HelixError(
                f"{who} gave an answer that cannot be read ({type(error).__name__}).",
                code="transport_unexpected_response",
            ) from error

    async def start(self, message: str) -> None:
        with self._attributing_errors():
            with suppress(NotFoundError):
                await self._client(_FIRST_CONTACT_RETRIES).status(self._id)
                return
            try:
                # A dead replica's `/start` may still be on its way. The shared key makes the two one run.
                await self._client().start(
                    self._service.agent_name,
                    message,
                    session_id=self._id,
                    metadata={DEPTH: self._depth},
                    idempotency_key=self._id,
                )
            except RemoteEntryOutcomeUnknownError as unknown:
                try:
                    await self._client().status(self._id)
                except HelixError:
                    raise unknown from unknown.__cause__

    async def was_aborted(self) -> bool:
        """A child's status does not show an abort that has yet to take effect, so the abort is sent again."""
        client = self._client()
        with self._attributing_errors(), suppress(NotFoundError):
            await client.abort(self._id, ABANDONED)
            while (status := await client.status(self._id)).status in ("queued", "active"):
                await asyncio.sleep(0.1)
            return bool(
                status.result and status.result.error and status.result.error.code == "framework_cancelled"
            )
        return False

    async def retry(self) -> None:
        with self._attributing_errors():
            await self._client().retry(self._id, idempotency_key=self._call.run_id)

    async def answer(self, tool_call_id: str, kind: PendingKind, answer: Answer) -> None:
        """Send an answer until the child no longer waits for it. A repeat is safe, since the first answer wins."""
        with self._attributing_errors():
            for sends in range(1, _ANSWER_SENDS + 1):
                waiting = (await self._client().status(self._id)).pending
                if all(call.tool_call_id != tool_call_id for call in waiting):
                    return
                try:
                    await self._send_answer(tool_call_id, kind, answer)
                    return
                except HelixError as error:
                    if sends == _ANSWER_SENDS or error.category != "transport":
                        raise
                await back_off(sends)

    async def _send_answer(self, call_id: str, kind: PendingKind, answer: Answer) -> None:
        client, value = self._client(), _TIMED_OUT if answer.kind == "timeout" else answer.value
        if answer.kind == "approved":
            await client.approve(self._id, call_id, arguments=answer.arguments)
        elif kind == "approval":
            await client.deny(self._id, call_id, reason=value)
        elif answer.kind == "result":
            await client.submit_tool_result(self._id, call_id, result=value)
        else:
            await client.submit_tool_result(self._id, call_id, error=value)

    async def frames(self, after: int) -> AsyncGenerator[Frame, None]:
        rounds, dropped = 0, 0
        with self._attributing_errors():
            while True:
                paused = False
                async with aclosing(self._client().frames(self._id, from_sequence=after)) as frames:
                    async for frame in frames:
                        if not isinstance(frame, ChunkFrame):
                            paused = isinstance(frame, End) and frame.status == "paused"
                            yield frame
                            continue
                        after = frame.sequence
                        if (chunk := vetted_chunk(frame.chunk)) is not None:
                            yield ChunkFrame(after, chunk)
                        elif (dropped := dropped + 1) == 1:
                            _logger.warning("Leaving out malformed chunks of remote child %s", self._id)
                status = await self._client().status(self._id)
                # Only its own service can signal it, so the parent stays with it instead of pausing.
                signalled_there = any(call.kind == "signal" for call in status.pending)
                if not paused or (status.status == "paused" and not signalled_there):
                    self._ended = status.result
                    return
                await back_off(rounds)  # Its own service answers it, and a later run begins.
                rounds += 1

    async def result(self) -> RunResult:
        with self._attributing_errors():
            return vetted_result(
                self._service.agent_name, self._ended or await self._client().result(self._id)
            )

    async def stop(self, *, abort: bool) -> None:
        """A stop can overtake the `/start` that it cut short, so it is sent again if the child is not found."""
        client = self._client()
        with self._attributing_errors():
            for seconds in (0, *_LATE_START_SECONDS):
                await asyncio.sleep(seconds)
                with suppress(NotFoundError):
                    await (client.abort(self._id, ABANDONED) if abort else client.interrupt(self._id))
                    return

    async def aclose(self) -> None:
        if self._http is not None and self._http is not self._service.http_client:
            await self._http.aclose()
