"""Models and tools that a function chooses for each run."""

import gc
import weakref
from decimal import Decimal

import pytest

from helix_dbos import Agent, Helix, InvalidInputError, ModelCapabilities, tool
from helix_dbos.testing import Call, Reply, ScriptedModel
from helix_dbos.tools import Toolset
from tests.support.agents import agent_calling, calling, tool_rows
from tests.support.deployments import results
from tests.support.operating import echo, tool_results
from tests.support.replicas import die, ledger
from tests.support.waiting import eventually
from tests.support.windows import Windowed, long_lived, said


async def refund() -> str:
    return "refunded"


async def test_each_run_gets_its_tenants_model_and_tools_and_none_is_kept(serve):
    made = []

    def model(ctx):
        made.append(weakref.ref(chosen := calling("refund", then=f"for {ctx.tenant_id}")))
        return chosen

    async def tools(ctx):
        return [refund] if ctx.tenant_id == "acme" else []

    helix = await serve(Agent("agent", model=model, tools=tools))
    tenants = ["acme", "globex"] * 3
    ended = await results([await helix.start("agent", "go", tenant_id=tenant) for tenant in tenants])
    assert [result.text for result in ended] == [f"for {tenant}" for tenant in tenants]
    ran = [await tool_results(helix, result.session_id) == ["refunded"] for result in ended]
    assert ran == [True, False] * 3
    assert len(made) == 6
    await eventually(lambda: gc.collect() >= 0 and not any(one() for one in made))


async def test_an_approved_tool_that_is_no_longer_offered_does_not_run(serve):
    offered = [tool(refund, requires_approval=True)]
    helix = await serve(agent_calling("refund", tools=lambda ctx: offered))
    [call] = (await helix.run("agent", "go", session_id="s")).pending
    offered.clear()
    await helix.approve("s", call.tool_call_id)
    await helix.result("s")
    [row] = await tool_rows(helix, "s")
    assert "There is no such tool" in row.text


async def test_an_edit_is_checked_against_the_type_of_a_chosen_tool(serve):
    @tool(requires_approval=True, editable=["amount"])
    async def pay(amount: Decimal) -> None:
        pass

    helix = await serve(agent_calling(Call("pay", {"amount": "90"}), tools=lambda ctx: [pay]))
    [call] = (await helix.run("agent", "go", session_id="s")).pending
    with pytest.raises(InvalidInputError, match="amount"):
        await helix.approve("s", call.tool_call_id, arguments={"amount": "$50"})


def chooser(url, *, name):
    async def work() -> None:
        if name == "first":
            die()

    def model(ctx):
        ledger().record("chosen")
        return calling("work", then=name)

    return Helix(url, agents=[Agent("agent", model=model, tools=lambda ctx: [work])], failover_after=2)


async def test_the_functions_are_asked_again_after_a_takeover(replicas, url, web):
    doomed = await replicas.start(chooser, url, name="first")
    run = await web.start("agent", "go")
    await doomed.exited()
    await replicas.start(chooser, url, name="second")
    assert ((await run.result()).text, replicas.ledger.count("chosen")) == ("second", 2)


async def test_a_chosen_toolset_is_closed_after_its_last_run(serve):
    class Remote(Toolset):
        instructions, is_open = "Be brief.", False

        async def load(self):
            self.is_open = True
            return [tool(refund)]

        async def aclose(self):
            self.is_open = False

    toolset = Remote()
    agent = agent_calling("refund", tools=lambda ctx: [toolset])
    helix = await serve(agent)
    await helix.run(agent, "go", session_id="s")
    assert await tool_results(helix, "s") == ["refunded"]
    assert agent.model.requests[0].instructions == "Be brief."
    await eventually(lambda: not toolset.is_open)


async def test_a_chosen_sub_agent_has_to_be_known_to_helix(app):
    child = echo("child")
    agent = agent_calling(Call("child", {"message": "hi"}), tools=lambda ctx: [child.as_tool()])
    async with app(agents=[agent]) as helix:
        assert "Pass it to Helix(agents=" in (await helix.run(agent, "go")).error.message
    async with app(agents=[agent, child]) as helix:
        await helix.run(agent, "go", session_id="s")
        assert await tool_results(helix, "s") == ["echo hi"]


async def test_an_output_is_forced_in_a_way_that_the_chosen_model_has(serve):
    native = ModelCapabilities(forced_tool_choice=False, native_output=True)
    models = {
        "native": ScriptedModel([Reply("Hm."), Reply('{"result": 1}')], capabilities=native),
        "tool": ScriptedModel([Reply("Hm."), Reply(calls=[Call("__finish__", {"result": 2})])]),
    }
    helix = await serve(Agent("agent", model=lambda ctx: models[ctx.tenant_id], output_type=int))
    assert [(await helix.run("agent", "go", tenant_id=tenant)).output for tenant in models] == [1, 2]


async def test_compacting_on_demand_asks_the_model_function(serve):
    model = Windowed(100_000)
    helix = await serve(long_lived(lambda ctx: {"acme": model}[ctx.tenant_id]))
    for topic in "abcdef":
        await helix.run("agent", said(topic), session_id="s", tenant_id="acme")
    assert await helix.compact("s")


@pytest.mark.parametrize(
    ("option", "function", "problem"),
    [
        ("model", lambda ctx: {}[ctx.tenant_id], "raised KeyError"),
        ("model", lambda ctx: None, "returned a NoneType"),
        ("model", lambda ctx: [], "returned a list"),
        ("model", lambda ctx: "secret-key", "returned a str"),
        ("model", lambda ctx: "secret-key:1", "returned a str"),
        ("tools", lambda ctx: {}[ctx.tenant_id], "raised KeyError"),
        ("tools", lambda ctx: None, "must be a list"),
        ("tools", lambda ctx: [refund, refund], "already taken"),
    ],
)
async def test_a_function_that_goes_wrong_fails_the_run_and_names_itself(
    serve, caplog, option, function, problem
):
    helix = await serve(Agent("agent", **{"model": calling(), option: function}))
    message = (await helix.run("agent", "go")).error.message
    assert f"The {option} function of agent 'agent'" in message
    assert problem in message
    assert "secret-key" not in message + caplog.text


async def look_up(order: str) -> str:
    return order


@pytest.mark.parametrize(
    "options",
    [
        {"model": []},
        {"model": [calling(), None]},
        {"model": lambda: None},
        {"tools": refund},
        {"tools": look_up},
        {"retry_for": 60},
    ],
)
def test_a_wrong_choice_is_refused_where_it_is_given(options):
    with pytest.raises(InvalidInputError):
        Agent("agent", **{"model": calling(), **options})
