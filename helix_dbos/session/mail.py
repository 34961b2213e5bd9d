"""A message on its way to a history: checked as it is sent, and chosen as it falls due."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from helix_dbos.errors import InvalidInputError
from helix_dbos.mail import MailMode
from helix_dbos.messages import APPENDED, AUTHOR, Message, Text, UserInput, part_to_json, user_parts
from helix_dbos.session.ids import digest
from helix_dbos.values.json import JsonObject, optional_id, optional_object

_FURTHEST = timedelta(days=36_500)


@dataclass(frozen=True, slots=True, kw_only=True)
class Mail:
    """Build one from a caller's arguments with `Mail.to_send` or `Mail.to_append`."""

    message: Message
    mode: MailMode
    at: datetime | timedelta | None = None
    key: str | None = None
    unless_message: bool = False
    idempotency_key: str | None = None
    context: JsonObject | None = None
    metadata: JsonObject | None = None
    """Like `context`, it goes to the session when the message joins the history."""
    scheduled: bool = False
    """A schedule's tick is like a timer: it does not count as a message from someone."""

    @staticmethod
    def to_send(
        message: UserInput,
        *,
        mode: str = "steer",
        at: datetime | timedelta | None = None,
        key: str | None = None,
        unless_message: bool = False,
        author: str | None = None,
        idempotency_key: str | None = None,
        context: object = None,
        metadata: object = None,
    ) -> "Mail":
        """Raises `InvalidInputError` for anything that could not be stored or carried out."""
        if mode not in ("steer", "queue"):
            raise InvalidInputError("mode must be 'steer' or 'queue'.")
        if not isinstance(unless_message, bool):
            raise InvalidInputError("unless_message must be True or False.")
        if unless_message and at is None:
            raise InvalidInputError("unless_message withdraws a timer, so it needs at=.")
        return Mail(
            message=Message("user", user_parts(message), _by(author)),
            mode="steer" if mode == "steer" else "queue",
            at=_checked_time(at),
            key=optional_id(key, "The key"),
            unless_message=unless_message,
            idempotency_key=optional_id(idempotency_key, "The idempotency key"),
            context=optional_object(context, "context"),
            metadata=optional_object(metadata, "metadata") or None,
        )

    @staticmethod
    def to_append(
        message: UserInput, *, role: str, author: str | None, idempotency_key: str | None
    ) -> "Mail":
        if role not in ("user", "assistant"):
            raise InvalidInputError("role must be 'user' or 'assistant'.")
        parts = user_parts(message)
        if role == "assistant" and not all(isinstance(part, Text) for part in parts):
            raise InvalidInputError(
                "Providers take no file in an assistant's message. Append it as a user's."
            )
        return Mail(
            message=Message(
                "user" if role == "user" else "assistant", parts, {APPENDED: True, **_by(author)}
            ),
            mode="append",
            idempotency_key=optional_id(idempotency_key, "The idempotency key"),
        )

    def named(self, message_id: str) -> "Mail":
        return replace(self, message=replace(self.message, id=message_id))

    @property
    def fingerprint(self) -> str | None:
        """What a repeat of its idempotency key has to match."""
        if self.idempotency_key is None:
            return None
        return digest([self.message.role, *map(part_to_json, self.message.parts)])


def _by(author: str | None) -> JsonObject:
    return {} if author is None else {AUTHOR: optional_id(author, "The author")}


def _checked_time(at: object) -> datetime | timedelta | None:
    if isinstance(at, datetime):
        if at.utcoffset() is None:
            raise InvalidInputError(
                f"at={at.isoformat()} is a naive datetime. Give it a time zone, as datetime.now(UTC) has."
            )
        ahead = at - datetime.now(at.tzinfo)
    elif isinstance(at, timedelta):
        ahead = at
    elif at is None:
        return None
    else:
        raise InvalidInputError(f"at must be an aware datetime or a timedelta, not {type(at).__name__}.")
    if ahead > _FURTHEST:
        raise InvalidInputError("at must be within 100 years.")
    return at if ahead > timedelta() else timedelta()


def check_withdrawal(message_id: str | None, key: str | None) -> tuple[str | None, str | None]:
    if (message_id is None) == (key is None):
        raise InvalidInputError("Give exactly one of message_id and key.")
    return optional_id(message_id, "The message id"), optional_id(key, "The key")
