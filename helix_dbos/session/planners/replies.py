"""What a model's reply means: the message to store, whatever the model sent."""

import json
import re
from collections.abc import Set
from dataclasses import replace

from helix_dbos.errors import InvalidInputError
from helix_dbos.messages import (
    FINISH_REASON,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    part_from_json,
    part_to_json,
)
from helix_dbos.models.protocol import ORIGINAL_ID, ModelReply
from helix_dbos.values.json import JsonObject, clean_text, loads, to_json_object, to_json_value

_MAX_CALL_ID = 40  # OpenAI's limit. The characters below are the ones that Anthropic accepts.
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")
_CUT = "The reply was cut off by the token limit inside this call's arguments. Make the call again, more briefly."


def reply_message(reply: ModelReply, used_ids: Set[str], earlier: int = 0) -> Message:
    """Make a reply storable, and fit to be sent back: unique call ids, and arguments that are objects.

    `earlier` is at least the number of calls that `used_ids` leaves out. New ids are numbered past those.
    """
    parts: list[Part] = []
    taken: set[str] = set()
    for index, part in enumerate(reply.parts):
        if isinstance(part, ToolCall):
            call_id = _unique_id(part.tool_call_id, used_ids, taken, earlier)
            taken.add(call_id)
            cut = reply.finish_reason == "length" and index == len(reply.parts) - 1
            parts.append(_checked_call(part, call_id, cut=cut))
        elif isinstance(part, Text) and part.provider is None:
            parts += [Text(clean_text(part.text))] if part.text else []
        elif isinstance(part, Text | Reasoning | Opaque):
            parts.append(part_from_json(to_json_object(part_to_json(part), "The model's reply")))
        else:
            parts.append(part)
    metadata: JsonObject = {"usage": replace(reply.usage, requests=reply.usage.requests or 1).to_json()}
    if reply.finish_reason != "stop":
        metadata[FINISH_REASON] = reply.finish_reason
    if reply.provider:
        metadata["provider"] = to_json_object(reply.provider, "The model's reply")
    return Message("assistant", tuple(parts), metadata)


def _safe_id(wanted: str) -> str:
    return _NOT_IN_NAMES.sub("_", wanted or "call")[:_MAX_CALL_ID]


def _unique_id(wanted: str, used: Set[str], taken: Set[str], earlier: int) -> str:
    call_id = base = _safe_id(wanted)
    number = earlier + len(used) + len(taken)
    while call_id in used or call_id in taken:
        number += 1
        call_id = f"{base[: _MAX_CALL_ID - 10]}_{number}"
    return call_id


def _checked_call(call: ToolCall, call_id: str, *, cut: bool) -> ToolCall:
    name = _NOT_IN_NAMES.sub("_", call.tool_name)[:64] or "unnamed"
    # An id that other providers would refuse may mean something to its own model, so the original is kept.
    # An id that was only a duplicate is not.
    given = call.tool_call_id
    original = {ORIGINAL_ID: given} if given and given != _safe_id(given) else {}
    extras = {**(call.provider or {}), **original}
    provider = to_json_object(extras, "The model's reply") if extras else None
    try:
        if call.problem is not None:  # It was checked before, and its empty arguments are not the model's.
            raise InvalidInputError(call.problem)
        if cut:
            raise InvalidInputError(_CUT)
        if name != call.tool_name:
            raise InvalidInputError(f"There is no tool named {call.tool_name[:100]!r}.")
        return ToolCall(call_id, name, _arguments(call.arguments), provider=provider)
    except InvalidInputError as problem:
        return ToolCall(call_id, name, {}, problem.message, provider)


def _arguments(given: object) -> JsonObject:
    if isinstance(text := given, str):
        try:
            given = parse_model_json(text) if text.strip() else {}
        except ValueError as error:
            raise InvalidInputError(f"Its arguments are not valid JSON ({error}): {text[:200]}") from error
    arguments = to_json_value(given, "arguments")
    if not isinstance(arguments, dict):
        raise InvalidInputError(f"Its arguments must be a JSON object, not {str(arguments)[:200]}.")
    return arguments


def parse_model_json(text: str) -> object:
    """Parse JSON that a model wrote. Raises `ValueError`."""
    try:
        return loads(text)
    except (ValueError, TypeError):
        try:
            return json.loads(text)  # Slower, but it takes half of an escaped surrogate pair.
        except RecursionError as error:
            raise ValueError("it nests too deeply") from error
