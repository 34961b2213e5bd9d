"""What must happen within a second needs no slower loop. A loaded machine cannot time it, so those are stalled."""

from datetime import timedelta

import pytest

from helix_dbos.runtime.tasks import Background
from tests.support.desks import Desk
from tests.support.waiting import PATIENCE

HOUR = 3600


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
async def helix(serve, desk, monkeypatch):
    repeat = Background.repeat

    def only_if_quick(self, what, work, seconds, *rest):
        return repeat(self, what, work, seconds if seconds <= 0.5 else HOUR, *rest)

    monkeypatch.setattr(Background, "repeat", only_if_quick)
    return await serve(desk.agent, failover_after=HOUR)


@pytest.mark.parametrize("doing", ["think", "work"])
@pytest.mark.parametrize(("verb", "status"), [("interrupt", "interrupted"), ("abort", "failed")])
async def test_a_stop_from_another_replica_waits_for_no_slow_loop(web, helix, desk, doing, verb, status):
    run = await desk.busy(helix, doing)
    await getattr(web, verb)("s")
    assert (await run.result(PATIENCE)).status == status


async def test_a_timer_waits_for_no_slow_loop(web, helix):
    sent = await web.send("desk", "wake", session_id="s", at=timedelta(seconds=0.5))
    assert (await sent.result(PATIENCE)).text == "re: wake"
