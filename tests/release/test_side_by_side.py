"""Both releases at once: a session that uses nothing new moves freely between them."""

import asyncio
import json
import sys

import pytest

from helix_dbos import Helix
from helix_dbos.session.window import facts_of
from tests.faults.audit import Promises
from tests.release.first_release import run
from tests.release.fleet import NEW, OLD
from tests.support.agents import agent_calling, history, tool_rows
from tests.support.waiting import eventually

BOTH_WAYS = pytest.mark.parametrize("releases", [(OLD, NEW), (NEW, OLD)], ids="-then-".join)


async def index_is_right(fleet, session_id):
    async with Helix(fleet.url, worker=False) as helix:
        messages = await history(helix, session_id)
    expected = {(at, *fact) for at, each in enumerate(messages) for fact in facts_of(session_id, each)}
    key = fleet.column(session_id, "key")
    return (
        set(fleet.sql("SELECT position, kind, name FROM helix.agent_facts WHERE session = %s", key))
        == expected
    )


async def test_turns_alternate_and_this_release_rebuilds_the_index_that_the_first_outdates(fleet):
    old, new = await asyncio.gather(fleet.start(OLD), fleet.start(NEW))
    for steps in ("lookup+notify", "spawn:notify", "clerk:charge", "charge lookup"):
        for process in (old, new):
            tag = await fleet.turn(process, "s", steps)
            assert set(fleet.models_asked(tag)) == {process.pid}
            complete = fleet.column("s", "indexed_version = version IS TRUE")
            assert complete == await index_is_right(fleet, "s") == (process is new)

    await fleet.turn(new, "s", "lookup stumble", ends="failed")
    await old.retry("s")
    assert await old.result("s") == "completed"
    await fleet.turn(old, "s", "mail", ends="paused")
    await fleet.approve(new, "s")  # An answer reads only the current turn, which it finds by the index.
    assert await new.result("s") == "completed"
    assert await index_is_right(fleet, "s")
    assert await fleet.problems() == []
    async with Helix(fleet.url, worker=False) as helix:
        assert sum("helixCompanion" in each.metadata for each in await history(helix, "s")) == 2


@BOTH_WAYS
async def test_one_release_answers_stops_retries_and_forks_the_others_runs(fleet, releases):
    runner, other = await asyncio.gather(*map(fleet.start, releases))

    for name, steps in {"approved": "charge+mail", "approved-child": "clerk:mail"}.items():
        await fleet.turn(runner, name, steps, ends="paused")
        await fleet.approve(other, name)
    await fleet.turn(runner, "half-answered", "ask+mail", ends="paused")
    await runner.submit_tool_result("half-answered", fleet.pending("half-answered")[0], result="Oslo")
    await fleet.approve(other, "half-answered")
    await fleet.turn(runner, "overtaken", "clerk:mail", ends="paused")
    await fleet.turn(other, "overtaken", "notify")
    await fleet.reach("interrupted", *fleet.children("overtaken"))

    for name, steps in {"replying": "charge talk!", "delegating": "clerk:lookup!"}.items():
        for stop, status, again in (("interrupt", "interrupted", "resume"), ("abort", "failed", "retry")):
            session_id = f"{stop}-{name}"
            await fleet.hang(runner, session_id, steps)
            await getattr(other, stop)(session_id)
            await fleet.reach(status, session_id, *fleet.children(session_id))
            await getattr(other, again)(session_id)
    await fleet.turn(runner, "stopped-in-a-pause", "clerk:mail", ends="paused")
    await other.interrupt("stopped-in-a-pause")
    await fleet.reach("interrupted", "stopped-in-a-pause", *fleet.children("stopped-in-a-pause"))
    await runner.resume("stopped-in-a-pause")
    await fleet.turn(runner, "failed", "charge stumble", ends="failed")
    await other.retry("failed")

    await fleet.turn(runner, "source", "charge lookup")
    async with Helix(fleet.url, worker=False) as helix:
        source, last = await helix.snapshot("source"), (await helix.checkpoints("source")).items[-1]
        assert await other.fork("source", last.id, new_session_id="fork") == "fork"
        assert [each.id for each in await history(helix, "fork")] == [each.id for each in source.messages]
    fleet.promises["fork"] = Promises("fork", inherited=len(source.messages), inherited_state=source.state)
    await fleet.turn(runner, "fork", "charge")

    await fleet.reach("completed", *fleet.promises)
    assert await fleet.problems() == []
    assert fleet.ledger.count("ran", tool="mail") == 3


@BOTH_WAYS
async def test_a_queues_limit_holds_across_releases(fleet, releases):
    first = await fleet.start(releases[0])
    await fleet.hang(first, "running", "lookup!", agent="batch")
    second = await fleet.start(releases[1])
    waiting = [f"waiting-{number}" for number in range(4)]
    for name, process in zip(waiting, (first, second) * 2, strict=True):
        await fleet.send(process, name, "notify", agent="batch")
    await eventually(lambda: all(map(fleet.on_dbos_queue, waiting)))
    await fleet.turn(second, "chat", "notify")
    fleet.ledger.record("go")
    await fleet.reach("completed", *fleet.promises)

    order = [event["tag"] for event in fleet.ledger.events("asked") if event["tag"] != "chat"]
    assert order[::2] == order[1::2]  # Each run's two requests are next to each other.
    assert await fleet.problems() == []


async def test_each_release_is_killed_in_turn_and_the_other_finishes_its_runs(fleet):
    steps = {
        "reply": "charge talk!",
        "tool": "lookup notify!",
        "transaction": "notify charge!",
        "child": "clerk:lookup!",
        "companion": "spawn:lookup!",
        "batch": "notify lookup!",
    }
    survivor = await fleet.start(OLD)
    for release in (NEW, OLD):
        victim, tags = survivor, {}
        for name in steps:
            tags[name] = await fleet.hang(
                victim, name, steps[name], agent="batch" if name == "batch" else "desk"
            )
        survivor = await fleet.start(release)
        await fleet.reach("completed", "companion")
        await victim.kill()
        await fleet.reach("completed", *steps, *fleet.children("companion"))
        assert all(survivor.pid in fleet.models_asked(tag) for tag in tags.values())

    assert await fleet.problems() == []
    async with Helix(fleet.url, worker=False) as helix:
        failed = [name for name in steps for row in await tool_rows(helix, name) if row.tool_result.failed]
    assert failed == ["tool", "tool"]
    assert len(fleet.children("child")) == len(fleet.children("companion")) == 2


async def test_a_request_that_a_kill_cuts_off_is_in_the_ledger_whichever_release_notices(fleet):
    new = await fleet.start(NEW)
    await fleet.hang(new, "s", "talk!")
    await new.kill()
    await fleet.start(OLD)
    await fleet.reach("completed", "s")
    assert fleet.sql("SELECT estimated FROM helix.agent_ledger") == [(True,)]


_PRINT_RESULTS = """
import asyncio, json, sys, helix_dbos

async def main():
    async with helix_dbos.Helix(sys.argv[1], worker=False) as helix:
        results = [chunk.result async for chunk in helix.stream("s") if chunk.type == "tool_end"]
    print(json.dumps([helix_dbos.__file__, results]))

asyncio.run(main())
"""


async def test_the_first_release_streams_a_result_that_is_stored_only_in_its_message(
    fleet, first_release_site
):
    async def fetch() -> str:
        return "é" * 500

    async with Helix(fleet.url, agents=[agent_calling("fetch", tools=[fetch])]) as helix:
        await helix.run("agent", "go", session_id="s")
    assert fleet.sql("SELECT count(excerpt) FROM helix.agent_chunk_rows") == [(1,)]
    printed = run(sys.executable, "-c", _PRINT_RESULTS, fleet.url, cwd=first_release_site)
    assert json.loads(printed) == [str(first_release_site / "helix_dbos" / "__init__.py"), ["é" * 500]]
