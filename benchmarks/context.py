"""What a session costs once it is far longer than its model's window, through the providers' own SDKs."""

import asyncio
import base64
import os
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx
import psycopg

from benchmarks.fake import kilobyte
from benchmarks.meter import Figures, Meter, memory_mb
from benchmarks.peers.helix import forget
from benchmarks.provider_server import MODELS, provider_server
from helix_dbos import Agent, Compaction, File, Helix, ToolContext

SMALL_WINDOW = 32_000
_LARGE_BYTES = 5_000_000


@asynccontextmanager
async def provider(window: int) -> AsyncIterator[str]:
    """A server that both SDKs are pointed at."""
    async with provider_server(window) as url:
        os.environ.update(ANTHROPIC_BASE_URL=url, OPENAI_BASE_URL=f"{url}/v1")
        os.environ.update(ANTHROPIC_API_KEY="unused", OPENAI_API_KEY="unused")
        yield url


def billed(server_url: str) -> Counter[str]:
    return Counter(httpx.post(f"{server_url}/billed", json={}, trust_env=False).json())


def model_of(sdk: str, window: int) -> Any:
    """Only the SDK that is used is imported, since that takes memory."""
    if sdk == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel as Model
    else:
        from pydantic_ai.models.openai import OpenAIChatModel as Model
    return Model(MODELS[sdk], profile={"context_window": window})


async def fetch() -> str:
    """Fetch a document."""
    return kilobyte()


class _Runner:
    """One of two turns that hand over to each other at some of their steps. Each counts only its own time."""

    def __init__(self, hands_over: range) -> None:
        self.steps: list[Figures] = []
        self.may_go_on = asyncio.Semaphore(0)
        self._hands_over = hands_over
        self._wall = self._cpu = 0.0

    async def end_step(self, other: "_Runner") -> None:
        wall, cpu = time.perf_counter() - self._wall, time.process_time() - self._cpu
        self.steps.append({"wall_ms": 1000 * wall, "cpu_ms": 1000 * cpu, "mb": memory_mb("VmRSS")})
        if len(self.steps) in self._hands_over:
            other.may_go_on.release()
            await self.may_go_on.acquire()
        self._wall, self._cpu = time.perf_counter(), time.process_time()


async def long_task(url: str, *, sdk: str, steps: int, large_every: int) -> Figures:
    """The machine's speed drifts, so the last tenth of a long turn alternates with the early steps of another."""
    tenth = steps // 10
    short_steps = tenth * 3 // 2
    long, short = _Runner(range(steps - tenth, steps)), _Runner(range(short_steps - tenth, short_steps))
    pairs = {"long": (long, short), "short": (short, long), "warm-up": (_Runner(range(0)), long)}

    async def fetch(ctx: ToolContext) -> str:
        """Fetch a document."""
        runner, other = pairs[ctx.session_id]
        await runner.end_step(other)
        large = len(runner.steps) % large_every == large_every // 2
        return base64.b64encode(os.urandom(_LARGE_BYTES * 3 // 4)).decode() if large else kilobyte()

    async def turn(session_id: str, length: int) -> None:
        runner, other = pairs[session_id]
        await runner.may_go_on.acquire()
        (await helix.run(agent, str(length), session_id=session_id)).raise_for_status()
        assert len(runner.steps) == length
        other.may_go_on.release()

    async with provider(SMALL_WINDOW) as server:
        model = model_of(sdk, SMALL_WINDOW)
        agent = Agent("agent", model=model, tools=[fetch], compaction=True, max_steps=steps + 1)
        async with Helix(url, agents=[agent]) as helix:
            await helix.run(agent, "3", session_id="warm-up")
            long.may_go_on.release()
            await asyncio.gather(turn("long", steps), turn("short", short_steps))
        figures: Figures = {name: billed(server)[name] for name in ("refused", "summaries")}
    for place, runner in (("first", short), ("last", long)):
        for name in ("wall_ms", "cpu_ms"):
            figures[f"{place}.{name}"] = statistics.mean(step[name] for step in runner.steps[-tenth:])
    for place, end in (("first", short_steps), ("last", steps)):
        figures[f"{place}.mb"] = statistics.mean(step["mb"] for step in long.steps[end - tenth : end])
    return figures


async def attachments(url: str, *, sdk: str, count: int) -> Figures:
    """Resident memory once so many turns, each with a large image, have left the window."""
    async with provider(SMALL_WINDOW) as server:
        agent = Agent("agent", model=model_of(sdk, SMALL_WINDOW), tools=[fetch], compaction=True)
        async with Helix(url, agents=[agent]) as helix:
            await helix.run(agent, "3")
            before = memory_mb("VmRSS")
            for _ in range(count):
                message = [File(media_type="image/png", data=os.urandom(_LARGE_BYTES)), "0"]
                (await helix.run(agent, message, session_id="s")).raise_for_status()
            del message
            summaries = billed(server)["summaries"]
            while billed(server)["summaries"] < summaries + 2:
                (await helix.run(agent, "0", session_id="s")).raise_for_status()
            return {"before_mb": before, "after_mb": memory_mb("VmRSS"), "peak_mb": memory_mb()}


_LENGTHEN = """
WITH s AS (SELECT key FROM helix.agent_sessions WHERE id = %(id)s),
turns AS (SELECT key, n, md5(key || ' ' || n)::uuid AS run FROM s, generate_series(1, %(turns)s - 1) n),
messages AS (
    INSERT INTO helix.agent_messages (session, position, created_at, run_id, role, body)
    SELECT key, 2 * n + position, created_at, run, role,
        (body::jsonb || jsonb_build_object('id', md5(n || role)))::json
    FROM turns JOIN helix.agent_messages ON session = key
), runs AS (
    INSERT INTO helix.agent_runs (id, session, start_version, start_sequence, entry, status, idempotency_key)
    SELECT run, key, -2 * n, 0, 'start', 'completed', run FROM turns
), checkpoints AS (
    INSERT INTO helix.agent_checkpoints (id, session, version, stream_head, message_count, step, kind)
    SELECT gen_random_uuid(), key, -2 * n + half, 0, 0, 0, 'reply' FROM turns, generate_series(0, 1) half
)
UPDATE helix.agent_sessions SET message_count = 2 * %(turns)s, indexed_version = NULL WHERE id = %(id)s
"""


async def cold_turns(url: str, *, sdk: str, lengths: list[int], turns: int) -> Figures:
    """Turns that have to read their session, by `run` and through `/chat`. SQL makes each session from one turn."""
    async with provider(1_000_000):
        model, compaction = model_of(sdk, 1_000_000), Compaction(keep_tokens=2000)
        agent = Agent("agent", model=model, tools=[fetch], compaction=compaction)
        async with Helix(url, agents=[agent]) as helix:
            for length in lengths:
                await helix.run(agent, "0", session_id=str(length))
                with psycopg.connect(url, autocommit=True, cursor_factory=psycopg.ClientCursor) as connection:
                    connection.execute(_LENGTHEN, {"id": str(length), "turns": length // 2})
                    assert await helix.compact(str(length))
                    connection.execute("VACUUM ANALYZE")
            await Meter(url).settle()
            return await _time_turns(helix, lengths, turns)


async def _time_turns(helix: Helix, lengths: list[int], turns: int) -> Figures:
    times: dict[str, list[float]] = {}
    routes = httpx.ASGITransport(helix.asgi(allow_unauthenticated=True))
    async with httpx.AsyncClient(transport=routes, base_url="http://localhost") as http:

        async def run(session_id: str, key: str) -> None:
            (await helix.run("agent", "0", session_id=session_id, idempotency_key=key)).raise_for_status()

        async def chat(session_id: str, key: str) -> None:
            message = {"id": key, "role": "user", "parts": [{"type": "text", "text": "0"}]}
            assert (
                '"completed"' in (await http.post("/chat", json={"id": session_id, "message": message})).text
            )

        for number in range(turns):
            for turn in (run, chat):
                for length in lengths:
                    forget(helix, str(length))
                    began = time.perf_counter()
                    await turn(str(length), f"turn-{number}")
                    times.setdefault(f"{turn.__name__}.at{length}_ms", []).append(time.perf_counter() - began)
    return {name: 1000 * statistics.median(seconds) for name, seconds in times.items()}
