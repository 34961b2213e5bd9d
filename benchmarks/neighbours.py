"""What one session, user or transaction costs the others."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator

import psycopg

from benchmarks.meter import Figures, Meter, memory_mb
from benchmarks.peers.helix import forget
from benchmarks.streaming import serving
from benchmarks.workloads import prefixed
from helix_dbos import Agent, Helix, Run, ToolContext, tool
from helix_dbos.messages import Text, ToolCall
from helix_dbos.models import Delta, ModelEvent, ModelReply, ModelRequest
from helix_dbos.testing import Call, Reply, ScriptedModel

TOKENS_PER_SECOND = 40

brief = Agent("brief", model=ScriptedModel(lambda messages: Reply("Hello.")))


class Rambler:
    """Streams a reply for `seconds`, calls a tool, and begins again. Each token is the time when it was due."""

    def __init__(self, seconds: float) -> None:
        self._tokens = round(TOKENS_PER_SECOND * seconds)

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        begin, said = time.monotonic(), []
        for number in range(self._tokens):
            due = begin + number / TOKENS_PER_SECOND
            await asyncio.sleep(due - time.monotonic())
            said.append(f"{due:.4f} ")
            yield Delta(said[-1])
        yield ModelReply([Text("".join(said)), ToolCall("call", "pause", {})])


async def pause() -> None:
    """Take a breath."""


async def beside_transaction(url: str, *, runs: int, seconds: list[float], reply_seconds: float) -> Figures:
    """Stream without a break. Measure with no transaction open, and when one has been open for each of `seconds`."""
    agent = Agent("rambler", model=Rambler(reply_seconds), tools=[pause], max_steps=1000)
    meter, delays = Meter(url), []

    async def follow(run: Run) -> None:
        async for chunk in run.stream():
            if chunk.type == "text_delta":
                delays.append(time.monotonic() - float(chunk.delta))

    async def sample(name: str) -> Figures:
        delays.clear()
        figures = await meter.busy(reply_seconds)
        return prefixed(name, figures | {"p50_ms": 1000 * statistics.median(delays)})

    async with Helix(url, agents=[agent], drain_timeout=0) as helix:
        started = []
        for _ in range(runs):
            started.append(await helix.start(agent, "Go."))
            await asyncio.sleep(reply_seconds / runs)
        readers = [asyncio.create_task(follow(run)) for run in started[::10]]
        await asyncio.sleep(1)
        figures = await sample("at0")
        with psycopg.connect(url) as old:
            old.execute("SELECT pg_current_xact_id()")
            opened = time.monotonic()
            for age in seconds:
                await asyncio.sleep(opened + age - time.monotonic())
                figures |= await sample(f"at{age}")
        for reader in readers:
            reader.cancel()
    return figures


async def _turns(helix: Helix, name: str, count: int) -> Figures:
    """How long another user's turns take."""
    took = []
    for _ in range(count):
        began = time.perf_counter()
        (await helix.run(brief, "Hello?", user_id="bystander")).raise_for_status()
        took.append(1000 * (time.perf_counter() - began))
        await asyncio.sleep(0.03)
    return prefixed(name, {"median_ms": statistics.median(took), "longest_ms": max(took)})


async def bystander(url: str, *, locked: int, backlog: int, turns: int) -> Figures:
    """Turns alone, beside running sessions whose rows are locked and interrupted, and beside one user's backlog."""
    go = asyncio.Event()

    async def work(seconds: float) -> None:
        """Wait for the word, and then work."""
        await go.wait()
        await asyncio.sleep(seconds)

    script = [Reply(calls=[Call("work", {"seconds": 5})]), Reply("Done.")]
    quick = [Reply(calls=[Call("work", {"seconds": 0})]), Reply("Done.")]
    slow, held = (
        Agent(name, model=ScriptedModel(said), tools=[work])
        for name, said in (("slow", script), ("held", quick))
    )
    async with Helix(url, agents=[brief, slow, held], drain_timeout=0) as helix:
        await _turns(helix, "warm", max(turns // 5, 1))
        figures = await _turns(helix, "alone", turns)

        runs = [await helix.start(held, "Go.") for _ in range(locked)]
        await asyncio.sleep(0.5)
        with psycopg.connect(url) as holder:
            holder.execute("SELECT FROM helix.agent_sessions WHERE agent = 'held' FOR UPDATE")
            go.set()
            stops = asyncio.gather(
                *(helix.interrupt(runs[0].session_id) for _ in runs), return_exceptions=True
            )
            figures |= await _turns(helix, "locked", turns)
        await stops
        for run in runs:
            assert (await run.result()).error is None

        for _ in range(backlog // 50):
            await asyncio.gather(*(helix.start(slow, "Go.", user_id="busy") for _ in range(50)))
        return figures | await _turns(helix, "backlog", turns)


async def large_attributes(url: str, *, numbers: int, turns: int) -> Figures:
    """A turn that reads its session: with nothing stored, and with a large metadata or context."""
    meter, figures = Meter(url), {}
    large = {"numbers": list(range(numbers))}
    async with Helix(url, agents=[brief]) as helix:
        for name, stored in (
            ("none", {}),
            ("metadata", {"metadata": large}),
            ("context", {"context": large}),
        ):
            await helix.run(brief, "Hello?", session_id=name, **stored)
            meter.connection.execute("VACUUM")  # It writes out the index's pending entries.
            async with meter.per(turns) as cost:
                for _ in range(turns):
                    forget(helix, name)
                    await helix.run(brief, "Again?", session_id=name)
            figures |= prefixed(name, cost)
    return figures


async def flood(url: str, *, events: int, readers: int, seconds: float) -> Figures:
    """A tool emits many events, while readers of `/sse` take none. They get `seconds` to fill up."""
    go = asyncio.Event()

    @tool
    async def count(ctx: ToolContext) -> None:
        """Count aloud."""
        await go.wait()
        for number in range(events):
            ctx.emit("count", number)

    agent = Agent(
        "counter", model=ScriptedModel([Reply(calls=[Call("count")]), Reply("Done.")]), tools=[count]
    )
    async with Helix(url, agents=[agent]) as helix, serving(helix) as port:
        run, stalled = await helix.start(agent, "Go."), []
        for _ in range(readers):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(f"GET /sse?sessionId={run.session_id} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            await reader.readline()
            writer.transport.pause_reading()
            stalled.append(writer)
        before = memory_mb("VmRSS")
        go.set()
        await run.result()
        await asyncio.sleep(seconds)
        grown = memory_mb() - before
        for writer in stalled:
            writer.transport.abort()
    [(largest,)] = Meter(url).connection.execute("SELECT max(octet_length(body)) FROM helix.agent_chunks")
    return {"added_mb": grown, "largest_row_kb": largest / 1000}
