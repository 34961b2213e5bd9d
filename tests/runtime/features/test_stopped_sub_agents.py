"""Stopping a paused sub-agent withdraws the calls that its root was asking about."""

import asyncio

import pytest

from helix_dbos import Agent, tool
from helix_dbos.testing import Call
from tests.support.agents import agent_calling, tool_rows
from tests.support.waiting import eventually


class Shop:
    def __init__(self):
        self.paid = []

        @tool(requires_approval=True)
        async def pay() -> str:
            """Pay the bill."""
            self.paid.append(True)
            return "paid"

        self.cashier = agent_calling("pay", name="cashier", tools=[pay])


def asking(child: Agent, times=1, *, name="root", beside=()):
    calls = [Call(child.name, {"message": str(number)}) for number in range(times)]
    return agent_calling(*calls, *(one.name for one in beside), name=name, tools=[child.as_tool(), *beside])


async def children_of(helix, session_id):
    return (await helix.sessions(parent_session_id=session_id)).items


async def codes_of(helix, session_id):
    return [row.metadata.get("errorDetail", {}).get("code") for row in await tool_rows(helix, session_id)]


async def completes(helix, session_id):
    async def completed():
        return (await helix.session(session_id)).status == "completed"

    await eventually(completed)


@pytest.mark.parametrize(
    ("verb", "code"),
    [("interrupt", "framework_sub_agent_interrupted"), ("abort", "framework_cancelled")],
)
async def test_the_call_is_withdrawn_and_the_root_goes_on(serve, web, verb, code):
    shop = Shop()
    helix = await serve(asking(shop.cashier))
    [call] = (await helix.run("root", "go", session_id="s")).pending
    [child] = await children_of(helix, "s")
    await getattr(web, verb)(child.session_id)
    assert (await helix.pending()).items == []
    assert (await helix.approve("s", call.tool_call_id)).status == "already_completed"
    await completes(helix, "s")
    assert (await codes_of(helix, "s"), shop.paid) == ([code], [])


async def test_a_sibling_with_the_same_call_id_keeps_its_call_two_levels_down(serve):
    shop = Shop()
    helix = await serve(asking(asking(shop.cashier, 2, name="lead")))
    assert len((await helix.run("root", "go", session_id="s")).pending) == 2
    [lead] = await children_of(helix, "s")
    stopped, spared = await children_of(helix, lead.session_id)
    await helix.interrupt(stopped.session_id)
    [left] = await helix.pending()
    assert (await helix.approve("s", left.tool_call_id)).status == "accepted"
    await completes(helix, "s")
    assert (shop.paid, await codes_of(helix, spared.session_id)) == ([True], [None])
    assert set(await codes_of(helix, lead.session_id)) == {None, "framework_sub_agent_interrupted"}


async def test_a_child_that_is_stopped_before_its_parent_pauses_leaves_no_call(serve):
    shop, may_end = Shop(), asyncio.Event()

    @tool
    async def slow() -> str:
        """Take a while."""
        await may_end.wait()
        return "done"

    helix = await serve(asking(shop.cashier, beside=[slow]))
    run = await helix.start("root", "go", session_id="s")
    child_id = await anext(chunk.agent_id async for chunk in run.stream() if chunk.agent_id != "s")
    await helix.result(child_id)
    await helix.interrupt(child_id)
    may_end.set()
    await completes(helix, "s")
    assert await codes_of(helix, "s") == ["framework_sub_agent_interrupted", None]


async def test_a_stop_whose_process_died_is_finished_by_a_worker(serve, sql):
    helix = await serve(asking(Shop().cashier))
    await helix.run("root", "go", session_id="s")
    sql(
        "SELECT helix.agent_request_stop_v1(key, run_id, '[\"interrupt\", null]', false) "
        "FROM helix.agent_sessions WHERE delegated"
    )
    await completes(helix, "s")


async def test_stopping_the_root_does_not_wake_it(serve):
    helix = await serve(asking(Shop().cashier))
    await helix.run("root", "go", session_id="s")
    await helix.interrupt("s")
    assert [run.status for run in await helix.runs("s")] == ["interrupted"]
