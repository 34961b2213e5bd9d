"""Short digests of what a request was made of. They tell a replay that it has changed, and store none of its text."""

import hashlib
import json
from collections.abc import Sequence

from helix_dbos.messages import APPENDED, Message
from helix_dbos.models import ModelRequest, ToolSpec
from helix_dbos.values.json import Json

DIGITS = 8


def fingerprint(value: Json) -> str:
    """Keys are sorted, because `jsonb` does not keep their order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGITS]


def of_tools(tools: Sequence[ToolSpec]) -> str:
    """Each tool's in turn, so that a replay can name the one that differs."""
    return "".join(fingerprint([tool.name, tool.description, tool.parameters]) for tool in tools)


def of_guarding(history: Sequence[Message], before: ModelRequest, after: ModelRequest) -> str | None:
    """What request guards changed in the instructions, the tools and the messages since the last reply, if anything.

    The older messages were the newest of an earlier request, and how they are sent depends on compaction.
    """
    changes: list[Json] = []
    if after.instructions != before.instructions:
        changes.append(after.instructions)
    if list(after.tools) != list(before.tools):
        changes.append(of_tools(after.tools))
    newest, by_id = _ids_since_last_reply(history), {message.id: message for message in after.messages}
    for place, message in enumerate(before.messages):
        if message.id in newest:
            # A guard that builds messages anew gives them new ids.
            rebuilt = after.messages[place] if place < len(after.messages) else None
            if (said := _said(by_id.get(message.id, rebuilt))) != _said(message):
                changes.append(said)
    return fingerprint(changes) if changes else None


def _ids_since_last_reply(history: Sequence[Message]) -> set[str]:
    ids = set()
    for message in reversed(history):
        if message.role == "assistant" and not message.metadata.get(APPENDED):
            break
        ids.add(message.id)
    return ids


def _said(message: Message | None) -> Json:
    return message and [message.text, len(message.files)]
