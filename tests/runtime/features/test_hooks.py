import asyncio
from dataclasses import fields

import pytest

from helix_dbos import Agent, Hooks, ProviderError, ToolContext, tool
from helix_dbos.history import history_problem
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, calling, history, tool_rows


@tool
def note(ctx: ToolContext):
    ctx.state["notes"] = ctx.state.get("notes", 0) + 1
    return "noted"


def broken(event):
    raise RuntimeError("hook broke")


async def test_hooks_fire_in_order_each_with_its_event(serve):
    fired = []

    def recorder(name):
        async def later(event):
            fired.append((name, event))

        return later if name.startswith("on_") else lambda event: fired.append((name, event))

    hooks = Hooks(**{hook.name: recorder(hook.name) for hook in fields(Hooks)})
    helix = await serve(agent := agent_calling("note", tools=[note], hooks=hooks))
    await helix.run(agent, "go", session_id="s")
    model = ["before_model", "after_model", "on_message"]
    step = ["before_tool", "after_tool", "on_state_change", "on_message"]
    assert [name for name, _ in fired] == [
        "on_agent_start",
        "on_message",
        *model,
        *step,
        *model,
        "on_agent_complete",
    ]
    events = dict(fired)
    assert (events["after_tool"].success, events["after_tool"].result) == (True, "noted")
    assert (events["on_state_change"].changed_keys, events["on_state_change"].state) == (
        ["notes"],
        {"notes": 1},
    )
    assert (events["on_agent_complete"].text, events["on_agent_complete"].usage.requests) == ("done", 2)
    assert [event.message for name, event in fired if name == "on_message"] == await history(helix, "s")


async def test_state_is_kept_from_the_start_and_complete_hooks_only(serve):
    names = ("on_agent_start", "before_model", "before_tool", "on_agent_complete")
    hooks = Hooks(**{name: lambda event, name=name: event.state.update({name: True}) for name in names})
    helix = await serve(agent := agent_calling("note", tools=[note], hooks=hooks))
    assert set((await helix.run(agent, "go")).state) == {"on_agent_start", "notes", "on_agent_complete"}


async def test_a_before_tool_that_raises_fails_only_that_call(serve):
    helix = await serve(agent := agent_calling("note", tools=[note], hooks=Hooks(before_tool=broken)))
    result = await helix.run(agent, "go", session_id="s")
    assert (result.text, result.state) == ("done", {})
    assert "hook broke" in (await tool_rows(helix, "s"))[0].text


async def test_any_other_hook_that_raises_fails_the_run_and_a_retry_repeats_no_work(serve):
    names = [
        "on_agent_start",
        "before_model",
        "after_model",
        "after_tool",
        "on_state_change",
        "on_message",
        "on_agent_complete",
    ]
    ran, agents = [], []

    @tool
    def once(ctx: ToolContext):
        ran.append(ctx.session_id)
        ctx.state["ran"] = True

    for name in names:
        faults = [RuntimeError("hook broke")]

        def fails_once(event, faults=faults):
            if faults:
                raise faults.pop()

        agents.append(agent_calling("once", name=name, tools=[once], hooks=Hooks(**{name: fails_once})))
    helix = await serve(*agents)
    for agent in agents:
        error = (await helix.run(agent, "go", session_id=agent.name)).error
        assert error.code == "framework_internal_error" and f"{agent.name} hook" in error.message
        assert history_problem(await history(helix, agent.name)) in (
            None,
            "it ends with an assistant message",
        )
        result = await (await helix.retry(agent.name)).result()
        assert (result.text, result.state, len(agent.model.requests)) == ("done", {"ran": True}, 2)
    assert ran == names


@pytest.mark.parametrize(("hook", "status"), [("on_agent_fail", "failed"), ("on_agent_pause", "paused")])
async def test_a_hook_that_reports_a_failure_or_a_pause_is_only_logged(serve, caplog, hook, status):
    def script(messages):
        if status == "failed":
            raise ProviderError("refused", code="provider_rejected")
        return Reply(calls=[Call("pay")])

    pay = tool(lambda: 0, name="pay", requires_approval=True)
    helix = await serve(
        agent := Agent("a", model=ScriptedModel(script), tools=[pay], hooks=Hooks(**{hook: broken}))
    )
    result = await helix.run(agent, "go")
    assert result.status == status and (result.error is None or result.error.code == "provider_rejected")
    assert f"The {hook} hook" in caplog.text


async def test_aborting_a_paused_session_fires_the_failure_hook_once_and_interrupting_does_not(serve):
    failures = []
    pay = tool(lambda: 0, name="pay", requires_approval=True)
    helix = await serve(
        agent := agent_calling("pay", tools=[pay], hooks=Hooks(on_agent_fail=failures.append))
    )
    for session_id, stop in [("interrupted", helix.interrupt), ("aborted", helix.abort)]:
        assert (await helix.run(agent, "go", session_id=session_id)).status == "paused"
        await asyncio.gather(stop(session_id), stop(session_id))
    await helix.__aexit__()
    assert [(event.session_id, event.error.code) for event in failures] == [
        ("aborted", "framework_cancelled")
    ]


async def test_the_pause_hook_may_answer_the_call_itself(serve):
    async def approve(event):
        await helix.approve(event.session_id, event.pending[0].tool_call_id, by="policy")

    pay = tool(lambda: "paid", name="pay", requires_approval=True)
    helix = await serve(agent := agent_calling("pay", tools=[pay], hooks=Hooks(on_agent_pause=approve)))
    assert (await helix.run(agent, "go", session_id="s")).status == "paused"
    assert (await helix.result("s")).text == "done"


async def test_a_hook_that_fails_the_run_lets_the_calls_beside_it_finish(serve):
    broke = asyncio.Event()

    async def after_tool(event):
        if not broke.is_set():
            broke.set()
            raise RuntimeError("hook broke")

    async def slow():
        await broke.wait()
        await asyncio.sleep(0.05)
        return "finished"

    helix = await serve(
        agent := agent_calling("note", "slow", tools=[note, slow], hooks=Hooks(after_tool=after_tool))
    )
    assert (await helix.run(agent, "go", session_id="s")).status == "failed"
    assert [row.text for row in await tool_rows(helix, "s")] == ["noted", "finished"]


@pytest.mark.parametrize("where", ["tool", "hook", "model"])
async def test_an_exception_of_any_class_is_its_codes_failure_and_no_crash(serve, where):
    class Fatal(BaseException):
        pass

    async def fatal(event=None):
        raise Fatal("named")

    options = {"tool": {"tools": [fatal]}, "hook": {"hooks": Hooks(before_model=fatal)}}
    model = ScriptedModel(fatal) if where == "model" else calling("fatal")
    helix = await serve(agent := Agent("a", model=model, **options.get(where, {})))
    result = await helix.run(agent, "go", session_id="s")
    assert "Fatal: named" in (result.error.message if result.error else (await tool_rows(helix, "s"))[0].text)


async def test_writes_that_an_interrupt_stores_reach_the_state_hook(serve):
    async def hang():
        await asyncio.Event().wait()

    changes = []
    hooks = Hooks(on_state_change=lambda event: changes.append(event.changed_keys))
    helix = await serve(agent := agent_calling("note", "hang", tools=[note, hang], hooks=hooks))
    run = await helix.start(agent, "go")
    async for chunk in run.stream():
        if chunk.type == "tool_end":
            await helix.interrupt(run.session_id)
    assert changes == [["notes"]]
