"""The durable stream: flushing chunks in batches, and reading them by cursor."""

from collections.abc import Sequence
from dataclasses import dataclass

from helix_dbos.session.formats import check_row_format, decoding
from helix_dbos.session.model import Session
from helix_dbos.session.stream import Batch
from helix_dbos.store.database import Database, Row, query
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import dumps

SQL = load_queries("stream_log")


async def flush(
    db: Database, owner: str, batches: Sequence[tuple[Session, Batch]], *, publish: bool
) -> set[int]:
    """Store many sessions' chunks in one commit. Returns the keys of the sessions whose chunks were stored.

    A session is passed over if it is locked, or if `owner` has lost its run.
    `publish` also writes each session's row, which is where the first release looks for the stream's head.
    """
    text = "\x1e".join(
        f"{session.key}\x1f{session.run_id}\x1f{session.epoch}\x1f{batch.first}"
        f"\x1f{batch.progress.column}\x1f{batch.text}\x1f{batch.progress is not session.progress:d}"
        for session, batch in batches
    )
    runs = "{" + ",".join(session.run_id for session, _ in batches) + "}"
    named = {"owner": owner, "runs": runs, "batches": text, "publish": publish}
    [row] = await query(db, "store stream chunks", SQL["flush"], **named)
    return {int(key) for key in row.stored.split()}


@dataclass(frozen=True, slots=True, kw_only=True)
class ChunkPage:
    """What a read found. `end` is set once the run has ended; `lines` begin at `first`."""

    exists: bool
    end: int | None
    head: int
    floor: int
    first: int
    lines: Sequence[str]


async def read(db: Database, wanted: Sequence[tuple[str, int | None]]) -> list[ChunkPage]:
    """For each run id and cursor, a page of the chunks after it. With no cursor, just the status."""
    return [_page(row) for row in await query(db, "read a stream", SQL["read"], wanted=_request(wanted))]


async def news(db: Database, wanted: Sequence[tuple[str, int | None]]) -> list[int]:
    """The indexes in `wanted` for which `read` would find something. This costs far less than reading them."""
    return [row.number - 1 for row in await query(db, "read a stream", SQL["news"], wanted=_request(wanted))]


def _request(wanted: Sequence[tuple[str, int | None]]) -> str:
    return dumps([{"run": run_id, "after": after} for run_id, after in wanted]).decode()


def _page(row: Row) -> ChunkPage:
    with decoding("A stream's chunks"):
        check_row_format(row.format or 0)
    return ChunkPage(
        exists=row.found,
        end=row.end_sequence,
        head=row.head or 0,
        floor=row.floor or 0,
        first=row.first or 0,
        lines=row.body.split("\n") if row.body else (),
    )
