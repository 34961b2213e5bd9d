"""Mail, signals and `on_result`, beside a release that knows none of them."""

import asyncio

import pytest

from helix_dbos import HelixError
from tests.release.fleet import NEW, OLD
from tests.release.test_formats import sweeps


def runs_of(fleet, session_id):
    """Each run's status, and how often a process took it up."""
    runs = "SELECT status, claims FROM helix.agent_runs WHERE session = %s ORDER BY start_version"
    return fleet.sql(runs, fleet.column(session_id, "key"))


async def test_mail_leaves_the_first_releases_run_alone_and_is_answered_after_it(fleet):
    old, new = await asyncio.gather(fleet.start(OLD), fleet.start(NEW))
    steps = {"tool": "notify! charge", "reply": "charge talk!", "child": "clerk:lookup!"}
    late = []
    for name in steps:
        await fleet.hang(old, name, steps[name])
        late += [await fleet.mail(new, name), await fleet.mail(new, name, "notify", mode="queue")]
    results = asyncio.gather(*(old.result(name) for name in steps))
    await sweeps(fleet, old)
    fleet.ledger.record("go")
    assert await results == ["completed"] * 3
    await fleet.rest()

    for name in steps:
        assert runs_of(fleet, name) == [("completed", 1), ("completed", 1)]
        assert set(fleet.models_asked(name)) == {old.pid}
    assert {pid for tag in late for pid in fleet.models_asked(tag)} == {new.pid}
    assert await fleet.problems() == []


async def test_a_session_with_mail_or_a_wait_is_kept_from_the_first_release(fleet):
    doomed, new = await asyncio.gather(fleet.start(OLD), fleet.start(NEW, reports=True))
    await fleet.turn(new, "waiting", "wait", ends="paused")
    await new.replica.drain()
    web = await fleet.start(NEW, worker=False)
    await fleet.turn(doomed, "idle")
    await fleet.turn(doomed, "paused", "mail", ends="paused")
    await fleet.hang(doomed, "stopped", "lookup!")
    await fleet.hang(doomed, "orphan", "lookup!")
    names = ["idle", "paused", "stopped", "orphan"]
    tags = [await fleet.mail(web, name) for name in names]
    await web.interrupt("stopped")
    await fleet.reach("interrupted", "stopped")
    await doomed.kill()
    [(key,)] = fleet.sql("SELECT signal_key FROM helix.agent_pending WHERE signal_key IS NOT NULL")
    await web.signal(key, key)

    old = await fleet.start(OLD)
    await fleet.reach("queued", "idle", "orphan", "waiting")
    await sweeps(fleet, old)
    for name in ("paused", "stopped"):
        with pytest.raises(HelixError, match="format"):
            await old.start("desk", "overtaking", session_id=name)
    assert not {"waiting", *names, *tags} & {e["tag"] for e in fleet.ledger.events("asked", pid=old.pid)}

    new = await fleet.start(NEW, reports=True)
    await fleet.approve(new, "paused")
    await new.resume("stopped")
    await fleet.rest()
    await fleet.reach("completed", *fleet.promises)
    assert await fleet.problems() == []


async def test_a_run_that_the_first_release_ends_owes_its_result(fleet):
    old, new = await asyncio.gather(fleet.start(OLD), fleet.start(NEW, reports=True))
    await new.replica.drain()
    await fleet.turn(old, "s", "charge clerk:notify")
    await fleet.turn(old, "s", "stumble", ends="failed")
    await fleet.turn(old, "s", "mail", ends="paused")
    await old.interrupt("s")
    await fleet.reach("interrupted", "s")

    await fleet.start(NEW, reports=True)
    fleet.promises["s"].reported = True
    await fleet.rest()
    reported = fleet.sql("SELECT session, status FROM reports ORDER BY number")
    assert reported == [("s", status) for status in ("completed", "failed", "paused", "interrupted")]
    assert await fleet.problems() == []
