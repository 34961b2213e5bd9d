"""A request to an ASGI app, with no client's cost in it."""

import asyncio
import json
from typing import Any

from starlette.types import ASGIApp, Message


async def post(app: ASGIApp, path: str, body: dict[str, Any]) -> bytes:
    """Send JSON, and return the whole body of the response."""
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    pieces = []

    async def send(message: Message) -> None:
        pieces.append(message.get("body", b""))

    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
    await app(scope, incoming.get, send)
    return b"".join(pieces)
