import asyncio
import threading

import pytest
from pydantic import BaseModel, Field
from sqlalchemy import NullPool, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from helix_dbos import Agent, Hooks, ToolContext, tool
from helix_dbos.store.location import sqlalchemy_url_of
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, all_chunks, tool_rows


class Shop(BaseModel):
    cart: list[str] = Field(default=[], max_length=3)
    note: str = ""


def adds(*items):
    return [Call("add", {"item": item}) for item in items]


async def test_calls_run_in_parallel_from_one_state_and_fold_in_call_order(serve, caplog):
    finished = {item: asyncio.Event() for item in "abc"}

    @tool
    async def add(ctx: ToolContext[Shop], item: str):
        if before := {"a": "c", "b": "a"}.get(item):
            await finished[before].wait()
        seen = list(ctx.state.cart)
        ctx.state.cart.append(item)
        ctx.state.note = item
        finished[item].set()
        return [item, seen]

    helix = await serve(agent := agent_calling(*adds(*"abc"), tools=[add], state_type=Shop))
    result = await helix.run(agent, "go", session_id="s")
    assert result.state == Shop(cart=["a", "b", "c"], note="c")
    assert [row.tool_result.result for row in await tool_rows(helix, "s")] == [
        ["a", []],
        ["b", []],
        ["c", []],
    ]
    assert "state.note" in caplog.text


@tool
async def add(ctx: ToolContext[Shop], item: str):
    ctx.state.cart.append(item)
    if item == "broken":
        raise ValueError("out of stock")
    return list(ctx.state.cart)


async def test_a_sequential_tool_sees_the_calls_before_it_and_those_after_see_it(serve):
    @tool(sequential=True)
    def reverse(ctx: ToolContext[Shop]):
        ctx.state.cart.reverse()

    calls = [*adds("a", "b"), "reverse", *adds("c")]
    helix = await serve(agent := agent_calling(*calls, tools=[add, reverse], state_type=Shop))
    assert (await helix.run(agent, "go", session_id="s")).state.cart == ["b", "a", "c"]
    assert (await tool_rows(helix, "s"))[-1].tool_result.result == ["b", "a", "c"]


async def test_a_failed_tools_writes_are_dropped_and_its_siblings_kept(serve):
    helix = await serve(agent := agent_calling(*adds("broken", "a"), tools=[add], state_type=Shop))
    assert (await helix.run(agent, "go", session_id="s")).state.cart == ["a"]
    failed, _ = await tool_rows(helix, "s")
    assert (failed.text, failed.metadata) == (
        '{"error":"ValueError: out of stock"}',
        {"helixToolFailed": True},
    )


async def test_writes_that_are_only_invalid_together_fail_the_run_and_not_the_session(serve):
    helix = await serve(agent := agent_calling(*adds(*"abcd"), tools=[add], state_type=Shop))
    result = await helix.run(agent, "go", session_id="s")
    assert (result.error.code, result.state.cart) == ("validation_error", [])
    assert "cart" in result.error.message
    assert all(row.tool_result.failed for row in await tool_rows(helix, "s"))


async def test_sync_tools_run_on_threads_of_their_own(serve):
    together = threading.Barrier(40, timeout=30)
    agent = agent_calling(*["meet"] * 40, tools=[tool(lambda: together.wait(), name="meet")])
    helix = await serve(agent, max_parallel_calls=40)
    await helix.run(agent, "go", session_id="s")
    assert sorted(row.tool_result.result for row in await tool_rows(helix, "s")) == list(range(40))


async def test_a_bad_call_gets_an_error_and_does_not_run_while_a_good_one_does(serve):
    ran = []

    @tool
    def weather(city: str):
        ran.append(city)

    bad = ['{"city": "Oslo",,}', "[1]", "null", {"city": 7}, {}, {"city": "Oslo", "days": 2}, '{"a":' * 300]
    calls = [*(Call("weather", arguments) for arguments in bad), Call("wether"), Call("bad name!")]
    helix = await serve(
        agent := agent_calling(*calls, Call("weather", '{"city": "Bergen"}'), tools=[weather])
    )
    assert (await helix.run(agent, "go", session_id="s")).text == "done"
    errors = [row.tool_result.result["error"] for row in (await tool_rows(helix, "s"))[:-1]]
    causes = [
        "valid JSON",
        "object",
        "object",
        "city",
        "required",
        "days",
        "valid JSON",
        "are: weather",
        "bad name!",
    ]
    assert [cause for cause, error in zip(causes, errors, strict=True) if cause not in error] == []
    assert ran == ["Bergen"]


async def test_a_call_cut_by_the_token_limit_never_runs_and_says_so(serve):
    cut = Reply(calls=[*adds("a"), Call("add", '{"item": "b')], finish_reason="length")
    helix = await serve(
        agent := Agent("a", model=ScriptedModel([cut, Reply("ok")]), tools=[add], state_type=Shop)
    )
    assert (await helix.run(agent, "go", session_id="s")).state.cart == ["a"]
    assert "cut off" in (await tool_rows(helix, "s"))[1].text


async def test_a_timeout_an_exit_and_a_stray_cancellation_are_failed_rows(serve):
    @tool(timeout=0.05)
    async def slow():
        await asyncio.Event().wait()

    @tool(timeout=0.05)
    def stuck():
        threading.Event().wait(2)

    @tool
    async def cancels():
        raise asyncio.CancelledError

    @tool
    async def exits():
        raise SystemExit(3)

    @tool
    def stops():
        return next(iter(()))

    tools = [slow, stuck, cancels, exits, stops]
    helix = await serve(agent := agent_calling(*(each.name for each in tools), tools=tools))
    assert (await helix.run(agent, "go", session_id="s")).text == "done"
    causes = ["timed out after 0.05", "timed out", "CancelledError", "SystemExit: 3", "StopIteration"]
    assert all(cause in row.text for cause, row in zip(causes, await tool_rows(helix, "s"), strict=True))


async def test_a_task_groups_failure_is_told_by_its_cause(serve):
    async def close():
        raise ValueError("order 7 is closed")

    async def close_all():
        async with asyncio.TaskGroup() as group:
            group.create_task(close())

    helix = await serve(agent := agent_calling("close_all", tools=[close_all]))
    await helix.run(agent, "go", session_id="s")
    assert (await tool_rows(helix, "s"))[0].tool_result.result == {"error": "ValueError: order 7 is closed"}


async def test_two_parallel_increments_add_one_and_warn(serve, caplog):
    def count(ctx: ToolContext):
        ctx.state["n"] += 1

    helix = await serve(agent := agent_calling("count", "count", tools=[count]))
    assert (await helix.run(agent, "go", state={"n": 0})).state == {"n": 1}
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "state.n;" in warning and "sequential" in warning


async def test_a_list_sent_as_json_text_is_decoded_for_the_approver_the_hook_and_the_tool(serve):
    @tool(requires_approval=True)
    def label(labels: list[str], note: str):
        return {"labels": labels, "note": note}

    seen, meant = [], {"labels": ["red", "new"], "note": "[1]"}
    call = Call("label", {"labels": '["red", "new"]', "note": "[1]"}, id="c")
    hooks = Hooks(before_tool=lambda event: seen.append(event.arguments))
    helix = await serve(agent := agent_calling(call, tools=[label], hooks=hooks))
    [pending] = (await helix.run(agent, "go", session_id="s")).pending
    await helix.approve("s", "c")
    await helix.result("s")
    assert [pending.arguments, *seen, (await tool_rows(helix, "s"))[0].tool_result.result] == [meant] * 3


async def test_an_output_sent_as_json_text_is_decoded_too(serve):
    finish = Call("__finish__", {"cart": '["tea"]'})
    helix = await serve(agent := agent_calling(finish, output_type=Shop))
    assert (await helix.run(agent, "go")).output == Shop(cart=["tea"])


async def test_every_call_id_is_unique_whatever_the_model_names_it(serve):
    calls = [Call("add", {"item": "a"}, id=name) for name in ("c1", "c1", "x" * 500, "a b\x00")]
    helix = await serve(agent := agent_calling(*calls, tools=[add], state_type=dict[str, list[str]]))
    for _ in range(2):
        await helix.run(agent, "go", session_id="s")
    ids = [row.tool_result.tool_call_id for row in await tool_rows(helix, "s")]
    assert ids[0] == "c1" and len(set(ids)) == 8 and max(map(len, ids)) <= 40


async def test_a_steps_chunks_come_in_order_with_its_state_patch(serve):
    helix = await serve(agent := agent_calling(*adds("a"), tools=[add], state_type=Shop))
    run = await helix.start(agent, "go", session_id="s")
    await run.result()
    chunks = [chunk for chunk in await all_chunks(helix, "s") if chunk.step == 1]
    assert [c.type for c in chunks] == [
        "reply_committed",
        "tool_start",
        "tool_end",
        "state_patch",
        "step_committed",
    ]
    assert (chunks[1].arguments, chunks[2].success, chunks[2].result) == ({"item": "a"}, True, ["a"])
    assert chunks[3].patches == [{"op": "add", "path": "/cart/-", "value": "a"}]


INSERT = text("INSERT INTO refunds VALUES (:order_id)")


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        ("return", None),
        ("raise", "declined"),
        ("commit", "Do not commit"),
        ("commit the connection", "Do not commit"),
        ("close", "closed or rolled back"),
        ("swallow an error", "transaction is aborted"),
        ("break a deferred constraint", "duplicate key"),
        ("return a file", "result holds"),
    ],
)
async def test_a_transactional_tools_row_commits_only_with_its_result(serve, sql, then, cause):
    sql("CREATE TABLE refunds (order_id int UNIQUE DEFERRABLE INITIALLY DEFERRED)")

    @tool(transactional=True)
    async def refund(ctx: ToolContext):
        await ctx.db.execute(INSERT, {"order_id": 7})
        match then:
            case "raise":
                raise RuntimeError("declined")
            case "commit":
                await ctx.db.commit()
            case "commit the connection":
                await (await ctx.db.connection()).commit()
            case "close":
                async with ctx.db:
                    pass
            case "swallow an error":
                await asyncio.gather(ctx.db.execute(text("SELECT 1/0")), return_exceptions=True)
            case "break a deferred constraint":
                await ctx.db.execute(INSERT, {"order_id": 7})
            case "return a file":
                return iter(())
        return "refunded"

    helix = await serve(agent := agent_calling("refund", tools=[refund]))
    assert (await helix.run(agent, "go", session_id="s")).text == "done"
    [row] = await tool_rows(helix, "s")
    assert (cause or "refunded") in row.text
    assert sql("SELECT * FROM refunds") == ([] if cause else [(7,)])


async def test_only_a_transactional_tool_has_a_database_session(serve):
    helix = await serve(agent := agent_calling("peek", tools=[tool(lambda ctx: ctx.db, name="peek")]))
    await helix.run(agent, "go", session_id="s")
    assert "transactional=True" in (await tool_rows(helix, "s"))[0].text


async def test_a_transactional_tool_runs_again_after_a_serialization_failure(serve, sql):
    sql("CREATE TABLE refunds (order_id int)")
    tries = []

    @tool(transactional=True)
    async def refund(ctx: ToolContext):
        tries.append(ctx.idempotency_key)
        await ctx.db.execute(INSERT, {"order_id": 7})
        if len(tries) == 1:
            await ctx.db.execute(text("DO $$ BEGIN RAISE serialization_failure; END $$"))

    helix = await serve(agent := agent_calling("refund", tools=[refund]))
    await helix.run(agent, "go")
    assert (sql("SELECT * FROM refunds"), len(tries), len(set(tries))) == ([(7,)], 2, 1)


@pytest.mark.parametrize("isolation", ["REPEATABLE READ", "AUTOCOMMIT"])
async def test_a_session_factory_that_could_not_commit_once_is_refused(serve, helix_database_url, isolation):
    async def refund():
        raise AssertionError("It must not run.")

    engine = create_async_engine(
        sqlalchemy_url_of(helix_database_url), isolation_level=isolation, poolclass=NullPool
    )
    agent = agent_calling("refund", tools=[tool(refund, transactional=True)])
    error = (await (await serve(agent, session_factory=async_sessionmaker(engine))).run(agent, "go")).error
    assert error.code == "framework_setup" and isolation.lower() in error.message
