"""What the inspector's page asks of the server. These routes are private to the page."""

import json

from starlette.responses import Response
from starlette.routing import Route

from helix_dbos.answers import Answer
from helix_dbos.errors import InvalidInputError
from helix_dbos.server.gate import Caller, Gate
from helix_dbos.server.inspector.records import record
from helix_dbos.server.inspector.timeline import read_session
from helix_dbos.server.reading import count
from helix_dbos.server.responses import json_response
from helix_dbos.server.routes import interrupt, retry, session_body, sse
from helix_dbos.values.json import JsonObject, check_id

_PAGE = 50


def routes(gate: Gate) -> list[Route]:
    reads = {
        "overview": overview,
        "sessions": sessions,
        "inbox": inbox,
        "summary": summary,
        "session": session,
    }
    writes = {"answer": answer, "stop": interrupt, "retry": retry, "resume": resume, "fork": fork}
    return [
        gate.route("GET", "/api/stream", sse),
        *(gate.route("GET", f"/api/{name}", handler) for name, handler in reads.items()),
        *(gate.route("POST", f"/api/{name}", handler) for name, handler in writes.items()),
        *([gate.route("POST", "/api/send", send)] if gate.chat_agent else []),
    ]


async def overview(caller: Caller) -> Response:
    waiting = await caller.gate.helix.pending(kind="approval", limit=_PAGE)
    tally = {"waiting": len(waiting.items), "more": waiting.next_cursor is not None}
    return json_response({"operator": caller.user_id, "chatAgent": caller.gate.chat_agent, **tally})


async def sessions(caller: Caller) -> Response:
    return json_response(record(await caller.gate.helix.sessions(**_filters(caller, "status"))))


async def inbox(caller: Caller) -> Response:
    return json_response(record(await caller.gate.helix.pending(**_filters(caller, "kind"))))


async def summary(caller: Caller) -> Response:
    return json_response(record(await caller.gate.helix.session(_asked_about(caller))))


async def session(caller: Caller) -> Response:
    last = count(caller.request.query_params.get("last"), "last")
    return json_response(await read_session(caller.gate.helix, _asked_about(caller), last=last))


async def answer(caller: Caller) -> Response:
    body = await session_body(caller)
    if not isinstance(body.get("approved"), bool):
        raise InvalidInputError("approved must be true or false.")
    decision = Answer.decision(body["approved"], reason=body.get("reason"))
    return json_response(
        record(await caller.answer(await caller.admit("answer"), body.get("toolCallId"), decision))
    )


async def resume(caller: Caller) -> Response:
    """Unlike the public route, this one takes no message: an operator does not speak for the user."""
    await session_body(caller)
    return json_response(record(await caller.enter("resume", await caller.admit("resume"))))


async def fork(caller: Caller) -> Response:
    checkpoint_id = check_id((await session_body(caller)).get("checkpointId"), "checkpointId")
    return json_response({"sessionId": await caller.gate.helix.fork(caller.session_id, checkpoint_id)})


async def send(caller: Caller) -> Response:
    body, helix = await caller.body(), caller.gate.helix
    message = body.get("message", "")
    if body.get("sessionId") is None:
        run = await helix.start(caller.gate.chat_agent or "", message)
    else:
        run = await helix.resume(caller.about(body["sessionId"]), message or "")
    return json_response({"sessionId": run.session_id})


def _asked_about(caller: Caller) -> str:
    return caller.about(caller.request.query_params.get("sessionId", ""))


def _filters(caller: Caller, own: str) -> JsonObject:
    query = caller.request.query_params
    try:
        metadata = json.loads(query.get("metadata") or "null")
    except (ValueError, RecursionError):
        raise InvalidInputError(
            'The metadata filter must be a JSON object, such as {"plan": "pro"}.'
        ) from None
    named = {own: own, "agent": "agent", "user_id": "userId", "cursor": "cursor"}
    return {name: query.get(key) or None for name, key in named.items()} | {
        "metadata": metadata,
        "limit": _PAGE,
    }
