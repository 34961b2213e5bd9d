"""A user's message: a new turn, an edit, a regeneration, or one that has been seen before."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from helix_dbos.errors import InvalidInputError, NotFoundError, StaleStateError
from helix_dbos.messages import File, Part, Text
from helix_dbos.results import SessionInfo
from helix_dbos.server.chat.requests import Said, Send
from helix_dbos.server.chat.streams import following, read_turns, replayed, writer_for
from helix_dbos.server.gate import Caller
from helix_dbos.server.inputs import check_file_url
from helix_dbos.server.responses import EventStream
from helix_dbos.session.turns import Turn, reply_id, turns_of

_REMOVED = "That message has since been removed by an edit or a regeneration. Reload the chat."


@dataclass(frozen=True, slots=True)
class Begin:
    """A turn to begin, after the history or in the place of the turn that it `replaces`."""

    said: Said
    replaces: Turn | None = None


def decide(send: Send, turns: Sequence[Turn]) -> Begin | Turn:
    """The turn to begin or, for a message that is already stored, the one that it began."""
    by_id = {turn.user.id: turn for turn in turns}
    if send.said is None:
        turn = _named(turns, send.target)
        return Begin(Said(turn.user.id, turn.user.parts), turn)
    stored = by_id.get(send.said.id)
    if stored is None:
        return Begin(send.said, by_id.get(send.target or ""))
    if stored.user.parts == send.said.parts and not send.regenerate:
        return stored
    if send.target != send.said.id:
        raise InvalidInputError(
            f"The message id {send.said.id!r} is stored with other content. To edit it, name it in messageId."
        )
    return Begin(send.said, stored)


def _named(turns: Sequence[Turn], message_id: str | None) -> Turn:
    for turn in reversed(turns):
        if message_id in (None, turn.user.id, turn.reply_id):
            return turn
    raise NotFoundError("This chat has no such message to regenerate.")


async def send_message(caller: Caller, send: Send) -> EventStream:
    session = await caller.find()
    agent = session.agent if session else caller.gate.chat_agent
    if agent is None:
        raise NotFoundError("No agent is served at /chat. The app names one with asgi(chat_agent=...).")
    await caller.check("resume" if session else "start", agent, session)
    turns: list[Turn] = []
    target_was_stored = False
    if session is not None:
        await caller.check("read", agent, session)  # The response holds the reply and the state.
        # Asked before the history is read, so that a message which arrives meanwhile does not look removed.
        target_was_stored = send.target is not None and await caller.service.reads.has_key(
            caller.session_id, _key_of(send.target)
        )
        turns = turns_of(await caller.service.reads.snapshot(caller.session_id))
    decision = decide(send, turns)
    if isinstance(decision, Turn):
        return await _again(caller, decision.user.id)
    if target_was_stored and decision.replaces is None:
        raise StaleStateError(_REMOVED)
    return await _begin(caller, session, agent, decision)


def _key_of(message_id: str) -> str:
    """The key settles a race between two sends, and outlives the message if an edit takes that away."""
    return f"chat:{hashlib.sha256(message_id.encode()).hexdigest()[:32]}"


async def _begin(caller: Caller, session: SessionInfo | None, agent: str, begin: Begin) -> EventStream:
    said, old = begin.said, begin.replaces
    _check_files(said.parts, known=old.user.parts if old else (), urls=caller.gate.allow_file_urls)
    key = None if old and old.user.id == said.id else _key_of(said.id)
    started = await caller.enter(
        "resume" if session else "start",
        session,
        agent=agent,
        message=[part.text if isinstance(part, Text) else part for part in said.parts],
        message_id=said.id,
        replaces=old and old.user.id,
        idempotency_key=key,
    )
    if started.repeated:
        return await _again(caller, said.id)
    writer = writer_for(caller, reply_id(said.id, started.run_id))
    return following(caller, writer, started.run_id, started.start_sequence)


def _check_files(parts: Sequence[Part], *, known: Sequence[Part], urls: bool) -> None:
    """A file by URL is under the same rule as on any other route, unless the message had it already."""
    for part in parts:
        if isinstance(part, File) and part.url is not None and part not in known:
            check_file_url(part.url, allowed=urls)


async def _again(caller: Caller, message_id: str) -> EventStream:
    await caller.admit("read")
    snapshot, turns = await read_turns(caller)
    for turn in turns:
        if turn.user.id == message_id:
            return replayed(caller, snapshot, turn)
    raise StaleStateError(_REMOVED)
