"""A run's one writer. It orders commits, staging and chunks, and keeps trying through an outage."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from helix_dbos.errors import CommitNotAppliedError, CommitOutcomeUnknownError, RunSupersededError
from helix_dbos.limits import StoreLimits
from helix_dbos.runtime.streams.feed import Feed
from helix_dbos.runtime.streams.flusher import Flusher
from helix_dbos.runtime.tasks import log_for, through_outages, uninterrupted
from helix_dbos.session.commits import Commit
from helix_dbos.session.effects.base import LooseEffect
from helix_dbos.session.model import Progress, Session, StagedCall
from helix_dbos.session.stream import Batch, NewChunk, number
from helix_dbos.store.database import Database, Queryable
from helix_dbos.store.locks import LOCK_SECONDS
from helix_dbos.store.sending import Write, send, settle
from helix_dbos.store.writes import encode_commit, encode_staging
from helix_dbos.values.json import Json, JsonObject

_MAX_REFUSALS = 8
_FLUSH_CHUNKS = 1000
_FLUSH_CHARACTERS = 65_536
"""A flush takes no more than these from one run, so that a flood makes neither a huge row nor others wait."""


class Journal:
    """Makes one run's writes, one at a time, and buffers its chunks until a write or a flush stores them.

    A chunk gets its sequence number only when it is written. The numbers follow the buffer's order, so a chunk that
    is written twice gets the same one both times.
    """

    def __init__(
        self, db: Database, limits: StoreLimits, session: Session, flusher: Flusher, feed: Feed
    ) -> None:
        self.session = session
        self.usage = session.progress.usage
        """The run's usage, counting chunks that are still buffered."""
        self.last_commit: Commit | None = None
        self.riders: list[LooseEffect] = []
        """Effects that go with the next commit that lands, whichever that is."""
        self._db = db
        self._limits = limits
        self._flusher = flusher
        self._feed = feed
        self._run_id = session.run_id
        self._buffer: list[NewChunk] = []
        self._written = 0  # How many chunks have left the buffer.
        self._carried = 0  # How many will have, once the latest write has landed.
        self._lock = asyncio.Lock()
        self._writes: set[asyncio.Task[None]] = set()
        self._sending: Write | None = None
        self._to_remember: JsonObject = {}
        self._closed = False

    @property
    def open(self) -> bool:
        return not self._closed and self.session.running

    @property
    def busy(self) -> bool:
        return bool(self._writes)

    @property
    def blocked(self) -> bool:
        """Whether a write is waiting because another transaction has the session locked."""
        return self._sending is not None and self._sending.blocked

    @property
    def buffering(self) -> bool:
        return bool(self._buffer) and self.open

    @property
    def flushable(self) -> bool:
        return self._flushable_upto > self._written

    @property
    def _flushable_upto(self) -> int:
        """A write under way numbers its own chunks after the buffered ones that it carries, so a flush stops there."""
        return self._carried if self._writes else self._written + len(self._buffer)

    def push(self, chunk: NewChunk) -> None:
        """Buffer a chunk. Readers see it once it is durable."""
        if self.open:
            self._buffer.append(chunk)
            if used := chunk.usage:
                self.usage += used
            self._flusher.add(self)

    @property
    def replying(self) -> bool:
        """Whether the stream, with what is buffered, ends in deltas of a reply that is not stored."""
        return self.session.id in self.progress.unfinished

    @property
    def progress(self) -> Progress:
        """The session's progress, counting chunks that are still buffered."""
        return number(self.session, self._buffer).progress

    def to_flush(self) -> tuple[Batch, int]:
        count = min(self._flushable_upto - self._written, _FLUSH_CHUNKS)
        while (
            len((batch := number(self.session, self._buffer[:count])).text) > _FLUSH_CHARACTERS and count > 1
        ):
            count //= 2
        return batch, self._written + count

    def flushed(self, batch: Batch, upto: int) -> None:
        if upto > self._written and self.open:  # Otherwise a commit has overtaken the flush.
            batch.apply(self.session)
            self._stored(batch, upto)

    def _stored(self, batch: Batch, upto: int) -> None:
        del self._buffer[: upto - self._written]
        self._written = upto
        self._feed.publish(self._run_id, batch.first, batch.lines)

    def remember(self, key: str, value: Json) -> None:
        """Have the next commit set a feature's own key in `Progress.more`. `None` removes the key."""
        self._to_remember[key] = value

    async def commit(self, commit: Commit) -> None:
        version, riders = self.session.version, len(self.riders)
        if riders:
            commit = replace(commit, effects=[*commit.effects, *self.riders])
        if self._to_remember:
            more = self.session.progress.more | self._to_remember
            kept = {key: value for key, value in more.items() if value is not None}
            commit = replace(commit, counters={**commit.counters, "more": kept})
        try:
            await self._write(partial(encode_commit, self.session, commit, self._limits))
        finally:
            if self.session.version != version:  # It landed, even if the caller was cancelled meanwhile.
                self.last_commit, self._to_remember = commit, {}
                del self.riders[:riders]
                for used in filter(None, (chunk.usage for chunk in commit.chunks)):
                    self.usage += used

    async def stage(
        self,
        call_id: str,
        staged: StagedCall,
        chunks: Sequence[NewChunk] = (),
        *,
        effects: Sequence[LooseEffect] = (),
        through: Queryable | None = None,
    ) -> None:
        """Stage a mark or a result. `through` is a tool's transaction, which gets a single attempt."""
        await self._write(
            lambda buffered: encode_staging(
                self.session, call_id, staged, self._limits, [*buffered, *chunks], effects
            ),
            through,
        )

    async def _write(
        self, encode: Callable[[Sequence[NewChunk]], Write], through: Queryable | None = None
    ) -> None:
        task = asyncio.get_running_loop().create_task(self._write_in_turn(encode, through))
        self._writes.add(task)
        try:
            await uninterrupted(task)
        finally:
            self._writes.discard(task)
            if self._buffer:
                self._flusher.add(self)

    async def _write_in_turn(
        self, encode: Callable[[Sequence[NewChunk]], Write], through: Queryable | None
    ) -> None:
        await (self._take_turn_unless_stuck() if through else self._lock.acquire())
        try:
            if not self.open:
                raise RunSupersededError(f"The run of session '{self.session.id}' has ended here.")
            write = self._sending = encode(self._buffer)
            self._carried = self._written + len(self._buffer)
            await (self._send_once(write, through) if through else self._send(write))
            self._stored(write.batch, self._carried)
        finally:
            self._sending = None
            self._lock.release()

    async def _take_turn_unless_stuck(self) -> None:
        """A tool's transaction holds a connection that others need, so it does not wait behind a stuck write."""
        while True:
            ahead = self._sending
            with suppress(TimeoutError):
                async with asyncio.timeout(LOCK_SECONDS):
                    await self._lock.acquire()
                return
            if self.blocked or (ahead is not None and ahead is self._sending):
                raise CommitNotAppliedError("An earlier write of the session has not gone through.")

    async def _send(self, write: Write) -> None:
        """Wait out an outage or a lock, however long. Give up only if a database that answers keeps refusing."""
        delay, warned = 0.02, False
        while True:
            try:
                return await send(self._db, write)
            except (CommitNotAppliedError, CommitOutcomeUnknownError):
                if write.unsettled is None and write.refusals >= _MAX_REFUSALS:
                    raise
            if write.blocked and not warned:
                warned = True
                log_for(self.session.id, self._run_id).warning(
                    "The run waits: another transaction has its session locked"
                )
            await asyncio.sleep(delay)
            delay = min(2 * delay, 1.0)

    async def _send_once(self, write: Write, through: Queryable) -> None:
        try:
            await send(self._db, write, through)
        except CommitOutcomeUnknownError as unknown:
            if not await through_outages(partial(settle, self._db, write)):
                raise CommitNotAppliedError("The tool's transaction did not commit.") from unknown.__cause__

    async def quiet(self) -> None:
        """Wait for the writes under way, so that the session in memory is what is stored."""
        while waiting := [task for task in self._writes if not task.done()]:
            await asyncio.wait(waiting)

    def close(self) -> None:
        """Write nothing more. The fence makes an attempt that is cut off here harmless."""
        self._closed = True
        for task in self._writes:
            task.cancel()
