"""What the replicas of these tests run. The variable HANG names the tools and models that never return."""

import asyncio
import os
import time

from dbos import DBOS
from pydantic import BaseModel
from sqlalchemy import text

from helix_dbos import Agent, Helix, Hooks, QueueLimits, ToolContext, tool
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.agents import agent_calling
from tests.support.operating import echo
from tests.support.replicas import ledger
from tests.support.waiting import eventually

FAST = {"failover_after": 2.0, "drain_timeout": 0.2}


async def reach(place, **facts):
    """Record being here, and if HANG names the place, wait until the test records "go"."""
    ledger().record(place, **facts)
    if place in os.getenv("HANG", "").split():
        await eventually(lambda: ledger().count("go"), interval=0.05, timeout=600)


@tool(idempotent=True)
async def work(ctx: ToolContext) -> int:
    """Work, and say in which process."""
    await reach("work", session=ctx.session_id)
    ledger().record("worked", session=ctx.session_id)
    return os.getpid()


@tool
async def send_mail() -> str:
    """Send a mail."""
    await reach("mail")
    return "sent"


@tool(transactional=True)
async def pay(ctx: ToolContext) -> int:
    """Pay, and say in which process."""
    await ctx.db.execute(text("UPDATE accounts SET paid = paid + 1"))
    await reach("pay")
    return os.getpid()


class Finished(BaseModel):
    parts: list[int] = []


@tool(idempotent=True)
async def part(ctx: ToolContext[Finished], number: int, after: int | None) -> str:
    """Do one part, once another has been done."""
    if after is not None:
        await eventually(lambda: ledger().count(f"part-{after}"))
    await reach(f"part-{number}")
    ctx.state.parts.append(number)
    return f"part {number}"


@tool
async def block_the_loop(seconds: float) -> str:
    """Keep the event loop from turning."""
    time.sleep(seconds)
    return "woke"


@tool
def audit() -> str:
    """Exists only in the second release."""
    return "audited"


async def talk(messages):
    yield f"from {os.getpid()}"
    await reach("model")
    yield Reply()


PARTS = [Call("part", {"number": n, "after": after}) for n, after in ((1, 3), (2, 1), (3, None))]


def agents(release, concurrency):
    second = {"instructions": "New.", "hooks": Hooks(after_tool=lambda event: ledger().record("hook"))}
    return [
        echo(),
        agent_calling(
            "work",
            name="worker",
            **({"tools": [work]} if release == 1 else {"tools": [audit, work], **second}),
        ),
        agent_calling("send_mail", name="mailer", tools=[send_mail]),
        agent_calling("pay", name="payer", tools=[pay]),
        agent_calling(*PARTS, name="parallel", tools=[part], state_type=Finished),
        agent_calling(Call("block_the_loop", {"seconds": 5}), name="hog", tools=[block_the_loop]),
        agent_calling("work", name="batch", tools=[work], queue=QueueLimits(concurrency=concurrency)),
        Agent("talker", model=ScriptedModel(talk)),
    ]


def app(url, *, only, release=1, concurrency=2, defaults=False, **options):
    chosen = [agent for agent in agents(release, concurrency) if agent.name in only]
    return Helix(url, agents=chosen, **({} if defaults else FAST) | options)


def app_with_own_dbos(url, *, version, **options):
    config = {"name": "shop", "system_database_url": url, "application_version": version}
    DBOS(config={**config, "executor_id": str(os.getpid()), "log_level": "ERROR"})
    DBOS.launch()
    return app(url, **options)


def hanging(*places):
    return {"HANG": " ".join(places)}


async def results(runs):
    return await asyncio.gather(*(run.result(timeout=60) for run in runs))
