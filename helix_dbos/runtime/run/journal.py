"""A run's one writer. It orders commits, staging and chunks, and keeps trying through an outage."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial

from helix_dbos.errors import (
    CommitNotAppliedError,
    CommitOutcomeUnknownError,
    HelixError,
    RunSupersededError,
    TransportError,
)
from helix_dbos.limits import StoreLimits
from helix_dbos.runtime.streams.feed import Feed
from helix_dbos.runtime.tasks import logger, through_outages, uninterrupted, wait_for_event
from helix_dbos.session.commits import Commit, Ending
from helix_dbos.session.model import Progress, Session, Staged
from helix_dbos.store import stream_log
from helix_dbos.store.database import Database, Executor
from helix_dbos.store.sending import Write, send, settle
from helix_dbos.store.stream_log import Batch, Line
from helix_dbos.store.writes import bind_commit, bind_stage

_FLUSH_SECONDS = 0.025
_SECONDS_PER_RUN = 0.0002
_LONGEST_FLUSH_SECONDS = 0.1
_MAX_REFUSALS = 8


class Flusher:
    """Stores all runs' buffered chunks together: the first at once, then a batch every 25 ms.

    Each run in a batch costs a row and a socket write, however few its tokens. So with very many runs the
    batches come less often, which keeps the event loop and the database from saturating.

    It has a connection of its own, so that tokens never queue behind a burst of commits.
    """

    def __init__(self, db: Database, owner: str) -> None:
        self._db = Database(db.conninfo, db.schema, size=1, timeout=db.timeout)
        self._owner = owner
        self._dirty: set[Journal] = set()
        self._wake = asyncio.Event()
        self.streaming = False
        """Whether a flush is under way, or the pause after one."""

    def add(self, journal: "Journal") -> None:
        self._dirty.add(journal)
        self._wake.set()

    async def run(self) -> None:
        await self._db.open()
        try:
            await self._keep_flushing()
        finally:
            await self._db.close()

    async def _keep_flushing(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await wait_for_event(self._wake, None)
            began = loop.time()
            self._dirty = {journal for journal in self._dirty if journal.buffering}
            # A run's own write carries its chunks, but may be queueing. They join a flush that is due anyway.
            if any(not journal.busy for journal in self._dirty):
                journals = [journal for journal in self._dirty if journal.flushable]
                self._dirty.difference_update(journals)
                self.streaming = True
                await self._flush(journals)
                interval = min(max(_FLUSH_SECONDS, len(journals) * _SECONDS_PER_RUN), _LONGEST_FLUSH_SECONDS)
                await asyncio.sleep(max(interval - (loop.time() - began), 0))
                self.streaming = False

    async def _flush(self, journals: list["Journal"]) -> None:
        taken = [journal.to_flush() for journal in journals]
        stored: set[int] = set()
        try:
            batches = [(journal.session, batch) for journal, (batch, _) in zip(journals, taken, strict=True)]
            stored = await stream_log.flush(self._db, self._owner, batches)
        except HelixError as error:  # The chunks stay buffered, and each run's next commit carries them.
            logger.log(logging.INFO if isinstance(error, TransportError) else logging.WARNING, "%s", error)
            await asyncio.sleep(0.25)
        for journal, (batch, upto) in zip(journals, taken, strict=True):
            if journal.session.key in stored:
                journal.flushed(batch, upto)
            else:
                self.add(journal)


class Journal:
    """Buffered chunks get their sequences when written, in order, so a repeated write agrees with the first."""

    def __init__(
        self, db: Database, limits: StoreLimits, session: Session, flusher: Flusher, feed: Feed
    ) -> None:
        self.session = session
        self.usage = session.progress.usage
        """The run's usage, counting chunks that are still buffered."""
        self.ending: Ending | None = None
        self._db = db
        self._limits = limits
        self._flusher = flusher
        self._feed = feed
        self._run_id = session.run_id
        self._buffer: list[Line] = []
        self._written = 0  # How many lines have left the buffer.
        self._carried = 0  # How many will have, once the latest write has landed.
        self._lock = asyncio.Lock()
        self._writes: set[asyncio.Task[None]] = set()
        self._closed = False

    @property
    def open(self) -> bool:
        return not self._closed and self.session.running

    @property
    def busy(self) -> bool:
        return bool(self._writes)

    @property
    def buffering(self) -> bool:
        return bool(self._buffer) and self.open

    @property
    def flushable(self) -> bool:
        return self._flushable_upto > self._written

    @property
    def _flushable_upto(self) -> int:
        """While a write is under way, the sequences after the buffered chunks that it carries are spoken for."""
        return self._carried if self._writes else self._written + len(self._buffer)

    def push(self, line: Line) -> None:
        """Buffer a chunk. Readers see it once it is durable."""
        if self.open:
            self._buffer.append(line)
            if used := stream_log.usage_in(line.body):
                self.usage += used
            self._flusher.add(self)

    @property
    def replying(self) -> bool:
        """Whether the stream, with what is buffered, ends in deltas of a reply that is not stored."""
        return self.session.id in self.progress.unfinished

    @property
    def progress(self) -> Progress:
        """The session's, counting chunks that are still buffered."""
        return stream_log.number(self.session, self._buffer).progress

    def to_flush(self) -> tuple[Batch, int]:
        upto = self._flushable_upto
        return stream_log.number(self.session, self._buffer[: upto - self._written]), upto

    def flushed(self, batch: Batch, upto: int) -> None:
        if upto > self._written and self.open:  # Otherwise a commit has overtaken the flush.
            self.session.head, self.session.progress = batch.last, batch.progress
            self._stored(batch, upto)

    def _stored(self, batch: Batch, upto: int) -> None:
        del self._buffer[: upto - self._written]
        self._written = upto
        self._feed.publish(self._run_id, batch.first, batch.lines)

    async def commit(self, commit: Commit) -> None:
        version = self.session.version
        try:
            await self._write(partial(bind_commit, self.session, commit, self._limits))
        finally:
            if self.session.version != version:  # It landed, even if the caller was cancelled meanwhile.
                self.ending = commit.ending
                for used in filter(None, (stream_log.usage_in(line.body) for line in commit.lines)):
                    self.usage += used

    async def stage(
        self, call_id: str, staged: Staged, lines: Sequence[Line] = (), *, through: Executor | None = None
    ) -> None:
        """Stage a mark or a result. `through` is a tool's transaction, which gets a single attempt."""
        await self._write(
            lambda buffered: bind_stage(self.session, call_id, staged, self._limits, [*buffered, *lines]),
            through,
        )

    async def _write(self, bind: Callable[[Sequence[Line]], Write], through: Executor | None = None) -> None:
        task = asyncio.get_running_loop().create_task(self._write_in_turn(bind, through))
        self._writes.add(task)
        try:
            await uninterrupted(task)
        finally:
            self._writes.discard(task)
            if self._buffer:
                self._flusher.add(self)

    async def _write_in_turn(self, bind: Callable[[Sequence[Line]], Write], through: Executor | None) -> None:
        async with self._lock:
            if not self.open:
                raise RunSupersededError(f"The run of session '{self.session.id}' has ended here.")
            write = bind(self._buffer)
            self._carried = self._written + len(self._buffer)
            await (self._send_once(write, through) if through else self._send(write))
            self._stored(write.batch, self._carried)

    async def _send(self, write: Write) -> None:
        """Wait out an outage, however long. Give up only if a database that answers keeps refusing."""
        delay = 0.02
        while True:
            try:
                return await send(self._db, write)
            except (CommitNotAppliedError, CommitOutcomeUnknownError):
                if write.unsettled is None and write.refusals >= _MAX_REFUSALS:
                    raise
            await asyncio.sleep(delay)
            delay = min(2 * delay, 1.0)

    async def _send_once(self, write: Write, through: Executor) -> None:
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
