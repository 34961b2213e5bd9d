"""The agents that use what came after the first release. Like `app`, they only ever grow."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

from starlette.responses import JSONResponse
from starlette.routing import Route, Router

from helix_dbos import (
    Agent,
    Budget,
    Compaction,
    File,
    Helix,
    Price,
    ProviderError,
    QueueLimits,
    ToolContext,
    Usage,
    WaitFor,
    remote_agent,
    tool,
)
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.release import app
from tests.support.serving import serving

PRICES = {"scripted": Price(input=3, output=70)}
USED = Usage(1, 1000, 100, cached_tokens=600, cache_write_tokens=300, reasoning_tokens=40)
"""It costs a cent."""
PICTURE = File(media_type="image/png", data=b"\x89PNG\x00\xff", filename="sales.png")
LOG = "".join(f"line {number} \x00ø\n" for number in range(200))
SUMMARY = "They talked about tea."

limits = {}
"""The dollars that a tenant may spend in all, if not 100."""
delivered = []
stopped = []


@tool(requires_approval=True, editable=["amount"])
async def refund(ctx: ToolContext, order: int, amount: int):
    app.ran["refund"] += 1
    return f"refunded {amount} of order {order} for {ctx.approval.by}"


async def charge(ctx: ToolContext):
    app.ran["charge"] += 1
    ctx.state["charging"] = ctx.session_id
    return WaitFor(f"paid:{ctx.session_id}", timeout=timedelta(days=2))


async def remind(ctx: ToolContext):
    ctx.send("nudge", at=timedelta(days=3), key="follow-up", unless_message=True)


async def chart(ctx: ToolContext):
    await ctx.files.put("sales.csv", "May,11")
    await ctx.files.put("draft.txt", "draft")
    return ["Sales are up.", PICTURE]


async def tidy(ctx: ToolContext):
    await ctx.files.put("sales.csv", "May,12")
    await ctx.files.delete("draft.txt")


async def log():
    return LOG


async def tail():
    return LOG[-300:]


@tool(idempotent=True)
async def work():
    app.ran["work"] += 1
    if "slow" in app.hanging:
        await asyncio.Event().wait()
    return "worked"


PLANS = {
    **{name: [Call(name, id=name)] for name in ("charge", "remind", "chart", "tidy", "log", "tail", "work")},
    "refund": [Call("refund", {"order": 7, "amount": 900}, id="first")],
    "refund twice": [
        Call("refund", {"order": 7, "amount": 900}, id="first"),
        Call("refund", {"order": 8, "amount": 800}, id="second"),
    ],
    "read": [Call("read_result", {"handle": "log", "pattern": "line 199"})],
    "billing": [Call("transfer_to_billing")],
    "far": [Call("far", {"message": "hello"})],
}


async def script(messages):
    said = messages[-1].text if messages[-1].role == "user" else ""
    if said == "outage" and "model" in app.hanging:
        raise ProviderError("It is down.", retry_after=1800)
    if said == "think" and "model" in app.hanging:
        app.ran["think"] += 1
        await asyncio.Event().wait()
    return Reply("" if said in PLANS else "done", PLANS.get(said, ()), usage=USED)


def budgets(ctx):
    own = Budget(f"tenant:{ctx.tenant_id}", usd=limits.get(ctx.tenant_id, 100), period="total")
    return [own, Budget("everyone", usd=100, period="month")]


def report(ctx):
    if "on_result" in app.hanging:
        raise RuntimeError("The inbox is down.")
    delivered.append(ctx)


model = ScriptedModel(script)
billing = Agent("billing", model=ScriptedModel(lambda messages: Reply("billing here", usage=USED)))
reporter = Agent("reporter", model=model, on_result=report)
batch = Agent("batch", model=model, tools=[work], queue=QueueLimits(concurrency=1))


def shop(far_url):
    summariser = ScriptedModel(lambda messages: Reply(SUMMARY, usage=USED))
    return Agent(
        "shop",
        model=model,
        tools=[refund, charge, remind, chart, tidy, log, tail, work, remote_agent("far", far_url)],
        handoffs=[billing],
        budget=budgets,
        compaction=Compaction(max_result_tokens=200, model=summariser),
        retry_for=timedelta(hours=2),
    )


async def far(request):
    """The service of the shop's remote child. If it hangs, it takes no stop either."""
    if "far" in app.hanging:
        app.ran["far"] += 1
        await asyncio.Event().wait()
    stopped.append((request.url.path, (await request.json())["sessionId"]))
    return JSONResponse({})


@asynccontextmanager
async def opened(url, *more_agents, **options):
    """A `Helix` with the agents of every dump, and nothing left over from an earlier test."""
    for record in (app.ran, limits, delivered, stopped):
        record.clear()
    options = {"prices": PRICES, "retention": None, "failover_after": 2} | options
    async with (
        serving(Router([Route("/{path}", far, methods=["GET", "POST"])])) as far_url,
        Helix(url, agents=[*app.AGENTS, shop(far_url), reporter, batch, *more_agents], **options) as helix,
    ):
        yield helix
