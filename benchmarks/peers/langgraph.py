"""LangChain's agent on LangGraph's Postgres checkpointer, which it waits for after every node."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

from langchain.agents import AgentState, create_agent
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph.message import _messages_delta_reducer
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.fake import Fake, kilobyte
from benchmarks.peers import POOL, Turn


class DeltaState(AgentState):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]


def _model(fake: Fake) -> BaseChatModel:
    if provider := fake.provider:
        return init_chat_model(f"{provider.sdk}:{provider.model}", base_url=provider.url, api_key="unused")

    class Model(BaseChatModel):
        @property
        def _llm_type(self) -> str:
            return "fake"

        def bind_tools(self, tools: Any, **kwargs: Any) -> Any:
            return self

        def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
            raise NotImplementedError

        async def _agenerate(self, messages: Any, *args: Any, **kwargs: Any) -> ChatResult:
            last = messages[-1]
            if call := await fake.model(last.tool_call_id if isinstance(last, ToolMessage) else last.content):
                reply = AIMessage("", tool_calls=[{"name": "fetch", "args": {}, "id": call}])
            else:
                reply = AIMessage(kilobyte())
            return ChatResult(generations=[ChatGeneration(message=reply)])

    return Model()


@asynccontextmanager
async def default(url: str, fake: Fake, state: type | None = None) -> AsyncIterator[Turn]:
    async def fetch() -> str:
        """Fetch a document."""
        return fake.tool()

    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(url, max_size=POOL, kwargs=options, open=False) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        agent = create_agent(_model(fake), [fetch], state_schema=state, checkpointer=saver)
        yield lambda session, steps: agent.ainvoke(
            {"messages": [{"role": "user", "content": str(steps)}]},
            {"configurable": {"thread_id": session}, "recursion_limit": 2 * steps + 10},
            durability="sync",
        )


delta = partial(default, state=DeltaState)
