"""The part of a history that is in memory, and the facts by which the rest of it is found."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from helix_dbos.messages import APPENDED, AUTHOR, COMPANION, HANDOFF, HIDDEN, Message
from helix_dbos.session.ids import child_id

SPAWN_COMPANION = "spawn_companion"

FactKind: TypeAlias = Literal["turn", "notice", "call", "companion", "handoff"]


class Fact(NamedTuple):
    """Something that a message did, stored in an index so that nobody has to scan the history for it.

    A `turn` and a `notice` are named by their message's id, a `call` by the call's id, a `companion` by
    the id of the session that its call spawns, and a `handoff` by the agent that takes over.
    """

    kind: FactKind
    name: str


def opens_turn(message: Message) -> bool:
    """Whether a user wrote this message. The runtime's own user messages are hidden."""
    return message.role == "user" and not message.metadata.get(HIDDEN)


def facts_of(session_id: str, message: Message) -> Iterator[Fact]:
    if opens_turn(message):
        yield Fact("turn", message.id)
    elif COMPANION in message.metadata:
        yield Fact("notice", message.id)
    elif HANDOFF in message.metadata:
        yield Fact("handoff", message.metadata[HANDOFF])
    for call in message.calls:
        yield Fact("call", call.tool_call_id)
        if call.tool_name == SPAWN_COMPANION:
            yield Fact("companion", child_id(session_id, message, call.tool_call_id))


def _handoffs_in(messages: Sequence[Message]) -> list[str]:
    return [one.metadata[HANDOFF] for one in messages if HANDOFF in one.metadata]


class Window:
    """The messages from position `base` to the end of a history. It may hold none."""

    def __init__(
        self,
        session_id: str,
        messages: Iterable[Message] = (),
        *,
        base: int = 0,
        indexed: bool = True,
        handoffs_before: Sequence[str] = (),
    ) -> None:
        self.base = base
        self.indexed = indexed
        """Whether the stored index is complete. The first release does not keep it, so its commits outdate it."""
        self.messages: list[Message] = []
        self.facts: dict[Fact, int] = {}
        """The position of each fact in the window."""
        self.call_ids: set[str] = set()
        self.had_authors = False
        """Whether any message in the window, or since cut from it, has an author."""
        self.had_files = False
        """Likewise, whether any has a file."""
        self._handoffs_before = list(handoffs_before)
        self.handoffs = list(handoffs_before)
        """The agents that the whole history has handed the session to. The latest is last."""
        self._session_id = session_id
        for message in messages:
            self.append(message)

    @property
    def end(self) -> int:
        """How many messages the whole history has."""
        return self.base + len(self.messages)

    @property
    def last(self) -> Message:
        return self.messages[-1]

    def at(self, position: int) -> Message:
        if position < self.base:
            raise IndexError(f"Message {position} is before the window, which begins at {self.base}.")
        return self.messages[position - self.base]

    def append(self, message: Message) -> None:
        for fact in facts_of(self._session_id, message):
            self.facts[fact] = self.end
            if fact.kind == "call":
                self.call_ids.add(fact.name)
            elif fact.kind == "handoff":
                self.handoffs.append(fact.name)
        self.note(message)
        self.messages.append(message)

    def note(self, message: Message) -> None:
        """Take account of a message that a request may have, even if it is from before the window."""
        self.had_authors |= AUTHOR in message.metadata
        self.had_files |= bool(message.files)

    def truncate(self, count: int) -> None:
        """Keep the history's first `count` messages."""
        self.base = min(self.base, count)
        del self.messages[count - self.base :]
        self.handoffs = [*self._handoffs_before, *_handoffs_in(self.messages)]
        self._forget_outside()

    def advance(self, base: int) -> list[Message]:
        """Let go of the messages before `base`, and return them."""
        dropped = self.messages[: base - self.base]
        del self.messages[: len(dropped)]
        self.base = base
        self._handoffs_before += _handoffs_in(dropped)
        self._forget_outside()
        return dropped

    def _forget_outside(self) -> None:
        self.facts = {
            fact: position for fact, position in self.facts.items() if self.base <= position < self.end
        }
        self.call_ids = {fact.name for fact in self.facts if fact.kind == "call"}

    def latest_reply(self, added: Sequence[Message] = ()) -> int | None:
        """The position of the current turn's latest reply, once `added` have joined the history."""
        for position in reversed(range(self.base, self.end + len(added))):
            message = self.at(position) if position < self.end else added[position - self.end]
            if message.role == "assistant" and not message.metadata.get(APPENDED):
                return position
            if opens_turn(message):
                break
        return None

    def latest_reply_message(self) -> Message | None:
        position = self.latest_reply()
        return None if position is None else self.at(position)

    def latest_text(self) -> str:
        """The text of the current turn's latest reply."""
        return reply.text if (reply := self.latest_reply_message()) else ""
