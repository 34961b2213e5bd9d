"""What the processes of both releases run: agents that do as each message says, and a port for a test's calls.

In "m7 lookup+notify! clerk:mail", `m7` makes the message unique, and each further word is one reply's calls.
`clerk:` and `spawn:` give the rest of the word to a sub-agent or a companion. A call with `!` hangs, the first
time, until the test records "go". So does the reply `talk!`, after its first word. `stumble` fails once.
With `reports`, which the first release cannot have, `desk` has an `on_result` and the tool `wait`.
"""

import asyncio
import json
import os
from contextlib import asynccontextmanager
from functools import partial

from dbos import DBOS

import helix_dbos
from helix_dbos import Agent, Helix, HelixError, ProviderError, QueueLimits, ToolContext, client_tool, tool
from helix_dbos.messages import HIDDEN
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.faults import workload
from tests.support.replicas import ledger
from tests.support.waiting import eventually


async def hang_once(tag):
    if ledger().record("reached", tag=tag) == 1:
        await eventually(lambda: ledger().count("go"), interval=0.1, timeout=600)


def _tool(name, **options):
    async def function(ctx: ToolContext[workload.Seen], hang: str = "") -> str:
        result = await workload.work(ctx, name)
        if hang:
            await hang_once(hang)
        return result

    return tool(function, name=name, **options)


def _call(tag, word):
    name, _, rest = word.partition(":")
    if name == "clerk":
        return Call("clerk", {"message": f"{tag} {rest}"})
    if name == "spawn":
        return Call("spawn_companion", {"agent": "clerk", "name": tag, "message": f"{tag} {rest}"})
    return Call(name.rstrip("!"), {"hang": tag} if name.endswith("!") else {})


async def _script(messages):
    at = max(at for at, each in enumerate(messages) if each.role == "user" and HIDDEN not in each.metadata)
    tag, *steps = messages[at].text.split()
    step = "".join(steps[sum(bool(each.calls) for each in messages[at:]) :][:1])
    ledger().append("asked", tag=tag)
    yield f"{os.urandom(2).hex()} "  # No two attempts say the same, so a delta that outlives its attempt shows.
    if step == "talk!":
        await hang_once(tag)
    if step == "stumble" and ledger().record("stumbled", tag=tag) == 1:
        raise ProviderError(workload.STUMBLED, code="provider_rejected")
    yield Reply(
        calls=[] if step in ("", "talk!", "stumble") else [_call(tag, word) for word in step.split("+")]
    )


def _agents(reports):
    tools = [
        _tool("lookup", idempotent=True),
        _tool("notify"),
        _tool("charge", transactional=True),
        _tool("mail", requires_approval=True),
        _tool("hurry", requires_approval=True, approval_timeout=3600),
        client_tool("ask", description="Ask the user.", input={"type": "object"}),
    ]
    agent = partial(Agent, model=ScriptedModel(_script), state_type=workload.Seen)
    clerk = agent("clerk", tools=tools)
    more_tools = [_tool("wait", transactional=True)] if reports else []
    options = {"on_result": workload.report} if reports else {}
    return [
        agent("desk", tools=[*tools, *more_tools, clerk.as_tool()], companions=[clerk], **options),
        agent("batch", tools=tools, queue=QueueLimits(concurrency=1)),
    ]


async def _obey(helix, reader, writer):
    verb, arguments, options = json.loads(await reader.readline())
    try:
        result = await getattr(helix, verb)(*arguments, **options)
        answer = {"result": getattr(result, "status", result if isinstance(result, str) else None)}
    except HelixError as error:
        answer = {"error": error.to_json()}
    writer.write(json.dumps(answer).encode())
    writer.close()


@asynccontextmanager
async def serve(url, *, host_version=None, reports=False, **options):
    """With `host_version`, the app launches a DBOS of its own, under that application version."""
    if host_version:
        config = {"name": "office", "system_database_url": url, "application_version": host_version}
        DBOS(config={**config, "executor_id": str(os.getpid()), "log_level": "ERROR"})
        DBOS.launch()
    settings = {"failover_after": 3, "drain_timeout": 0.2} | options
    async with (
        Helix(url, agents=_agents(reports), **settings) as helix,
        await asyncio.start_server(partial(_obey, helix), "127.0.0.1", 0) as server,
    ):
        ledger().append("listening", port=server.sockets[0].getsockname()[1], code=helix_dbos.__file__)
        yield
