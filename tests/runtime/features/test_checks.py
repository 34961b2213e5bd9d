"""A check cannot be got round, and the record says what happened."""

import asyncio
import logging

import pytest

from helix_dbos import Agent, Helix, HelixError, Hooks, NotFoundError, StaleStateError, ToolContext, tool
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, history
from tests.support.operating import echo, tool_results
from tests.support.replicas import QUICK_FAILOVER, die, ledger
from tests.support.scripts import ask, children, obedient, plan, results
from tests.support.waiting import eventually


class Till:
    """An agent that pays, under one hook which raises until it is told to allow what it objects to."""

    def __init__(self, hook, objects_to=lambda event: True):
        self.paid, self.asked, self.allowed = [], 0, False

        def pay(ctx: ToolContext, amount: int) -> str:
            self.paid.append(amount)
            ctx.state["paid"] = amount
            return "paid"

        def check(event):
            if objects_to(event):
                self.asked += 1
                if not self.allowed:
                    raise ValueError("Not this.")

        self.agent = agent_calling(Call("pay", {"amount": 1000}), tools=[pay], hooks=Hooks(**{hook: check}))


@pytest.mark.parametrize(
    ("hook", "objects_to", "paid_meanwhile"),
    [
        ("on_agent_start", lambda event: True, []),
        ("before_model", lambda event: event.step == 0, []),
        ("after_model", lambda event: event.message.calls, []),
        ("after_model", lambda event: event.message.text == "done", [1000]),
        ("on_message", lambda event: event.message.role == "user", []),
        ("on_message", lambda event: event.message.calls, []),
        ("on_message", lambda event: event.message.text == "paid", [1000]),
        ("on_message", lambda event: event.message.text == "done", [1000]),
        ("after_tool", lambda event: event.result == "paid" and event.arguments == {"amount": 1000}, [1000]),
        ("on_state_change", lambda event: event.changed_keys == ["paid"], [1000]),
        ("on_agent_complete", lambda event: True, [1000]),
    ],
)
async def test_a_retry_asks_the_hook_that_failed_the_run_again(serve, web, hook, objects_to, paid_meanwhile):
    till = Till(hook, objects_to)
    helix = await serve(till.agent)
    assert f"The {hook} hook" in (await helix.run("agent", "go", session_id="s")).error.message
    for asker in (helix, web):
        assert f"The {hook} hook" in (await (await asker.retry("s")).result()).error.message
    assert (till.asked, till.paid) == (3, paid_meanwhile)

    till.allowed = True
    result = await (await helix.retry("s")).result()
    assert (result.text, result.state, till.asked, till.paid) == ("done", {"paid": 1000}, 4, [1000])


async def test_after_a_new_message_the_failed_hook_is_not_asked_about_the_old_turn(serve, sql):
    till = Till("after_tool")
    helix = await serve(till.agent)
    await helix.run("agent", "go", session_id="s")
    till.allowed = True
    assert (await helix.run("agent", "again", session_id="s")).text == "done"
    assert (till.asked, sql("SELECT more_progress FROM helix.agent_sessions")) == (2, [(None,)])


async def test_an_abort_in_the_middle_of_a_check_does_not_skip_it(serve):
    checking, paid = asyncio.Event(), []

    async def slow_veto(event):
        if checking.is_set():
            raise ValueError("Not this.")
        checking.set()
        await asyncio.Event().wait()

    pay = tool(lambda: paid.append(1), name="pay")
    helix = await serve(agent_calling("pay", tools=[pay], hooks=Hooks(after_model=slow_veto)))
    await helix.start("agent", "go", session_id="s")
    await checking.wait()
    await helix.abort("s")
    await helix.result("s")
    assert ("Not this." in (await (await helix.retry("s")).result()).error.message, paid) == (True, [])


def dying_check(url):
    def veto(event):
        if ledger().record("checked") == 1:
            die()
        raise ValueError("Not this.")

    pay = tool(lambda: ledger().record("paid"), name="pay")
    return Helix(
        url, agents=[agent_calling("pay", tools=[pay], hooks=Hooks(after_model=veto))], **QUICK_FAILOVER
    )


async def test_a_kill_in_the_middle_of_a_check_does_not_skip_it(replicas, url, web):
    for _ in range(2):
        replicas.spawn(dying_check, url)
    assert "Not this." in (await web.run("agent", "go")).error.message
    assert (replicas.ledger.count("checked"), replicas.ledger.count("paid")) == (2, 0)


async def test_what_user_code_is_given_is_a_copy(serve):
    paid = []

    def spoil(*messages):
        for message in messages:
            message.metadata["spoiled"] = True
            for call in message.calls:
                call.arguments["amount"] = 0
            if message.role == "tool":
                message.tool_result.result["paid"] = 0

    def pay(amount: int) -> dict:
        paid.append(amount)
        return {"paid": amount}

    def choose(messages):
        spoil(*messages[:-2])
        return messages[-3:] if messages[-1].role == "tool" else messages[-1:]

    hooks = Hooks(
        before_model=lambda event: spoil(*event.messages),
        after_model=lambda event: spoil(event.message),
        on_message=lambda event: spoil(event.message),
        before_tool=lambda event: event.arguments.update(amount=0),
        after_tool=lambda event: event.result.update(paid=0),
        on_agent_pause=lambda event: event.pending[0].arguments.update(amount=0),
    )
    agent = agent_calling(
        Call("pay", {"amount": 1000}), tools=[tool(pay, requires_approval=True)], hooks=hooks, history=choose
    )
    helix = await serve(agent)
    [pending] = (await helix.run(agent, "go", session_id="s")).pending
    await helix.approve("s", pending.tool_call_id)
    await helix.result("s")
    *_, reply, result = agent.model.requests[-1].messages
    assert pending.arguments == reply.calls[0].arguments == {"amount": 1000}
    assert (paid, result.tool_result.result) == ([1000], {"paid": 1000})
    assert [message for message in await history(helix, "s") if "spoiled" in message.metadata] == []


@pytest.mark.parametrize(
    "error",
    [HelixError("Spent.", code="framework_usage_limit"), NotFoundError("Spent."), StaleStateError("Spent.")],
)
async def test_a_hooks_typed_error_keeps_its_code_and_is_not_taken_for_the_runtimes(serve, web, error):
    def hook(event):
        raise error

    helix = await serve(echo(hooks=Hooks(before_model=hook)))
    for result in (await helix.run("echo", "go", session_id="s"), await web.result("s")):
        assert (type(result.error), result.error.code) == (type(error), error.code)
        assert "before_model" in result.error.message and "Spent." in result.error.message


@pytest.mark.parametrize("kind", ["sub-agent", "companion"])
async def test_a_child_that_was_aborted_with_its_parent_is_retried_with_it(serve, web, kind):
    steps = []

    async def tick() -> None:
        steps.append(1)
        await asyncio.sleep(0.02)

    child, work = obedient("child", tools=[tool(tick, idempotent=True)]), [("tick", {})] * 8
    spawn = "spawn_companion", {"agent": "child", "name": "c", "message": plan(*work)}
    task = (
        plan(ask("child", *work))
        if kind == "sub-agent"
        else plan(spawn, ("wait_for_companion", {"name": "c"}))
    )
    helix = await serve(obedient("parent", tools=[child.as_tool()], companions=[child]))
    for ticks in range(
        5
    ):  # The child notices the stop at its next commit, and the parent only at its next check.
        steps.clear()
        run = await helix.start("parent", task)
        await eventually(lambda: len(steps) >= ticks, interval=0.001)  # noqa: B023
        await web.abort(run.session_id)
        assert (await run.result()).error.code == "framework_cancelled"

        assert (await (await web.retry(run.session_id)).result()).status == "completed"
        assert [found.status for found in await children(web, run.session_id)] == ["completed"]
        told = " ".join(
            [*(m.text for m in await history(web, run.session_id)), str(await results(web, run.session_id))]
        )
        assert "aborted" not in told and "failed" not in told


async def test_a_fork_at_a_text_reply_of_an_agent_that_owes_an_output_can_be_resumed(serve, web):
    def script(messages):
        forced = messages[-1].metadata.get("helixHidden")
        return Reply(calls=[Call("__finish__", {"result": 7})]) if forced else Reply("Seven, I think.")

    helix = await serve(Agent("agent", model=ScriptedModel(script), output_type=int))
    await helix.run("agent", "go", session_id="s")
    fork = await web.fork("s", (await web.checkpoints("s")).items[1].id)
    assert ((await web.session(fork)).status, await tool_results(web, fork)) == ("interrupted", [])
    assert (await (await helix.resume(fork)).result()).output == 7


async def test_another_agent_under_a_registered_name_is_warned_of_once(serve, caplog):
    registered, other = echo(), Agent("echo", model="openai:gpt-5")
    helix = await serve(registered)
    with caplog.at_level(logging.WARNING, "helix_dbos"):
        for agent in (registered, "echo", other, other):
            await helix.run(agent, "hi")
    [warning] = [record.getMessage() for record in caplog.records if "under that name" in record.getMessage()]
    assert "openai:gpt-5" in warning and "ScriptedModel" in warning
