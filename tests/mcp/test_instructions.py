import pytest

from helix_dbos import Hooks
from tests.support.scripts import obedient, plan

SAID = "MCP server 'odd' says this about its tools:\nLook before you pay."


async def instructions_sent(app, agent, *calls):
    async with app(agents=[agent]) as helix:
        assert (await helix.run(agent, plan(*calls))).status == "completed"
    return [request.instructions for request in agent.model.requests]


@pytest.mark.parametrize("modern", [False, True], ids=["2025-11-25", "2026-07-28"])
async def test_a_servers_instructions_follow_the_agents_own_in_every_request(app, odd, modern):
    odd.set(modern=modern, instructions=" Look before you pay.\n")
    odd.offer("look")
    seen = []
    hooks = Hooks(before_model=lambda event: seen.append(event.instructions))
    agent = obedient("buyer", instructions=lambda ctx: "Be brief.", tools=[odd.tools()], hooks=hooks)
    assert await instructions_sent(app, agent, ("look", {})) == seen == [f"Be brief.\n\n{SAID}"] * 2


async def test_each_servers_instructions_are_kept_apart_and_tell_of_its_prefix(app, odd):
    odd.set(instructions="Look before you pay.")
    odd.offer("look")
    agent = obedient("buyer", tools=[odd.tools(), odd.tools(prefix="shop_")])
    prefixed = SAID.replace("tools:", "tools, whose names here begin with 'shop_':")
    assert await instructions_sent(app, agent) == [f"{SAID}\n\n{prefixed}"]


@pytest.mark.parametrize(
    ("said", "options"),
    [(None, {}), (" \n", {}), ("Pay.", {"instructions": False}), ("Pay.", {"include": []})],
    ids=["none", "blank", "turned off", "no tool is offered"],
)
async def test_the_agents_instructions_are_otherwise_unchanged(app, odd, said, options):
    odd.set(instructions=said)
    odd.offer("look")
    agent = obedient("buyer", instructions="Be brief.", tools=[odd.tools(**options)])
    assert await instructions_sent(app, agent) == ["Be brief."]
