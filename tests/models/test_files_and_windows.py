"""A tool's files, and compaction, through each real SDK."""

import base64
import json

import pytest
from pydantic_ai.models.openai import OpenAIChatModel

from helix_dbos import Agent, Compaction, File
from helix_dbos.messages import Message, ToolCall, ToolResult
from helix_dbos.models.resolve import resolve_model
from tests.models.talk import TOOLS, ask, only, user
from tests.support.provider_protocols import Turn, WireCall

PICTURE = File(media_type="image/png", data=b"PNG bytes")
ENCODED = base64.b64encode(PICTURE.data).decode()


def returning(file):
    call = Message("assistant", (ToolCall("c1", "weather", {}),))
    return user("Look"), call, Message("tool", (ToolResult("c1", "weather", "A map."), file))


async def test_a_returned_image_is_sent_as_one_an_archive_as_a_note_and_json_as_text(server, model):
    server.answer(*[Turn("Sun")] * 3)
    await ask(model, *returning(PICTURE), tools=TOOLS)
    assert "A map." in json.dumps(server.requests[0]) and json.dumps(server.requests[0]).count(ENCODED) == 1
    await ask(model, *returning(File(media_type="application/zip", data=PICTURE.data)), tools=TOOLS)
    assert "application/zip cannot be shown" in json.dumps(server.requests[1])
    await ask(model, *returning(File(media_type="application/json", data=b"[1, 2]")), tools=TOOLS)
    assert "[1, 2]" in json.dumps(server.requests[2])


@pytest.mark.parametrize("media_type", ["application/pdf", "application/msword", "image/heic", "audio/wav"])
async def test_a_file_that_only_some_models_take_is_sent_or_named(server, model, media_type):
    server.answer(Turn("Sun"))
    await ask(model, *returning(File(media_type=media_type, data=PICTURE.data)), tools=TOOLS)
    assert ENCODED in json.dumps(server.requests[0]) or media_type in json.dumps(server.requests[0])


@pytest.mark.parametrize(
    ("media_type", "data"), [("text/csv", b""), ("text/csv", b" \n"), ("image/png", b"")]
)
async def test_an_empty_file_is_sent_as_a_note(server, model, media_type, data):
    server.answer(Turn("Sun"))
    await ask(model, *returning(File(media_type=media_type, data=data)), tools=TOOLS)
    assert "The file is empty." in json.dumps(server.requests[0])


@only("chat")
async def test_a_model_that_takes_no_images_is_told_so(server):
    server.answer(Turn("Sun"))
    blind = resolve_model(OpenAIChatModel("gpt-4o", profile={"supports_image_input": False}))
    await ask(blind, *returning(PICTURE), tools=TOOLS)
    assert "image/png" in json.dumps(server.requests[0]) and ENCODED not in json.dumps(server.requests[0])


@only("chat")
async def test_the_window_comes_from_the_price_list_or_the_profile(server, model):
    assert model.context_window == 128_000
    assert resolve_model(OpenAIChatModel("local", profile={"context_window": 2048})).context_window == 2048


async def test_a_summary_is_asked_for_without_tools_or_cache_markers_and_the_session_goes_on(server, serve):
    async def weather() -> str:
        """Look up the weather."""
        return "Sunny. " * 1000

    server.answer(
        Turn("Noted. " * 300),
        Turn("Yes."),
        Turn("They spoke of rain."),
        Turn(WireCall("c1", "weather", "{}")),
        Turn(WireCall("c2", "read_result", '{"handle": "c1", "offset": 6990, "pattern": null}')),
        Turn("Sun"),
    )
    clerk = Compaction(max_result_tokens=100, keep_tokens=0)
    helix = await serve(Agent("agent", model=server.protocol.model, tools=[weather], compaction=clerk))
    for message in ("Rain?", "More rain?"):
        await helix.run("agent", message, session_id="s")
    assert await helix.compact("s")
    result = await helix.run("agent", "Weather?", session_id="s")
    assert (result.text, result.usage.requests) == ("Sun", 3)
    assert not server.requests[2].get("tools") and "cache_control" not in json.dumps(server.requests[2])
    last = json.dumps(server.requests[-1])
    assert "They spoke of rain." in last and "Noted." not in last and "end of the result" in last
