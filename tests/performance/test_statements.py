"""How many statements a step and a turn take, and that a long session does not make them read more."""

from dataclasses import replace
from uuid import UUID

import psycopg
import pytest
from sqlalchemy import Engine, event

from benchmarks.fake import Fake
from benchmarks.peers import CHAT, KEYED, OURS, open_peer
from helix_dbos.runtime.engine import host as dbos_host
from helix_dbos.session.ids import new_id
from helix_dbos.session.model import Session
from helix_dbos.session.stream import delta, number
from helix_dbos.store import dispatch, ownership, retention, stream_log
from helix_dbos.store.database import Database
from helix_dbos.store.login import Login
from tests.performance.work import counting
from tests.support.waiting import eventually


def of_runs(done):
    """Leave out the sweep's statements, which come by the clock."""
    upkeep = {*dispatch.SQL.values(), *ownership.SQL.values(), *retention.SQL.values()}
    return [work for work in done if work.statement not in upkeep]


@pytest.fixture
async def turn(helix_database_url):
    async with open_peer(OURS, helix_database_url, Fake()) as turn:
        yield turn


@pytest.mark.parametrize("steps", [0, 1, 8])
async def test_a_turn_takes_two_statements_and_each_step_two_more(turn, helix_database_url, steps):
    await turn("known", 0)
    with counting(helix_database_url) as done:
        await turn("known", steps)
    assert ["agent_commit_v2" in work.statement for work in of_runs(done)] == [True] * (2 + 2 * steps)


async def test_an_idempotency_key_takes_no_statement_more(helix_database_url):
    async with open_peer(KEYED, helix_database_url, Fake()) as turn:
        await turn("known", 0)
        with counting(helix_database_url) as done:
            await turn("known", 0)
    assert len(of_runs(done)) == 2


async def test_a_turn_through_chat_does_not_load_a_session_that_is_in_memory(helix_database_url):
    async with open_peer(CHAT, helix_database_url, Fake()) as turn:
        await turn("known", 0)
        with counting(helix_database_url) as done:
            await turn("known", 0)
    assert [work for work in done if "agent_load_v1" in work.statement] == []
    assert sum("agent_commit_v2" in work.statement for work in done) == 2


async def test_a_session_that_is_not_in_memory_takes_one_read_more(turn, helix_database_url):
    with counting(helix_database_url) as done:
        await turn("new", 0)
    assert len(of_runs(done)) == 3


async def test_dbos_takes_two_statements_for_each_step(turn):
    sent = []

    def note(connection, cursor, statement, *_):
        sent.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    try:
        await turn("steps", 4)
        await eventually(
            lambda: sum("INSERT INTO helix.operation_outputs" in text.replace('"', "") for text in sent) == 5
        )
    finally:
        event.remove(Engine, "before_cursor_execute", note)
    assert sum("operation_outputs" in statement for statement in sent) == 2 * 5


async def test_postgres_does_not_compile_the_scan_with_which_dbos_lists_its_queues(turn):
    with dbos_host._process.engine.engine.connect() as connection:
        plan = str(connection.exec_driver_sql("EXPLAIN SELECT * FROM helix.queues WHERE name LIKE '_'").all())
    assert "Scan" in plan and "JIT" not in plan


async def test_commits_use_indexes_even_if_planned_while_the_tables_were_tiny(turn, helix_database_url):
    await turn("first", 1)
    with psycopg.connect(helix_database_url, autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")
    with counting(helix_database_url) as done:
        for name in "abcdefgh":
            await turn(name, 1)
    commits = [work for work in done if "agent_commit_v2" in work.statement]
    assert len(commits) == 8 * 4
    assert [work.scanned for work in commits if work.scanned] == []


@pytest.mark.parametrize("analyzed", [False, True])
async def test_a_flush_reads_a_few_rows_for_each_session_in_it(helix_database_url, analyzed):
    owner, count = new_id(), 100
    sessions = [
        replace(Session.new(str(key), "a"), key=key, run_id=str(UUID(int=key)), epoch=1)
        for key in range(1, count + 1)
    ]
    db = Database(Login(helix_database_url), "helix")
    add = """
        WITH added AS (
            INSERT INTO {schema}.agent_sessions (id, agent, status, run_id, owner, epoch)
            SELECT n, 'a', 'active', lpad(to_hex(n), 32, '0')::uuid, %(owner)s, 1
            FROM generate_series(%(first)s::int, %(last)s::int) n RETURNING key, run_id)
        INSERT INTO {schema}.agent_runs (id, session, start_version, start_sequence, entry)
        SELECT run_id, key, 1, 0, 'start' FROM added
    """

    async def flush(some):
        batches = [(session, number(session, [delta(1, "x")])) for session in some]
        assert await stream_log.flush(db, owner, batches, publish=False) == {session.key for session in some}
        for session in some:
            session.head += 1

    with counting(helix_database_url) as done:
        await db.execute(add, {"owner": owner, "first": 1, "last": 1})
        if analyzed:
            await db.execute("ANALYZE", {})
        for _ in range(8):  # Enough for Postgres to settle on a plan.
            await flush(sessions[:1])
        await db.execute(add, {"owner": owner, "first": 2, "last": 20 * count})
        await flush(sessions)
    assert count <= done[-1].rows <= 10 * count
