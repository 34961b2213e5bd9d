"""Waking those who wait on a run. One query serves all of a process's waiters, and none holds a connection.

A run in this process tells its waiters directly. Runs elsewhere are polled: that needs no NOTIFY, which
serialises commits and does not pass a transaction pooler.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

from helix_dbos.errors import HelixError, NotFoundError, StreamDropError, StreamTruncatedError, TransportError
from helix_dbos.results import RunResult
from helix_dbos.runtime.tasks import through_outages, wait_for_event
from helix_dbos.store import stream_log
from helix_dbos.store.database import Database
from helix_dbos.store.stream_log import ChunkPage

_STREAM_POLL_SECONDS = 0.02
_LIVELY_SECONDS = 1
"""A stream is read at every poll until it has been silent for this long."""
_QUIET_POLL_SECONDS = 0.05
_QUIET_PER_POLL = 100
"""How many of the other waiters one poll checks. They take turns, so a poll's cost has a bound."""
_INBOX_BYTES = 256_000


class Watch:
    """One waiter. With a cursor it gets the chunks after it; without, it only learns that the run ended."""

    def __init__(self, db: Database, run_id: str, cursor: int | None, *, at_head: bool = False) -> None:
        self.run_id = run_id
        self.tail = cursor
        self.result: RunResult | None = None
        self._db = db
        self._inbox: list[str] = []
        self._inbox_bytes = 0
        self._end: int | None = None
        self._error: HelixError | None = None
        self._behind = (
            cursor is not None and not at_head
        )  # The reader then reads for itself, at its own pace.
        self._changed = asyncio.Event()

    @property
    def waiting(self) -> bool:
        return not self._behind and self._end is None and self._error is None

    def offer(self, first: int, lines: Sequence[str]) -> None:
        """Take stored chunks if they come next and there is room."""
        if self.tail is None or first + len(lines) - 1 <= self.tail:
            return
        if first > self.tail + 1 or self._inbox_bytes > _INBOX_BYTES:
            self._behind = True
        else:
            for line in islice(lines, self.tail + 1 - first, None):
                if self._inbox_bytes > _INBOX_BYTES:
                    self._behind = True
                    break
                self._inbox.append(line)
                self._inbox_bytes += len(line)
                self.tail += 1
        self._changed.set()

    def learn(self, page: ChunkPage, asked: int | None) -> None:
        """Take what a read after cursor `asked` found."""
        last = page.head if page.end is None else page.end
        if not page.exists:
            self.fail(NotFoundError("The session was deleted."))
        elif asked is not None and asked == self.tail and asked < min(page.floor, last):
            self.fail(truncated(asked, page.floor))
        else:
            self.offer(page.first, page.lines)
            self.reach(last, ended=page.end is not None)

    def reach(self, last: int, *, ended: bool) -> None:
        """Note that the stream goes up to `last`."""
        if ended:
            self._end = last
        if self.tail is not None and self.tail < last:
            self._behind = True
        if ended or self._behind:
            self._changed.set()

    def fail(self, error: HelixError) -> None:
        self._error = error
        self._changed.set()

    async def next(self) -> tuple[int, list[str]] | None:
        """The first sequence and the lines of the next chunks, or `None` once the run has ended."""
        while not self._inbox:
            if self._end is not None and (self.tail is None or self.tail >= self._end):
                return None
            if self._error is not None:
                raise self._error
            if self._behind:
                self._behind, asked = False, self.tail
                [page] = await through_outages(partial(self._read, asked))
                self.learn(page, asked)
            else:
                await wait_for_event(self._changed, None)
        lines, self._inbox, self._inbox_bytes = self._inbox, [], 0
        return (self.tail or 0) - len(lines) + 1, lines

    async def _read(self, after: int | None) -> list[ChunkPage]:
        if self._error is not None:
            raise self._error
        return await stream_log.read(self._db, [(self.run_id, after)])


def truncated(cursor: int, floor: int) -> StreamTruncatedError:
    return StreamTruncatedError(
        f"Chunks up to {floor} have expired, so the stream cannot go on from {cursor}. "
        "Take a snapshot and follow from its stream sequence.",
        floor=floor,
    )


class Feed:
    """All of a process's watches."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._watches: dict[str, set[Watch]] = {}
        self._local: Counter[str] = Counter()
        self._heads: dict[str, int] = {}  # Of the runs that are here.
        self._elsewhere: dict[Watch, None] = {}  # Those whose runs are not here, in the order of their turns.
        self._lively_until: dict[Watch, float] = {}
        self._wake = asyncio.Event()
        self._closed = False

    @contextmanager
    def watch(self, run_id: str, cursor: int | None = None) -> Iterator[Watch]:
        watch = Watch(self._db, run_id, cursor, at_head=self.is_head(run_id, cursor))
        self._watches.setdefault(run_id, set()).add(watch)
        if self._closed:
            self.close()
        elif run_id not in self._local:
            self._poll_for(watch)
        try:
            yield watch
        finally:
            self._stop_polling_for(watch)
            self._watches[run_id].discard(watch)
            if not self._watches[run_id]:
                del self._watches[run_id]

    def is_head(self, run_id: str, cursor: int | None) -> bool:
        """Whether this process writes the run, and has stored no chunk after the cursor."""
        return cursor is not None and self._heads.get(run_id) == cursor

    def arrive(self, run_id: str, head: int) -> None:
        """A run, whose stream is at `head`, is now being written by this process."""
        self._local[run_id] += 1
        self._heads[run_id] = head
        for watch in self._watches.get(run_id, ()):
            self._stop_polling_for(watch)
            watch.reach(head, ended=False)

    def publish(self, run_id: str, first: int, lines: Sequence[str]) -> None:
        """Hand on chunks that are already durable."""
        if run_id in self._heads:
            self._heads[run_id] = max(self._heads[run_id], first + len(lines) - 1)
        for watch in self._watches.get(run_id, ()):
            watch.offer(first, lines)

    def leave(self, run_id: str, head: int, result: RunResult | None) -> None:
        """This process has stopped writing a run: it ended with `result`, or someone else will go on."""
        self._local[run_id] -= 1
        self._heads.pop(run_id, None)
        if not self._local[run_id]:
            del self._local[run_id]
        for watch in self._watches.get(run_id, ()):
            watch.result = result
            watch.reach(head, ended=result is not None)
            if result is None and run_id not in self._local:
                self._poll_for(watch)

    def _poll_for(self, watch: Watch) -> None:
        self._elsewhere[watch] = None
        self._liven(watch)
        self._wake.set()

    def _liven(self, watch: Watch) -> None:
        if watch.tail is not None and watch in self._elsewhere:
            self._lively_until[watch] = time.monotonic() + _LIVELY_SECONDS

    def _stop_polling_for(self, watch: Watch) -> None:
        self._elsewhere.pop(watch, None)
        self._lively_until.pop(watch, None)

    async def poll(self) -> None:
        """Serve the watches of runs that are elsewhere, for ever."""
        quiet_at = 0.0
        while True:
            if not self._elsewhere:
                await wait_for_event(self._wake, None)
            now = time.monotonic()
            self._lively_until = {watch: until for watch, until in self._lively_until.items() if until > now}
            due = list(self._lively_until)
            try:
                if now >= quiet_at:
                    quiet_at = now + _QUIET_POLL_SECONDS
                    due += await self._quiet_with_news()
                await self._read([watch for watch in due if watch.waiting])
            except TransportError:
                await asyncio.sleep(0.25)
            await asyncio.sleep(_STREAM_POLL_SECONDS if self._lively_until else _QUIET_POLL_SECONDS)

    async def _quiet_with_news(self) -> list[Watch]:
        quiet = (watch for watch in self._elsewhere if watch not in self._lively_until)
        turn = list(islice(quiet, _QUIET_PER_POLL))
        for watch in turn:
            self._elsewhere[watch] = self._elsewhere.pop(watch)
        if not (asked := [watch for watch in turn if watch.waiting]):
            return []
        try:
            found = await stream_log.news(self._db, [(watch.run_id, watch.tail) for watch in asked])
        except TransportError:
            raise
        except HelixError:  # Reading tells each of them what is wrong.
            return asked
        return [asked[index] for index in found]

    async def _read(self, watches: list[Watch]) -> None:
        wanted = list(dict.fromkeys((watch.run_id, watch.tail) for watch in watches))
        asked = [watch.tail for watch in watches]
        try:
            found = dict(zip(wanted, await stream_log.read(self._db, wanted) if wanted else (), strict=True))
        except TransportError:
            raise
        except HelixError as error:
            for watch in watches:
                # A reader finds out for itself whether the fault is in its own stream.
                watch.fail(error) if watch.tail is None else watch.reach(watch.tail + 1, ended=False)
        else:
            for watch, after in zip(watches, asked, strict=True):
                watch.learn(page := found[watch.run_id, after], after)
                if page.lines:
                    self._liven(watch)

    def close(self) -> None:
        self._closed = True
        for group in self._watches.values():
            for watch in group:
                watch.fail(StreamDropError("This process is shutting down. The run goes on; attach again."))
