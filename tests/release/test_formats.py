"""A session in a newer format is left, whole and without delay, to a release that knows it."""

import asyncio
import json

import pytest

from helix_dbos import CorruptRowError, Helix
from tests.release.fleet import NEW, OLD
from tests.support.waiting import eventually

MORE_PROGRESS, MORE_USAGE = {"mailbox": {"read": 3}}, {"reasoningTokens": 7}
OUTGROWN = pytest.mark.parametrize(("release", "newer"), [(OLD, 2), (NEW, 3)])


def raise_format(fleet, newer, *session_ids):
    """Do what a later feature would."""
    fleet.sql(
        "UPDATE helix.agent_sessions SET format = %s, more_progress = %s, more_usage = %s WHERE id = ANY (%s)",
        *(newer, json.dumps(MORE_PROGRESS), json.dumps(MORE_USAGE), list(session_ids)),
    )


def pass_deadline(fleet, session_id):
    key = fleet.column(session_id, "key")
    fleet.sql("UPDATE helix.agent_pending SET expires_at = now() WHERE session = %s", key)
    fleet.sql("UPDATE helix.agent_sessions SET due_at = now() WHERE key = %s", key)


def columns(fleet, expression, session_ids):
    return {name: fleet.column(name, expression) for name in session_ids}


async def sweeps(fleet, process):
    """Wait until a process has taken up work that came due after all else, from a row and from its DBOS queue."""
    name = f"control-{len(fleet.promises)}"
    await fleet.turn(process, name, "hurry", ends="paused")
    pass_deadline(fleet, name)
    await fleet.send(process, f"{name}-batch", agent="batch")
    await fleet.reach("completed", name, f"{name}-batch")


async def run_with_this_release(fleet, raised, ends):
    """Let this release go on with raised sessions. It stands in for a later one if their format is 3."""
    fleet.sql("UPDATE helix.agent_sessions SET format = 2 WHERE format = 3")
    new = await fleet.start(NEW)
    for name, status in ends.items():
        await fleet.reach(status, name)
    assert columns(fleet, "more_progress", raised) == dict.fromkeys(raised, MORE_PROGRESS)
    assert columns(fleet, "more_usage", raised) == dict.fromkeys(raised, MORE_USAGE)
    return new


@OUTGROWN
async def test_a_session_that_waits_in_any_way_is_left_alone(fleet, release, newer):
    doomed, web = await asyncio.gather(fleet.start(release), fleet.start(release, worker=False))
    await fleet.turn(doomed, "deadline", "hurry", ends="paused")
    await fleet.turn(doomed, "stopped", "mail", ends="paused")
    await fleet.turn(doomed, "parent", "clerk:mail", ends="paused")
    await fleet.hang(doomed, "orphan", "charge lookup!")
    await fleet.hang(doomed, "orphaned-parent", "clerk:lookup!")
    await fleet.hang(doomed, "ahead", "lookup!", agent="batch")
    await fleet.send(doomed, "on-the-queue", "notify", agent="batch")
    await eventually(lambda: fleet.on_dbos_queue("on-the-queue"))
    await doomed.kill()
    await fleet.send(web, "queued", "notify")
    await fleet.send(web, "queued-and-stopped", "notify")

    # The dead process is said to have known the format, so that its runs stay its own until its lease lapses.
    fleet.sql("UPDATE helix.agent_replicas SET format = %s", newer)
    raised = ["deadline", "stopped", "orphan", "on-the-queue", "queued", "queued-and-stopped"]
    raised += [*fleet.children("parent"), *fleet.children("orphaned-parent")]
    raise_format(fleet, newer, *raised)
    guarded = [*raised, "parent", "orphaned-parent"]
    assert columns(fleet, "format", guarded) == dict.fromkeys(guarded, newer)
    written = """ARRAY[version, (SELECT max(last_sequence) FROM helix.agent_chunks WHERE session = s.key),
        (SELECT sum(claims) FROM helix.agent_runs WHERE session = s.key)]"""
    before = columns(fleet, written, guarded)
    pass_deadline(fleet, "deadline")
    await web.interrupt("stopped")
    await web.abort("queued-and-stopped")

    behind = await fleet.start(release)
    await fleet.reach("completed", "ahead")
    await fleet.reach("queued", "orphan", "orphaned-parent")
    await sweeps(fleet, behind)
    epochs = columns(fleet, "epoch", guarded)
    assert not fleet.on_dbos_queue("on-the-queue")
    await sweeps(fleet, behind)
    assert columns(fleet, "epoch", guarded) == epochs
    assert max(epochs.values()) == 2
    assert columns(fleet, written, guarded) == before

    ends = dict.fromkeys(["deadline", "orphan", "orphaned-parent", "on-the-queue", "queued"], "completed")
    ends |= {"stopped": "interrupted", "queued-and-stopped": "failed"}
    new = await run_with_this_release(fleet, raised, ends)
    await fleet.approve(new, "parent")
    await fleet.reach("completed", "parent")
    assert await fleet.problems() == []


@OUTGROWN
async def test_a_run_is_taken_from_a_live_replica_when_its_session_outgrows_it(fleet, release, newer):
    behind = await fleet.start(release, max_concurrent_runs=3)
    steps = {"replying": "charge talk!", "in-a-tool": "notify lookup!", "parent": "clerk:lookup!"}
    for name in steps:
        await fleet.hang(behind, name, steps[name])
    await fleet.send(behind, "waiting", "notify")
    if release == OLD:  # It owns a run that waits for one of its slots.
        await eventually(lambda: fleet.column("waiting", "owner"))
    raised = ["replying", "in-a-tool", "waiting", *fleet.children("parent")]
    raise_format(fleet, newer, *raised)
    guarded = [*raised, "parent"]
    versions = columns(fleet, "version", guarded)

    await sweeps(fleet, behind)  # This needs a slot, so the replica has let its runs go.
    assert columns(fleet, "version", guarded) == versions
    await run_with_this_release(fleet, raised, dict.fromkeys(guarded, "completed"))
    assert await fleet.problems() == []


@OUTGROWN
async def test_a_request_to_a_release_that_is_behind_is_refused_and_says_to_upgrade(fleet, release, newer):
    behind = await fleet.start(release)
    await fleet.turn(behind, "finished", "lookup")
    await fleet.turn(behind, "failed", "stumble", ends="failed")
    await fleet.turn(behind, "paused", "mail", ends="paused")
    raise_format(fleet, newer, *fleet.promises)
    versions = columns(fleet, "version", fleet.promises)
    checkpoint = fleet.column(
        "finished", "(SELECT max(id::text) FROM helix.agent_checkpoints WHERE session = s.key)"
    )

    for verb, *arguments in (
        ("start", "desk", "hello"),
        ("resume", "finished", "hello"),
        ("retry", "failed"),
        ("approve", "paused", *fleet.pending("paused")),
        ("fork", "finished", checkpoint),
    ):
        options = {"session_id": "finished"} if verb == "start" else {}
        with pytest.raises(CorruptRowError, match=r"(?i)upgrade helix-dbos"):
            await getattr(behind, verb)(*arguments, **options)
    assert columns(fleet, "version", fleet.promises) == versions


async def test_a_dbos_queue_that_both_releases_serve_gives_a_newer_session_only_to_this_one(fleet):
    await fleet.start(OLD, host_version="pinned")
    new = await fleet.start(NEW, host_version="pinned")
    await fleet.hang(new, "ahead", "lookup!", agent="batch")
    names = ["first", "second"]
    for name in names:
        await fleet.send(new, name, "notify", agent="batch")
    queued = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'ENQUEUED'"
    await eventually(lambda: fleet.sql(queued) == [(2,)])
    raise_format(fleet, 2, *names)
    fleet.ledger.record("go")
    await fleet.reach("completed", *fleet.promises)
    assert [fleet.models_asked(name) for name in names] == [[new.pid] * 2] * 2
    assert await fleet.problems() == []


async def test_this_release_keeps_unknown_keys_through_every_verb_and_a_fork_keeps_the_format(fleet):
    old, new = await asyncio.gather(fleet.start(OLD), fleet.start(NEW))
    await fleet.turn(old, "s", "lookup")
    raise_format(fleet, 2, "s")

    await fleet.turn(new, "s", "charge+notify clerk:mail", ends="paused")
    await fleet.approve(new, "s")
    assert await new.result("s") == "completed"
    await fleet.turn(new, "s", "lookup stumble", ends="failed")
    await new.retry("s")
    assert await new.result("s") == "completed"
    await fleet.hang(new, "s", "talk!")
    await old.interrupt("s")
    assert await old.result("s") == "interrupted"
    await new.resume("s")
    assert await new.result("s") == "completed"
    assert columns(fleet, "json_build_array(format, more_progress, more_usage)", "s") == {
        "s": [2, MORE_PROGRESS, MORE_USAGE]
    }
    assert await fleet.problems() == []

    async with Helix(fleet.url, worker=False) as helix:
        await helix.fork("s", (await helix.checkpoints("s")).items[-1].id, new_session_id="fork")
    assert fleet.column("fork", "format") == 2
