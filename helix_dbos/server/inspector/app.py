"""The inspector as an ASGI app: who may use it, and the files of its page."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import ASGIApp

from helix_dbos.errors import InvalidInputError, SetupError
from helix_dbos.runtime.catalog import Catalog
from helix_dbos.runtime.service import Service
from helix_dbos.server.gate import Caller, Gate, call_app
from helix_dbos.server.inspector import api
from helix_dbos.server.origins import check_origin
from helix_dbos.server.parsing import RequestModel
from helix_dbos.server.routing import Route, not_found, served
from helix_dbos.wire.failures import RequestRefused

Operator = Callable[[Request], str | Awaitable[str | None] | None]

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def build_inspector(
    service: Callable[[], Service], catalog: Catalog, *, authorize: Operator, chat_agent: str | None = None
) -> ASGIApp:
    """Build the app of `Helix.inspector`. With a `chat_agent`, the page can also start sessions."""
    if not callable(authorize):
        raise InvalidInputError(
            "inspector() needs authorize=, a function from a request to an operator's name."
        )
    gate = Gate(
        service=service,
        catalog=catalog,
        authenticate=partial(_operator, authorize),
        authorize=_allow_everything,
        chat_agent=chat_agent,
        on_pending="cancel",
        allow_state=False,
        allow_file_urls=False,
        max_body_bytes=1024 * 1024,
        max_metadata_bytes=0,
        heartbeat=15.0,
    )
    static = files(__package__) / "static"
    assets = [_asset(file.name, file.read_bytes()) for file in static.iterdir()]
    table = [*filter(None, assets), *api.ROUTES, *([api.START] if chat_agent else [])]
    return Router(served(gate, table), default=not_found("The inspector has no such page."))


async def _operator(authorize: Operator, request: Request) -> str:
    check_origin(request)
    name = await call_app(authorize, request)
    if not name:
        raise RequestRefused(403, "The inspector is for operators only.")
    if not isinstance(name, str):
        raise SetupError("The inspector's authorize must return the operator's name, or None to refuse.")
    return name


async def _allow_everything(access: object) -> bool:
    return True


def _asset(name: str, content: bytes) -> Route | None:
    if (media_type := _MEDIA_TYPES.get(name.rpartition(".")[2])) is None:
        return None

    async def asset(caller: Caller, request: RequestModel) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return Route("GET", "/" if name == "index.html" else f"/static/{name}", asset)
