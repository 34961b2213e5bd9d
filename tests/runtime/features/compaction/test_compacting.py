"""A session that outgrows its model's window goes on, and its history stays whole."""

import asyncio
from itertools import pairwise

import pytest

from helix_dbos import (
    Agent,
    AgentAlreadyRunningError,
    Compaction,
    HelixError,
    Hooks,
    InvalidInputError,
    NotFoundError,
    ProviderError,
    StaleStateError,
    Usage,
    UsageLimits,
    tool,
    trim_history,
)
from helix_dbos.store import loading
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import all_chunks, forget, history, streamed_text
from tests.support.waiting import eventually
from tests.support.windows import (
    SUMMARY_USAGE,
    Windowed,
    fetch,
    long_lived,
    said,
    summary_of,
    topics_in,
    work,
)


async def talk(helix, *topics, session_id="s"):
    for topic in topics:
        (await helix.run("agent", said(topic), session_id=session_id)).raise_for_status()


def rejecting(messages):
    raise ProviderError("No summaries today.", code="provider_rejected")


async def test_a_long_task_clears_first_then_summarises_and_keeps_its_task_word_for_word(serve):
    model = Windowed(4000)
    helix = await serve(long_lived(model))
    result = await helix.run("agent", "#task fetch 80", session_id="s")
    assert (result.status, model.refused) == ("completed", 0)
    assert all("#task fetch 80" in [message.text for message in request] for request in model.asked)

    chunks = await all_chunks(helix, "s")
    compactions = [chunk for chunk in chunks if chunk.type == "compacted"]
    assert compactions[0].summarised == 0 < compactions[0].cleared and compactions[-1].summarised > 0
    assert streamed_text(chunks, "s") == "done"
    assert result.usage.requests == 81 + len(model.summarised)
    assert sum((chunk.usage for chunk in compactions), Usage()).input_tokens == 1000 * len(model.summarised)
    assert (await helix.session("s")).usage == result.usage

    stored = await history(helix, "s")
    assert [m.text for m in stored if m.role == "tool"] == [await fetch(left) for left in reversed(range(80))]
    assert len(stored) == 162
    breaks = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(model.asked))
    assert breaks == len(compactions) < 25


async def test_trimming_keeps_the_summary(serve):
    model = Windowed(4000)
    helix = await serve(long_lived(model, history=trim_history(max_messages=3)))
    await talk(helix, "tea", "milk", "sugar")
    assert await helix.compact("s")
    await talk(helix, "lemon", "honey")
    assert "SUMMARY #tea" in model.asked[-1][0].text and len(model.asked[-1]) <= 4


async def test_a_steer_stays_word_for_word_with_its_author_on_any_replica(serve):
    @tool(requires_approval=lambda call: call.arguments["left"] == 1)
    async def fetch(left: int) -> str:
        """Fetch a page."""
        if left == 58:
            await first.send("agent", "In French, please.", session_id="s", author="ada")
        return "word " * 200

    model = Windowed(4000)
    first = await serve(long_lived(model, tools=[fetch]))
    [call] = (await first.run("agent", "fetch 60", session_id="s")).pending
    second = await serve(long_lived(model, tools=[fetch]))
    await second.approve("s", call.tool_call_id)
    assert (await second.result("s")).status == "completed"
    assert [message.text for message in model.asked[-1][1:3]] == [
        "fetch 60",
        '[From "ada"] In French, please.',
    ]


async def test_a_run_loads_only_what_follows_the_summary(serve, monkeypatch):
    model = Windowed(3000)
    helix = await serve(long_lived(model))
    await talk(helix, *(f"t{number}" for number in range(30)))
    loaded, decode = [], loading._messages
    monkeypatch.setattr(loading, "_messages", lambda *given: loaded.append(decode(*given)) or loaded[-1])
    forget(helix, "s")
    await helix.run("agent", "Hello", session_id="s")
    assert 0 < sum(map(len, loaded)) < 16
    assert topics_in(model.asked[-1]) == [f"t{number}" for number in range(30)]


async def test_an_id_that_the_model_always_gives_costs_no_search_through_the_history(serve, monkeypatch):
    def script(messages):
        reply = work(messages)
        return Reply(reply.text, [Call(call.name, call.arguments, id="same") for call in reply.calls])

    helix = await serve(long_lived(Windowed(3000, script=script)))
    asked, query = [], loading.query
    monkeypatch.setattr(
        loading, "query", lambda db, what, *a, **k: asked.append(what) or query(db, what, *a, **k)
    )
    await helix.run("agent", "fetch 100", session_id="s")
    assert len({call.tool_call_id for message in await history(helix, "s") for call in message.calls}) == 100
    assert 0 < asked.count("read the index") < 200


async def test_an_overflow_causes_one_compaction_and_one_more_try(serve):
    model = Windowed(3000, declared=False)
    helix = await serve(long_lived(model))
    await talk(helix, *"abcdefghijk")
    assert model.refused == 1 and model.summarised
    assert topics_in(model.asked[-1]) == [*"abcdefghijk"]


async def test_a_second_overflow_fails_the_run(serve):
    def never(messages):
        if "#last" in messages[-1].text:
            raise ProviderError("Too long.", code="provider_context_exceeded")
        return Reply("done")

    model = Windowed(100_000, script=never)
    helix = await serve(long_lived(model))
    await talk(helix, *"abcdef")
    assert (await helix.run("agent", said("last"), session_id="s")).error.code == "provider_context_exceeded"
    assert (len(model.asked), len(model.summarised) > 0) == (6 + 2, True)


@pytest.mark.parametrize("declared", [True, False])
async def test_a_history_that_is_already_too_large_is_summarised_in_pieces(app, declared):
    topics = [f"t{number}" for number in range(40)]
    async with app(agents=[long_lived(Windowed(10**6), compaction=False)]) as helix:
        await talk(helix, *topics)
    model = Windowed(3000, declared=declared)
    async with app(agents=[long_lived(model)]) as helix:
        await talk(helix, "new")
    assert len(model.summarised) > 3 and topics_in(model.asked[-1]) == [*topics, "new"]
    assert not (declared and model.refused)


async def test_a_message_larger_than_the_window_is_summarised_and_its_beginning_kept(serve):
    model = Windowed(3000)
    helix = await serve(long_lived(model))
    pasted = " ".join(said(topic, 2000) for topic in "abcde")
    assert (await helix.run("agent", pasted, session_id="s")).status == "completed"
    summary, opening = model.asked[0]
    assert topics_in([summary]) == [*"abcde"] and opening.text.startswith(pasted[:1000])
    assert (await history(helix, "s"))[0].text == pasted


@pytest.mark.parametrize(
    ("summariser", "why"),
    [
        (rejecting, "No summaries today"),
        (lambda messages: Reply(" ", usage=SUMMARY_USAGE), "was empty"),
        (lambda messages: Reply("It be", usage=SUMMARY_USAGE, finish_reason="length"), "cut short"),
        (lambda messages: Reply([messages[0].text * 2], usage=SUMMARY_USAGE), "save too little"),
    ],
)
async def test_a_bad_summary_changes_nothing_and_is_named_once_the_window_is_full(
    serve, sql, summariser, why
):
    model = Windowed(3000, summariser=summariser)
    helix = await serve(long_lived(model, compaction={"model": model}))
    topics = []
    while (result := await helix.run("agent", said(len(topics)), session_id="s")).status == "completed":
        topics.append(str(len(topics)))
        assert len(model.asked[-1]) == 2 * len(topics) - 1
    assert result.error.code == "provider_context_exceeded" and why in result.error.message
    assert sql("SELECT count(*) FROM helix.agent_compactions") == [(0,)]
    billed = 0 if summariser is rejecting else len(model.summarised)
    assert (await helix.session("s")).usage.requests == len(topics) + billed

    model.summariser = summary_of
    assert (await (await helix.retry("s")).result()).status == "completed"
    assert topics_in(model.asked[-1]) == [*topics, str(len(topics))]


async def test_another_model_writes_the_summaries_as_it_is_told_and_is_retried(serve):
    failures = [ProviderError("Busy.", code="provider_rate_limited", retry_after=0.01)]

    def summarise(messages):
        if failures:
            raise failures.pop()
        return summary_of(messages)

    model, clerk = Windowed(3000), ScriptedModel(summarise)
    helix = await serve(long_lived(model, compaction={"model": clerk, "instructions": "Keep the topics."}))
    await talk(helix, *"abcdefgh")
    assert model.summarised == [] and topics_in(model.asked[-1][:1])
    assert [(request.instructions, request.tools) for request in clerk.requests] == [
        ("Keep the topics.", ())
    ] * 2


async def test_a_summary_counts_towards_the_usage_limits(serve):
    model = Windowed(3000)
    helix = await serve(long_lived(model, usage_limits=UsageLimits(max_requests=1)))
    while (result := await helix.run("agent", said("a"), session_id="s")).status == "completed":
        pass
    assert (result.error.code, result.usage) == ("framework_usage_limit", SUMMARY_USAGE)
    assert (await (await helix.retry("s")).result()).status == "completed"
    assert len(model.summarised) == 1


async def test_an_interrupt_ends_a_summary_and_keeps_none_of_it(serve):
    async def slow(messages):
        await asyncio.Event().wait()

    model = Windowed(3000)
    helix = await serve(long_lived(model))
    model.summariser = slow
    run = await helix.start("agent", said("a", 2500), session_id="s")
    await eventually(lambda: model.summarised)
    await helix.interrupt("s")
    assert (await run.result()).status == "interrupted" and len(await history(helix, "s")) == 1
    model.summariser = summary_of
    assert (await (await helix.resume("s")).result()).status == "completed"


async def test_hooks_hear_of_each_message_once_and_see_the_request_that_is_sent(serve):
    heard, seen, model = [], [], Windowed(3000)
    hooks = Hooks(
        on_message=lambda event: heard.append(event.message.id),
        before_model=lambda event: seen.append(len(event.messages)),
    )
    helix = await serve(long_lived(model, hooks=hooks))
    await helix.run("agent", "fetch 50", session_id="s")
    assert model.summarised and heard == [message.id for message in await history(helix, "s")]
    assert seen == list(map(len, model.asked))


async def test_a_fork_has_the_summary_only_if_its_checkpoint_did(serve):
    model = Windowed(3000)
    helix = await serve(long_lived(model))
    await talk(helix, *"abcdefghijkl")
    checkpoints = [point async for point in (await helix.checkpoints("s", limit=7)).all()]
    first = next(number for number, point in enumerate(checkpoints) if point.kind == "compact")
    for name, point in [("before", checkpoints[first - 2]), ("after", checkpoints[first + 1])]:
        await helix.fork("s", point.id, new_session_id=name)
    await helix.delete("s")
    paid = len(model.summarised)
    for name in ("before", "after"):
        await helix.run("agent", "#own", session_id=name)
        assert topics_in(model.asked[-1]) == topics_in(await history(helix, name))
        assert ("SUMMARY" in model.asked[-1][0].text) == (name == "after")
    assert len(model.summarised) == paid


async def test_a_retry_keeps_the_summary_that_the_failed_run_paid_for(serve):
    def script(messages):
        if "SUMMARY" in messages[0].text and not failed:
            failed.append(True)
            raise ProviderError("No.", code="provider_rejected")
        return work(messages)

    failed, model = [], Windowed(3000, script=script)
    helix = await serve(long_lived(model))
    while (await helix.run("agent", said("a"), session_id="s")).status == "completed":
        pass
    assert (await (await helix.retry("s")).result()).status == "completed"
    assert len(model.summarised) == 1
    assert [message.text for message in model.asked[-1]] == [message.text for message in model.asked[-2]]


async def test_compact_summarises_now_for_an_agent_with_or_without_compaction(serve, sql):
    model = Windowed(100_000)
    helix = await serve(long_lived(model, compaction=False))
    await talk(helix, *"abcd")
    before = await helix.session("s")
    assert await helix.compact("s") is True
    after = await helix.session("s")
    assert (after.usage, after.status, after.run_id) == (
        before.usage + SUMMARY_USAGE,
        "completed",
        before.run_id,
    )
    await talk(helix, "e")
    assert "SUMMARY #a #b" in model.asked[-1][0].text and topics_in(model.asked[-1]) == [*"abcde"]
    assert sql("SELECT format FROM helix.agent_sessions") == [(2,)]

    await helix.run("agent", "Hello", session_id="short")
    assert await helix.compact("short") is False and len(model.summarised) == 1


async def test_compact_leaves_a_pause_to_be_answered_and_a_failure_to_be_retried(serve):
    def script(messages):
        if messages[-1].role == "tool" and not failed:
            failed.append(True)
            raise ProviderError("No.", code="provider_rejected")
        return work(messages)

    failed, model = [], Windowed(100_000, script=script)
    helix = await serve(long_lived(model, tools=[tool(fetch, requires_approval=True)]))
    await talk(helix, *"abcd")
    [call] = (await helix.run("agent", "fetch 1", session_id="s")).pending
    assert await helix.compact("s")
    await helix.approve("s", call.tool_call_id)
    assert (await helix.result("s")).status == "failed"
    await helix.compact("s")
    assert (await (await helix.retry("s")).result()).text == "done"
    assert topics_in(model.asked[-1]) == [*"abcd"] and model.asked[-1][-1].text == await fetch(0)


async def test_two_callers_of_compact_leave_one_summary(serve, sql):
    async def together(messages):
        await barrier.wait()
        return summary_of(messages)

    barrier, model = asyncio.Barrier(2), Windowed(100_000, summariser=together)
    first, second = await serve(long_lived(model)), await serve(long_lived(model))
    await talk(first, *"abcd")
    answers = await asyncio.gather(first.compact("s"), second.compact("s"), return_exceptions=True)
    assert {type(answer) for answer in answers} == {bool, StaleStateError}
    assert sql("SELECT count(*) FROM helix.agent_compactions") == [(1,)]
    assert (await first.session("s")).usage.requests == 4 + 2


async def test_compact_says_why_it_cannot(serve, web):
    async def fetch(left: int) -> str:
        """Hang."""
        await asyncio.Event().wait()

    model = Windowed(100_000, summariser=lambda messages: Reply(""))
    helix = await serve(long_lived(model, tools=[fetch]))
    await talk(helix, *"abcd")
    with pytest.raises(NotFoundError):
        await helix.compact("missing")
    with pytest.raises(InvalidInputError, match="needs its model"):
        await web.compact("s")
    with pytest.raises(HelixError, match="was empty") as caught:
        await helix.compact("s")
    assert caught.value.code == "framework_summary_failed"
    await helix.start("agent", "fetch 1", session_id="s")
    with pytest.raises(AgentAlreadyRunningError):
        await helix.compact("s")


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Compaction(at_tokens="8k"), "at_tokens"),
        (lambda: Compaction(at_tokens=1000, keep_tokens=1000), "keep_tokens"),
        (lambda: Compaction(max_result_tokens=0), "max_result_tokens"),
        (lambda: Compaction(model="haiku"), "provider:name"),
        (lambda: Compaction(instructions=" "), "instructions"),
        (lambda: Agent("a", model=Windowed(1), compaction="yes"), "compaction"),
        (lambda: long_lived(Windowed(1), tools=[tool(fetch, name="read_result")]), "read_result"),
    ],
)
def test_a_wrong_option_is_refused_where_it_is_given(make, named):
    with pytest.raises(InvalidInputError, match=named):
        make()
