"""A whole session as one ordered account, for `helix-dbos show`. The page reads it in parts: see `session.py`."""

from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import datetime
from functools import partial

from helix_dbos.errors import CorruptRowError, HistoryIncompleteError
from helix_dbos.messages import APPENDED, Message
from helix_dbos.paging import read_all
from helix_dbos.results import Checkpoint, RunInfo, Snapshot
from helix_dbos.runtime.service import Service
from helix_dbos.server.inspector.records import record
from helix_dbos.values.json import JsonObject


async def read_session(service: Service, session_id: str) -> JsonObject:
    """All that is known of a session, with its timeline.

    A damaged history is reported as `problem`, beside what can still be read.
    """
    info = await service.lists.session(session_id)
    snapshot: Snapshot | None = None
    checkpoints, problem = [], None
    try:
        snapshot = await service.reads.stored_snapshot(session_id)
        checkpoints = await read_all(partial(service.lists.checkpoints, session_id))
    except (HistoryIncompleteError, CorruptRowError) as error:
        problem = error
    runs = await read_all(partial(service.lists.runs, session_id))
    entries = list(timeline(runs, checkpoints, [*snapshot.messages, *snapshot.staged] if snapshot else []))
    latest_start = runs[-1].start_sequence if runs else 0
    return {
        "session": record(info),
        "status": snapshot.status if snapshot else info.status,
        "state": snapshot.state if snapshot else {},
        "streamSequence": snapshot.stream_sequence if snapshot else latest_start,
        "pending": record(await read_all(partial(service.lists.pending, id=session_id))),
        "children": record(await read_all(partial(service.lists.sessions, parent=session_id))),
        "timeline": entries,
        "earlier": 0,
        "problem": record(problem),
    }


def timeline(
    runs: list[RunInfo], checkpoints: list[Checkpoint], messages: list[Message]
) -> Iterator[JsonObject]:
    """Each run's start, its messages and checkpoints in the order of their commits, and its end."""
    entries = _MessageEntries(messages)
    if not runs:  # A timer has created the session, and is not due yet.
        yield from entries.through(checkpoints, None)
        return
    known = {run.run_id for run in runs}
    by_run: dict[str, list[Checkpoint]] = defaultdict(list)
    for checkpoint in checkpoints:
        # A fork begins with the checkpoints of its source, whose runs it does not have.
        by_run[checkpoint.run_id if checkpoint.run_id in known else runs[0].run_id].append(checkpoint)
    for number, run in enumerate(runs, 1):
        facts = {"number": number, "runId": run.run_id}
        start = {"entry": run.entry, "startedAt": record(run.started_at), "takeovers": run.takeovers}
        yield {"type": "run_started", **facts, **start}
        yield from entries.through(by_run[run.run_id], run.started_at)
        if run is runs[-1]:
            yield from entries.up_to(len(messages), run.started_at)
        if run.ended_at is not None:
            seconds = (run.ended_at - run.started_at).total_seconds()
            yield {"type": "run_ended", **facts, **record(run), "seconds": seconds}


class _MessageEntries:
    """Yields a history's messages as timeline entries, in order, with the seconds that each reply or result took."""

    def __init__(self, messages: list[Message]) -> None:
        self._left = deque(enumerate(messages))
        self._latest_reply_at: datetime | None = None
        self._latest_message_at: datetime | None = None

    def through(self, checkpoints: list[Checkpoint], run_began: datetime | None) -> Iterator[JsonObject]:
        for checkpoint in checkpoints:
            yield from self.up_to(checkpoint.message_count, run_began)
            yield {"type": "checkpoint", **record(checkpoint)}

    def up_to(self, count: int, run_began: datetime | None) -> Iterator[JsonObject]:
        while self._left and self._left[0][0] < count:
            _, message = self._left.popleft()
            # A step's calls all run from its reply, and the next reply waits for the slowest.
            before = self._latest_reply_at if message.role == "tool" else self._latest_message_at
            since = max(filter(None, (before, run_began)), default=message.created_at)
            timed = (
                message.role != "user" and APPENDED not in message.metadata and message.created_at >= since
            )
            seconds = (message.created_at - since).total_seconds() if timed else None
            yield {"type": "message", **record(message), "seconds": seconds}
            self._latest_message_at = max(filter(None, (self._latest_message_at, message.created_at)))
            if message.role == "assistant":
                self._latest_reply_at = message.created_at
