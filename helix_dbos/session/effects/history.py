"""Changing the history and its index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from helix_dbos.messages import ASKED_WITH, TOOL_FAILED, Message
from helix_dbos.session.codec import message_body, microseconds_of
from helix_dbos.session.compacted import NOT_COMPACTED
from helix_dbos.session.contents import Content, without_bytes
from helix_dbos.session.effects.base import Effect, Encoding, Phase
from helix_dbos.session.model import Session
from helix_dbos.session.sizes import SizeCheck
from helix_dbos.session.window import facts_of
from helix_dbos.values.json import Json, JsonObject


@dataclass(frozen=True)
class AppendMessages(Effect):
    """Adds messages, and their facts to the index. A result that is already staged is not sent again."""

    name = "append"

    messages: Sequence[Message]

    @cached_property
    def _stored(self) -> list[tuple[Message, list[Content]]]:
        return [without_bytes(one) if one.role == "user" else (one, []) for one in self.messages]

    @property
    def contents(self) -> list[Content]:
        """The attachments' bytes, which the same commit has to keep."""
        return [content for _, contents in self._stored for content in contents]

    def encode(self, encoding: Encoding) -> Json:
        if not self.messages:
            return None
        encoding.added += self.messages
        pairs = zip(self.messages, self._stored, strict=True)
        encoding.messages = b"\n".join(_line(message, stored, encoding) for message, (stored, _) in pairs)
        return [
            {"kind": fact.kind, "name": fact.name, "position": offset}
            for offset, message in enumerate(self.messages)
            for fact in facts_of(encoding.session.id, message)
        ]

    def apply(self, session: Session) -> None:
        for new, _ in self._stored:
            session.history.append(
                Message(new.role, new.parts, new.metadata, new.id, session.run_id, new.created_at)
            )


def _line(message: Message, stored: Message, encoding: Encoding) -> bytes:
    session, at = encoding.session, microseconds_of(message.created_at)
    if message.role == "tool":
        call_id = message.tool_result.tool_call_id
        staged = session.staged.get(call_id)
        if staged is not None and staged.stored and staged.result is message:
            return f"staged {at} {call_id}".encode()
    body = message_body(stored)
    # No limit may refuse a failed result, or a result that a stop or a failure stores. Their sizes are already bounded.
    limited = message.role != "tool" or (encoding.kind == "step" and not message.metadata.get(TOOL_FAILED))
    if limited and message.id not in encoding.measured:
        what = "The model's reply" if message.role == "assistant" else "The message"
        operation = "append" if message.role == "user" else encoding.operation
        counted = _without_fingerprints(message)
        size = len(body if stored is counted else message_body(counted))
        SizeCheck(what, operation, session.id).check(size, encoding.limits.max_message_bytes)
    return f"{message.role} {at} ".encode() + body


def _without_fingerprints(message: Message) -> Message:
    """Only some replies carry fingerprints, and that must not decide whether a reply fits its limit."""
    if ASKED_WITH not in message.metadata:
        return message
    metadata = {key: value for key, value in message.metadata.items() if key != ASKED_WITH}
    return replace(message, metadata=metadata)


@dataclass(frozen=True)
class Rewind(Effect):
    """Keeps the first `message_count` messages, and retires the checkpoints after `version`."""

    name = "rewind"
    phase = Phase.SET_UP
    needs_exact_state = True

    version: int
    message_count: int

    def encode(self, encoding: Encoding) -> Json:
        return {"version": self.version, "count": self.message_count}

    def apply(self, session: Session) -> None:
        session.history.truncate(self.message_count)
        if session.compacted is not NOT_COMPACTED:
            session.compacted = None


@dataclass(frozen=True)
class CopyCheckpoints(Effect):
    """Gives a fork its source's live checkpoints up to `version`, so that it can be rewound too."""

    name = "copy"
    phase = Phase.SET_UP

    source_key: int
    version: int

    def precondition(self) -> JsonObject:
        return {"source": {"key": self.source_key, "version": self.version}}

    def encode(self, encoding: Encoding) -> Json:
        return self.precondition()["source"]

    def apply(self, session: Session) -> None:
        session.version = self.version + 1


@dataclass(frozen=True)
class Inherit(Effect):
    """Gives a fork the files and compactions of its source's checkpoint, and the bytes that its messages refer to."""

    name = "inherit"
    phase = Phase.SET_UP

    source_key: int
    version: int
    message_count: int
    digests: Sequence[str]

    def encode(self, encoding: Encoding) -> Json:
        point = {"key": self.source_key, "version": self.version, "count": self.message_count}
        return {**point, "digests": self.digests}

    def apply(self, session: Session) -> None:
        session.compacted = None


class RebuildIndex(Effect):
    """Stores the facts of a whole history anew, after a release that keeps no index has changed it."""

    name = "reindex"
    phase = Phase.SET_UP

    def encode(self, encoding: Encoding) -> Json:
        facts = encoding.session.history.facts
        return [{"kind": fact.kind, "name": fact.name, "position": at} for fact, at in facts.items()]

    def apply(self, session: Session) -> None:
        session.history.indexed = True
