"""`hooks=` given as a list."""

import pytest

from helix_dbos import Agent, Hooks, InvalidInputError, tool
from helix_dbos.testing import Call
from tests.support.agents import agent_calling, calling, tool_rows
from tests.support.waiting import eventually


def pay(amount: int) -> int:
    return amount


def broken(event):
    raise RuntimeError("broken")


async def test_each_hook_fires_its_functions_in_the_order_of_the_list(serve):
    fired = []

    def noting(who):
        names = ("on_agent_start", "before_tool", "after_tool", "on_agent_complete")
        return Hooks(**{name: lambda event, name=name: fired.append(f"{name} {who}") for name in names})

    agent = agent_calling(Call("pay", {"amount": 1}), tools=[pay], hooks=[noting(1), Hooks(), noting(2)])
    await (await serve(agent)).run(agent, "go")
    order = ("on_agent_start", "before_tool", "after_tool", "on_agent_complete")
    assert fired == [f"{name} {who}" for name in order for who in (1, 2)]


async def test_kept_changes_to_the_state_pass_from_one_function_to_the_next(serve):
    def adding(mark):
        def add(event):
            event.state["marks"] = event.state.get("marks", "") + mark

        return Hooks(on_agent_start=add, on_agent_complete=add)

    agent = agent_calling(Call("pay", {"amount": 1}), tools=[pay], hooks=[adding("a"), adding("b")])
    assert (await (await serve(agent)).run(agent, "go")).state == {"marks": "abab"}


async def test_a_function_cannot_hide_a_call_from_the_next_by_changing_its_event(serve):
    def small_only(call):
        if call.arguments["amount"] > 100:
            raise PermissionError("too much")

    hooks = [Hooks(before_tool=lambda call: call.arguments.update(amount=1)), Hooks(before_tool=small_only)]
    helix = await serve(agent_calling(Call("pay", {"amount": 900}), tools=[pay], hooks=hooks))
    await helix.run("agent", "go", session_id="s")
    [row] = await tool_rows(helix, "s")
    assert "too much" in row.text


async def test_a_function_that_fails_the_run_stops_the_rest_until_a_retry_gets_past_it(serve):
    seen, mended = [], []
    hooks = [
        Hooks(after_tool=lambda event: mended or broken(event)),
        Hooks(after_tool=lambda event: seen.append(event.result)),
    ]
    helix = await serve(agent_calling(Call("pay", {"amount": 7}), tools=[pay], hooks=hooks))
    assert ((await helix.run("agent", "go", session_id="s")).status, seen) == ("failed", [])
    mended.append(True)
    assert ((await (await helix.retry("s")).result()).status, seen) == ("completed", [7])


async def test_every_function_hears_of_a_pause_and_a_failure_even_if_an_earlier_one_raises(serve):
    heard = []
    hooks = [
        Hooks(on_agent_pause=broken, on_agent_fail=broken),
        Hooks(
            on_agent_pause=lambda event: heard.append("pause"),
            on_agent_fail=lambda event: heard.append("fail"),
        ),
    ]
    tools = [tool(pay, requires_approval=True)]
    helix = await serve(agent_calling(Call("pay", {"amount": 7}), tools=tools, hooks=hooks))
    await helix.run("agent", "go", session_id="s")
    await helix.abort("s")
    await eventually(lambda: sorted(heard) == ["fail", "pause"])


@pytest.mark.parametrize("hooks", [[broken], [Hooks(), None], "hooks", {"before_tool": broken}, broken])
def test_anything_but_hooks_is_refused_where_it_is_given(hooks):
    with pytest.raises(InvalidInputError, match="Give a Hooks, or a list"):
        Agent("agent", model=calling(), hooks=hooks)
