"""What a real provider's request looks like in a trace."""

import json

from pydantic_ai.models.fallback import FallbackModel

from helix_dbos import Agent, Helix
from tests.models.talk import only
from tests.support.provider_protocols import (
    CACHED_TOKENS,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    PROTOCOLS,
    Turn,
    WireCall,
)
from tests.support.provider_servers import Failure, ProviderServer


def weather() -> str:
    """Look up the weather."""
    return "Sun"


async def chat_spans(url, spans, model, *, trace_content=False, **options):
    agent = Agent("forecaster", model=model, tools=[weather], **options)
    async with Helix(url, agents=[agent], trace_content=trace_content) as helix:
        (await helix.run(agent, "Weather?", session_id="s1")).raise_for_status()
    return [span for span in spans() if span.name.startswith("chat")]


@only("google")
async def test_gemini_call_follows_the_conventions(server, helix_database_url, spans):
    server.answer(Turn(WireCall("c1", "weather", "{}")), Turn("Blue sky"))
    settings = {"max_tokens": 500, "temperature": 0.5}
    call, answer = await chat_spans(helix_database_url, spans, server.protocol.model, model_settings=settings)
    assert call.name == "chat gemini-3-flash-preview"
    assert dict(call.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "gcp.gemini",
        "gen_ai.conversation.id": "s1",
        "gen_ai.request.model": "gemini-3-flash-preview",
        "gen_ai.request.max_tokens": 500,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.stream": True,
        "gen_ai.response.model": "gemini-3-flash-preview",
        "gen_ai.response.id": "r1",
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": INPUT_TOKENS,
        "gen_ai.usage.output_tokens": OUTPUT_TOKENS,
        "gen_ai.usage.cache_read.input_tokens": CACHED_TOKENS,
    }
    assert answer.attributes["gen_ai.response.finish_reasons"] == ("stop",)


async def test_each_provider_has_the_name_that_the_conventions_give_it(server, helix_database_url, spans):
    server.answer(Turn("Blue sky"))
    [span] = await chat_spans(helix_database_url, spans, server.protocol.model)
    prefix, _, model = server.protocol.model.partition(":")
    names = {
        "openai-chat": "openai",
        "google": "gcp.gemini",
        "azure": "azure.ai.openai",
        "bedrock": "aws.bedrock",
    }
    assert (span.attributes["gen_ai.provider.name"], span.name) == (
        names.get(prefix, prefix),
        f"chat {model}",
    )


@only("anthropic")
async def test_fallback_is_traced_as_the_model_that_answered(server, helix_database_url, spans, monkeypatch):
    async with ProviderServer(PROTOCOLS["google"]) as second:
        for name, value in second.environment.items():
            monkeypatch.setenv(name, value)
        server.answer(Failure(529))
        second.answer(Turn("Blue sky"))
        async with FallbackModel(server.protocol.model, second.protocol.model) as chain:
            [span] = await chat_spans(helix_database_url, spans, chain)
    assert (span.name, span.attributes["gen_ai.provider.name"]) == (
        "chat gemini-3-flash-preview",
        "gcp.gemini",
    )
    assert span.attributes["gen_ai.request.model"] == "gemini-3-flash-preview"


@only("compatible")
async def test_failed_request_keeps_its_usage_and_content_has_the_conventional_form(
    server, helix_database_url, spans
):
    server.answer(Turn("Red", finish="abort"), Turn("Blue sky"))
    failed, answer = await chat_spans(
        helix_database_url, spans, server.protocol.model, trace_content=True, instructions="Be brief."
    )
    assert failed.attributes["error.type"] == "provider_unavailable"
    assert failed.attributes["gen_ai.usage.output_tokens"] == OUTPUT_TOKENS
    assert json.loads(answer.attributes["gen_ai.system_instructions"]) == [
        {"type": "text", "content": "Be brief."}
    ]
    assert json.loads(answer.attributes["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "Blue sky"}], "finish_reason": "stop"}
    ]
