"""OpenTelemetry spans under the GenAI conventions. Without a tracer provider, they cost nothing."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from helix_dbos.errors import HelixError
from helix_dbos.limits import Usage
from helix_dbos.messages import Message, Part, Reasoning, Text, ToolCall, ToolResult
from helix_dbos.models.protocol import ANSWERED_BY, ModelReply, ModelRequest
from helix_dbos.values.json import Json, JsonObject, dumps

# The conventions' names for the providers that pydantic-ai calls something else.
_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_REQUEST_SETTINGS = (
    "frequency_penalty",
    "max_tokens",
    "presence_penalty",
    "seed",
    "stop_sequences",
    "temperature",
    "top_k",
    "top_p",
)


class Span:
    """A span, or nothing when tracing is off. Content is recorded only where it was asked for."""

    def __init__(self, span: Any = None, content: bool = False) -> None:
        self._span = span
        self._content = content

    def set(self, attributes: Mapping[str, object]) -> None:
        if self._span is not None:
            self._span.set_attributes(
                {name: value for name, value in attributes.items() if value is not None}
            )

    def content(self, name: str, value: Callable[[], Json]) -> None:
        if self._content:
            self.set({name: dumps(value()).decode()})

    def used(self, usage: Usage | None) -> None:
        if self._span is not None and usage is not None:
            self.set(
                {
                    "gen_ai.usage.input_tokens": usage.input_tokens,
                    "gen_ai.usage.output_tokens": usage.output_tokens,
                    "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
                }
            )

    def replied(self, reply: ModelReply, message: Message) -> None:
        """Record a `chat` span's reply. If a fallback gave it, the span is named for that model."""
        if self._span is None:
            return
        origin = message.metadata.get("provider", {})
        if isinstance(answered_by := origin.get(ANSWERED_BY), str):
            model, attributes = _model_attributes(answered_by)
            self._span.update_name(f"chat {model}")
            self.set(attributes)
        reason = "tool_call" if reply.finish_reason == "stop" and message.calls else reply.finish_reason
        self.set(
            {
                "gen_ai.response.model": origin.get("model_name"),
                "gen_ai.response.id": origin.get("provider_response_id"),
                "gen_ai.response.finish_reasons": [reason],
            }
        )
        self.content("gen_ai.output.messages", lambda: [_message(message) | {"finish_reason": reason}])

    def fail(self, error: BaseException) -> None:
        """Record a failure by its code or class. Its message may quote content, so that is left out."""
        if self._span is not None:
            from opentelemetry.trace import StatusCode

            self.set({"error.type": error.code if isinstance(error, HelixError) else type(error).__name__})
            self._span.set_status(StatusCode.ERROR)

    def end(self) -> None:
        if self._span is not None:
            self._span.end()

    def make_current(self) -> None:
        """Make this the parent of the spans begun in the current `contextvars` context."""
        if self._span is not None:
            from opentelemetry import context, trace

            context.attach(trace.set_span_in_context(self._span))


_NO_SPAN = Span()


def _tracer() -> Any:
    # An app that has set a provider has imported this module.
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return None
    provider = trace.get_tracer_provider()
    idle = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if idle else provider.get_tracer("helix_dbos")


def begin(operation: str, subject: str, attributes: Mapping[str, object], *, content: bool) -> Span:
    """Begin a span beneath the current one."""
    if (tracer := _tracer()) is None:
        return _NO_SPAN
    from opentelemetry.trace import SpanKind

    kind = SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL
    begun = Span(tracer.start_span(f"{operation} {subject}".strip(), kind=kind), content)
    begun.set({"gen_ai.operation.name": operation, **attributes})
    return begun


@contextmanager
def span(operation: str, subject: str, attributes: Mapping[str, object], *, content: bool) -> Iterator[Span]:
    """A span that is current for the length of a block."""
    begun = begin(operation, subject, attributes, content=content)
    if begun is _NO_SPAN:
        yield begun
        return
    from opentelemetry.trace import use_span

    with use_span(begun._span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
        try:
            yield begun
        except Exception as error:
            begun.fail(error)
            raise


@contextmanager
def chat(model_name: str, request: ModelRequest, session_id: str, *, content: bool) -> Iterator[Span]:
    """The span of one request to a model."""
    if _tracer() is None:
        yield _NO_SPAN
        return
    model, attributes = _model_attributes(model_name)
    attributes |= {f"gen_ai.request.{name}": request.settings.get(name) for name in _REQUEST_SETTINGS}
    attributes["gen_ai.request.stream"] = True
    attributes["gen_ai.output.type"] = None if request.output_schema is None else "json"
    attributes["gen_ai.conversation.id"] = session_id
    with span("chat", model, attributes, content=content) as begun:
        if request.instructions:
            begun.content("gen_ai.system_instructions", lambda: [_part(Text(request.instructions))])
        begun.content("gen_ai.input.messages", lambda: [_message(message) for message in request.messages])
        yield begun


def _model_attributes(name: str) -> tuple[str, dict[str, object]]:
    """Split `provider:name`. A model of the app's own may have a plain name, or none."""
    provider, _, model = name.partition(":") if ":" in name else ("", "", name)
    known_as = _PROVIDER_NAMES.get(provider, provider)
    return model, {"gen_ai.provider.name": known_as or None, "gen_ai.request.model": model or None}


def _message(message: Message) -> JsonObject:
    return {"role": message.role, "parts": [_part(part) for part in message.parts]}


def _part(part: Part) -> Json:
    match part:
        case Text() | Reasoning():
            return {"type": part.type, "content": part.text}
        case ToolCall():
            return {
                "type": "tool_call",
                "id": part.tool_call_id,
                "name": part.tool_name,
                "arguments": part.arguments,
            }
        case ToolResult():
            return {"type": "tool_call_response", "id": part.tool_call_id, "response": part.result}
    return {"type": part.type}
