"""What a schedule's ticks start, and what they skip."""

import asyncio
from datetime import timedelta

import pytest

from helix_dbos import Agent, File, ProviderError, StateSizeExceededError, StoreLimits, tool
from helix_dbos.testing import ScriptedModel
from tests.support.agents import agent_calling, history
from tests.support.operating import Gate, count, echo
from tests.support.schedules import EVERY_SECOND, NOT_SOON, fall_due, listed, moved_past, tick, user_messages
from tests.support.waiting import eventually

IN_EITHER_SESSION = pytest.mark.parametrize("session_id", [None, "thread"], ids=["new", "given"])


@tool(requires_approval=True)
async def publish() -> str:
    """Publish the report."""
    return "published"


def editor():
    return agent_calling("publish", name="editor", tools=[publish])


async def ended(url, runs):
    await eventually(lambda: count(url, "helix.agent_runs WHERE status IS NOT NULL") >= runs)


async def approve(helix):
    [call] = await helix.pending()
    await helix.approve(call.session_id, call.tool_call_id)


async def test_each_tick_is_a_new_session(serve, web, url):
    await web.schedule("digest", "echo", "go", cron=EVERY_SECOND)
    await serve(echo())
    await ended(url, 3)
    assert count(url, "helix.agent_sessions WHERE message_count > 2") == 0


@IN_EITHER_SESSION
async def test_a_tick_carries_the_schedules_message_and_options(serve, web, url, session_id):
    await serve(echo())
    chart, options = File(media_type="image/png", data=b"\x89PNG"), {"team": "a\x00b", "n": 1e23}
    given = {"session_id": session_id, "user_id": "ann", "context": options, "metadata": {"job": "digest"}}
    await web.schedule("n" * 256, "echo", ["go", chart], cron=NOT_SOON, **given)

    due = fall_due(url, "n" * 256)
    schedule = await moved_past(web, "n" * 256, due)
    await ended(url, 1)

    session = await web.session(schedule.last_session_id)
    assert (schedule.last_tick, schedule.next_tick.year, schedule.last_error) == (due, 2044, None)
    assert (session.user_id, session.context, session.metadata) == ("ann", options, {"job": "digest"})
    asked, answered = await history(web, session.session_id)
    assert (asked.parts[1], answered.text) == (chart, "echo go")


@IN_EITHER_SESSION
async def test_a_tick_is_skipped_while_the_last_one_runs(serve, url, session_id):
    gate = Gate()
    helix = await serve(gate.agent)
    await helix.schedule("digest", gate.agent, "go", cron=NOT_SOON, session_id=session_id)
    first = await tick(helix, url, "digest")
    assert await tick(helix, url, "digest") == first

    gate.open()
    await ended(url, 1)
    assert user_messages(url) == ["go"]
    assert (await tick(helix, url, "digest")).last_tick > first.last_tick
    await ended(url, 2)


@IN_EITHER_SESSION
async def test_a_tick_is_skipped_while_the_last_one_is_paused(serve, url, session_id):
    helix = await serve(editor())
    await helix.schedule("report", "editor", "go", cron=NOT_SOON, session_id=session_id)
    first = await tick(helix, url, "report")
    await ended(url, 1)
    assert await tick(helix, url, "report") == first

    await approve(helix)
    await ended(url, 2)
    second = await tick(helix, url, "report")
    await ended(url, 3)
    assert await tick(helix, url, "report") == second != first
    assert user_messages(url) == ["go", "go"]


@IN_EITHER_SESSION
@pytest.mark.parametrize("verb", ["interrupt", "abort", "delete"])
async def test_stopping_or_deleting_the_last_turn_lets_the_next_tick_go(serve, url, session_id, verb):
    helix = await serve(editor())
    await helix.schedule("report", "editor", "go", cron=NOT_SOON, session_id=session_id)
    first = await tick(helix, url, "report")
    await ended(url, 1)
    await getattr(helix, verb)(first.last_session_id)
    await eventually(lambda: count(url, "helix.agent_sessions WHERE status = 'paused'") == 0)

    assert (await tick(helix, url, "report")).last_tick > first.last_tick
    await eventually(lambda: count(url, "helix.agent_sessions WHERE status = 'paused'") == 1)


async def test_a_failed_turn_does_not_hold_up_the_next_tick(serve, url):
    def refuse(messages):
        raise ProviderError("refused", code="provider_rejected")

    helix = await serve(Agent("broken", model=ScriptedModel(refuse)))
    await helix.schedule("digest", "broken", "go", cron=EVERY_SECOND)
    await eventually(lambda: count(url, "helix.agent_sessions WHERE status = 'failed'") >= 2)


async def test_someone_elses_later_turn_in_the_last_session_skips_nothing(serve, url):
    helix = await serve(editor())
    await helix.schedule("report", "editor", "go", cron=NOT_SOON)
    first = await tick(helix, url, "report")
    await ended(url, 1)
    await approve(helix)
    await ended(url, 2)
    assert (await helix.run("editor", "and another", session_id=first.last_session_id)).status == "paused"

    assert (await tick(helix, url, "report")).last_session_id != first.last_session_id


async def test_a_tick_waits_behind_someone_elses_turn_and_later_ones_do_not_pile_up(serve, url):
    gate = Gate()
    helix = await serve(gate.agent)
    await helix.start(gate.agent, "hello", session_id="thread")
    await helix.schedule("digest", gate.agent, "go", cron=NOT_SOON, session_id="thread")
    first = await tick(helix, url, "digest")
    assert await tick(helix, url, "digest") == first
    assert [(waiting.text, waiting.mode) for waiting in await helix.mailbox("thread")] == [("go", "queue")]

    gate.open()
    await ended(url, 2)
    assert user_messages(url) == ["hello", "go"]


@pytest.mark.parametrize("fate", ["withdrawn", "held"])
async def test_a_tick_that_will_not_be_read_does_not_stall_the_schedule(serve, url, fate):
    gate = Gate()
    helix = await serve(gate.agent)
    await helix.start(gate.agent, "hello", session_id="thread")
    await helix.schedule("digest", gate.agent, "go", cron=NOT_SOON, session_id="thread")
    first = await tick(helix, url, "digest")
    [waiting] = await helix.mailbox("thread")
    if fate == "withdrawn":
        await helix.withdraw("thread", message_id=waiting.message_id)
    else:
        await helix.interrupt("thread")

    assert (await tick(helix, url, "digest")).last_tick > first.last_tick


async def test_a_turn_that_is_paused_for_longer_than_the_retention_is_still_unfinished(serve, url):
    helix = await serve(editor())
    await helix.schedule("report", "editor", "go", cron=NOT_SOON, session_id="thread")
    first = await tick(helix, url, "report")
    await ended(url, 1)
    await helix._runtime.retention.expire(timedelta())
    assert await tick(helix, url, "report") == first


async def test_the_ticks_of_an_outage_become_one(serve, web, url):
    await web.schedule("digest", "echo", "go", cron="0 0 29 2 *")
    first_missed = fall_due(url, "digest", "40 years")
    await serve(echo())

    schedule = await moved_past(web, "digest", first_missed)
    assert schedule.last_tick == first_missed
    assert schedule.next_tick == (await web.schedule("twin", "echo", "go", cron="0 0 29 2 *")).next_tick
    assert user_messages(url) == ["go"]


async def test_a_refused_tick_is_shown_and_logged_and_the_next_one_is_tried(serve, web, url, caplog):
    await serve(echo(), limits=StoreLimits(max_message_bytes=500))
    await web.schedule("digest", "echo", "x" * 1000, cron=NOT_SOON)

    refused = await tick(web, url, "digest")
    assert (type(refused.last_error), refused.last_session_id) == (StateSizeExceededError, None)
    assert "Schedule 'digest' could not start its tick" in caplog.text

    await web.schedule("digest", "echo", "go", cron=NOT_SOON)
    assert (await tick(web, url, "digest")).last_error is None
    assert user_messages(url) == ["go"]


@IN_EITHER_SESSION
async def test_a_tick_for_an_agent_that_no_replica_runs_yet_waits_as_one_turn(serve, web, url, session_id):
    await serve(echo())
    await web.schedule("digest", "late", "go", cron=NOT_SOON, session_id=session_id)
    assert await tick(web, url, "digest") == await tick(web, url, "digest")

    await serve(echo("late"))
    await ended(url, 1)
    assert user_messages(url) == ["go"]


async def test_many_schedules_that_fall_due_together_start_once_each(serve, web, url, sql):
    names = [f"user-{number}" for number in range(100)]
    await asyncio.gather(*(web.schedule(name, "echo", name, cron=NOT_SOON) for name in names))
    await serve(echo())
    await serve(echo())
    sql("UPDATE helix.agent_schedules SET next_tick = now(), due_at = now()")

    await eventually(lambda: count(url, "helix.agent_schedules WHERE last_tick IS NULL") == 0)
    assert sorted(user_messages(url)) == sorted(names)
    assert (await listed(web, "user-7")).next_tick.year == 2044
