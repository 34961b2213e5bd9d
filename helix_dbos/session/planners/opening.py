"""An entry: what a caller asks for, and the one commit that it comes to. Deciding needs no database."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from helix_dbos.errors import (
    AgentAlreadyRunningError,
    HelixError,
    InvalidInputError,
    NotFoundError,
    RunStartRejectedError,
)
from helix_dbos.limits import Usage
from helix_dbos.messages import HIDDEN, INTERRUPTED, Message, Part, Text, UserInput, part_to_json, user_parts
from helix_dbos.results import OnPending
from helix_dbos.runtime.agents import Known
from helix_dbos.session import outcomes as rows
from helix_dbos.session.commits import (
    Commit,
    Effects,
    Opening,
    append_messages,
    commit_state,
    truncate_messages,
)
from helix_dbos.session.model import Lineage, Session
from helix_dbos.session.planners.closing import Closing, close_step, rebased_writes
from helix_dbos.store.loading import Mark, point_after
from helix_dbos.store.stream_log import Line, line
from helix_dbos.values import state as states
from helix_dbos.values.json import JsonObject, check_id, dumps, to_json_object
from helix_dbos.values.patches import diff
from helix_dbos.wire.child import DEPTH

_NEW_TURN = {"usage": Usage(), "turn_steps": 0, "forced": 0, "unfinished": {}}


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """A checked request to begin a run. Build one from a caller's arguments with `Entry.of`."""

    kind: Literal["start", "resume", "retry"]
    session_id: str | None
    agent: str | None = None
    parts: tuple[Part, ...] | None = None
    user_id: str | None = None
    context: JsonObject | None = None
    state: JsonObject | None = None
    metadata: JsonObject | None = None
    on_pending: OnPending = "cancel"
    idempotency_key: str | None = None
    must_be_new: bool = False
    """Refuse a session that exists, unless the idempotency key is one of its runs'."""
    message_id: str | None = None
    replaces: str | None = None
    """The id of a user message. It and all after it are rewound, and this entry's message takes its place."""
    lineage: Lineage | None = None

    @staticmethod
    def of(
        kind: Literal["start", "resume", "retry"],
        session_id: str | None,
        *,
        agent: str | None = None,
        message: UserInput | None = None,
        user_id: str | None = None,
        context: Mapping[str, object] | None = None,
        state: object = None,
        metadata: Mapping[str, object] | None = None,
        on_pending: OnPending = "cancel",
        idempotency_key: str | None = None,
        must_be_new: bool = False,
        message_id: str | None = None,
        replaces: str | None = None,
    ) -> "Entry":
        """Raises `InvalidInputError` for anything that could not be stored."""
        if on_pending not in ("cancel", "reject"):
            raise InvalidInputError("on_pending must be 'cancel' or 'reject'.")
        return Entry(
            kind=kind,
            session_id=None
            if session_id is None and kind == "start"
            else check_id(session_id, "The session id"),
            agent=agent,
            parts=None if message is None and kind != "start" else user_parts(message or ""),
            user_id=_optional_id(user_id, "The user id"),
            context=_optional_object(context, "context"),
            state=_optional_object(state, "state"),
            metadata=_optional_object(metadata, "metadata"),
            on_pending=on_pending,
            idempotency_key=_optional_id(idempotency_key, "The idempotency key"),
            must_be_new=must_be_new,
            message_id=_optional_id(message_id, "The message id"),
            replaces=_optional_id(replaces, "The message id"),
        )

    @property
    def rewinds(self) -> bool:
        return self.kind == "retry" or self.replaces is not None

    @property
    def fingerprint(self) -> str | None:
        """What a repeat of this entry's idempotency key has to match."""
        if self.idempotency_key is None:
            return None
        said = [part_to_json(part) for part in self.parts] if self.parts else self.kind
        return hashlib.sha256(dumps(said)).hexdigest()[:32]


def _optional_id(value: object, what: str) -> str | None:
    return None if value is None else check_id(value, what)


def _optional_object(value: object, what: str) -> JsonObject | None:
    return None if value is None else to_json_object(value, what)


def new_session(entry: Entry, session_id: str) -> Session:
    """The session that an entry will create."""
    session = Session(id=session_id, agent=entry.agent or "", user_id=entry.user_id)
    if entry.lineage is not None:
        session.parent, session.depth = entry.lineage.key, entry.lineage.depth
        session.delegated = entry.lineage.companion is None
    elif type(depth := (entry.metadata or {}).get(DEPTH)) is int:
        session.depth = min(max(depth, 0), 1000)
    return session


def not_theirs(entry: Entry, session: Session) -> HelixError | None:
    """The refusal of an entry that names another agent or user than the session's."""
    name = f"Session '{session.id}' belongs to"
    if entry.agent not in (None, session.agent):
        return RunStartRejectedError(
            f"{name} agent '{session.agent}'. Resume it, or start '{entry.agent}' in a new session."
        )
    return (
        None if entry.user_id in (None, session.user_id) else RunStartRejectedError(f"{name} another user.")
    )


def refusal(entry: Entry, session: Session) -> HelixError | None:
    """Why a session that exists cannot take an entry, if it cannot."""
    name = f"Session '{session.id}'"
    if session.running:
        return AgentAlreadyRunningError(
            f"{name} has a run in progress. Wait for its result, or interrupt it."
        )
    problem = None
    if entry.must_be_new:
        problem = "already exists. Resume it, or choose another id"
    elif refused := not_theirs(entry, session):
        return refused
    elif session.delegated and not (entry.kind == "retry" and entry.lineage):
        problem = "is a sub-agent's, and only its parent drives it. Fork it to go on from there"
    elif entry.kind == "retry":
        problem = (
            None if session.status == "failed" else f"is {session.status}; only a failed turn can be retried"
        )
    elif session.unanswered() and (entry.parts is None or entry.on_pending == "reject"):
        problem = "is waiting for answers to its pending calls. Answer them, or interrupt it"
    elif entry.parts is None and session.status == "completed":
        problem = "has completed its turn, so there is nothing to resume. Give a message"
    return RunStartRejectedError(f"{name} {problem}.") if problem else None


def plan(
    entry: Entry,
    session: Session,
    known: Known | None,
    opening: Opening,
    marks: list[Mark],
    dropped: HelixError | None,
) -> Commit:
    """The entry's commit. `marks` are the live checkpoints if it rewinds; `dropped` is as `close_step`'s refusal."""
    opening = replace(
        opening,
        idempotency_key=entry.idempotency_key,
        fingerprint=entry.fingerprint,
        context=entry.context,
        metadata=session.metadata | entry.metadata if entry.metadata else None,
        lineage=entry.lineage,
    )
    if entry.kind == "retry":
        return _retry(entry, session, known, opening, marks)
    if entry.parts is None and session.open_calls():
        state = _entry_state(entry, session, known, session.state)
        lines = _patch_lines(session, session.state, state)
        rewrites = rebased_writes(session, session.open_calls(), session.state, state)
        return commit_state(
            "resume",
            session,
            state,
            opening=opening,
            lines=lines,
            rewrites=rewrites,
            counters={"usage": Usage()},
        )
    effects = Effects(opening=opening, counters=_NEW_TURN | {"cursors": {}}, settle=list(session.questions))
    said = _opening_messages(entry, session)
    if entry.replaces is not None:
        return _replace(entry, session, known, marks, said, effects)
    closing = close_step(session, "a new message came first", refusal=dropped)
    state = _entry_state(entry, session, known, closing.state)
    changes = [] if state is session.state else diff(session.state, state)
    if not (changes or closing.messages or session.staged):
        return append_messages(entry.kind, said, **effects)
    lines = closing.lines + _patch_lines(session, closing.state, state)
    commit = Closing(closing.messages, state, changes, lines).commit(
        entry.kind, list(session.staged), said, **effects
    )
    return replace(commit, operation="state")


def _opening_messages(entry: Entry, session: Session) -> list[Message]:
    if entry.parts is not None:
        message = Message("user", entry.parts)
        return [replace(message, id=entry.message_id) if entry.message_id else message]
    if session.messages[-1].metadata.get(INTERRUPTED):  # No provider takes a request that ends on a reply.
        return [Message("user", (Text("Go on from where you were interrupted."),), {HIDDEN: True})]
    return []


def _entry_state(entry: Entry, session: Session, known: Known | None, stored: JsonObject) -> JsonObject:
    """The caller's keys over the stored state, checked against the agent's type if it is known here."""
    if known is None:
        return stored | entry.state if entry.state else stored
    if entry.state or not session.key:
        return states.with_keys(known.state, stored, entry.state or {})
    return stored if session.state_checked and stored is session.state else known.upgraded(session.id, stored)


def _patch_lines(session: Session, before: JsonObject, after: JsonObject) -> list[Line]:
    changes = [] if before is after else diff(before, after)
    return [line("state_patch", session.progress.step, patches=changes)] if changes else []


def _rewound(marks: list[Mark]) -> Line:
    step, head = (marks[-1].step, marks[-1].stream_head) if marks else (0, 0)
    return line("rewound", step, atStep=step, atSequence=head)


def _retry(
    entry: Entry, session: Session, known: Known | None, opening: Opening, marks: list[Mark]
) -> Commit:
    """Go back to just before the failure. What was staged stays, and is announced again."""
    good = marks[:-1]
    point = point_after(good)
    state = _entry_state(entry, session, known, point.state)
    kept = [
        rows.end_line(staged.result, session.progress.step)
        for staged in session.staged.values()
        if staged.result
    ]
    # A pause or an earlier retry may have announced some already, so the stream goes back to the step's reply.
    before_the_reply = sum(mark.message_count < point.message_count for mark in good)
    shown = good[: before_the_reply + 1] if session.staged else good
    lines = [_rewound(shown), *kept, *_patch_lines(session, point_after(shown).state, state)]
    rewrites = rebased_writes(session, session.messages[point.message_count - 1].calls, point.state, state)
    # A child is followed from where it was left, and its start and its end are announced anew.
    cursors = {name: at for name, at in session.progress.cursors.items() if name in session.staged}
    counters = _NEW_TURN | {"cursors": cursors}
    return truncate_messages(
        "retry", point, state, opening=opening, lines=lines, rewrites=rewrites, counters=counters
    )


def _replace(
    entry: Entry,
    session: Session,
    known: Known | None,
    marks: list[Mark],
    said: list[Message],
    effects: Effects,
) -> Commit:
    found = (
        at
        for at, message in enumerate(session.messages)
        if (message.id, message.role) == (entry.replaces, "user")
    )
    if (position := next(found, None)) is None:
        raise NotFoundError(f"Session '{session.id}' has no user message {entry.replaces!r}.")
    earlier = [mark for mark in marks if mark.message_count <= position]
    point = replace(point_after(earlier), message_count=position)
    # The commit that stored the message may also have set the state, which its replacement keeps.
    state = _entry_state(entry, session, known, point_after(marks[: len(earlier) + 1]).state)
    effects["lines"] = [_rewound(earlier), *_patch_lines(session, point.state, state)]
    return truncate_messages(entry.kind, point, state, said, list(session.staged), **effects)
