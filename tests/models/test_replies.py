"""What the real SDKs make of each provider's stream."""

import asyncio

import pytest

from helix_dbos.limits import Usage
from helix_dbos.messages import Reasoning, Text
from helix_dbos.models import Delta
from tests.models.talk import TOOLS, ask, events_of, only, request, stored
from tests.support.provider_protocols import (
    CACHED_TOKENS,
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    Thought,
    Turn,
    WireCall,
)

ARGUMENTS_AS_TEXT = only("chat", "responses", "anthropic")


async def test_text_streams_from_its_first_piece_and_usage_is_counted(server, model):
    server.answer(Turn("Blue \x00 sky 🌤"))
    *deltas, reply = await events_of(model)
    assert deltas == [Delta("Blue \x00"), Delta(" sky 🌤")]
    assert [(type(part), part.text) for part in reply.parts] == [(Text, "Blue \x00 sky 🌤")]
    assert reply.finish_reason == "stop"
    assert reply.usage == Usage(1, INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS)
    assert len(server.requests) == 1


async def test_reasoning_streams_apart_from_text(server, model):
    server.answer(Turn(Thought("Let me see", "c2ln"), "Fine"))
    *deltas, reply = await events_of(model)
    assert deltas == [Delta("Let m", True), Delta("e see", True), Delta("Fi"), Delta("ne")]
    assert [(type(part), part.text) for part in reply.parts] == [(Reasoning, "Let me see"), (Text, "Fine")]


async def test_parallel_calls_keep_their_ids_arguments_and_order(server, model):
    server.answer(Turn("On it", WireCall("c1", "weather", '{"city": "Oslo"}'), WireCall("c2", "weather", "")))
    reply = await ask(model, tools=TOOLS)
    calls = [(call.tool_call_id, call.tool_name, call.arguments) for call in stored(reply).calls]
    assert calls == [("c1", "weather", {"city": "Oslo"}), ("c2", "weather", {})]
    assert reply.finish_reason == "stop"


@ARGUMENTS_AS_TEXT
async def test_bad_arguments_are_passed_up_as_they_came(server, model):
    bad = ['{"city": "Oslo",,}', "[1]", "7"]
    server.answer(Turn(*(WireCall(f"c{index}", "weather", text) for index, text in enumerate(bad))))
    assert [call.arguments for call in (await ask(model, tools=TOOLS)).parts] == bad


@ARGUMENTS_AS_TEXT
async def test_call_cut_by_the_token_limit_does_not_look_whole(server, model):
    server.answer(Turn(WireCall("c1", "weather", '{"city": "Os'), finish="length"))
    reply = await ask(model, tools=TOOLS)
    assert (reply.finish_reason, reply.parts[0].arguments) == ("length", '{"city": "Os')


async def test_token_limit_and_content_filter_are_finish_reasons(server, model):
    server.answer(Turn("Once upon", finish="length"), Turn("Well", finish="filter"))
    assert [(await ask(model)).finish_reason for _ in range(2)] == ["length", "content_filter"]


@pytest.mark.parametrize("how", ["close", "cancel"])
async def test_leaving_a_stream_hangs_up_on_the_provider(server, model, how):
    server.answer(server.cut_after(Turn("Red wine"), "Red ", "hang"))
    stream = model.stream(request())
    assert await anext(stream) == Delta("Red ")
    if how == "close":
        await stream.aclose()
    else:
        reading = asyncio.ensure_future(anext(stream))
        for _ in range(50):  # Turns of the loop, so that the read gets as far as the socket.
            await asyncio.sleep(0)
        reading.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reading
    await asyncio.wait_for(server.hung_up.wait(), 30)
