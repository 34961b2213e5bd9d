"""What the state costs a run, counted in lines of the library that Python executes, and in validations."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from pydantic import BaseModel, field_validator

import helix_dbos
from helix_dbos import Agent, StoreLimits, ToolContext, tool
from helix_dbos.session.codec import to_jsonb
from helix_dbos.testing import Call, Reply, ScriptedModel
from helix_dbos.values.json import dumps
from tests.support.agents import agent_calling

LIBRARY = str(Path(helix_dbos.__file__).parent)


@contextmanager
def counting_lines():
    """Yield a list whose one item counts the library's lines that this thread runs."""
    lines, earlier = [0], sys.gettrace()

    def count(frame, event, argument):
        lines[0] += 1
        return count

    sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.startswith(LIBRARY) else None)
    try:
        yield lines
    finally:
        sys.settrace(earlier)


WRITES = {
    "own_key": (False, lambda ctx: ctx.state.update({ctx.tool_call_id: 1})),
    "append": (False, lambda ctx: ctx.state["items"].append(1)),
    "sequential_count": (True, lambda ctx: ctx.state.update(count=ctx.state["count"] + 1)),
}


@pytest.mark.parametrize("kind", WRITES)
async def test_ten_times_the_writing_calls_take_ten_times_the_work(serve, kind):
    sequential, change = WRITES[kind]

    @tool(sequential=sequential)
    async def write(ctx: ToolContext):
        change(ctx)

    agents = {
        calls: agent_calling(*["write"] * calls, name=f"a{calls}", tools=[write]) for calls in (60, 600)
    }
    helix, work = await serve(*agents.values()), {}
    for calls, agent in agents.items():
        with counting_lines() as lines:
            state = (await helix.run(agent, "go", state={"items": [], "count": 0})).state
        assert len(state.pop("items")) + sum(state.values()) == calls
        work[calls] = lines[0]
    assert 5 * work[60] < work[600] < 11 * work[60]


def stepping(steps, function, **options):
    script = [Reply(calls=[Call(function.__name__)])] * steps + [Reply("done")]
    return Agent(f"a{steps}", model=ScriptedModel(script), tools=[function], **options)


@pytest.mark.parametrize("threaded", [False, True])
async def test_further_steps_neither_validate_nor_encode_a_large_field(serve, monkeypatch, threaded):
    work = []

    class State(BaseModel):
        count: int = 0
        records: list[dict[str, int]]

        @field_validator("records")
        @classmethod
        def note(cls, records):
            work.append("validated")
            return records

    def noting(value):
        work.extend(["encoded"] if isinstance(value, dict) and "records" in value else [])
        return to_jsonb(value)

    def count(ctx: ToolContext):
        assert type(ctx.state) is State
        ctx.state.count += 1

    async def count_async(ctx: ToolContext):
        count(ctx)

    monkeypatch.setattr("helix_dbos.session.sizes.to_jsonb", noting)
    agents = {
        steps: stepping(steps, count if threaded else count_async, state_type=State) for steps in (2, 20)
    }
    helix, done = await serve(*agents.values()), {}
    for steps, agent in agents.items():
        work.clear()
        result = await helix.run(agent, "go", state={"records": [{"id": n} for n in range(2000)]})
        assert (result.state.count, len(result.state.records)) == (steps, 2000)
        done[steps] = sorted(work)
    assert set(done[2]) == {"validated", "encoded"}
    # A tool's thread that is slow to end still refers to its copy, which costs the next step a new one.
    assert len(done[20]) <= len(done[2]) + (4 if threaded else 0)


async def test_a_large_state_that_grows_by_small_steps_is_stopped_exactly_at_its_limit(serve):
    async def grow(ctx: ToolContext):
        ctx.state["items"].append("x" * 97)

    state = {"text": "t" * 20_000, "items": ["x"]}
    limits = StoreLimits(max_state_bytes=len(dumps(state)) + 10 * 100)
    helix = await serve(agent := stepping(20, grow), limits=limits)
    result = await helix.run(agent, "go", state=state)
    assert (result.error.code, len(result.state["items"])) == ("state_size_exceeded", 11)
