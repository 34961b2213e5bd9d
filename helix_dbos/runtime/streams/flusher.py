"""Storing the tokens of all of a process's runs, in batches."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

from helix_dbos.errors import HelixError, TransportError
from helix_dbos.runtime.tasks import logger, wait_for_event
from helix_dbos.session.model import Session
from helix_dbos.session.stream import Batch
from helix_dbos.store import stream_log
from helix_dbos.store.database import Database

_FLUSH_SECONDS = 0.025
_SECONDS_PER_RUN = 0.0002
_LONGEST_FLUSH_SECONDS = 0.1


class Buffer(Protocol):
    """One run's chunks that are not stored yet."""

    session: Session

    @property
    def buffering(self) -> bool:
        """Whether it has any."""

    @property
    def busy(self) -> bool:
        """Whether a write of the run's own is under way."""

    @property
    def flushable(self) -> bool:
        """Whether some of them can be given their sequences now."""

    def to_flush(self) -> tuple[Batch, int]:
        """Those chunks, and how many will have left the buffer once they are stored."""

    def flushed(self, batch: Batch, upto: int) -> None: ...


class Flusher:
    """Stores all runs' buffered chunks together: the first at once, then a batch every 25 ms.

    Each run in a batch costs a row and a socket write, however few its tokens. So with very many runs the
    batches come less often, which keeps the event loop and the database from saturating.
    """

    def __init__(self, db: Database, owner: str, beside_first_release: Callable[[], bool]) -> None:
        self._db = db
        self._beside_first_release = beside_first_release
        self._owner = owner
        self._dirty: set[Buffer] = set()
        self._wake = asyncio.Event()
        self.streaming = False
        """Whether a flush is under way, or the pause after one."""

    def add(self, buffer: Buffer) -> None:
        self._dirty.add(buffer)
        self._wake.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await wait_for_event(self._wake, None)
            began = loop.time()
            self._dirty = {buffer for buffer in self._dirty if buffer.buffering}
            # A run's own write carries its chunks, but may be queueing. They join a flush that is due anyway.
            if any(not buffer.busy for buffer in self._dirty):
                buffers = [buffer for buffer in self._dirty if buffer.flushable]
                self._dirty.difference_update(buffers)
                self.streaming = True
                await self._flush(buffers)
                interval = min(max(_FLUSH_SECONDS, len(buffers) * _SECONDS_PER_RUN), _LONGEST_FLUSH_SECONDS)
                await asyncio.sleep(max(interval - (loop.time() - began), 0))
                self.streaming = False

    async def _flush(self, buffers: list[Buffer]) -> None:
        taken = [buffer.to_flush() for buffer in buffers]
        stored: set[int] = set()
        try:
            batches = [(buffer.session, batch) for buffer, (batch, _) in zip(buffers, taken, strict=True)]
            stored = await stream_log.flush(
                self._db, self._owner, batches, publish=self._beside_first_release()
            )
        except HelixError as error:  # The chunks stay buffered, and each run's next commit carries them.
            logger.log(logging.INFO if isinstance(error, TransportError) else logging.WARNING, "%s", error)
            await asyncio.sleep(0.25)
        for buffer, (batch, upto) in zip(buffers, taken, strict=True):
            if buffer.session.key in stored:
                buffer.flushed(batch, upto)
            if buffer.buffering:
                self.add(buffer)
