"""The desk's two agents: their tools, their guard, and how their results reach the chat service."""

import logging
import re
from dataclasses import replace
from datetime import timedelta

import httpx
from desk_tenants import TENANTS
from pydantic import BaseModel, PositiveInt

from helix_dbos import Agent, Budget, Guard, ResultContext, RunContext, ToolContext, tool
from helix_dbos.messages import Part, Text
from helix_dbos.models import ModelRequest

log = logging.getLogger("desk")
CARD_NUMBER = re.compile(r"\d(?:[ -]?\d){12,}")  # 13 digits or more, perhaps in groups.


class Ticket(BaseModel):
    refunded: dict[int, int] = {}  # Dollars, by order.


@tool(requires_approval=True, editable=["dollars"], idempotent=True)
async def refund(ctx: ToolContext[Ticket], order: int, dollars: PositiveInt) -> str:
    """Refund an order. A manager has to agree, and may change the amount."""
    log.info("Refunding $%d", dollars)  # A payment service would be given ctx.idempotency_key.
    ctx.state.refunded[order] = ctx.state.refunded.get(order, 0) + dollars
    return f"Order {order} is refunded: ${dollars}."


@tool(idempotent=True)
async def follow_up(ctx: ToolContext[Ticket], seconds: float) -> str:
    """Come back to this thread later, unless somebody writes in it first."""
    note = "Nobody has written since. Ask whether all is well."
    ctx.send(note, at=timedelta(seconds=seconds), key="follow-up", unless_message=True)
    log.info("Following up in %g s", seconds)
    return "I will check back."


def hide_cards(ctx: RunContext, request: ModelRequest) -> ModelRequest:
    """Mask card numbers in what people wrote. Only the request changes, and not the stored history."""

    def masked(part: Part) -> Part:
        # If a tool of yours can return a card number, mask `ToolResult` parts too.
        return replace(part, text=CARD_NUMBER.sub("[card]", part.text)) if isinstance(part, Text) else part

    messages = [replace(message, parts=tuple(map(masked, message.parts))) for message in request.messages]
    return replace(request, messages=messages)


async def post(chat: httpx.AsyncClient, session_id: str, key: str, **body: str) -> None:
    shop, thread = session_id.split(":", 1)
    path = f"/{shop}/threads/{thread}/posts"
    (await chat.post(path, json=body, headers={"idempotency-key": key})).raise_for_status()


async def post_result(ctx: ResultContext[Ticket, httpx.AsyncClient]) -> None:
    """Called until it returns, perhaps more than once. The keys make a repeat harmless."""
    chat, session_id, key, result = ctx.deps, ctx.session_id, ctx.idempotency_key, ctx.result
    if result.status == "completed":
        await post(chat, session_id, key, text=result.text)
    elif result.error and result.error.code == "framework_budget_exceeded":
        await post(chat, session_id, key, text="I cannot answer any more this month. Please ask our staff.")
    elif result.status == "failed":
        await post(chat, session_id, key, text="Something went wrong on our side. Please write again.")
    for call in result.pending:
        question = f"May I {call.tool_name} {call.arguments}? A manager has to say."
        await post(chat, session_id, f"{key}:{call.tool_call_id}", text=question, button=call.tool_call_id)


billing = Agent(
    "billing",
    model=lambda ctx: TENANTS[ctx.tenant_id].model,
    description="Handles refunds and payments.",
    instructions="You handle a shop's refunds and payments in a chat thread, where colleagues may write too.",
    state_type=Ticket,
    tools=[refund, follow_up],
)

desk = Agent(
    "desk",
    model=lambda ctx: TENANTS[ctx.tenant_id].model,
    instructions="You answer a shop's customers in a chat thread, where colleagues may write too.",
    state_type=Ticket,
    tools=[follow_up],
    handoffs=[billing],
    # These three still apply once billing has the thread.
    guards=[Guard(request=hide_cards)],
    budget=lambda ctx: Budget(f"tenant:{ctx.tenant_id}", usd=TENANTS[ctx.tenant_id].monthly_usd),
    on_result=post_result,
)
