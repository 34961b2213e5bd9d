"""Fitting a request to the one model that is about to get it. Each member of a fallback chain has its own needs."""

import hashlib
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from copy import copy
from dataclasses import replace
from typing import Any, cast

from pydantic_ai import RunContext
from pydantic_ai import messages as ai
from pydantic_ai.exceptions import ModelFeatureUnsupportedError
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from helix_dbos.models.convert import MAX_TOKENS, ORIGINAL_IDS, TOOL_NAMES
from helix_dbos.models.protocol import ANSWERED_BY
from helix_dbos.models.schemas import has_free_keys

_LONGEST_TOOL_NAME = 64
_ALWAYS_STRICT = {"AnthropicModel", "BedrockConverseModel"}  # By name, since either SDK may be absent.


def full_name(model: Model) -> str:
    """A model's `provider:name`."""
    return f"{model.system}:{model.model_name}"


class FittedModel(WrapperModel):
    """Wraps a model that answers requests itself. Its responses' metadata says which model that was."""

    def __init__(self, wrapped: Model) -> None:
        super().__init__(wrapped)
        self._name = full_name(wrapped)
        self._is_gemini = wrapped.system.startswith("google") or "gemini" in wrapped.model_name.lower()
        self._always_strict = any(kind.__name__ in _ALWAYS_STRICT for kind in type(wrapped).__mro__)

    def prepare_request(
        self, model_settings: ModelSettings | None, model_request_parameters: ModelRequestParameters
    ) -> tuple[ModelSettings | None, ModelRequestParameters]:
        """Leave a request as it is until it has been fitted. The wrapped model then prepares it."""
        return model_settings, model_request_parameters

    def prepare_messages(
        self, messages: list[ai.ModelMessage], model_request_parameters: ModelRequestParameters | None = None
    ) -> list[ai.ModelMessage]:
        """Skip pydantic-ai's pass over the history, which for most models could only add text."""
        return messages

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        names = {tool.name for tool in model_request_parameters.function_tools}

        def alias(name: str) -> str:
            return _gemini_name(name, names) if self._is_gemini else name

        settings = self._settings_for(model_settings, alias)
        parameters = self._parameters_for(model_request_parameters, alias)
        history = self._history_for(messages, alias)
        # Mistral's models take only ids of one shape, and a tool's file that a model cannot take becomes a note.
        if self.wrapped.profile.get("tool_call_id_length") or _has_returned_files(history):
            _, prepared = self.wrapped.prepare_request(settings, parameters)
            history = self.wrapped.prepare_messages(history, prepared)
        async with AsyncExitStack() as stack:
            events = await self._open(stack, history, settings, parameters)
            events.metadata = {
                **(events.metadata or {}),
                ANSWERED_BY: self._name,
                TOOL_NAMES: {alias(name): name for name in names},
                MAX_TOKENS: {**(self.wrapped.settings or {}), **settings}.get("max_tokens"),
            }
            yield events

    async def _open(
        self,
        stack: AsyncExitStack,
        history: list[ai.ModelMessage],
        settings: ModelSettings,
        parameters: ModelRequestParameters,
    ) -> StreamedResponse:
        try:
            return await stack.enter_async_context(self.wrapped.request_stream(history, settings, parameters))
        except ModelFeatureUnsupportedError as refusal:
            forced = settings.get("tool_choice")
            if refusal.feature != "tool_choice" or not isinstance(forced, list):
                raise
        # Nothing was sent. Some models cannot be forced while they reason, so offer them that tool alone.
        tools = [tool for tool in parameters.function_tools if tool.name in forced]
        unforced: ModelSettings = {**settings, "tool_choice": "auto"}
        return await self._open(stack, history, unforced, replace(parameters, function_tools=tools))

    def _settings_for(self, given: ModelSettings | None, alias: Callable[[str], str]) -> ModelSettings:
        cache = (self.wrapped.settings or {}).get("cache", True)
        settings: dict[str, Any] = {"cache": cache, **(given or {}), "max_retries": 0}
        if "max_retries" in self.wrapped.unsupported_settings:
            del settings["max_retries"]
        if isinstance(forced := settings.get("tool_choice"), list):
            settings["tool_choice"] = [alias(name) for name in forced]
        return cast(ModelSettings, settings)

    def _parameters_for(
        self, given: ModelRequestParameters, alias: Callable[[str], str]
    ) -> ModelRequestParameters:
        tools = [replace(tool, name=alias(tool.name)) for tool in given.function_tools]
        output = given.output_object
        if output and self._always_strict and has_free_keys(output.json_schema):
            # Held to the schema, the model could only give `{}`. So it is shown the schema instead.
            return replace(given, function_tools=tools, output_mode="prompted")
        return replace(given, function_tools=tools)

    def _history_for(
        self, messages: list[ai.ModelMessage], alias: Callable[[str], str]
    ) -> list[ai.ModelMessage]:
        """Give this model's own calls the ids that it made. The stored ids suit every other model."""
        history: list[ai.ModelMessage] = []
        ids: Mapping[str, str] = {}
        for message in messages:
            if isinstance(message, ai.ModelResponse):
                notes = message.metadata or {}
                ids = notes.get(ORIGINAL_IDS, {}) if notes.get(ANSWERED_BY) == self._name else {}
            history.append(_renamed(message, ids, alias) if ids or self._is_gemini else message)
        return history


def _has_returned_files(history: list[ai.ModelMessage]) -> bool:
    parts = (part for message in history for part in message.parts)
    return any(isinstance(part, ai.ToolReturnPart) and isinstance(part.content, list) for part in parts)


def _renamed(
    message: ai.ModelMessage, ids: Mapping[str, str], alias: Callable[[str], str]
) -> ai.ModelMessage:
    parts: list[Any] = list(message.parts)
    for index, part in enumerate(parts):
        if isinstance(part, ai.ToolCallPart | ai.ToolReturnPart):
            call_id, name = ids.get(part.tool_call_id, part.tool_call_id), alias(part.tool_name)
            if (call_id, name) != (part.tool_call_id, part.tool_name):
                parts[index] = replace(part, tool_call_id=call_id, tool_name=name)
    renamed = copy(message)
    renamed.parts = parts
    return renamed


def _gemini_name(name: str, taken: set[str]) -> str:
    """Gemini takes only a name that begins with a letter or an underscore."""
    if name[:1].isalpha() or name.startswith("_"):
        return name
    alias = f"tool_{name}"
    if alias in taken or len(alias) > _LONGEST_TOOL_NAME:
        suffix = "_" + hashlib.sha256(name.encode()).hexdigest()[:8]
        return alias[: _LONGEST_TOOL_NAME - len(suffix)] + suffix
    return alias
