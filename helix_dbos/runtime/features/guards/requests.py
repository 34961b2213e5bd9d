"""Request guards, which have the last word on what a provider is sent."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from helix_dbos.errors import InvalidInputError
from helix_dbos.history import history_problem
from helix_dbos.messages import GUARDED_REQUEST, Message
from helix_dbos.models import ModelRequest, ToolSpec
from helix_dbos.runtime.features.guards.chain import Chain, failing_the_run
from helix_dbos.runtime.features.guards.parts import check_parts
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.run.user_code import copy_json, copy_message
from helix_dbos.session.fingerprints import of_guarding
from helix_dbos.values.json import JsonObject, clean_text


async def guarded_request(chain: Chain, request: ModelRequest) -> ModelRequest:
    return await chain.run("request", request, _copy, _taken)


async def guarded_in_run(scope: Scope, request: ModelRequest) -> ModelRequest:
    with failing_the_run():
        return await guarded_request(Chain.of(scope), request)


class RequestScreen:
    """Guards a run's requests, and notes on each reply a digest of what that changed, for a replay to compare."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._changed: str | None = None

    async def prepare_request(self, request: ModelRequest) -> ModelRequest:
        guarded = await guarded_in_run(self._scope, request)
        self._changed = of_guarding(self._scope.session.history.messages, request, guarded)
        return guarded

    def note_reply(self) -> JsonObject:
        return {GUARDED_REQUEST: self._changed} if self._changed else {}


def _copy(request: ModelRequest) -> ModelRequest:
    return replace(
        request,
        messages=list(map(copy_message, request.messages)),
        tools=[replace(tool, parameters=copy_json(tool.parameters)) for tool in request.tools],
        settings=_copy_setting(dict(request.settings)),
        output_schema=copy_json(request.output_schema),
    )


def _copy_setting(value: Any) -> Any:
    """Settings need not be JSON, and may hold live objects that cannot be copied."""
    if isinstance(value, dict):
        return {key: _copy_setting(item) for key, item in value.items()}
    return list(map(_copy_setting, value)) if isinstance(value, list) else value


def _taken(before: ModelRequest, returned: object) -> ModelRequest:
    if not isinstance(returned, ModelRequest):
        raise InvalidInputError(f"It must be a ModelRequest, not a {type(returned).__name__}.")
    if not isinstance(returned.instructions, str):
        raise InvalidInputError("Its instructions must be text.")
    if not _is_list_of(returned.tools, ToolSpec) or not isinstance(returned.settings, Mapping):
        raise InvalidInputError("Its tools must be a list of ToolSpec, and its settings a mapping.")
    if not _is_list_of(returned.messages, Message):
        raise InvalidInputError("Its messages must be a list of Message.")
    originals = {message.id: message for message in before.messages}
    messages = [_original_or_checked(one, originals.get(one.id)) for one in returned.messages]
    if problem := history_problem(messages):
        raise InvalidInputError(f"No provider would take its messages: {problem}.")
    return replace(
        returned,
        instructions=clean_text(returned.instructions),
        messages=messages,
        omitted_replies=before.omitted_replies + max(_replies(before.messages) - _replies(messages), 0),
    )


def _original_or_checked(message: Message, original: Message | None) -> Message:
    """A model converts each message object once, so one that is unchanged is sent as the same object."""
    if original is not None and message == original:
        return original
    if message.role not in ("user", "assistant", "tool"):
        raise InvalidInputError(f"A message cannot have the role {message.role!r}.")
    check_parts(message)
    return message


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, Sequence) and all(isinstance(item, kind) for item in value)


def _replies(messages: Sequence[Message]) -> int:
    return sum(message.role == "assistant" for message in messages)
