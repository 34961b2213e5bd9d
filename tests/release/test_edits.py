"""The first release would run the model's own arguments, so an edited call is kept from it."""

import asyncio
import os
import sys

from helix_dbos import Helix, tool
from tests.release.first_release import run
from tests.support.agents import tool_rows
from tests.support.scripts import obedient, plan

PROGRAM = """
import asyncio, sys
from helix_dbos import Agent, Helix, tool
from helix_dbos.testing import Reply, ScriptedModel

@tool(requires_approval=True)
def refund(amount: int) -> str:
    return f"the first release refunded {amount}"

async def main():
    agent = Agent("desk", model=ScriptedModel(lambda messages: Reply(messages[-1].text)), tools=[refund])
    async with Helix(sys.argv[1], agents=[agent]) as helix:
        print((await helix.result("plain")).text)

asyncio.run(main())
"""


@tool(requires_approval=True, editable=["amount"])
def refund(amount: int) -> str:
    return f"refunded {amount}"


async def test_the_first_release_runs_a_plain_approval_and_leaves_an_edited_one(url, web, first_release_site):
    desk, edits = obedient("desk", tools=[refund]), {"edited": {"amount": 50}, "plain": None}
    async with Helix(url, agents=[desk]) as helix:
        calls = [
            (await helix.run(desk, plan(("refund", {"amount": 900})), session_id=name)).pending[0]
            for name in edits
        ]
    for call in calls:
        await web.approve(call.session_id, call.tool_call_id, arguments=edits[call.session_id])

    place = {"cwd": first_release_site, "env": os.environ | {"PYTHONPATH": str(first_release_site)}}
    said = await asyncio.to_thread(run, sys.executable, "-c", PROGRAM, url, **place)
    assert (said, (await web.session("edited")).status) == ("the first release refunded 900\n", "queued")
    async with Helix(url, agents=[desk]) as helix:
        await helix.result("edited")
        assert (await tool_rows(helix, "edited"))[0].tool_result.result == "refunded 50"
