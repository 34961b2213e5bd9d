"""DBOS's lifecycle. It is one per process: the first worker launches it, unless the host already has."""

import asyncio
import contextvars
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

# No public name tells whether DBOS is launched or what it listens to, or stops its queues ahead of the rest.
import dbos._dbos as dbos_internals
from dbos import DBOS, DBOSClient, DBOSConfig, DBOSPortableJSONSerializer
from sqlalchemy.exc import DBAPIError

from helix_dbos.errors import SetupError, TransportError, describe
from helix_dbos.limits import QueueLimits
from helix_dbos.runtime.engine import workflow
from helix_dbos.runtime.engine.connections import DbosEngine
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import in_thread

T = TypeVar("T")

APPLICATION_VERSION = "helix-1"
"""Pinned: DBOS's default is a hash of the source, and only a matching process would take a queued run."""


@dataclass
class _Process:
    """This process's use of DBOS. `ours` and `engine` are set if a worker launched it."""

    changed: threading.Condition = field(default_factory=threading.Condition)
    workers: int = 0
    ours: DBOS | None = None
    engine: DbosEngine | None = None
    closing: bool = False


_process = _Process()
_inherited: list[_Process] = []


def _after_fork() -> None:
    """DBOS's threads did not come along. Its connections are the parent's, so they are kept from closing."""
    global _process
    if _process.ours is not None:
        dbos_internals._dbos_global_instance = None
    _inherited.append(_process)
    _process = _Process()
    workflow.drivers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def queue_name(tag: str, agent: str) -> str:
    return f"helix.{tag}.{agent}"


def _launched() -> Any:
    instance = dbos_internals._dbos_global_instance
    return instance if instance is not None and instance._launched else None


def awaits_launch() -> bool:
    """Whether the host has configured DBOS, and not yet finished launching it. Blocks."""
    with _process.changed:
        instance = dbos_internals._dbos_global_instance
        return instance is not None and not (instance._launched and instance._background_threads)


def attach(settings: Settings, queues: Mapping[str, QueueLimits | None]) -> str:
    """Launch DBOS or join the one that runs, serve these queues, and return its application version. Blocks."""
    with _process.changed:
        _process.changed.wait_for(lambda: not _process.closing)
        if dbos_internals._dbos_global_instance is None:
            _launch(settings)
        _process.workers += 1
    try:
        for name, limits in queues.items():
            _serve(name, limits or QueueLimits(), settings.max_concurrent_runs)
    except Exception as error:
        detach()
        raise SetupError(f"DBOS could not register the agents' queues: {describe(error)}") from error
    return DBOS.application_version


def _launch(settings: Settings) -> None:
    try:
        _process.engine = DbosEngine(settings)
        config = DBOSConfig(
            name="helix-dbos",
            system_database_engine=_process.engine.engine,
            dbos_system_schema=settings.schema,
            application_version=APPLICATION_VERSION,
            # With a shared id, a starting replica would rerun a live one's workflows.
            executor_id=str(uuid.uuid4()),
            run_migrations=False,
            use_listen_notify=False,
            serializer=DBOSPortableJSONSerializer(),
            log_level="ERROR",
        )
        _process.ours = DBOS(config=config)
        DBOS.listen_queues([])
        DBOS.launch()
    except Exception as error:
        _destroy()
        raise SetupError(f"DBOS could not be launched: {describe(error)}") from error


def _serve(name: str, limits: QueueLimits, per_process: int) -> None:
    listening = _launched()._listening_queues
    if listening is not None and name not in listening:
        listening.append(name)
    DBOS.register_queue(
        name,
        worker_concurrency=min(per_process, limits.concurrency or per_process),
        global_concurrency=limits.concurrency,
        limiter={"limit": limits.max_starts, "period": limits.period} if limits.max_starts else None,
        on_conflict="always_update",
    )


def stop_dequeuing() -> None:
    """If DBOS is ours and serves one worker, take no more from the queues. That worker must then `detach`.

    A draining worker has to hand back what it is given, which costs a run its turn and the queue a start.
    """
    with _process.changed:
        if _process.ours is not None and _process.workers == 1:
            _process.closing = True
            for stop in _process.ours.background_thread_stop_events:
                stop.set()


def detach() -> None:
    """Leave DBOS, and shut it down if it is ours and no other worker needs it. Blocks."""
    with _process.changed:
        _process.workers -= 1
        if not _process.workers:
            _process.closing = False
            _process.changed.notify_all()
            _destroy()


def _destroy() -> None:
    ours, engine, _process.ours, _process.engine = _process.ours, _process.engine, None, None
    if engine is not None:
        engine.close(DBOS.destroy if ours and ours is dbos_internals._dbos_global_instance else lambda: None)


async def ask(settings: Settings, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Make a blocking call to DBOS, outside any workflow. It retries for ever, so the wait is bounded here."""
    try:
        async with asyncio.timeout(settings.database_timeout):
            return await in_thread(contextvars.Context().run, call, *args, **kwargs)
    except (TimeoutError, DBAPIError) as error:
        raise TransportError("DBOS could not reach its database.") from error


@contextmanager
def workflows(settings: Settings) -> Iterator[Any]:
    """Something with DBOS's `list_workflows` and `delete_workflows`, also in a process with no worker. Blocks."""
    if _launched() is not None and (settings.worker or _process.ours is None):
        yield DBOS
        return
    engine = DbosEngine(settings)
    try:
        yield DBOSClient(
            system_database_engine=engine.engine,
            dbos_system_schema=settings.schema,
            retry_connection_errors=False,
            lazy=True,
        )
    finally:
        engine.close()


def delete_workflows(settings: Settings, ids: Sequence[str]) -> None:
    with workflows(settings) as store:
        for start in range(0, len(ids), 500):
            store.delete_workflows(list(ids[start : start + 500]))
