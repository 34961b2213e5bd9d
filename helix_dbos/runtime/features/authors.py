"""Telling the model who wrote each message that has an author. The history keeps the two apart."""

from dataclasses import replace

from helix_dbos.messages import Message, Text
from helix_dbos.models import ModelRequest
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.values.json import dumps


def plug_in(scope: Scope) -> None:
    # A model converts each message object once, so a run keeps the ones that it has made.
    made: dict[int, tuple[Message, Message]] = {}

    def signed(message: Message) -> Message:
        if id(message) not in made:
            made[id(message)] = message, _with_author(message)
        return made[id(message)][1]

    async def prepare_request(request: ModelRequest) -> ModelRequest:
        if not scope.session.history.had_authors:
            return request
        return replace(request, messages=[signed(one) if one.author else one for one in request.messages])

    scope.stages.prepare_request.append(prepare_request)


def _with_author(message: Message) -> Message:
    """The name is quoted, so that no name can pass for a part of the message."""
    label, (first, *others) = f"[From {dumps(message.author).decode()}]", message.parts
    if isinstance(first, Text):
        return replace(message, parts=(Text(f"{label} {first.text}"), *others))
    return replace(message, parts=(Text(label), *message.parts))
