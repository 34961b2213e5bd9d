"""Overflow, and an agent's limits across replicas."""

import asyncio
import threading

from helix_dbos import Helix, QueueLimits, tool
from helix_dbos.testing import Call
from tests.support.agents import agent_calling
from tests.support.deployments import app, hanging, results
from tests.support.operating import Gate, column, count, echo, takeovers
from tests.support.waiting import eventually


async def test_runs_past_the_cap_wait_their_turn_and_children_take_no_slot(url):
    gate = Gate()
    parent = agent_calling(Call("gated", {"message": "go"}), name="parent", tools=[gate.agent.as_tool()])
    async with Helix(url, agents=[parent], max_concurrent_runs=2) as helix:
        runs = [await helix.start(parent, "go") for _ in range(7)]
        await eventually(lambda: gate.inside == 2)
        assert len((await helix.sessions(status="queued")).items) == 5
        gate.open()
        assert [result.text for result in await results(runs)] == ["done"] * 7
    assert gate.most_inside == 2


async def test_a_full_replicas_overflow_is_run_by_one_that_has_room(replicas, url):
    stuck = Gate("worker")
    async with Helix(url, agents=[stuck.agent], max_concurrent_runs=2, drain_timeout=0) as full:
        runs = [await full.start("worker", "go") for _ in range(6)]
        await eventually(lambda: (stuck.inside, len(full._service.reads.worker.held)) == (2, 2))
        replicas.spawn(app, url, only=["worker"])

        assert [result.text for result in await results(runs[2:])] == ["done"] * 4
        assert [await takeovers(full, run) for run in runs] == [0] * 6
        assert len(stuck.entered) == 2


async def test_concurrency_holds_across_replicas_and_never_starves_chat(replicas, url, web):
    options = {"only": ["batch", "echo"], "max_concurrent_runs": 2, "failover_after": 8}
    for replica in [replicas.spawn(app, url, env=hanging("work"), **options) for _ in range(2)]:
        await replica.opened()
    runs = [await web.start("batch", "go") for _ in range(8)]
    await replicas.ledger.wait("work", times=2)

    chats = await asyncio.gather(*(web.run("echo", "hi") for _ in range(5)))
    assert {chat.text for chat in chats} == {"echo hi"}
    assert replicas.ledger.count("work") == 2

    replicas.ledger.record("go")
    await results(runs)
    running = 0
    for event in replicas.ledger.events():
        running += {"work": 1, "worked": -1}.get(event["event"], 0)
        assert running <= 2


async def test_starts_keep_to_their_rate(url):
    batch = echo("batch", queue=QueueLimits(max_starts=3, period=3600))
    async with Helix(url, agents=[batch, echo()], max_concurrent_runs=1) as helix:
        runs = [await helix.start(batch, "hi") for _ in range(5)]
        await results(runs[:3])
        await eventually(lambda: count(url, "helix.workflow_status WHERE status = 'ENQUEUED'") == 2)
    async with Helix(url, agents=[batch, echo()]) as later, Helix(url, worker=False) as web:
        assert (await web.run("echo", "hi")).text == "echo hi"
        assert len((await later.sessions(agent=batch, status="queued")).items) == 2

        await later.abort(runs[3].session_id)
        assert (await later.result(runs[3].session_id)).error.code == "framework_cancelled"


async def test_a_draining_replica_leaves_the_backlog_where_it_is(url):
    gate, other = Gate(queue=QueueLimits(concurrency=1)), Gate("other")
    helix = await Helix(url, agents=[gate.agent, other.agent], drain_timeout=4).__aenter__()
    await helix.start(other.agent, "keeps the drain going")
    for _ in range(4):
        await helix.start(gate.agent, "go")
    await eventually(
        lambda: gate.inside and count(url, "helix.workflow_status WHERE status = 'ENQUEUED'") == 3
    )
    asyncio.get_running_loop().call_later(0.5, gate.open)
    await helix.__aexit__()

    assert column(url, "SELECT epoch FROM helix.agent_sessions WHERE agent = 'gated'") == [1] * 4
    assert count(url, "helix.workflow_status WHERE status = 'ENQUEUED'") == 3


async def test_a_process_that_is_no_worker_executes_nothing_that_it_knows(url):
    agent = echo()
    async with Helix(url, agents=[agent], worker=False) as web:
        run = await web.start(agent, "hi")
        assert (await web.session(run.session_id)).status == "queued"
        assert count(url, "helix.agent_replicas") == 0
        async with Helix(url, agents=[echo()]):
            assert (await run.result()).text == "echo hi"
    assert agent.model.requests == []


async def test_a_status_is_read_while_100_callers_wait_for_sync_tools(url):
    sleeping, wake = [], threading.Event()

    @tool
    def nap() -> str:
        """Hold a thread."""
        sleeping.append(True)
        return str(wake.wait(100))

    agent = agent_calling("nap", tools=[nap])
    async with Helix(url, agents=[agent], failover_after=30) as helix:
        callers = asyncio.gather(*(helix.run(agent, "go", session_id=f"s{n}") for n in range(100)))
        await eventually(lambda: len(sleeping) == 100)
        assert (await helix.session("s0")).status == "active"
        assert await asyncio.to_thread(str, "free") == "free"
        wake.set()
        assert {result.text for result in await callers} == {"done"}
