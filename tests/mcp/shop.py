"""A real MCP server: `mcp_shop.py LOG` over stdio, or `mcp_shop.py LOG FD` over HTTP on an open socket.

Each call appends "PID TOOL" to the log. With LEGACY set, it speaks only the protocol that has sessions.
"""

import asyncio
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field
from starlette.responses import Response

server = MCPServer("shop", log_level="CRITICAL")
log = Path(sys.argv[1])


def note(tool):
    with log.open("a") as lines:
        lines.write(f"{os.getpid()} {tool}\n")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    note("add")
    return a + b


@server.tool(name="stock.level")
def stock(item: str) -> dict[str, object]:
    return {"item": item, "left": 3, "shop": os.getenv("SHOP")}


@server.tool(name="stock_level")
def twin() -> str:
    return "twin"


@server.tool()
def refuse() -> str:
    raise ToolError("out of stock")


@server.tool()
def bulk(size: int) -> str:
    note("bulk")
    return "x" * size


@server.tool()
def greet(name: Annotated[str, Field(pattern=r"^\p{L}+$")], times: int = 1) -> str:
    return name * times


@server.tool(structured_output=False)
def photo():
    return ["A photo:", Image(data=b"not really", format="png")]


@server.tool()
async def hang() -> str:
    note("hang")
    await asyncio.sleep(100)
    return "late"


@server.tool()
def die_once() -> str:
    note("die_once")
    if log.read_text().count("die_once") == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


@server.tool()
async def open_till(ctx: Context) -> str:
    server.add_tool(lambda: "paid", name="pay")
    await ctx.notify_tools_changed()
    return "open"


def guarded(app):
    async def guard(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer open-sesame":
            return await Response(status_code=401)(scope, receive, send)
        if os.getenv("LEGACY") and headers.get(b"mcp-method") == b"server/discover":
            return await Response(status_code=400)(scope, receive, send)
        return await app(scope, receive, send)

    return guard


if len(sys.argv) == 2:
    server.run()
else:
    config = uvicorn.Config(guarded(server.streamable_http_app()), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
