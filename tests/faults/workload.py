"""An agent that does what each message tells it to, with one tool of every kind.

In "m7 lookup+notify charge", `m7` makes the message unique, the first reply calls `lookup` and `notify`,
the second calls `charge`, and the third ends the turn. The step `stumble` is a model failure that a
retry gets past, and `linger` keeps the last reply open until the ledger has "enough" for that message.
Every tool records in the ledger that it ran. `remind` sends its session a message, and `wait` waits for a signal.
The first release imports this file too, so it names nothing newer until that is used.
"""

import asyncio
import os
import random

import psycopg
from pydantic import BaseModel
from sqlalchemy import NullPool, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

import helix_dbos
from helix_dbos import Agent, Helix, Hooks, ProviderError, ToolContext, client_tool, tool
from helix_dbos.messages import HIDDEN
from helix_dbos.store.location import sqlalchemy_url_of
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.replicas import ledger

AGENTS = ("plain", "hooked")
"""Hooks keep apart the writes that otherwise share a commit, so the two take different paths."""
TRANSACTIONAL = ("charge", "refund", "wait")
IDEMPOTENT = ("lookup",)
APPROVED = ("refund", "mail")
WRITE_STATE = ("lookup", "charge", "refund")
STUMBLED = "The model stumbled."
SIGNALS_PER_SESSION = 4


class Seen(BaseModel):
    calls: list[str] = []


async def work(ctx, name):
    facts = {"session": ctx.session_id, "call": ctx.tool_call_id}
    ledger().append("ran", tool=name, key=ctx.idempotency_key, **facts)
    if name in TRANSACTIONAL:
        await ctx.db.execute(text("INSERT INTO effects VALUES (:session, :call)"), facts)
    if name in WRITE_STATE:
        ctx.state.calls.append(ctx.tool_call_id)
    if pace := ctx.deps:
        await asyncio.sleep(random.uniform(0, pace))
    if name == "remind":
        ctx.send(reminder(ctx.tool_call_id))
    if name == "wait":
        return helix_dbos.WaitFor(signal_key(ctx.session_id, sum(ctx.tool_call_id.encode())))
    if name == "lookup":  # Long enough to be stored only once, so that the audit of streams checks that too.
        return f"{name} done for {ctx.tool_call_id}".ljust(220, ".")
    return f"{name} done"


def reminder(call):
    return f"reminder-{call}"


def signal_key(session_id, number):
    """A session has only a few, so that a signal can come before its wait, and several calls can share one."""
    return f"{session_id}/{number % SIGNALS_PER_SESSION}"


async def report(ctx):
    """An `on_result` that writes to the app's table."""
    facts = {"session": ctx.session_id, "run": ctx.run_id, "status": ctx.result.status}
    ledger().append("reported", key=ctx.idempotency_key, **facts)
    await ctx.db.execute(text("INSERT INTO reports VALUES (:session, :run, :status)"), facts)


def _tool(name, **options):
    async def function(ctx: ToolContext[Seen]) -> str:
        """Do some work."""
        return await work(ctx, name)

    function.__name__ = name
    return tool(**options)(function)


TOOLS = [
    _tool("lookup", idempotent=True),
    _tool("notify"),
    _tool("charge", transactional=True),
    _tool("refund", transactional=True, requires_approval=True),
    _tool("mail", requires_approval=True),
    _tool("remind"),
    _tool("wait", transactional=True),
    client_tool("ask", description="Ask the user.", input={"type": "object"}),
]


def _model(pace):
    async def script(messages):
        at = max(
            at for at, each in enumerate(messages) if each.role == "user" and HIDDEN not in each.metadata
        )
        tag, *steps = messages[at].text.split()
        done = sum(bool(each.calls) for each in messages[at:])
        ledger().append("asked", message=tag, step=done)
        for _ in range(3):  # No two attempts say the same, so a delta that outlives its attempt shows.
            yield f"{os.urandom(2).hex()} "
            await asyncio.sleep(random.uniform(0, pace / 3))
        if steps[done : done + 1] == ["stumble"] and ledger().record("stumbled", message=tag) == 1:
            raise ProviderError(STUMBLED, code="provider_rejected")
        if steps[done:] == ["linger"]:
            await ledger().wait("enough", message=tag)
        names = [step for step in steps if step not in ("stumble", "linger")][done : done + 1]
        yield Reply(calls=[Call(name) for step in names for name in step.split("+")])

    return ScriptedModel(script)


def _agent(name, pace, release, reports):
    async def observe(event):
        pass

    hooks = Hooks(before_tool=observe, after_tool=observe, on_message=observe, on_agent_complete=observe)
    return Agent(
        name,
        model=_model(pace),
        instructions=f"Release {release}.",
        tools=[*TOOLS, _tool(f"added_in_{release}")],
        state_type=Seen,
        hooks=hooks if name.startswith("hooked") != release % 2 else None,
        on_result=report if reports else None,
    )


def build(url, *, agents=AGENTS, elsewhere=(), pace=0, release=0, tool_url=None, reports=False, **options):
    """A worker whose replies and tools each take up to `pace` seconds. `ctx.db` connects to `tool_url`.

    Each `release` has another prompt and another spare tool, and moves the hooks to the other agents.
    `elsewhere` names agents that it may start but does not run. With `reports`, its agents have an `on_result`.
    """
    if tool_url:
        engine = create_async_engine(sqlalchemy_url_of(tool_url), poolclass=NullPool)
        options["session_factory"] = async_sessionmaker(engine)
    defined = [_agent(name, pace, release, reports) for name in agents]
    return Helix(url, agents=[*defined, *elsewhere], deps=pace, **options)


def create_effects(url):
    """Make the app's own tables. They have no key, so an effect made twice is two rows."""
    with psycopg.connect(url) as connection:
        connection.execute("CREATE TABLE effects (session text, call text)")
        connection.execute("CREATE TABLE reports (session text, run text, status text, number serial)")


def read_effects(url):
    with psycopg.connect(url) as connection:
        return connection.execute("SELECT session, call FROM effects").fetchall()


def read_reports(url):
    with psycopg.connect(url) as connection:
        return connection.execute("SELECT session, run, status FROM reports ORDER BY number").fetchall()
