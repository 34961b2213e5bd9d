"""The queries behind the inspector."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal

from helix_dbos.errors import CorruptRowError, HelixError, no_session
from helix_dbos.limits import Usage
from helix_dbos.messages import Message
from helix_dbos.session.codec import from_jsonb, moment
from helix_dbos.session.formats import check_row_format, decoding, usage_from
from helix_dbos.session.model import Question
from helix_dbos.store import rows
from helix_dbos.store.database import Database, query
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import Json, JsonObject, loads

SQL = load_queries("inspection")

_COMMITS_PER_PAGE = 60
_MESSAGES_PER_PAGE = 40
_HANDOFFS = 20
_RECENT_MESSAGES = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class Standing:
    """What a session's summary leaves out. `stamp` changes with its timeline, its state and its questions."""

    stamp: str
    version: int
    delegated: bool
    companion: str | None
    stopping: bool
    forked: bool
    source_id: str | None
    """The session that it was forked from, unless that has been deleted."""
    handoffs: list[str]
    """The agents that it was last handed to, oldest first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Compaction:
    """The summary stands for the first `base` messages, and results are left out up to `cleared`."""

    base: int
    cleared: int
    summary: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Committed:
    """A checkpoint, with the messages that it added. `missing` counts those that cannot be read."""

    id: str
    version: int
    kind: str
    message_count: int
    changes: list[JsonObject]
    compaction: Compaction | None
    messages: list[Message]
    missing: int


@dataclass(frozen=True, slots=True, kw_only=True)
class RunSpan:
    """A run, and the versions between which it lies. Until it ends, it has no `status`."""

    run_id: str
    entry: str
    status: str | None
    usage: Usage
    takeovers: int
    start_version: int
    end_version: int | None
    started_at: datetime
    ended_at: datetime | None
    output: Json
    error: HelixError | None


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryPage:
    """The commits after the checkpoint `floor_id`, which is `None` if they are the session's first."""

    floor_id: str | None
    floor_version: int
    commits: list[Committed]
    runs: list[RunSpan]


@dataclass(frozen=True, slots=True)
class Asked:
    """A question. Once it is `settled`, its step is over, whether or not it was answered."""

    question: Question
    settled: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Background:
    """Who owns a session, and its latest messages."""

    session_id: str
    agent: str
    tenant_id: str | None
    user_id: str | None
    has_mail: bool
    messages: list[Message]


@dataclass(frozen=True, slots=True, kw_only=True)
class RunCount:
    """The runs of one time slot, status and error code. `rows_read` also counts those that were filtered out."""

    slot: int
    status: str
    code: str | None
    runs: int
    rows_read: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Backlog:
    agent: str
    status: str
    runs: int
    oldest: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class Spent:
    """The total of an `agent` or, where that is `None`, of a tenant. `cost` leaves out the `unpriced` requests."""

    tenant_id: str | None
    agent: str | None
    requests: int
    cost: Decimal
    unpriced: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Sent:
    """What became of a message. It has no `fate` if it never came, and no `mail_id` if it was never posted."""

    fate: Literal["delivered", "waiting", "withdrawn"] | None = None
    mail_id: str | None = None


async def sent(db: Database, session_id: str, key: str) -> Sent:
    found = await query(db, "look for the message", SQL["sent"], id=session_id, key=key)
    return Sent(**found[0]._asdict()) if found else Sent()


async def standing(db: Database, session_id: str) -> Standing:
    if not (found := await query(db, "read the session", SQL["standing"], id=session_id, handoffs=_HANDOFFS)):
        raise no_session(session_id)
    return Standing(**found[0]._asdict() | {"handoffs": found[0].handoffs[::-1]})


async def history_page(db: Database, session_id: str, *, through: int, after: str | None) -> HistoryPage:
    """The last page of the commits up to a version. It stops early at the checkpoint `after`."""
    sizes = {"commits": _COMMITS_PER_PAGE, "messages": _MESSAGES_PER_PAGE}
    named = {"id": session_id, "through": through, "after": after or "", **sizes}
    if not (found := await query(db, "read the history", SQL["history_page"], **named)):
        raise no_session(session_id)
    [row] = found
    with decoding(f"The history of session '{session_id}'"):
        messages, commits, position = _readable(session_id, row.messages), [], row.first_position
        for checkpoint in loads(row.checkpoints or "[]"):
            added = [messages.get(place) for place in range(position, checkpoint["message_count"])]
            commits.append(_committed(checkpoint, added))
            position = checkpoint["message_count"]
        runs = [_run_span(run) for run in loads(row.runs or "[]")]
    return HistoryPage(floor_id=row.floor_id, floor_version=row.after_version, commits=commits, runs=runs)


def _readable(session_id: str, stored: str | None) -> dict[int, Message]:
    """Messages by position. A damaged one is left out, so that an operator can still read the rest."""
    messages = {}
    for row in loads(stored or "[]"):
        with suppress(CorruptRowError):
            messages[row["position"]] = rows.stored_message(session_id, row)
    return messages


def _committed(row: JsonObject, added: list[Message | None]) -> Committed:
    check_row_format(row["format"])
    return Committed(
        id=row["id"],
        version=row["version"],
        kind=row["kind"],
        message_count=row["message_count"],
        changes=from_jsonb(row["changes"] or "[]"),
        compaction=row["compaction"] and _compaction(**row["compaction"]),
        messages=list(filter(None, added)),
        missing=added.count(None),
    )


def _compaction(base: int, cleared: int, body: JsonObject) -> Compaction:
    return Compaction(base=base, cleared=cleared, summary=body["summary"])


def _run_span(row: JsonObject) -> RunSpan:
    check_row_format(row["format"])
    output, error = rows.output_and_error(row["outcome"])
    return RunSpan(
        run_id=row["id"],
        entry=row["entry"],
        status=row["status"],
        usage=usage_from(row["usage"], row["more_usage"]),
        takeovers=max(row["claims"] - 1, 0),
        start_version=row["start_version"],
        end_version=row["end_version"],
        started_at=moment(row["started_at"]),
        ended_at=row["ended_at"] and moment(row["ended_at"]),
        output=output,
        error=error,
    )


async def latest_compaction(db: Database, session_id: str) -> Compaction | None:
    for row in await query(db, "read the summary", SQL["latest_summary"], id=session_id):
        with decoding("The summary"):
            return _compaction(row.base, row.cleared, loads(row.body))
    return None


async def questions(db: Database, session_id: str, call_ids: Collection[str]) -> list[Asked]:
    """The questions that have these ids, or that the sub-agents of these calls have asked."""
    if not call_ids:
        return []
    found = await query(db, "read the calls", SQL["questions"], id=session_id, calls=list(call_ids))
    with decoding("A pending call"):
        return [Asked(rows.question(loads(row.question)), row.settled) for row in found]


async def backgrounds(db: Database, session_ids: Collection[str]) -> list[Background]:
    named = {"ids": list(session_ids), "recent": _RECENT_MESSAGES}
    return [
        Background(
            session_id=row.id,
            agent=row.agent,
            tenant_id=row.tenant_id,
            user_id=row.user_id,
            has_mail=row.has_mail,
            messages=list(_readable(row.id, row.messages).values()),
        )
        for row in await query(db, "read the sessions", SQL["backgrounds"], **named)
    ]


async def run_counts(
    db: Database, *, since: datetime, slot: timedelta, tenant_id: str | None, most: int
) -> list[RunCount]:
    """Count the newest `most` runs since a time, of all tenants, and keep those of one if it is given."""
    first_id = f"{int(since.timestamp() * 1000):012x}".ljust(32, "0")
    named = {"first_id": first_id, "since": since, "seconds": slot.total_seconds(), "tenant_id": tenant_id}
    found = await query(db, "count the runs", SQL["runs_by_time"], **named, most=most)
    return [RunCount(**row._asdict()) for row in found]


async def backlog(db: Database, *, tenant_id: str | None, most: int) -> list[Backlog]:
    """Count the sessions that are queued, active or paused, up to `most` of each status."""
    found = await query(db, "count the backlog", SQL["backlog"], tenant_id=tenant_id, most=most)
    return [Backlog(**row._asdict() | {"oldest": moment(row.oldest)}) for row in found]


async def spend(db: Database, *, since: datetime, tenant_id: str | None, most: int) -> list[Spent]:
    """Add up at most `most` rows of the ledger. The largest totals come first."""
    found = await query(db, "read the ledger", SQL["spend"], since=since, tenant_id=tenant_id, most=most)
    return [Spent(**row._asdict()) for row in found]
