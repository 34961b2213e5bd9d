"""The agents that the command line and the inspector are tried on. The command loads this file by its path."""

import asyncio
from pathlib import Path

from pydantic import BaseModel

from helix_dbos import Agent, ProviderError, ToolContext, Usage, WaitFor, client_tool, tool
from helix_dbos.messages import HIDDEN
from helix_dbos.testing import Call, Reply, ScriptedModel

CONTROLS = "\x1b[2J\x1b]0;title\x07\r\x08\x9b31m\x7f\u202e\u2066"
USAGE = Usage(requests=1, input_tokens=1200, output_tokens=34)


class Desk(BaseModel):
    refunded: list[int] = []


class Place(BaseModel):
    city: str


@tool(requires_approval=True, editable=["order_id"])
async def refund(ctx: ToolContext[Desk], order_id: int) -> str:
    """Refund an order."""
    ctx.state.refunded.append(order_id)
    return f"Order {order_id} is refunded."


@tool
async def parrot(ctx: ToolContext, text: str) -> str:
    """Repeat the text in every way that a tool can."""
    print("a tool's own print")
    ctx.emit("heard", text)
    ctx.state.refunded.append(0)
    return text


@tool
async def choke(text: str) -> str:
    """Fail with the text."""
    raise ValueError(text)


@tool
async def ship() -> WaitFor:
    """Wait for the carrier."""
    return WaitFor("parcel-7")


async def until_exists(path):
    while not Path(path).exists():
        await asyncio.sleep(0.02)


async def script(messages):
    """The user's first word says what to do. A path after it is a file to wait for, or to leave as a mark."""
    last = messages[-1]
    prompts = [m.text for m in messages if m.role == "user" and not m.metadata.get(HIDDEN)]
    verb, _, rest = prompts[-1].partition(" ")
    if last.role == "tool":
        yield Reply(f"Done: {last.text}", usage=USAGE)
    elif verb == "refund":
        yield Reply("Let me see.", [Call("refund", {"order_id": int(n)}) for n in rest.split()], usage=USAGE)
    elif verb in ("locate", "ship"):
        yield Reply(calls=[Call(verb)])
    elif verb == "delegate":
        yield Reply(calls=[Call("clerk", {"message": rest})])
    elif verb == "spawn":
        yield Reply(calls=[Call("spawn_companion", {"agent": "clerk", "name": "night", "message": rest})])
    elif verb == "parrot":
        yield Reply(rest, [Call("parrot", {"text": rest}), Call("choke", {"text": rest})], reasoning=rest)
    elif verb == "wait":
        yield "First half. "
        await until_exists(rest)
        yield Reply("Second half.")
    elif verb in ("stumble", "fail") and not Path(rest).exists():
        yield "A false start"
        if verb == "fail":
            raise ProviderError("The model refused.", code="provider_rejected")
        await until_exists(f"{rest}.seen")
        Path(rest).touch()
        raise ProviderError("The model is overloaded.", retry_after=0.01)
    else:
        yield Reply(f"Reply {len(prompts)}: {verb}", usage=USAGE)


locate = client_tool("locate", description="Ask where the user is.", input={"type": "object"}, output=Place)
clerk = Agent("clerk", model=ScriptedModel(script))
desk = Agent(
    "desk",
    model=ScriptedModel(script),
    state_type=Desk,
    tools=[refund, parrot, choke, ship, locate, clerk.as_tool()],
    companions=[clerk],
)
