"""What DBOS's own tools show of a run."""

import asyncio
from datetime import timedelta

import pytest
from dbos import DBOS

from helix_dbos import Hooks, WaitFor
from helix_dbos.runtime.engine import functions
from tests.support.schedules import NOT_SOON, tick
from tests.support.scripts import Team, ask, obedient, plan
from tests.support.waiting import eventually


async def recorded(run_id):
    """A run's workflow, once it has ended, and its steps."""

    def find():
        return [
            found
            for found in DBOS.list_workflows(name="helix.run", status="SUCCESS")
            if run_id in found.workflow_id
        ]

    [found] = await eventually(lambda: asyncio.to_thread(find))
    return found, await asyncio.to_thread(DBOS.list_workflow_steps, found.workflow_id)


@pytest.mark.parametrize("hooks", [None, Hooks(on_message=id, after_tool=id, on_agent_complete=id)])
async def test_each_agent_step_is_a_dbos_step_that_names_its_checkpoint(serve, hooks):
    team = Team(hooks=hooks)
    helix = await serve(team.root)
    result = await helix.run(team.root, plan(*[("note", {})] * 24), session_id="s")
    found, steps = await recorded(result.run_id)

    last_of_step = {checkpoint.step: checkpoint.id for checkpoint in await helix.checkpoints("s")}
    assert [(step["function_name"], step["output"]) for step in steps] == [
        ("helix.step", {"session": "s", "step": n, "checkpoint": last_of_step[n], "status": status})
        for n, status in enumerate(["active"] * 24 + ["completed"], 1)
    ]
    assert {"s", "root", result.run_id} <= set(found.input["args"])


async def test_a_step_that_pauses_is_recorded_by_both_of_its_runs(serve):
    team = Team()
    helix = await serve(team.root)
    paused = await helix.run(team.root, plan(("pay", {})), session_id="s")
    answered = await helix.approve("s", paused.pending[0].tool_call_id)
    told = [
        [(step["output"]["step"], step["output"]["status"]) for step in (await recorded(run_id))[1]]
        for run_id in (paused.run_id, answered.run_id)
    ]
    assert told == [[(1, "paused")], [(1, "active"), (2, "completed")]]


@pytest.fixture
def all_opened_by_entries(sql, monkeypatch):
    """A function that says whether there are so many runs, and each appeared during a call of the entry."""
    opened, entry = set(), functions._entry

    def runs():
        return {run_id for (run_id,) in sql("SELECT id::text FROM helix.agent_runs")}

    async def watched(*arguments):
        before = runs()
        try:
            return await entry(*arguments)
        finally:
            opened.update(runs() - before)

    monkeypatch.setattr(functions, "_entry", watched)
    return lambda count: len(opened) == count and opened == runs()


async def test_every_run_is_opened_by_the_decorated_function(serve, sql, all_opened_by_entries):
    team = Team()
    helix = await serve(team.root)
    paused = await helix.run(team.root, plan(ask("mid", ("pay", {}))), session_id="s")
    await helix.abort("s")
    await (await helix.retry("s")).result()
    await helix.approve("s", paused.pending[0].tool_call_id)
    await helix.result("s")
    await helix.fork("s", (await helix.checkpoints("s")).items[0].id)
    await helix.resume("s", plan(("hurry", {})))
    await eventually(lambda: sql("SELECT 1 FROM helix.agent_runs WHERE status = 'completed' OFFSET 2"))

    await eventually(lambda: all_opened_by_entries(9))
    kinds = {entry for (entry,) in sql("SELECT entry FROM helix.agent_runs")}
    assert kinds == {"start", "resume", "retry", "answer", "fork"}


async def test_mail_timers_signals_and_ticks_open_their_runs_by_it_too(serve, url, all_opened_by_entries):
    def wait() -> WaitFor:
        return WaitFor("k")

    helix = await serve(obedient("agent", tools=[wait]))
    await (await helix.send("agent", plan(("wait", {})), session_id="s")).result()
    await helix.signal("k")
    await helix.result("s")
    await (await helix.send("agent", plan(), session_id="s", at=timedelta(seconds=0.1))).result()
    await helix.schedule("digest", "agent", plan(), cron=NOT_SOON)
    await tick(helix, url, "digest")
    await eventually(lambda: all_opened_by_entries(4))
