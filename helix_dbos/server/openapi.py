"""The OpenAPI description of the routes."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import get_args

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from helix_dbos.messages import Role
from helix_dbos.results import PendingKind, Status
from helix_dbos.server.responses import json_response
from helix_dbos.store.listing import MAX_PAGE
from helix_dbos.values.json import MAX_ID_BYTES, JsonObject
from helix_dbos.wire.bodies import present
from helix_dbos.wire.headers import IDEMPOTENCY_KEY

TEXT: JsonObject = {"type": "string"}
ID: JsonObject = {"type": "string", "minLength": 1, "maxLength": MAX_ID_BYTES}
OBJECT: JsonObject = {"type": "object"}
EVENTS: JsonObject = {"text/event-stream": {}}
_COUNT: JsonObject = {"type": "integer", "minimum": 0}
_FLAG: JsonObject = {"type": "boolean"}
_TIME: JsonObject = {"type": "string", "format": "date-time"}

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


def record(required: JsonObject, optional: JsonObject | None = None) -> JsonObject:
    """The schema of an object with these keys."""
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def as_json(schema: JsonObject) -> JsonObject:
    """The `content` of a JSON body."""
    return {"application/json": {"schema": schema}}


def parameter(name: str, place: str, schema: JsonObject, text: str, *, required: bool = False) -> JsonObject:
    """A parameter in the `query`, a `header` or the `path`."""
    return {"name": name, "in": place, "schema": schema, "description": text, "required": required}


def operation(
    name: str,
    summary: str,
    answer: JsonObject,
    *,
    body: JsonObject | None = None,
    parameters: Sequence[JsonObject] = (),
) -> JsonObject:
    """One method of a path, with the failures that every route shares. `answer` is the 200's `content`."""
    failures = {status: {"$ref": f"#/components/responses/{status}"} for status in _FAILURES}
    return present(
        operationId=name,
        summary=summary,
        parameters=list(parameters) or None,
        requestBody=body and {"required": True, "content": as_json(body)},
        responses={"200": {"description": "Done.", "content": answer}, **failures},
    )


def _named(name: str) -> JsonObject:
    return {"$ref": f"#/components/schemas/{name}"}


def _list_of(schema: JsonObject) -> JsonObject:
    return {"type": "array", "items": schema}


def _one_of(*values: str) -> JsonObject:
    return {"type": "string", "enum": list(values)}


_STANDING = {
    "sessionId": ID,
    "status": _one_of(*get_args(Status)),
    "runId": TEXT,
    "pending": _list_of(_named("PendingCall")),
}
_OUTCOME = {"output": {}, "errorDetail": _named("ErrorDetail"), "errorFields": OBJECT}
_HISTORY = _list_of(_named("Message"))
_INPUT_PARTS = [
    TEXT,
    record({"type": _one_of("text"), "text": TEXT}),
    record(
        {"type": _one_of("file"), "mediaType": TEXT},
        {"data": TEXT | {"contentEncoding": "base64"}, "url": TEXT, "filename": TEXT},
    ),
]
_SCHEMAS = {
    "Error": record(
        {"error": TEXT, "code": TEXT},
        {"retryable": _FLAG, "cause": TEXT, "limitBytes": _COUNT, "sizeBytes": _COUNT},
    ),
    "ErrorDetail": record({"message": TEXT, "code": TEXT, "category": TEXT, "retryable": _FLAG}),
    "Input": {"anyOf": [TEXT, _list_of({"anyOf": _INPUT_PARTS})]},
    "Started": record({"sessionId": ID, "streamId": ID, "runId": TEXT, "startSequence": _COUNT}),
    "PendingCall": record(
        {"toolCallId": ID, "toolName": TEXT, "arguments": OBJECT, "kind": _one_of(*get_args(PendingKind))},
        {"createdAt": _TIME, "expiresAt": _TIME, "resultSchema": OBJECT},
    ),
    "Message": record(
        {
            "id": ID,
            "role": _one_of(*get_args(Role)),
            "parts": _list_of(OBJECT),
            "metadata": OBJECT,
            "runId": {"type": ["string", "null"]},
            "createdAt": _TIME,
        }
    ),
    "Status": record(_STANDING, _OUTCOME | {"text": TEXT, "state": OBJECT, "usage": OBJECT}),
    "Snapshot": record(
        _STANDING | {"messages": _HISTORY, "state": OBJECT, "streamSequence": _COUNT},
        _OUTCOME | {"staged": _HISTORY},
    ),
}

_SESSION = parameter("sessionId", "query", ID, "The session.", required=True)
_RUN = parameter("runId", "query", TEXT, "One of the session's runs. By default, the current one.")
_FULL = parameter("full", "query", _FLAG, "Include the optional keys.")
_KEY = parameter(IDEMPOTENCY_KEY, "header", ID, "A repeat of the key on a session returns the first run.")
_ON_SESSION = {"sessionId": ID}


def _entry(name: str, summary: str, required: JsonObject, optional: JsonObject | None = None) -> JsonObject:
    body = record(required, optional)
    return {"post": operation(name, summary, as_json(_named("Started")), body=body, parameters=[_KEY])}


def _stop(name: str, summary: str) -> JsonObject:
    body = record(_ON_SESSION, {"reason": TEXT})
    return {"post": operation(name, summary, as_json(record(_ON_SESSION)), body=body)}


def _read(name: str, summary: str, answer: JsonObject, *parameters: JsonObject) -> JsonObject:
    return {"get": operation(name, summary, answer, parameters=[_SESSION, *parameters])}


_PATHS = {
    "/start": _entry(
        "start",
        "Create a session and begin its first turn.",
        {"agentType": TEXT, "message": _named("Input")},
        {"sessionId": ID, "state": OBJECT, "metadata": OBJECT},
    ),
    "/resume": _entry(
        "resume",
        "Go on, or with a message begin the next turn.",
        _ON_SESSION,
        {"message": _named("Input"), "agentType": TEXT},
    ),
    "/retry": _entry("retry", "Repeat a failed turn from its last good checkpoint.", _ON_SESSION),
    "/submit-tool-result": {
        "post": operation(
            "submitToolResult",
            "Answer a pending call. The first answer wins.",
            as_json(
                record(
                    {"status": _one_of("accepted", "already_completed", "unknown_tool_call")}, {"runId": TEXT}
                )
            ),
            body=record(
                _ON_SESSION | {"toolCallId": ID},
                {"result": {}, "error": TEXT, "approved": _FLAG, "reason": TEXT},
            )
            | {"oneOf": [{"required": [key]} for key in ("result", "error", "approved")]},
        )
    },
    "/interrupt": _stop("interrupt", "Stop the run, keeping its text so far. It can be resumed."),
    "/abort": _stop("abort", "Stop the run, and fail it with framework_cancelled."),
    "/status": _read("status", "How a run stands.", as_json(_named("Status")), _RUN, _FULL),
    "/snapshot": _read("snapshot", "The session at one instant.", as_json(_named("Snapshot")), _FULL),
    "/messages": _read(
        "messages",
        "A page of the history, oldest first.",
        as_json(record({"items": _HISTORY, "nextCursor": {"type": ["string", "null"]}})),
        parameter("cursor", "query", TEXT, "The nextCursor of the page before."),
        parameter("limit", "query", _COUNT | {"minimum": 1, "maximum": MAX_PAGE}, "By default, 100."),
    ),
    "/sse": _read(
        "stream",
        "Follow a run until it ends.",
        EVENTS,
        _RUN,
        parameter("fromSequence", "query", _COUNT, "Send what follows this. By default, the run's start."),
        parameter("Last-Event-ID", "header", _COUNT, "As fromSequence, and wins over it."),
    ),
}


def openapi_route(more_paths: JsonObject) -> Route:
    """`/openapi.json`. It says nothing of the app's agents or sessions, so it asks for no credentials."""

    async def openapi(request: Request) -> Response:
        failures = {
            status: {"description": text, "content": as_json(_named("Error"))}
            for status, text in _FAILURES.items()
        }
        return json_response(
            {
                "openapi": "3.1.0",
                "info": {"title": "helix-dbos", "version": version("helix-dbos")},
                "servers": [{"url": request.scope.get("root_path") or "/"}],
                "paths": _PATHS | more_paths,
                "components": {"schemas": _SCHEMAS, "responses": failures},
            }
        )

    return Route("/openapi.json", openapi)
