"""A reply as an HTTP response."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from helix_dbos.errors import StreamDropError
from helix_dbos.results import RunInfo, Snapshot
from helix_dbos.server.chat.bodies import CLIENT_VERSION
from helix_dbos.server.chat.feeding import Follower, write_ending, write_steps
from helix_dbos.server.chat.requests import HeldCall
from helix_dbos.server.chat.writer import Writer, error_chunks
from helix_dbos.server.gate import Caller
from helix_dbos.server.responses import EventStream
from helix_dbos.session.turns import Turn, turns_of
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.failures import failure_of
from helix_dbos.wire.frames import frames_in
from helix_dbos.wire.sse import encode_event, encode_json

_DONE = encode_event(b"[DONE]")
_LET_GO = StreamDropError("The server let go of this stream before the reply ended. Resume the stream.")


def writer_for(caller: Caller, message_id: str, held: Iterable[HeldCall] = ()) -> Writer:
    major = caller.request.headers.get(CLIENT_VERSION, "").partition(".")[0][:4]
    return Writer(message_id, held, can_reset=major.isdecimal() and int(major) >= 7)


async def read_turns(caller: Caller) -> tuple[Snapshot, list[Turn]]:
    """The session as it stands, with how each of its turns ended."""
    snapshot = await caller.service.reads.snapshot(caller.session_id)
    runs: list[RunInfo] = []
    cursor, more = None, len(turns_of(snapshot)) > 1
    while more:
        page = await caller.service.lists.runs(caller.session_id, cursor=cursor, limit=1000)
        runs += page.items
        cursor, more = page.next_cursor, page.next_cursor is not None
    return snapshot, turns_of(snapshot, runs)


def replayed(caller: Caller, snapshot: Snapshot, turn: Turn) -> EventStream:
    """A whole reply from its first step, however long ago that was."""
    writer = writer_for(caller, turn.reply_id)
    write_steps(writer, turn)
    return rest_of(caller, writer, snapshot, turn)


def rest_of(caller: Caller, writer: Writer, snapshot: Snapshot, turn: Turn) -> EventStream:
    """What has been written of a snapshot's turn, and then whatever has happened since."""
    if turn.running:
        return following(caller, writer, snapshot.run_id, snapshot.stream_sequence)
    write_ending(writer, turn)
    return written(caller, writer)


def following(caller: Caller, writer: Writer, run_id: str, cursor: int) -> EventStream:
    """What has been written, and then the chunks after `cursor` until the run ends."""

    async def events() -> AsyncGenerator[bytes, None]:
        yield _encoded(writer.take())
        follower = Follower(writer, caller.session_id)
        batches = await caller.service.reads.batches(caller.session_id, from_sequence=cursor, run_id=run_id)
        async with aclosing(batches):
            async for batch in batches:
                follower.take(frames_in(batch))
                if chunks := writer.take():
                    yield _encoded(chunks)

    return _response(caller, events())


def written(caller: Caller, writer: Writer) -> EventStream:
    """A reply that has been written to its end."""

    async def events() -> AsyncGenerator[bytes, None]:
        yield _encoded(writer.take())

    return _response(caller, events())


def _encoded(chunks: list[JsonObject]) -> bytes:
    return b"".join(map(encode_json, chunks)) + (_DONE if chunks[-1]["type"] == "finish" else b"")


def _response(caller: Caller, events: AsyncGenerator[bytes, None]) -> EventStream:
    return EventStream(
        events,
        heartbeat=caller.gate.heartbeat,
        farewell=_encoded(error_chunks(failure_of(_LET_GO).body)),
        headers={"X-Vercel-AI-UI-Message-Stream": "v1"},
    )
