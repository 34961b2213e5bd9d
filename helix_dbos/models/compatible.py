"""The one place where the oddities of OpenAI-compatible servers are put right.

The repairs go through the two hooks that pydantic-ai offers for this: a model's `streamed_response_cls`,
and that class's `validate_chunks`. A stream that keeps to OpenAI's format comes out as it went in.
"""

import json
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from openai.types import CompletionUsage
from openai.types.chat import ChatCompletionChunk
from openai.types.chat.chat_completion_chunk import (
    Choice,
    ChoiceDelta,
    ChoiceDeltaToolCall,
    ChoiceDeltaToolCallFunction,
)
from pydantic import ValidationError
from pydantic_ai.exceptions import UnexpectedModelBehavior
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIStreamedResponse

from helix_dbos.models.convert import MAX_TOKENS

_OTHER_NAMES = {
    "stop": ("eos", "eos_token", "end", "end_turn", "stop_sequence", "complete"),
    "tool_calls": ("tool_call", "tool_use"),
    "length": ("max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"),
    "content_filter": ("content_filtered", "safety", "recitation", "refusal", "sensitive"),
}
_ENDINGS = {name: ending for ending, names in _OTHER_NAMES.items() for name in (ending, *names)}
_FINISHED = ("stop", "tool_calls", "function_call")
# A gateway may say `stop`, and give one of these as the ending that it was told.
_FAILED_UPSTREAM = {"abort", "error", "network_error", "malformed_function_call", "unexpected_tool_call"}


@cache
def with_repairs(model_class: type[OpenAIChatModel]) -> type[OpenAIChatModel]:
    """Return a subclass that repairs its streams, after any repairs that the class makes itself."""

    def streamed_response_cls(model: OpenAIChatModel) -> type[OpenAIStreamedResponse]:
        return _repaired_stream(super(subclass, model).streamed_response_cls)  # type: ignore[arg-type]

    subclass = type(
        model_class.__name__, (model_class,), {"streamed_response_cls": property(streamed_response_cls)}
    )
    return subclass


@cache
def _repaired_stream(stream_class: type[OpenAIStreamedResponse]) -> type[OpenAIStreamedResponse]:
    return type(stream_class.__name__, (_RepairedStream, stream_class), {})


class _RepairedStream(OpenAIStreamedResponse):
    _repairs: "_Repairs | None" = None

    async def validate_chunks(self) -> AsyncIterator[ChatCompletionChunk]:
        repairs = self._repairs = _Repairs(self.model_request_parameters.tool_defs)
        try:
            async for chunk in super().validate_chunks():
                repairs.mend(chunk)
                yield chunk
        except ValidationError as error:  # OpenRouter's class checks each chunk before we see it.
            problem = error.errors()[0]
            raise UnexpectedModelBehavior(
                f"A chunk had {problem['input']!r:.200}. {problem['msg']}."
            ) from error
        if any(call.pieces and not call.name for call in repairs.calls):
            raise UnexpectedModelBehavior("A tool call came without a name.")

    def get(self) -> ModelResponse:
        """Assemble each call's arguments. Only the whole stream shows whether its pieces add up or repeat."""
        response = super().get()
        calls = (call for call in (self._repairs.calls if self._repairs else ()) if call.name)
        parts = [
            replace(part, args=next(calls).arguments()) if isinstance(part, ToolCallPart) else part
            for part in response.parts
        ]
        reason = response.finish_reason
        # vLLM says `tool_calls` for a call that the limit cut, and some gateways always say `stop`.
        used_up = response.usage.output_tokens == (response.metadata or {}).get(MAX_TOKENS)
        if used_up and reason in ("stop", "tool_call"):
            reason = "length"
        return replace(response, parts=parts, finish_reason=reason)


@dataclass
class _Call:
    """One tool call so far. `position` is its place in the reply, whatever index the server gave it."""

    position: int
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    def arguments(self) -> str:
        """The JSON object that the pieces stand for, or else their text as it came."""
        text = "".join(self.pieces)
        if text.strip() in ("null", '""'):  # Groq's way, among others, to give no arguments.
            return "{}"
        pieces = [piece for piece in self.pieces if piece != "{}"]  # A placeholder, before or after the rest.
        for reading in (text, "".join(pieces) or "{}"):
            if whole := _object_text(reading):
                return whole
        *earlier, last = pieces
        if whole := _object_text(last):
            each_holds_all_so_far = all(last.startswith(piece) for piece in earlier)
            if each_holds_all_so_far or _same_object("".join(earlier), whole):
                return whole
        return text

    def is_followed_by(self, arguments: str) -> bool:
        """Whether these are the arguments of a second call, since this one's are whole and differ."""
        if not arguments.lstrip().startswith("{") or arguments == "{}":
            return False
        text = "".join(self.pieces)
        return text != "{}" and _object_text(text) is not None and not _same_object(text, arguments)


class _Repairs:
    """Mends the chunks of one stream, in place."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self.calls: list[_Call] = []
        self._tool_names = tool_names
        self._by_index: dict[int | None, _Call] = {}
        self._by_id: dict[str, _Call] = {}
        self._early_ending: Any = None
        self._usage: CompletionUsage | None = None

    def mend(self, chunk: ChatCompletionChunk) -> None:
        self._mend_usage(chunk)
        for choice in (chunk.choices or ())[:1]:
            choice.delta = choice.delta or ChoiceDelta()  # Without one, the ending would go unread.
            if choice.finish_reason:
                self._mend_ending(choice)
            for fragment in choice.delta.tool_calls or ():
                self._mend_call(fragment)

    def _mend_usage(self, chunk: ChatCompletionChunk) -> None:
        """Each chunk's usage is read as the total so far, so a count that it lacks is the last one given."""
        match getattr(chunk, "x_groq", None):
            case {"usage": dict(fields)} if chunk.usage is None:
                chunk.usage = CompletionUsage.model_construct(**fields)
        if usage := chunk.usage:
            before = self._usage or CompletionUsage(prompt_tokens=0, completion_tokens=0, total_tokens=0)
            if not usage.prompt_tokens:
                usage.prompt_tokens = before.prompt_tokens
                usage.prompt_tokens_details = before.prompt_tokens_details
            usage.completion_tokens = usage.completion_tokens or before.completion_tokens
            usage.total_tokens = max(usage.total_tokens or 0, usage.prompt_tokens + usage.completion_tokens)
            self._usage = usage

    def _mend_ending(self, choice: Choice) -> None:
        """Use OpenAI's name for the ending. A `stop` that a gateway adds does not undo an earlier one."""
        ending: Any = _ENDINGS.get(str(choice.finish_reason).lower(), choice.finish_reason)
        upstream = str(getattr(choice, "native_finish_reason", "")).lower()
        if upstream in _FAILED_UPSTREAM or getattr(choice, "error", None):
            ending = "error"
        elif ending in _FINISHED and _ENDINGS.get(upstream, "stop") not in _FINISHED:
            ending = _ENDINGS[upstream]
        if self._early_ending is None and ending not in _FINISHED:
            self._early_ending = ending
        choice.finish_reason = self._early_ending or ending

    def _mend_call(self, fragment: ChoiceDeltaToolCall) -> None:
        """Give the fragment the index of its call, and take out what the call already has."""
        fragment.id = None if fragment.id is None else str(fragment.id)
        function = fragment.function or ChoiceDeltaToolCallFunction()
        name, given = function.name or "", function.arguments or ""
        arguments = given if isinstance(given, str) else json.dumps(given)
        call = self._continued_call(fragment, name, arguments)
        if call is None:
            self.calls.append(call := _Call(len(self.calls)))
        self._by_index[fragment.index] = call
        fragment.index = call.position
        if fragment.id and not call.id:
            call.id, self._by_id[fragment.id] = fragment.id, call
        else:
            fragment.id = None
        new_name = "" if name == call.name else name
        call.name += new_name
        repeated = call.pieces[-1] if call.pieces and arguments.startswith("{") else ""
        call.pieces += [arguments] if arguments else []
        fragment.function = ChoiceDeltaToolCallFunction(
            name=new_name or None, arguments=arguments.removeprefix(repeated) or arguments
        )

    def _continued_call(self, fragment: ChoiceDeltaToolCall, name: str, arguments: str) -> _Call | None:
        """The call that a fragment adds to, or `None` if it begins one. Indexes and ids may both be wrong."""
        at_index, with_id = self._by_index.get(fragment.index), self._by_id.get(fragment.id or "")
        if at_index is None:
            begins = name or (fragment.id and not with_id) or not self.calls
            return None if begins else with_id or self.calls[-1]
        call = at_index if at_index.id == fragment.id else with_id or at_index
        if fragment.id and call.id and fragment.id != call.id:
            # Some servers make up an id for every piece, so a new one alone does not begin a call.
            after_whole_call = not arguments and _object_text("".join(call.pieces))
            return None if (name and call.name) or after_whole_call else call
        if not name or not call.name:
            return call
        if name == call.name:
            return None if call.is_followed_by(arguments) else call
        name_goes_on = not call.pieces and any(tool.startswith(call.name + name) for tool in self._tool_names)
        return call if name_goes_on else None


def _object_text(text: str) -> str | None:
    """The text if it is a JSON object, or the object inside it if it was encoded twice."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if isinstance(value, str):
        return _object_text(value)
    return text if isinstance(value, dict) else None


def _same_object(first: str, second: str) -> bool:
    one, other = _object_text(first), _object_text(second)
    return one is not None and other is not None and json.loads(one) == json.loads(other)
