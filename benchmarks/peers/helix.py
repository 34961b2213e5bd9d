"""helix-dbos through its public API, on default settings."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from benchmarks.fake import MODEL_NAME, Fake, kilobyte
from benchmarks.peers import Turn
from helix_dbos import Agent, Helix
from helix_dbos.messages import Text, ToolCall
from helix_dbos.models import Delta, ModelEvent, ModelReply, ModelRequest

MAX_STEPS = 10_000


class FakeModel:
    """Calls the tool named `fetch`, and streams its final text."""

    def __init__(self, fake: Fake) -> None:
        self._fake = fake

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        last = request.messages[-1]
        if call := await self._fake.model(
            last.tool_result.tool_call_id if last.role == "tool" else last.text
        ):
            yield ModelReply([ToolCall(call, "fetch", {})])
        else:
            text = kilobyte()
            yield Delta(text)
            yield ModelReply([Text(text)])


@asynccontextmanager
async def helix(url: str, fake: Fake) -> AsyncIterator[Turn]:
    async def fetch() -> str:
        """Fetch a document."""
        return fake.tool()

    model: object = FakeModel(fake)
    if fake.openai_url:
        os.environ.update(OPENAI_BASE_URL=fake.openai_url, OPENAI_API_KEY="unused")
        model = f"openai-chat:{MODEL_NAME}"
    agent = Agent("agent", model=model, tools=[fetch], max_steps=MAX_STEPS)
    async with Helix(url, agents=[agent]) as runtime:

        async def turn(session: str, steps: int) -> None:
            (await runtime.run(agent, str(steps), session_id=session)).raise_for_status()

        yield turn


async def expire_everything(url: str) -> None:
    """Do now what retention does a day later."""
    async with Helix(url, worker=False) as runtime:
        assert (await runtime._runtime.retention.expire(timedelta(0))).runs
