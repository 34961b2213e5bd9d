"""A stand-in for Slack, which keeps each shop's threads in memory. Nothing here knows about helix-dbos.

What people do reaches the desk's webhook twice, and again until it is acknowledged.
What the desk posts appears once for each idempotency key.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from uuid import uuid4

import httpx
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

threads: defaultdict[tuple[str, str], dict[str, dict[str, Any]]] = defaultdict(dict)
undelivered: asyncio.Queue[dict[str, Any]] = asyncio.Queue()


def thread_of(request: Request) -> dict[str, dict[str, Any]]:
    return threads[request.path_params["shop"], request.path_params["thread"]]


async def act(request: Request) -> Response:
    """A person writes in a thread, or presses a button."""
    thread, event = thread_of(request), await request.json() | request.path_params | {"id": str(uuid4())}
    thread[event["id"]] = event
    event["opened_by"] = next(iter(thread.values()))["author"]
    undelivered.put_nowait(event)
    undelivered.put_nowait(event)
    return Response()


async def post(request: Request) -> Response:
    """The desk writes in a thread."""
    new = await request.json() | {"author": "desk", "attempts": 0}
    kept = thread_of(request).setdefault(request.headers["idempotency-key"], new)
    kept["attempts"] += 1
    return Response()


async def read(request: Request) -> Response:
    return JSONResponse(list(thread_of(request).values()))


async def acknowledged(client: httpx.AsyncClient, event: dict[str, Any]) -> bool:
    with suppress(httpx.TransportError):
        return (await client.post(os.environ["WEBHOOK_URL"], json=event)).is_success
    return False


async def deliver() -> None:
    headers = {"x-webhook-secret": os.environ["WEBHOOK_SECRET"]}
    async with httpx.AsyncClient(headers=headers, trust_env=False) as client:
        while True:
            event = await undelivered.get()
            while not await acknowledged(client, event):
                await asyncio.sleep(0.1)


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    delivering = asyncio.create_task(deliver())
    yield
    delivering.cancel()


app = Starlette(
    routes=[
        Route("/{shop}/threads/{thread}", read),
        Route("/{shop}/threads/{thread}/events", act, methods=["POST"]),
        Route("/{shop}/threads/{thread}/posts", post, methods=["POST"]),
    ],
    lifespan=lifespan,
)
