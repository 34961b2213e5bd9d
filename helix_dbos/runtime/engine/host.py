"""DBOS's lifecycle. It is one per process: the first worker launches it, unless the host already has."""

import asyncio
import concurrent.futures
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

# No public name tells whether DBOS is launched or what it listens to, or starts and stops its polls one by one.
import dbos._dbos as dbos_internals
from dbos import DBOS, DBOSClient, DBOSConfig, DBOSPortableJSONSerializer, Queue
from dbos._queue import queue_worker_thread

from helix_dbos.errors import SetupError, describe
from helix_dbos.runtime.engine import functions
from helix_dbos.runtime.engine.connections import DbosEngine
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import in_thread

APPLICATION_VERSION = "helix-2"
"""Pinned: DBOS's default is a hash of the source, and only a matching process would take a queued run."""


@dataclass
class _Process:
    """This process's use of DBOS. `ours` and `engine` are set if a worker launched it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    workers: int = 0
    ours: DBOS | None = None
    engine: DbosEngine | None = None


_process = _Process()
_inherited: list[_Process] = []


def _after_fork() -> None:
    """DBOS's threads did not come along. Its connections are the parent's, so they are kept from closing."""
    global _process
    if _process.ours is not None:
        dbos_internals._dbos_global_instance = None
    _inherited.append(_process)
    _process = _Process()
    functions.drivers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _launched() -> Any:
    instance = dbos_internals._dbos_global_instance
    return instance if instance is not None and instance._launched else None


def awaits_launch() -> bool:
    """Whether the host has configured DBOS, and not yet finished launching it. Blocks."""
    with _process.lock:
        instance = dbos_internals._dbos_global_instance
        return instance is not None and not (instance._launched and instance._background_threads)


def attach(settings: Settings) -> str:
    """Launch DBOS or join the one that runs, and return its application version. Blocks."""
    with _process.lock:
        if dbos_internals._dbos_global_instance is None:
            _launch(settings)
        _process.workers += 1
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
        _launch_silently(_process.ours)
    except Exception as error:
        _destroy()
        raise SetupError(f"DBOS could not be launched: {describe(error)}") from error


def _launch_silently(ours: DBOS) -> None:
    """Do without DBOS's polls for queues, schedules, delays and timeouts, which make fifteen statements a second.

    Our workflows have none of the last three, and `poll` serves a queue for as long as it has runs.
    """
    # These jobs must never begin: they hold one connection and wait for another, and the pool may have only one.
    ours._background_jobs_stop_event.set()
    DBOS.listen_queues([])
    DBOS.launch()
    for stop in ours.background_thread_stop_events:
        stop.set()


class Poller:
    """DBOS's own loop for one queue, on a thread that ends when it is told to."""

    def __init__(self, ours: DBOS, queue: Queue) -> None:
        self._stop, self._wake = threading.Event(), threading.Event()
        arguments = self._stop, ours, queue, self._wake
        threading.Thread(
            target=queue_worker_thread, args=arguments, name="helix-dbos-queue", daemon=True
        ).start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self._stop.set()
        self._wake.set()


def poll(queue: Queue) -> Poller | None:
    """Begin to serve a queue. `None` if DBOS is the host's, and so does that by itself."""
    return None if _process.ours is None else Poller(_process.ours, queue)


def listen_to(queue_name: str) -> None:
    """Add a queue to those that a host's DBOS serves, if it has named them."""
    listening = _launched()._listening_queues
    if listening is not None and queue_name not in listening:
        listening.append(queue_name)


def give_up_idle_connections() -> None:
    if (engine := _process.engine) is not None:
        engine.idle.give_up()


def detach() -> None:
    """Leave DBOS, and shut it down if it is ours and no other worker needs it. Blocks."""
    with _process.lock:
        _process.workers -= 1
        if not _process.workers:
            _destroy()


def _destroy() -> None:
    ours, engine, _process.ours, _process.engine = _process.ours, _process.engine, None, None
    if engine is not None:
        engine.close(DBOS.destroy if ours and ours is dbos_internals._dbos_global_instance else lambda: None)


@contextmanager
def workflow_store(settings: Settings) -> Iterator[Any]:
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


async def leave(seconds: float) -> None:
    """`detach` from an event loop, waiting at most so long, and leave that loop usable."""
    with suppress(TimeoutError):
        await asyncio.wait_for(in_thread(detach), seconds)
    # A host's async workflow makes DBOS put its own executor on the loop, and that one is now shut down.
    loop: Any = asyncio.get_running_loop()
    if type(getattr(loop, "_default_executor", None)).__module__.startswith("dbos"):
        loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(thread_name_prefix="asyncio"))
