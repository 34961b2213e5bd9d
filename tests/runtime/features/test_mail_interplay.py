"""Mail beside limits, forced output, stops, companions, schedules and refused steps."""

import asyncio
from datetime import timedelta

import psycopg
import pytest

from helix_dbos import Agent, StoreLimits, ToolContext, UsageLimits
from helix_dbos.store import mail as mailboxes
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import history
from tests.support.desks import Desk, said, settled, waiting
from tests.support.operating import Gate
from tests.support.waiting import eventually

DAY = timedelta(days=1)


async def send(helix, text, **options):
    return await helix.send("desk", text, session_id="s", **options)


async def send_undelivered(web, url, text):
    """A sender in a transaction leaves the delivery to a worker's poll."""
    async with await psycopg.AsyncConnection.connect(url) as connection:
        return await send(web, text, transaction=connection)


async def test_a_run_that_is_out_of_requests_leaves_a_steer_for_the_next_turn(serve):
    desk = Desk(usage_limits=UsageLimits(max_requests=1))
    helix = await serve(desk.agent)
    run, sent = await desk.busy(helix), await send(helix, "cancel")
    desk.gate.set()
    assert (await run.result()).error.code == "framework_usage_limit"
    assert (await sent.result()).text == "re: work, cancel"


async def test_a_steer_stays_out_of_a_request_that_forces_the_output(serve):
    began, gate = asyncio.Event(), asyncio.Event()

    async def script(messages):
        if len(messages) == 1:
            began.set()
            await gate.wait()
            return Reply("Shipping it.")
        return Reply(calls=[Call("__finish__", {"result": sum(m.text == "cancel" for m in messages)})])

    helix = await serve(Agent("desk", model=(model := ScriptedModel(script)), output_type=int))
    first = await send(helix, "ship")
    await began.wait()
    second = await send(helix, "cancel")
    gate.set()
    assert [(await sent.result()).output for sent in (first, second)] == [0, 1]
    assert [request.force_tool for request in model.requests] == [None, "__finish__", None]


async def test_a_stop_between_two_runs_holds_the_mail_that_would_start_the_next(app, web, url, sql):
    agent = Desk().agent
    async with app(agents=[agent]) as helix:
        await helix.run(agent, "hi", session_id="s")
    await send(web, "timer", at=DAY)
    await send_undelivered(web, url, "held")
    await web.abort("s")
    assert [mail.held for mail in await web.mailbox("s")] == [False, True]
    assert sql("SELECT status, mail_due_at > now() FROM helix.agent_sessions") == [("completed", True)]
    async with app(agents=[agent]) as helix:
        assert (await (await send(helix, "go on")).result()).text == "re: held, go on"


async def test_a_stop_that_lands_while_a_turn_is_planned_for_the_mail_wins(app, web, monkeypatch):
    async with app(agents=[Desk().agent]) as helix:
        await helix.run("desk", "hi", session_id="s")
    due_mail = mailboxes.due_mail

    async def and_then_stopped(*arguments, **options):
        found = await due_mail(*arguments, **options)
        await web.interrupt("s")
        return found

    monkeypatch.setattr(mailboxes, "due_mail", and_then_stopped)
    await send(web, "held")
    assert ([mail.held for mail in await web.mailbox("s")], len((await web.runs("s")).items)) == ([True], 1)


@pytest.mark.parametrize("customer_writes", [False, True])
async def test_a_message_that_comes_while_the_tool_runs_withdraws_its_follow_up(serve, customer_writes):
    async def follow_up(ctx: ToolContext) -> str:
        """Follow up."""
        desk.began.set()
        await desk.gate.wait()
        ctx.send("No answer.", at=DAY, unless_message=True)
        ctx.send("Close it.", at=DAY)
        return "set"

    desk = Desk(follow_up)
    helix = await serve(desk.agent)
    await desk.busy(helix, "follow_up")
    await send(helix, "It works now.", mode="queue", at=None if customer_writes else 2 * DAY)
    desk.gate.set()
    await settled(helix)
    expected = ["Close it."] if customer_writes else ["It works now.", "No answer.", "Close it."]
    assert await waiting(helix) == expected


async def test_a_schedules_tick_does_not_withdraw_a_timer(serve):
    helix = await serve(Desk().agent)
    await send(helix, "escalate", at=DAY, unless_message=True)
    await helix.schedule("pulse", "desk", "tick", cron="* * * * * *", session_id="s")
    await eventually(lambda: said(helix))
    assert "escalate" in await waiting(helix)


async def test_an_ended_companions_timers_are_withdrawn(serve):
    def later(ctx: ToolContext) -> str:
        """Wake up later."""
        return ctx.send("wake", at=DAY)

    scout = Agent("scout", model=ScriptedModel([Reply(calls=[Call("later")]), Reply("Set.")]), tools=[later])
    spawn = Call("spawn_companion", {"agent": "scout", "name": "n", "message": "go"})
    replies = [
        Reply(calls=[spawn]),
        Reply(calls=[Call("wait_for_companion", {"name": "n"})]),
        Reply("Spawned."),
        Reply(calls=[Call("end_companion", {"name": "n"})]),
        Reply("Ended."),
    ]
    helix = await serve(Agent("lead", model=ScriptedModel(replies), companions=[scout]))
    await helix.run("lead", "spawn", session_id="s")
    [child] = await helix.sessions(parent_session_id="s")
    assert await waiting(helix, child.session_id) == ["wake"]
    await helix.run("lead", "end", session_id="s")
    assert await waiting(helix, child.session_id) == []


async def test_calls_that_their_step_fails_set_no_timer_until_a_retry_succeeds(serve):
    sizes = [700]

    def note(ctx: ToolContext, key: str) -> str:
        """Take a note."""
        ctx.state[key] = "x" * sizes[0]
        return ctx.send(key, at=DAY)

    model = ScriptedModel([Reply(calls=[Call("note", {"key": key}) for key in "ab"]), Reply("Noted.")])
    helix = await serve(Agent("desk", model=model, tools=[note]), limits=StoreLimits(max_state_bytes=1000))
    assert (await helix.run("desk", "go", session_id="s")).error.code == "state_size_exceeded"
    assert await waiting(helix) == []
    sizes[0] = 1
    assert (await (await helix.retry("s")).result()).text == "Noted."
    assert sorted(await waiting(helix)) == ["a", "b"]


async def test_a_steer_cancels_no_child_and_follows_its_result(serve, web):
    gate = Gate()
    script = [Reply(calls=[Call("gated", {"message": "go"})]), Reply("heard")]
    helix = await serve(Agent("agent", model=ScriptedModel(script), tools=[gate.agent.as_tool()]))
    run = await helix.start("agent", "go", session_id="s")
    [child] = await eventually(lambda: gate.entered)
    sent = await web.send("agent", "also this", session_id="s")
    gate.open()
    assert (await sent.result()).run_id == run.run_id
    assert [message.text for message in await history(web, "s")][2:] == ["done", "also this", "heard"]
    assert (await web.result(child)).status == "completed"
