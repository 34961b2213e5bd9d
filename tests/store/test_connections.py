"""Behind PgBouncer in transaction mode, and as a role that may only read and write rows."""

import asyncio
from datetime import timedelta

import psycopg
import pytest
from sqlalchemy import text

from helix_dbos import Helix, QueueLimits, ToolContext, migrate, tool
from helix_dbos.store.tool_transaction import ToolTransaction
from helix_dbos.testing import Call, CuttingProxy
from tests.support.agents import agent_calling, all_chunks, streamed_text
from tests.support.deployments import app, hanging
from tests.support.operating import column, count, echo, sql, tool_results
from tests.support.pgbouncer import PgBouncer
from tests.support.waiting import eventually

SERVER_CONNECTIONS = 5


@pytest.fixture
def pooled(empty_database_url):
    """The URL of a PgBouncer that has few server connections, and no support for prepared statements."""
    with PgBouncer(empty_database_url, default_pool_size=SERVER_CONNECTIONS, server_round_robin=1) as pooler:
        yield pooler.url


@tool(requires_approval=True, transactional=True)
async def pay(ctx: ToolContext) -> str:
    """Pay."""
    await ctx.db.execute(text("INSERT INTO payments VALUES (:session)"), {"session": ctx.session_id})
    return "paid"


async def use_a_schedule(helix):
    async def ticked():
        [schedule] = await helix.schedules()
        return schedule.last_session_id

    await helix.schedule("digest", "batch", "hi", cron="* * * * * *", timezone="Europe/Oslo")
    assert (await helix.result(await eventually(ticked))).text == "echo hi"
    assert await helix.unschedule("digest")


async def use_everything(url, schema):
    """Eight turns are enough for psycopg to prepare a statement, if it is let."""
    batch = echo("batch", queue=QueueLimits(concurrency=3, max_starts=100, period=0.1))
    calls = [Call("pay"), Call("helper", {"message": "hi"})]
    agent = agent_calling(*calls, tools=[pay, echo("helper").as_tool()])
    async with Helix(url, agents=[agent, batch], schema=schema) as helix:

        async def turn(session_id):
            [call] = (await helix.run(agent, "go", session_id=session_id)).pending
            await helix.approve(session_id, call.tool_call_id)
            assert streamed_text(await all_chunks(helix, session_id), session_id) == "done"

        await asyncio.gather(*(turn(f"s{n}") for n in range(8)))
        async with await psycopg.AsyncConnection.connect(url, prepare_threshold=None) as connection:
            runs = [await helix.start(batch, "hi", transaction=connection) for _ in range(8)]
        assert {(await run.result()).text for run in runs} == {"echo hi"}
        await helix.fork("s0", (await helix.checkpoints("s0")).items[-1].id)
        await helix.delete("s1")
        assert (await helix._runtime.retention.expire(timedelta())).workflows > 0
        assert (await helix.health()).ok
    async with Helix(url, schema=schema, worker=False) as helix:
        assert (await helix._runtime.retention.prune(timedelta())).sessions == 16
    assert count(url, "payments") == 8
    assert count(url, f'"{schema}".workflow_status') == 0
    async with Helix(url, agents=[batch], schema=schema) as helix:
        await use_a_schedule(helix)


async def test_everything_works_behind_pgbouncer_and_leaves_no_setting_on_its_connections(pooled, caplog):
    migrate(pooled)
    sql(pooled, "CREATE TABLE payments (session text)")
    await use_everything(pooled, "helix")

    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []
    leftovers = """
        SELECT name FROM pg_settings WHERE source = 'session' AND name <> ALL ('{application_name,client_encoding}')
        UNION ALL SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels()
    """
    for _ in range(2 * SERVER_CONNECTIONS):
        assert column(pooled, leftovers) == []


async def test_transactional_calls_that_take_all_of_pgbouncers_connections_still_begin(pooled, monkeypatch):
    async def begin_together(self, *arguments, begin=ToolTransaction.begin, **options):
        await begin(self, *arguments, **options)
        begun.append(self)
        await eventually(lambda: len(begun) >= SERVER_CONNECTIONS)

    begun = []
    monkeypatch.setattr(ToolTransaction, "begin", begin_together)
    migrate(pooled)
    sql(pooled, "CREATE TABLE payments (session text)")
    sessions = [f"s{n}" for n in range(SERVER_CONNECTIONS)]
    async with Helix(pooled, agents=[agent_calling("pay", tools=[pay])]) as helix:
        for session_id in sessions:
            [call] = (await helix.run("agent", "go", session_id=session_id)).pending
            await helix.approve(session_id, call.tool_call_id)
        assert {(await helix.result(session_id)).text for session_id in sessions} == {"done"}
    assert sorted(column(pooled, "SELECT session FROM payments")) == sessions


async def test_a_replica_frozen_in_dbos_transaction_behind_pgbouncer_is_replaced(pooled, replicas):
    migrate(pooled)
    async with Helix(pooled, worker=False) as web:
        with CuttingProxy(pooled) as proxy:
            frozen = await replicas.start(app, proxy.url, only=["batch"], env=hanging("work"))
            dequeue = proxy.hold(b"FOR UPDATE NOWAIT", on_fire=frozen.freeze)
            run = await web.start("batch", "go")
            await dequeue.wait_async()
            await dequeue.release_async()
            heir = await replicas.start(app, pooled, only=["batch"])

            await run.result(timeout=45)
            assert await tool_results(web, run.session_id) == [heir.pid]


async def test_everything_works_whatever_the_databases_date_style(empty_database_url, caplog):
    [name] = column(empty_database_url, "SELECT current_database()")
    for setting in ("DateStyle = 'SQL, DMY'", "IntervalStyle = 'iso_8601'", "TimeZone = 'Asia/Kolkata'"):
        sql(empty_database_url, f'ALTER DATABASE "{name}" SET {setting}')
    migrate(empty_database_url)
    sql(empty_database_url, "CREATE TABLE payments (session text)")
    await use_everything(empty_database_url, "helix")
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


async def test_everything_works_for_a_role_with_row_privileges_only(make_role, empty_database_url):
    role, url = make_role(empty_database_url)
    migrate(empty_database_url, schema="Agents-2", grant=role)
    sql(
        empty_database_url,
        f"CREATE TABLE payments (session text); GRANT SELECT, INSERT ON payments TO {role}",
    )
    sql(empty_database_url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    with CuttingProxy(url) as proxy:
        ddl = [proxy.cut(verb) for verb in (b"CREATE ", b"ALTER ", b"DROP ", b"TRUNCATE ")]
        await use_everything(proxy.url, "Agents-2")
    assert not any(statement.fired for statement in ddl)
