"""On a large database, no everyday statement scans a table or reads more than a few rows."""

import asyncio
from datetime import UTC, datetime

import pytest

from benchmarks.seed import GROUP, seeded_agent
from helix_dbos import Helix
from helix_dbos.session.ids import new_id
from helix_dbos.store import dispatch, ownership
from helix_dbos.store.database import query
from tests.performance.conftest import PAUSED, STORED
from tests.performance.work import counting
from tests.support.waiting import eventually

FEW = 25 * GROUP
PAGE = {"limit": GROUP}
OLD = {"topic": 3}


def assert_bounded(done):
    assert done
    assert [work for work in done if work.scanned or work.rows > FEW] == []


@pytest.fixture
async def helix(seeded_url):
    async with Helix(seeded_url, agents=[seeded_agent()], worker=False) as helix:
        yield helix


async def test_the_count_sees_a_scan(helix, seeded_url):
    with counting(seeded_url) as done:
        await query(helix._service.reads.db, "scan", "SELECT sum(depth) FROM {schema}.agent_sessions")
    assert done[0].scanned["agent_sessions"] >= STORED


@pytest.mark.parametrize("verb", ["snapshot", "session", "result", "messages", "checkpoints", "runs"])
async def test_reading_a_session(helix, seeded_url, verb):
    with counting(seeded_url) as done:
        await getattr(helix, verb)("session-5001")
        await getattr(helix, verb)("session-5000")
    assert_bounded(done)


@pytest.mark.parametrize(
    ("filters", "found"),
    [
        ({}, GROUP),
        ({"cursor": "500"}, GROUP),
        ({"agent": "agent"}, GROUP),
        ({"agent": "another"}, 0),
        ({"status": "paused"}, GROUP),
        ({"status": "failed"}, 0),
        ({"user_id": "user-3"}, GROUP),
        ({"user_id": "user-3", "status": "paused"}, 5),
        ({"metadata": OLD}, GROUP),
        ({"metadata": {"app": "desk"}}, GROUP),
        ({"context": {"tenant": 3}}, GROUP),
        ({"context": {"region": "north"}}, GROUP),
        ({"parent_session_id": "session-1"}, 0),
    ],
    ids=str,
)
async def test_listing_sessions(helix, seeded_url, filters, found):
    with counting(seeded_url) as done:
        assert len((await helix.sessions(**filters, **PAGE)).items) == found
    assert_bounded(done)


@pytest.mark.parametrize(
    ("filters", "found"),
    [
        ({}, GROUP),
        ({"cursor": "9000"}, GROUP),
        ({"agent": "agent"}, GROUP),
        ({"agent": "another"}, 0),
        ({"kind": "approval"}, GROUP),
        ({"kind": "client"}, 0),
        ({"user_id": "user-900"}, 5),
        ({"session_id": "session-9000"}, 1),
    ],
    ids=str,
)
async def test_listing_pending_calls(helix, seeded_url, filters, found):
    with counting(seeded_url) as done:
        assert len((await helix.pending(**filters, **PAGE)).items) == found
    assert_bounded(done)


@pytest.mark.parametrize("filters", [{"metadata": {"topic": 900}}, {"context": {"tenant": 900}}], ids=str)
async def test_an_inbox_filtered_by_json_reads_at_most_the_waiting_calls(helix, seeded_url, filters):
    """Postgres cannot tell how rare a JSON value is, so it may join against every waiting call."""
    with counting(seeded_url) as done:
        assert len((await helix.pending(**filters, **PAGE)).items) == 5
    [work] = done
    assert "agent_sessions" not in work.scanned
    assert work.rows <= PAUSED + FEW


async def test_the_sweep_and_retention(helix, seeded_url):
    db, replica, now = helix._service.reads.db, new_id(), datetime.now(UTC)
    with counting(seeded_url) as done:
        await dispatch.look(db)
        await dispatch.survey(db, replica, now, queues=True)
        await dispatch.Turns(db, ["agent"], again=1).take(100, held={}, share=100)
        await dispatch.take_due(db, ["agent"], again=1, limit=100)
        await ownership.owned(db, replica)
        await ownership.release_orphans(db, now)
        await ownership.bury_replicas(db, now)
        await ownership.current_epochs(db, [new_id(), new_id()], ended_within=60)
        await helix._runtime.retention.expire()
    assert_bounded(done)


async def test_a_turn_that_is_entered_and_followed_here_and_run_elsewhere(helix, seeded_url):
    async def follow(run):
        return [chunk.type async for chunk in run.stream()]

    with counting(seeded_url) as done:
        run = await helix.start("agent", "1", session_id="session-7001", idempotency_key="once")
        following = asyncio.create_task(follow(run))
        await eventually(lambda: sum("agent_chunk_rows" in work.statement for work in done) > 2)
        async with Helix(seeded_url, agents=[seeded_agent()]):
            assert "tool_approval_request" in await following
            [call] = (await run.result()).pending
            await helix.approve("session-7001", call.tool_call_id)
            assert (await helix.result("session-7001")).status == "completed"
            await helix.abort("session-7010")
    assert_bounded(done)
