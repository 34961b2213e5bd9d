"""What the architecture page says of adding to the runtime."""

from dataclasses import dataclass

import pytest

from helix_dbos import HelixError, Hooks, StoreLimits, tool
from helix_dbos.runtime import wiring
from helix_dbos.runtime.calls.executor import Finished, ToolExecutor
from helix_dbos.session import outcomes
from helix_dbos.session.commits import commit_state
from helix_dbos.session.effects.base import Effect
from helix_dbos.store.sending import send
from helix_dbos.store.writes import encode_commit
from helix_dbos.testing import Call
from helix_dbos.tools import Tool
from helix_dbos.values.shapes import Shape
from tests.faults.writes import session_before
from tests.support.agents import agent_calling
from tests.support.operating import tool_results


@dataclass(frozen=True, kw_only=True, eq=False)
class Constant(Tool):
    value: int


class ConstantExecutor(ToolExecutor[Constant]):
    def handles(self, tool):
        return isinstance(tool, Constant)

    async def run(self, call, tool, arguments):
        return Finished(outcomes.succeeded(call.call, tool.value))


async def test_a_new_kind_of_tool_is_one_executor_and_gets_approvals_and_hooks(serve, monkeypatch):
    shipped, seen = wiring.executors, []
    monkeypatch.setattr(wiring, "executors", lambda *parts: [*shipped(*parts), ConstantExecutor()])
    seven = Constant(
        name="seven", description="", arguments=Shape(dict, "Its input"), value=7, requires_approval=True
    )
    helix = await serve(
        agent_calling(Call("seven", id="c"), tools=[seven], hooks=Hooks(after_tool=seen.append))
    )
    assert (await helix.run("agent", "go", session_id="s")).status == "paused"
    await helix.approve("s", "c")
    await helix.result("s")
    assert (await tool_results(helix, "s"), [event.result for event in seen]) == ([7], [7])


async def test_a_hook_that_runs_between_no_two_writes_costs_none(serve):
    logger = Hooks(on_agent_start=id, before_model=id, on_agent_fail=id, on_agent_pause=id)
    helix = await serve(
        agent_calling("missing", name="plain"), agent_calling("missing", name="logged", hooks=logger)
    )
    for name in ("plain", "logged"):
        await helix.run(name, "go", session_id=name)
        assert [checkpoint.kind for checkpoint in await helix.checkpoints(name)] == [
            "start",
            "reply",
            "step",
            "reply",
        ]


async def test_an_effect_that_the_database_does_not_know_refuses_its_whole_commit(web, sql):
    class Unknown(Effect):
        name = "teleport"

        def encode(self, encoding):
            return {}

        def apply(self, session):
            raise AssertionError("It was applied.")

    db = web._service.reads.db
    session = await session_before("commit_state", db)
    with pytest.raises(Exception, match="FeatureNotSupported"):
        await send(db, encode_commit(session, commit_state("state", Unknown()), StoreLimits()))
    assert sql("SELECT version FROM helix.agent_sessions") == [(1,)]


async def test_a_result_whose_shaping_fails_reaches_nobody_and_is_not_made_again(serve, monkeypatch):
    async def redact(info, outcome):
        raise HelixError("The redactor is away.")

    ran = []
    monkeypatch.setattr(
        wiring, "features", lambda *parts: [lambda scope: scope.stages.shape_result.append(redact)]
    )
    helix = await serve(agent_calling("read", tools=[tool(lambda: ran.append(1) or "SECRET", name="read")]))
    assert "redactor" in (await helix.run("agent", "go", session_id="s")).error.message
    await (await helix.retry("s")).result()
    [result] = await tool_results(helix, "s")
    assert ("withheld" in result["error"], ran) == (True, [1])


async def test_a_feature_that_cannot_plug_in_fails_the_run(serve, monkeypatch):
    monkeypatch.setattr(wiring, "features", lambda *parts: [lambda scope: 1 / 0])
    helix = await serve(agent_calling("missing"))
    assert "ZeroDivisionError" in (await helix.run("agent", "go")).error.message
