"""The desk's webhook. A thread is a session, and an event's id is its idempotency key."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Literal

import httpx
from desk_agent import desk
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from helix_dbos import Helix, NotFoundError

MANAGERS = {"mia"}
STAFF = {"bo", *MANAGERS}
FAILOVER_SECONDS = 1  # The default is 8. This keeps the demo short.

chat = httpx.AsyncClient(base_url=os.environ["CHAT_URL"], trust_env=False)
helix = Helix(os.environ["HELIX_DATABASE_URL"], agents=[desk], deps=chat, failover_after=FAILOVER_SECONDS)


class Event(BaseModel):
    id: str
    thread: str
    author: str
    kind: Literal["message", "approve", "deny"] = "message"
    text: str = ""
    button: str = ""


async def handle(event: Event) -> None:
    """Each verb is durable when it returns, and harmless to repeat."""
    thread, author = event.thread, event.author
    match event.kind:
        case "message" if author in STAFF:
            with suppress(NotFoundError):  # Staff among themselves, in a thread that no customer began.
                await helix.append(
                    thread, event.text, role="assistant", author=author, idempotency_key=event.id
                )
        case "message":
            await helix.send(desk, event.text, session_id=thread, author=author, idempotency_key=event.id)
        case "approve" if author in MANAGERS:
            await helix.approve(thread, event.button, by=author)
        case "deny" if author in MANAGERS:
            await helix.deny(thread, event.button, by=author)


async def webhook(request: Request) -> Response:
    given = request.headers.get("x-webhook-secret", "")
    if not secrets.compare_digest(given.encode(), os.environ["WEBHOOK_SECRET"].encode()):
        return Response(status_code=401)
    await handle(Event.model_validate_json(await request.body()))
    return Response()


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    async with chat, helix:
        yield


app = Starlette(routes=[Route("/webhook", webhook, methods=["POST"])], lifespan=lifespan)
