"""Putting the routes together as one ASGI app."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.routing import Route, Router
from starlette.types import ASGIApp

from helix_dbos.access import Authenticate, Authorize
from helix_dbos.agent import Agent
from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import check_count, check_seconds
from helix_dbos.results import OnPending
from helix_dbos.server import chat
from helix_dbos.server.gate import Gate
from helix_dbos.server.openapi import Description
from helix_dbos.server.routes import ROUTES
from helix_dbos.server.routing import not_found, served

if TYPE_CHECKING:
    from helix_dbos.helix import Helix


def build_app(
    helix: Helix,
    *,
    authenticate: Authenticate | None,
    authorize: Authorize | None,
    allow_unauthenticated: bool,
    chat_agent: Agent[Any, Any] | str | None,
    on_pending: OnPending,
    allow_state: bool,
    allow_file_urls: bool,
    max_body_bytes: int,
    heartbeat: float,
) -> ASGIApp:
    """Check the options of `Helix.asgi`, and build its app. The Helix need not be open yet."""
    if authenticate is None and allow_unauthenticated is not True:
        raise InvalidInputError(
            "asgi() needs authenticate=, a function from a request to its user's id. "
            "To let anyone reach every session, pass allow_unauthenticated=True."
        )
    if not all(callback is None or callable(callback) for callback in (authenticate, authorize)):
        raise InvalidInputError("authenticate and authorize must be functions.")
    if on_pending not in ("cancel", "reject"):
        raise InvalidInputError("on_pending must be 'cancel' or 'reject'.")
    check_count(max_body_bytes, "max_body_bytes")
    check_seconds(heartbeat or 0, "heartbeat")
    gate = Gate(
        helix=helix,
        authenticate=authenticate,
        authorize=authorize,
        chat_agent=_chat_agent(helix, chat_agent),
        on_pending=on_pending,
        allow_state=allow_state,
        allow_file_urls=allow_file_urls,
        max_body_bytes=max_body_bytes,
        heartbeat=heartbeat,
    )
    table = [*ROUTES, *chat.ROUTES]
    # A bare router, unlike a Starlette app, leaves the host's own app as `request.app` for `authenticate`.
    return Router(
        [*served(gate, table), Route("/openapi.json", Description(table), name="openapi")],
        redirect_slashes=False,
        default=not_found("There is no such route. The routes are listed in openapi.json."),
        lifespan=partial(_lifespan, helix),
    )


def _chat_agent(helix: Helix, chosen: Agent[Any, Any] | str | None) -> str | None:
    if chosen is not None:
        return helix._catalog.name_of(chosen)
    names = list(helix._catalog.listed)
    return names[0] if len(names) == 1 else None


@asynccontextmanager
async def _lifespan(helix: Helix, app: object) -> AsyncIterator[None]:
    """Runs only when the app is served alone: a host does not pass its lifespan on to a mount."""
    async with AsyncExitStack() as stack:
        if helix._open is None:
            await stack.enter_async_context(helix)
        yield
