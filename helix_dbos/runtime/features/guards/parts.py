"""Checking a message that a guard has built, while the guard can still be named for a mistake in it."""

from helix_dbos.errors import InvalidInputError
from helix_dbos.messages import Message, Part, Reasoning, Text, ToolCall, part_to_json
from helix_dbos.values.json import to_json_object


def check_parts(message: Message) -> None:
    if not isinstance(message.parts, tuple | list):
        raise InvalidInputError("A message's parts must be a tuple.")
    for part in message.parts:
        if not isinstance(part, Part):
            raise InvalidInputError(f"A message's part cannot be a {type(part).__name__}.")
        if isinstance(part, Text | Reasoning) and not isinstance(part.text, str):
            raise InvalidInputError(f"A part's text cannot be a {type(part.text).__name__}.")
        if isinstance(part, ToolCall) and not (
            isinstance(part.tool_call_id, str) and isinstance(part.tool_name, str)
        ):
            raise InvalidInputError("A call's id and its tool's name must be text.")
        if part.type != "file":
            to_json_object(part_to_json(part), "part")
