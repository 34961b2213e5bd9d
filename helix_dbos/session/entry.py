"""An entry: a caller's checked request to begin a run."""

import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from helix_dbos.errors import InvalidInputError
from helix_dbos.messages import Part, UserInput, part_to_json, user_parts
from helix_dbos.results import OnPending
from helix_dbos.session.ids import digest
from helix_dbos.session.model import ParentRun, Session
from helix_dbos.session.stream import Child
from helix_dbos.values.json import JsonObject, check_session_id, optional_id, optional_object


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """A checked request to begin a run. Build one from a caller's arguments with `Entry.of`."""

    kind: Literal["start", "resume", "retry"]
    session_id: str | None
    agent: str | None = None
    parts: tuple[Part, ...] | None = None
    tenant_id: str | None = None
    user_id: str | None = None
    context: JsonObject | None = None
    state: JsonObject | None = None
    metadata: JsonObject | None = None
    on_pending: OnPending = "cancel"
    idempotency_key: str | None = None
    must_be_new: bool = False
    """Refuse a session that exists, unless the idempotency key is one of its runs'."""
    message_id: str | None = None
    author: str | None = None
    replaces: str | None = None
    """The id of a user message. It and all after it are rewound, and this entry's message takes its place."""
    last_seen: str | None = None
    """The id of the last message that a chat page shows. The entry is refused if the history ends otherwise."""
    parent: ParentRun | None = None
    companion: str | None = None
    """The name under which the parent knows a new companion. Any other child is a sub-agent."""
    inherited: JsonObject | None = None
    """What a child's parent hands down to it, in place of what it handed down before."""

    @staticmethod
    def of(
        kind: Literal["start", "resume", "retry"],
        session_id: str | None,
        *,
        agent: str | None = None,
        message: UserInput | None = None,
        tenant_id: str | None = None,
        user_id: str | None = None,
        context: Mapping[str, object] | None = None,
        state: object = None,
        metadata: Mapping[str, object] | None = None,
        on_pending: OnPending = "cancel",
        idempotency_key: str | None = None,
        must_be_new: bool = False,
        message_id: str | None = None,
        author: str | None = None,
        replaces: str | None = None,
        last_seen: str | None = None,
    ) -> "Entry":
        """Raises `InvalidInputError` for anything that could not be stored."""
        if on_pending not in ("cancel", "reject"):
            raise InvalidInputError("on_pending must be 'cancel' or 'reject'.")
        return Entry(
            kind=kind,
            session_id=None if session_id is None and kind == "start" else check_session_id(session_id),
            agent=agent,
            parts=None if message is None and kind != "start" else user_parts(message or ""),
            tenant_id=optional_id(tenant_id, "The tenant id"),
            user_id=optional_id(user_id, "The user id"),
            context=optional_object(context, "context"),
            state=optional_object(state, "state"),
            metadata=optional_object(metadata, "metadata"),
            on_pending=on_pending,
            idempotency_key=optional_id(idempotency_key, "The idempotency key"),
            must_be_new=must_be_new,
            message_id=optional_id(message_id, "The message id"),
            author=optional_id(author, "The author"),
            replaces=optional_id(replaces, "The message id"),
            last_seen=optional_id(last_seen, "The last message's id"),
        )

    @staticmethod
    def for_child(parent: Session, child: Child, message: str | None, key: str) -> "Entry":
        """Give a child a message or, with none, retry its turn. `key` makes the entry safe to repeat."""
        return Entry(
            kind="retry" if message is None else "start",
            session_id=child.session_id,
            agent=child.agent,
            parts=None if message is None else user_parts(message),
            tenant_id=parent.tenant_id,
            user_id=parent.user_id,
            context=parent.context,
            on_pending="reject",
            idempotency_key=key,
            parent=ParentRun(key=parent.key, run_id=parent.run_id, epoch=parent.epoch, depth=parent.depth),
            companion=child.companion,
            inherited=parent.handed_down,
        )

    def new_session_id(self) -> str:
        """The session id for an entry that gives none.

        With an idempotency key, the id is derived from the key, so that a repeat finds the same session.
        """
        if self.idempotency_key is None:
            return str(uuid.uuid4())
        if self.tenant_id is not None:
            return str(
                uuid.UUID(digest([self.tenant_id, self.user_id, self.agent, None, self.idempotency_key]))
            )
        # A user's context may change between a request and its resend. With no user, only that tells callers apart.
        context = json.dumps(self.context or {}, sort_keys=True) if self.user_id is None else None
        return str(uuid.UUID(digest([self.user_id, self.agent, context, self.idempotency_key])))

    @property
    def rewinds(self) -> bool:
        return self.kind == "retry" or self.replaces is not None

    @property
    def fingerprint(self) -> str | None:
        """What a repeat of this entry's idempotency key has to match."""
        if self.idempotency_key is None:
            return None
        said = [part_to_json(part) for part in self.parts] if self.parts else self.kind
        return digest(said)
