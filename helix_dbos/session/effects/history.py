"""Changing the history and its index."""

from collections.abc import Sequence
from dataclasses import dataclass

from helix_dbos.messages import TOOL_FAILED, Message
from helix_dbos.session.codec import message_body, microseconds_of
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

    def encode(self, encoding: Encoding) -> Json:
        if not self.messages:
            return None
        encoding.added += self.messages
        encoding.messages = b"\n".join(_line(message, encoding) for message in self.messages)
        return [
            {"kind": fact.kind, "name": fact.name, "position": offset}
            for offset, message in enumerate(self.messages)
            for fact in facts_of(encoding.session.id, message)
        ]

    def apply(self, session: Session) -> None:
        for new in self.messages:
            session.history.append(
                Message(new.role, new.parts, new.metadata, new.id, session.run_id, new.created_at)
            )


def _line(message: Message, encoding: Encoding) -> bytes:
    session, at = encoding.session, microseconds_of(message.created_at)
    if message.role == "tool":
        call_id = message.tool_result.tool_call_id
        staged = session.staged.get(call_id)
        if staged is not None and staged.stored and staged.result is message:
            return f"staged {at} {call_id}".encode()
    body = message_body(message)
    # A failure is bounded, and so is an answer that a stop closes its step with. No limit may refuse those.
    limited = message.role != "tool" or (encoding.kind == "step" and not message.metadata.get(TOOL_FAILED))
    if limited and message.id not in encoding.measured:
        what = "The model's reply" if message.role == "assistant" else "The message"
        operation = "append" if message.role == "user" else encoding.operation
        SizeCheck(what, operation, session.id).check(len(body), encoding.limits.max_message_bytes)
    return f"{message.role} {at} ".encode() + body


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


class RebuildIndex(Effect):
    """Stores the facts of a whole history anew, after a release that keeps no index has changed it."""

    name = "reindex"
    phase = Phase.SET_UP

    def encode(self, encoding: Encoding) -> Json:
        facts = encoding.session.history.facts
        return [{"kind": fact.kind, "name": fact.name, "position": at} for fact, at in facts.items()]

    def apply(self, session: Session) -> None:
        session.history.indexed = True
