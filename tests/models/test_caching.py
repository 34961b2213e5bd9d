"""What is sent for the sake of providers' caches, through each real SDK."""

import json
from itertools import pairwise

import pytest
from pydantic_ai.models.anthropic import AnthropicModel

from helix_dbos import Agent, Helix, tool
from helix_dbos.models.resolve import resolve_model
from tests.models.talk import TOOLS, ask, only
from tests.support.provider_protocols import Thought, Turn, WireCall


@only("anthropic")
async def test_anthropic_is_asked_to_cache_the_tools_the_instructions_and_the_conversation(server, model):
    server.answer(Turn("Sun"))
    await ask(model, instructions="Be brief.", tools=TOOLS)
    sent = server.requests[-1]
    assert all(
        part["cache_control"]["type"] == "ephemeral" for part in (sent["tools"][-1], sent["system"][-1], sent)
    )


@only("anthropic")
@pytest.mark.parametrize("where", ["agent", "model"])
async def test_caching_can_be_turned_off(server, where):
    server.answer(Turn("Sun"))
    off = {"cache": False}
    built = AnthropicModel(
        server.protocol.model.partition(":")[2], settings=off if where == "model" else None
    )
    await ask(resolve_model(built), instructions="Be brief.", settings=off if where == "agent" else {})
    assert "cache_control" not in json.dumps(server.requests[-1])


def without_markers(value):
    """Drop cache markers, and the blank reasoning that some servers require while a turn is open."""
    if isinstance(value, dict):
        markers = {"cache_control", "cachePoint"} | (
            {"reasoning_content"} if not value.get("reasoning_content") else set()
        )
        return {key: without_markers(item) for key, item in value.items() if key not in markers}
    if isinstance(value, list):
        return [item for item in map(without_markers, value) if item != {}]
    return value


async def test_each_request_begins_with_the_one_before_whichever_process_makes_it(server, helix_database_url):
    @tool(requires_approval=True)
    async def weather(city: str, days: int) -> dict:
        """Look up the weather."""
        return {"zone": 1.50, "city": city, "a": [days]}

    server.answer(
        Turn(Thought("Hm.", "c2ln"), WireCall("c1", "weather", '{"days": 2, "city": "Tromsø"}')),
        Turn(WireCall("c2", "weather", '{"city": "Oslo", "days": 1}')),
        Turn("Sun"),
        Turn("Welcome"),
    )
    agent = Agent("forecaster", model=server.protocol.model, instructions="Be brief.", tools=[weather])
    async with Helix(helix_database_url, agents=[agent]) as first:
        [call] = (await first.run(agent, "Weather?", session_id="s")).pending
        await first.approve("s", call.tool_call_id)
        [call] = (await first.result("s")).pending
    async with Helix(helix_database_url, agents=[agent]) as second:
        await second.approve("s", call.tool_call_id)
        await second.result("s")
        assert (
            await (await second.send(agent, "Thanks", session_id="s", author="ada")).result()
        ).text == "Welcome"

    assert len(server.requests) == 4
    for earlier, later in pairwise(map(without_markers, server.requests)):
        [key] = earlier.keys() & {"messages", "input", "contents"}
        assert json.dumps(later | {key: later[key][: len(earlier[key])]}) == json.dumps(earlier)
