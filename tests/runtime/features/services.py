"""What the processes of `test_crashes.py` run. Each case has its own message, which the ledger records."""

from contextlib import asynccontextmanager

from helix_dbos import Agent, Helix, remote_agent
from helix_dbos.testing import Call, Reply, ScriptedModel
from tests.support.replicas import QUICK_FAILOVER, ledger
from tests.support.scripts import obedient


def sample(case: str) -> str:
    ledger().record("sampled", case=case)
    return "ok"


async def research(messages):
    """Call a tool, then answer. A case in mid-stream says one word, and waits to be told to go on."""
    case = messages[0].text
    if len(messages) == 1:
        if "reply lost" in case:  # So that the kill, which may be this process's, never cuts the tool.
            await ledger().wait("go", case=case)
        yield Reply(calls=[Call("sample", {"case": case})])
    elif "mid-stream" in case:
        attempt = ledger().record("attempt", case=case)
        yield f"Attempt{attempt} "
        await ledger().wait("go", case=case)
        yield Reply("found it")
    else:
        yield Reply("Attempt1 found it")


expert = Agent("expert", model=ScriptedModel(research), tools=[sample])


def both(url):
    lead = obedient("lead", tools=[expert.as_tool()], companions=[expert])
    return Helix(url, agents=[lead], **QUICK_FAILOVER)


def only_expert(url):
    return Helix(url, agents=[expert], **QUICK_FAILOVER)


def only_lead(url, lab):
    return Helix(url, agents=[obedient("lead", tools=[remote_agent("expert", lab)])], **QUICK_FAILOVER)


@asynccontextmanager
async def served_expert(url, port):
    from tests.support.serving import serving

    async with only_expert(url) as helix:
        routes = helix.asgi(allow_unauthenticated=True)

        async def counted(scope, receive, send):
            ledger().record("request", path=scope.get("path"))
            await routes(scope, receive, send)

        async with serving(counted, port=port):
            yield
