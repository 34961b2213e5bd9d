"""Runs whose process dies, freezes or loses its database. Nothing here resumes a run: the replicas do."""

import asyncio
from datetime import timedelta

import psycopg

from helix_dbos import Helix, migrate, tool
from helix_dbos.store import ownership
from helix_dbos.testing import CuttingProxy
from helix_dbos.testing.postgres import ThrowawayPostgres
from tests.support.agents import agent_calling, all_chunks, history, streamed_text, tool_rows
from tests.support.deployments import app, hanging, results
from tests.support.operating import column, count, sql, takeovers, tool_results
from tests.support.waiting import eventually


def freeze(replicas, replica):
    """Recording takes the ledger's lock, so the replica is not frozen with the lock of its last record."""
    replicas.ledger.record("freeze")
    replica.freeze()


async def test_on_defaults_a_killed_replicas_run_is_finished_within_15_seconds(replicas, url, web):
    doomed = await replicas.start(app, url, only=["worker"], defaults=True, env=hanging("work"))
    run = await web.start("worker", "go")
    await replicas.ledger.wait("work")
    doomed.kill()
    heir = replicas.spawn(app, url, only=["worker"], defaults=True)

    assert (await run.result(timeout=15)).text == "done"
    assert await tool_results(web, run.session_id) == [heir.pid]
    assert await takeovers(web, run) == 1


async def test_a_tool_cut_off_by_a_kill_is_not_run_again_unless_it_may_be(replicas, url, web):
    doomed = await replicas.start(app, url, only=["mailer"], env=hanging("mail"))
    run = await web.start("mailer", "go")
    await replicas.ledger.wait("mail")
    await replicas.start(app, url, only=["mailer"])
    doomed.kill()

    assert (await run.result()).text == "done"
    [row] = await tool_rows(web, run.session_id)
    assert row.metadata["helixToolFailed"]
    assert replicas.ledger.count("mail") == 1


async def test_parallel_results_keep_their_calls_across_a_crash(replicas, url, web):
    doomed = await replicas.start(app, url, only=["parallel"], env=hanging("part-2"))
    run = await web.start("parallel", "go")
    await replicas.ledger.wait("part-2")
    await eventually(lambda: count(url, "helix.agent_staging WHERE result IS NOT NULL") == 2)
    doomed.kill()
    replicas.spawn(app, url, only=["parallel"])

    assert (await run.result()).state == {"parts": [1, 2, 3]}
    assert await tool_results(web, run.session_id) == ["part 1", "part 2", "part 3"]
    assert [event["event"] for event in replicas.ledger.events()] == ["part-3", "part-1", "part-2", "part-2"]


async def test_a_frozen_replica_that_wakes_writes_nothing_and_takes_new_work(replicas, url, web):
    frozen = await replicas.start(app, url, only=["talker"], env=hanging("model"))
    run = await web.start("talker", "go")
    await replicas.ledger.wait("model")
    await eventually(lambda: count(url, "helix.agent_chunks WHERE body LIKE '%text_delta%'"))
    freeze(replicas, frozen)
    heir = await replicas.start(app, url, only=["talker"])
    assert (await run.result()).text == f"from {heir.pid}"
    await heir.drain()
    stored = await history(web, run.session_id), await all_chunks(web, run.session_id)

    replicas.ledger.record("go")
    frozen.thaw()

    assert (await web.run("talker", "again")).text == f"from {frozen.pid}"
    await frozen.drain()
    assert (await history(web, run.session_id), await all_chunks(web, run.session_id)) == stored
    assert "Traceback" not in frozen.log
    assert streamed_text(stored[1], run.session_id) == f"from {heir.pid}"


async def test_a_replica_frozen_inside_a_tools_transaction_loses_its_row_locks(replicas, url, web):
    sql(url, "CREATE TABLE accounts AS SELECT 0 AS paid")
    frozen = await replicas.start(app, url, only=["payer"], env=hanging("pay"))
    run = await web.start("payer", "go")
    await replicas.ledger.wait("pay")
    freeze(replicas, frozen)
    heir = await replicas.start(app, url, only=["payer"])
    assert (await run.result(timeout=60)).text == "done"

    replicas.ledger.record("go")
    frozen.thaw()
    await frozen.drain()

    assert column(url, "SELECT paid FROM accounts") == [1]
    assert await tool_results(web, run.session_id) == [heir.pid]


async def test_a_replica_frozen_while_it_dequeues_does_not_hold_up_the_queue(replicas, url, web, proxy):
    frozen = await replicas.start(app, proxy.url, only=["batch"])
    dequeue = proxy.hold(b"FOR UPDATE NOWAIT", on_fire=frozen.freeze)
    run = await web.start("batch", "go")
    await dequeue.wait_async()
    await dequeue.release_async()
    heir = await replicas.start(app, url, only=["batch"])

    assert (await run.result(timeout=45)).text == "done"
    assert await tool_results(web, run.session_id) == [heir.pid]


async def test_a_lock_on_the_old_workflow_does_not_hold_up_a_takeover(replicas, url, web):
    doomed = await replicas.start(app, url, only=["worker"], env=hanging("work"))
    run = await web.start("worker", "go")
    await replicas.ledger.wait("work")
    with psycopg.connect(url) as holder:
        holder.execute("SELECT FROM helix.workflow_status FOR UPDATE")
        doomed.kill()
        replicas.spawn(app, url, only=["worker"])
        assert (await run.result(timeout=60)).text == "done"
    await eventually(lambda: count(url, "helix.workflow_status WHERE status = 'CANCELLED'") == 1)


async def test_an_outage_is_not_taken_for_death_by_the_first_replica_back(replicas, url, web, proxy):
    lease = {"failover_after": 6.0}
    with CuttingProxy(url) as judges_link:
        await replicas.start(app, proxy.url, only=["mailer"], env=hanging("mail"), **lease)
        run = await web.start("mailer", "go")
        await replicas.ledger.wait("mail")
        await replicas.start(app, judges_link.url, only=["mailer"], **lease)

        beats = "SELECT alive_until FROM helix.agent_replicas WHERE alive_until > now()"

        for link in (proxy, judges_link):
            link.refuse()
            link.cut_all()
        await eventually(lambda: not column(url, beats))
        judges_link.restore()
        # A verdict would come with the first beats, so wait for a second one.
        first = await eventually(lambda: column(url, beats))
        await eventually(lambda: column(url, beats) != first)
        proxy.restore()
        await eventually(lambda: len(column(url, beats)) == 2)
        replicas.ledger.record("go")

        assert (await run.result()).text == "done"
    assert await tool_results(web, run.session_id) == ["sent"]
    assert await takeovers(web, run) == 0


async def test_a_verdict_that_an_outage_delayed_spares_those_alive_when_it_was_reached(replicas, url, web):
    doomed = await replicas.start(app, url, only=["worker"], env=hanging("work"))
    run = await web.start("worker", "go")
    await replicas.ledger.wait("work")
    doomed.kill()
    [lapsed] = await eventually(
        lambda: column(url, "SELECT alive_until FROM helix.agent_replicas WHERE alive_until < now()")
    )

    assert await ownership.release_orphans(web._service.reads.db, lapsed - timedelta(seconds=1)) == []
    assert await ownership.release_orphans(web._service.reads.db, lapsed) == [
        (run.session_id, run.run_id, "worker")
    ]


async def test_a_blocked_event_loop_is_not_taken_for_death(replicas, url, web):
    for replica in [replicas.spawn(app, url, only=["hog"]) for _ in range(2)]:
        await replica.opened()
    run = await web.start("hog", "go")
    await run.result()
    assert await tool_results(web, run.session_id) == ["woke"]
    assert await takeovers(web, run) == 0


async def test_a_run_survives_the_end_of_all_backends_during_a_model_call(replicas, url, web):
    replica = await replicas.start(app, url, only=["talker"], env=hanging("model"), failover_after=8)
    run = await web.start("talker", "go")
    await replicas.ledger.wait("model")
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    assert len(sql(url, f"SELECT pg_terminate_backend(pid) {others}")) >= 3
    replicas.ledger.record("go")

    assert (await run.result()).text == f"from {replica.pid}"
    assert replicas.ledger.count("model") == 1
    assert (await web.run("talker", "next")).status == "completed"


async def test_runs_finish_when_postgres_restarts_while_they_are_being_recovered(replicas):
    with ThrowawayPostgres() as server:
        migrate(server.url)
        async with Helix(server.url, worker=False) as web:
            doomed = await replicas.start(app, server.url, only=["worker"], env=hanging("work"))
            runs = [await web.start("worker", "go") for _ in range(5)]
            await replicas.ledger.wait("work", times=5)
            doomed.kill()
            heir = await replicas.start(app, server.url, only=["worker"], env=hanging("work"))
            await replicas.ledger.wait("work", pid=heir.pid)
            await asyncio.to_thread(server.restart, crash=True)
            replicas.ledger.record("go")

            assert [result.text for result in await results(runs)] == ["done"] * 5
            assert replicas.ledger.count("worked") == 5
            await heir.drain()


async def test_a_run_that_is_taken_over_goes_ahead_of_its_queues_backlog(replicas, url, web):
    options = {"only": ["batch"], "concurrency": 1}
    doomed = await replicas.start(app, url, env=hanging("work"), **options)
    runs = [await web.start("batch", "go") for _ in range(4)]
    first = await replicas.ledger.wait("work")
    await eventually(lambda: count(url, "helix.workflow_status WHERE status = 'ENQUEUED'") == 3)
    doomed.kill()
    replicas.spawn(app, url, **options)

    await results(runs)
    assert replicas.ledger.events("worked")[0]["session"] == first["session"]


async def test_an_answer_given_while_a_replica_is_cut_off_wakes_its_run_and_its_readers(web, proxy):
    agent = agent_calling("ship", tools=[tool(lambda: "shipped", name="ship", requires_approval=True)])
    async with Helix(proxy.url, agents=[agent]) as helix:
        [call] = (await helix.run(agent, "go", session_id="s")).pending
        proxy.refuse()
        proxy.cut_all()
        answer = await web.approve("s", call.tool_call_id)
        reader = asyncio.create_task(helix.result("s", run_id=answer.run_id))
        assert not (await helix.health()).ok
        proxy.restore()
        assert (await reader).text == "done"
