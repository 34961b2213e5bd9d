"""Schedules beside the first release, which knows nothing of them."""

import asyncio

import pytest

from tests.release.fleet import NEW, OLD
from tests.support.operating import count
from tests.support.schedules import EVERY_SECOND
from tests.support.waiting import eventually


@pytest.mark.parametrize("host_version", [None, "office-1"], ids=["our-dbos", "a-hosts-dbos"])
async def test_ticks_run_beside_the_first_release(fleet, host_version):
    old, new = [await fleet.start(release, host_version=host_version) for release in (OLD, NEW)]
    await new.schedule("fresh", "desk", "fresh lookup", cron=EVERY_SECOND)
    await new.schedule("threaded", "desk", "threaded lookup", cron=EVERY_SECOND, session_id="thread")

    def completed(which):
        runs = "helix.agent_runs r JOIN helix.agent_sessions s ON s.key = r.session"
        return count(fleet.url, f"{runs} WHERE r.status = 'completed' AND {which}")

    await eventually(lambda: min(completed("s.id = 'thread'"), completed("s.id <> 'thread'")) >= 3)
    await asyncio.gather(new.unschedule("fresh"), new.unschedule("threaded"))
    assert count(fleet.url, "helix.agent_runs WHERE status <> 'completed'") == 0

    [(ticked,)] = fleet.sql("SELECT id FROM helix.agent_sessions WHERE id <> 'thread' ORDER BY key LIMIT 1")
    await fleet.turn(old, ticked, "lookup")
