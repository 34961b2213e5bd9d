"""The first release goes on with a session whose replies have the keys that were added since."""

import asyncio
import os
import sys

from helix_dbos import Agent, Helix
from tests.release.first_release import run
from tests.support.provider_protocols import PROTOCOLS, Turn, WireCall
from tests.support.provider_servers import ProviderServer

PROGRAM = """
import asyncio, sys
from helix_dbos import Agent, Helix

async def main():
    async with Helix(sys.argv[1], agents=[Agent("agent", model=sys.argv[2])]) as helix:
        before = await helix.result("s")
        assert not hasattr(before, "finish_reason"), "This is not the first release."
        kinds = [chunk.type async for chunk in helix.stream("s", from_sequence=0)]
        after = await helix.run("agent", "Go on", session_id="s")
        print(before.text, before.usage.requests, kinds.count("rewound"), after.text, sep="|")

asyncio.run(main())
"""


async def test_billed_failure_original_call_id_and_token_limit_are_read(url, first_release_site, monkeypatch):
    async with ProviderServer(PROTOCOLS["compatible"]) as server:
        for name, value in {**server.environment, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        server.answer(
            Turn("Red", finish="abort"),
            Turn(WireCall("functions.look:0", "look", "{}")),
            Turn("Once upon", finish="length"),
            Turn("a time."),
        )
        model = server.protocol.model
        async with Helix(url, agents=[Agent("agent", model=model)]) as helix:
            await helix.run("agent", "Tell", session_id="s")
        place = {"cwd": first_release_site, "env": os.environ | {"PYTHONPATH": str(first_release_site)}}
        said = await asyncio.to_thread(run, sys.executable, "-c", PROGRAM, url, model, **place)
    assert said == "Once upon|3|1|a time.\n"
    assert ("call", "functions_look_0", "look", {}) in server.protocol.history(server.requests[-1])
