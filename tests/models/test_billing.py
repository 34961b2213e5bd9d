"""Prices, fallback and keys, through the real SDKs."""

import logging
from decimal import Decimal

import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from helix_dbos import Agent, Helix, Price, Usage, tool
from helix_dbos.models.prices import Prices
from tests.server.desk import site_of
from tests.support.agents import all_chunks, streamed_text
from tests.support.provider_protocols import (
    CACHED_TOKENS,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    PROTOCOLS,
    Turn,
    WireCall,
)
from tests.support.provider_servers import Failure, ProviderServer
from tests.support.spending import total
from tests.support.sql import dump_of
from tests.support.waiting import eventually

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


def cashier(url):
    @tool(requires_approval=True, editable=["amount"])
    async def refund(amount: int) -> str:
        return f"refunded {amount}"

    agent = Agent("agent", model=[PROTOCOLS["chat"].model, SONNET], tools=[refund])
    return Helix(url, agents=[agent], failover_after=3)


@pytest.mark.parametrize("server", ["chat"], indirect=True)
async def test_the_ledger_is_the_providers_bill_through_a_kill_lost_replies_a_fallback_a_fork_and_edits(
    server, replicas, proxy, url
):
    web = Helix(url, agents=["agent"], worker=False)

    async def chat(text, message_id, **more):
        said = {"id": message_id, "role": "user", "parts": [{"type": "text", "text": text}]}
        async with site_of(web.asgi(allow_unauthenticated=True, chat_agent="agent")) as site:
            response = await site.http.post("/chat", json={"id": "s", "messages": [said], **more})
        assert response.status_code == 200, response.text

    async with web, ProviderServer(PROTOCOLS["anthropic"]) as second:
        doomed = await replicas.start(cashier, proxy.url, env=second.environment)
        lost_replies = proxy.drop_reply(b'"bill"', times=2)
        server.answer(Failure(503))
        second.answer(Turn(WireCall("c1", "refund", '{"amount": 90}')))
        [call] = (await web.run("agent", "Refund me.", session_id="s")).pending

        server.answer(server.cut_after(Turn("Never finished"), "Never", "hang"), Turn("Refunded."))
        await web.approve("s", call.tool_call_id, arguments={"amount": 50})
        await eventually(lambda: len(server.requests) == 2)
        doomed.kill()
        await replicas.start(cashier, proxy.url, env=second.environment)
        assert (await web.result("s")).text == "Refunded."

        server.answer(Turn("In the fork."), Turn("Before the edit."), Turn("After the edit."))
        await web.run(
            "agent", "More.", session_id=await web.fork("s", (await web.checkpoints("s")).items[-1].id)
        )
        await chat("A typo", "m1")
        await chat("No typo", "m1", messageId="m1")
        assert (await web.result("s")).text == "After the edit."
        anthropic, openai = await web.spend(group_by="model")

    assert lost_replies.fired == 2
    assert (anthropic.usage, anthropic.estimated_requests) == (BILLED, 0)
    assert (openai.usage, openai.estimated_requests) == (
        sum([BILLED] * (len(server.requests) - 1), Usage()),
        1,
    )
    assert openai.usage.cost == 5 * Prices(None).priced("openai:gpt-4o", BILLED).cost
