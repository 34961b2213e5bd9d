"""A body that we encode is the one that the SDK would have sent, and whatever reads requests still sees them."""

import functools
from datetime import UTC, datetime

import anthropic
import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from helix_dbos import ProviderError
from helix_dbos.messages import File, Message, Text, ToolCall
from helix_dbos.models import encoding
from helix_dbos.models.resolve import resolve_model
from tests.models.talk import TOOLS, ask, last_history, only, result, user
from tests.support.provider_protocols import PROTOCOLS, Turn

OK = Turn("OK")
ODD_TEXT = 'é\u2028"\\\n\x00😀'
EXCHANGE = [
    user(ODD_TEXT),
    Message("assistant", (Text("Looking"), ToolCall("c1", "weather", {"city": "Oslo", "lat": 1e-7}))),
    result("c1", {"sky": ODD_TEXT}),
]
HUGE_NUMBER = [user("Hi"), Message("assistant", (ToolCall("c1", "weather", {"n": 2**70}),)), result("c1", 1)]
CASES = {
    "an exchange": (EXCHANGE, {}),
    "a picture": ([user("Look", File(media_type="image/png", data=b"\x89PNG"))], {}),
    "a huge number": (HUGE_NUMBER, {}),
    "an extra field": (EXCHANGE, {"extra_body": {"seed": 7}}),
    "an extra date": (EXCHANGE, {"extra_body": {"at": datetime(2026, 1, 2, tzinfo=UTC)}}),
}
both_sdks = only("chat", "responses", "anthropic")


@pytest.fixture
def posts(monkeypatch):
    """Whether each request reached the SDK as bytes."""
    seen, post_as_bytes = [], encoding._post_as_bytes

    async def spy(post, *given, **arguments):
        async def noting(path, **final):
            seen.append("content" in final)
            return await post(path, **final)

        return await post_as_bytes(noting, *given, **arguments)

    monkeypatch.setattr(encoding, "_post_as_bytes", spy)
    return seen


@both_sdks
@pytest.mark.parametrize("case", CASES)
async def test_the_provider_gets_the_body_that_the_sdk_would_have_sent(server, model, monkeypatch, case):
    messages, settings = CASES[case]
    server.answer(OK, OK)
    await ask(model, *messages, tools=TOOLS, instructions="Be brief.", settings=settings)
    monkeypatch.setattr(encoding, "_is_observed", lambda *_: True)
    await ask(model, *messages, tools=TOOLS, instructions="Be brief.", settings=settings)
    ours, theirs = server.requests
    assert ours == theirs


@both_sdks
async def test_a_history_of_json_values_goes_to_the_sdk_as_bytes(server, model, posts):
    server.answer(OK)
    await ask(model, *EXCHANGE, tools=TOOLS)
    assert posts == [True]


@both_sdks
async def test_a_setting_that_is_not_a_number_is_refused_and_not_sent_as_null(server, model):
    server.answer(OK)
    with pytest.raises(ProviderError, match="not JSON compliant"):
        await ask(model, user("Hi"), settings={"extra_body": {"seed": float("nan")}})
    assert server.requests == []


@only("azure")
async def test_a_client_that_routes_by_the_body_is_left_alone(server, model, posts):
    server.answer(OK)
    await ask(model, user("Hi"))
    assert (posts, last_history(server)) == ([], [("user", "Hi")])


@only("chat")
async def test_a_tracer_that_wraps_the_sdk_sees_the_whole_history(server, model, monkeypatch):
    completions, traced = openai.resources.chat.AsyncCompletions, []
    create = completions.create

    @functools.wraps(create)
    async def tracing(self, **arguments):
        traced.append(len(arguments["messages"]))
        return await create(self, **arguments)

    monkeypatch.setattr(completions, "create", tracing)
    server.answer(OK)
    await ask(model, *EXCHANGE)
    assert traced == [len(EXCHANGE)]


@only("anthropic")
async def test_anthropics_own_spans_still_describe_the_request(server):
    spans, tracers = InMemorySpanExporter(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    name = PROTOCOLS["anthropic"].model.partition(":")[2]
    async with anthropic.AsyncAnthropic(open_telemetry={"tracer_provider": tracers}) as client:
        server.answer(OK)
        await ask(resolve_model(AnthropicModel(name, provider=AnthropicProvider(anthropic_client=client))))
    assert [span.attributes["gen_ai.request.model"] for span in spans.get_finished_spans()] == [name]
