"""Short ways to put a request to a model."""

import json
from dataclasses import replace

import pytest

from helix_dbos.errors import ProviderError
from helix_dbos.messages import Message, Text, ToolCall, ToolResult, part_from_json, part_to_json
from helix_dbos.models import ModelReply, ModelRequest, ToolSpec

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [ToolSpec("weather", "Look up the weather.", CITY), ToolSpec("__finish__", "Give the answer.", CITY)]


def only(*protocols):
    return pytest.mark.parametrize("server", protocols, indirect=True)


def user(*parts):
    return Message("user", tuple(Text(part) if isinstance(part, str) else part for part in parts))


def result(call_id, value, *, failed=False):
    return Message("tool", (ToolResult(call_id, "weather", value, failed),))


def request(*messages, instructions="", **options):
    return ModelRequest(instructions=instructions, messages=messages or [user("Hello")], **options)


async def events_of(model, *messages, **options):
    return [event async for event in model.stream(request(*messages, **options))]


async def ask(model, *messages, **options):
    *_, reply = await events_of(model, *messages, **options)
    assert isinstance(reply, ModelReply)
    return reply


async def failure_of(model, *messages, **options):
    with pytest.raises(ProviderError) as caught:
        async for event in model.stream(request(*messages, **options)):
            assert not isinstance(event, ModelReply)
    return caught.value


def parsed(part):
    if isinstance(part, ToolCall) and isinstance(part.arguments, str):
        return replace(part, arguments=json.loads(part.arguments))
    return part


def stored(reply):
    """The reply as another process would read it from the database."""
    text = json.dumps([[part_to_json(parsed(part)) for part in reply.parts], {"provider": reply.provider}])
    parts, metadata = json.loads(text)
    return Message("assistant", tuple(map(part_from_json, parts)), metadata)


def last_history(server):
    return list(server.protocol.history(server.requests[-1]))
