"""Prices, fallback and keys, through the real SDKs."""

import logging
from decimal import Decimal

import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from helix_dbos import Agent, Price, Usage
from helix_dbos.models.prices import Prices
from tests.support.agents import all_chunks, streamed_text
from tests.support.provider_protocols import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, PROTOCOLS, Turn
from tests.support.provider_servers import Failure, ProviderServer
from tests.support.spending import total
from tests.support.sql import dump_of

BILLED = Usage(1, INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS)
SONNET = "anthropic:claude-sonnet-4-6"


async def test_the_ledger_has_what_each_provider_billed(serve, server):
    server.answer(Failure(503, headers={"retry-after": "0.01"}), Turn("Hello."))
    helix = await serve(Agent("agent", model=server.protocol.model))
    result = await helix.run("agent", "go")
    spent = await total(helix)
    assert (spent.usage, spent.usage.cost, spent.estimated_requests) == (result.usage, result.usage.cost, 0)
    assert (spent.usage.input_tokens, spent.usage.output_tokens) == (INPUT_TOKENS, OUTPUT_TOKENS)
    is_local = server.protocol.model.startswith(("ollama", "openai-compatible"))
    assert spent.usage.cost is None if is_local else spent.usage.cost > 0


def test_a_listed_price_counts_the_cache_and_yields_to_the_apps_own():
    used = Usage(1, 100_000, 10_000, cached_tokens=50_000, cache_write_tokens=20_000, reasoning_tokens=5000)
    assert Prices(None).priced(SONNET, used).cost == Decimal("0.09") + Decimal("0.015") + Decimal(
        "0.075"
    ) + Decimal("0.15")
    for name in (SONNET, "claude-sonnet-4-6"):
        assert Prices({name: Price(input=1, output=0)}).priced(SONNET, used).cost == Decimal("0.1")


@pytest.mark.parametrize("server", ["chat"], indirect=True)
async def test_a_cut_stream_falls_back_to_another_provider_and_no_key_is_kept(
    serve, server, url, spans, caplog
):
    key = "tenant-key-0123456789"
    caplog.set_level(logging.DEBUG, "helix_dbos")
    async with ProviderServer(PROTOCOLS["anthropic"]) as own:

        def models(ctx):
            provider = AnthropicProvider(api_key=key, base_url=own.url)
            return [AnthropicModel("claude-sonnet-4-6", provider=provider), server.protocol.model]

        own.answer(own.cut_after(Turn("Half of a long reply"), "Half"), Failure(401, f"Bad key: {key}"))
        server.answer(Turn("Whole."))
        helix = await serve(Agent("agent", model=models), trace_content=True)
        assert (await helix.run("agent", "go", session_id="s")).text == "Whole."
        assert "Bad key: ***" in (await helix.run("agent", "go")).error.message

    assert streamed_text(await all_chunks(helix, "s"), "s") == "Whole."
    cut, whole = await helix.spend(group_by="model")
    assert (cut.model, cut.usage.input_tokens, cut.estimated_requests) == (SONNET, INPUT_TOKENS, 1)
    assert (whole.model, whole.usage, whole.estimated_requests) == ("openai:gpt-4o", BILLED, 0)
    stored = dump_of(url)
    assert "Whole." in stored
    assert key not in stored + caplog.text + "".join(span.to_json() for span in spans())
