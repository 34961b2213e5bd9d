"""The scripted model that tests and examples run on."""

import asyncio

import pytest

from helix_dbos import Agent, tool, trim_history
from helix_dbos.errors import InvalidInputError, ProviderError
from helix_dbos.limits import Usage
from helix_dbos.messages import Message, Reasoning, Text, ToolCall
from helix_dbos.models import Delta, ModelReply
from helix_dbos.testing.scripted import KEPT_REQUESTS, Call, Reply, ScriptedModel
from tests.models.talk import ask, events_of, failure_of, request, result, stored, user


async def test_list_script_follows_the_history_and_not_the_number_of_requests():
    model = ScriptedModel([Reply(calls=[Call("weather")]), Reply(calls=[Call("weather")])])
    first, again = await ask(model), await ask(model)
    second = await ask(model, user("Hi"), stored(first), result("call_0_0", "Sun"))
    assert first.parts == again.parts == [ToolCall("call_0_0", "weather", {})]
    assert second.parts == [ToolCall("call_1_0", "weather", {})]


@pytest.mark.parametrize("limit", [1, 5])
async def test_list_script_plays_through_a_trimmed_history(serve, limit):
    played = []
    script = [
        *(Reply(calls=[Call("note", {"number": n})]) for n in range(5)),
        Reply("Done."),
        Reply("Again."),
    ]
    note = tool(lambda number: played.append(number), name="note")
    agent = Agent("a", model=ScriptedModel(script), tools=[note], history=trim_history(max_messages=limit))
    helix = await serve(agent)
    texts = [(await helix.run(agent, "go", session_id="s")).text for _ in range(2)]
    assert (played, texts) == ([0, 1, 2, 3, 4], ["Done.", "Again."])


async def test_running_past_the_script_is_not_retryable():
    error = await failure_of(ScriptedModel([]))
    assert not error.retryable and "ran out" in error.message


async def test_reply_streams_its_reasoning_and_then_its_words():
    reply = Reply(
        " Blue  sky\n", reasoning="Look up", usage=Usage(1, 5, 2), finish_reason="length", delay=0.001
    )
    assert await events_of(ScriptedModel([reply])) == [
        Delta("Look ", True),
        Delta("up", True),
        Delta(" Blue  "),
        Delta("sky\n"),
        ModelReply([Reasoning("Look up"), Text(" Blue  sky\n")], Usage(1, 5, 2), "length"),
    ]


async def test_exact_deltas_ids_and_raw_arguments_pass_through():
    calls = [Call("a", '{"x":,}', id="c1"), Call("b", None, id="c1")]
    *deltas, reply = await events_of(ScriptedModel([Reply(["a b", "c"], calls)]))
    assert deltas == [Delta("a b"), Delta("c")]
    assert reply.parts == [Text("a bc"), ToolCall("c1", "a", '{"x":,}'), ToolCall("c1", "b", None)]


async def test_script_may_be_a_sync_or_an_async_function():
    async def echo(messages):
        return Reply(messages[-1].text)

    for script in (echo, lambda messages: Reply(messages[-1].text)):
        assert (await ask(ScriptedModel(script), user("Echo"))).parts == [Text("Echo")]


async def test_error_that_a_script_raises_is_the_models():
    def busy(messages):
        raise ProviderError("Busy", code="provider_rate_limited", retry_after=2)

    assert (await failure_of(ScriptedModel(busy))).retry_after == 2


@pytest.mark.parametrize("rest", ["sky", "Blue sky"])
async def test_generator_script_can_wait_in_mid_stream(rest):
    gate = asyncio.Event()

    async def script(messages):
        yield "Blue "
        await gate.wait()
        yield Reply(rest)

    stream = ScriptedModel(script).stream(request())
    assert await anext(stream) == Delta("Blue ")
    gate.set()
    assert [event async for event in stream] == [Delta("sky"), ModelReply([Text("Blue sky")], Usage(1))]


async def test_generator_without_a_reply_is_a_cut_stream():
    async def script(messages):
        yield "Red"

    assert await events_of(ScriptedModel(script)) == [Delta("Red")]


async def test_strict_model_refuses_an_unanswered_call():
    history = [user("Hi"), Message("assistant", (ToolCall("c1", "weather", {}),)), user("Well?")]
    script = [Reply(), Reply("OK")]
    error = await failure_of(ScriptedModel(script), *history)
    assert error.code == "provider_rejected" and "c1" in error.message
    assert (await ask(ScriptedModel(script, strict=False), *history)).parts == [Text("OK")]


async def test_only_the_latest_requests_are_kept():
    model = ScriptedModel([Reply("OK")])
    for number in range(KEPT_REQUESTS + 5):
        await ask(model, instructions=str(number))
    assert [int(kept.instructions) for kept in model.requests] == list(range(5, KEPT_REQUESTS + 5))


async def test_script_of_the_wrong_kind_is_invalid_input():
    with pytest.raises(InvalidInputError, match="list of Reply"):
        ScriptedModel(["Hello"])
    with pytest.raises(InvalidInputError, match="not str"):
        await ask(ScriptedModel(lambda messages: "Hello"))
