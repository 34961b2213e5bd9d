"""`Helix`'s verbs for sync code. Each one hands its async twin to an event loop on another thread."""

import asyncio
import concurrent.futures
import concurrent.futures.thread  # Its exit handler has to be registered before ours, so that it runs after.
import functools
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload
from weakref import WeakSet

from helix_dbos.agent import Agent
from helix_dbos.chunks import Chunk
from helix_dbos.errors import HelixError, SetupError
from helix_dbos.helix import EntryOptions, Helix, SendOptions
from helix_dbos.messages import UserInput
from helix_dbos.paging import Page
from helix_dbos.results import Output, Run, RunResult, State
from helix_dbos.runtime.cluster.health import HEALTH_SECONDS, Health
from helix_dbos.runtime.wiring import Runtime
from helix_dbos.values.json import JsonObject

__all__ = ["BlockingHelix", "BlockingRun", "BlockingSent"]

P = ParamSpec("P")
T = TypeVar("T")

_CLOSED = "This Helix has been closed. Its runs go on; read them through one that is open."


class _Lifetime:
    """A thread whose event loop holds a `Helix` open."""

    def __init__(self, helix: Helix) -> None:
        self.helix = helix
        self._opened: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._closing: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=self._run, name="helix-dbos-loop", daemon=True)

    def start(self) -> None:
        if _exiting.is_set():
            raise SetupError(
                "Helix has closed, because the process is exiting. Join its threads before that."
            )
        _lifetimes.add(self)
        self._thread.start()

    def wait_until_open(self, timeout: float | None = None) -> None:
        """Raise whatever kept the `Helix` from opening. After a timeout, the attempt to open goes on."""
        self._opened.result(timeout)

    def close(self) -> None:
        if self in _lifetimes:
            with suppress(concurrent.futures.InvalidStateError):
                self._closing.set_result(None)
            self._thread.join()
            _lifetimes.discard(self)

    def _run(self) -> None:
        asyncio.run(self._hold())

    async def _hold(self) -> None:
        try:
            async with self.helix:
                self._opened.set_result(None)
                await asyncio.wrap_future(self._closing)
        except BaseException as error:
            if self._opened.done():
                raise
            _lifetimes.discard(self)
            self._opened.set_exception(error)


_opening_lock = threading.Lock()
_lifetimes: set[_Lifetime] = set()
_opened_by_app: WeakSet[Helix] = WeakSet()
"""Each `Helix` that the app has opened on its own loop. Once the app closes one, a late call must not reopen it."""
_kept_from_parent: list[object] = []
"""The runtimes that a forked process inherited. Collecting them would close the parent's connections."""
_exiting = threading.Event()


def _lifetime_of(helix: Helix) -> _Lifetime | None:
    return next((lifetime for lifetime in list(_lifetimes) if lifetime.helix is helix), None)


def _before_exit() -> None:
    _exiting.set()
    for lifetime in list(_lifetimes):
        lifetime.close()


def _after_fork() -> None:
    """A forked process has none of the loops' threads. So mark each `Helix` as closed, without closing anything."""
    global _opening_lock
    _opening_lock = threading.Lock()
    _opened_by_app.clear()
    while _lifetimes:
        helix = _lifetimes.pop().helix
        _kept_from_parent.append((helix._open, helix._lifetime))
        helix._open = helix._lifetime = None


# A plain atexit handler would come too late: by then Python is waiting for the threads of DBOS's runs.
threading._register_atexit(_before_exit)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _wait(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the loop, and block until it ends.

    It gets a copy of this thread's context, and so the caller's span and any DBOS workflow.
    """
    if asyncio._get_running_loop() is loop:
        work.close()
        raise SetupError(
            "A blocking verb would stop Helix's own event loop here. Await the Helix's verb instead."
        )
    try:
        future = asyncio.run_coroutine_threadsafe(work, loop)
    except RuntimeError:
        work.close()
        raise SetupError(_CLOSED) from None
    try:
        while not (concurrent.futures.wait([future], timeout=1).done or future.done() or loop.is_closed()):
            pass
        if future.cancelled() or not future.done():
            raise SetupError(_CLOSED)
        return future.result()
    finally:
        with suppress(RuntimeError):  # The loop has closed.
            future.cancel()


def _iterate(loop: asyncio.AbstractEventLoop, items: AsyncIterator[T]) -> Iterator[T]:
    """Read an async iterator on the loop, one item at a time."""

    async def take() -> T | None:
        return await anext(items, None)

    # If the reader leaves early, the loop closes the async generator as it is collected.
    while (item := _wait(loop, take())) is not None:
        yield item


def _verb(
    verb: Callable[Concatenate[Helix, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["BlockingHelix", P], T]:
    """Make the blocking twin of a `Helix` method."""

    @functools.wraps(verb)
    def blocking(self: "BlockingHelix", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._call(verb, *args, **kwargs)

    return blocking


def _entry(
    verb: Callable[Concatenate[Helix, P], Coroutine[Any, Any, Run]],
) -> Callable[Concatenate["BlockingHelix", P], "BlockingRun"]:
    """Like `_verb`, for a method that returns a `Run`."""

    @functools.wraps(verb)
    def blocking(self: "BlockingHelix", /, *args: P.args, **kwargs: P.kwargs) -> "BlockingRun":
        return self._enter(verb, *args, **kwargs)

    return blocking


class BlockingHelix:
    """The verbs of `Helix` for sync code, as `Helix.blocking()` returns them. Threads may share one.

    In a `with` block, it is open for that block. Otherwise each process opens it at first use, and drains its runs
    at exit. If the `Helix` is already open on an event loop, calls from other threads go to that loop.
    """

    def __init__(self, helix: Helix) -> None:
        self._helix = helix
        self._block: _Lifetime | None = None
        self._block_ended = False

    def __enter__(self) -> Self:
        lifetime = _Lifetime(self._helix)
        with _opening_lock:
            lifetime.start()
        try:
            lifetime.wait_until_open()
        except BaseException:
            lifetime.close()
            raise
        self._block = lifetime
        return self

    def __exit__(self, *exception: object) -> None:
        if self._block is not None:
            self._block_ended = True
            self._block.close()

    def open(self) -> None:
        """Open now, and stay open for the life of the process. It is safe to repeat.

        Call it at start-up, so that the process takes queued runs before its first request.
        """
        self._runtime()

    def _runtime(self, timeout: float | None = None) -> Runtime:
        with _opening_lock:  # Callers share one attempt to open.
            lifetime = _lifetime_of(self._helix)
            if lifetime is None and self._helix._lifetime is not None:
                _opened_by_app.add(self._helix)
            elif lifetime is None and self._helix not in _opened_by_app and not self._block_ended:
                lifetime = _Lifetime(self._helix)
                lifetime.start()
        if lifetime is not None and self._helix._open is None:
            lifetime.wait_until_open(timeout)
        return self._helix._open or self._helix._runtime  # `_runtime` raises, and says why it is not open.

    def _call(self, verb: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **kwargs: Any) -> T:
        if kwargs.get("transaction") is not None:  # Django and scoped sessions keep a connection per thread.
            kwargs["transaction"] = self._runtime().service.entries.join(kwargs["transaction"])
        answer = _wait(self._runtime().loop, verb(self._helix, *args, **kwargs))
        if isinstance(answer, Page):
            answer._with_reader(lambda cursor: self._call(verb, *args, **kwargs | {"cursor": cursor}))
        return answer

    def _enter(
        self, verb: Callable[..., Coroutine[Any, Any, Run]], /, *args: Any, **kwargs: Any
    ) -> "BlockingRun":
        run = self._call(verb, *args, **kwargs)
        return BlockingRun(run.session_id, run.run_id, self)

    @overload
    def start(
        self,
        agent: Agent[State, Output],
        message: UserInput,
        *,
        session_id: str | None = None,
        **options: Unpack[EntryOptions],
    ) -> "BlockingRun[State, Output]": ...
    @overload
    def start(
        self,
        agent: str,
        message: UserInput,
        *,
        session_id: str | None = None,
        **options: Unpack[EntryOptions],
    ) -> "BlockingRun": ...
    def start(self, agent: Agent[Any, Any] | str, message: UserInput, **options: Any) -> "BlockingRun":
        """Begin a turn, creating the session if it is new. Returns once the message is stored."""
        return self._enter(Helix.start, agent, message, **options)

    @overload
    def run(
        self,
        agent: Agent[State, Output],
        message: UserInput,
        *,
        session_id: str | None = None,
        **options: Unpack[EntryOptions],
    ) -> RunResult[State, Output]: ...
    @overload
    def run(
        self,
        agent: str,
        message: UserInput,
        *,
        session_id: str | None = None,
        **options: Unpack[EntryOptions],
    ) -> RunResult: ...
    def run(self, agent: Agent[Any, Any] | str, message: UserInput, **options: Any) -> RunResult:
        """`start`, and then wait for the result. A failed run is a result, not an exception."""
        return self._call(Helix.run, agent, message, **options)

    @overload
    def send(
        self,
        agent: Agent[State, Output],
        message: UserInput,
        *,
        session_id: str,
        **options: Unpack[SendOptions],
    ) -> "BlockingSent[State, Output]": ...
    @overload
    def send(
        self, agent: str, message: UserInput, *, session_id: str, **options: Unpack[SendOptions]
    ) -> "BlockingSent": ...
    def send(self, agent: Agent[Any, Any] | str, message: UserInput, **options: Any) -> "BlockingSent":
        """Send a message to a session, whether it is new, idle or busy. Returns once the message is stored."""
        sent = self._call(Helix.send, agent, message, **options)
        return BlockingSent(sent.session_id, sent.message_id, self)

    append = _verb(Helix.append)
    mailbox = _verb(Helix.mailbox)
    withdraw = _verb(Helix.withdraw)
    signal = _verb(Helix.signal)
    owed_results = _verb(Helix.owed_results)
    redeliver = _verb(Helix.redeliver)
    resume = _entry(Helix.resume)
    retry = _entry(Helix.retry)
    submit_tool_result = _verb(Helix.submit_tool_result)
    approve = _verb(Helix.approve)
    deny = _verb(Helix.deny)
    interrupt = _verb(Helix.interrupt)
    abort = _verb(Helix.abort)
    fork = _verb(Helix.fork)
    compact = _verb(Helix.compact)
    delete = _verb(Helix.delete)
    erase = _verb(Helix.erase)
    result = _verb(Helix.result)
    snapshot = _verb(Helix.snapshot)
    session = _verb(Helix.session)
    messages = _verb(Helix.messages)
    files = _verb(Helix.files)
    file = _verb(Helix.file)
    checkpoints = _verb(Helix.checkpoints)
    runs = _verb(Helix.runs)
    sessions = _verb(Helix.sessions)
    counts = _verb(Helix.counts)
    spend = _verb(Helix.spend)
    pending = _verb(Helix.pending)
    schedule = _verb(Helix.schedule)
    unschedule = _verb(Helix.unschedule)
    schedules = _verb(Helix.schedules)

    def stream(
        self,
        session_id: str,
        *,
        from_sequence: int | None = None,
        run_id: str | None = None,
        follow: bool = False,
    ) -> Iterator[Chunk]:
        """See `Helix.stream`."""
        loop = self._runtime().loop
        chunks = self._helix.stream(session_id, from_sequence=from_sequence, run_id=run_id, follow=follow)
        yield from _iterate(loop, chunks)

    def export(
        self, *, session_id: str | None = None, user_id: str | None = None, tenant_id: str | None = None
    ) -> Iterator[JsonObject]:
        """See `Helix.export`."""

        async def begin() -> AsyncIterator[JsonObject]:
            return self._helix.export(session_id=session_id, user_id=user_id, tenant_id=tenant_id)

        loop = self._runtime().loop
        return _iterate(loop, _wait(loop, begin()))

    def health(self) -> Health:
        """Whether this process can take and run work now. It never raises, so it suits a readiness probe."""
        deadline = time.monotonic() + HEALTH_SECONDS

        async def check() -> Health:
            async with asyncio.timeout(deadline - time.monotonic()):
                return await self._helix.health()

        try:
            return _wait(self._runtime(HEALTH_SECONDS).loop, check())
        except TimeoutError:
            what = "The database did not answer" if self._helix._open else "Helix did not open"
            return Health(False, f"{what} within {HEALTH_SECONDS} seconds.")
        except HelixError as error:
            return Health(False, error.message)


@dataclass(frozen=True, slots=True)
class BlockingRun(Generic[State, Output]):
    """A run that has been started. Dropping this handle does not stop it."""

    session_id: str
    run_id: str
    _source: BlockingHelix = field(repr=False, compare=False)

    def stream(self, *, from_sequence: int | None = None) -> Iterator[Chunk]:
        """Yield this run's chunks, from its start or after `from_sequence`, until it ends."""
        return self._source.stream(self.session_id, from_sequence=from_sequence, run_id=self.run_id)

    def result(self, timeout: float | None = None) -> RunResult[State, Output]:
        """Wait until the run completes, fails, pauses or is interrupted."""
        return self._source.result(self.session_id, run_id=self.run_id, timeout=timeout)


@dataclass(frozen=True, slots=True)
class BlockingSent(Generic[State, Output]):
    """A message that `send` has stored. Dropping this handle does not withdraw it."""

    session_id: str
    message_id: str
    _source: BlockingHelix = field(repr=False, compare=False)

    def result(self, timeout: float | None = None) -> RunResult[State, Output]:
        """Wait for the run that reads the message. Raises `NotFoundError` if the message is withdrawn."""
        return self._source._call(Helix._result_of_message, self.session_id, self.message_id, timeout)
