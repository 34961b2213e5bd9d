"""The agent that these tests serve. The user's message says what it does."""

import asyncio
import os
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx

from helix_dbos import Agent, Helix, Principal, ProviderError, ToolContext, WaitFor, client_tool, tool
from helix_dbos.client import HelixClient
from helix_dbos.testing import Call, Reply, ScriptedModel
from helix_dbos.wire.sse import EventDecoder
from tests.support.serving import serving
from tests.support.waiting import PATIENCE

LEAK = "postgresql://app:hunter2@db.internal/shop said no in /srv/app/db.py to SELECT * FROM cards"
SECRETS = ("hunter2", "db.internal", "/srv/app", "SELECT", "cards")

released = defaultdict(asyncio.Event)
"""A reply to `wait NAME` stops after its first word until `released[NAME]` is set."""


@tool(requires_approval=True)
async def refund(ctx: ToolContext) -> str:
    """Refund the order."""
    ctx.state["refunds"] = ctx.state.get("refunds", 0) + 1
    return f"approved by {ctx.approval.by}"


@tool
async def note(ctx: ToolContext) -> str:
    """Take a note."""
    ctx.state["noted"] = True
    ctx.emit("progress", {"done": 1})
    return "noted"


@tool
async def query() -> str:
    """Look something up."""
    raise RuntimeError(LEAK)


@tool
async def ship(ctx: ToolContext) -> WaitFor:
    """Wait for the carrier."""
    return WaitFor(f"carrier-secret-{ctx.session_id}")


locate = client_tool("locate", description="Ask the browser.", input={"type": "object"}, timeout=3600)
clerk = Agent("clerk", model=ScriptedModel([Reply("Filed it.")]))


async def script(messages):
    said = messages[-1].text
    if messages[-1].role == "tool":
        yield Reply("That failed." if LEAK in said else f"Done: {said}")
    elif said in ("refund", "locate", "note", "query", "ship"):
        yield Reply("On it now.", [Call(said)])
    elif said == "delegate":
        yield Reply(calls=[Call("clerk", {"message": "File it."})])
    elif said == "ramble":
        yield Reply("Once upon", finish_reason="length")
    elif said == "fail":
        raise ProviderError(LEAK, code="provider_rejected")
    elif said.startswith("wait "):
        yield "first "
        await released[said.removeprefix("wait ")].wait()
        yield Reply("second")
    elif said == "colour" and os.getenv("DESK_HANGS"):
        yield "Red"
        await asyncio.Event().wait()
    else:
        yield Reply("Blue sky" if said == "colour" else f"You said: {said}")


desk = Agent("desk", model=ScriptedModel(script), tools=[refund, note, query, ship, locate, clerk.as_tool()])


def authenticate(request):
    user = request.headers.get("x-user")
    if user == "crash":
        raise RuntimeError(LEAK)
    return user and Principal(user, {"tenant": f"tenant-of-{user}"})


def replica():
    """The app of a server in a process of its own."""
    helix = Helix(os.environ["HELIX_DATABASE_URL"], agents=[desk], failover_after=2, drain_timeout=0.1)
    return helix.asgi(authenticate=authenticate)


@dataclass
class Site:
    """A server, with a raw connection and a client that both speak as the user `u1`."""

    url: str
    http: httpx.AsyncClient
    client: HelixClient

    def client_at(self, url=None, *, user="u1", **options):
        return HelixClient(url or self.url, headers={"x-user": user}, http_client=self.http, **options)

    async def events(self, session_id, *, headers=None, **query):
        response = await self.http.get("/sse", params={"sessionId": session_id, **query}, headers=headers)
        return EventDecoder().feed(response.raise_for_status().content)


@asynccontextmanager
async def site_of(app):
    async with serving(app) as url, visiting(url) as site:
        yield site


@asynccontextmanager
async def visiting(url):
    u1 = {"x-user": "u1"}
    options = {"timeout": PATIENCE, "trust_env": False, "verify": False}  # No certificates need loading.
    limits = httpx.Limits(keepalive_expiry=1)
    async with httpx.AsyncClient(base_url=url, headers=u1, limits=limits, **options) as http:
        yield Site(url, http, HelixClient(url, http_client=http))
