"""Shutdown, rolling deploys and rollbacks, and workflows that DBOS would leave stranded."""

import asyncio
import subprocess
import sys
import textwrap

import pytest
from dbos import DBOS

from helix_dbos import Helix, QueueLimits, SetupError
from tests.support.deployments import app, app_with_own_dbos, hanging, results
from tests.support.operating import ROOT, Gate, column, count, echo, sql, takeovers, tool_results
from tests.support.waiting import eventually


async def test_shutdown_lets_a_run_finish_and_leaves_new_ones_to_others(url):
    gate = Gate()
    helix = await Helix(url, agents=[gate.agent], drain_timeout=60).__aenter__()
    run = await helix.start(gate.agent, "go")
    await eventually(lambda: gate.inside)
    assert (await helix.health()).runs == 1
    closing = asyncio.create_task(helix.__aexit__())
    await eventually(lambda: not helix._service.reads.worker.accepting)
    assert "draining" in (await helix.health()).problem
    late = await helix.start(gate.agent, "go")
    gate.open()
    await closing

    assert gate.entered == [run.session_id]
    assert count(url, "helix.workflow_status WHERE status <> 'SUCCESS'") == 0
    async with helix:
        assert (await run.result(timeout=0)).text == "done"
        assert (await late.result()).text == "done"


async def test_a_draining_replica_hands_over_to_one_that_starts_meanwhile(replicas, url, web):
    # With so long a lease, only a hand-over can move the runs in time.
    options = {"only": ["worker"], "failover_after": 600}
    old = await replicas.start(app, url, env=hanging("work"), drain_timeout=1, **options)
    runs = [await web.start("worker", "go") for _ in range(3)]
    await replicas.ledger.wait("work", times=3)
    old.terminate()
    new = replicas.spawn(app, url, **options)

    assert [result.text for result in await results(runs)] == ["done"] * 3
    assert await tool_results(web, runs[0].session_id) == [new.pid]
    assert await old.exited() == 0
    assert "Traceback" not in replicas.logs()


@pytest.mark.parametrize("outage", [False, True])
def test_a_process_exits_despite_a_stuck_tool_and_a_silent_database(url, proxy, outage):
    program = """
        import sys, threading, time
        from helix_dbos import Helix, QueueLimits, tool
        from tests.support.agents import agent_calling

        began = threading.Event()
        hang = tool(lambda: began.set() or time.sleep(600), name="hang")
        agent = agent_calling("hang", tools=[hang], queue=QueueLimits(concurrency=1))
        Helix(sys.argv[1], agents=[agent], drain_timeout=0).blocking().start(agent, "go")
        began.wait()
        input("ready\\n")
    """
    command = [sys.executable, "-c", textwrap.dedent(program), proxy.url]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            if outage:
                proxy.black_hole_all()
            process.communicate(b"\n", timeout=90)
        finally:
            process.kill()
    assert process.returncode == 0
    assert column(url, "SELECT status FROM helix.agent_sessions") == ["active" if outage else "queued"]


async def test_a_run_outlives_a_deploy_with_new_tools_and_then_its_rollback(replicas, url, web):
    first = await replicas.start(app, url, only=["worker"], env=hanging("work"))
    run = await web.start("worker", "go")
    await replicas.ledger.wait("work")
    first.kill()

    sql(url, "INSERT INTO helix.agent_migrations (version, name) VALUES (999, 'later')")
    sql(url, "UPDATE helix.dbos_migrations SET version = version + 1")
    sql(url, "ALTER TABLE helix.agent_sessions ADD COLUMN added_later text")
    second = await replicas.start(app, url, only=["worker"], release=2, env=hanging("work"))
    await replicas.ledger.wait("work", pid=second.pid)
    await second.drain()
    rolled_back = replicas.spawn(app, url, only=["worker"])

    assert (await run.result()).text == "done"
    assert await tool_results(web, run.session_id) == [rolled_back.pid]
    assert await takeovers(web, run) == 2


async def test_a_replica_takes_only_the_agents_that_it_knows(replicas, url, web):
    stranger = await replicas.start(app, url, only=["echo"])
    run = await web.start("worker", "go")
    assert (await web.run("echo", "hi")).text == "echo hi"
    assert sql(url, "SELECT status, epoch FROM helix.agent_sessions WHERE agent = 'worker'") == [
        ("queued", 1)
    ]

    knowing = replicas.spawn(app, url, only=["worker"])
    await run.result()
    assert await tool_results(web, run.session_id) == [knowing.pid]
    await stranger.drain()


async def test_runs_queued_under_a_hosts_old_version_move_to_the_new_one(replicas, url, web):
    options = {"only": ["batch"], "concurrency": 1}
    old = await replicas.start(app_with_own_dbos, url, version="v1", env=hanging("work"), **options)
    runs = [await web.start("batch", "go") for _ in range(3)]
    await replicas.ledger.wait("work")
    await eventually(lambda: count(url, "dbos.workflow_status WHERE status = 'ENQUEUED'") == 2)
    old.kill()
    replicas.spawn(app_with_own_dbos, url, version="v2", **options)

    assert [result.text for result in await results(runs)] == ["done"] * 3
    assert replicas.ledger.count("worked") == 3
    old_statuses = "SELECT DISTINCT status FROM dbos.workflow_status WHERE application_version = 'v1'"
    await eventually(lambda: column(url, old_statuses) == ["CANCELLED"])


async def test_a_run_whose_workflow_is_lost_gets_another(url):
    gate = Gate(queue=QueueLimits(concurrency=1))
    async with Helix(url, agents=[gate.agent], failover_after=2) as helix:
        runs = [await helix.start(gate.agent, "go")]
        await eventually(lambda: gate.inside)
        runs += [await helix.start(gate.agent, "go") for _ in range(4)]
        await eventually(lambda: count(url, "helix.workflow_status WHERE status = 'ENQUEUED'") == 4)
        running, missing, cancelled, dead, outdated = (
            helix._service.sessions.workflows.id_of(run.run_id, 1) for run in runs
        )
        await asyncio.to_thread(DBOS.delete_workflows, [missing])
        await asyncio.to_thread(DBOS.cancel_workflows, [cancelled, running])
        for name, change in (
            (dead, "status = 'MAX_RECOVERY_ATTEMPTS_EXCEEDED'"),
            (outdated, "application_version = 'gone'"),
        ):
            sql(url, f"UPDATE helix.workflow_status SET {change} WHERE workflow_uuid = %s", name)
        gate.open()

        assert [result.text for result in await results(runs)] == ["done"] * 5
    assert sorted(gate.entered) == sorted(run.session_id for run in runs)


async def test_the_app_refuses_a_database_that_is_not_migrated_and_runs_no_ddl(empty_database_url):
    with pytest.raises(SetupError, match="Run: helix-dbos migrate"):
        async with Helix(empty_database_url, agents=[echo()]):
            pass
    assert count(empty_database_url, "pg_namespace WHERE nspname IN ('helix', 'dbos')") == 0
