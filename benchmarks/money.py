"""What the ledger costs an agent that never reads it, what a budget costs, and how `spend` scales."""

import asyncio
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from datetime import date
from decimal import Decimal
from unittest.mock import patch

import psycopg

from benchmarks.fake import Fake, kilobyte
from benchmarks.meter import Figures, Meter
from benchmarks.peers import OURS, open_peer
from benchmarks.peers.helix import MAX_STEPS, FakeModel
from benchmarks.replicas import Replica
from helix_dbos import Agent, Budget, Helix, Price, RunContext, Usage
from helix_dbos.models import ModelEvent, ModelReply, ModelRequest
from helix_dbos.runtime.run.scope import Scope

_PRICES = {"priced": Price(input=3, output=15)}
_REPLY_DOLLARS = Decimal("0.006")
"""What `PricedModel`'s average reply costs."""


async def ledger_step(url: str, *, steps: int, pairs: int) -> Figures:
    """Turns of an ordinary agent, alternately as they are and with no meter on the model."""
    meter, taken = Meter(url), {"with": list[Figures](), "without": list[Figures]()}
    async with open_peer(OURS, url, Fake()) as turn:
        await turn("warm-up", steps)
        for number in range(pairs):
            for way in sorted(taken, reverse=bool(number % 2)):
                unmetered = patch.object(Scope, "wrapped", lambda scope, model: model)
                with unmetered if way == "without" else nullcontext():
                    async with meter.per(steps) as figures:
                        await turn(f"{way}-{number}", steps)
                taken[way].append(figures)
    return {
        f"{way}.{name}": statistics.median(figures[name] for figures in rounds)
        for way, rounds in taken.items()
        for name in ("cpu_ms", "postgres_ms", "commits", "wal_bytes")
    }


class PricedModel(FakeModel):
    """Its replies differ in size by up to a fifth."""

    name = "priced"

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        async for event in super().stream(request):
            usage = Usage(1, 1000, random.randint(160, 240))
            yield replace(event, usage=usage) if isinstance(event, ModelReply) else event


async def _serve(url: str, slots: int) -> None:
    """One replica, until its standard input closes. A session's context says what its budget is."""

    async def fetch() -> str:
        """Fetch a document."""
        return kilobyte()

    async def budget(ctx: RunContext) -> Budget | None:
        return Budget(str(ctx.tenant_id), usd=ctx.context["usd"]) if ctx.context["usd"] else None

    agent = Agent("agent", model=PricedModel(Fake()), tools=[fetch], max_steps=MAX_STEPS, budget=budget)
    async with Helix(url, agents=[agent], prices=_PRICES, max_concurrent_runs=slots):
        print("open", flush=True)
        await asyncio.to_thread(sys.stdin.read)


async def one_budget(url: str, *, runs: int, replicas: int, steps: int, pairs: int) -> Figures:
    """So many runs at once: with no budget, under one with room for all, and under one with room for half."""
    slots = -(-runs * 8 // (7 * replicas)) + 1  # One tenant gets seven eighths of a replica's.
    half = _REPLY_DOLLARS * runs * (steps + 1) / 2

    async def batch(helix: Helix, tenant: str, usd: Decimal | None) -> float:
        began, context = time.perf_counter(), {"usd": usd and str(usd)}
        started = await asyncio.gather(
            *(helix.start("agent", str(steps), tenant_id=tenant, context=context) for _ in range(runs))
        )
        await asyncio.gather(*(run.result() for run in started))
        return runs * (steps + 1) / (time.perf_counter() - began)

    async with AsyncExitStack() as stack:
        for _ in range(replicas):
            await Replica.start(stack, __name__, url, slots)
        helix = await stack.enter_async_context(Helix(url, worker=False))
        await batch(helix, "tight", half)  # First, so that no process has seen a reply yet.
        [tight] = await helix.spend(tenant_id="tight")
        rates = {"without": list[float](), "with": list[float]()}
        for number in range(pairs):
            for way in sorted(rates, reverse=bool(number % 2)):
                rates[way].append(await batch(helix, f"{way}-{number}", 10 * half if way == "with" else None))
    figures = {f"{way}.steps": statistics.median(each) for way, each in rates.items()}
    return figures | {"spent_percent": float(100 * tight.known_cost / half)}


_SEED = """
INSERT INTO helix.agent_ledger (id, at, tenant_id, user_id, agent, model, estimated, cost, input_tokens, output_tokens)
SELECT gen_random_uuid(), '2026-01-01Z'::timestamptz + interval '365 days' * n / %(rows)s,
    CASE WHEN n %% (%(rows)s / %(own)s) = 0 THEN 'ours' ELSE 'tenant-' || n %% 1000 END,
    'user-' || n %% 97, 'agent', 'priced', false, 0.006, 1000, 200
FROM generate_series(1, %(rows)s) n
"""


async def one_month(url: str, *, rows: int, own: int, calls: int) -> Figures:
    """`spend` for March, of a tenant whose `own` rows are spread evenly among a year's."""
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(_SEED, {"rows": rows, "own": own})
        connection.execute("VACUUM ANALYZE helix.agent_ledger")
    times = []
    async with Helix(url, worker=False) as helix:
        for _ in range(calls):
            began = time.perf_counter()
            [row] = await helix.spend(tenant_id="ours", since=date(2026, 3, 1), until=date(2026, 4, 1))
            times.append(1000 * (time.perf_counter() - began))
    return {"ms": statistics.median(times), "requests": row.usage.requests}


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], int(sys.argv[2])))
