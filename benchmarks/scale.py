"""What everyday calls cost on a seeded database."""

import asyncio
from collections.abc import Awaitable, Callable

from benchmarks.meter import Figures, Meter
from benchmarks.seed import GROUP, seeded_agent
from benchmarks.workloads import prefixed
from helix_dbos import Helix


async def calls(url: str, *, stored: int, count: int, idle_seconds: float) -> Figures:
    """Make each call on `count` finished sessions, spread over the database. Then let a worker sweep."""
    meter, agent, figures = Meter(url), seeded_agent(), {}
    finished = [number for number in range(stored) if number % GROUP]
    numbers = finished[:: len(finished) // count][:count]

    async def measure(name: str, call: Callable[[int], Awaitable[object]]) -> None:
        async with meter.per(count) as cost:
            for number in numbers:
                await call(number)
        figures.update(prefixed(name, cost))

    async with Helix(url, agents=[agent], worker=False) as helix:

        async def lists(number: int) -> None:
            group = number // GROUP
            for filters in (
                {},
                {"status": "paused"},
                {"user_id": f"user-{group}"},
                {"metadata": {"topic": group}},
            ):
                assert len((await helix.sessions(limit=GROUP, **filters)).items) == GROUP
            assert len((await helix.pending(limit=GROUP)).items) == GROUP

        await helix.snapshot("finished")
        await lists(0)
        await measure("snapshot", lambda number: helix.snapshot(f"session-{number}"))
        await measure("lists", lists)
        await measure("entry", lambda number: helix.start(agent, "0", session_id=f"session-{number}"))
    async with Helix(url, agents=[agent]) as helix:
        for number in numbers:
            (await helix.result(f"session-{number}")).raise_for_status()
        # A new worker looks for dead replicas only once it has been in touch for most of a lease.
        while helix._runtime.health.heartbeat.witnessed is None:
            await asyncio.sleep(0.1)
        async with meter.per(1) as cost:
            await asyncio.sleep(idle_seconds)
    return figures | prefixed("sweep", {name: total / idle_seconds for name, total in cost.items()})
