"""One connection to an MCP server. The only module that imports the `mcp` package."""

import asyncio
import contextvars
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client import IncomingMessage, MCPMessage, SendNext
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from helix_dbos.errors import HelixError, describe
from helix_dbos.limits import POSTGRES_MAX_JSONB_BYTES
from helix_dbos.mcp.listing import Listing, named_entries
from helix_dbos.mcp.results import in_words
from helix_dbos.mcp.server import Server
from helix_dbos.values.json import JsonObject, clean_text

_MAX_PAGES = 100
_MISCONFIGURED_STATUSES = (401, 403, 404, 405)
_AS_SENT = "helix-dbos/as-sent"
_SUBSCRIBING_SECONDS = 1.0
"""How long a listing waits for the subscription to changes. One that begins later costs a second listing."""
_LONGEST_PAUSE = 60.0


class Connection:
    """A connection that begins to open as soon as it is made.

    It lives in a task of its own, because anyio's scopes must be left by the task that entered them. `on_change` is
    called whenever the server's tools may have changed.
    """

    def __init__(self, server: Server, on_change: Callable[[], None]) -> None:
        self._server = server
        self._on_change = on_change
        self._subscribed = asyncio.Event()
        self._client: Client | None = None
        self._failure: Exception | None = None
        self._http_error: int | None = None
        self._server_errors = 0
        self._requests_under_way = 0
        self._retired = False
        self._abandoned = False  # Whether a call was given up on since the last answer to a ping.
        self._ping: asyncio.Task[None] | None = None
        self._handshake_ended = asyncio.Event()
        self._closing = asyncio.Event()
        self.task = asyncio.create_task(self._hold_open(), context=contextvars.Context())

    async def _hold_open(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                async with asyncio.timeout(self._server.connect_timeout):
                    client = Client(
                        self._transport(),
                        cache=None,
                        message_handler=self._note_message,
                        middleware=[_keep_as_sent],
                        validate_tool_results=False,
                    )
                    self._client = await stack.enter_async_context(client)
                self._on_change()  # A server that has restarted may be another version.
                self._handshake_ended.set()
                async with asyncio.TaskGroup() as tasks:
                    subscription = tasks.create_task(self._stay_subscribed(client))
                    await self._closing.wait()
                    subscription.cancel()
        except Exception as error:
            self._failure = error
        finally:
            self._client = None
            self._handshake_ended.set()

    async def _note_message(self, message: IncomingMessage) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_change()

    async def _stay_subscribed(self, client: Client) -> None:
        """Since protocol 2026-07-28 a server tells of changes only when asked. They come to `_note_message`."""
        tools = client.server_capabilities.tools
        if client.protocol_version not in MODERN_PROTOCOL_VERSIONS or not (tools and tools.list_changed):
            self._subscribed.set()
            return
        pause = 0.1
        while True:
            with suppress(MCPError, SubscriptionLost):
                async with client.listen(tools_list_changed=True) as changes:
                    if changes.honored.tools_list_changed:
                        self._on_change()  # What changed while nobody listened is not told again.
                    self._subscribed.set()
                    async for _ in changes:
                        pause = 0.1
            self._subscribed.set()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def subscribed(self) -> None:
        """Wait, briefly, until a change to the tools would be noticed."""
        await self.opened()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._subscribed.wait(), _SUBSCRIBING_SECONDS)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        server = self._server
        if not isinstance(server.address, str):
            program, *arguments = server.address
            command = StdioServerParameters(command=program, args=arguments, env=server.env, cwd=server.cwd)
            # `sys.stderr` may have been replaced by something that is no file, as in a notebook.
            errors: Any = sys.__stderr__ or subprocess.DEVNULL
            async with stdio_client(command, errors) as streams:
                yield streams
            return
        async with (
            httpx2.AsyncClient(
                headers=server.headers,
                timeout=httpx2.Timeout(None, connect=server.connect_timeout),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
                event_hooks={"response": [self._note_status]},
            ) as http,
            streamable_http_client(
                server.address,
                http_client=http,
                max_sse_event_size=POSTGRES_MAX_JSONB_BYTES,  # The store's own limits judge a result.
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    async def _note_status(self, response: httpx2.Response) -> None:
        """Record the HTTP status, because the `mcp` package reports a 401 and a 502 in the same words."""
        if response.request.method == "POST":
            self._http_error = response.status_code if response.is_error else None
            self._server_errors += response.is_server_error

    def _unreachable(self, error: BaseException | None) -> HelixError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return self._server.unreachable(self._explain(error), retryable=not self._is_misconfigured(error))

    def _is_misconfigured(self, error: BaseException | None) -> bool:
        if isinstance(error, MCPError) and not isinstance(error, SessionNotFoundError):
            return self._http_error in _MISCONFIGURED_STATUSES or error.code == types.METHOD_NOT_FOUND
        return isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)

    def _explain(self, error: BaseException | None) -> str:
        match error:
            case None:
                return "it closed the connection"
            case TimeoutError():
                return f"it did not answer in {self._server.connect_timeout:g} s"
            case OSError():
                return f"it could not be started ({error.strerror})"
            case MCPError() if self._http_error:
                return f"it answered HTTP {self._http_error}"
            case MCPError():
                return error.message
        return type(error).__name__  # Its text may quote a header.

    async def opened(self) -> Client:
        """Wait for the handshake."""
        await self._handshake_ended.wait()
        if self._client is None:
            raise self._unreachable(self._failure)
        return self._client

    async def answers(self) -> bool:
        """Whether the server answers a ping. Without one, a connection that died earlier would look like a cut call.

        Callers share one ping. It goes on if they give up, so that short timeouts cannot hide a hung server.
        """
        if not self._retired:
            if self._ping is None or self._ping.done():
                self._ping = asyncio.create_task(self._retire_if_silent(), context=contextvars.Context())
            await asyncio.wait([self._ping])
        return not self._retired

    async def _retire_if_silent(self) -> None:
        if await self._answers_ping():
            self._abandoned = False
        else:
            self._retire()

    async def _answers_ping(self) -> bool:
        try:
            client = await self.opened()
            async with asyncio.timeout(self._server.connect_timeout):
                await client.session.send_request(types.PingRequest(), types.EmptyResult)
        except TimeoutError:  # A server that works on one call at a time may be busy, not hung.
            return self._requests_under_way > 0 and not self._abandoned
        except MCPError as error:  # Newer protocol versions have no ping, and saying so is an answer too.
            return error.code == types.METHOD_NOT_FOUND and not isinstance(error, SessionNotFoundError)
        except Exception:
            return False
        return True

    async def list_tools(self) -> Listing:
        with self._in_use():
            client = await self.opened()
            try:
                async with asyncio.timeout(self._server.connect_timeout):
                    entries = await _all_pages(client)
            except Exception as error:
                raise self._unreachable(error) from None
        if entries is None:
            raise self._server.unreachable(
                f"its list of tools goes on past {_MAX_PAGES} pages", retryable=False
            )
        return Listing(entries, clean_text(client.instructions or "").strip())

    async def call(self, name: str, arguments: JsonObject) -> JsonObject:
        """Send a call once, and return the server's answer as it was sent."""
        with self._in_use():
            client, server_errors = await self.opened(), self._server_errors
            try:
                result = await client.call_tool(name, arguments)
            except asyncio.CancelledError:
                self._abandoned = True
                raise
            except ConnectionClosedError:
                raise self._server.cut(name) from None
            except MCPError as error:
                if error.code == types.INTERNAL_ERROR and self._server_errors > server_errors:
                    raise self._server.cut(name) from None  # A gateway may have given up on a live call.
                if error.code == types.PARSE_ERROR:
                    raise self._server.unreadable(name, error.message) from None
                details = "" if error.data in (None, "") else f" {in_words(error.data)}"
                raise self._server.failed(name, error.message + details) from None
            except Exception as error:
                raise self._server.unreadable(name, describe(error)) from None
        return _as_sent(result)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._requests_under_way += 1
        try:
            yield
        finally:
            self._requests_under_way -= 1
            if self._retired:
                self._retire()

    def _retire(self) -> None:
        """Close once the calls under way have ended."""
        self._retired = True
        if not self._requests_under_way:
            self._closing.set()

    async def aclose(self) -> None:
        self._closing.set()
        if not self._handshake_ended.is_set():
            self.task.cancel()
        if self._ping is not None:
            self._ping.cancel()
        await asyncio.wait([self.task, self._ping or self.task])


async def _all_pages(client: Client) -> dict[str, JsonObject] | None:
    """Every tool by name, or `None` if the pages do not end.

    An empty cursor is a cursor. But some servers mean "no more" by it, and then refuse it or start again.
    """
    entries: dict[str, JsonObject] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor == "" and error.code == types.INVALID_PARAMS:
                return entries
            raise
        found = named_entries(_as_sent(page))
        has_started_again = (
            cursor == "" and found.keys() <= entries.keys() and (found or page.next_cursor == "")
        )
        entries |= found
        if page.next_cursor is None or has_started_again:
            return entries
        cursor = page.next_cursor
    return None


async def _keep_as_sent(message: MCPMessage[Any], call_next: SendNext) -> JsonObject:
    """Hide an answer's content from the `mcp` package, which would refuse all of it for one odd part.

    The answer as it was sent goes in `_meta`, where `_as_sent` finds it. The package is still given the tools'
    schemas, since those say which arguments are also sent as HTTP headers.
    """
    answer = await call_next(message)
    if message.method == "tools/list":
        tools = [
            {"name": name, "inputSchema": _header_schema(entry)}
            for name, entry in named_entries(answer).items()
        ]
        return answer | {"tools": tools, "_meta": {_AS_SENT: answer}}
    if message.method == "tools/call" and answer.get("resultType", "complete") == "complete":
        return {"resultType": "complete", "content": [], "_meta": {_AS_SENT: answer}}
    return answer


def _header_schema(entry: JsonObject) -> JsonObject:
    match entry:
        case {"inputSchema": {"properties": dict(properties)}}:
            return {
                "type": "object",
                "properties": {k: v for k, v in properties.items() if isinstance(v, dict)},
            }
    return {"type": "object"}


def _as_sent(result: types.Result) -> JsonObject:
    answer: JsonObject = (result.meta or {})[_AS_SENT]
    return answer
