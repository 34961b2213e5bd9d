"""The routes that start, answer, stop and read runs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from helix_dbos.errors import InvalidInputError, StreamDropError
from helix_dbos.runtime.service.committer import Started
from helix_dbos.server.files import with_links
from helix_dbos.server.gate import Caller
from helix_dbos.server.inputs import check_metadata, read_input
from helix_dbos.server.requests import (
    AnswerRequest,
    MessagesRequest,
    ResumeRequest,
    RetryRequest,
    SnapshotRequest,
    StartRequest,
    StatusRequest,
    StopRequest,
    StreamRequest,
)
from helix_dbos.server.responses import EventStream
from helix_dbos.server.routing import Route
from helix_dbos.session.model import Stop
from helix_dbos.wire.bodies import (
    AnswerBody,
    MessagePageBody,
    SessionBody,
    SessionStatus,
    SnapshotBody,
    StartedBody,
    StatusBody,
)
from helix_dbos.wire.events import encode_batch, encode_frame
from helix_dbos.wire.frames import Fail, Frame, StoredChunks
from helix_dbos.wire.headers import RUN_ID

_LETTING_GO = encode_frame(
    Fail(StreamDropError("The server let go of this stream. Attach again from your cursor."), True)
)


async def start(caller: Caller, request: StartRequest) -> StartedBody:
    """Create a session and begin its first turn."""
    if request.state is not None and not caller.gate.allow_state:
        raise InvalidInputError("Callers may not set state here. The app can allow it with allow_state=True.")
    check_metadata(request.metadata, max_bytes=caller.gate.max_metadata_bytes)
    agent = caller.gate.catalog.name_of(request.agent_type, trusted=False)
    options = {
        "agent": agent,
        "message": read_input(request.message, urls=caller.gate.allow_file_urls),
        "state": request.state,
        "metadata": request.metadata,
        "idempotency_key": request.idempotency_key,
    }
    if not caller.session_id:  # It is chosen now, so that a failure can name the session to read.
        caller.session_id = await caller.service.entries.session_id_for(
            caller.entry("start", None, **options)
        )
    session = await caller.find()
    await caller.check("start", agent, session)
    return _started(await caller.enter("start", session, must_be_new=True, **options))


async def resume(caller: Caller, request: ResumeRequest) -> StartedBody:
    """Go on, or with a message begin the next turn."""
    given = request.message
    options = {
        "agent": request.agent_type,
        "message": None if given is None else read_input(given, urls=caller.gate.allow_file_urls),
        "idempotency_key": request.idempotency_key,
    }
    return _started(await caller.enter("resume", await caller.admit("resume"), **options))


async def retry(caller: Caller, request: RetryRequest) -> StartedBody:
    """Repeat a failed turn from its last good checkpoint."""
    session = await caller.admit("retry")
    return _started(await caller.enter("retry", session, idempotency_key=request.idempotency_key))


def _started(run: Started) -> StartedBody:
    return StartedBody(
        session_id=run.session_id,
        stream_id=run.session_id,
        run_id=run.run_id,
        start_sequence=run.start_sequence,
    )


async def submit_tool_result(caller: Caller, request: AnswerRequest) -> AnswerBody:
    """Answer a pending call. The first answer wins."""
    answer = request.answer()  # Before the session is read, or a 400 would tell a stranger that it exists.
    session = await caller.session()
    result = await caller.answer(session, request.tool_call_id, answer)
    return AnswerBody(status=result.status, run_id=result.run_id)


async def interrupt(caller: Caller, request: StopRequest) -> SessionBody:
    """Stop the run, keeping its text so far. It can be resumed."""
    await caller.admit("stop")
    await caller.service.stops.request(request.session_id, Stop("interrupt"))
    return SessionBody(session_id=request.session_id)


async def abort(caller: Caller, request: StopRequest) -> SessionBody:
    """Stop the run, and fail it with framework_cancelled."""
    await caller.admit("stop")
    await caller.service.stops.request(request.session_id, Stop.abort(request.reason))
    return SessionBody(session_id=request.session_id)


async def status(caller: Caller, request: StatusRequest) -> StatusBody:
    """How a run stands."""
    await caller.admit("read")
    run = await caller.service.reads.run(request.session_id, request.run_id)
    standing = SessionStatus(request.session_id, run.run_id, run.status, run.result)
    return StatusBody.of(standing, full=request.full)


async def snapshot(caller: Caller, request: SnapshotRequest) -> SnapshotBody:
    """The session at one instant."""
    await caller.admit("read")
    if request.files == "inline":
        return SnapshotBody.of(await caller.service.reads.snapshot(request.session_id), full=request.full)
    stored = await caller.service.reads.stored_snapshot(request.session_id)
    linked = replace(
        stored, messages=with_links(caller, stored.messages), staged=with_links(caller, stored.staged)
    )
    return SnapshotBody.of(linked, full=request.full)


async def messages(caller: Caller, request: MessagesRequest) -> MessagePageBody:
    """A page of the history, oldest first."""
    await caller.admit("read")
    lists, cursor, limit = caller.service.lists, request.cursor, request.limit
    if request.files == "inline":
        return MessagePageBody.of(await lists.messages(request.session_id, cursor=cursor, limit=limit))
    page = await lists.stored_messages(request.session_id, cursor=cursor, limit=limit)
    return MessagePageBody.of(replace(page, items=with_links(caller, page)))


async def sse(caller: Caller, request: StreamRequest) -> EventStream:
    """Follow a run until it ends or, with follow, a session for as long as the caller reads."""
    session, reads = await caller.admit("read"), caller.service.reads
    run_id, cursor = request.run_id, request.cursor
    if run_id is None and request.follow and cursor is not None:
        run_id = await reads.run_at(request.session_id, cursor)
    run_id = session.run_id if run_id is None else run_id
    if request.follow:
        batches = await reads.later_batches(
            request.session_id, from_sequence=cursor, run_id=run_id, between_runs=caller.check_again
        )
    else:
        batches = await reads.batches(request.session_id, from_sequence=cursor, run_id=run_id)
    return EventStream(
        _encoded(batches), heartbeat=caller.gate.heartbeat, farewell=_LETTING_GO, headers={RUN_ID: run_id}
    )


async def _encoded(batches: AsyncGenerator[Frame | StoredChunks, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(batches):
        async for batch in batches:
            yield encode_batch(batch)


ROUTES = [
    Route("POST", "/start", start),
    Route("POST", "/resume", resume),
    Route("POST", "/retry", retry),
    Route("POST", "/submit-tool-result", submit_tool_result),
    Route("POST", "/interrupt", interrupt),
    Route("POST", "/abort", abort),
    Route("GET", "/status", status),
    Route("GET", "/snapshot", snapshot),
    Route("GET", "/messages", messages),
    Route("GET", "/sse", sse, operation_id="stream"),
]
