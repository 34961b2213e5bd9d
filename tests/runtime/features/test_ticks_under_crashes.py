"""One turn a tick, with replicas that race, die and freeze."""

import asyncio
from datetime import datetime, timedelta
from itertools import pairwise

import pytest

from tests.support.deployments import app, app_with_own_dbos
from tests.support.operating import column, count, echo
from tests.support.schedules import EVERY_SECOND, NOT_SOON, fall_due, listed, moved_past, user_messages
from tests.support.waiting import eventually

TAKE, ENTER, RECORD = b"AS skipped", b"agent_commit_v2", b"last_tick = next_tick"
IN_EITHER_SESSION = pytest.mark.parametrize("session_id", [None, "thread"], ids=["new", "given"])


async def said(url, expected):
    await eventually(lambda: count(url, "helix.agent_sessions WHERE status <> 'completed'") == 0)
    await eventually(lambda: len(user_messages(url)) >= len(expected))
    return user_messages(url) == expected and count(url, "helix.agent_mail WHERE body IS NOT NULL") == 0


async def test_two_replicas_start_one_run_a_tick_through_deploys_and_a_kill(replicas, web, url):
    async def deploy_until(runs):
        async def enough():
            await web.schedule("digest", "echo", "go", cron=EVERY_SECOND)
            return count(url, "helix.agent_runs") >= runs

        await eventually(enough, interval=0.1)

    first, _ = await asyncio.gather(*(replicas.start(app, url, only=["echo"]) for _ in range(2)))
    await deploy_until(4)
    first.kill()
    await deploy_until(8)
    await web.unschedule("digest")

    keys = column(url, "SELECT idempotency_key FROM helix.agent_runs ORDER BY started_at")
    ticks = [datetime.fromisoformat(key.split(":", 2)[2]) for key in keys]
    assert all(later - earlier >= timedelta(seconds=1) for earlier, later in pairwise(ticks))


@IN_EITHER_SESSION
@pytest.mark.parametrize(
    ("fault", "statement"),
    [("drop_reply", TAKE), ("cut", ENTER), ("drop_reply", ENTER), ("cut", RECORD), ("drop_reply", RECORD)],
)
async def test_a_replica_killed_at_any_point_of_a_tick_leaves_one_turn(
    replicas, proxy, web, url, session_id, fault, statement
):
    await web.schedule("digest", "echo", "go", cron=NOT_SOON, session_id=session_id)
    doomed = await replicas.start(app, proxy.url, only=["echo"])
    getattr(proxy, fault)(statement, on_fire=doomed.kill)
    due = fall_due(url, "digest")
    await doomed.exited()
    await replicas.start(app, url, only=["echo"])

    schedule = await moved_past(web, "digest", due)
    assert await said(url, ["go"])
    assert [schedule.last_session_id] == column(url, "SELECT id FROM helix.agent_sessions")


async def test_a_deploy_that_changes_a_schedule_does_not_repeat_a_tick_cut_short(replicas, proxy, web, url):
    await web.schedule("digest", "echo", "old", cron=NOT_SOON, user_id="ann")
    doomed = await replicas.start(app, proxy.url, only=["echo"])
    proxy.cut(RECORD, on_fire=doomed.kill)
    due = fall_due(url, "digest")
    await doomed.exited()
    await web.schedule("digest", "echo", "new", cron="0 6 29 2 mon#5", user_id="bob")
    await replicas.start(app, url, only=["echo"])

    schedule = await moved_past(web, "digest", due)
    assert (schedule.last_tick, schedule.last_error, schedule.next_tick.hour) == (due, None, 6)
    assert await said(url, ["old"])


async def test_a_tick_cut_short_by_an_outage_does_not_stand_for_those_missed_in_it(
    replicas, proxy, web, url, sql
):
    await web.schedule("digest", "echo", "go", cron="0 0 29 2 *")
    doomed = await replicas.start(app, proxy.url, only=["echo"])
    unrecorded = proxy.delay(RECORD)
    fall_due(url, "digest", "40 years")
    await unrecorded.wait_async()
    assert await said(url, ["go"])
    doomed.kill()
    await doomed.exited()
    sql("UPDATE helix.agent_schedules SET taken_at = next_tick")  # So the outage has lasted since then.
    await replicas.start(app, url, only=["echo"])

    assert await said(url, ["go", "go"])


@IN_EITHER_SESSION
@pytest.mark.parametrize("statement", [ENTER, RECORD])
async def test_a_frozen_replica_that_wakes_repeats_nothing(replicas, proxy, web, url, session_id, statement):
    await web.schedule("digest", "echo", "go", cron=NOT_SOON, session_id=session_id)
    sleeper = await replicas.start(app, proxy.url, only=["echo"])
    late = proxy.delay(statement, on_fire=sleeper.freeze)
    due = fall_due(url, "digest")
    await late.wait_async()
    await replicas.start(app, url, only=["echo"])
    await moved_past(web, "digest", due)
    assert await said(url, ["go"])
    second = await moved_past(web, "digest", fall_due(url, "digest"))

    await late.release_async()
    recorded = proxy.drop_reply(RECORD) if statement == ENTER else None
    sleeper.thaw()
    if recorded:
        await recorded.wait_async()
    await sleeper.drain()
    assert await said(url, ["go", "go"])
    assert await listed(web, "digest") == second


async def test_a_tick_that_falls_in_a_database_outage_starts_once_it_is_over(serve, proxy, web, url):
    await web.schedule("digest", "echo", "go", cron=NOT_SOON)
    await serve(echo(), url=proxy.url, failover_after=2)
    outage = proxy.cut(ENTER, times=None)
    due = fall_due(url, "digest")
    await eventually(lambda: outage.fired > 5)  # More than one entry's attempts.
    outage.disarm()

    assert (await moved_past(web, "digest", due)).last_error is None
    assert await said(url, ["go"])


async def test_ticks_run_beside_a_hosts_dbos_and_leave_its_schedules_alone(replicas, web, url):
    await replicas.start(app_with_own_dbos, url, version="shop-7", only=["echo"])
    await web.schedule("digest", "echo", "go", cron=EVERY_SECOND)

    await eventually(
        lambda: count(url, "dbos.workflow_status WHERE name = 'helix.run' AND status = 'SUCCESS'") >= 2
    )
    assert count(url, "dbos.workflow_schedules") == 0
