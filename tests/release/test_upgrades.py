"""What one release leaves behind, in any state, the other goes on with."""

import asyncio

import psycopg
import pytest

from helix_dbos import Helix, migrate
from tests.release.fleet import NEW, OLD
from tests.support.agents import history, tool_rows
from tests.support.waiting import eventually

HANGING = {
    "mid-reply": "lookup talk!",
    "mid-tool": "charge notify!",
    "mid-repeatable-tool": "notify lookup!",
    "child-running": "clerk:lookup!",
}
SLOTS = len(HANGING)
# The first release takes as many again from its queue, to wait for its slots, and the last stays on that queue.
QUEUED = [f"queued-{number}" for number in range(SLOTS + 1)]


async def fill(fleet, release):
    """Start a process of this release, and have it put sessions in every state."""
    process = await fleet.start(release, max_concurrent_runs=SLOTS)
    await fleet.turn(process, "finished", "lookup+notify charge")
    await fleet.turn(process, "failed", "charge stumble", ends="failed")
    await fleet.turn(process, "paused", "charge+mail", ends="paused")
    await fleet.turn(process, "child-paused", "clerk:mail", ends="paused")
    await fleet.hang(process, "interrupted", "notify talk!")
    await process.interrupt("interrupted")
    assert await process.result("interrupted") == "interrupted"
    await fleet.turn(process, "companion", "spawn:lookup!")
    await fleet.ledger.wait("reached", tag="companion")
    for name, steps in HANGING.items():
        await fleet.hang(process, name, steps)
    await fleet.hang(process, "batch-running", "lookup!", agent="batch")
    await fleet.send(process, "batch-queued", "notify", agent="batch")
    for name in QUEUED:
        await fleet.send(process, name, "notify")
    await eventually(lambda: fleet.on_dbos_queue("batch-queued"))
    if release == OLD:
        await eventually(lambda: sum(fleet.column(name, "owner IS NULL") for name in QUEUED) == 1)
        assert any(map(fleet.on_dbos_queue, QUEUED))
    await fleet.reach("queued", *QUEUED)
    return process


async def go_on(fleet, process, *, killed):
    """Finish all that `fill` began, and give each session one more turn."""
    await fleet.approve(process, "paused")
    await fleet.approve(process, "child-paused")
    await process.retry("failed")
    await process.resume("interrupted")
    await fleet.reach("completed", *fleet.promises, *fleet.children("companion"))
    for name in fleet.promises:
        await fleet.send(process, name, "lookup", agent="batch" if name.startswith("batch") else "desk")
    await fleet.reach("completed", *fleet.promises)

    assert await fleet.problems() == []
    async with Helix(fleet.url, worker=False) as helix:
        rows = [row for name in fleet.promises for row in await tool_rows(helix, name)]
        unknown = [row.metadata["helixSynthetic"]["kind"] for row in rows if row.tool_result.failed]
        assert unknown == (["outcome_unknown"] if killed else [])
        notices = [each for each in await history(helix, "companion") if each.metadata.get("helixHidden")]
        assert [notice.text.partition(".")[0] for notice in notices] == ["Sub-agent 'companion' completed"]
    assert [len(fleet.children(name)) for name in ("child-paused", "child-running")] == [1, 1]
    assert [len(fleet.models_asked(name)) for name in ("mid-tool", "mid-reply")] == [3, 2 + killed]
    assert fleet.ledger.count("ran", session=fleet.children("child-paused")[0], tool="mail") == 1


async def test_this_release_goes_on_with_all_that_the_first_left_when_it_was_killed(unmigrated_fleet):
    fleet = unmigrated_fleet
    old = await fill(fleet, OLD)
    await old.kill()
    assert migrate(fleet.url)
    await go_on(fleet, await fleet.start(NEW), killed=True)


async def test_the_first_release_finishes_its_runs_across_a_migration(unmigrated_fleet):
    fleet = unmigrated_fleet
    old = await fill(fleet, OLD)
    assert await asyncio.to_thread(migrate, fleet.url)
    new = await fleet.start(NEW)
    fleet.ledger.record("go")
    await go_on(fleet, new, killed=False)
    assert {pid for name in HANGING for pid in fleet.models_asked(name)} == {old.pid}


async def test_after_a_rollback_the_first_release_goes_on_with_all_that_this_one_left(fleet):
    new = await fill(fleet, NEW)
    await new.kill()
    await go_on(fleet, await fleet.start(OLD), killed=True)


async def test_a_migration_under_load_fails_no_run_and_no_call(unmigrated_fleet):
    fleet = unmigrated_fleet
    old, web = await asyncio.gather(fleet.start(OLD), fleet.start(OLD, worker=False))
    migrated = asyncio.Event()

    async def converse(name):
        while not migrated.is_set():
            await fleet.turn(web if name < "d" else old, name, "lookup+notify charge")
        await fleet.turn(old, name, "charge")

    async with asyncio.TaskGroup() as callers:
        for name in "abcdef":
            callers.create_task(converse(name))
        await fleet.ledger.wait("ran", times=20)
        assert await asyncio.to_thread(migrate, fleet.url)
        migrated.set()
    assert await fleet.problems() == []


@pytest.mark.parametrize("tables", [("runs", "sessions"), ("sessions", "runs")], ids="-then-".join)
async def test_a_migration_waits_for_an_open_transaction_and_blocks_nobody_meanwhile(
    unmigrated_fleet, tables
):
    fleet = unmigrated_fleet
    old = await fleet.start(OLD)
    waiters = (
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
    )
    with psycopg.connect(fleet.url) as transaction:
        transaction.execute(f"SELECT FROM helix.agent_{tables[0]}")
        migration = asyncio.create_task(asyncio.to_thread(migrate, fleet.url))
        await eventually(lambda: fleet.sql(waiters))
        await fleet.turn(old, "meanwhile", "charge")
        transaction.execute(f"SELECT FROM helix.agent_{tables[1]}")
        assert not migration.done()
    assert await migration
