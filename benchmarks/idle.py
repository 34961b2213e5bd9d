"""What a process costs while nothing happens."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from sqlalchemy import Engine, event

from benchmarks.meter import Figures, Meter
from helix_dbos import Agent, Helix, QueueLimits, Run
from helix_dbos.store.database import Database
from helix_dbos.testing import Reply, ScriptedModel


@contextmanager
def _counting() -> Iterator[list[int]]:
    """Count every statement of this process: ours, and DBOS's with their BEGIN and COMMIT."""
    sent, execute = [0], Database.execute

    def note(*_: Any) -> None:
        sent[0] += 1

    async def counted(*arguments: Any) -> Any:
        note()
        return await execute(*arguments)

    with ExitStack() as stack, patch.object(Database, "execute", counted):
        for name in ("begin", "before_cursor_execute", "commit", "rollback"):
            event.listen(Engine, name, note)
            stack.callback(event.remove, Engine, name, note)
        yield sent


async def _at_rest(url: str, sent: list[int], seconds: float) -> Figures:
    """Wait as long as is measured, so that the pools shrink and the queues are left alone."""
    await asyncio.sleep(seconds)
    before = sent[0]
    figures = await Meter(url).busy(seconds)
    return figures | {"statements": (sent[0] - before) / seconds, "threads": threading.active_count()}


async def replica(url: str, *, agents: int, queues: bool, seconds: float) -> Figures:
    """A worker that knows so many agents, and has run one."""
    model, queue = ScriptedModel([Reply("Hello.")]), QueueLimits(concurrency=4) if queues else None
    with _counting() as sent:
        async with Helix(
            url, agents=[Agent(f"a{n}", model=model, queue=queue) for n in range(agents)]
        ) as helix:
            await helix.run("a0", "Hello?")
            return await _at_rest(url, sent, seconds)


async def readers(url: str, *, count: int, seconds: float) -> Figures:
    """A process whose readers each follow a run that is elsewhere, and silent."""

    async def follow(run: Run) -> None:
        async for _ in run.stream():
            pass

    with _counting() as sent:
        async with Helix(url, worker=False) as helix:
            runs = [await helix.start("elsewhere", "Hello?") for _ in range(count)]
            following = [asyncio.create_task(follow(run)) for run in runs]
            figures = await _at_rest(url, sent, seconds)
            for task in following:
                task.cancel()
    return figures
