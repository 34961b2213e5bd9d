"""The kinds of answer: JSON, a failure, nothing, a file, and a stream of events."""

import asyncio
import logging
import math
import random
import re
import signal
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from helix_dbos.errors import HelixError
from helix_dbos.messages import File
from helix_dbos.values.json import Json, dumps
from helix_dbos.wire.failures import RequestRefused, failure_of
from helix_dbos.wire.sse import HEARTBEAT

log = logging.getLogger("helix_dbos.server")

_SHUTDOWN_CHECK_SECONDS = 0.5
_MOST_SECONDS_UNCHECKED = 30
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(; ?[\w-]+=[\w.+-]+)*", re.ASCII)
# nginx buffers unless it is told not to, and other proxies and compressors heed no-transform.
_UNBUFFERED = {"Cache-Control": "no-cache, no-store, no-transform", "X-Accel-Buffering": "no"}


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A JSON answer that no cache keeps. `body` may hold models."""
    fixed = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(dumps(body), status, {**fixed, **(headers or {})}, "application/json")


def error_response(error: Exception, *, committed: bool = False) -> Response:
    """The answer to any exception. One that is the server's own fault is logged in full."""
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):  # An app's `authenticate` may raise this, as FastAPI's helpers do.
        headers.update(error.headers or {})
        error = RequestRefused(error.status_code, str(error.detail))
    failure = failure_of(error, committed=committed)
    if not isinstance(error, HelixError):
        log.error("A request failed unexpectedly.", exc_info=error)
    elif failure.status >= 500:
        log.warning("A request failed with %s: %s", error.code, error)
    if failure.status == 503:
        headers.setdefault("Retry-After", "1")
    return json_response(failure.body, failure.status, headers)


class NoContent(Response):
    """A 204 that no cache keeps."""

    def __init__(self) -> None:
        super().__init__(status_code=204, headers={"Cache-Control": "no-store"})


class Download(Response):
    """A file that a browser saves and never runs, whatever its type says."""

    def __init__(self, file: File) -> None:
        name = quote(file.filename or "file", safe="")
        media_type = file.media_type if _MEDIA_TYPE.fullmatch(file.media_type) else "application/octet-stream"
        super().__init__(
            file.data,
            headers={
                "Content-Type": media_type,
                "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
                "Content-Security-Policy": "default-src 'none'; sandbox",
                "Cross-Origin-Resource-Policy": "same-site",
                "X-Content-Type-Options": "nosniff",
                "Cache-Control": "no-store",
            },
        )


class EventStream(Response):
    """Sends encoded events as they come, with a heartbeat whenever it has been quiet.

    `events` is closed when the reader leaves. If it raises, the reader loses access, or the server begins to
    shut down, the body ends with `farewell`, which must tell the reader that the stream was cut short.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        events: AsyncGenerator[bytes, None],
        *,
        heartbeat: float,
        farewell: bytes,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({**_UNBUFFERED, **(headers or {})})
        self._events = events
        self._heartbeat = heartbeat
        self._farewell = farewell
        self._beat_at = math.inf
        self._sending = asyncio.Lock()
        self.check_reader: Callable[[], Awaitable[None]] | None = None
        """Awaited at intervals. It raises if the reader may read no more."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        self._beat_at = time.monotonic() + self._heartbeat
        tasks = [
            asyncio.create_task(work)
            for work in (
                self._relay(send),
                self._tick(send),
                self._watch_access(send),
                _disconnected(receive),
            )
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            with suppress(OSError):  # How some servers say that the reader has gone.
                done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _relay(self, send: Send) -> None:
        """Send each event. Nothing is read ahead, so a slow reader holds up only its own stream."""
        async with aclosing(self._events) as events:
            while True:
                try:
                    event = await anext(events)
                except StopAsyncIteration:
                    return await self._send(send, b"", last=True)
                except Exception as error:
                    log.warning(
                        "A stream was cut short: %r", error, exc_info=not isinstance(error, HelixError)
                    )
                    return await self._send(send, self._farewell, last=True)
                await self._send(send, event)

    async def _tick(self, send: Send) -> None:
        """Send heartbeats, and end the stream at shutdown. One slow timer does both, so a write needs no timer."""
        while not _server_is_shutting_down():
            await asyncio.sleep(min(self._heartbeat / 2, _SHUTDOWN_CHECK_SECONDS))
            if time.monotonic() >= self._beat_at:
                await self._send(send, HEARTBEAT)
        await self._send(send, self._farewell, last=True)

    async def _watch_access(self, send: Send) -> None:
        """End the stream if its reader loses access. As a task of its own, a slow check holds up nothing else."""
        interval = min(2 * self._heartbeat, _MOST_SECONDS_UNCHECKED)
        while True:
            # Readers who attach together, as after a deploy, drift apart.
            await asyncio.sleep(interval * random.uniform(0.8, 1))
            try:
                if self.check_reader is not None:
                    await self.check_reader()
            except (HelixError, HTTPException) as refusal:
                log.info("A stream was ended, since its reader is no longer let in: %s", refusal)
                break
            except Exception:
                log.exception("A stream was ended, since its reader could not be checked.")
                break
        await self._send(send, self._farewell, last=True)

    async def _send(self, send: Send, body: bytes, *, last: bool = False) -> None:
        await self._sending.acquire()
        await send({"type": "http.response.body", "body": body, "more_body": not last})
        self._beat_at = time.monotonic() + self._heartbeat
        if not last:  # Otherwise the lock is kept, and nothing can follow.
            self._sending.release()


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _server_is_shutting_down() -> bool:
    """Uvicorn waits for open responses before it tells the app, so ask the owner of its signal handler."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return getattr(server, "should_exit", False) is True
