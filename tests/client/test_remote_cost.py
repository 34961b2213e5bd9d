"""What a remote child's replies cost counts in its parent's usage."""

from decimal import Decimal

import pytest

from helix_dbos import Agent, Helix, Price, Usage, remote_agent
from helix_dbos.client.remote_vetting import vetted_chunk
from helix_dbos.testing import Reply, ScriptedModel
from tests.support.agents import all_chunks
from tests.support.scripts import ask, obedient, plan
from tests.support.serving import serving


async def test_a_priced_remote_childs_tokens_and_cost_reach_its_parent(app, lab_database_url):
    reply = Reply("Found it.", usage=Usage(requests=1, input_tokens=1000, output_tokens=100))
    expert = Agent("expert", model=ScriptedModel([reply]))
    prices = {"scripted": Price(input=3, output=15)}
    async with (
        Helix(lab_database_url, agents=[expert], prices=prices) as lab,
        serving(lab.asgi(allow_unauthenticated=True)) as url,
        app(agents=[obedient("root", tools=[remote_agent("expert", url)])]) as helix,
    ):
        result = await helix.run("root", plan(ask("expert")), session_id="s")
        copied = [chunk.type for chunk in await all_chunks(helix, "s") if chunk.parent_tool_call_id]
    assert "reply_committed" in copied
    assert (result.usage.input_tokens, result.usage.output_tokens) == (1000, 100)
    assert result.usage.cost == Decimal("0.0045")


@pytest.mark.parametrize("kind", ["reply_committed", "rewound"])
def test_a_chunk_is_left_out_unless_its_cost_is_a_plausible_amount(kind):
    def costing(cost):
        usage = {"requests": 1, "cost": cost}
        return vetted_chunk({"type": kind, "agentId": "child", "messageId": "m", "atStep": 1, "usage": usage})

    assert costing("0.25")["usage"]["cost"] == "0.25"
    for cost in ("-1", "NaN", "Infinity", "free", "1e15", "1e-99", True, None, ["1"]):
        assert costing(cost) is None, cost
