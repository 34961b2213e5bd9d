"""The durable stream: numbering chunks, flushing them in batches, and reading them by cursor."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from helix_dbos.limits import Usage
from helix_dbos.session.codec import check_format, decoding
from helix_dbos.session.model import Progress, Session
from helix_dbos.store.database import Database, query
from helix_dbos.values.json import Json, JsonObject, dumps

_DELTAS = ("text_delta", "thinking")
_COUNTED = ("reply_committed", "subagent_end")

_READ = """
SELECT r.id IS NOT NULL, r.end_sequence, s.stream_head, s.stream_floor, c.first, c.format, c.body
FROM ROWS FROM (json_to_recordset(%(wanted)s::json) AS (run uuid, after bigint)) WITH ORDINALITY w
LEFT JOIN LATERAL (SELECT * FROM {schema}.agent_runs WHERE id = w.run LIMIT 1) r ON true
LEFT JOIN LATERAL (SELECT * FROM {schema}.agent_sessions WHERE key = r.session LIMIT 1) s ON true
LEFT JOIN LATERAL (
    SELECT min(first_sequence) AS first, max(format) AS format,
        string_agg(body, E'\\n' ORDER BY last_sequence) AS body
    FROM (
        SELECT *, sum(octet_length(body)) OVER (ORDER BY last_sequence) - octet_length(body) AS before
        FROM {schema}.agent_chunks
        WHERE session = s.key AND last_sequence > w.after
            AND last_sequence <= coalesce(r.end_sequence, s.stream_head)
        ORDER BY last_sequence LIMIT 200
    ) batch WHERE before < 500000
) c ON true
ORDER BY w.ordinality
"""


@dataclass(slots=True)  # Not frozen: there is one for each token, and that would double its cost.
class Line:
    """A chunk that has no sequence yet. A session's own chunks are stored without `agentId` and `agentType`."""

    body: JsonObject
    source: tuple[str, int] | None = None
    """For a child's chunk: the delegated call, and the chunk's sequence in the child's stream."""


def line(kind: str, step: int, **fields: Json) -> Line:
    """Stamp one of a session's own chunks."""
    return Line({"type": kind, "step": step, "timestamp": time.time_ns() // 1_000_000, **fields})


def usage_in(body: JsonObject) -> Usage | None:
    """The usage that a chunk adds to its run, if any."""
    return Usage.from_json(body["usage"]) if body["type"] in _COUNTED and "usage" in body else None


@dataclass(slots=True)
class Batch:
    """Numbered chunks, each as a line of JSON, and the progress once they are stored."""

    first: int
    lines: Sequence[str]
    progress: Progress

    @property
    def last(self) -> int:
        return self.first + len(self.lines) - 1

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


def number(session: Session, lines: Sequence[Line]) -> Batch:
    """Give chunks the sequences after the session's head. The same chunks always get the same numbers."""
    progress = session.progress
    # More of a reply moves no counter.
    if session.id in progress.unfinished and all(map(_is_own_delta, lines)):
        return Batch(session.head + 1, [dumps(item.body).decode() for item in lines], progress)
    usage, unfinished, cursors = progress.usage, dict(progress.unfinished), dict(progress.cursors)
    texts = []
    for before, item in enumerate(lines, session.head):
        body = item.body
        agent = body.get("agentId", session.id)
        if body["type"] in _DELTAS:
            unfinished.setdefault(agent, before)
        elif body["type"] == "rewound":
            body = {"atSequence": unfinished.pop(agent, before), **body}
        elif body["type"] == "reply_committed":
            unfinished.pop(agent, None)
        if used := usage_in(body):
            usage += used
        if item.source:
            cursors[item.source[0]] = item.source[1]
        texts.append(dumps(body).decode())
    moved = Progress(progress.step, progress.turn_steps, progress.forced, usage, unfinished, cursors)
    return Batch(session.head + 1, texts, moved)


def _is_own_delta(item: Line) -> bool:
    return item.source is None and item.body["type"] in _DELTAS


async def flush(db: Database, owner: str, batches: Sequence[tuple[Session, Batch]]) -> set[int]:
    """Store many sessions' chunks in one commit. Returns the keys of those not locked or taken away."""
    text = "\x1e".join(
        f"{session.key}\x1f{session.run_id}\x1f{session.epoch}\x1f{batch.first}"
        f"\x1f{batch.progress.text}\x1f{batch.text}"
        for session, batch in batches
    )
    statement = "SELECT {schema}.agent_flush_v1(%(owner)s, %(batches)s)"
    [(stored,)] = await query(db, "store stream chunks", statement, owner=owner, batches=text)
    return {int(key) for key in stored.split()}


@dataclass(frozen=True, slots=True)
class Stretch:
    """What a read found. `end` is set once the run has ended; `lines` begin at `first`."""

    exists: bool
    end: int | None
    head: int
    floor: int
    first: int
    lines: Sequence[str]


async def read(db: Database, wanted: Sequence[tuple[str, int | None]]) -> list[Stretch]:
    """For each run id and cursor, a bounded stretch of the chunks after it. With no cursor, just the status."""
    request = dumps([{"run": run_id, "after": after} for run_id, after in wanted]).decode()
    stretches = []
    for exists, end, head, floor, first, layout, body in await query(
        db, "read a stream", _READ, wanted=request
    ):
        with decoding("A stream's chunks"):
            check_format(layout or 0)
        stretches.append(
            Stretch(exists, end, head or 0, floor or 0, first or 0, body.split("\n") if body else ())
        )
    return stretches
