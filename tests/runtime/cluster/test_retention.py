import asyncio
from datetime import timedelta

import psycopg
import pytest

from helix_dbos import Helix, InvalidInputError, QueueLimits, StreamTruncatedError, tool
from helix_dbos.runtime.cluster.retention import Expired, Pruned
from helix_dbos.testing import Call
from tests.support.agents import agent_calling, all_chunks, history, streamed_text
from tests.support.operating import Gate, column, count, echo, sql
from tests.support.waiting import eventually

NOW = timedelta()
WEEK = timedelta(days=7)


@tool(requires_approval=True)
def refund() -> str:
    """Refund."""
    return "refunded"


helper = echo("helper")
parent = agent_calling(Call("helper", {"message": "hi"}), name="parent", tools=[helper.as_tool()])
asker = agent_calling("refund", name="asker", tools=[refund])


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
async def helix(helix_database_url, gate):
    async with Helix(
        helix_database_url, agents=[echo(), parent, asker, gate.agent], drain_timeout=0
    ) as helix:
        yield helix


async def workflows_ended(url, running=0):
    await eventually(lambda: count(url, "helix.workflow_status WHERE status = 'PENDING'") == running)


def ids(url):
    return sorted(column(url, "SELECT id FROM helix.agent_sessions WHERE parent IS NULL"))


async def test_old_chunks_expire_and_the_history_and_later_runs_stay(helix, helix_database_url):
    first = await helix.run("echo", "one", session_id="s")
    floor = (await helix.snapshot("s")).stream_sequence
    await helix.run("echo", "two", session_id="s")
    sql(
        helix_database_url,
        "UPDATE helix.agent_runs SET ended_at = now() - %s WHERE id = %s",
        WEEK,
        first.run_id,
    )

    assert await helix._runtime.retention.expire() == Expired(runs=1, voids=0, workflows=0)

    with pytest.raises(StreamTruncatedError) as refusal:
        await all_chunks(helix, "s")
    assert refusal.value.floor == floor
    assert column(helix_database_url, "SELECT min(first_sequence) FROM helix.agent_chunks") == [floor + 1]
    assert streamed_text([chunk async for chunk in helix.stream("s")], "s") == "echo two"
    assert (await helix.result("s", run_id=first.run_id)).text == "echo one"
    assert (await helix.run("echo", "three", session_id="s")).text == "echo three"
    assert len(await history(helix, "s")) == 6


async def test_an_idempotency_key_outlives_its_runs_chunks_and_workflow(helix, web, url):
    first = await helix.run("echo", "one", session_id="s", idempotency_key="k")
    await workflows_ended(url)
    await helix._runtime.retention.expire(NOW)
    assert count(url, "helix.agent_chunks") == count(url, "helix.workflow_status") == 0
    assert await web.run("echo", "one", session_id="s", idempotency_key="k") == first


async def test_by_default_an_old_workflow_and_an_old_signal_expire_and_new_ones_stay(helix, url):
    runs = {name: (await helix.run("echo", name)).run_id for name in ("old", "new")}
    for key in runs:
        await helix.signal(key)
    await workflows_ended(url)
    earlier = "created_at = created_at - %s, updated_at = updated_at - %s, completed_at = completed_at - %s"
    week = WEEK // timedelta(milliseconds=1)
    sql(url, f"UPDATE helix.workflow_status SET {earlier} WHERE workflow_uuid ~ %s", *[week] * 3, runs["old"])
    sql(url, "UPDATE helix.agent_signals SET created_at = created_at - %s WHERE key = 'old'", WEEK)
    await helix._runtime.retention.expire()
    [kept] = column(url, "SELECT workflow_uuid FROM helix.workflow_status")
    assert runs["new"] in kept
    assert [await helix.signal(key) for key in runs] == [True, False]


async def test_passes_on_two_replicas_share_the_work_and_spare_a_live_run(helix, helix_database_url, gate):
    live = await helix.start(gate.agent, "go")
    await asyncio.gather(*(helix.run("echo", "hi") for _ in range(120)))
    await workflows_ended(helix_database_url, running=1)

    async with Helix(helix_database_url, worker=False) as other:
        passes = await asyncio.gather(
            helix._runtime.retention.expire(NOW), other._runtime.retention.expire(NOW)
        )

    assert sum(done.runs for done in passes) == 120
    assert column(helix_database_url, "SELECT status FROM helix.workflow_status") == ["PENDING"]
    assert column(helix_database_url, "SELECT count(DISTINCT session) FROM helix.agent_chunks") == [1]
    gate.open()
    assert streamed_text([chunk async for chunk in live.stream()], live.session_id) == "done"


async def test_expiry_passes_over_a_locked_session_and_takes_it_later(helix, helix_database_url):
    await helix.run("echo", "hi")
    with psycopg.connect(helix_database_url) as rival:
        rival.execute("SELECT FROM helix.agent_sessions FOR NO KEY UPDATE")
        assert (await helix._runtime.retention.expire(NOW)).runs == 0
    assert (await helix._runtime.retention.expire(NOW)).runs == 1


async def test_a_paused_run_can_be_answered_after_its_chunks_expire(helix):
    paused = await helix.run(asker, "go", session_id="s")
    await helix._runtime.retention.expire(NOW)
    await helix.approve("s", paused.pending[0].tool_call_id)
    assert streamed_text([chunk async for chunk in helix.stream("s")], "s") == "done"


async def test_void_checkpoints_are_kept_for_a_day_whatever_the_retention(helix_database_url):
    insert = "INSERT INTO helix.agent_checkpoints (id, kind, created_at) VALUES (gen_random_uuid(), 'void', now() - %s)"
    for hours in (23, 25):
        sql(helix_database_url, insert, timedelta(hours=hours))
    async with Helix(helix_database_url, worker=False, retention=None) as helix:
        assert await helix._runtime.retention.expire() == Expired(0, 1, 0)
        assert await helix._runtime.retention.expire(NOW) == Expired(0, 0, 0)
        assert await helix._runtime.retention.expire(timedelta.max) == Expired(0, 0, 0)


async def test_a_worker_expires_in_the_background(helix_database_url):
    async with Helix(helix_database_url, agents=[parent], retention=NOW) as helix:
        assert (await helix.run(parent, "go")).text == "done"
        for table in ("agent_chunks", "workflow_status", "operation_outputs", "workflow_input"):
            await eventually(lambda table=table: count(helix_database_url, f"helix.{table}") == 0)
    assert count(helix_database_url, "helix.agent_sessions") == 2


async def test_workflows_that_a_rate_limit_still_counts_stay(helix_database_url):
    batch = echo(queue=QueueLimits(max_starts=5, period=3600))
    async with Helix(helix_database_url, agents=[batch]) as helix:
        await helix.run(batch, "hi")
        await workflows_ended(helix_database_url)
        assert await helix._runtime.retention.expire(NOW) == Expired(runs=1, voids=0, workflows=0)


async def test_prune_takes_whole_finished_trees_and_nothing_running_paused_or_new(
    helix, helix_database_url, gate
):
    await helix.run(parent, "go", session_id="tree")
    await asyncio.gather(*(helix.run("echo", "hi") for _ in range(30)))
    await helix.run(asker, "go", session_id="paused")
    await helix.start(gate.agent, "go", session_id="running")
    await eventually(lambda: gate.entered)
    sql(helix_database_url, "UPDATE helix.agent_sessions SET updated_at = now() - %s", 2 * WEEK)
    await helix.run("echo", "hi", session_id="new")
    await workflows_ended(helix_database_url, running=1)

    assert await helix._runtime.retention.prune(WEEK, dry_run=True) == Pruned(sessions=31, children=1)
    assert len(ids(helix_database_url)) == 34
    seen = []
    assert await helix._runtime.retention.prune(WEEK, progress=seen.append) == Pruned(sessions=31, children=1)

    assert seen == [Pruned(25, 1), Pruned(31, 1)]
    assert ids(helix_database_url) == ["new", "paused", "running"]
    assert count(helix_database_url, "helix.agent_sessions") == 3
    assert count(helix_database_url, "helix.workflow_status") == 3


@pytest.mark.parametrize("change", ["status = 'paused'", "status = 'active'", "updated_at = now()"])
async def test_prune_spares_a_finished_root_whose_child_is_in_use(helix, helix_database_url, change):
    await helix.run(parent, "go")
    sql(helix_database_url, "UPDATE helix.agent_sessions SET updated_at = now() - %s", 2 * WEEK)
    sql(helix_database_url, f"UPDATE helix.agent_sessions SET {change} WHERE parent IS NOT NULL")
    assert await helix._runtime.retention.prune(WEEK, dry_run=True) == Pruned()
    assert await helix._runtime.retention.prune(WEEK) == Pruned()


async def test_prune_spares_a_session_that_is_waking(helix, helix_database_url):
    await helix.run("echo", "one", session_id="s")
    async with await psycopg.AsyncConnection.connect(helix_database_url) as app:
        run = await helix.resume("s", "two", transaction=app)
        assert await helix._runtime.retention.prune(NOW) == Pruned()
    assert (await run.result()).text == "echo two"


async def test_prune_beside_live_turns_never_takes_a_running_session(helix):
    async def chat(session_id):
        for _ in range(15):
            run = await helix.start("echo", "hi", session_id=session_id)
            assert (await run.result()).status == "completed"

    chats = asyncio.gather(*(chat(f"s{n}") for n in range(4)))
    while not chats.done():
        await helix._runtime.retention.prune(NOW)
    await chats


async def test_prune_refuses_a_negative_age(helix_database_url):
    async with Helix(helix_database_url, worker=False) as helix:
        with pytest.raises(InvalidInputError, match="not negative"):
            await helix._runtime.retention.prune(-WEEK)
