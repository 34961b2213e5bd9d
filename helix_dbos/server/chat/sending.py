"""A user's message: a new turn, an edit, a regeneration, or one that has been seen before."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from helix_dbos.access import owns
from helix_dbos.errors import (
    AgentAlreadyRunningError,
    InvalidInputError,
    NotFoundError,
    RunStartRejectedError,
    StaleStateError,
)
from helix_dbos.messages import File, Part, Text
from helix_dbos.results import SessionInfo
from helix_dbos.server.chat.requests import Said, Send
from helix_dbos.server.chat.streams import REMOVED, awaited, following, replayed, reply_to, writer_for
from helix_dbos.server.files import without_links
from helix_dbos.server.gate import Caller
from helix_dbos.server.inputs import check_file_url
from helix_dbos.server.responses import EventStream
from helix_dbos.session.mail import Mail
from helix_dbos.session.turns import CHANGED, Turn, reply_id, turns_of


@dataclass(frozen=True, slots=True)
class Begin:
    """A turn to begin, after the history or in the place of the turn that it `replaces`."""

    said: Said
    replaces: Turn | None = None
    last_seen: str | None = None


def decide(send: Send, turns: Sequence[Turn]) -> Begin | Turn:
    """The turn to begin or, for a message that is already stored, the one that it began."""
    by_id = {turn.opening.id: turn for turn in turns}
    if send.said is None:
        turn = _named(turns, send)
        return Begin(Said(turn.opening.id, turn.opening.parts), turn, send.last_seen)
    stored = by_id.get(send.said.id)
    if stored is None:
        if send.target in by_id:
            return Begin(send.said, by_id[send.target], send.last_seen)
        # A page's very last message may never have arrived. One that had a reply has been removed.
        if send.target is not None and send.last_seen not in (None, send.target):
            raise StaleStateError(REMOVED)
        return Begin(send.said)
    if stored.opening.parts == send.said.parts and not send.regenerate:
        return stored
    if send.target != send.said.id:
        raise InvalidInputError(
            f"The message id {send.said.id!r} is stored with other content. To edit it, name it in messageId."
        )
    return Begin(send.said, stored, send.last_seen)


def _named(turns: Sequence[Turn], send: Send) -> Turn:
    for turn in reversed(turns):
        if send.target in (None, turn.opening.id, turn.reply_id):
            return turn
    if send.last_seen is not None:
        raise StaleStateError(CHANGED)
    raise NotFoundError("This chat has no such message to regenerate.")


async def send_message(caller: Caller, send: Send) -> EventStream:
    session = await caller.find()
    agent = session.agent if session else caller.gate.chat_agent
    if agent is None:
        raise NotFoundError("No agent is served at /chat. The app names one with asgi(chat_agent=...).")
    await caller.check("resume" if session else "start", agent, session)
    if session is not None:
        return await _send_to(caller, session, send)
    begin = decide(send, [])
    assert isinstance(begin, Begin)
    if caller.gate.on_busy == "reject":
        return await _begin(caller, None, agent, begin)
    with suppress(RunStartRejectedError):
        return await _post(caller, None, begin.said)
    return await _send_to(caller, await caller.admit("resume"), send)  # Another first message won.


async def _send_to(caller: Caller, session: SessionInfo, send: Send) -> EventStream:
    await caller.check("read", session.agent, session)  # The response holds the reply and the state.
    # Asked before the history is read, so that a message which arrives meanwhile does not look removed.
    target_was_stored = send.target is not None and await _began_a_run(caller, send.target)
    if send.said is not None:
        send = replace(send, said=replace(send.said, parts=await without_links(caller, send.said.parts)))
    ids = [send.said.id, *filter(None, [send.target])] if send.said else []
    is_new = bool(ids) and not await caller.service.reads.may_have_message(caller.session_id, ids)
    decision = decide(send, [] if is_new else await _turns_named(caller, send, ids))
    if isinstance(decision, Turn):
        return await _again(caller, decision.opening.id)
    if decision.replaces is not None:
        return await _begin(caller, session, session.agent, decision)
    if target_was_stored:
        raise StaleStateError(REMOVED)
    if not is_new and await caller.service.mail.was_posted(
        caller.session_id, send.target or decision.said.id
    ):
        return await _post_again(caller, session, send.target, decision.said)
    return await _send_new(caller, session, decision)


async def _turns_named(caller: Caller, send: Send, ids: Sequence[str]) -> list[Turn]:
    """The stored turns that a request is about, with their attachments."""
    snapshot = await caller.service.reads.stored_snapshot(caller.session_id)
    turns = [turn for turn in turns_of(snapshot) if turn.opening.role == "user"]
    named = [turn for turn in turns if turn.opening.id in ids] if ids else [_named(turns, send)]
    openings = await caller.service.files.attached(caller.session_id, [turn.opening for turn in named])
    return [replace(turn, opening=opening) for turn, opening in zip(named, openings, strict=True)]


async def _send_new(caller: Caller, session: SessionInfo, begin: Begin) -> EventStream:
    """If mail is allowed, an idle chat gets mail too, so that two sends of one message cannot go different ways."""
    if caller.gate.on_busy == "reject":
        return await _begin(caller, session, session.agent, begin)
    if await _waits_for_a_person(caller) or await _began_a_run(caller, begin.said.id):
        with suppress(AgentAlreadyRunningError):
            return await _begin(caller, session, session.agent, begin)
    return await _post(caller, session, begin.said)


async def _waits_for_a_person(caller: Caller) -> bool:
    """Whether a new message falls under `on_pending`. A pause for signals alone counts as a run in progress."""
    snapshot = await caller.service.reads.stored_snapshot(caller.session_id, "none")
    return snapshot.status == "paused" and {call.kind for call in snapshot.pending} != {"signal"}


async def _began_a_run(caller: Caller, message_id: str) -> bool:
    return await caller.service.reads.has_key(caller.session_id, _key_of(message_id))


async def _post(caller: Caller, session: SessionInfo | None, said: Said) -> EventStream:
    _check_files(said.parts, known=(), urls=caller.gate.allow_file_urls)
    principal, mailboxes = caller.principal, caller.service.mail
    mail = Mail.to_send(
        _input_of(said),
        mode="steer" if caller.gate.on_busy == "steer" else "queue",
        author=caller.user_id,
        idempotency_key=_key_of(said.id),
        context=principal.context if principal and owns(principal, session) else None,
    ).named(said.id)
    if session is None:
        agent = caller.gate.chat_agent
        await mailboxes.post(
            caller.session_id,
            mail,
            agent=agent,
            tenant_id=caller.tenant_id,
            user_id=caller.user_id,
            must_be_new=True,
        )
    else:
        await mailboxes.post(caller.session_id, mail, tenant_id=session.tenant_id, user_id=session.user_id)
    return awaited(caller, said.id)


async def _post_again(caller: Caller, session: SessionInfo, target: str | None, said: Said) -> EventStream:
    """A request about mail that is not in the history. A repeat changes nothing, and an edit is refused."""
    if target in (None, said.id):
        with suppress(InvalidInputError):
            return await _post(caller, session, said)
    raise StaleStateError(
        "That message still waits or has been removed, so it cannot be edited. Reload the chat."
    )


def _input_of(said: Said) -> list[str | File]:
    return [
        part.text if isinstance(part, Text) else part for part in said.parts if isinstance(part, Text | File)
    ]


def _key_of(message_id: str) -> str:
    """A message's idempotency key. It settles a race between two sends, and stays if an edit removes the message."""
    return f"chat:{hashlib.sha256(message_id.encode()).hexdigest()[:32]}"


async def _begin(caller: Caller, session: SessionInfo | None, agent: str, begin: Begin) -> EventStream:
    said, old = begin.said, begin.replaces
    _check_files(said.parts, known=old.opening.parts if old else (), urls=caller.gate.allow_file_urls)
    key = None if old and old.opening.id == said.id else _key_of(said.id)
    started = await caller.enter(
        "resume" if session else "start",
        session,
        agent=agent,
        message=_input_of(said),
        message_id=said.id,
        author=_author_of(caller, begin),
        replaces=old and old.opening.id,
        last_seen=begin.last_seen,
        idempotency_key=key,
    )
    if started.repeated:
        return await _again(caller, said.id)
    writer = writer_for(caller, reply_id(said.id, started.run_id))
    return following(caller, writer, said.id, started.run_id, started.start_sequence)


def _author_of(caller: Caller, begin: Begin) -> str | None:
    """A regeneration keeps its message's author. Otherwise the author is the caller, if this chat records authors."""
    old = begin.replaces.opening if begin.replaces else None
    if old is not None and old.parts == begin.said.parts:
        return old.author
    return caller.user_id if caller.gate.on_busy != "reject" or (old and old.author) else None


def _check_files(parts: Sequence[Part], *, known: Sequence[Part], urls: bool) -> None:
    """A file by URL is under the same rule as on any other route, unless the message had it already."""
    for part in parts:
        if isinstance(part, File) and part.url is not None and part not in known:
            check_file_url(part.url, allowed=urls)


async def _again(caller: Caller, message_id: str) -> EventStream:
    await caller.admit("read")
    return replayed(caller, *await reply_to(caller, message_id))
