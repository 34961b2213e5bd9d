import asyncio
from datetime import UTC, date, datetime, timedelta

import psycopg
import pytest
from pydantic import BaseModel

from helix_dbos import (
    Agent,
    Helix,
    InvalidInputError,
    NotFoundError,
    RunStartRejectedError,
    ToolContext,
    client_tool,
    tool,
)
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, all_chunks, history, tool_rows
from tests.support.waiting import eventually


class Place(BaseModel):
    city: str


class Nothing(BaseModel):
    pass


locate = client_tool("locate", description="Ask the browser.", input=Nothing, output=Place)


def paying(*amounts, paid, call_id=None, **options):
    @tool(**{"requires_approval": True, **options})
    async def pay(ctx: ToolContext, amount: int):
        paid.append((amount, ctx.approval))
        return f"paid {amount}"

    return agent_calling(*(Call("pay", {"amount": amount}, id=call_id) for amount in amounts), tools=[pay])


async def test_a_pause_holds_nothing_and_any_process_can_answer_it(helix_database_url, serve, sql):
    paid = []
    async with Helix(helix_database_url, agents=[paying(5, paid=paid)]) as first:
        result = await first.run("agent", "go", session_id="s")
        await eventually(lambda: sql("SELECT status FROM helix.workflow_status") == [("SUCCESS",)])
        assert (await first.health()).runs == 0
    [call] = result.pending
    assert (result.status, call.kind, call.tool_name, call.arguments) == (
        "paused",
        "approval",
        "pay",
        {"amount": 5},
    )
    inbox, before = await serve(worker=False), datetime.now(UTC)
    assert (await inbox.pending()).items == [call]
    answer = await inbox.approve("s", call.tool_call_id, by="manager-4")
    assert (answer.status, (await inbox.session("s")).status, paid) == ("accepted", "queued", [])
    await serve(paying(5, paid=paid))
    assert (await inbox.result("s", run_id=answer.run_id)).text == "done"
    [(_, approval)] = paid
    assert approval.by == "manager-4" and before <= approval.at <= datetime.now(UTC)
    assert (await tool_rows(inbox, "s"))[0].metadata["helixApproval"]["by"] == "manager-4"


async def test_answers_out_of_order_together_denied_and_repeated_wake_the_run_once(serve):
    paid = []
    here, there = await serve(paying(1, 2, 3, paid=paid)), await serve(paying(1, 2, 3, paid=paid))
    for session_id in map(str, range(5)):
        paid.clear()
        one, two, three = (
            c.tool_call_id for c in (await here.run("agent", "go", session_id=session_id)).pending
        )
        assert (await here.approve(session_id, three)).run_id is None
        answers = await asyncio.gather(
            here.deny(session_id, two, reason="too much"),
            there.approve(session_id, one),
            there.deny(session_id, three),
        )
        assert [answer.status for answer in answers] == ["accepted", "accepted", "already_completed"]
        assert sum(answer.run_id is not None for answer in answers) == 1
        assert (await here.result(session_id)).text == "done"
        assert sorted(amount for amount, _ in paid) == [1, 3]
        assert "too much" in (await tool_rows(here, session_id))[1].text


async def test_a_call_cannot_be_answered_before_its_pause_is_committed(serve):
    started, gate = asyncio.Event(), asyncio.Event()

    @tool
    async def slow():
        started.set()
        await gate.wait()
        return "slept"

    helix = await serve(agent := agent_calling(Call("locate", id="c"), "slow", tools=[locate, slow]))
    run = await helix.start(agent, "go", session_id="s")
    await started.wait()
    assert (await helix.submit_tool_result("s", "c", result={"city": "x"})).status == "unknown_tool_call"
    assert (await helix.pending()).items == []
    gate.set()
    assert [c.type async for c in run.stream()][-2:] == ["tool_end", "client_tool_request"]
    assert [row.text for row in (await helix.snapshot("s")).staged] == ["slept"]
    await helix.submit_tool_result("s", "c", result={"city": "ok \ud83d"})
    assert (await helix.result("s")).text == "done"
    assert [row.text for row in await tool_rows(helix, "s")] == ['{"city":"ok \ufffd"}', "slept"]
    assert [c.type for c in await all_chunks(helix, "s")].count("tool_end") == 2


async def test_a_bad_answer_names_its_cause_and_changes_nothing(serve):
    pay = tool(lambda: 0, name="pay", requires_approval=True)
    helix = await serve(agent_calling(Call("locate", id="c"), Call("pay", id="p"), tools=[locate, pay]))
    await helix.run("agent", "go", session_id="s")
    before = await helix.checkpoints("s")
    for answer, error, named in [
        (helix.submit_tool_result("s", "c", result={"city": 7}), InvalidInputError, "city"),
        (helix.submit_tool_result("s", "c"), InvalidInputError, "exactly one"),
        (helix.submit_tool_result("s", "c", result=1, error="x"), InvalidInputError, "exactly one"),
        (helix.submit_tool_result("s", "p", result="paid"), InvalidInputError, "approval"),
        (helix.approve("s", "c"), InvalidInputError, "result"),
        (helix.approve("s", ""), InvalidInputError, "tool call id"),
        (helix.approve("missing", "p"), NotFoundError, "no session"),
    ]:
        with pytest.raises(error, match=named):
            await answer
    assert (await helix.approve("s", "other")).status == "unknown_tool_call"
    assert await helix.checkpoints("s") == before
    assert [call.tool_call_id for call in await helix.pending(kind="client")] == ["c"]


async def test_a_clients_error_is_a_failed_row(serve):
    helix = await serve(agent_calling(Call("locate", id="c"), tools=[locate]))
    await helix.run("agent", "go", session_id="s")
    await helix.submit_tool_result("s", "c", error="permission refused")
    assert (await helix.result("s")).text == "done"
    assert (await tool_rows(helix, "s"))[0].tool_result.result == {"error": "permission refused"}


async def test_a_predicate_sees_the_checked_arguments_and_one_that_raises_stops_the_call(serve):
    paid = []
    agent = paying(5, "500", 0, paid=paid, requires_approval=lambda call: 100 / call.arguments["amount"] < 1)
    helix = await serve(agent)
    result = await helix.run(agent, "go", session_id="s")
    assert ([call.arguments for call in result.pending], paid) == ([{"amount": "500"}], [(5, None)])
    assert "ZeroDivisionError" in (await helix.snapshot("s")).staged[1].text


async def test_a_new_message_closes_pending_calls_and_a_late_answer_starts_nothing(serve):
    script = [Reply(calls=[Call("locate", id="c1"), Call("locate", id="c2")]), Reply("moved on")]
    helix = await serve(agent := Agent("a", model=ScriptedModel(script), tools=[locate]))
    await helix.run(agent, "go", session_id="s")
    await helix.submit_tool_result("s", "c1", result={"city": "Oslo"})
    for refused in (helix.start(agent, "stop", session_id="s", on_pending="reject"), helix.resume("s")):
        with pytest.raises(RunStartRejectedError, match="waiting for answers"):
            await refused
    result = await helix.run(agent, "never mind", session_id="s")
    late = await helix.submit_tool_result("s", "c2", result={"city": "Oslo"})
    assert (result.text, late.status, late.run_id) == ("moved on", "already_completed", None)
    answered, closed = await tool_rows(helix, "s")
    assert answered.text == '{"city":"Oslo"}' and closed.metadata["helixSynthetic"]["kind"] == "not_executed"
    assert (await helix.session("s")).run_id == result.run_id


async def test_an_old_answer_never_serves_a_new_call_with_the_same_name(serve):
    helix = await serve(agent := paying(5, paid=(paid := []), call_id="c1"))
    await helix.run(agent, "go", session_id="s")
    await helix.approve("s", "c1")
    await helix.result("s")
    [again] = (await helix.run(agent, "again", session_id="s")).pending
    assert again.tool_call_id != "c1"
    assert ((await helix.approve("s", "c1")).status, len(paid)) == ("already_completed", 1)


async def test_timeouts_outlive_the_process_that_set_them(helix_database_url, serve):
    brief = client_tool("locate", description="", input=Nothing, timeout=0.2)
    pay = tool(lambda: "paid", name="pay", requires_approval=True, approval_timeout=0.4)
    agent = agent_calling(Call("locate", id="c"), "pay", tools=[brief, pay])
    async with Helix(helix_database_url, agents=[agent]) as first:
        assert (await first.run(agent, "go", session_id="s")).pending[0].expires_at is not None
    helix = await serve(agent)

    async def completed():
        return (await helix.session("s")).status == "completed"

    await eventually(completed)
    assert [row.metadata["helixSynthetic"]["kind"] for row in await tool_rows(helix, "s")] == ["timeout"] * 2
    assert (await helix.submit_tool_result("s", "c", result=1)).status == "already_completed"


async def test_a_tools_timeout_does_not_cover_the_wait_for_approval(serve):
    helix = await serve(agent := paying(5, paid=[], timeout=0.1))
    [call] = (await helix.run(agent, "go", session_id="s")).pending
    await asyncio.sleep(0.4)  # The passing of time is what is tested.
    assert (await helix.approve("s", call.tool_call_id)).status == "accepted"
    await helix.result("s")
    assert (await history(helix, "s"))[2].text == "paid 5"


async def test_a_sequential_call_waits_for_the_approval_before_it(serve):
    order = []
    pay = tool(lambda: order.append("pay"), name="pay", requires_approval=True)
    receipt = tool(lambda: order.append("receipt"), name="receipt", sequential=True)
    helix = await serve(agent_calling(Call("pay", id="p"), "receipt", tools=[pay, receipt]))
    await helix.run("agent", "go", session_id="s")
    assert order == []
    await helix.approve("s", "p")
    await helix.result("s")
    assert order == ["pay", "receipt"]


async def test_the_commit_of_a_new_message_is_itself_the_stop_of_a_paused_child(serve, helix_database_url):
    child = paying(5, paid=[])
    script = [Reply(calls=[Call("agent", {"message": "pay"})]), Reply("moved on")]
    helix = await serve(parent := Agent("parent", model=ScriptedModel(script), tools=[child.as_tool()]))
    await helix.run(parent, "go", session_id="s")
    async with await psycopg.AsyncConnection.connect(helix_database_url) as connection:
        await helix.start(parent, "never mind", session_id="s", transaction=connection)

    async def stopped():
        return [info.status for info in await helix.sessions(parent_session_id="s")] == ["interrupted"]

    await eventually(stopped)


async def test_a_result_that_fits_the_schema_but_not_the_type_is_refused_and_can_be_mended(serve):
    pick = client_tool("pick", description="", input={"type": "object"}, output=date)
    helix = await serve(agent := agent_calling(Call("pick", id="c"), tools=[pick]))
    await helix.run(agent, "go", session_id="s")
    with pytest.raises(InvalidInputError, match="valid date"):
        await helix.submit_tool_result("s", "c", result="tomorrow")
    assert (await helix.submit_tool_result("s", "c", result="2030-01-02")).status == "accepted"


@pytest.mark.parametrize("asker", ["own", "child"])
async def test_the_time_to_answer_begins_when_the_call_can_be_answered(serve, asker):
    ended = []

    async def slow():
        await asyncio.sleep(0.5)
        ended.append(datetime.now(UTC))

    pay = tool(lambda: 0, name="pay", requires_approval=True, approval_timeout=600)
    child = agent_calling("pay", name="child", tools=[pay]).as_tool()
    first = Call("pay") if asker == "own" else Call("child", {"message": "go"})
    helix = await serve(agent := agent_calling(first, "slow", tools=[pay, child, slow]))
    [call] = (await helix.run(agent, "go")).pending
    assert call.created_at >= ended[0] and call.expires_at - call.created_at == timedelta(seconds=600)
