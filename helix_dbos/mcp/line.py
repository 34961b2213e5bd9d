"""One event loop's connection to a server, replaced whenever it stops answering."""

import asyncio
from importlib import import_module
from typing import TYPE_CHECKING

from helix_dbos.errors import HelixError
from helix_dbos.mcp.listing import Listing
from helix_dbos.mcp.server import Server

if TYPE_CHECKING:
    from helix_dbos.mcp.connection import Connection


class Line:
    """Gives out a working connection to one server, and tracks whether the server's tools have changed."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._connections: list[Connection] = []  # The last is current; the others are finishing calls.
        self._changes = 0
        self._changes_listed = 0
        self.listing_lock = asyncio.Lock()
        """Held while the tools are listed after a change, so that runs share one listing."""

    @property
    def tools_changed(self) -> bool:
        """Whether the tools may have changed since the last try at listing them began."""
        return self._changes > self._changes_listed

    def _note_change(self) -> None:
        self._changes += 1

    async def connection(self) -> "Connection":
        if not self._connections:  # The import takes a second, which the loop cannot spare.
            await asyncio.to_thread(import_module, "helix_dbos.mcp.connection")
        from helix_dbos.mcp.connection import Connection

        known = self._connections[-1:]
        if known and await known[0].answers():
            return known[0]
        if known == self._connections[-1:]:  # Otherwise a call beside this one has replaced it.
            closing = [old for old in self._connections if not old.task.done()]
            self._connections = [*closing, Connection(self._server, self._note_change)]
        return self._connections[-1]

    async def list_tools(self, seconds: float | None) -> Listing:
        """List the tools. Even a failure clears `tools_changed`, or a server that is down would delay every step."""
        changes = self._changes
        try:
            async with asyncio.timeout(seconds):
                connection = await self.connection()
                await connection.subscribed()
                changes = self._changes
                listing = await connection.list_tools()
        except (HelixError, TimeoutError):
            self._changes_listed = changes
            raise
        self._changes_listed = changes
        return listing

    async def aclose(self) -> None:
        await asyncio.gather(*(connection.aclose() for connection in self._connections))
