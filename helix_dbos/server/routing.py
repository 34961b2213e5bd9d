"""An entry in a table of routes, and how a table is served."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_type_hints

from pydantic.fields import FieldInfo
from starlette import routing
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from helix_dbos.errors import NotFoundError
from helix_dbos.server.gate import Caller, Gate
from helix_dbos.server.parsing import HEADER, RequestModel, parse
from helix_dbos.server.reading import read_json
from helix_dbos.server.responses import EventStream, error_response, json_response
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.headers import SESSION_ID, to_header

Place: TypeAlias = Literal["body", "query", "header", "path"]


@dataclass(frozen=True)
class Route:
    """A method and a path, with the function that answers them.

    The handler gets an authenticated `caller` and a parsed `request`, and may raise anything. It returns a
    `Response`, or what to send as JSON. Its annotations say how the request is parsed. With the first line
    of its docstring, they are also the route's OpenAPI description.
    """

    method: Literal["GET", "POST"]
    path: str
    handler: Callable[[Caller, Any], Awaitable[object]]
    _: KW_ONLY
    operation_id: str | None = None
    """By default, the handler's name in camelCase."""

    @cached_property
    def takes(self) -> type[RequestModel]:
        """The model that the handler's `request` is parsed into."""
        model: type[RequestModel] = get_type_hints(self.handler)["request"]
        return model

    @cached_property
    def places(self) -> dict[str, Place]:
        """Where in a request each field is, by its name on the wire."""
        in_path = routing.compile_path(self.path)[2]

        def place_of(field: FieldInfo) -> Place:
            if HEADER in field.metadata:
                return "header"
            if field.alias in in_path:
                return "path"
            return "body" if self.method == "POST" else "query"

        return {field.alias or name: place_of(field) for name, field in self.takes.model_fields.items()}


def served(gate: Gate, table: Iterable[Route]) -> list[routing.Route]:
    """A table as Starlette's routes. They match every method, so that a wrong one gets a typed answer."""
    return [routing.Route(route.path, _Endpoint(gate, route), name=route.handler.__name__) for route in table]


@dataclass(frozen=True)
class _Endpoint:
    gate: Gate
    route: Route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = Caller(self.gate, Request(scope, receive, send))
        try:
            response = await self._answer(caller)
        except Exception as error:
            response = error_response(error, committed=caller.committed)
        if caller.session_id:
            response.headers[SESSION_ID] = to_header(caller.session_id)
        await response(scope, receive, send)

    async def _answer(self, caller: Caller) -> Response:
        if caller.request.method != self.route.method:
            return wrong_method(self.route.method)
        await caller.authenticate()
        values = await self._values(caller.request)
        caller.session_id = self.route.takes.session_in(values) or ""
        answer = await self.route.handler(caller, parse(self.route.takes, values))
        if isinstance(answer, EventStream):
            answer.check_reader = caller.check_again
        return answer if isinstance(answer, Response) else json_response(answer)

    async def _values(self, request: Request) -> JsonObject:
        """Each field's value, from its own place and no other."""
        places, body = self.route.places, {}
        if "body" in places.values():
            body = await read_json(request, self.gate.max_body_bytes, storable=self.route.takes.storable)
        sources: dict[Place, Any] = {
            "body": body,
            "query": request.query_params,
            "header": request.headers,
            "path": request.path_params,
        }
        return {name: sources[place][name] for name, place in places.items() if name in sources[place]}


def wrong_method(*allowed: str) -> Response:
    """The typed 405."""
    headers = {"Allow": ", ".join(allowed)}
    return error_response(HTTPException(405, f"This route takes {' or '.join(allowed)}.", headers))


def not_found(text: str) -> ASGIApp:
    """A router's `default`: the typed 404, in place of Starlette's plain text."""

    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = WebSocketClose() if scope["type"] == "websocket" else error_response(NotFoundError(text))
        await refusal(scope, receive, send)

    return refuse
