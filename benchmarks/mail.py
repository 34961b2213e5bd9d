"""What the mailbox costs while it is empty or full of timers, and how soon its messages are read."""

import asyncio
import random
import statistics
import sys
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Any
from unittest.mock import patch

from benchmarks.fake import Fake
from benchmarks.meter import Figures, Meter
from benchmarks.peers import OURS, open_peer
from benchmarks.seed import seed_timers
from benchmarks.trial import ROOT
from helix_dbos import Agent, Helix
from helix_dbos.messages import Message
from helix_dbos.store import dispatch, ownership, results, retention
from helix_dbos.store.database import Database
from helix_dbos.testing import Reply, ScriptedModel

_BY_THE_CLOCK = {sql for module in (dispatch, ownership, results, retention) for sql in module.SQL.values()}


async def step_statements(url: str, *, steps: int) -> Figures:
    """The statements of a tool step with an empty mailbox, apart from DBOS's record of it."""
    sent, execute = [], Database.execute

    async def counted(db: Database, statement: str, parameters: Any) -> Any:
        sent.append(statement)
        return await execute(db, statement, parameters)

    async with open_peer(OURS, url, Fake()) as turn:
        await turn("session", 0)
        counts = []
        for length in (0, steps):
            sent.clear()
            with patch.object(Database, "execute", counted):
                await turn("session", length)
            counts.append(sum(statement not in _BY_THE_CLOCK for statement in sent))
    return {"statements": (counts[1] - counts[0]) / steps}


async def latency(url: str, *, messages: int) -> Figures:
    """From the call of `send` in another process, which is no worker, to the model's request on an idle session."""
    delays = []

    def reply(history: list[Message]) -> Reply:
        delays.append(1000 * (time.time() - float(history[-1].text)))
        return Reply("Noted.")

    async with Helix(url, agents=[Agent("agent", model=ScriptedModel(reply))]) as helix:
        for number in range(10):
            await helix.run("agent", str(time.time()), session_id=str(number))
        delays.clear()
        sender = await asyncio.create_subprocess_exec(
            sys.executable, "-m", __name__, url, str(messages), cwd=ROOT
        )
        assert await sender.wait() == 0 and len(delays) == messages
    return {
        "p50_ms": statistics.median(delays),
        "p99_ms": statistics.quantiles(delays, n=100, method="inclusive")[-1],
    }


async def _send(url: str, messages: int) -> None:
    chance = random.Random(0)
    async with Helix(url, worker=False) as helix:
        for number in range(messages):
            await asyncio.sleep(chance.uniform(0, 0.2))  # So as not to fall in step with the worker's poll.
            await (await helix.send("agent", str(time.time()), session_id=str(number % 10))).result()


async def waiting_timers(url: str, *, timers: int, seconds: float) -> Figures:
    """An idle replica beside so many timers, each in a session of its own."""
    await seed_timers(url, timers)
    async with Helix(url, agents=[Agent("agent", model=ScriptedModel([]))]):
        await asyncio.sleep(seconds / 2)
        return await Meter(url).busy(seconds)


async def timers_together(url: str, *, timers: int, lead_seconds: float) -> Figures:
    """Two replicas, and timers in as many sessions that all fall due `lead_seconds` from now."""
    started: list[tuple[str, float]] = []

    def reply(history: list[Message]) -> Reply:
        started.append((history[-1].text, time.time()))
        return Reply("Awake.")

    agent, due = (
        Agent("agent", model=ScriptedModel(reply)),
        datetime.now(UTC) + timedelta(seconds=lead_seconds),
    )
    async with Helix(url, agents=[agent]) as helix, Helix(url, agents=[agent]):
        sent = [await helix.send(agent, str(n), session_id=str(n), at=due) for n in range(timers)]
        for one in sent:
            await one.result()
    times, counts = [at - due.timestamp() for _, at in started], Counter(text for text, _ in started)
    once = sum(count == 1 for count in counts.values())
    return {"once": once, "first_ms": 1000 * min(times), "last_ms": 1000 * max(times)}


if __name__ == "__main__":
    asyncio.run(_send(sys.argv[1], int(sys.argv[2])))
