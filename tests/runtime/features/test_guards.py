"""Nothing reaches a provider, a reader, the history or a tool without passing the agent's guards."""

import asyncio
import signal
from dataclasses import replace

import pytest
from pydantic import BaseModel
from sqlalchemy import text

from helix_dbos import (
    Agent,
    File,
    Guard,
    HelixError,
    Hooks,
    InvalidInputError,
    Message,
    ModelCapabilities,
    ProviderError,
    Refuse,
    Revise,
    ToolContext,
    Usage,
    UsageLimits,
    tool,
)
from helix_dbos.messages import Text
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.runtime.features import guarded
from tests.support.agents import all_chunks, history, streamed_text, tool_rows
from tests.support.provider_protocols import PROTOCOLS, Turn, WireCall
from tests.support.provider_servers import ProviderServer
from tests.support.windows import Windowed, long_lived, said

REFUSED = "framework_guard_refused"
BILL = Usage(1, 100, 10)
NATIVE = ModelCapabilities(forced_tool_choice=False, native_output=True)


class Quote(BaseModel):
    total: int


def masked(message, word="SECRET"):
    parts = (Text(one.text.replace(word, "***")) if isinstance(one, Text) else one for one in message.parts)
    return replace(message, parts=tuple(parts))


def masking(word):
    def mask(ctx, request):
        messages = [masked(message, word) for message in request.messages]
        return replace(request, instructions=request.instructions.replace(word, "***"), messages=messages)

    return Guard(request=mask)


def objecting(objection):
    def no_secrets(ctx, reply):
        if "SECRET" in reply.text:
            raise objection("Keep it to yourself.")
        return reply

    return Guard(reply=no_secrets)


def capped(objection):
    async def cap(ctx, quote):
        if quote.total > 100:
            raise objection("Stay under 100.")
        return quote

    return Guard(output=cap)


def always(reply, **options):
    return ScriptedModel(lambda messages: reply, **options)


def finish(total):
    return Reply(calls=[Call("__finish__", {"total": total})])


async def everything_kept(helix, session_id):
    return repr([await helix.snapshot(session_id), await all_chunks(helix, session_id)])


@pytest.fixture
def wired():
    return []


@pytest.fixture
def wire(wired):
    def wire(amount: int = 0) -> str:
        wired.append(amount)
        return "wired"

    return wire


async def test_request_guards_change_what_is_sent_in_order_and_leave_the_history_alone(serve):
    model, shown = always(Reply("ok")), []
    hooks = Hooks(before_model=lambda event: shown.append(event.messages[0].text))
    signed = Guard(
        request=lambda ctx, one: replace(one, instructions=f"{one.instructions} SECRET {ctx.user_id}")
    )
    agent = Agent(
        "agent", model=model, instructions="A SECRET", guards=[masking("SECRET"), signed], hooks=hooks
    )
    helix = await serve(agent)
    await helix.run(agent, "my SECRET", session_id="s", user_id="ann")
    [request] = model.requests
    assert (request.instructions, request.messages[0].text, shown) == (
        "A *** SECRET ann",
        "my ***",
        ["my ***"],
    )
    assert (await history(helix, "s"))[0].text == "my SECRET"


async def test_a_request_guard_sees_and_changes_the_tools_the_settings_and_the_files_too(serve, wire):
    seen, picture = [], File(media_type="image/png", data=b"PNG")

    def strip(ctx, request):
        [message] = request.messages
        seen.append(([one.name for one in request.tools], dict(request.settings), message.files))
        return replace(request, tools=[], settings={}, messages=[replace(message, parts=message.parts[:1])])

    options = {"tools": [wire], "model_settings": {"user": "ann"}, "guards": [Guard(request=strip)]}
    helix = await serve(agent := Agent("agent", model=always(Reply("ok")), **options))
    await helix.run(agent, ["look", picture], session_id="s")
    [sent] = agent.model.requests
    assert seen == [(["wire"], {"user": "ann"}, [picture])]
    assert (list(sent.tools), sent.settings, sent.messages[0].files) == ([], {}, [])
    assert (await history(helix, "s"))[0].files == [picture]


async def test_a_request_changed_in_place_changes_neither_the_history_nor_the_agent(serve, wire):
    seen = []

    def scribble(ctx, request):
        calls = [call for message in request.messages for call in message.calls]
        seen.append(([call.arguments["amount"] for call in calls], list(request.settings["stop"])))
        request.settings["stop"].append("x")
        for call in calls:
            call.arguments["amount"] = 0
        return request

    model = ScriptedModel([*(Reply(calls=[Call("wire", {"amount": n})]) for n in (1, 2)), Reply("ok")])
    agent = Agent(
        "agent", model=model, tools=[wire], model_settings={"stop": []}, guards=[Guard(request=scribble)]
    )
    await (await serve(agent)).run(agent, "go")
    assert seen == [([], []), ([1], []), ([1, 2], [])]
    assert model.requests[-1].messages[1].calls[0].arguments == {"amount": 0}


async def test_a_refused_request_is_never_sent(serve):
    def closed(ctx, request):
        raise Refuse("We are closed.")

    agent = Agent("agent", model=(model := always(Reply("ok"))), guards=[Guard(request=closed)])
    error = (await (await serve(agent)).run(agent, "go")).error
    assert (error.code, error.retryable, model.requests) == (REFUSED, False, [])
    assert error.message == "The request guard 'closed' of agent 'agent' refused: We are closed."


async def test_a_summariser_and_its_summary_go_through_the_request_guards_in_a_run_and_on_demand(serve):
    model = Windowed(4000)
    helix = await serve(long_lived(model, guards=[masking("#card"), masking("SUMMARY")]))
    while not model.summarised:
        (await helix.run("agent", said("card"), session_id="s")).raise_for_status()
    assert "summary of it:\n\n***" in model.asked[-1][0].text

    in_runs = len(model.summarised)
    for _ in range(3):
        await helix.run("agent", said("card"), session_id="short")
    assert len(model.summarised) == in_runs
    assert await helix.compact("short")
    assert len(model.summarised) > in_runs
    assert "#card" not in repr(model.requests)


async def test_a_guard_that_refuses_a_summarisers_request_fails_the_run_and_compact(serve):
    def no_transcripts(ctx, request):
        if "<transcript>" in request.messages[0].text:
            raise Refuse(ctx.deps)
        return request

    model = Windowed(4000)
    helix = await serve(long_lived(model, guards=[Guard(request=no_transcripts)]), deps="No transcripts.")
    while (result := await helix.run("agent", said("topic"), session_id="s")).status == "completed":
        assert not model.summarised
    with pytest.raises(HelixError, match="refused: No transcripts") as refusal:
        await helix.compact("s")
    assert (result.error.code, refusal.value.code, model.summarised, model.refused) == (
        REFUSED,
        REFUSED,
        [],
        0,
    )


async def test_a_changed_reply_is_what_is_streamed_traced_stored_and_run(serve, spans, wire, wired):
    def soften(ctx, reply):
        calls = [replace(call, arguments={"amount": 5}) for call in reply.calls]
        return Message("assistant", (Text(reply.text.replace("SECRET", "***")), *calls))

    first = Reply("a SECRET, ", [Call("wire", {"amount": 900})], reasoning="SECRET", usage=BILL)
    model = ScriptedModel([first, Reply("SECRET told", usage=BILL)])
    helix = await serve(
        Agent("agent", model=model, tools=[wire], guards=[Guard(reply=soften)]), trace_content=True
    )
    result = await helix.run("agent", "go", session_id="s")
    assert (result.text, result.usage, wired) == ("*** told", BILL + BILL, [5])
    assert streamed_text(await all_chunks(helix, "s"), "s") == "a ***, *** told"
    traced = repr([dict(span.attributes) for span in spans()])
    assert "*** told" in traced
    assert "SECRET" not in traced + await everything_kept(helix, "s")


async def test_a_reply_guard_sees_arguments_as_the_tool_would_get_them(serve):
    seen = []

    def tag(names: list[str]) -> None: ...

    model = ScriptedModel([Reply(calls=[Call("tag", {"names": '["a"]'})]), Reply("ok")])
    guard = Guard(reply=lambda ctx, reply: seen.extend(call.arguments for call in reply.calls) or reply)
    await (await serve(Agent("agent", model=model, tools=[tag], guards=[guard]))).run("agent", "go")
    assert seen == [{"names": ["a"]}]


async def test_changing_a_replys_text_does_not_let_its_malformed_call_run(serve, wire, wired):
    model = ScriptedModel([Reply("SECRET", [Call("wire", "{oops")]), Reply("ok")])
    guard = Guard(reply=lambda ctx, reply: masked(reply))
    helix = await serve(Agent("agent", model=model, tools=[wire], guards=[guard]))
    await helix.run("agent", "go", session_id="s")
    [row] = await tool_rows(helix, "s")
    assert ("not valid JSON" in row.text, wired) == (True, [])


async def test_a_refused_reply_is_counted_and_no_retry_resume_or_fork_gets_it_through(
    serve, spans, wire, wired
):
    model = always(Reply("SECRET", [Call("wire")], reasoning="SECRET", usage=BILL))
    helix = await serve(
        Agent("agent", model=model, tools=[wire], guards=[objecting(Refuse)]), trace_content=True
    )
    results = [await helix.run("agent", "go", session_id="s")]
    await helix.fork("s", (await helix.checkpoints("s")).items[-1].id, new_session_id="fork")
    for enter, session_id in [(helix.retry, "s"), (helix.resume, "s"), (helix.resume, "fork")]:
        results.append(await (await enter(session_id)).result())
    assert [(result.error.code, result.usage) for result in results] == [(REFUSED, BILL)] * 4
    assert wired == []
    traced = repr([dict(span.attributes) for span in spans()])
    assert "SECRET" not in traced + await everything_kept(helix, "s") + await everything_kept(helix, "fork")


async def test_a_revised_reply_goes_back_to_the_model_alone_and_is_counted(serve, spans, wire, wired):
    replies = [
        Reply("SECRET one", [Call("wire", {"amount": 1}, id="same")], usage=BILL),
        Reply("SECRET two", [Call("wire", {"amount": 2}, id="same")], usage=BILL),
        Reply("Wiring. ", [Call("wire", {"amount": 3}, id="same")], usage=BILL),
        Reply("Done.", usage=BILL),
    ]
    model = ScriptedModel(replies)
    helix = await serve(
        Agent("agent", model=model, tools=[wire], guards=[objecting(Revise)]), trace_content=True
    )
    result = await helix.run("agent", "go", session_id="s")
    assert (result.text, result.usage, wired) == ("Done.", Usage(4, 400, 40), [3])
    _, draft, _, feedback = model.requests[1].messages
    assert (draft.text, feedback.text.endswith("Keep it to yourself.")) == ("SECRET one", True)
    assert "SECRET" not in repr(model.requests[3])
    assert (await history(helix, "s"))[1].metadata["helixRevisions"] == 2
    assert "SECRET" not in repr([dict(span.attributes) for span in spans()]) + await everything_kept(
        helix, "s"
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_each_provider_takes_a_reply_that_is_sent_back(serve, monkeypatch, wire, wired, protocol):
    async with ProviderServer(PROTOCOLS[protocol]) as server:
        for name, value in {**server.environment, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        server.answer(Turn("SECRET", WireCall("call_1", "wire", "{}")), Turn("Done."))
        agent = Agent("agent", model=server.protocol.model, tools=[wire], guards=[objecting(Revise)])
        assert ((await (await serve(agent)).run(agent, "go")).text, wired) == ("Done.", [])
    assert "Keep it to yourself." in repr(list(server.protocol.history(server.requests[-1])))


async def test_a_reply_that_is_sent_back_goes_through_the_request_guards(serve):
    model = ScriptedModel([Reply("SECRET"), Reply("ok")])
    await (await serve(Agent("agent", model=model, guards=[masking("SECRET"), objecting(Revise)]))).run(
        "agent", "go"
    )
    assert model.requests[1].messages[1].text == "***"


@pytest.mark.parametrize(
    ("limits", "code", "requests"),
    [(None, REFUSED, 4), (UsageLimits(max_requests=2), "framework_usage_limit", 2)],
)
async def test_revisions_end_after_three_or_at_the_usage_limit(serve, limits, code, requests):
    model = always(Reply("SECRET"))
    agent = Agent("agent", model=model, guards=[objecting(Revise)], usage_limits=limits)
    result = await (await serve(agent)).run(agent, "go")
    assert (result.error.code, result.usage.requests, len(model.requests)) == (code, requests, requests)


@pytest.mark.parametrize(("stopped_in", "usage"), [("model", Usage()), ("guard", BILL)])
async def test_an_interrupt_keeps_nothing_of_a_reply_that_has_not_passed(serve, stopped_in, usage):
    reached = asyncio.Event()

    async def hang(place):
        if place == stopped_in:
            reached.set()
            await asyncio.Event().wait()

    async def script(messages):
        yield "SECRET "
        await hang("model")
        yield Reply("plans", usage=BILL)

    helix = await serve(
        Agent("agent", model=ScriptedModel(script), guards=[Guard(reply=lambda ctx, _: hang("guard"))])
    )
    run = await helix.start("agent", "go", session_id="s")
    await reached.wait()
    await helix.interrupt("s")
    result = await run.result()
    assert (result.status, result.usage) == ("interrupted", usage)
    assert "SECRET" not in await everything_kept(helix, "s")


@tool(finishes=True)
def quote(total: int) -> Quote:
    return Quote(total=total)


def giving(way, *totals):
    """An agent's options, for a model that gives each total in turn as its output."""
    replies = {
        "finish": [finish(total) for total in totals],
        "forced": [Reply("Let me think."), *map(finish, totals)],
        "native": [Reply("Let me think."), *(Reply(f'{{"total": {total}}}') for total in totals)],
        "tool": [Reply(calls=[Call("quote", {"total": total})]) for total in totals],
    }[way]
    model = ScriptedModel(replies, capabilities=NATIVE if way == "native" else None)
    return {"model": model, "output_type": Quote, "tools": [quote]}


WAYS = ["finish", "forced", "native", "tool"]


@pytest.mark.parametrize("way", WAYS)
async def test_an_output_is_changed_by_each_guard_once_however_it_came_and_in_any_fork(serve, way):
    less = Guard(output=lambda ctx, given: Quote(total=given.total - 100))
    half = Guard(output=lambda ctx, given: Quote(total=given.total // 2))
    helix = await serve(Agent("agent", guards=[less, half], **giving(way, 900)))
    assert (await helix.run("agent", "go", session_id="s")).output == Quote(total=400)
    outputs = []
    for checkpoint in await helix.checkpoints("s"):
        await helix.fork("s", checkpoint.id, new_session_id=checkpoint.id)
        outputs.append((await helix.result(checkpoint.id)).output)
    assert {output.total for output in outputs if output} == {400}


@pytest.mark.parametrize("way", WAYS)
async def test_a_revised_output_is_given_again_however_it_came(serve, way):
    agent = Agent("agent", guards=[capped(Revise)], **giving(way, 900, 9))
    assert (await (await serve(agent)).run(agent, "go")).output == Quote(total=9)
    assert (
        "Stay under 100."
        in agent.model.requests[-1].messages[-1].text + agent.model.requests[-1].messages[-2].text
    )


@pytest.mark.parametrize("way", WAYS)
async def test_a_refused_output_is_in_no_result_retry_or_fork_however_it_came(serve, way):
    helix = await serve(Agent("agent", guards=[capped(Refuse)], **giving(way, 900, 900, 900)))
    first = await helix.run("agent", "go", session_id="s")
    for checkpoint in await helix.checkpoints("s"):
        await helix.fork("s", checkpoint.id, new_session_id=checkpoint.id)
        assert (await helix.result(checkpoint.id)).status == "interrupted"
    again = await (await helix.retry("s")).result()
    assert [(result.error.code, result.output) for result in (first, again)] == [(REFUSED, None)] * 2


async def test_an_output_is_revised_three_times_in_a_run_and_three_more_after_a_retry(serve):
    helix = await serve(Agent("agent", model=always(finish(900)), output_type=Quote, guards=[capped(Revise)]))
    first = await helix.run("agent", "go", session_id="s")
    again = await (await helix.retry("s")).result()
    assert [(result.error.code, result.usage.requests) for result in (first, again)] == [(REFUSED, 4)] * 2


async def test_native_output_that_is_not_an_object_is_changed_too(serve):
    model = ScriptedModel([Reply("Hm."), Reply('{"result": [2, 1]}')], capabilities=NATIVE)
    agent = Agent(
        "agent", model=model, output_type=list[int], guards=[Guard(output=lambda ctx, ns: sorted(ns))]
    )
    assert (await (await serve(agent)).run(agent, "go")).output == [1, 2]


async def test_without_an_output_type_the_guard_gets_the_last_text_before_anyone_sees_it(serve, wire):
    seen = []

    def mask(ctx, answer):
        seen.append(answer)
        return answer.replace("SECRET", "***")

    model = ScriptedModel([Reply("Wiring. ", [Call("wire")]), Reply("a SECRET")])
    helix = await serve(Agent("agent", model=model, tools=[wire], guards=[Guard(output=mask)]))
    assert ((await helix.run("agent", "go", session_id="s")).text, seen) == ("a ***", ["a SECRET"])
    assert "SECRET" not in await everything_kept(helix, "s")


async def test_without_an_output_type_the_guard_gets_a_finishing_tools_result_and_its_state(serve):
    @tool(finishes=True)
    def close(ctx: ToolContext) -> dict:
        ctx.state["closed"] = True
        return {"total": 1}

    guard = Guard(output=lambda ctx, output: output | ctx.state)
    agent = Agent("agent", model=always(Reply(calls=[Call("close")])), tools=[close], guards=[guard])
    assert (await (await serve(agent)).run(agent, "go")).output == {"total": 1, "closed": True}


@pytest.mark.parametrize(("objection", "booked"), [(Revise, [(9,)]), (Refuse, [])])
async def test_a_transactional_tool_whose_output_does_not_pass_is_rolled_back(serve, sql, objection, booked):
    @tool(name="quote", finishes=True, transactional=True)
    async def book(ctx: ToolContext, total: int) -> Quote:
        await ctx.db.execute(text("INSERT INTO booked VALUES (:total)"), {"total": total})
        return Quote(total=total)

    sql("CREATE TABLE booked (total integer)")
    agent = Agent("agent", guards=[capped(objection)], **giving("tool", 900, 9) | {"tools": [book]})
    await (await serve(agent)).run(agent, "go")
    assert sql("SELECT total FROM booked") == booked


async def test_a_retry_puts_the_same_output_to_a_guard_that_was_broken(serve):
    outages = [ConnectionError("The moderator is away.")]

    def moderate(ctx, given):
        if outages:
            raise outages.pop()
        return Quote(total=given.total + 1)

    helix = await serve(agent := Agent("agent", guards=[Guard(output=moderate)], **giving("finish", 9)))
    assert (await helix.run("agent", "go", session_id="s")).status == "failed"
    result = await (await helix.retry("s")).result()
    assert (result.output, len(agent.model.requests)) == (Quote(total=10), 1)


def raises(ctx, value):
    raise KeyError("oops")


def forgets(ctx, value):
    pass


def miscounts(ctx, value):
    return 7


@pytest.mark.parametrize("kind", ["request", "reply", "output"])
async def test_a_guard_that_raises_or_returns_the_wrong_thing_fails_the_run_and_is_named(serve, kind):
    said = {raises: "raised KeyError", forgets: "returned None", miscounts: "returned something"}
    ways = {"typed": lambda: giving("finish", 9), "text": lambda: {"model": always(Reply("ok"))}}
    cases = {f"{way}-{function.__name__}": (way, function) for way in ways for function in said}
    helix = await serve(
        *(
            Agent(name, guards=[Guard(**{kind: function})], **ways[way]())
            for name, (way, function) in cases.items()
        )
    )
    for name, (_, function) in cases.items():
        error = (await helix.run(name, "go")).error
        assert error.code == "framework_internal_error"
        assert error.message.startswith(
            f"The {kind} guard '{function.__name__}' of agent '{name}' {said[function]}"
        )


def revises(ctx, request):
    raise Revise("Again.")


@pytest.mark.parametrize(
    ("guard", "problem"),
    [
        (Guard(request=revises), "no reply to revise"),
        (Guard(request=lambda ctx, request: replace(request, messages=[])), "No provider would take"),
        (Guard(request=lambda ctx, request: replace(request, messages=["hi"])), "list of Message"),
        (Guard(request=lambda ctx, request: replace(request, instructions=None)), "must be text"),
        (Guard(reply=lambda ctx, reply: replace(reply, role="user")), "not a user message"),
        (Guard(reply=lambda ctx, reply: replace(reply, parts=("ok",))), "part cannot be a str"),
        (Guard(reply=lambda ctx, reply: replace(reply, parts=(Text(None),))), "text cannot be a NoneType"),
    ],
)
async def test_a_guard_that_leaves_a_value_unusable_is_told_what_is_wrong(serve, guard, problem):
    agent = Agent("agent", model=always(Reply("ok")), guards=[guard])
    assert problem in (await (await serve(agent)).run(agent, "go")).error.message


async def test_a_guards_own_provider_error_keeps_its_code_and_does_not_repeat_the_request(serve):
    def moderate(ctx, reply):
        raise ProviderError("The moderator is away.")

    agent = Agent("agent", model=always(Reply("ok")), guards=[Guard(reply=moderate)])
    result = await (await serve(agent)).run(agent, "go")
    assert (result.error.code, len(agent.model.requests)) == ("provider_unavailable", 1)


async def test_guards_that_pass_cost_no_commit(serve, wire):
    def same(ctx, value):
        return value

    model = ScriptedModel([Reply(calls=[Call("wire")]), Reply("ok")])
    guards = {"plain": [], "guarded": [Guard(request=same, reply=same, output=same)]}
    helix = await serve(*(Agent(name, model=model, tools=[wire], guards=guards[name]) for name in guards))
    for name in guards:
        (await helix.run(name, "go", session_id=name)).raise_for_status()
    plain, checked = [[one.kind for one in await helix.checkpoints(name)] for name in guards]
    assert plain == checked


async def killed_in_guard(replicas, url, web, agent, place):
    doomed = await replicas.start(guarded.worker, url)
    run = await web.start(agent, "go", session_id=place)
    assert await doomed.exited() == -signal.SIGKILL
    await replicas.start(guarded.worker, url)
    return await run.result()


async def test_a_kill_inside_a_reply_guard_lets_neither_the_text_nor_the_call_through(replicas, url, app):
    async with app(agents=["leaker"], worker=False) as web:
        result = await killed_in_guard(replicas, url, web, "leaker", "reply")
        assert (result.error.code, replicas.ledger.count("wired")) == (REFUSED, 0)
        assert "SECRET" not in await everything_kept(web, "reply")


async def test_a_kill_inside_an_output_guard_has_the_next_process_ask_it_again(replicas, url, app):
    async with app(agents=["counter"], worker=False) as web:
        result = await killed_in_guard(replicas, url, web, "counter", "output")
        assert (result.output, result.usage.requests) == (9, 2)


@pytest.mark.parametrize(
    "define",
    [
        lambda: Guard(reply="no"),
        lambda: Guard(request=lambda request: request),
        lambda: Agent("agent", model=always(Reply()), guards=Guard()),
        lambda: Agent("agent", model=always(Reply()), guards=[forgets]),
        lambda: Revise(" "),
        lambda: Refuse(None),
    ],
)
def test_a_wrong_definition_is_refused_where_it_is_given(define):
    with pytest.raises(InvalidInputError):
        define()
