"""Our messages as pydantic-ai's, and its responses as our replies."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, get_args

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_ai import messages as ai
from pydantic_ai.usage import RequestUsage

from helix_dbos.files import TEXT_TYPE
from helix_dbos.limits import Usage
from helix_dbos.messages import File, Message, Opaque, Part, Reasoning, Text, ToolCall, ToolResult
from helix_dbos.models.protocol import ANSWERED_BY, ORIGINAL_ID, ModelReply
from helix_dbos.values.json import JsonObject, dumps, to_json_object

_Converted: TypeAlias = ai.ModelMessage | None

ORIGINAL_IDS = "original_ids"
"""In a response's metadata: the id that the model gave each call, by the id that we stored in its place."""
TOOL_NAMES = "tool_names"
"""In a response's metadata: each tool's name, by the name under which the model was offered it."""
MAX_TOKENS = "max_tokens"
"""In a response's metadata: the request's limit on output tokens, if it had one."""

_OPAQUE_TYPE = "provider_part"
_PART: TypeAdapter[ai.ModelResponsePart] = TypeAdapter(
    ai.ModelResponsePart, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
)
_STORED_IN_OUR_FIELDS = {"part_kind", "content", "tool_name", "tool_call_id", "args"}
# These tell a provider whether a reply's signatures and ids are its own.
_ORIGIN_FIELDS = ("provider_name", "canonical_system", "model_name", "provider_response_id", "history_digest")
_UNUSED_DETAILS = ("timestamp", "finish_reason", "logprobs")
_EMPTY_FILE = "[The file is empty.]"
"""Providers refuse a blank block."""
_URL_KINDS: dict[str, Any] = {"image": ai.ImageUrl, "audio": ai.AudioUrl, "video": ai.VideoUrl}


class HistoryConverter:
    """Converts each message once, and forgets it when the message itself is dropped."""

    def __init__(self) -> None:
        self._cache: dict[int, tuple[weakref.ref[Message], _Converted]] = {}

    def convert(self, messages: Sequence[Message]) -> list[ai.ModelMessage]:
        """Return the history, with all that lies between two replies as one request."""
        groups: list[list[Any]] = []
        for item in filter(None, map(self._cached, messages)):
            if groups and item.kind == groups[-1][0].kind == "request":
                groups[-1].append(item)
            else:
                groups.append([item])
        return [group[0] if len(group) == 1 else _joined(group) for group in groups]

    def _cached(self, message: Message) -> _Converted:
        cache, key = self._cache, id(message)
        if key not in cache:
            cache[key] = (weakref.ref(message, lambda _: cache.pop(key, None)), _convert(message))
        return cache[key][1]


def _joined(requests: Sequence[ai.ModelRequest]) -> ai.ModelRequest:
    return ai.ModelRequest([part for request in requests for part in request.parts])


def _convert(message: Message) -> _Converted:
    match message.role:
        case "assistant":
            return _response(message)
        case "tool":
            return ai.ModelRequest([_with_files(_tool_return(message.tool_result), message.parts[1:])])
        case "user":
            content = _content(message.parts)
            if len(content) == 1 and isinstance(content[0], str):
                # Some compatible servers take nothing but a string.
                return ai.ModelRequest([ai.UserPromptPart(content[0])])
            return ai.ModelRequest([ai.UserPromptPart(content)]) if content else None


def _content(parts: Sequence[Part]) -> list[ai.UserContent]:
    return [
        part.text if isinstance(part, Text) else _attachment(part)
        for part in parts
        if isinstance(part, Text | File)
    ]


def _with_files(result: ai.ToolReturnPart, parts: Sequence[Part]) -> ai.ToolReturnPart:
    return replace(result, content=[result.content, *map(_readable, _content(parts))]) if parts else result


def _readable(item: ai.UserContent) -> ai.UserContent:
    """pydantic-ai knows which models take a common kind of file. Any other kind would get the request refused."""
    if not isinstance(item, ai.BinaryContent) or item.is_image or item.is_audio or item.is_video:
        return item
    if TEXT_TYPE.match(item.media_type):
        return text if (text := item.data.decode(errors="replace")).strip() else _EMPTY_FILE
    if item.media_type in get_args(ai.DocumentMediaType):
        return item
    return f"[A file of the type {item.media_type} cannot be shown to you.]"


def _attachment(file: File) -> ai.UserContent:
    if file.url is None:
        if not file.data:
            return _EMPTY_FILE
        return ai.BinaryContent(file.data, media_type=file.media_type, identifier=file.filename)
    if file.url.startswith("data:"):
        data = ai.BinaryContent.from_data_uri(file.url).data
        return ai.BinaryContent(data, media_type=file.media_type, identifier=file.filename)
    kind = _URL_KINDS.get(file.media_type.partition("/")[0], ai.DocumentUrl)
    link: ai.UserContent = kind(file.url, media_type=file.media_type, identifier=file.filename)
    return link


def _tool_return(result: ToolResult) -> ai.ToolReturnPart:
    if not result.failed:
        # Blank text goes in quotes, since Anthropic refuses a blank block.
        text = result.text if result.text.strip() else dumps(result.result).decode()
        return ai.ToolReturnPart(result.tool_name, text, result.tool_call_id)
    # pydantic-ai marks a failure in each provider's own way, so our wrapper would be a second one.
    match result.result:
        case {"error": str(text), **rest} if not rest:
            pass
        case _:
            text = result.text
    return ai.ToolReturnPart(result.tool_name, text, result.tool_call_id, outcome="failed")


def _response(message: Message) -> ai.ModelResponse | None:
    parts = [converted for converted in map(_response_part, message.parts) if converted is not None]
    if all(isinstance(part, ai.ThinkingPart) for part in parts):
        return None  # Providers refuse an empty turn, and reasoning that led to nothing.
    origin = message.metadata.get("provider")
    origin = origin if isinstance(origin, dict) else {}
    known = {name: origin[name] for name in (*_ORIGIN_FIELDS, "provider_details") if name in origin}
    ids = _original_ids(message.calls)
    notes = {ANSWERED_BY: origin.get(ANSWERED_BY), ORIGINAL_IDS: ids} if ids else None
    return ai.ModelResponse(parts, timestamp=message.created_at, metadata=notes, **known)


def _original_ids(calls: Sequence[ToolCall]) -> dict[str, str]:
    """Calls of one reply that shared an id keep their stored ones, or their results could not be told apart."""
    ids: dict[str, str] = {}
    taken = {call.tool_call_id for call in calls}
    for call in calls:
        if (original := (call.provider or {}).get(ORIGINAL_ID)) and original not in taken:
            ids[call.tool_call_id] = original
            taken.add(original)
    return ids


def _response_part(part: Part) -> ai.ModelResponsePart | None:
    match part:
        case Text() if part.text.strip() or part.provider:
            return _restore(ai.TextPart(part.text), part.provider)
        case Reasoning():
            return _restore(ai.ThinkingPart(part.text), part.provider)
        case ToolCall():
            return _restore(ai.ToolCallPart(part.tool_name, part.arguments, part.tool_call_id), part.provider)
        case Opaque() if part.data.get("type") == _OPAQUE_TYPE:
            return _validate(part.data.get("part"))
    return None


def _restore(plain: ai.ModelResponsePart, provider: JsonObject | None) -> ai.ModelResponsePart:
    """Put a part's signature and ids back. Data that another kind of `Model` left there is ignored."""
    if not provider:
        return plain
    ours = {name: value for name, value in vars(plain).items() if name in _STORED_IN_OUR_FIELDS}
    return _validate(provider | ours) or plain


def _validate(stored: object) -> ai.ModelResponsePart | None:
    try:
        return _PART.validate_json(dumps(stored))
    except ValidationError:
        return None


def to_reply(response: ai.ModelResponse) -> ModelReply:
    """Return a finished response as a reply that holds all that its provider wants back."""
    origin: JsonObject = {name: getattr(response, name) for name in _ORIGIN_FIELDS}
    origin["provider_details"] = {
        name: value
        for name, value in (response.provider_details or {}).items()
        if name not in _UNUSED_DETAILS
    }
    notes, reason = response.metadata or {}, response.finish_reason
    origin[ANSWERED_BY] = notes.get(ANSWERED_BY)
    return ModelReply(
        parts=[_our_part(part, notes.get(TOOL_NAMES, {})) for part in response.parts],
        usage=to_usage(response.usage),
        finish_reason=reason if reason in ("length", "content_filter") else "stop",
        provider=to_json_object({name: value for name, value in origin.items() if value}, "The response"),
    )


def to_usage(usage: RequestUsage) -> Usage:
    """Return what one request used."""
    return Usage(
        requests=1,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.output_reasoning_tokens,
    )


def _our_part(part: ai.ModelResponsePart, tool_names: Mapping[str, str]) -> Part:
    match part:
        case ai.TextPart():
            return Text(part.content, _provider_fields(part))
        case ai.ThinkingPart():
            return Reasoning(part.content, _provider_fields(part))
        case ai.ToolCallPart():
            arguments = part.args or {}  # Providers send nothing for a call without arguments.
            name = tool_names.get(part.tool_name, part.tool_name)
            return ToolCall(part.tool_call_id, name, arguments, provider=_provider_fields(part))
    return Opaque({"type": _OPAQUE_TYPE, "part": _PART.dump_python(part, mode="json")})


def _provider_fields(part: ai.ModelResponsePart) -> JsonObject | None:
    fields: JsonObject = _PART.dump_python(
        part, mode="json", exclude=_STORED_IN_OUR_FIELDS, exclude_none=True
    )
    return fields or None
