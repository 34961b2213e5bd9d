"""A pydantic-ai model behind our `Model` protocol."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import cast

from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from helix_dbos.errors import HelixError, ProviderError
from helix_dbos.models.clients import Clients
from helix_dbos.models.convert import HistoryConverter, to_reply, to_usage
from helix_dbos.models.failures import provider_error, secrets_of
from helix_dbos.models.fitting import full_name
from helix_dbos.models.protocol import ANSWERED_BY, CallDelta, Delta, ModelEvent, ModelRequest
from helix_dbos.models.providers import capabilities_of, guarded, serving_models
from helix_dbos.models.schemas import has_free_keys
from helix_dbos.values.json import JsonObject

_TURNS_TO_REACH_THE_SOCKET = 50
"""How many turns of the event loop `_hang_up` lets a read run, so that it is on the socket when it is cancelled."""


class ProviderModel:
    """Makes one provider request for each `stream`: retrying is the runtime's job.

    When `owned`, the model was built for this adapter, and `aclose` closes its client.
    A fallback chain has the `name` of its first member.
    """

    def __init__(self, model: Model, *, owned: bool) -> None:
        self._members = serving_models(model)
        self.name = full_name(self._members[0])
        self.capabilities = capabilities_of(model)
        self.context_window = model.context_window
        self._model = guarded(model)
        self._clients = Clients([member.provider for member in self._members if member.provider], owned=owned)
        self._history = HistoryConverter()

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        """Yield the deltas and then the reply. A reply that did not finish gives its usage, and then raises."""
        events: StreamedResponse | None = None
        shown: defaultdict[int, int] = defaultdict(int)
        try:
            await self._clients.make_ready()
            async with model_request_stream(
                self._model,
                self._history.convert(request.messages),
                model_settings=_settings(request),
                model_request_parameters=_parameters(request),
            ) as events:
                try:
                    async for event in events:
                        if delta := _delta(event, shown):
                            yield delta
                except GeneratorExit:
                    await _hang_up(events)
                    raise
            reply = to_reply(self._finished(events.get()))
        except Exception as error:
            if events is not None and (shown or events.usage.total_tokens):
                yield to_usage(events.usage)
            if isinstance(error, HelixError):
                raise
            secrets = [key for member in self._members for key in secrets_of(member)]
            # Without its cause, whose text may hold a key and would reach the logs in a traceback.
            raise provider_error(error, self._name_in(events), secrets) from None
        yield reply

    async def aclose(self) -> None:
        """Close the client, unless it is the caller's."""
        await self._clients.aclose()

    def _name_in(self, response: StreamedResponse | ai.ModelResponse | None) -> str:
        """The member that began to answer or, before any has, all of them."""
        notes = response and response.metadata
        return (notes or {}).get(ANSWERED_BY) or ", ".join(map(full_name, self._members))

    def _finished(self, response: ai.ModelResponse) -> ai.ModelResponse:
        """Refuse every ending that is not known to be that of a finished reply."""
        name = self._name_in(response)
        if response.state == "suspended":
            raise ProviderError(
                f"The model '{name}' put its reply off until later. "
                "Turn off background mode and provider-run tools in model_settings.",
                code="provider_rejected",
            )
        reason = response.finish_reason
        their_reason = (response.provider_details or {}).get("finish_reason")
        if reason == "error" or (reason is None and their_reason):
            raise ProviderError(f"The model '{name}' gave up on its reply: {their_reason or reason}.")
        reason_due = any(full_name(member) == name and _gives_reasons(member) for member in self._members)
        if response.state != "complete" or (reason is None and reason_due):
            raise ProviderError(f"The stream from the model '{name}' ended before its reply did.")
        if reason == "tool_call" and not response.tool_calls:
            raise ProviderError(f"The model '{name}' stopped to call a tool, but no call arrived.")
        return response


def _gives_reasons(model: Model) -> bool:
    """pydantic-ai's own providers say why each reply ended. Test models and a caller's classes need not."""
    return model.provider is not None and model.request_stream.__module__.startswith("pydantic_ai.")


async def _hang_up(events: StreamedResponse) -> None:
    """Drop the connection, by starting a read and cancelling it.

    If its stream is only closed, Google's SDK keeps the connection until it is garbage-collected.
    """

    async def read() -> None:
        async for _ in events:
            pass

    reading = asyncio.ensure_future(read())
    try:
        for _ in range(_TURNS_TO_REACH_THE_SOCKET):
            await asyncio.sleep(0)
    finally:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)


def _settings(request: ModelRequest) -> ModelSettings:
    settings = {"framing_announcement": "never", **request.settings}
    if request.force_tool is not None:
        settings["tool_choice"] = [request.force_tool]
    return cast(ModelSettings, settings)


def _parameters(request: ModelRequest) -> ModelRequestParameters:
    schema = request.output_schema
    return ModelRequestParameters(
        instruction_parts=[ai.InstructionPart(request.instructions)] if request.instructions.strip() else [],
        function_tools=[
            ToolDefinition(
                name=tool.name,
                description=tool.description,
                parameters_json_schema=tool.parameters,
                strict=_strictness(tool.parameters),
            )
            for tool in request.tools
        ],
        output_mode="text" if schema is None else "native",
        output_object=None
        if schema is None
        else OutputObjectDefinition(schema, name="output", strict=_strictness(schema)),
    )


def _strictness(schema: JsonObject) -> bool | None:
    """Leave the choice of strict mode to pydantic-ai, unless it would close an object that has free keys."""
    return False if has_free_keys(schema) else None


def _delta(event: ai.ModelResponseStreamEvent, shown: defaultdict[int, int]) -> Delta | CallDelta | None:
    """The new text in an event. `shown` counts each part's characters, since a part may start again."""
    delta: Delta | CallDelta
    match event:
        case ai.PartStartEvent(part=ai.TextPart() | ai.ThinkingPart() as part):
            delta = Delta(part.content[shown[event.index] :], isinstance(part, ai.ThinkingPart))
        case ai.PartDeltaEvent(delta=ai.TextPartDelta() | ai.ThinkingPartDelta() as change):
            delta = Delta(change.content_delta or "", isinstance(change, ai.ThinkingPartDelta))
        case ai.PartStartEvent(part=ai.ToolCallPart() as call):
            delta = CallDelta(f"{call.tool_name}{call.args or ''}"[shown[event.index] :])
        case ai.PartDeltaEvent(delta=ai.ToolCallPartDelta() as more):
            delta = CallDelta(f"{more.tool_name_delta or ''}{more.args_delta or ''}")
        case _:
            return None
    shown[event.index] += len(delta.text)
    return delta if delta.text else None
