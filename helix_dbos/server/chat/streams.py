"""A reply as an HTTP response."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import TypeAlias

from helix_dbos.errors import NotFoundError, RunStartRejectedError, StaleStateError, StreamDropError
from helix_dbos.results import Snapshot
from helix_dbos.server.chat.bodies import CLIENT_VERSION
from helix_dbos.server.chat.feeding import Follower, write_ending, write_steps
from helix_dbos.server.chat.outages import with_outage_notices
from helix_dbos.server.chat.requests import HeldCall
from helix_dbos.server.chat.writer import Writer, error_chunks
from helix_dbos.server.gate import Caller
from helix_dbos.server.responses import EventStream
from helix_dbos.session.turns import Turn, turn_answering, turns_of
from helix_dbos.values.json import JsonObject
from helix_dbos.wire.failures import failure_of
from helix_dbos.wire.frames import frames_in
from helix_dbos.wire.sse import encode_event, encode_json

REMOVED = "That message has since been removed by an edit or a regeneration. Reload the chat."

_Events: TypeAlias = AsyncGenerator[bytes, None]
_DONE = encode_event(b"[DONE]")
_LET_GO = StreamDropError("The server let go of this stream before the reply ended. Resume the stream.")


def writer_for(caller: Caller, message_id: str, held: Iterable[HeldCall] = ()) -> Writer:
    major = caller.request.headers.get(CLIENT_VERSION, "").partition(".")[0][:4]
    return Writer(message_id, held, can_reset=major.isdecimal() and int(major) >= 7)


async def read_turns(caller: Caller, message_id: str | None = None) -> tuple[Snapshot, list[Turn]]:
    """The session as it stands, with its turns from that of a message or a reply on, or else with its latest."""
    snapshot = await caller.service.reads.stored_snapshot(caller.session_id, "turn", message_id)
    if message_id is None or any(
        message_id in (turn.opening.id, turn.reply_id) for turn in turns_of(snapshot)
    ):
        return snapshot, await with_endings(caller, snapshot)
    return await read_all_turns(caller)


async def read_all_turns(caller: Caller) -> tuple[Snapshot, list[Turn]]:
    snapshot = await caller.service.reads.stored_snapshot(caller.session_id)
    return snapshot, await with_endings(caller, snapshot)


async def with_endings(caller: Caller, snapshot: Snapshot) -> list[Turn]:
    """A snapshot's turns. If there are several, their runs are read too, to learn how the earlier ones ended."""
    if len(turns := turns_of(snapshot)) <= 1:
        return turns
    return turns_of(snapshot, await caller.service.reads.endings(snapshot))


async def reply_to(caller: Caller, message_id: str) -> tuple[Snapshot, Turn]:
    """The turn that answers a message which has been in the history."""
    snapshot, turns = await read_turns(caller, message_id)
    return snapshot, _answering(turns, message_id)


def _answering(turns: list[Turn], message_id: str) -> Turn:
    if (turn := turn_answering(turns, message_id)) is not None:
        return turn
    if any(turn.opening.id == message_id for turn in turns):
        raise StaleStateError("That message has no reply. Send a new one.")
    raise StaleStateError(REMOVED)


def replayed(caller: Caller, snapshot: Snapshot, turn: Turn) -> EventStream:
    """A whole reply from its first step, however long ago that was."""
    return _response(caller, _replay(caller, snapshot, turn))


def awaited(caller: Caller, message_id: str) -> EventStream:
    """The reply to a message in the mailbox. Until a run reads it there are only heartbeats, and no empty reply."""
    return _response(caller, _await(caller, message_id))


def rest_of(caller: Caller, writer: Writer, snapshot: Snapshot, turn: Turn) -> EventStream:
    """What has been written of a snapshot's turn, and then whatever has happened since."""
    return _response(caller, _rest(caller, writer, snapshot, turn))


def following(caller: Caller, writer: Writer, message_id: str, run_id: str, cursor: int) -> EventStream:
    """What has been written of the reply to a message, and then the run's chunks after `cursor`."""
    return _response(caller, _follow(caller, writer, message_id, run_id, cursor))


def written(caller: Caller, writer: Writer) -> EventStream:
    """A reply that has been written to its end."""
    return _response(caller, _written(writer))


async def _await(caller: Caller, message_id: str) -> _Events:
    """A refusal that comes once the stream is open keeps its code, since to resume would not help."""
    try:
        await _until_read(caller, message_id)
        await caller.admit("read")  # The wait may have been long.
        snapshot, turn = await reply_to(caller, message_id)
    except (NotFoundError, RunStartRejectedError, StaleStateError) as error:
        yield _encoded(error_chunks(failure_of(error).body))
        return
    async with aclosing(_replay(caller, snapshot, turn)) as reply:
        async for event in reply:
            yield event


async def _until_read(caller: Caller, message_id: str) -> None:
    try:
        await caller.service.mail.run_that_read(caller.session_id, message_id, unless_held=True)
    except NotFoundError:
        raise StaleStateError("That message was withdrawn, or its chat deleted. Reload the chat.") from None


def _replay(caller: Caller, snapshot: Snapshot, turn: Turn) -> _Events:
    writer = writer_for(caller, turn.reply_id)
    write_steps(writer, turn)
    return _rest(caller, writer, snapshot, turn)


def _rest(caller: Caller, writer: Writer, snapshot: Snapshot, turn: Turn) -> _Events:
    if turn.running:
        return _follow(caller, writer, turn.opening.id, snapshot.run_id, snapshot.stream_sequence)
    write_ending(writer, turn)
    return _written(writer)


async def _written(writer: Writer) -> _Events:
    yield _encoded(writer.take())


async def _follow(caller: Caller, writer: Writer, message_id: str, run_id: str, cursor: int) -> _Events:
    yield _encoded(writer.take())
    follower = Follower(writer, caller.session_id)
    batches = await caller.service.reads.batches(caller.session_id, from_sequence=cursor, run_id=run_id)
    async with aclosing(batches):
        async for batch in batches:
            follower.take(frames_in(batch))
            if chunks := writer.take():
                yield _encoded(chunks)
            if follower.added is not None:
                break
    if follower.added is not None:
        async with aclosing(await _after_mail(caller, writer, message_id, follower.added)) as rest:
            async for event in rest:
                yield event


async def _after_mail(caller: Caller, writer: Writer, message_id: str, added: str) -> _Events:
    """Go on after another message, `added`, has joined the history.

    If our message's reply had begun, it ends there. If it had not, one reply answers both messages.
    """
    snapshot, turns = await read_turns(caller, message_id)
    if all(turn.opening.id != added for turn in turns):  # Held mail goes in ahead of our message.
        snapshot, turns = await read_turns(caller, added)
    turn = _answering(turns, message_id)
    if turn.running or turn is turn_answering(turns, added):
        return _replay(caller, snapshot, turn)
    return _rest(caller, writer, snapshot, turn)


def _encoded(chunks: list[JsonObject]) -> bytes:
    return b"".join(map(encode_json, chunks)) + (_DONE if chunks[-1]["type"] == "finish" else b"")


def _response(caller: Caller, events: _Events) -> EventStream:
    return EventStream(
        with_outage_notices(caller, events),
        heartbeat=caller.gate.heartbeat,
        farewell=_encoded(error_chunks(failure_of(_LET_GO).body)),
        headers={"X-Vercel-AI-UI-Message-Stream": "v1"},
    )
