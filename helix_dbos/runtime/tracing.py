"""OpenTelemetry spans under the GenAI conventions. Without a tracer provider, they cost nothing."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from helix_dbos.errors import HelixError
from helix_dbos.messages import Message, Part, Reasoning, Text, ToolCall, ToolResult
from helix_dbos.values.json import Json, dumps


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


def conversation(messages: Sequence[Message]) -> Json:
    """Messages in the form that the conventions give."""
    return [{"role": message.role, "parts": [_part(part) for part in message.parts]} for message in messages]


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
