"""What a provider requires of a history, and a trimmer that keeps to it."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import check_count
from helix_dbos.messages import (
    FILES_LEFT_OUT,
    FINISH_REASON,
    HIDDEN,
    INTERRUPTED,
    OUTPUT,
    File,
    Message,
    Text,
    part_to_json,
)
from helix_dbos.values.json import dumps

History: TypeAlias = Callable[[Sequence[Message]], Sequence[Message] | Awaitable[Sequence[Message]]]

BYTES_PER_TOKEN = 3  # Cautious: English prose is nearer four.
TOKENS_PER_FILE = 1500
SUMMARY_ID = "summary"
"""The id of the message that a compacted history begins with."""
_MIN_MESSAGES_TO_JUMP = 12
"""If fewer messages than this fit, all of them are sent. None is dropped just to keep the cut in one place."""


def history_problem(messages: Sequence[Message]) -> str | None:
    """Say why a provider would refuse these messages as a request, or return `None`."""
    if not messages or messages[0].role != "user":
        return "it does not begin with a user message"
    seen: set[str] = set()
    waiting: set[str] = set()
    for message in messages:
        if message.role == "tool":
            call_id = message.tool_result.tool_call_id
            if call_id not in waiting:
                return f"the result for call '{call_id}' follows no unanswered call"
            waiting.remove(call_id)
            continue
        if waiting:
            break
        for call in message.calls:
            if call.tool_call_id in seen:
                return f"the call id '{call.tool_call_id}' is used twice"
            if not isinstance(call.arguments, dict):
                return f"the arguments of call '{call.tool_call_id}' are not an object"
            seen.add(call.tool_call_id)
            waiting.add(call.tool_call_id)
    if waiting:
        return f"call '{min(waiting)}' has no result"
    return "it ends with an assistant message" if messages[-1].role == "assistant" else None


def suspect_files(messages: Sequence[Message]) -> list[str]:
    """The ids of the messages whose files may have made a provider refuse the request.

    The first suspects are files that no reply has followed: those of the newest tool results, and those of a user
    who then wrote again. If there are none, every file that a tool returned is a suspect.
    """
    unread: list[str] = []
    replied = overtaken = False
    for message in reversed(messages):
        if (overtaken or (message.role == "tool" and not replied)) and message.files:
            unread.append(message.id)
        replied |= message.role == "assistant"
        overtaken = message.role == "user" and (overtaken or _is_from_user(message))
    return unread or [message.id for message in messages if message.role == "tool" and message.files]


def refused_files(messages: Sequence[Message]) -> set[str]:
    """The ids of the messages whose files the model has refused before."""
    return {refused for message in messages for refused in message.metadata.get(FILES_LEFT_OUT, ())}


def without_files(messages: Sequence[Message], ids: Collection[str]) -> list[Message]:
    """Put a note in place of each file of the messages that have these ids."""

    def lighter(message: Message) -> Message:
        parts = tuple(_left_out(part) if isinstance(part, File) else part for part in message.parts)
        return replace(message, parts=parts)

    return [lighter(message) if message.id in ids else message for message in messages]


def _left_out(file: File) -> Text:
    return Text(f"[The attachment {file.filename or file.media_type!r} was left out: it could not be read.]")


def trim_history(*, max_messages: int | None = None, max_tokens: int | None = None) -> History:
    """Return a `history=` function that sends the model only the newest messages.

    A call is never parted from its result. Some messages are sent even if they pass a limit: the newest exchange,
    a compaction's summary, and the task that the oldest kept message belongs to. A task is what the user asked
    for, with whatever they added before the agent had finished.

    Tokens are estimated from size. The cut moves in jumps, so that a provider's prompt cache stays useful.
    """
    if max_messages is None and max_tokens is None:
        raise InvalidInputError("trim_history needs max_messages, max_tokens or both.")
    for name, limit in (("max_messages", max_messages), ("max_tokens", max_tokens)):
        if limit is not None:
            check_count(limit, name)
    return Trimmer(max_messages, max_tokens)


@dataclass(frozen=True)
class Trimmer:
    """What `trim_history` returns. It is a class so that the runtime can tell it from a function of the app's.

    It never reads a file's bytes, so they need not be loaded for the messages that it drops.
    """

    max_messages: int | None
    max_tokens: int | None

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        return _Trim(messages, self.max_messages, self.max_tokens).kept()


class _Trim:
    """One trimming. It keeps every message from some cut on, and a few reminders from before the cut."""

    def __init__(self, messages: Sequence[Message], max_messages: int | None, max_tokens: int | None) -> None:
        self._messages = messages
        self._max_messages = max_messages
        self._max_tokens = max_tokens
        self._tasks = tasks_of(messages)
        self._size = cache(lambda index: _estimate_tokens(messages[index]) if max_tokens else 0)

    def kept(self) -> list[Message]:
        messages = self._messages
        cuts = [index for index, message in enumerate(messages) if message.role != "tool"]
        # A hidden demand or notice may follow the newest exchange, and does not stand in for it.
        cut = newest = next(
            (index for index in reversed(cuts) if not messages[index].metadata.get(HIDDEN)), 0
        )
        if not cut:
            return list(messages)
        tokens = sum(map(self._size, range(cut, len(messages))))
        recalled = self._previous_turn()
        if not self._fits(self._reminders(cut, recalled), len(messages) - cut, tokens):
            recalled = ()
        for earlier in reversed(cuts[: cuts.index(cut)]):
            tokens += sum(map(self._size, range(earlier, cut)))
            if not self._fits(self._reminders(earlier, recalled), len(messages) - earlier, tokens):
                break
            cut = earlier
        if cut and len(messages) - cut >= _MIN_MESSAGES_TO_JUMP:
            # The roundest place in the older half of what fits stays the same while many messages arrive.
            place = max(range(cut, (cut + len(messages)) // 2), key=_roundness)
            cut = next((index for index in cuts if place <= index < newest), newest)
        kept = [*(messages[index] for index in self._reminders(cut, recalled)), *messages[cut:]]
        lacks_summary = messages[0].id == SUMMARY_ID != kept[0].id
        # A thread may open with an appended reply.
        return [messages[0], *kept] if lacks_summary or kept[0].role != "user" else kept

    def _fits(self, indexes: Sequence[int], count: int = 0, tokens: int = 0) -> bool:
        """Whether the limits hold these messages, beside `count` others of `tokens` in all."""
        count, tokens = count + len(indexes), tokens + sum(map(self._size, indexes))
        return count <= (self._max_messages or count) and tokens <= (self._max_tokens or tokens)

    def _reminders(self, cut: int, recalled: Sequence[int]) -> list[int]:
        """The indexes of the messages that are kept from before a cut.

        They are the `recalled` ones, and the last message of the task that the cut falls in. The task's other
        messages are added as far as the limits allow: its first, and then the rest from the newest back.
        """
        task = self._tasks[cut]
        others: list[int] = []
        for index in [*task[:-1][:1], *reversed(task[1:-1])]:
            if self._fits([*others, index]):
                others.append(index)
        return sorted(index for index in {*recalled, *others, *task[-1:]} if index < cut)

    def _previous_turn(self) -> tuple[int, ...]:
        """The request before the newest task and its answer, if the user may well be following those up.

        That is likely where the agent had worked with tools, or had asked a question.
        """
        answer = min(self._tasks[-1], default=0) - 1
        if answer < 0 or self._messages[answer].role != "assistant" or not self._tasks[answer]:
            return ()
        request = self._tasks[answer][0]
        worked = any(message.calls for message in self._messages[request:answer])
        return (request, answer) if worked or "?" in self._messages[answer].text else ()


def _roundness(number: int) -> int:
    """The largest power of two that divides a number."""
    return number & -number


def _is_from_user(message: Message) -> bool:
    return message.role == "user" and not message.metadata.get(HIDDEN)


def tasks_of(messages: Sequence[Message]) -> list[tuple[int, ...]]:
    """For each message, the indexes of what the user has said so far about the task that it belongs to.

    A message from the user begins a new task only if the agent had finished. A finished task is not part of
    the next, because without its answer the model might do it again.
    """
    tasks: list[tuple[int, ...]] = []
    task: tuple[int, ...] = ()
    finished = False
    for index, message in enumerate(messages):
        if _is_from_user(message):
            task, finished = (index,) if finished else (*task, index), False
        elif message.role == "assistant":
            was_cut = message.metadata.get(INTERRUPTED) or message.metadata.get(FINISH_REASON) == "length"
            finished = not (message.calls or was_cut)
        elif message.metadata.get(OUTPUT):
            finished = True
        tasks.append(task)
    return tasks


def _estimate_tokens(message: Message) -> int:
    return sum(
        TOKENS_PER_FILE if isinstance(part, File) else len(dumps(part_to_json(part))) // BYTES_PER_TOKEN
        for part in message.parts
    )
