"""No session, user or open transaction can slow or starve the others. These go by counts, not by the clock."""

import asyncio
import logging
import threading
import time
from contextlib import contextmanager

import psycopg
import pytest
from sqlalchemy import Engine, event

from helix_dbos import Agent, CommitNotAppliedError, Helix, QueueLimits, ToolContext, tool
from helix_dbos.store import locks
from helix_dbos.store.database import Database
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.performance.work import counting
from tests.support.agents import agent_calling, all_chunks, forget, streamed_text
from tests.support.deployments import results
from tests.support.operating import Gate, column, count, echo, takeovers
from tests.support.replicas import QUICK_FAILOVER, ledger
from tests.support.waiting import eventually


@contextmanager
def locked(url, where="true"):
    with psycopg.connect(url) as holder:
        holder.execute(f"SELECT FROM helix.agent_sessions WHERE {where} FOR UPDATE")
        yield


@pytest.fixture
def statements(monkeypatch):
    """Each statement that any pool of this process is given, with its parameters."""
    sent, execute = [], Database.execute

    async def noted(self, statement, parameters):
        sent.append((statement, parameters))
        return await execute(self, statement, parameters)

    monkeypatch.setattr(Database, "execute", noted)
    return sent


def sent_with(statements, text):
    return [parameters for statement, parameters in statements if text in statement]


class Talker:
    """An agent that says one word each time that it is told to."""

    def __init__(self):
        self._words = asyncio.Queue()
        self.agent = Agent("talker", model=ScriptedModel(self._talk))

    async def _talk(self, messages):
        while word := await self._words.get():
            yield word
        yield Reply()

    def say(self, word):
        self._words.put_nowait(word)


async def test_a_flush_and_its_readers_step_over_no_dead_rows(url, serve, web):
    talker = Talker()
    helix = await serve(talker.agent)
    with psycopg.connect(url) as old, counting(url) as done:
        old.execute("SELECT pg_current_xact_id()")
        run = await helix.start("talker", "go")
        with psycopg.connect(url, autocommit=True) as commits:
            for _ in range(500):
                commits.execute("UPDATE helix.agent_sessions SET due_at = clock_timestamp() + '1 day'")
        version = column(url, "SELECT xmin::text FROM helix.agent_sessions")
        chunks = web.stream(run.session_id)
        for number in range(40):
            talker.say(f"{number} ")
            assert (await anext(chunks)).delta == f"{number} "
        assert column(url, "SELECT xmin::text FROM helix.agent_sessions") == version
        streaming = [
            work.rows
            for work in done
            if "agent_flush" in work.statement or "json_to_recordset" in work.statement
        ]
        talker.say("")
        await run.result()
        await chunks.aclose()
    assert len(streaming) >= 80 and max(streaming) < 20


async def test_tokens_that_only_a_flush_stored_keep_their_sequences_through_a_takeover(url, web):
    first, second = Talker(), Talker()
    async with Helix(url, agents=[first.agent], drain_timeout=0) as helix:
        run = await helix.start("talker", "go")
        first.say("lost")
        seen = await anext(chunks := web.stream(run.session_id))
    async with Helix(url, agents=[second.agent]):
        second.say("kept")
        second.say("")
        rest = [chunk async for chunk in chunks]
    assert [chunk.sequence for chunk in (seen, *rest)] == list(range(1, len(rest) + 2))
    assert (rest[0].type, streamed_text([seen, *rest], run.session_id)) == ("rewound", "kept")


async def test_a_reader_can_attach_again_at_a_token_that_no_commit_has_carried(serve, web, url):
    talker = Talker()
    helix = await serve(talker.agent)
    run = await helix.start("talker", "go")
    talker.say("one ")
    cursor = (await anext(run.stream())).sequence
    talker.say("two")
    assert (await anext(web.stream(run.session_id, from_sequence=cursor))).delta == "two"
    await helix.delete(run.session_id)
    assert count(url, "helix.agent_chunks") == 0


async def test_a_flood_of_events_is_stored_and_read_in_bounded_pieces(serve, url):
    async def flood(ctx: ToolContext) -> None:
        for number in range(20_000):
            ctx.emit("tick", number)

    helix = await serve(agent_calling("flood", tools=[flood]))
    run = await helix.start("agent", "go")
    stalled = await helix._service.reads.batches(run.session_id)
    await anext(stalled)
    await run.result()
    assert max(column(url, "SELECT octet_length(body) FROM helix.agent_chunks")) < 70_000
    sizes = [sum(map(len, batch.lines)) async for batch in stalled if hasattr(batch, "lines")]
    assert sum(sizes) > 2_000_000 and max(sizes) < 300_000
    assert [c.data for c in await all_chunks(helix, run.session_id) if c.type == "custom"] == list(
        range(20_000)
    )


async def test_a_turn_neither_writes_nor_reads_a_large_metadata(url, serve, sql, statements):
    def indexed():
        return sql("SELECT xmin::text, pg_indexes_size(tableoid) FROM helix.agent_filters")

    helix = await serve(echo())
    large = {"numbers": list(range(100_000)), "kind": "large"}
    await helix.run("echo", "one", session_id="s", metadata=large, context=large)
    before = indexed()
    statements.clear()
    forget(helix, "s")
    await helix.run("echo", "two", session_id="s")
    await helix.run("echo", "three", session_id="s", metadata={"kind": "large"}, context=large)
    assert indexed() == before
    assert [read["metadata"] for read in sent_with(statements, "agent_load_v1")] == [False, True]
    assert (
        sql("SELECT indexname FROM pg_indexes WHERE tablename = 'agent_sessions' AND indexdef ~ 'gin'") == []
    )

    await helix.run("echo", "four", session_id="s", metadata={"kind": "changed"})
    assert [len((await helix.sessions(metadata={"kind": kind})).items) for kind in ("large", "changed")] == [
        0,
        1,
    ]
    assert (await helix.session("s")).metadata == large | {"kind": "changed"}


async def test_stops_of_a_locked_session_hold_no_connection_while_they_wait(url, serve, statements):
    gate = Gate()
    helix = await serve(gate.agent, echo(), pool_size=2)
    await helix.start(gate.agent, "go", session_id="locked")
    await eventually(lambda: gate.inside)
    with locked(url, "id = 'locked'"):
        stops = asyncio.gather(*(helix.interrupt("locked") for _ in range(12)))
        await eventually(lambda: len(sent_with(statements, "agent_request_stop")) > 24)
        assert (await helix.run("echo", "hi")).text == "echo hi"
        assert (await helix.health()).ok and not stops.done()
    await stops
    assert (await helix.result("locked")).status == "interrupted"


async def test_a_caller_is_told_of_a_lock_that_lasts(url, serve, monkeypatch):
    monkeypatch.setattr(locks, "LOCK_SECONDS", 0.1)
    helix = await serve(echo())
    await helix.run("echo", "one", session_id="s")
    with locked(url):
        for verb in (helix.resume("s", "two"), helix.interrupt("s")):
            with pytest.raises(CommitNotAppliedError, match="has the session locked"):
                await verb
    assert len((await helix.messages("s")).items) == 2


async def test_runs_outlast_a_lock_on_their_rows_however_often_it_refuses_them(
    url, serve, statements, monkeypatch, caplog
):
    monkeypatch.setattr(locks, "LOCK_SECONDS", 0)
    gate = Gate()
    helix = await serve(gate.agent, echo(), pool_size=3)
    runs = [await helix.start(gate.agent, "go") for _ in range(12)]
    await eventually(lambda: gate.inside == 12)
    with locked(url), caplog.at_level(logging.WARNING, "helix_dbos"):
        statements.clear()
        gate.open()
        await eventually(lambda: len(sent_with(statements, "agent_commit")) > 12 * 9)
        assert (await helix.run("echo", "hi")).text == "echo hi"
        assert (await helix.health()).ok
    assert [result.text for result in await results(runs)] == ["done"] * 12
    assert caplog.text.count("has its session locked") == 12


@pytest.mark.parametrize("queue", [None, QueueLimits(concurrency=1)])
async def test_users_take_turns(url, web, queue):
    order = []

    async def work(ctx: ToolContext) -> None:
        order.append(ctx.user_id)

    runs = [await web.start("agent", "go", user_id=user) for user in ["busy"] * 40 + ["other"]]
    async with Helix(url, agents=[agent_calling("work", tools=[work], queue=queue)], max_concurrent_runs=1):
        await runs[-1].result()
    # DBOS picks a partition at random, so this fails once in 2 ** 25 times.
    assert order.index("other") < (2 if queue is None else 25)


async def test_a_direct_start_does_not_overtake_the_queue_and_needs_none_once_that_is_empty(url, statements):
    gate = Gate()
    async with Helix(url, agents=[gate.agent], max_concurrent_runs=1) as helix:
        runs = [await helix.start(gate.agent, "go", session_id=f"s{n}") for n in range(3)]
        gate.open()
        await runs[0].result()
        await helix.run(gate.agent, "go", session_id="s3")
        assert gate.entered == ["s0", "s1", "s2", "s3"]
        await eventually(lambda: not helix._service.reads.worker.runs_wait)
        statements.clear()
        for _ in range(5):
            await helix.run(gate.agent, "go", session_id="direct")
    assert sent_with(statements, "WITH claimed") == []


async def test_one_users_hung_runs_leave_slots_for_others(url):
    gate = Gate()
    async with Helix(url, agents=[gate.agent, echo()], max_concurrent_runs=16) as helix:
        runs = [await helix.start(gate.agent, "go", user_id="busy") for _ in range(30)]
        await eventually(lambda: gate.inside == 14)
        assert (await helix.run("echo", "hi", user_id="other")).text == "echo hi"
        gate.open()
        await results(runs)
    assert (gate.most_inside, set(column(url, "SELECT epoch FROM helix.agent_sessions"))) == (14, {1})


async def test_a_user_who_has_their_share_does_not_overtake_their_own_waiting_runs(url):
    stuck, gate = Gate(), Gate("brief")
    async with Helix(url, agents=[stuck.agent, gate.agent], max_concurrent_runs=8) as helix:
        for _ in range(6):
            await helix.start(stuck.agent, "go", user_id="busy")
        runs = [await helix.start(gate.agent, "go", user_id="busy", session_id=f"s{n}") for n in range(3)]
        await eventually(lambda: helix._service.reads.worker.lanes_waiting)
        gate.open()
        await runs[0].result()
        await helix.run(gate.agent, "go", user_id="busy", session_id="s3")
        stuck.open()
    assert gate.entered == ["s0", "s1", "s2", "s3"]


async def test_per_tenant_caps_one_user_across_workers(url, web):
    gate = Gate(queue=QueueLimits(concurrency=10, per_tenant=2))
    async with Helix(url, agents=[gate.agent]), Helix(url, agents=[gate.agent]):
        runs = [
            await web.start("gated", "go", user_id=u, session_id=f"{u}{n}") for u in "ab" for n in range(5)
        ]
        await eventually(
            lambda: count(url, "helix.workflow_status WHERE status = 'ENQUEUED'") == 6 and gate.inside == 4
        )
        assert sorted(session_id[0] for session_id in gate.entered) == list("aabb")
        gate.open()
        await results(runs)
    assert gate.most_inside == 4


async def test_looking_for_work_does_not_read_a_backlog(url, serve, web):
    await web.start("elsewhere", "go", user_id="0")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("""
            INSERT INTO helix.agent_sessions (id, agent, user_id, status, run_id, due_at)
            SELECT n, 'elsewhere', n, 'queued', gen_random_uuid(), now() FROM generate_series(1, 5000) n;
            ANALYZE
        """)
    await serve(echo())
    with counting(url) as done:
        assert (await web.run("echo", "hi")).text == "echo hi"
    assert max(work.rows for work in done) < 50


async def test_a_stranger_who_takes_the_id_that_a_key_names_keeps_nobody_out(serve, lab_database_url):
    options = {"user_id": "first", "idempotency_key": "order-7"}
    async with Helix(lab_database_url, worker=False) as own_copy:
        guessed = (await own_copy.start("echo", "hi", **options)).session_id
    helix = await serve(echo())
    await helix.run("echo", "mine", session_id=guessed, user_id="stranger", idempotency_key="order-7")

    first = await helix.run("echo", "hi", **options)
    assert (first.text, (await helix.session(first.session_id)).user_id) == ("echo hi", "first")
    await helix.delete(guessed)
    assert (await helix.start("echo", "hi", **options)).run_id == first.run_id


@pytest.mark.parametrize("queue", [None, QueueLimits(concurrency=1)])
async def test_an_idle_replica_asks_the_same_however_many_agents_it_knows(url, statements, queue):
    def note(connection, cursor, statement, *_):
        dbos.append(statement)

    dbos, threads = [], threading.active_count()
    async with Helix(url, agents=[echo(f"a{n}", queue=queue) for n in range(200)]):
        await eventually(lambda: len(sent_with(statements, "AS waiting")) > 6)
        statements.clear()
        event.listen(Engine, "before_cursor_execute", note)
        try:
            await eventually(lambda: len(sent_with(statements, "AS waiting")) >= 12)
        finally:
            event.remove(Engine, "before_cursor_execute", note)
        assert threading.active_count() < threads + 20
        assert (dbos, len(statements) <= 30) == ([], True)


async def test_an_idle_replica_asks_the_same_however_many_tenants_it_has_served(serve, statements):
    async def at_rest():
        await eventually(lambda: not helix._service.reads.worker.held)
        statements.clear()
        await eventually(lambda: len(sent_with(statements, "AS waiting")) >= 6)
        return len(statements), len(asyncio.all_tasks())

    helix = await serve(Agent("agent", model=lambda ctx: ScriptedModel([Reply("Hello.")])))
    await helix.run("agent", "hi", tenant_id="first")
    asked, tasks = await at_rest()
    await asyncio.gather(*(helix.run("agent", "hi", tenant_id=str(n)) for n in range(50)))
    await at_rest()
    asked_now, tasks_now = await at_rest()
    assert asked_now < asked + 25 and tasks_now < tasks + 25


async def test_any_number_of_waiting_readers_are_served_by_the_same_few_rows(url, web, statements):
    runs = [await web.start("echo", str(number)) for number in range(300)]

    async def follow(run):
        return [chunk.delta async for chunk in run.stream() if chunk.type == "text_delta"]

    readers = asyncio.gather(*map(follow, runs))
    feed = web._service.reads.feed
    await eventually(lambda: len(feed._elsewhere) == 300 and not feed._lively_until)
    statements.clear()
    await eventually(lambda: len(statements) > 6)
    assert {(parameters["wanted"].count("run"), "body" in text) for text, parameters in statements[1:]} == {
        (100, False)
    }
    async with Helix(url, agents=[echo()]):
        assert await readers == [["echo ", str(number)] for number in range(300)]


def hanging_loop(url):
    async def hang() -> str:
        if ledger().record("began") == 1:
            time.sleep(600)
        return "done"

    agent = agent_calling(Call("hang"), tools=[tool(hang, idempotent=True)])
    return Helix(url, agents=[agent], hung_after=1, **QUICK_FAILOVER)


async def test_a_replica_whose_event_loop_hangs_loses_its_runs_and_says_where(replicas, url, web):
    hung = await replicas.start(hanging_loop, url)
    run = await web.start("agent", "go")
    await replicas.ledger.wait("began")
    replicas.spawn(hanging_loop, url)
    assert ((await run.result(60)).text, await takeovers(web, run)) == ("done", 1)
    assert "hung_after=1" in hung.log and "time.sleep(600)" in hung.log
