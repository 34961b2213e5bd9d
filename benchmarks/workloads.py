"""The workloads that every peer runs."""

import asyncio
import itertools
import statistics
from collections.abc import Sequence

from benchmarks.fake import Fake
from benchmarks.meter import Figures, Meter, memory_mb
from benchmarks.peers import OURS, Turn, open_peer
from benchmarks.sdk_server import sdk_server

WARM_UP_STEPS = 10
MODEL_SECONDS = 0.05
_WINDOW = 10


def prefixed(prefix: str, figures: Figures) -> Figures:
    return {f"{prefix}.{name}": value for name, value in figures.items()}


def cost_at(clocks: Sequence[tuple[float, float]], place: int) -> Figures:
    """The median cost of the ten steps that end with number `place`, from the clocks between steps."""
    window = list(itertools.pairwise(clocks[max(place - _WINDOW, 0) : place + 1]))
    wall, cpu = (1000 * statistics.median(b[i] - a[i] for a, b in window) for i in (0, 1))
    return prefixed(f"at{place}", {"wall_ms": wall, "cpu_ms": cpu})


async def _warm_up(turn: Turn, fake: Fake) -> None:
    await turn("warm-up", WARM_UP_STEPS)
    fake.reset()


async def _steps(turn: Turn, fake: Fake, meter: Meter, steps: int) -> Figures:
    async with meter.per(steps) as figures:
        await turn("steps", steps)
    assert fake.tool_calls == steps
    return figures


async def _tidied_bytes(url: str, peer: str, meter: Meter) -> Figures:
    """The size once retention has taken what it takes, after each kind of vacuum."""
    await meter.settle()
    if peer == OURS:
        from benchmarks.peers.helix import expire_everything

        await expire_everything(url)
    sizes = {}
    for name, vacuum in (("vacuumed_bytes", "VACUUM"), ("compacted_bytes", "VACUUM FULL")):
        tables = meter.connection.execute("SELECT relid::regclass::text FROM pg_stat_user_tables")
        meter.connection.execute(f"{vacuum} {', '.join(table for (table,) in tables)}")
        sizes[name] = meter.stored_bytes()
    return sizes


async def serial(url: str, *, peer: str, steps: int, turns: int) -> Figures:
    """One turn of many tool steps, then a session of many turns that call no tool."""
    fake, meter = Fake(), Meter(url)
    async with open_peer(peer, url, fake) as turn:
        await _warm_up(turn, fake)
        step = await _steps(turn, fake, meter, steps)
        for _ in range(3):
            await turn("warm-up-turns", 0)
        fake.reset()
        async with meter.per(turns) as chat:
            for _ in range(turns):
                await turn("turns", 0)
        assert len(fake.asked_at) == turns
    return prefixed("step", step) | prefixed("turn", chat)


async def retained(url: str, *, peer: str, steps: int) -> Figures:
    """The bytes per step that stay for good. It is apart from the timed work, as a vacuum changes plans."""
    fake, meter = Fake(), Meter(url)
    async with open_peer(peer, url, fake) as turn:
        await _warm_up(turn, fake)
        before = await _tidied_bytes(url, peer, meter)
        await _steps(turn, fake, meter, steps)
        after = await _tidied_bytes(url, peer, meter)
    return {name: (size - before[name]) / steps for name, size in after.items()}


async def concurrent(url: str, *, peer: str, sessions: int, steps: int) -> Figures:
    """Many sessions at once, on a model that takes a while."""
    fake, meter = Fake(), Meter(url)
    async with open_peer(peer, url, fake) as turn:
        await _warm_up(turn, fake)
        fake.delay = MODEL_SECONDS
        async with meter.per(sessions * steps) as figures:
            await asyncio.gather(*(turn(f"session-{number}", steps) for number in range(sessions)))
        assert fake.tool_calls == sessions * steps
    return figures | {"steps_per_second": 1000 / figures["wall_ms"], "peak_mb": memory_mb()}


async def long_turn(url: str, *, peer: str, places: Sequence[int]) -> Figures:
    """What a step costs at several places in one turn."""
    fake, meter = Fake(), Meter(url)
    async with open_peer(peer, url, fake) as turn:
        await _warm_up(turn, fake)
        figures = await _steps(turn, fake, meter, max(places))
    for place in places:
        figures |= cost_at(fake.asked_at, place)
    return figures


async def through_sdk(url: str, *, peer: str, sdk: str, steps: int) -> Figures:
    """Tool steps whose model is a provider's SDK, talking to a server in another process."""
    async with sdk_server(sdk) as provider:
        fake, meter = Fake(provider), Meter(url)
        async with open_peer(peer, url, fake) as turn:
            await _warm_up(turn, fake)
            return await _steps(turn, fake, meter, steps)
