"""The desk's webhook. A shop is a tenant, a thread is a session, and an event's id is its idempotency key."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Literal

import httpx
from desk_agent import desk, post
from desk_tenants import PRICES, TENANTS
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from helix_dbos import Helix, InvalidInputError, NotFoundError

FAILOVER_SECONDS = 1  # The default is 8. This keeps the demo short.

chat = httpx.AsyncClient(base_url=os.environ["CHAT_URL"], trust_env=False)
helix = Helix(
    os.environ["HELIX_DATABASE_URL"], agents=[desk], deps=chat, prices=PRICES, failover_after=FAILOVER_SECONDS
)


class Event(BaseModel):
    id: str
    shop: str
    thread: str
    opened_by: str
    author: str
    kind: Literal["message", "approve", "deny"] = "message"
    text: str = ""
    button: str = ""
    edits: dict[str, object] | None = None


async def handle(event: Event) -> None:
    """Each verb is durable when it returns, and harmless to repeat."""
    tenant, author = TENANTS[event.shop], event.author
    session_id = f"{event.shop}:{event.thread}"  # Session ids are shared by all tenants. User ids are not.
    match event.kind:
        case "message" if author in tenant.staff:
            with suppress(NotFoundError):  # Staff among themselves, in a thread that no customer began.
                await helix.append(
                    session_id, event.text, role="assistant", author=author, idempotency_key=event.id
                )
        case "message":
            await helix.send(
                desk,
                event.text,
                session_id=session_id,
                tenant_id=event.shop,
                user_id=event.opened_by,  # A session has one owner, whoever else writes in it.
                author=author,
                idempotency_key=event.id,
            )
        case "approve" if author in tenant.managers:
            try:
                await helix.approve(session_id, event.button, by=author, arguments=event.edits)
            except InvalidInputError as error:  # The call still waits, so the manager can try again.
                await post(chat, session_id, f"{event.id}:error", text=f"I cannot make that change. {error}")
        case "deny" if author in tenant.managers:
            await helix.deny(session_id, event.button, by=author)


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
