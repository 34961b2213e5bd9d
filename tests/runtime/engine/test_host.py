"""Beside a host that has DBOS workflows of its own."""

import asyncio
from datetime import timedelta

import pytest
from dbos import DBOS, SetWorkflowID

from helix_dbos import AgentAlreadyRunningError, Helix, QueueLimits, tool
from tests.support.agents import agent_calling, history
from tests.support.operating import Gate, column, count, echo, sql, tool_results
from tests.support.waiting import eventually, eventually_sync

host = {}


@DBOS.workflow()
async def ask(agent, session_id):
    try:
        run = await host["helix"].start(agent, "hi", session_id=session_id)
    except AgentAlreadyRunningError as error:
        return error.code
    return run.run_id, (await run.result()).text


@DBOS.workflow()
def ask_twice():
    first = host["helix"].run("echo", "one")
    return first.session_id, host["helix"].resume(first.session_id, "two").result().text


@DBOS.workflow()
def double(number):
    return 2 * number


@pytest.fixture
def configured(url):
    config = {
        "name": "shop",
        "system_database_url": url,
        "application_version": "shop-7",
        "log_level": "ERROR",
    }
    DBOS(config=config)
    yield
    DBOS.destroy()
    host.clear()


def crash_before_recording(url, workflow_id):
    """Leave a workflow as a kill would have, between an entry's commit and DBOS's record of it."""
    for table in ("operation_outputs", "workflow_output"):
        sql(url, f"DELETE FROM dbos.{table} WHERE workflow_uuid = %s", workflow_id)
    sql(url, "UPDATE dbos.workflow_status SET status = 'PENDING' WHERE workflow_uuid = %s", workflow_id)


async def test_helix_joins_the_hosts_dbos_and_leaves_it_as_it_was(url, configured):
    @tool
    def compute() -> int:
        """Start one of the host's workflows."""
        return DBOS.start_workflow(double, 21).get_result()

    DBOS.listen_queues(["orders"])
    DBOS.launch()
    agent = agent_calling("compute", tools=[compute], queue=QueueLimits(concurrency=1))
    async with Helix(url, agents=[agent]) as helix:
        assert await tool_results(helix, (await helix.run(agent, "go")).session_id) == [42]
        ours = "dbos.workflow_status WHERE name = 'helix.run' AND application_version = 'shop-7'"
        await eventually(lambda: count(url, f"{ours} AND status = 'SUCCESS'") == 1)
        assert (await helix._runtime.retention.expire(timedelta())).workflows == 1

    assert column(url, "SELECT name FROM dbos.workflow_status") == ["double"]
    assert count(url, "helix.workflow_status") == 0
    assert await asyncio.to_thread(double, 4) == 8


async def test_an_entry_in_a_hosts_workflow_is_checkpointed_with_its_refusal(url, configured):
    DBOS.launch()
    gate = Gate()
    async with Helix(url, agents=[echo(), gate.agent]) as host["helix"]:
        helix = host["helix"]
        busy = await helix.start(gate.agent, "go", session_id="busy")
        with SetWorkflowID("started"):
            started = await ask("echo", "s")
        with SetWorkflowID("refused"):
            assert await ask("gated", "busy") == "state_already_running"
        gate.open()
        await busy.result()

        for name, outcome in (("started", started), ("refused", "state_already_running")):
            assert (
                await (await DBOS.fork_workflow_async(name, 2)).get_result(polling_interval_sec=0.05)
                == outcome
            )
        assert len(await history(helix, "s")) == 2
        assert len((await helix.runs("busy")).items) == 1


async def test_a_workflow_recovered_by_the_launch_finds_helix_open_and_its_run_started(url, configured):
    DBOS.launch()
    async with Helix(url, agents=[echo()]) as host["helix"]:
        with SetWorkflowID("order-1"):
            started = await ask("echo", None)
    DBOS.destroy()
    crash_before_recording(url, "order-1")

    DBOS(config={"name": "shop", "system_database_url": url, "application_version": "shop-7"})
    async with Helix(url, agents=[echo()]) as host["helix"]:
        helix = host["helix"]
        assert "DBOS.launch()" in (await helix.health()).problem
        early = await helix.start("echo", "early")
        DBOS.launch()
        handle = await DBOS.retrieve_workflow_async("order-1")
        assert await handle.get_result(polling_interval_sec=0.05) == started
        assert (await early.result()).text == "echo early"
        assert (await helix.health()).ok
    assert count(url, "helix.agent_runs") == 2


def test_blocking_entries_are_steps_of_a_hosts_sync_workflow(url, configured):
    DBOS.launch()
    with Helix(url, agents=[echo()]).blocking() as host["helix"]:
        with SetWorkflowID("sync"):
            outcome = ask_twice()
        assert outcome[1] == "echo two"
        assert [step["function_name"] for step in DBOS.list_workflow_steps("sync")] == ["helix.entry"] * 2

        crash_before_recording(url, "sync")
        DBOS.resume_workflow("sync")
        eventually_sync(lambda: DBOS.get_workflow_status("sync").status == "SUCCESS")
        assert DBOS.get_workflow_status("sync").output == outcome
    assert count(url, "helix.agent_runs") == 2


@DBOS.workflow()
async def approve_and_fork(session_id, call_id, checkpoint_id):
    answer = await host["helix"].approve(session_id, call_id)
    return answer.status, answer.run_id, await host["helix"].fork(session_id, checkpoint_id)


async def test_answers_and_forks_are_steps_of_a_hosts_workflow(url, configured):
    DBOS.launch()
    agent = agent_calling("pay", tools=[tool(lambda: "paid", name="pay", requires_approval=True)])
    async with Helix(url, agents=[agent]) as host["helix"]:
        helix = host["helix"]
        [call] = (await helix.run(agent, "go", session_id="s")).pending
        with SetWorkflowID("manager"):
            outcome = await approve_and_fork(
                "s", call.tool_call_id, (await helix.checkpoints("s")).items[0].id
            )
        steps = await DBOS.list_workflow_steps_async("manager")
        assert (outcome[0], [step["function_name"] for step in steps]) == ("accepted", ["helix.entry"] * 2)

        crash_before_recording(url, "manager")
        again = await DBOS.resume_workflow_async("manager")
        assert await again.get_result(polling_interval_sec=0.05) == outcome
        assert len((await helix.sessions()).items) == 2


@DBOS.step()
async def tell(text):
    return text


@DBOS.workflow()
async def approve_all():
    helix = host["helix"]
    result = await helix.run("agent", "go")
    while result.pending:
        for call in result.pending:
            await helix.approve(result.session_id, call.tool_call_id)
        result = await helix.result(result.session_id)
    return await tell(result.text)


async def test_a_replayed_workflow_finds_the_pending_calls_that_it_has_answered_since(url, configured):
    DBOS.launch()
    agent = agent_calling("pay", "pay", tools=[tool(lambda: "paid", name="pay", requires_approval=True)])
    async with Helix(url, agents=[agent]) as host["helix"]:
        with SetWorkflowID("desk"):
            assert await approve_all() == "done"
        steps = [step["function_name"] for step in await DBOS.list_workflow_steps_async("desk")]
        assert steps == ["helix.entry", "helix.result", "helix.entry", "helix.entry", "helix.result", "tell"]
        again = await DBOS.fork_workflow_async("desk", len(steps) + 1)
        assert await again.get_result(polling_interval_sec=0.05) == "done"
    assert count(url, "helix.agent_runs") == 2
