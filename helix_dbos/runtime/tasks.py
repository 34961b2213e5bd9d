"""Small tools for tasks and threads."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import logging
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from helix_dbos.errors import CommitOutcomeUnknownError, TransportError
from helix_dbos.runtime.exits import containing_exits
from helix_dbos.signatures import is_async

T = TypeVar("T")

logger = logging.getLogger("helix_dbos")

FAREWELL_SECONDS = 3
"""How long a closing process waits for each last piece of work."""


def log_for(session_id: str, run_id: str) -> "logging.LoggerAdapter[logging.Logger]":
    """A logger whose records have `session_id` and `run_id` attributes."""
    return logging.LoggerAdapter(logger, {"session_id": session_id, "run_id": run_id})


class _Threads:
    """Daemon threads, as many as are needed at once.

    A bounded pool would let slow tools starve others, and the standard one would let a hung tool keep
    the process from exiting.
    """

    _IDLE_SECONDS = 30

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._idle.clear)

    def start(self, job: Callable[[], None]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name="helix-dbos", daemon=True).start()
        inbox.put(job)

    def _serve(self, inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
        while True:
            try:
                inbox.get(timeout=self._IDLE_SECONDS)()
                self._idle.append(inbox)
            except queue.Empty:
                with suppress(ValueError):  # Unless it was taken just now, and a job is on its way.
                    self._idle.remove(inbox)
                    return


threads = _Threads()


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a blocking function. If the caller is cancelled, the thread goes on and its result is dropped."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    call = partial(contextvars.copy_context().run, function, *args, **kwargs)

    def job() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except StopIteration as error:  # A future cannot carry this one.
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                future.set_exception(error)

    threads.start(job)
    return await asyncio.wrap_future(future)


async def call_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function: on the loop if it is async, otherwise on a thread."""
    result = function(*args, **kwargs) if is_async(function) else await in_thread(function, *args, **kwargs)
    return await containing_exits(result) if inspect.isawaitable(result) else result


def must_propagate(error: BaseException) -> bool:
    """Whether an exception from user code means that this task is being ended.

    Any other exception, even a `CancelledError` that nobody asked for, is a failure of that code.
    """
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is not None and task.cancelling() > 0
    return isinstance(error, KeyboardInterrupt | GeneratorExit)


async def uninterrupted(task: "asyncio.Task[T]") -> T:
    """Wait for a task to finish even if the caller is cancelled, and only then pass the cancellation on."""
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # Read it, so that asyncio does not log it as never retrieved.
        raise


async def cancel_all(tasks: Iterable["asyncio.Task[Any]"], *, grace: float) -> None:
    """Cancel tasks, and wait at most `grace` seconds for them: user code may refuse to end."""
    if waiting := [task for task in tasks if task.cancel()]:
        await asyncio.wait(waiting, timeout=grace)


async def through_outages(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat something that is safe to repeat until the database answers."""
    delay = 0.05
    while True:
        with suppress(TransportError, CommitOutcomeUnknownError):
            return await attempt()
        await asyncio.sleep(delay)
        delay = min(2 * delay, 1.0)


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    """Sleep until the event is set or the time is up, and clear it."""
    timer = seconds and asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        event.clear()
        if timer:
            timer.cancel()


class Background:
    """Tasks that nobody awaits. They run outside the caller's context, and so outside any DBOS workflow."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(
        self, work: Coroutine[Any, Any, T], *, context: contextvars.Context | None = None
    ) -> "asyncio.Task[T]":
        """Start a task whose outcome the caller may await."""
        task = asyncio.get_running_loop().create_task(work, context=context or contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def briefly(self, work: Coroutine[Any, Any, object]) -> None:
        """Wait a moment for work that is usually quick. If it takes longer, it goes on in the background."""
        await asyncio.wait([self.spawn(work)], timeout=0.05)

    async def shielded(self, work: Coroutine[Any, Any, T]) -> T:
        """Await work in the caller's context. It goes on to its end even if the caller is cancelled."""
        return await asyncio.shield(self.spawn(work, context=contextvars.copy_context()))

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()

    def repeat(
        self,
        what: str,
        work: Callable[[], Awaitable[object]],
        seconds: float,
        wake: asyncio.Event | None = None,
    ) -> None:
        """Do some upkeep now, then every `seconds` and whenever `wake` is set. A failure is only logged."""

        async def loop() -> None:
            event = wake or asyncio.Event()
            while True:
                await logged(what, work())
                await wait_for_event(event, seconds)

        self.spawn(loop())

    async def close(self, *, patience: float = 0) -> None:
        """Give the tasks `patience` seconds to end by themselves, then cancel them."""
        if patience and self._tasks:
            await asyncio.wait(self._tasks, timeout=patience)
        await cancel_all(list(self._tasks), grace=1)


async def logged(what: str, work: Awaitable[object]) -> None:
    """Await work, and log its failure instead of raising it. Use this where something, such as a sweep, will retry."""
    try:
        await work
    except (TransportError, CommitOutcomeUnknownError) as error:
        logger.info("Could not %s: %s", what, error)
    except Exception:
        logger.exception("Could not %s", what)
