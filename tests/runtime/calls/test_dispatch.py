"""The calls of one reply take turns, and one that is waiting for its turn has not begun."""

import asyncio

import pytest

from helix_dbos import Helix, Hooks, InvalidInputError, ToolContext, tool
from helix_dbos.testing import Call
from tests.support.agents import agent_calling, tool_rows
from tests.support.deployments import FAST, hanging, reach
from tests.support.operating import count
from tests.support.waiting import eventually


def jobs(calls):
    return [Call("job", {"number": number}, id=f"job{number}") for number in range(calls)]


class Jobs:
    """An agent whose calls each end when the test lets them."""

    def __init__(self, calls, *, hooks=None, **options):
        self.begun, self.most_at_once, self._running = [], 0, 0
        self.gates = [asyncio.Event() for _ in range(calls)]
        self.agent = agent_calling(*jobs(calls), tools=[tool(self.job, **options)], hooks=hooks)

    async def job(self, ctx: ToolContext, number: int) -> int:
        self.begun.append(number)
        self._running += 1
        self.most_at_once = max(self.most_at_once, self._running)
        await self.gates[number].wait()
        ctx.state.setdefault("done", []).append(number)
        self._running -= 1
        return number

    async def have_begun(self, calls):
        await eventually(lambda: len(self.begun) >= calls)

    def open_all(self):
        for gate in self.gates:
            gate.set()


async def test_32_calls_run_at_once_and_only_they_have_start_marks(serve, url):
    work = Jobs(80)
    run = await (await serve(work.agent)).start(work.agent, "go")
    await work.have_begun(32)
    assert count(url, "helix.agent_staging") == 32
    work.gates[7].set()
    await work.have_begun(33)
    assert (work.begun, count(url, "helix.agent_staging")) == (list(range(33)), 33)
    work.open_all()
    assert (await run.result()).state == {"done": list(range(80))}
    assert (work.most_at_once, len(work.begun)) == (32, 80)


@pytest.mark.parametrize(
    ("size", "bound", "at_once"), [(1_100_000, None, 9), (6_000_000, None, 4), (1_100_000, 11, 11)]
)
async def test_fewer_calls_run_at_once_beside_a_large_state_unless_the_app_says(
    serve, url, size, bound, at_once
):
    work = Jobs(12)
    helix = await serve(work.agent, max_parallel_calls=bound)
    run = await helix.start(work.agent, "go", state={"notes": "x" * size})
    await work.have_begun(at_once)
    assert count(url, "helix.agent_staging") == at_once
    work.open_all()
    assert (await run.result()).state["done"] == list(range(12))
    assert work.most_at_once == at_once


async def test_a_call_that_waited_starts_from_the_same_state_as_the_first(serve):
    def job(ctx: ToolContext, number: int):
        ctx.state[f"saw{number}"] = len(ctx.state)

    helix = await serve(agent := agent_calling(*jobs(3), tools=[job]), max_parallel_calls=1)
    assert (await helix.run(agent, "go")).state == {"saw0": 0, "saw1": 0, "saw2": 0}


async def test_a_timeout_does_not_run_while_its_call_waits(serve):
    async def job(number: int):
        if number < 2:
            await asyncio.Event().wait()

    helix = await serve(
        agent := agent_calling(*jobs(3), tools=[tool(job, timeout=0.3)]), max_parallel_calls=1
    )
    await helix.run(agent, "go", session_id="s")
    assert [row.tool_result.failed for row in await tool_rows(helix, "s")] == [True, True, False]


async def test_calls_that_need_approval_hold_no_turn_and_are_all_asked_at_once(serve):
    work = Jobs(5, requires_approval=lambda call: call.arguments["number"] < 4)
    work.open_all()
    result = await (await serve(work.agent, max_parallel_calls=2)).run(work.agent, "go")
    assert [call.tool_call_id for call in result.pending] == ["job0", "job1", "job2", "job3"]
    assert work.begun == [4]


async def test_a_stop_closes_the_waiting_calls_as_never_begun(serve):
    work = Jobs(5)
    helix = await serve(work.agent, max_parallel_calls=2)
    run = await helix.start(work.agent, "go", session_id="s")
    await work.have_begun(2)
    await helix.interrupt("s")
    assert (await run.result()).status == "interrupted"
    rows = await tool_rows(helix, "s")
    assert all("not executed" in row.text for row in rows)
    assert ["It had begun" in row.text for row in rows] == [True, True, False, False, False]
    assert work.begun == [0, 1]


async def test_no_call_begins_once_the_run_is_to_fail_and_a_retry_runs_each_once(serve):
    failures = [ValueError("not now")]

    def fail_once(event):
        if failures:
            raise failures.pop()

    work = Jobs(3, hooks=Hooks(after_tool=fail_once))
    work.open_all()
    helix = await serve(work.agent, max_parallel_calls=1)
    assert ((await helix.run(work.agent, "go", session_id="s")).status, work.begun) == ("failed", [0])
    assert (await (await helix.retry("s")).result()).state == {"done": [0, 1, 2]}
    assert work.begun == [0, 1, 2]


def app(url, **options):
    async def job(number: int) -> int:
        await reach("job", number=number)
        return number

    return Helix(url, agents=[agent_calling(*jobs(5), tools=[job])], max_parallel_calls=2, **FAST | options)


def runs_of(replicas):
    return sorted((event["number"], event["pid"]) for event in replicas.ledger.events("job"))


async def test_after_a_kill_the_waiting_calls_run_and_only_those_cut_off_are_unknown(replicas, url, web):
    doomed = await replicas.start(app, url, env=hanging("job"))
    run = await web.start("agent", "go")
    await replicas.ledger.wait("job", times=2)
    doomed.kill()
    heir = replicas.spawn(app, url)

    assert (await run.result()).text == "done"
    rows = await tool_rows(web, run.session_id)
    assert all("unknown" in row.text for row in rows[:2])
    assert [row.tool_result.result for row in rows[2:]] == [2, 3, 4]
    assert runs_of(replicas) == list(enumerate([doomed.pid] * 2 + [heir.pid] * 3))


async def test_a_closing_process_finishes_the_running_calls_and_leaves_the_waiting_ones(serve, web):
    first, second = Jobs(5), Jobs(5)
    leaving = await serve(first.agent, max_parallel_calls=2, drain_timeout=60)
    run = await web.start("agent", "go")
    await first.have_begun(2)
    worker = leaving._runtime.health.worker
    closing = asyncio.create_task(leaving.__aexit__())
    await eventually(lambda: not worker.accepting)
    worker._replica.winding_down.set()  # As when half of `drain_timeout` has passed.
    first.open_all()
    await closing
    second.open_all()
    await serve(second.agent)

    assert (await run.result()).state == {"done": [0, 1, 2, 3, 4]}
    assert (first.begun, sorted(second.begun)) == ([0, 1], [2, 3, 4])


@pytest.mark.parametrize("bound", [0, -1, 1.5, "8"])
def test_a_bound_that_is_no_count_is_refused(bound):
    with pytest.raises(InvalidInputError, match="max_parallel_calls"):
        Helix("postgresql://localhost/unused", max_parallel_calls=bound)
