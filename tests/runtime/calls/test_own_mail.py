from datetime import datetime, timedelta

import pytest
from sqlalchemy import text

from helix_dbos import ToolContext, tool
from tests.support.desks import Desk, settled, waiting
from tests.support.scripts import ask, error_of, obedient, plan, rows_of

DAY = timedelta(days=1)


def remind(ctx: ToolContext, keys: list[str], fail: bool = False) -> None:
    for key in keys:
        ctx.send(f"about {key}", at=DAY, key=key)
    if fail:
        raise RuntimeError("It broke.")


async def book(ctx: ToolContext, keys: list[str]) -> None:
    await ctx.db.execute(text("INSERT INTO bookings VALUES (1)"))
    remind(ctx, keys)


async def forget(ctx: ToolContext, key: str) -> None:
    ctx.withdraw(key=key)


async def naive(ctx: ToolContext) -> None:
    ctx.send("when?", at=datetime(2030, 1, 1))


async def through_the_app(ctx: ToolContext) -> None:
    await ctx.deps["helix"].send("agent", "hello", session_id=ctx.session_id, transaction=ctx.db)


@pytest.fixture
async def helix(serve, sql):
    sql("CREATE TABLE bookings (n integer)")
    tools = [remind, forget, naive, tool(book, transactional=True), tool(through_the_app, transactional=True)]
    deps = {}
    agent = obedient("agent", tools=[*tools, obedient("child", tools=tools).as_tool()])
    deps["helix"] = await serve(agent, deps=deps)
    return deps["helix"]


async def test_a_tools_timers_commit_with_its_result_or_not_at_all(helix):
    steps = (
        ("remind", {"keys": ["a", "b"]}),
        ("remind", {"keys": ["c"], "fail": True}),
        ("forget", {"key": "a"}),
    )
    await helix.run("agent", plan(*steps, ("book", {"keys": ["d"]})), session_id="s")
    assert await waiting(helix) == ["about b", "about d"]


@pytest.mark.parametrize("name", ["remind", "book"])
async def test_too_many_timers_fail_the_call_alone_and_leave_nothing(helix, sql, name):
    [row] = await rows_of(helix, "agent", (name, {"keys": list(map(str, range(101)))}), session_id="s")
    assert "100 timers" in error_of(row)[1]
    assert (await waiting(helix), sql("SELECT * FROM bookings")) == ([], [])


async def test_a_send_that_cannot_work_fails_in_the_tool_and_says_why(helix):
    steps = ("naive", {}), ("through_the_app", {}), ask("child", ("remind", {"keys": ["a"]}))
    rows = await rows_of(helix, "agent", *steps)
    assert all(
        cause in row.text for cause, row in zip(("naive", "ctx.send()", "no mailbox"), rows, strict=True)
    )


async def test_an_agent_wakes_itself(serve):
    def nap(ctx: ToolContext) -> None:
        ctx.send("now", key="at once")
        ctx.send("morning", at=timedelta(seconds=0.5))

    helix = await serve(Desk(nap).agent)
    assert (await helix.run("desk", "nap", session_id="s")).text.startswith("re: nap, now")
    for timer in await helix.mailbox("s"):
        await helix._result_of_message("s", timer.message_id, None)
    assert (await settled(helix))[-1].endswith("morning")
