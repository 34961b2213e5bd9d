"""A session's tenant: where it is passed on, and how tenants take turns."""

import pytest

from helix_dbos import Helix, InvalidInputError, QueueLimits, RunStartRejectedError, ToolContext
from helix_dbos.testing import Call
from tests.support.agents import agent_calling
from tests.support.deployments import results
from tests.support.operating import Gate, echo
from tests.support.waiting import eventually


async def test_children_forks_later_turns_and_on_result_have_the_sessions_tenant(serve):
    seen, delivered = [], []

    async def look(ctx: ToolContext) -> None:
        seen.append(ctx.tenant_id)

    child = agent_calling("look", name="child", tools=[look])
    agent = agent_calling(
        Call("child", {"message": "go"}),
        tools=[child.as_tool()],
        on_result=lambda ctx: delivered.append(ctx.tenant_id),
    )
    helix = await serve(agent)
    await helix.run(agent, "go", session_id="s", tenant_id="acme")
    await helix.run(agent, "again", session_id="s")
    fork = await helix.fork("s", (await helix.checkpoints("s")).items[-1].id)
    await helix.run(agent, "and again", session_id=fork)
    await eventually(lambda: len(delivered) == 3)
    assert seen == delivered == ["acme"] * 3


async def test_a_session_with_no_tenant_cannot_be_given_one(serve):
    helix = await serve(echo())
    await helix.run("echo", "hi", session_id="s")
    for verb in (helix.start, helix.send):
        with pytest.raises(RunStartRejectedError, match="tenant"):
            await verb("echo", "again", session_id="s", tenant_id="acme")
    assert (await helix.session("s")).tenant_id is None


async def test_a_tick_starts_a_session_of_its_schedules_tenant(serve, sql):
    helix = await serve(echo())
    await helix.schedule("daily", "echo", "hi", cron="0 0 * * *", tenant_id="acme")
    sql("UPDATE helix.agent_schedules SET next_tick = next_tick - interval '1 day', due_at = now()")
    [session] = await eventually(lambda: _items(helix.sessions()))
    assert session.tenant_id == "acme"


async def _items(page):
    return (await page).items


@pytest.mark.parametrize("tenant", [7, " ", "a\nb"])
async def test_a_tenant_id_that_cannot_be_stored_is_refused(web, tenant):
    with pytest.raises(InvalidInputError, match="The tenant id"):
        await web.start("agent", "go", tenant_id=tenant)


async def test_a_tenants_session_is_kept_from_the_first_release(web, sql):
    await web.start("agent", "go", tenant_id="acme")
    assert sql("SELECT format, due_at FROM helix.agent_sessions") == [(2, None)]


async def test_tenants_take_turns_and_so_do_the_users_in_each(url, web):
    order = []

    async def work(ctx: ToolContext) -> None:
        order.append(f"{ctx.tenant_id}/{ctx.user_id}")

    owners = [("big", "a")] * 3 + [("big", "b")] * 2 + [("big", "c")] + [("small", "a")] * 2
    runs = [await web.start("agent", "go", tenant_id=tenant, user_id=user) for tenant, user in owners]
    async with Helix(url, agents=[agent_calling("work", tools=[work])], max_concurrent_runs=1):
        await results(runs)
    assert order == ["big/a", "small/a", "big/b", "small/a", "big/c", "big/a", "big/b", "big/a"]


async def test_per_tenant_counts_all_of_a_tenants_users_together(serve):
    gate = Gate(queue=QueueLimits(per_tenant=1))
    helix = await serve(gate.agent)
    first = await helix.start(gate.agent, "go", session_id="acme-1", tenant_id="acme", user_id="1")
    await eventually(lambda: gate.entered)
    runs = [
        await helix.start(gate.agent, "go", session_id="acme-2", tenant_id="acme", user_id="2"),
        await helix.start(gate.agent, "go", session_id="globex-1", tenant_id="globex", user_id="1"),
        await helix.start(gate.agent, "go", session_id="user-acme", user_id="acme"),
    ]
    await eventually(lambda: len(gate.entered) >= 3)
    assert set(gate.entered) == {"acme-1", "globex-1", "user-acme"}
    gate.open()
    await results([first, *runs])
