"""Waiting for something to be stored, by any process. One query serves all who wait for the same kind of thing."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Generic, TypeVar

from helix_dbos.errors import HelixError, StreamDropError, TransportError
from helix_dbos.runtime.tasks import through_outages, wait_for_event

Key = TypeVar("Key")
Value = TypeVar("Value")

_POLL_SECONDS = 0.1
_PER_POLL = 200
"""Waiters take turns, so that any number of them cost what this many do."""


class Waiters(Generic[Key, Value]):
    """Polls for all who wait. `find` gets a list of keys, and returns the values that are ready by their index."""

    def __init__(self, find: Callable[[Sequence[Key]], Awaitable[Mapping[int, Value]]]) -> None:
        self._find = find
        self._waiting: dict[asyncio.Future[Value], Key] = {}
        self._wake = asyncio.Event()
        self._closed = False

    async def wait(self, key: Key, *, block: bool = True) -> Value:
        """Wait for a key's value. Without `block`, look once and raise `TimeoutError` if there is none yet."""
        if found := await through_outages(partial(self._find, [key])):
            return found[0]
        if not block:
            raise TimeoutError
        future: asyncio.Future[Value] = asyncio.get_running_loop().create_future()
        self._waiting[future] = key
        if self._closed:
            self.close()
        self._wake.set()
        try:
            return await future
        finally:
            del self._waiting[future]

    async def poll(self) -> None:
        while True:
            if not self._waiting:
                await wait_for_event(self._wake, None)
            await asyncio.sleep(_POLL_SECONDS)
            turn = dict(islice(self._waiting.items(), _PER_POLL))
            for future in turn:
                self._waiting[future] = self._waiting.pop(future)
            try:
                with suppress(TransportError):
                    found = await self._find(list(turn.values())) if turn else {}
                    for index, future in enumerate(turn):
                        if index in found and not future.done():
                            future.set_result(found[index])
            except HelixError as error:
                _fail(list(turn), error)

    def close(self) -> None:
        self._closed = True
        _fail(list(self._waiting), StreamDropError("This process is shutting down. Wait again in another."))


def _fail(futures: Sequence["asyncio.Future[Value]"], error: HelixError) -> None:
    for future in futures:
        if not future.done():
            future.set_exception(error)
