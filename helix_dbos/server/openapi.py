"""The OpenAPI description, generated from a table of routes and their models."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from types import UnionType
from typing import Any, get_args, get_type_hints

from pydantic import TypeAdapter
from pydantic.alias_generators import to_camel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import core_schema
from starlette.requests import Request
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from helix_dbos.server.responses import Download, EventStream, NoContent, json_response
from helix_dbos.server.routing import Route, wrong_method
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.failures import ErrorBody

_METHODS = ("GET", "HEAD")
_FAILURES = {
    "400": "The request is malformed. Nothing was written.",
    "401": "The caller is not authenticated.",
    "403": "The caller may not do this.",
    "404": "There is no such session, run or agent, or the caller may not see it.",
    "409": "The session, as it stands, cannot take this. Read it again.",
    "413": "The body, or what it would store, is too large.",
    "415": "The body is not application/json.",
    "500": "The request failed, and part of it may be stored. Read the session before sending it again.",
    "503": "Nothing was stored. Send the request again.",
}


@dataclass(frozen=True)
class Description:
    """The app at `/openapi.json`. It says nothing of agents or sessions, so it asks for no credentials."""

    table: Sequence[Route]

    @cached_property
    def _document(self) -> JsonObject:
        return describe(self.table)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if Request(scope).method in _METHODS:
            response = json_response(self._document | {"servers": [{"url": scope.get("root_path") or "/"}]})
        else:
            response = wrong_method(*_METHODS)
        await response(scope, receive, send)


def describe(table: Sequence[Route]) -> JsonObject:
    """The OpenAPI document of these routes."""
    schemas = _Schemas()
    paths: JsonObject = {}
    for route in table:
        paths.setdefault(compile_path(route.path)[1], {})[route.method.lower()] = _operation(route, schemas)
    failure = _as_json(schemas.of(ErrorBody, "serialization"))
    failures = {status: {"description": text, "content": failure} for status, text in _FAILURES.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "helix-dbos", "version": version("helix-dbos")},
        "paths": paths,
        "components": {"schemas": schemas.named, "responses": failures},
    }


class _Generator(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        """A `Body` suffix only keeps a class apart from the result that it carries."""
        return super().normalize_name(name).removesuffix("Body")

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonObject:
        """A field that is `None` by default is described as a key to leave out, not as a null."""
        if schema.get("default") is not None:
            return super().default_schema(schema)
        inner = self.generate_inner(schema["schema"])
        kinds = [kind for kind in inner.pop("anyOf", [{}]) if kind != {"type": "null"}]
        return inner | (kinds[0] if len(kinds) == 1 else {"anyOf": kinds})


class _Schemas:
    """Makes schemas, and collects the named ones that they refer to."""

    def __init__(self) -> None:
        self.named: JsonObject = {}

    def of(self, kind: Any, mode: JsonSchemaMode) -> JsonObject:
        """A model's schema is a reference to its name."""
        schema = self.inline(list[kind], mode)
        return dict(schema["items"])

    def inline(self, kind: Any, mode: JsonSchemaMode) -> JsonObject:
        schema = TypeAdapter(kind).json_schema(
            mode=mode, ref_template="#/components/schemas/{model}", schema_generator=_Generator
        )
        for name, named in schema.pop("$defs", {}).items():
            named.pop("title", None)
            if self.named.setdefault(name, named) != named:
                raise TypeError(f"Two different schemas are named {name}. Rename one of their models.")
        schema.pop("title", None)
        return schema


def _operation(route: Route, schemas: _Schemas) -> JsonObject:
    failures = {status: {"$ref": f"#/components/responses/{status}"} for status in _FAILURES}
    return {
        "operationId": route.operation_id or to_camel(route.handler.__name__),
        "summary": (inspect.getdoc(route.handler) or "").partition("\n")[0],
        **_request(route, schemas),
        "responses": _answers(route, schemas) | failures,
    }


def _request(route: Route, schemas: _Schemas) -> JsonObject:
    """The request's model, split into its parameters and its body."""
    body = schemas.inline(route.takes, "validation")
    required = body.pop("required", [])
    described: JsonObject = {}
    for name, place in route.places.items():
        if place != "body":
            schema = body["properties"].pop(name)
            text = {"description": schema.pop("description")} if "description" in schema else {}
            parameter = {"name": name, "in": place, "schema": schema, **text, "required": name in required}
            described.setdefault("parameters", []).append(parameter)
    if body["properties"]:
        body["required"] = [name for name in required if name in body["properties"]]
        described["requestBody"] = {"required": True, "content": _as_json(body)}
    return described


def _answers(route: Route, schemas: _Schemas) -> JsonObject:
    returned = get_type_hints(route.handler)["return"]
    answers: JsonObject = {}
    for kind in get_args(returned) if isinstance(returned, UnionType) else [returned]:
        if kind is NoContent:
            answers["204"] = {"description": "There is nothing to send."}
        elif kind is Download:
            answers["200"] = {"description": "The bytes, under their own media type.", "content": {"*/*": {}}}
        elif kind is EventStream:
            answers["200"] = {"description": "Done.", "content": {EventStream.media_type: {}}}
        else:
            answers["200"] = {"description": "Done.", "content": _as_json(schemas.of(kind, "serialization"))}
    return answers


def _as_json(schema: JsonObject) -> JsonObject:
    return {"application/json": {"schema": schema}}
