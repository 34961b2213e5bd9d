"""One connection to an MCP server. The only module that imports the `mcp` package."""

import asyncio
import contextvars
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from helix_dbos.errors import HelixError, describe
from helix_dbos.limits import POSTGRES_MAX_JSONB_BYTES
from helix_dbos.mcp.server import Listed, Server
from helix_dbos.values.json import Json, JsonObject

_MAX_PAGES = 100
_MISADDRESSED = (401, 403, 404, 405)


class Connection:
    """Opens at once, in a task of its own: anyio's scopes must be left by the task that entered them."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._client: Client | None = None
        self._failure: Exception | None = None
        self._http_error: int | None = None
        self._server_errors = 0
        self._users = 0
        self._retired = False
        self._abandoned = False  # Whether a call was given up on since the last answer to a ping.
        self._ping: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()
        self._unwanted = asyncio.Event()
        self.task = asyncio.create_task(self._live(), context=contextvars.Context())

    async def _live(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                async with asyncio.timeout(self._server.connect_timeout):
                    client = Client(self._transport(), cache=None)
                    self._client = await stack.enter_async_context(client)
                self._settled.set()
                await self._unwanted.wait()
        except Exception as error:
            self._failure = error
        finally:
            self._client = None
            self._settled.set()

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
        """The package reports a 401 and a 502 in the same words."""
        if response.request.method == "POST":
            self._http_error = response.status_code if response.is_error else None
            self._server_errors += response.is_server_error

    def _unreachable(self, error: BaseException | None) -> HelixError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return self._server.unreachable(self._explain(error), retryable=not self._is_misconfigured(error))

    def _is_misconfigured(self, error: BaseException | None) -> bool:
        if isinstance(error, MCPError) and not isinstance(error, SessionNotFoundError):
            return self._http_error in _MISADDRESSED or error.code == types.METHOD_NOT_FOUND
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
        await self._settled.wait()
        if self._client is None:
            raise self._unreachable(self._failure)
        return self._client

    async def answers(self) -> bool:
        """Ask something harmless, so that a connection which died earlier is not taken for a cut call.

        Callers share one ping. It outlives them, or those with short timeouts would never find a server hung.
        """
        if not self._retired:
            if self._ping is None or self._ping.done():
                self._ping = asyncio.create_task(self._retire_if_silent(), context=contextvars.Context())
            await asyncio.wait([self._ping])
        return not self._retired

    async def _retire_if_silent(self) -> None:
        if await self._pings():
            self._abandoned = False
        else:
            self._retire()

    async def _pings(self) -> bool:
        try:
            client = await self.opened()
            async with asyncio.timeout(self._server.connect_timeout):
                await client.session.send_request(types.PingRequest(), types.EmptyResult)
        except TimeoutError:  # A server that works on one call at a time may be busy, not hung.
            return self._users > 0 and not self._abandoned
        except MCPError as error:  # Newer protocol versions have no ping, and saying so is an answer too.
            return error.code == types.METHOD_NOT_FOUND and not isinstance(error, SessionNotFoundError)
        except Exception:
            return False
        return True

    async def list_tools(self) -> list[Listed]:
        with self._in_use():
            client, cursor = await self.opened(), None
            found: list[Listed] = []
            try:
                async with asyncio.timeout(self._server.connect_timeout):
                    for _ in range(_MAX_PAGES):
                        page = await client.list_tools(cursor=cursor)
                        found += [Listed(t.name, t.description or "", t.input_schema) for t in page.tools]
                        if not (cursor := page.next_cursor):
                            return found
            except Exception as error:
                raise self._unreachable(error) from None
        raise self._server.unreachable(f"its list of tools goes on past {_MAX_PAGES} pages", retryable=False)

    async def call(self, name: str, arguments: JsonObject) -> Json:
        """Send a call once, and return its result."""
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
                raise self._server.failed(name, error.message) from None
            except Exception as error:
                raise self._server.failed(name, f"its answer is not valid. {describe(error)}") from None
        if result.is_error:
            raise HelixError(_text(result.content) or f"Tool '{name}' failed.", code="tool_failed")
        return _value(result)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self._retired:
                self._retire()

    def _retire(self) -> None:
        """Close once the calls under way have ended."""
        self._retired = True
        if not self._users:
            self._unwanted.set()

    async def aclose(self) -> None:
        self._unwanted.set()
        if not self._settled.is_set():
            self.task.cancel()
        if self._ping is not None:
            self._ping.cancel()
        await asyncio.wait([self.task, self._ping or self.task])


def _value(result: types.CallToolResult) -> Json:
    structured = result.structured_content
    if structured is None:
        return _text(result.content)
    # Servers wrap a value that is not an object in one.
    return (
        structured["result"] if isinstance(structured, dict) and [*structured] == ["result"] else structured
    )


def _text(blocks: list[types.ContentBlock]) -> str:
    return "\n".join(map(_block_text, blocks))


def _block_text(block: types.ContentBlock) -> str:
    """A tool's result is JSON, and base64 in it would only cost tokens, so binary content is just named."""
    match block:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case (
            types.ResourceLink(uri=uri) | types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri))
        ):
            return f"[resource: {uri}]"
    return f"[{block.type} left out: {getattr(block, 'mime_type', 'unknown type')}]"
