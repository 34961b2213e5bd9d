"""What each replica of the chaos run serves. The first release runs this file too, with the agents that it can."""

from contextlib import asynccontextmanager
from decimal import Decimal
from functools import partial
from pathlib import Path

import helix_dbos
from helix_dbos import Agent, Helix, Hooks, ToolContext, tool
from tests.chaos.provider import OUTPUT_TOKENS, TOKENS_OF_TOOLS, Provider, file_named
from tests.faults import workload
from tests.support.serving import serving

IS_FIRST_RELEASE = not hasattr(helix_dbos, "Budget")
BASIC_AGENTS = ("basic", "hooked-basic")
"""Both releases run these."""
FULL_AGENTS = ("full", "hooked-full")
"""Only this release runs these. They add waits, reminders, files, compaction and budgets."""
BASIC_TOOLS = {
    "lookup": 4,
    "notify": 3,
    "charge": 4,
    "refund": 1,
    "mail": 1,
    "ask": 1,
    "clerk": 2,
    "spawn": 2,
}
FULL_TOOLS = BASIC_TOOLS | {"wait": 2, "remind": 1, "save": 3}
"""What a message may ask for, each with its weight."""

REQUEST_COST = Decimal("0.01")
THRIFTY = "thrifty"
"""A user whose name begins with this has a budget that runs out."""
SILENCE_SECONDS = 4


def budget_of(user):
    return REQUEST_COST * (Decimal("5.5") if user.startswith(THRIFTY) else 10_000)


def _budgets(ctx):
    own = helix_dbos.Budget(ctx.user_id, usd=budget_of(ctx.user_id), period="total")
    return [own, helix_dbos.Budget("everyone", usd=1_000_000, period="total")]


@tool
async def save(ctx: ToolContext[workload.Seen]):
    """Keep a file, and show it to the model."""
    file = file_named(f"{ctx.session_id}-{ctx.tool_call_id}")
    await ctx.files.put(file.filename, file.data)
    return [await workload.work(ctx, "save"), file]


async def _observe(event):
    pass


def _agent(name, release, **dice):
    """Each `release` has another prompt, and moves the hooks to the other agents."""
    is_full = name in FULL_AGENTS
    offered = FULL_TOOLS if is_full else BASIC_TOOLS
    tools = [each for each in (*workload.TOOLS, save) if each.name in offered]

    def define(name, calls, companion="", **options):
        provider = Provider(tools=calls, companion=companion, **dice)
        model = provider.unbilled() if IS_FIRST_RELEASE else provider.billed
        return Agent(name, model=model, model_retries=10, state_type=workload.Seen, **options)

    child = partial(define, calls=["lookup", "charge"], tools=tools)
    clerk, scout = child(f"{name}-clerk"), child(f"{name}-scout")
    options = {} if IS_FIRST_RELEASE else {"on_result": workload.report}
    if is_full:
        sizes = {"at_tokens": TOKENS_OF_TOOLS + 700, "keep_tokens": 150, "max_result_tokens": 300}
        options |= {"budget": _budgets, "compaction": helix_dbos.Compaction(**sizes)}
    hooks = Hooks(before_tool=_observe, after_tool=_observe, on_message=_observe, on_agent_complete=_observe)
    return define(
        name,
        list(offered),
        scout.name,
        instructions=f"Release {release}.",
        tools=[*tools, clerk.as_tool(name="clerk"), tool(_spare, name=f"added_in_{release}")],
        companions=[scout],
        hooks=hooks if name.startswith("hooked") != release % 2 else None,
        **options,
    )


def _spare():
    """Stands for a tool that a deploy adds or removes."""


def build(url, *, release=0, pace=0, goes_on=0, breaks=0, **options):
    """A worker whose replies and tools each take up to `pace` seconds. `Provider` explains the chances."""
    names = BASIC_AGENTS if IS_FIRST_RELEASE else BASIC_AGENTS + FULL_AGENTS
    if not IS_FIRST_RELEASE:
        price = helix_dbos.Price(input=0, output=REQUEST_COST * 1_000_000 / OUTPUT_TOKENS)
        options["prices"] = {"scripted": price}
    agents = [_agent(name, release, pace=pace, goes_on=goes_on, breaks=breaks) for name in names]
    return Helix(url, agents=agents, deps=pace, **options)


@asynccontextmanager
async def serve(url, *, address_file, old, **options):
    assert old == IS_FIRST_RELEASE, f"The wrong release was imported: {helix_dbos.__file__}"
    async with build(url, **options) as helix:
        app = helix.asgi(
            authenticate=lambda request: request.headers["x-user"], heartbeat=SILENCE_SECONDS / 4
        )
        async with serving(app) as address:
            Path(address_file).write_text(address)
            yield
