"""What a provider requires of a history, and a trimmer that keeps to it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import check_count
from helix_dbos.messages import HIDDEN, File, Message, Text, part_to_json
from helix_dbos.values.json import dumps

History: TypeAlias = Callable[[Sequence[Message]], Sequence[Message] | Awaitable[Sequence[Message]]]

_BYTES_PER_TOKEN = 3  # Cautious: English prose is nearer four.
_TOKENS_PER_FILE = 1500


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


def without_unread_files(messages: Sequence[Message]) -> list[Message] | None:
    """Put a note in place of each file that got no reply before the user wrote again, if there is one."""
    lighter, overtaken, changed = list(messages), False, False
    for index, message in reversed(list(enumerate(messages))):
        if overtaken and any(isinstance(part, File) for part in message.parts):
            parts = tuple(_left_out(part) if isinstance(part, File) else part for part in message.parts)
            lighter[index], changed = replace(message, parts=parts), True
        overtaken = message.role == "user" and (overtaken or _is_from_user(message))
    return lighter if changed else None


def _left_out(file: File) -> Text:
    return Text(f"[The attachment {file.filename or file.media_type!r} was left out: it could not be read.]")


def trim_history(*, max_messages: int | None = None, max_tokens: int | None = None) -> History:
    """Return a `history=` function that sends the model only the newest messages.

    A call is never parted from its result. The newest exchange and the user message that opened the
    oldest kept turn are always sent, even if they pass a limit. Tokens are estimated from size.
    """
    if max_messages is None and max_tokens is None:
        raise InvalidInputError("trim_history needs max_messages, max_tokens or both.")
    for name, limit in (("max_messages", max_messages), ("max_tokens", max_tokens)):
        if limit is not None:
            check_count(limit, name)

    def trim(messages: Sequence[Message]) -> Sequence[Message]:
        cut, tokens, has_exchange = len(messages), 0, False
        for index in reversed(range(len(messages))):
            tokens += _estimate_tokens(messages[index]) if max_tokens else 0
            if messages[index].role == "tool":
                continue
            opener = [] if messages[index].role == "user" else _opener(messages, index)
            too_many = max_messages and len(messages) - index + len(opener) > max_messages
            too_long = max_tokens and tokens + sum(map(_estimate_tokens, opener)) > max_tokens
            if (too_many or too_long) and has_exchange:
                break
            cut = index
            has_exchange |= not messages[index].metadata.get(HIDDEN)  # A demand or a notice may follow it.
        return [*([] if _is_from_user(messages[cut]) else _opener(messages, cut)), *messages[cut:]]

    return trim


def _is_from_user(message: Message) -> bool:
    return message.role == "user" and not message.metadata.get(HIDDEN)


def _opener(messages: Sequence[Message], index: int) -> list[Message]:
    """The user's message that began the turn which `index` is in."""
    return next(([messages[at]] for at in range(index - 1, -1, -1) if _is_from_user(messages[at])), [])


def _estimate_tokens(message: Message) -> int:
    return sum(
        _TOKENS_PER_FILE if isinstance(part, File) else len(dumps(part_to_json(part))) // _BYTES_PER_TOKEN
        for part in message.parts
    )
