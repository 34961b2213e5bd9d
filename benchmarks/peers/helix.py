"""helix-dbos through its public API, on default settings."""

import os
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any

from benchmarks.asgi import post
from benchmarks.fake import Fake, kilobyte
from benchmarks.peers import Turn
from helix_dbos import Agent, Helix
from helix_dbos.messages import Text, ToolCall
from helix_dbos.models import Delta, ModelEvent, ModelReply, ModelRequest

MAX_STEPS = 10_000
_PROVIDERS = {"openai": "openai-chat", "anthropic": "anthropic"}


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


def _model(fake: Fake) -> object:
    if (provider := fake.provider) is None:
        return FakeModel(fake)
    prefix = provider.sdk.upper()
    os.environ.update({f"{prefix}_BASE_URL": provider.url, f"{prefix}_API_KEY": "unused"})
    return f"{_PROVIDERS[provider.sdk]}:{provider.model}"


def open_runtime(url: str, fake: Fake, **options: Any) -> Helix:
    """A runtime whose one agent is named `agent`."""

    async def fetch() -> str:
        """Fetch a document."""
        return fake.tool()

    return Helix(
        url, agents=[Agent("agent", model=_model(fake), tools=[fetch], max_steps=MAX_STEPS)], **options
    )


@asynccontextmanager
async def helix(url: str, fake: Fake, keyed: bool = False) -> AsyncIterator[Turn]:
    async with open_runtime(url, fake) as runtime:

        async def turn(session: str, steps: int) -> None:
            key = uuid.uuid4().hex if keyed else None
            (
                await runtime.run("agent", str(steps), session_id=session, idempotency_key=key)
            ).raise_for_status()

        yield turn


with_keys = partial(helix, keyed=True)


@asynccontextmanager
async def through_chat(url: str, fake: Fake) -> AsyncIterator[Turn]:
    """Calls the ASGI app itself. No peer's turn has an HTTP client or server in it, so this one has none either."""
    async with open_runtime(url, fake) as runtime:
        app = runtime.asgi(allow_unauthenticated=True)

        async def turn(session: str, steps: int) -> None:
            message = {
                "id": uuid.uuid4().hex,
                "role": "user",
                "parts": [{"type": "text", "text": str(steps)}],
            }
            assert b'"completed"' in await post(app, "/chat", {"id": session, "message": message})

        yield turn


def forget(runtime: Helix, session: str) -> None:
    """Make the session's next turn read it, as one in another process would."""
    runtime._service.entries.recent.take(session)


async def expire_everything(url: str) -> None:
    """Do now what retention does a day later."""
    async with Helix(url, worker=False) as runtime:
        assert (await runtime._runtime.retention.expire(timedelta(0))).runs
