"""A program for mypy to read. It must reject each line that is marked, and no other. It is never run."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, assert_type

from pydantic import BaseModel
from pydantic_ai.models import Model as PydanticAIModel
from pydantic_ai.models.fallback import FallbackModel

from helix_dbos import (
    Agent,
    Guard,
    Hooks,
    Message,
    RunContext,
    Tool,
    ToolContext,
    client_tool,
    mcp_tools,
    tool,
)
from helix_dbos.models import Model, ModelEvent, ModelReply, ModelRequest
from helix_dbos.testing import ScriptedModel


class Basket(BaseModel):
    items: list[str] = []


class GiftBasket(Basket):
    card: str = ""


class Ledger(BaseModel):
    total: int = 0


@tool
async def add(ctx: ToolContext[Basket, dict[str, float]], sku: str, count: int = 1) -> float:
    return ctx.deps[sku] * count


@tool(sequential=True)
def size(context: RunContext[Basket]) -> int:
    return len(context.state.items)


@tool
def sign(ctx: ToolContext[GiftBasket], card: str) -> None:
    ctx.state.card = card


@tool
def note(ctx: ToolContext[Basket], extra: Any) -> None: ...


@tool(name="sum")
def total(a: int, b: int) -> int:
    return a + b


@tool
def whoami(ctx: ToolContext) -> str:
    return ctx.session_id


@tool
def untyped(ctx, anything):  # type: ignore[no-untyped-def]
    return anything


def plain(city: str) -> str:
    return city


class Desk:
    @tool
    def book(self, ctx: ToolContext[Ledger], amount: int) -> int:
        return amount

    @tool(idempotent=True)
    def greet(self, name: str) -> str:
        return name


class Mute:
    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        yield ModelReply([])


def models(ours: Model, theirs: PydanticAIModel) -> None:
    for model in ("openai:gpt-5", ScriptedModel([]), Mute(), ours, theirs, FallbackModel(theirs)):
        Agent("a", model=model).override(model=model)
    Agent("a", model=42)  # rejected
    Agent("a", model=None)  # rejected
    Agent("a", model=ours).override(model=[42])  # rejected


def states(model: Model, function: Callable[..., Any], any_tools: list[Tool]) -> None:
    locate = client_tool("locate", description="", input=Ledger)
    others = [locate, Agent("child", model=model).as_tool()]
    shop = Agent(
        "a", model=model, state_type=Basket, tools=[add, size, total, whoami, untyped, plain, *others]
    )
    assert_type(shop, Agent[Basket, Any])
    assert_type(Agent("a", model=model, state_type=GiftBasket, tools=[add, sign]), Agent[GiftBasket, Any])
    assert_type(Agent("a", model=model, tools=[total, plain]), Agent[Any, Any])
    assert_type(Agent("a", model=model, tools=[plain]), Agent[Any, Any])
    Agent("a", model=model, state_type=Ledger, tools=[Desk().book, Desk().greet, function, mcp_tools("x")])
    Agent("a", model=model, state_type=Ledger, tools=any_tools)
    Agent(
        "a", model=model, tools=[tool(partial(plain, city="Oslo"), name="oslo"), tool(lambda: 1, name="one")]
    )
    Agent("a", model=model, tools=[tool(lambda ctx: ctx.state, name="peek"), tool(function)])

    listed = [add, size, total, whoami]
    Agent("a", model=model, state_type=Basket, tools=listed)
    stateful = [add, size, note]
    stateful.append(total)
    Agent("a", model=model, state_type=Basket, tools=stateful)
    related = [add, sign]
    Agent("a", model=model, state_type=GiftBasket, tools=related)
    mixed = [add, locate]
    Agent("a", model=model, state_type=Basket, tools=mixed)
    Agent("a", model=model, state_type=Basket, tools=(add, total))
    Agent("a", model=model, state_type=Basket, tools=[*listed, locate])

    Agent("a", model=model, state_type=Ledger, tools=[add])  # rejected
    Agent("a", model=model, state_type=Ledger, tools=[total, size])  # rejected
    Agent("a", model=model, state_type=Ledger, tools=[whoami, locate, plain, add])  # rejected
    Agent("a", model=model, tools=[42])  # rejected
    Agent("a", model=model, tools=add)  # rejected
    Agent("a", model=model, state_type=Ledger, tools=[note])  # rejected
    Agent("a", model=model, state_type=Basket, tools=[sign])  # rejected
    Agent("a", model=model, state_type=Basket, tools=[Desk().book])  # rejected


async def calls(ctx: ToolContext) -> None:
    assert_type(await add(ctx, "tea"), float)
    assert_type(await add(ctx=ctx, sku="tea", count=2), float)
    assert_type(size(context=ctx), int)
    assert_type(total(1, b=2), int)
    assert_type(Desk().greet("Ada"), str)
    assert_type(Desk().book(ctx, amount=3), int)
    await add(ctx, 7)  # rejected
    await add(ctx, "tea", colour="red")  # rejected
    total(1)  # rejected
    Desk().greet(7)  # rejected


def guards(model: Model) -> None:
    def redact(ctx: RunContext[Basket], request: ModelRequest) -> ModelRequest:
        return request

    async def moderate(ctx: RunContext, reply: Message) -> Message:
        return reply

    def forget(ctx: RunContext, reply: Message) -> None: ...

    Agent("a", model=model, guards=[Guard(request=redact, reply=moderate)], hooks=[Hooks(), Hooks()])
    Guard(reply=redact)  # rejected
    Guard(reply=forget)  # rejected
