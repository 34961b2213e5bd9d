"""Connections under a tight limit, and transactional tools that compete for theirs."""

import asyncio
import logging
import time
from contextlib import suppress

import psycopg
import pytest
from dbos import DBOS
from sqlalchemy import text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from helix_dbos import Helix, QueueLimits, ToolContext, migrate, tool
from helix_dbos.runtime.calls import transactional
from helix_dbos.runtime.run import journal
from helix_dbos.store import sending
from helix_dbos.store.database import Database, DriverFailure
from helix_dbos.store.location import sqlalchemy_url_of
from helix_dbos.store.login import Login
from tests.support.agents import agent_calling, tool_rows
from tests.support.deployments import results
from tests.support.operating import column, count, echo, sql, takeovers, tool_results
from tests.support.replicas import ledger
from tests.support.waiting import PATIENCE, eventually


def shop(url):
    @tool(transactional=True)
    async def pay(ctx: ToolContext) -> str:
        await ctx.db.execute(text("SELECT pg_sleep(0.02)"))
        return "paid"

    async def wait() -> str:
        ledger().record("waiting")
        await ledger().wait("go")
        return "waited"

    agents = [
        agent_calling("pay", name="payer", tools=[pay]),
        agent_calling("wait", name="waiter", tools=[wait]),
    ]
    return Helix(url, agents=agents, failover_after=3)


@pytest.fixture
def limited_role(make_role, url):
    """The name and the URL of a role that may have ten connections. Ask for it before the database."""
    role, limited = make_role(url)
    migrate(url, grant=role)
    sql(url, f"ALTER ROLE {role} CONNECTION LIMIT 10")
    return role, limited


async def test_two_replicas_work_under_a_connection_limit_of_ten(limited_role, url, replicas, web):
    role, limited = limited_role
    for _ in range(2):
        await replicas.start(shop, limited)
    slow = await web.start("waiter", "go")
    await replicas.ledger.wait("waiting")

    burst = [await web.start("payer", "go") for _ in range(150)]
    assert {result.text for result in await results(burst)} == {"done"}
    await eventually(lambda: count(url, f"pg_stat_activity WHERE usename = '{role}'") <= 6)
    replicas.ledger.record("go")
    await slow.result()
    assert (await tool_results(web, slow.session_id), await takeovers(web, slow)) == (["waited"], 0)
    assert set(column(url, "SELECT claims FROM helix.agent_runs")) == {1}
    assert count(url, "helix.agent_messages WHERE body::text LIKE '%paid%'") == 150


async def test_dbos_gets_by_on_one_connection_however_slowly_it_launches(limited_role, url, monkeypatch):
    def slowly(launch=DBOS.launch):
        launch()
        time.sleep(0.5)

    monkeypatch.setattr(DBOS, "launch", slowly)
    async with Helix(limited_role[1], agents=[echo(queue=QueueLimits(per_tenant=2))]) as helix:
        assert (await helix.run("echo", "hi", session_id="s")).text == "echo hi"
        await helix.delete("s")
    assert count(url, "helix.agent_sessions") == 0


async def test_a_heartbeat_that_finds_no_room_to_connect_again_goes_on(limited_role, url):
    role, limited = limited_role
    async with Helix(limited, agents=[echo()]):
        sql(url, f"ALTER ROLE {role} CONNECTION LIMIT 1")
        beating = f"usename = '{role}' AND query LIKE '%first_release_alive%'"
        assert column(url, f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {beating}")
        beats = set()
        await eventually(
            lambda: (
                beats.update(column(url, "SELECT alive_until FROM helix.agent_replicas")) or len(beats) > 2
            )
        )


@pytest.mark.parametrize("turns", range(4))
async def test_a_wait_for_a_connection_can_be_cancelled_just_as_one_comes_free(url, turns):
    async def ask_for_ever():
        await db.execute("SELECT", {})
        await asyncio.Event().wait()

    db = Database(Login(url), "helix", size=1)
    await db.open()
    holding = asyncio.create_task(db.execute("SELECT pg_sleep(0.05)", {}))
    waiting = asyncio.create_task(ask_for_ever())
    while not holding.done():
        await asyncio.sleep(0)
    for _ in range(turns):
        await asyncio.sleep(0)
    waiting.cancel()
    await eventually(waiting.cancelled)
    assert len(await db.execute("SELECT 1 AS one", {})) == 1
    await db.close()


@pytest.mark.parametrize("turns", range(3))
async def test_a_wait_for_a_connection_can_be_cancelled_just_as_the_pool_closes(proxy, turns):
    async def ask_for_ever():
        with suppress(DriverFailure):
            await db.execute("SELECT", {})
        await asyncio.Event().wait()

    proxy.black_hole_all()
    db = Database(Login(proxy.url), "helix")
    await db.open()
    waiting = asyncio.create_task(ask_for_ever())
    await eventually(lambda: db._pool.get_stats()["requests_waiting"])
    await db.close()
    for _ in range(turns):
        await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.wait([waiting], timeout=3)
    assert waiting.cancelled()


async def test_a_statement_stays_cancelled_if_it_then_loses_its_connection(proxy):
    """psycopg 3.3.2 raises the failure. A loop would take that for an outage, and its process would never exit."""
    db = Database(Login(proxy.url), "helix")
    await db.open()
    swallowed = proxy.black_hole(b"unanswered")
    asking = asyncio.create_task(db.execute("SELECT 'unanswered'", {}))
    await swallowed.wait_async()
    asking.cancel()
    await asyncio.sleep(0)  # The driver gets the cancellation, and waits for the server to end the statement.
    proxy.restore()
    await asyncio.gather(asking, return_exceptions=True)
    await db.close()
    assert asking.cancelled()


class Hog:
    """Agents whose transactional calls hang, and one whose call gives up after a moment."""

    def __init__(self, calls):
        self.inside, self.go = 0, asyncio.Event()

        @tool(transactional=True)
        async def hang() -> None:
            self.inside += 1
            await self.go.wait()

        @tool(transactional=True, timeout=1)
        async def quick() -> str:
            return "ran"

        self.agents = (
            agent_calling(*["hang"] * calls, name="hog", tools=[hang]),
            agent_calling("quick", tools=[quick]),
        )


async def test_one_session_cannot_take_the_whole_pool(serve):
    hog = Hog(calls=10)
    helix = await serve(*hog.agents)
    hung = await helix.start("hog", "go")
    await eventually(lambda: hog.inside == 5)
    await helix.run("agent", "go", session_id="s")
    assert (await tool_results(helix, "s"), hog.inside) == (["ran"], 5)
    hog.go.set()
    assert ((await hung.result()).text, hog.inside) == ("done", 10)


@pytest.mark.parametrize("pool", ["pool_size", "session_factory"])
async def test_the_wait_for_a_full_pool_is_bounded_and_names_the_option(serve, url, caplog, pool):
    hog, engine = (
        Hog(calls=1),
        create_async_engine(sqlalchemy_url_of(url), pool_size=3, max_overflow=0, pool_timeout=0.3),
    )
    options = {"pool_size": 3} if pool == "pool_size" else {"session_factory": async_sessionmaker(engine)}
    helix = await serve(*hog.agents, echo(), **options)
    hung = [await helix.start("hog", "go") for _ in range(3)]
    await eventually(lambda: hog.inside == 3)
    with caplog.at_level(logging.WARNING, "helix_dbos"):
        await helix.run("agent", "go", session_id="s")
    [row] = await tool_rows(helix, "s")
    assert row.metadata["helixSynthetic"] == {"kind": "not_executed", "started": False}
    assert pool in row.text and "waiting for a connection" in caplog.text

    hog.go.set()
    await results(hung)
    await helix.run("agent", "go", session_id="again")
    assert await tool_results(helix, "again") == ["ran"]
    await engine.dispose()


@pytest.mark.parametrize(("limit", "hogs"), [(10, 2), (3, 0)])
async def test_under_a_connection_limit_the_wait_is_bounded_and_names_that(limited_role, url, limit, hogs):
    (role, limited), hog = limited_role, Hog(calls=1)
    async with Helix(limited, agents=hog.agents, drain_timeout=0) as helix:
        sql(url, f"ALTER ROLE {role} CONNECTION LIMIT {limit}")
        for _ in range(hogs):
            await helix.start("hog", "go")
        await eventually(lambda: hog.inside == hogs)
        await helix.run("agent", "go", session_id="s")
        [row] = await tool_rows(helix, "s")
    assert row.metadata["helixSynthetic"]["kind"] == "not_executed" and "CONNECTION LIMIT" in row.text


async def test_users_take_turns_at_the_pool(serve, monkeypatch):
    monkeypatch.setattr(transactional, "_MARK_SECONDS", PATIENCE)  # A slow mark would give its turn away.
    order, waiting, may_finish = [], [], asyncio.Semaphore(0)

    @tool(transactional=True)
    async def pay(ctx: ToolContext) -> None:
        order.append(ctx.user_id)
        await may_finish.acquire()

    async def ready() -> None:
        waiting.append(True)

    helix = await serve(agent_calling("pay", "ready", tools=[pay, ready]), pool_size=2)
    runs = [await helix.start("agent", "go", user_id="busy") for _ in range(20)]
    await eventually(lambda: len(waiting) == 20 and len(order) == 2)
    runs.append(await helix.start("agent", "go", user_id="other"))
    await eventually(lambda: len(waiting) == 21)

    may_finish.release()  # Only one, since two calls that got connections together would race.
    await eventually(lambda: len(order) == 3)
    assert order == ["busy", "busy", "other"]

    for _ in runs:
        may_finish.release()
    await results(runs)


@pytest.mark.parametrize("beside", [(), ("plain",)])
async def test_the_calls_of_locked_sessions_give_their_connections_back(url, serve, monkeypatch, beside):
    for module in (sending, journal):
        monkeypatch.setattr(module, "LOCK_SECONDS", 0.2)
    sql(url, "CREATE TABLE paid (session text)")
    inside, go = [], asyncio.Event()

    @tool(transactional=True)
    async def pay(ctx: ToolContext) -> str:
        await ctx.db.execute(text("INSERT INTO paid VALUES (:id)"), {"id": ctx.session_id})
        inside.append(ctx.session_id)
        await go.wait()
        await asyncio.sleep(0.05)  # The other call's result is then first to meet the lock.
        return "paid"

    async def plain() -> None:
        await go.wait()

    helix = await serve(agent_calling("pay", *beside, tools=[pay, plain]), pool_size=2)
    runs = [await helix.start("agent", "go") for _ in range(5)]
    await eventually(
        lambda: len(inside) == 2 and count(url, "helix.agent_sessions WHERE message_count = 2") == 5
    )
    with psycopg.connect(url) as holder:
        holder.execute("SELECT FROM helix.agent_sessions FOR UPDATE")
        go.set()
        await asyncio.wait_for(helix.run("agent", "go", session_id="other"), PATIENCE)
        assert column(url, "SELECT session FROM paid") == ["other"]
    await results(runs)
    assert sorted(column(url, "SELECT session FROM paid")) == sorted(["other", *(r.session_id for r in runs)])


async def test_a_call_that_only_waited_for_a_connection_has_used_none_of_its_tries(url, web, monkeypatch):
    # A call whose mark is slow gives its connection to the next, and that one is then marked too.
    monkeypatch.setattr("helix_dbos.runtime.calls.transactional._MARK_SECONDS", PATIENCE)
    runs = [await web.start("hog", "go") for _ in range(20)]
    began = 0
    for _ in range(4):
        hog = Hog(calls=1)
        async with Helix(url, agents=hog.agents, pool_size=2, drain_timeout=0):
            await eventually(lambda hog=hog: hog.inside == 2)
            await eventually(
                lambda: count(url, "helix.agent_sessions WHERE message_count = 2 AND status = 'active'") == 20
            )
        began += hog.inside
    assert sum(column(url, "SELECT starts FROM helix.agent_staging")) == began == 8

    used_up = count(url, "helix.agent_staging WHERE starts = 4")
    hog = Hog(calls=1)
    hog.go.set()
    async with Helix(url, agents=hog.agents):
        await results(runs)
    assert hog.inside == 20 - used_up >= 18
