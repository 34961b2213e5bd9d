"""One agent gives its session to another."""

from dataclasses import dataclass, replace
from datetime import date

import pytest
from pydantic import BaseModel, Field

from helix_dbos import (
    Agent,
    Budget,
    Compaction,
    Guard,
    Helix,
    Hooks,
    InvalidInputError,
    ToolContext,
    remote_agent,
    tool,
)
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling, history, tool_rows
from tests.support.operating import Gate, echo
from tests.support.replicas import die
from tests.support.serving import serving
from tests.support.spending import PRICES, spender
from tests.support.waiting import eventually
from tests.support.windows import Windowed, long_lived, said


def handing_to(*targets, name="triage", **options):
    """An agent that hands off to all of its targets at once, whatever is said."""
    calls = [Call(f"transfer_to_{getattr(target, 'name', target)}") for target in targets]
    return Agent(name, model=ScriptedModel(lambda messages: Reply(calls=calls)), handoffs=targets, **options)


def saying(name, **options):
    return Agent(name, model=ScriptedModel(lambda messages: Reply(f"{name} here")), **options)


async def active(helix, session_id="s"):
    return (await helix.session(session_id)).active_agent


class Ticket(BaseModel):
    topic: str = ""


class Bill(BaseModel):
    topic: str = Field("none", description="What it is about.")
    refunds: int = 0


async def test_the_other_agent_gets_the_history_and_the_state_from_the_next_step_on(serve, web):
    async def note(ctx: ToolContext) -> None:
        ctx.state.topic = "refund"

    billing = saying(
        "billing",
        state_type=Bill,
        description="Refunds.",
        instructions=lambda ctx: f"{ctx.agent_name}: {ctx.state!r}",
    )
    triage = agent_calling(
        "transfer_to_billing", "note", name="triage", tools=[note], state_type=Ticket, handoffs=[billing]
    )
    helix = await serve(triage)
    assert (await helix.run(triage, "My money!", session_id="s")).text == "billing here"
    [request] = billing.model.requests
    assert request.instructions == "billing: Bill(topic='refund', refunds=0)"
    assert (request.messages[0].text, request.tools) == ("My money!", [])
    assert "Refunds." in triage.model.requests[0].tools[-1].description
    assert ((await web.session("s")).agent, await active(web)) == ("triage", "billing")

    for caller in (helix, web):
        assert (await caller.run("triage", "And?", session_id="s")).text == "billing here"
    assert [(row.agent, row.usage.requests) for row in await web.spend(group_by="agent")] == [
        ("billing", 3),
        ("triage", 1),
    ]


async def test_only_the_first_handoff_of_a_reply_counts(serve):
    helix = await serve(handing_to(saying("billing"), saying("sales")))
    assert (await helix.run("triage", "go", session_id="s")).text == "billing here"
    assert [row.tool_result.failed for row in await tool_rows(helix, "s")] == [False, True]


async def test_handing_back_and_forth_counts_toward_max_steps(serve):
    helix = await serve(handing_to(handing_to("triage", name="billing", max_steps=5), max_steps=5))
    result = await helix.run("triage", "go")
    assert (result.error.code, result.usage.requests) == ("framework_max_steps", 5)


async def test_a_call_that_waits_beside_a_handoff_is_still_the_first_agents(serve):
    @tool(requires_approval=True)
    async def close_account(ctx: ToolContext) -> str:
        return ctx.agent_name

    calls = "transfer_to_billing", "close_account"
    helix = await serve(agent_calling(*calls, tools=[close_account], handoffs=[saying("billing")]))
    [call] = (await helix.run("agent", "go", session_id="s")).pending
    assert await active(helix) == "agent"
    await helix.approve("s", call.tool_call_id)
    assert (await helix.result("s")).text == "billing here"
    assert (await tool_rows(helix, "s"))[1].tool_result.result == "agent"


async def test_a_fork_is_with_whichever_agent_had_the_session_then(serve):
    helix = await serve(handing_to(saying("billing")))
    await helix.run("triage", "go", session_id="s")
    first, *_, last = await helix.checkpoints("s")
    assert [await active(helix, await helix.fork("s", point.id)) for point in (first, last)] == [
        "triage",
        "billing",
    ]


async def test_a_handoff_outlives_the_summary_of_its_messages(app):
    model = Windowed(3000)
    triage = handing_to(long_lived(model, name="billing"))
    for topics in ("abcdefghijkl", "m"):
        async with app(agents=[triage]) as helix:
            for topic in topics:
                assert (await helix.run(triage, said(topic), session_id="s")).text == "done"
    assert model.summarised
    assert len(triage.model.requests) == 1


def desk(url, *, mortal):
    billing = Agent(
        "billing", model=ScriptedModel(lambda messages: die() if mortal else Reply("billing here"))
    )
    return Helix(url, agents=[handing_to(billing)], failover_after=2)


async def test_a_handoff_survives_a_kill_and_is_kept_from_the_first_release(replicas, url, web, sql):
    doomed = await replicas.start(desk, url, mortal=True)
    run = await web.start("triage", "go", session_id="s")
    await doomed.exited()
    await replicas.start(desk, url, mortal=False)
    assert (await run.result()).text == "billing here"
    assert len(await history(web, "s")) == 4
    assert sql("SELECT format FROM helix.agent_sessions") == [(2,)]


async def test_a_deploy_without_the_other_agent_fails_the_run_until_it_is_back(app):
    billing = saying("billing")
    async with app(agents=[handing_to(billing)]) as helix:
        await helix.run("triage", "go", session_id="s")
    async with app(agents=[echo("triage")]) as helix:
        assert "handed to agent 'billing'" in (await helix.run("triage", "go", session_id="s")).error.message
    async with app(agents=[echo("triage"), billing]) as helix:
        assert (await (await helix.retry("s")).result()).text == "billing here"


async def test_the_sessions_own_budget_still_holds_after_a_handoff(serve):
    helix = await serve(handing_to(spender(9, name="billing"), budget=Budget("b", usd="0.02")), prices=PRICES)
    result = await helix.run("triage", "go")
    assert (result.error.code, result.usage.requests) == ("framework_budget_exceeded", 3)


async def test_the_first_agents_request_guards_still_hold_after_a_handoff(app):
    def redact(ctx, request):
        return replace(request, instructions=request.instructions + "redacted")

    for own in ([], [Guard(request=redact)]):
        billing = saying("billing", guards=own)
        async with app(agents=[handing_to(billing, guards=[Guard(request=redact)])]) as helix:
            await helix.run("triage", "go")
        assert billing.model.requests[0].instructions == "redacted"


async def test_a_request_guard_still_holds_once_its_agent_has_handed_back(app):
    def redact(ctx, request):
        return replace(request, instructions=f"redacted by {ctx.agent_name}")

    script = [Reply(calls=[Call("transfer_to_billing")]), Reply("unused"), Reply("back"), Reply("again")]
    billing = handing_to("triage", name="billing", guards=[Guard(request=redact)])
    triage = Agent("triage", model=ScriptedModel(script), handoffs=[billing])
    for _ in range(2):
        async with app(agents=[triage]) as helix:
            await helix.run(triage, "go", session_id="s")
    assert [request.instructions for request in triage.model.requests] == ["", *["redacted by billing"] * 2]


async def test_the_first_agents_budget_function_keeps_its_own_context(serve):
    seen = []
    triage = handing_to(
        saying("billing"), state_type=Ticket, budget=lambda ctx: seen.append((ctx.agent_name, ctx.state))
    )
    assert (await (await serve(triage)).run(triage, "go")).text == "billing here"
    assert seen == [("triage", Ticket())] * 2


@pytest.mark.parametrize("own_type", [None, Ticket])
async def test_an_output_has_the_type_of_the_agent_that_gave_it(serve, own_type):
    finish = Reply(calls=[Call("__finish__", {"refunds": 2})])
    billing = Agent("billing", model=ScriptedModel(lambda messages: finish), output_type=Bill)
    helix = await serve(handing_to(billing, output_type=own_type))
    assert (await helix.run("triage", "go")).output == Bill(refunds=2)


async def test_the_other_agent_hears_from_a_companion_and_reads_a_shortened_result(serve):
    async def fetch() -> str:
        return "word " * 5000

    spawn = Call("spawn_companion", {"agent": "echo", "name": "helper", "message": "hi"})
    billing = saying("billing")
    options = {"tools": [fetch], "companions": [echo()], "compaction": Compaction(max_result_tokens=100)}
    helix = await serve(agent_calling(spawn, "fetch", "transfer_to_billing", handoffs=[billing], **options))
    await helix.run("agent", "go", session_id="s")
    [companion] = await helix.sessions(parent_session_id="s")
    await helix.result(companion.session_id)
    await helix.run("agent", "Any news?", session_id="s")
    last = billing.model.requests[-1]
    assert any("echo hi" in message.text for message in last.messages)
    assert [tool.name for tool in last.tools] == ["read_result"]


async def test_hooks_and_edits_around_a_pause_go_by_the_agent_that_has_the_session(serve):
    events = []

    def hooks(name):
        return Hooks(
            on_agent_start=lambda ctx: events.append(f"{name} starts"),
            on_agent_fail=lambda ctx: events.append(f"{name} fails"),
        )

    @tool(requires_approval=True, editable=["day"])
    async def book(day: date) -> None:
        pass

    booking = Call("book", {"day": "2030-01-01"})
    billing = Agent(
        "billing",
        model=ScriptedModel(lambda messages: Reply(calls=[booking])),
        tools=[book],
        hooks=hooks("billing"),
    )
    first = tool(lambda: None, name="check", requires_approval=True)
    helix = await serve(
        agent_calling(
            "transfer_to_billing", "check", tools=[first], handoffs=[billing], hooks=hooks("triage")
        )
    )
    [call] = (await helix.run("agent", "go", session_id="s")).pending
    await helix.approve("s", call.tool_call_id)
    [call] = (await helix.result("s")).pending
    with pytest.raises(InvalidInputError, match="day"):
        await helix.approve("s", call.tool_call_id, arguments={"day": "tomorrow"})
    await helix.abort("s")
    await eventually(lambda: len(events) == 3)
    assert events == ["triage starts", "triage starts", "billing fails"]


async def test_an_abort_reaches_the_other_agents_remote_child(serve, lab_database_url):
    gate = Gate()
    lab = await serve(gate.agent, url=lab_database_url)
    async with serving(lab.asgi(allow_unauthenticated=True)) as url:
        ask = Reply(calls=[Call("gated", {"message": "go"})])
        billing = Agent(
            "billing", model=ScriptedModel(lambda messages: ask), tools=[remote_agent("gated", url)]
        )
        helix = await serve(handing_to(billing))
        await helix.start("triage", "go", session_id="s")
        [child] = await eventually(lambda: gate.entered)
        await helix.abort("s")
        assert (await lab.result(child)).error.code == "framework_cancelled"


@dataclass
class Numbered:
    topic: int = 0


class Demanding(BaseModel):
    account: str


@pytest.mark.parametrize(
    ("define", "problem"),
    [
        (
            lambda: handing_to(saying("b", state_type=Numbered), state_type=Ticket),
            "disagree about the field 'topic'",
        ),
        (
            lambda: handing_to(saying("b", state_type=Numbered), saying("c", state_type=Bill)),
            "'b' and 'c' cannot",
        ),
        (
            lambda: handing_to(saying("b", state_type=Demanding), state_type=Ticket),
            "requires the field 'account'",
        ),
        (
            lambda: Helix(
                "postgresql://", agents=[handing_to("b", state_type=Ticket), saying("b", state_type=Numbered)]
            ),
            "disagree",
        ),
        (lambda: Helix("postgresql://", agents=[handing_to("b")]), "'b', which is not defined here"),
        (lambda: handing_to("triage"), "must be other agents"),
        (lambda: handing_to("b", "b"), "each given once"),
        (lambda: saying("a", handoffs=saying("b")), "must be a list"),
        (lambda: saying("a", handoffs=[7]), "each of handoffs"),
    ],
)
def test_agents_that_cannot_share_a_session_are_refused_when_they_are_defined(define, problem):
    with pytest.raises(InvalidInputError, match=problem):
        define()
