"""The providers besides Anthropic that cache a prompt only when they are asked to."""

import json

import pytest

from helix_dbos.models.resolve import resolve_model
from tests.models.talk import TOOLS, ask
from tests.support.provider_protocols import Turn


@pytest.mark.parametrize(
    ("server", "name", "marker"),
    [
        ("bedrock", "bedrock:us.anthropic.claude-sonnet-4-6", "cachePoint"),
        ("openrouter", "openrouter:anthropic/claude-sonnet-4.6", "cache_control"),
    ],
    indirect=["server"],
)
async def test_claude_is_asked_to_cache_through_another_provider_too(server, name, marker):
    server.answer(Turn("Sun"))
    model = resolve_model(name)
    await ask(model, instructions="Be brief.", tools=TOOLS)
    await model.aclose()
    assert marker in json.dumps(server.requests[-1])
