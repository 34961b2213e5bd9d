"""The OpenAI Agents SDK with a SQLAlchemy session. It stores the history, but nothing takes up a cut turn."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from agents import Agent, Model, ModelResponse, OpenAIChatCompletionsModel, Runner, Usage, function_tool
from agents.extensions.memory import SQLAlchemySession
from openai import AsyncOpenAI
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.fake import Fake, kilobyte
from benchmarks.peers import POOL, Turn


class FakeModel(Model):
    def __init__(self, fake: Fake) -> None:
        self._fake = fake

    async def get_response(self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        item: Any
        if call := await self._fake.model(input[-1].get("call_id") or input[-1]["content"]):
            item = ResponseFunctionToolCall(type="function_call", name="fetch", arguments="{}", call_id=call)
        else:
            text = ResponseOutputText(type="output_text", text=kilobyte(), annotations=[])
            item = ResponseOutputMessage(
                type="message", id=uuid.uuid4().hex, role="assistant", status="completed", content=[text]
            )
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


@asynccontextmanager
async def with_sessions(url: str, fake: Fake) -> AsyncIterator[Turn]:
    @function_tool
    async def fetch() -> str:
        return fake.tool()

    model: Model = FakeModel(fake)
    if provider := fake.provider:
        model = OpenAIChatCompletionsModel(
            provider.model, AsyncOpenAI(base_url=provider.url, api_key="unused")
        )
    agent = Agent(name="agent", model=model, tools=[fetch])
    engine = create_async_engine(
        url.replace("postgresql:", "postgresql+asyncpg:"), pool_size=POOL, max_overflow=0
    )
    await SQLAlchemySession("setup", engine=engine, create_tables=True).get_items()
    try:
        yield lambda session, steps: Runner.run(
            agent, str(steps), session=SQLAlchemySession(session, engine=engine), max_turns=steps + 1
        )
    finally:
        await engine.dispose()
