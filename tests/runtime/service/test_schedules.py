"""Making, replacing, listing and removing schedules, in a process that executes nothing."""

import asyncio
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from helix_dbos import (
    Helix,
    InvalidInputError,
    NotFoundError,
    RunStartRejectedError,
    StateSizeExceededError,
    StoreLimits,
)
from tests.support.operating import count, echo
from tests.support.schedules import NOT_SOON, fall_due, listed


async def test_a_schedule_is_listed_with_its_next_tick_in_its_zone(web):
    made = await web.schedule(
        "digest", "echo", "go", cron=" 30  9 * * *\n", timezone="Asia/Kolkata", user_id="ann"
    )

    assert (await web.schedules()).items == [made]
    assert (made.name, made.agent, made.cron, made.user_id) == ("digest", "echo", "30 9 * * *", "ann")
    assert f"{made.next_tick.astimezone(ZoneInfo(made.timezone)):%H:%M}" == "09:30"
    assert (made.session_id, made.last_tick, made.last_session_id, made.last_error) == (None,) * 4


async def test_replicas_that_make_one_schedule_at_once_leave_one(web):
    await asyncio.gather(*(web.schedule("digest", "echo", "go", cron="@daily") for _ in range(20)))
    assert len((await web.schedules()).items) == 1


async def test_a_tick_that_is_owed_outlasts_any_change_but_one_of_the_times(web, url):
    await web.schedule("digest", "echo", "go", cron="0 9 * * *")
    owed = fall_due(url, "digest", "1 hour")

    assert (await web.schedule("digest", "echo", "go", cron="0  9 * * * ")).next_tick == owed
    assert (await web.schedule("digest", "other", "new words", cron="0 9 * * *")).next_tick == owed
    assert (await listed(web, "digest")).agent == "other"
    assert (await web.schedule("digest", "echo", "go", cron=NOT_SOON)).next_tick == datetime(
        2044, 2, 29, tzinfo=UTC
    )
    moved = await web.schedule("digest", "echo", "go", cron=NOT_SOON, timezone="America/New_York")
    assert moved.next_tick == datetime(2044, 2, 29, 5, tzinfo=UTC)


async def test_unschedule_says_whether_there_was_one(web):
    await web.schedule("digest", "echo", "go", cron="@daily")
    assert sorted(await asyncio.gather(web.unschedule("digest"), web.unschedule("digest"))) == [False, True]
    assert (await web.schedules()).items == []


async def test_unschedule_answers_truly_when_its_reply_is_lost(proxy):
    async with Helix(proxy.url, worker=False) as helix:
        await helix.schedule("digest", "echo", "go", cron="@daily")
        lost = proxy.drop_reply(b"DELETE FROM")
        assert [await helix.unschedule("digest"), await helix.unschedule("digest")] == [True, False]
        assert lost.fired == 1


async def test_schedules_come_in_pages_oldest_first(web):
    for name in "cabac":
        await web.schedule(name, "echo", "go", cron="@daily")
    first = await web.schedules(limit=2)
    second = await web.schedules(limit=2, cursor=first.next_cursor)
    assert [[each.name for each in page] for page in (first, second)] == [["c", "a"], ["b"]]
    assert second.next_cursor is None


@pytest.mark.parametrize(
    ("wrong", "error", "cause"),
    [
        ({"cron": "61 * * * *"}, InvalidInputError, "not a cron expression"),
        ({"cron": "0 0 30 2 *"}, InvalidInputError, "never ticks"),
        ({"timezone": "Mars/Olympus"}, InvalidInputError, "not a known zone"),
        ({"name": " "}, InvalidInputError, "name must not be blank"),
        ({"message": ""}, InvalidInputError, "message is empty"),
        ({"context": [1]}, InvalidInputError, "context must be a JSON object"),
        ({"agent": "nobody"}, NotFoundError, "no agent 'nobody'"),
        ({"message": "x" * 2000}, StateSizeExceededError, "schedule's message"),
        ({"metadata": {"x": "x" * 2000}}, StateSizeExceededError, "schedule's metadata"),
        ({"session_id": "anns", "user_id": "bob"}, RunStartRejectedError, "another user"),
    ],
)
async def test_what_no_tick_could_do_is_refused_and_nothing_is_written(serve, url, wrong, error, cause):
    helix = await serve(
        echo(), worker=False, limits=StoreLimits(max_message_bytes=1000, max_state_bytes=1000)
    )
    await helix.start("echo", "hello", session_id="anns", user_id="ann")
    good = {"name": "digest", "agent": "echo", "message": "go", "cron": "@daily"}

    with pytest.raises(error, match=cause):
        await helix.schedule(**good | wrong)
    assert count(url, "helix.agent_schedules") == 0

    kept = await helix.schedule(**good)
    with pytest.raises(error, match=cause):
        await helix.schedule(**good | wrong)
    assert (await helix.schedules()).items == [kept]


def test_sync_code_has_the_same_verbs(url):
    with Helix(url, worker=False).blocking() as helix:
        made = helix.schedule("digest", "echo", "go", cron="@daily")
        assert helix.schedules().items == [made]
        assert helix.unschedule("digest")
