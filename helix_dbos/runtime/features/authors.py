"""Telling the model who wrote each message that has an author. The history keeps the two apart."""

from dataclasses import replace

from helix_dbos.messages import Message, Text
from helix_dbos.models import ModelRequest
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.values.json import dumps


def plug_in(scope: Scope) -> None:
    # A model converts each message object once, so those of the last request are used again.
    made: dict[int, tuple[Message, Message]] = {}

    async def prepare_request(request: ModelRequest) -> ModelRequest:
        nonlocal made
        if not scope.session.history.had_authors:
            return request
        made = {
            id(one): made.get(id(one)) or (one, with_author(one)) for one in request.messages if one.author
        }
        return replace(
            request, messages=[made[id(one)][1] if one.author else one for one in request.messages]
        )

    scope.stages.prepare_request.append(prepare_request)


def with_author(message: Message) -> Message:
    """The name is quoted, so that no name can pass for a part of the message."""
    label, (first, *others) = f"[From {dumps(message.author).decode()}]", message.parts
    if isinstance(first, Text):
        return replace(message, parts=(Text(f"{label} {first.text}"), *others))
    return replace(message, parts=(Text(label), *message.parts))
