"""Deciding whether a session can take an entry, and planning the one commit that opens its run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from helix_dbos.errors import (
    AgentAlreadyRunningError,
    HelixError,
    InvalidInputError,
    NotFoundError,
    RunStartRejectedError,
)
from helix_dbos.limits import Usage
from helix_dbos.messages import AUTHOR, DEPTH, HIDDEN, INTERRUPTED, Message, Text
from helix_dbos.session import stream
from helix_dbos.session.checkpoints import StoredCheckpoint, point_after
from helix_dbos.session.commits import Commit, append_messages, commit_state, truncate_messages
from helix_dbos.session.effects.base import Effect
from helix_dbos.session.effects.history import AppendMessages
from helix_dbos.session.effects.mail import PostMail, ReadMail
from helix_dbos.session.effects.questions import CloseQuestions
from helix_dbos.session.effects.runs import EndRun, OpenRun
from helix_dbos.session.effects.staging import RebaseWrites, Unstage
from helix_dbos.session.effects.state import SaveState, SetAttributes
from helix_dbos.session.entry import Entry
from helix_dbos.session.mail import Mail
from helix_dbos.session.model import INHERITED, Session
from helix_dbos.session.planners.closing import close_step, has_child
from helix_dbos.session.planners.mail import announcements, messages_of, ready_for_request
from helix_dbos.session.planners.writes import changes_between, rebased_writes, state_commit
from helix_dbos.session.stream import NewChunk
from helix_dbos.session.window import Fact
from helix_dbos.values.json import JsonObject
from helix_dbos.values.shapes import Shape
from helix_dbos.values.state import normalize, with_keys

_NEW_TURN = {"usage": Usage(), "turn_steps": 0, "forced": 0, "unfinished": {}, "cursors": {}}


def new_session(entry: Entry, session_id: str) -> Session:
    """The session that an entry will create."""
    session = Session.new(session_id, entry.agent or "")
    session.tenant_id, session.user_id = entry.tenant_id, entry.user_id
    if entry.parent is not None:
        session.parent, session.depth = entry.parent.key, entry.parent.depth + 1
        session.companion, session.delegated = entry.companion, entry.companion is None
    elif type(depth := (entry.metadata or {}).get(DEPTH)) is int:
        session.depth = min(max(depth, 0), 1000)
    return session


def ownership_refusal(entry: Entry, session: Session) -> HelixError | None:
    """The refusal of an entry that names another tenant, agent or user than the session's."""
    name = f"Session '{session.id}' belongs to"
    if entry.tenant_id not in (None, session.tenant_id):
        return RunStartRejectedError(f"{name} another tenant, or to none. Choose another session id.")
    if entry.user_id is not None and entry.tenant_id != session.tenant_id:
        return RunStartRejectedError(f"{name} a tenant's user. Give tenant_id together with user_id.")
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
    if entry.tenant_id not in (None, session.tenant_id) and not entry.must_be_new:
        return ownership_refusal(entry, session)  # First, so that another tenant never learns its status.
    if session.running:
        return AgentAlreadyRunningError(
            f"{name} has a run in progress. Wait for its result, or interrupt it."
        )
    problem = None
    if entry.must_be_new:
        problem = "already exists. Resume it, or choose another id"
    elif refused := ownership_refusal(entry, session):
        return refused
    elif session.delegated and not (entry.kind == "retry" and entry.parent):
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


def upgraded_state(shape: Shape, session_id: str, stored: JsonObject) -> JsonObject:
    """Stored state, brought up to this deploy's `state_type`."""
    try:
        return normalize(shape, stored)
    except InvalidInputError as error:
        raise RunStartRejectedError(
            f"The stored state of session '{session_id}' does not fit the agent's state_type. {error} "
            "Make the type accept it, or pass state= with a value that fits."
        ) from error


@dataclass(frozen=True, slots=True)
class EntryPlanner:
    """Plans the commit of an entry that `refusal` has let through.

    An entry that rewinds needs the session's live `checkpoints` and its whole history. `dropped` is the error that
    made us discard the open step's state writes, if any. `mail` was sent before the entry, and goes in ahead of
    its message. It may also be all that the entry has to say.
    """

    entry: Entry
    session: Session
    checkpoints: Sequence[StoredCheckpoint] = ()
    dropped: HelixError | None = None
    mail: Sequence[Mail] = ()

    def plan(self, opening: OpenRun) -> Commit:
        commit, inherited = self._plan(opening), self.entry.inherited
        if inherited is None or inherited == self.session.inherited:
            return commit
        more = self.session.progress.more | {INHERITED: inherited}
        return replace(commit, counters={**commit.counters, "more": more})

    def _plan(self, opening: OpenRun) -> Commit:
        entry = self.entry
        keyed = replace(
            opening,
            idempotency_key=entry.idempotency_key,
            fingerprint=entry.fingerprint,
            parent=entry.parent,
            said=entry.parts is not None,
        )
        none_due = keyed.said and not (entry.rewinds or self.session.mail_due)
        only_mail = entry.kind == "start" and entry.parts is None
        effects = [keyed, ReadMail(self.mail, none_due, unheld=only_mail), self._attributes()]
        if entry.kind == "retry":
            return self._retry(effects)
        if entry.parts is None and not self.mail and self.session.open_calls():
            state = self._state(self.session.state)
            return state_commit("resume", self.session, state, *effects, counters={"usage": Usage()})
        effects.append(CloseQuestions(list(self.session.questions)))
        return self._new_turn(effects) if entry.replaces is None else self._edit(entry.replaces, effects)

    def _attributes(self) -> SetAttributes:
        entry, session = self.entry, self.session
        same_context = entry.context is None or not (
            self.mail or changes_between(session.context, entry.context)
        )
        metadata = None
        if entry.metadata:
            assert session.metadata is not None
            from_mail = {key: value for mail in self.mail for key, value in (mail.metadata or {}).items()}
            merged = session.metadata | from_mail | entry.metadata
            metadata = merged if from_mail or changes_between(session.metadata, merged) else None
        return SetAttributes(None if same_context else entry.context, metadata)

    def _new_turn(self, effects: list[Effect]) -> Commit:
        session, said = self.session, self._messages()
        closing = close_step(session, "a new message came first", refusal=self.dropped)
        state = self._state(closing.state)
        changes, announced = changes_between(session.state, state), announcements(session, self.mail)
        if not (changes or closing.messages or session.staged):
            return append_messages(self.entry.kind, said, *effects, chunks=announced, counters=_NEW_TURN)
        commit = replace(closing, state=state, changes=changes).commit(
            self.entry.kind,
            list(session.staged),
            *effects,
            then=said,
            chunks=[*self._patches(closing.state, state), *announced],
            counters=_NEW_TURN,
        )
        return replace(commit, operation="state")

    def _retry(self, effects: list[Effect]) -> Commit:
        """Go back to just before the failure. What was staged stays, and is announced again.

        What has been appended since goes back to the mailbox, and joins the history again between steps.
        """
        session, checkpoints = self.session, self.checkpoints
        count = max(n for n, one in enumerate(checkpoints, 1) if one.kind not in ("append", "compact"))
        *good, failure = checkpoints[:count]
        later = session.history.messages[failure.message_count :]
        effects = [*effects, *(PostMail(Mail(message=one, mode="append"), "retry") for one in later)]
        point = point_after(good)
        state = self._state(point.state)
        results = [staged.result for staged in session.staged.values() if staged.result]
        # A pause or an earlier retry may have announced some already, so the stream goes back to the step's reply.
        before_the_reply = sum(checkpoint.message_count < point.message_count for checkpoint in good)
        shown = good[: before_the_reply + 1] if session.staged else good
        chunks = [
            _rewound(shown),
            *(stream.tool_end(session.progress.step, result) for result in results),
            *self._patches(point_after(shown).state, state),
        ]
        calls = session.history.at(point.message_count - 1).calls
        rebase = RebaseWrites(rebased_writes(session, calls, point.state, state))
        # A child is followed from where it was left, and its start and its end are announced anew.
        followed = [call_id for call_id in session.staged if has_child(session, call_id)]
        cursors = {call_id: session.progress.cursors.get(call_id, 0) for call_id in followed}
        return truncate_messages(
            "retry", point, state, *effects, rebase, chunks=chunks, counters=_NEW_TURN | {"cursors": cursors}
        )

    def _edit(self, message_id: str, effects: list[Effect]) -> Commit:
        """Go back to just before a user's message, and put the entry's own in its place."""
        session = self.session
        if (position := session.history.facts.get(Fact("turn", message_id))) is None:
            raise NotFoundError(f"Session '{session.id}' has no user message {message_id!r}.")
        earlier = [checkpoint for checkpoint in self.checkpoints if checkpoint.message_count <= position]
        point = replace(point_after(earlier), message_count=position)
        # The commit that stored the message may also have set the state, which its replacement keeps.
        state = self._state(point_after(self.checkpoints[: len(earlier) + 1]).state)
        effects = [*effects, AppendMessages(self._messages()), Unstage(list(session.staged))]
        chunks = [_rewound(earlier), *self._patches(point.state, state)]
        return truncate_messages(self.entry.kind, point, state, *effects, chunks=chunks, counters=_NEW_TURN)

    def _messages(self) -> list[Message]:
        entry, sent = self.entry, messages_of(self.session, self.mail)
        if entry.parts is not None:
            message = Message("user", entry.parts, {AUTHOR: entry.author} if entry.author else {})
            return [*sent, replace(message, id=entry.message_id) if entry.message_id else message]
        latest = sent[-1] if sent else self.session.history.last
        if latest.metadata.get(INTERRUPTED):  # No provider takes a request that ends on a reply.
            return [Message("user", (Text("Go on from where you were interrupted."),), {HIDDEN: True})]
        return [*sent, *ready_for_request(latest)]

    def _state(self, stored: JsonObject) -> JsonObject:
        """The caller's keys over the stored state, checked against the agent's type if it is known here."""
        session, given = self.session, self.entry.state
        if session.shape is None:
            return stored | given if given else stored
        if given or not session.key:
            return with_keys(session.shape, stored, given or {})
        if session.state_checked and stored is session.state:
            return stored
        return upgraded_state(session.shape, session.id, stored)

    def _patches(self, before: JsonObject, after: JsonObject) -> list[NewChunk]:
        return stream.state_patches(self.session.progress.step, changes_between(before, after))


def first_mail_commit(entry: Entry, session: Session, mail: Mail, opening: OpenRun) -> Commit:
    """Create a session for a message: with a turn that reads it or, for a timer, with none."""
    if mail.at is None:
        turn = EntryPlanner(entry, session, mail=[mail]).plan(opening)
        run, *others = sorted(turn.effects, key=lambda effect: not isinstance(effect, OpenRun))
        return replace(turn, effects=[run, PostMail(mail, "caller"), *others])
    state = with_keys(session.shape, {}, {}) if session.shape else {}
    changes = changes_between({}, state)
    return commit_state(
        "create",
        opening,
        PostMail(mail, "caller"),
        SetAttributes(mail.context, mail.metadata),
        SaveState(state, changes),
        EndRun("completed"),
        chunks=stream.state_patches(0, changes),
    )


def _rewound(kept: Sequence[StoredCheckpoint]) -> NewChunk:
    return (
        stream.history_rewound(kept[-1].step, kept[-1].stream_head) if kept else stream.history_rewound(0, 0)
    )
