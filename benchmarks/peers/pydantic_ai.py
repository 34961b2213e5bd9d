"""Pydantic AI with its DBOS capability."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from dbos import DBOS
from pydantic_ai import Agent, ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models import Model
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage, UsageLimits

from benchmarks.fake import Fake, kilobyte
from benchmarks.peers import Turn
from benchmarks.peers.dbos import launched


def _model(fake: Fake) -> Model:
    if provider := fake.provider:
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        return OpenAIChatModel(
            provider.model, provider=OpenAIProvider(base_url=provider.url, api_key="unused")
        )

    async def reply(messages: Any, info: object) -> ModelResponse:
        last = messages[-1].parts[-1]
        call = await fake.model(last.tool_call_id if isinstance(last, ToolReturnPart) else last.content)
        part = ToolCallPart("fetch", {}, call) if call else TextPart(kilobyte())
        # Without a usage, FunctionModel would estimate one from the whole history.
        return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))

    return FunctionModel(reply)


@asynccontextmanager
async def on_dbos(url: str, fake: Fake) -> AsyncIterator[Turn]:
    @DBOS.step()
    async def fetch() -> str:
        return fake.tool()

    agent = Agent(_model(fake), name="agent", tools=[fetch], capabilities=[DBOSDurability()])
    # Its ConversationStore backends are in Pydantic AI Harness, which is not measured here.
    # A history that is a workflow's input is recoverable.
    histories: dict[str, list[ModelMessage]] = {}

    @DBOS.workflow()
    async def run(prompt: str, history: list[ModelMessage]) -> list[ModelMessage]:
        result = await agent.run(
            prompt, message_history=history, usage_limits=UsageLimits(request_limit=None)
        )
        return result.new_messages()

    async def turn(session: str, steps: int) -> None:
        history = histories.setdefault(session, [])
        history.extend(await run(str(steps), history))

    with launched(url):
        yield turn
