"""A reply as an HTTP response."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from itertools import takewhile
from typing import TypeAlias

from helix_dbos.errors import NotFoundError, RunStartRejectedError, StaleStateError, StreamDropError
from helix_dbos.results import RunInfo, Snapshot
from helix_dbos.server.chat.bodies import CLIENT_VERSION
from helix_dbos.server.chat.feeding import Follower, write_ending, write_steps
from helix_dbos.server.chat.requests import HeldCall
from helix_dbos.server.chat.writer import Writer, error_chunks
from helix_dbos.server.gate import Caller
from helix_dbos.server.responses import EventStream
from helix_dbos.session.turns import Turn, turn_answering, turns_of
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.failures import failure_of
from helix_dbos.wire.frames import ChunkFrame, Frame, frames_in
from helix_dbos.wire.sse import encode_event, encode_json

REMOVED = "That message has since been removed by an edit or a regeneration. Reload the chat."

_Events: TypeAlias = AsyncGenerator[bytes, None]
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


async def reply_to(caller: Caller, message_id: str) -> tuple[Snapshot, Turn]:
    """The turn that answers a message which has been in the history."""
    snapshot, turns = await read_turns(caller)
    if (turn := turn_answering(turns, message_id)) is not None:
        return snapshot, turn
    if any(turn.opening.id == message_id for turn in turns):
        raise StaleStateError("That message has no reply. Send a new one.")
    raise StaleStateError(REMOVED)


def replayed(caller: Caller, snapshot: Snapshot, turn: Turn) -> EventStream:
    """A whole reply from its first step, however long ago that was."""
    return _response(caller, _replay(caller, snapshot, turn))


def awaited(caller: Caller, message_id: str) -> EventStream:
    """The reply to a message in the mailbox. Until a run reads it there are only heartbeats, and no empty reply."""

    async def events() -> _Events:
        try:
            await caller.service.mail.run_that_read(caller.session_id, message_id, unless_held=True)
            await caller.admit("read")  # The wait may have been long.
            snapshot, turn = await reply_to(caller, message_id)
        except (NotFoundError, RunStartRejectedError, StaleStateError) as error:
            yield _encoded(error_chunks(failure_of(error).body))
            return
        async with aclosing(_replay(caller, snapshot, turn)) as reply:
            async for event in reply:
                yield event

    return _response(caller, events())


def rest_of(caller: Caller, writer: Writer, snapshot: Snapshot, turn: Turn) -> EventStream:
    """What has been written of a snapshot's turn, and then whatever has happened since."""
    return _response(caller, _rest(caller, writer, snapshot, turn))


def following(
    caller: Caller, writer: Writer, run_id: str, cursor: int, *, opened_by: str | None = None
) -> EventStream:
    """What has been written, and then the chunks after `cursor` until the run ends or another message joins it.

    If the run was `opened_by` a message, the mail that went in ahead of that message is after the cursor too.
    """
    return _response(caller, _follow(caller, writer, run_id, cursor, opened_by))


def written(caller: Caller, writer: Writer) -> EventStream:
    """A reply that has been written to its end."""
    return _response(caller, _written(writer))


def _replay(caller: Caller, snapshot: Snapshot, turn: Turn) -> _Events:
    writer = writer_for(caller, turn.reply_id)
    write_steps(writer, turn)
    return _rest(caller, writer, snapshot, turn)


def _rest(caller: Caller, writer: Writer, snapshot: Snapshot, turn: Turn) -> _Events:
    if turn.running:
        return _follow(caller, writer, snapshot.run_id, snapshot.stream_sequence, None)
    write_ending(writer, turn)
    return _written(writer)


async def _written(writer: Writer) -> _Events:
    yield _encoded(writer.take())


async def _follow(caller: Caller, writer: Writer, run_id: str, cursor: int, opened_by: str | None) -> _Events:
    yield _encoded(writer.take())
    follower = Follower(writer, caller.session_id)
    batches = await caller.service.reads.batches(caller.session_id, from_sequence=cursor, run_id=run_id)
    async with aclosing(batches):
        async for batch in batches:
            frames = list(frames_in(batch))
            if opened_by is not None and any(map(_adds_a_message, frames)):
                follower.earlier, opened_by = await _ids_before(caller, opened_by), None
            follower.take(frames)
            if chunks := writer.take():
                yield _encoded(chunks)
            if follower.overtaken:
                return


def _adds_a_message(frame: Frame) -> bool:
    return isinstance(frame, ChunkFrame) and frame.chunk["type"] == "message_added"


async def _ids_before(caller: Caller, message_id: str) -> set[str]:
    messages = (await caller.service.reads.snapshot(caller.session_id)).messages
    return set(takewhile(lambda other: other != message_id, (message.id for message in messages)))


def _encoded(chunks: list[JsonObject]) -> bytes:
    return b"".join(map(encode_json, chunks)) + (_DONE if chunks[-1]["type"] == "finish" else b"")


def _response(caller: Caller, events: _Events) -> EventStream:
    return EventStream(
        events,
        heartbeat=caller.gate.heartbeat,
        farewell=_encoded(error_chunks(failure_of(_LET_GO).body)),
        headers={"X-Vercel-AI-UI-Message-Stream": "v1"},
    )
