"""The routes that start, answer, stop and read runs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.routing import Route

from helix_dbos.answers import UNSET, Answer
from helix_dbos.errors import InvalidInputError, StreamDropError
from helix_dbos.runtime.service.entries import Started, session_id_for
from helix_dbos.server.gate import Caller, Gate
from helix_dbos.server.reading import count, flag
from helix_dbos.server.responses import EventStream, json_response
from helix_dbos.values.json import JsonObject, check_id
from helix_dbos.wire import bodies
from helix_dbos.wire.events import encode_batch, encode_frame
from helix_dbos.wire.frames import Fail, Frame, StoredChunks
from helix_dbos.wire.headers import IDEMPOTENCY_KEY, RUN_ID, from_header

_LETTING_GO = encode_frame(
    Fail(StreamDropError("The server let go of this stream. Attach again from your cursor."), True)
)


def routes(gate: Gate) -> list[Route]:
    """Every route but the chat's."""
    return [
        gate.route("POST", "/start", start),
        gate.route("POST", "/resume", resume),
        gate.route("POST", "/retry", retry),
        gate.route("POST", "/submit-tool-result", submit_tool_result),
        gate.route("POST", "/interrupt", interrupt),
        gate.route("POST", "/abort", abort),
        gate.route("GET", "/status", status),
        gate.route("GET", "/snapshot", snapshot),
        gate.route("GET", "/messages", messages),
        gate.route("GET", "/sse", sse),
    ]


async def start(caller: Caller) -> Response:
    body = await caller.body()
    if body.get("sessionId") is not None:
        caller.about(body["sessionId"])
    if not isinstance(body.get("agentType"), str):
        raise InvalidInputError("agentType must be the name of an agent.")
    if body.get("state") is not None and not caller.gate.allow_state:
        raise InvalidInputError("Callers may not set state here. The app can allow it with allow_state=True.")
    agent = caller.runtime.catalog.name_of(body["agentType"], trusted=False)
    options = {
        "agent": agent,
        "message": bodies.input_from_json(body.get("message"), urls=caller.gate.allow_file_urls),
        "state": body.get("state"),
        "metadata": body.get("metadata"),
        "idempotency_key": _idempotency_key(caller),
    }
    if not caller.session_id:  # It is chosen now, so that a failure can name the session to read.
        caller.about(session_id_for(caller.entry("start", None, **options)))
    session = await caller.find()
    await caller.check("start", agent, session)
    return _started(await caller.enter("start", session, must_be_new=True, **options))


async def resume(caller: Caller) -> Response:
    body = await session_body(caller)
    given, agent = body.get("message"), body.get("agentType")
    if not isinstance(agent, str | None):
        raise InvalidInputError("agentType must be the name of an agent.")
    message = None if given is None else bodies.input_from_json(given, urls=caller.gate.allow_file_urls)
    session, key = await caller.admit("resume"), _idempotency_key(caller)
    return _started(await caller.enter("resume", session, agent=agent, message=message, idempotency_key=key))


async def retry(caller: Caller) -> Response:
    await session_body(caller)
    session = await caller.admit("retry")
    return _started(await caller.enter("retry", session, idempotency_key=_idempotency_key(caller)))


async def submit_tool_result(caller: Caller) -> Response:
    body = await session_body(caller)
    # Both are checked before the session is read, or a 400 would tell a stranger that it exists.
    answer, call_id = _answer(body), check_id(body.get("toolCallId"), "toolCallId")
    session = await caller.gate.helix.session(caller.session_id)
    result = await caller.answer(session, call_id, answer)
    return json_response(bodies.present(status=result.status, runId=result.run_id))


async def interrupt(caller: Caller) -> Response:
    await _admit_stop(caller)
    await caller.gate.helix.interrupt(caller.session_id)
    return json_response({"sessionId": caller.session_id})


async def abort(caller: Caller) -> Response:
    reason = await _admit_stop(caller)
    await caller.gate.helix.abort(caller.session_id, reason)
    return json_response({"sessionId": caller.session_id})


async def status(caller: Caller) -> Response:
    query = _session_query(caller)
    full = flag(query.get("full"), "full")
    await caller.admit("read")
    run = await caller.runtime.reads.run(caller.session_id, query.get("runId"))
    standing = bodies.SessionStatus(caller.session_id, run.run_id, run.status, run.result)
    return json_response(bodies.status_to_json(standing, full=full))


async def snapshot(caller: Caller) -> Response:
    full = flag(_session_query(caller).get("full"), "full")
    await caller.admit("read")
    found = await caller.gate.helix.snapshot(caller.session_id)
    return json_response(bodies.snapshot_to_json(found, full=full))


async def messages(caller: Caller) -> Response:
    query = _session_query(caller)
    limit = count(query.get("limit", "100"), "limit") or 0
    await caller.admit("read")
    page = await caller.gate.helix.messages(caller.session_id, cursor=query.get("cursor"), limit=limit)
    return json_response(bodies.page_to_json(page))


async def sse(caller: Caller) -> Response:
    query = _session_query(caller)
    cursor = count(caller.request.headers.get("last-event-id") or None, "Last-Event-ID")
    if cursor is None:
        cursor = count(query.get("fromSequence") or None, "fromSequence")
    session = await caller.admit("read")
    run_id = query.get("runId", session.run_id)
    batches = await caller.runtime.reads.batches(caller.session_id, from_sequence=cursor, run_id=run_id)
    return EventStream(
        _encoded(batches), heartbeat=caller.gate.heartbeat, farewell=_LETTING_GO, headers={RUN_ID: run_id}
    )


async def _encoded(batches: AsyncGenerator[Frame | StoredChunks, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(batches):
        async for batch in batches:
            yield encode_batch(batch)


async def session_body(caller: Caller) -> JsonObject:
    body = await caller.body()
    caller.about(body.get("sessionId", ""))
    return body


def _session_query(caller: Caller) -> dict[str, str]:
    query = dict(caller.request.query_params)
    caller.about(query.get("sessionId", ""))
    return query


async def _admit_stop(caller: Caller) -> str | None:
    reason = (await session_body(caller)).get("reason")
    if not isinstance(reason, str | None):
        raise InvalidInputError("reason must be text.")
    await caller.admit("stop")
    return reason


def _idempotency_key(caller: Caller) -> str | None:
    key = caller.request.headers.get(IDEMPOTENCY_KEY)
    return key and from_header(key)


def _answer(body: JsonObject) -> Answer:
    approved, error = body.get("approved"), body.get("error")
    if ("result" in body) + (error is not None) + (approved is not None) != 1:
        raise InvalidInputError("Give exactly one of result, error and approved.")
    if approved is None:
        return Answer.outcome(result=body.get("result", UNSET), error=error)
    if not isinstance(approved, bool):
        raise InvalidInputError("approved must be true or false.")
    return Answer.decision(approved, reason=body.get("reason"))


def _started(run: Started) -> Response:
    ids = {"sessionId": run.session_id, "streamId": run.session_id, "runId": run.run_id}
    return json_response({**ids, "startSequence": run.start_sequence})
