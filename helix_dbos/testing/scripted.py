"""A model that says what a test tells it to."""

import asyncio
import inspect
import re
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, TypeAlias

from helix_dbos.errors import InvalidInputError, ProviderError
from helix_dbos.history import history_problem
from helix_dbos.limits import Usage
from helix_dbos.messages import Message, Part, Reasoning, Text, ToolCall
from helix_dbos.models.protocol import Delta, ModelCapabilities, ModelEvent, ModelReply, ModelRequest
from helix_dbos.values.json import Json

KEPT_REQUESTS = 100
_WORD = re.compile(r"\s*\S+\s*|\s+")


@dataclass(frozen=True)
class Call:
    """A tool call. `arguments` is any JSON value; text is passed on as raw JSON, which may be malformed.

    Without an `id`, the call gets one from its place in the session.
    """

    name: str
    arguments: Json = field(default_factory=dict)
    _: KW_ONLY
    id: str | None = None


@dataclass(frozen=True)
class Reply:
    """One model reply. Text streams word by word, `delay` seconds apart; a list gives the exact deltas."""

    text: str | Sequence[str] = ""
    calls: Sequence[Call] = ()
    _: KW_ONLY
    reasoning: str = ""
    usage: Usage = field(default_factory=lambda: Usage(requests=1))
    finish_reason: Literal["stop", "length", "content_filter"] = "stop"
    delay: float = 0.0


Script: TypeAlias = (
    Sequence[Reply] | Callable[[list[Message]], Reply | Awaitable[Reply] | AsyncGenerator[str | Reply, None]]
)


class ScriptedModel:
    """A model whose replies come from a list, or from a function of the messages.

    A list is indexed by the number of assistant messages in the session, so one script serves any
    number of sessions and processes. A function may be sync or async, and may raise. It may also be
    an async generator of text deltas and then a `Reply`; ending without one cuts the stream.

    When `strict`, a history that a real provider would refuse raises `ProviderError`.
    `requests` holds the latest 100 requests, oldest first. `name` is what prices and the ledger call it.
    """

    name = "scripted"

    def __init__(
        self,
        script: Script,
        strict: bool = True,
        *,
        capabilities: ModelCapabilities | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(script) and not _is_reply_list(script):
            raise InvalidInputError("A script is a list of Reply, or a function from the messages to one.")
        self.name = name or self.name
        self._script = script
        self._strict = strict
        self._requests: deque[ModelRequest] = deque(maxlen=KEPT_REQUESTS)
        self.capabilities = capabilities or ModelCapabilities()

    @property
    def requests(self) -> list[ModelRequest]:
        """The latest requests, oldest first."""
        return list(self._requests)

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        """Play the script's reply to this request."""
        messages = list(request.messages)
        self._requests.append(replace(request, messages=messages))
        if self._strict and (problem := history_problem(messages)):
            raise ProviderError(f"A provider would refuse this history: {problem}.", code="provider_rejected")
        position = request.omitted_replies + sum(message.role == "assistant" for message in messages)
        streamed = ""
        async with aclosing(self._play(messages, position)) as items:
            async for item in items:
                if isinstance(item, str):
                    streamed += item
                    yield Delta(item)
                    continue
                for index, delta in enumerate(_deltas(item, streamed)):
                    if index and item.delay:
                        await asyncio.sleep(item.delay)
                    yield delta
                yield ModelReply(_parts(item, streamed, position), item.usage, item.finish_reason)
                return

    async def _play(self, messages: list[Message], position: int) -> AsyncGenerator[str | Reply, None]:
        if not callable(self._script):
            yield _reply_at(self._script, position)
            return
        outcome = self._script(messages)
        if not isinstance(outcome, AsyncGenerator):
            yield _checked(await outcome if inspect.isawaitable(outcome) else outcome)
            return
        async with aclosing(outcome):
            async for item in outcome:
                yield item if isinstance(item, str) else _checked(item)


def _is_reply_list(script: object) -> bool:
    return isinstance(script, list | tuple) and all(isinstance(reply, Reply) for reply in script)


def _reply_at(replies: Sequence[Reply], position: int) -> Reply:
    if position >= len(replies):
        raise ProviderError(
            f"The script ran out: reply {position + 1} was asked for, and it has {len(replies)}.",
            code="provider_rejected",
        )
    return replies[position]


def _checked(reply: object) -> Reply:
    if not isinstance(reply, Reply):
        raise InvalidInputError(f"A script function must give a Reply, not {type(reply).__name__}.")
    return reply


def _unsent(reply: Reply, streamed: str) -> list[str]:
    """The reply's text deltas. A generator's `Reply` may repeat the text that it has yielded, or omit it."""
    if isinstance(reply.text, str):
        return _WORD.findall(reply.text.removeprefix(streamed))
    return list(reply.text)


def _deltas(reply: Reply, streamed: str) -> list[Delta]:
    thoughts = [Delta(word, reasoning=True) for word in _WORD.findall(reply.reasoning)]
    return [*thoughts, *map(Delta, _unsent(reply, streamed))]


def _parts(reply: Reply, streamed: str, position: int) -> list[Part]:
    parts: list[Part] = [Reasoning(reply.reasoning)] if reply.reasoning else []
    if text := streamed + "".join(_unsent(reply, streamed)):
        parts.append(Text(text))
    for index, call in enumerate(reply.calls):
        call_id = f"call_{position}_{index}" if call.id is None else call.id
        parts.append(ToolCall(call_id, call.name, call.arguments))
    return parts
