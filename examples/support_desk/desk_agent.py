"""The desk's agent: its tools, and how its results reach the chat service."""

import logging
import os
from datetime import timedelta

import httpx
from desk_model import scripted
from pydantic import BaseModel

from helix_dbos import Agent, ResultContext, ToolContext, tool

log = logging.getLogger("desk")


class Ticket(BaseModel):
    refunded: list[int] = []


@tool(requires_approval=True, idempotent=True)
async def refund(ctx: ToolContext[Ticket], order: int) -> str:
    """Refund an order in full. A manager has to agree."""
    log.info("Refunding order %d", order)  # A payment service would be given ctx.idempotency_key.
    ctx.state.refunded.append(order)
    return f"Order {order} is refunded."


@tool(idempotent=True)
async def follow_up(ctx: ToolContext[Ticket], seconds: float) -> str:
    """Come back to this thread later, unless somebody writes in it first."""
    note = "Nobody has written since. Ask whether all is well."
    ctx.send(note, at=timedelta(seconds=seconds), key="follow-up", unless_message=True)
    log.info("Following up in %g s", seconds)
    return "I will check back."


async def post_result(ctx: ResultContext[Ticket, httpx.AsyncClient]) -> None:
    """Called until it returns, perhaps more than once. The keys make a repeat harmless."""

    async def post(key: str, **body: str) -> None:
        path = f"/threads/{ctx.session_id}/posts"
        (await ctx.deps.post(path, json=body, headers={"idempotency-key": key})).raise_for_status()

    if ctx.result.status == "completed":
        await post(ctx.idempotency_key, text=ctx.result.text)
    elif ctx.result.status == "failed":
        await post(ctx.idempotency_key, text="Something went wrong on our side. Please write again.")
    for call in ctx.result.pending:
        question = f"May I {call.tool_name} {call.arguments}? A manager has to say."
        await post(f"{ctx.idempotency_key}:{call.tool_call_id}", text=question, button=call.tool_call_id)


desk = Agent(
    "desk",
    model=os.getenv("HELIX_MODEL") or scripted,
    instructions="You answer a shop's customers in a chat thread, where colleagues may write too.",
    state_type=Ticket,
    tools=[refund, follow_up],
    on_result=post_result,
)
