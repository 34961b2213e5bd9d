"""Putting the routes together as one ASGI app."""

from collections.abc import Callable
from typing import Any

from starlette.routing import Route, Router
from starlette.types import ASGIApp, Lifespan

from helix_dbos.access import Authenticate, Authorize
from helix_dbos.agent import Agent
from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import check_count, check_seconds
from helix_dbos.mail import OnBusy
from helix_dbos.results import OnPending
from helix_dbos.runtime.catalog import Catalog
from helix_dbos.runtime.service import Service
from helix_dbos.server import chat, files, mail
from helix_dbos.server.gate import Gate
from helix_dbos.server.openapi import Description
from helix_dbos.server.routes import ROUTES
from helix_dbos.server.routing import not_found, served


def build_app(
    service: Callable[[], Service],
    catalog: Catalog,
    lifespan: Lifespan[Any],
    *,
    authenticate: Authenticate | None,
    authorize: Authorize | None,
    allow_unauthenticated: bool,
    chat_agent: Agent[Any, Any] | str | None,
    on_pending: OnPending,
    on_busy: OnBusy,
    allow_state: bool,
    allow_file_urls: bool,
    max_body_bytes: int,
    max_metadata_bytes: int,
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
    if on_busy not in ("reject", "queue", "steer"):
        raise InvalidInputError("on_busy must be 'reject', 'queue' or 'steer'.")
    check_count(max_body_bytes, "max_body_bytes")
    check_count(max_metadata_bytes, "max_metadata_bytes")
    check_seconds(heartbeat or 0, "heartbeat")
    gate = Gate(
        service=service,
        catalog=catalog,
        authenticate=authenticate,
        authorize=authorize,
        chat_agent=_chat_agent(catalog, chat_agent),
        on_pending=on_pending,
        on_busy=on_busy,
        allow_state=allow_state,
        allow_file_urls=allow_file_urls,
        max_body_bytes=max_body_bytes,
        max_metadata_bytes=max_metadata_bytes,
        heartbeat=heartbeat,
    )
    table = [*ROUTES, *mail.ROUTES, *files.ROUTES, *chat.ROUTES]
    # A bare router, unlike a Starlette app, leaves the host's own app as `request.app` for `authenticate`.
    return Router(
        [*served(gate, table), Route("/openapi.json", Description(table), name="openapi")],
        redirect_slashes=False,
        default=not_found("There is no such route. The routes are listed in openapi.json."),
        lifespan=lifespan,
    )


def _chat_agent(catalog: Catalog, chosen: Agent[Any, Any] | str | None) -> str | None:
    if chosen is not None:
        return catalog.name_of(chosen)
    names = list(catalog.listed)
    return names[0] if len(names) == 1 else None
