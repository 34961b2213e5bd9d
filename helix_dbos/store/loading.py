"""Reading a session, with a window of its history, in one statement."""

import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal, TypeAlias

from helix_dbos.errors import CorruptRowError, HelixError, HistoryIncompleteError, no_session
from helix_dbos.limits import Usage
from helix_dbos.messages import Message
from helix_dbos.session.checkpoints import StoredCheckpoint, fold_changes
from helix_dbos.session.codec import from_jsonb, message_from
from helix_dbos.session.compacted import NOT_COMPACTED, Compacted
from helix_dbos.session.entry import Entry
from helix_dbos.session.formats import (
    NewerSessionError,
    check_row_format,
    check_session_format,
    decoding,
    keyed_progress,
    usage_after,
)
from helix_dbos.session.ids import digest
from helix_dbos.session.model import Progress, Question, Session, Stop
from helix_dbos.session.stream import NewChunk
from helix_dbos.session.turns import RunEnding
from helix_dbos.session.window import Fact, FactKind, Window
from helix_dbos.store import rows
from helix_dbos.store.database import Queryable, Row, query
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import Json, JsonObject, loads

SQL = load_queries("loading")

Extent: TypeAlias = Literal["all", "tail", "page", "turn", "none"]
"""How much of a history to load.

`tail` is the messages that no summary stands for, `page` is the last few turns, and `turn` is the current turn.
"""

FOR_A_RUN: Extent = "tail"


@dataclass(frozen=True, slots=True)
class KeyedRun:
    """The run that an idempotency key began."""

    run_id: str
    start_sequence: int
    fingerprint: str


@dataclass(frozen=True, slots=True)
class Loaded:
    """A session, and the facts about it that no commit needs."""

    session: Session
    committed_head: int
    """The stream's head at the last commit."""
    output: Json
    error: HelixError | None
    repeated: KeyedRun | None
    """The run that has the idempotency key asked about."""


@dataclass(frozen=True, slots=True)
class Revision:
    """`tag` changes with a session's history, its status and the mail that waits, but not with its timers."""

    tag: str
    stopping: bool


async def load(
    db: Queryable,
    session_id: str,
    window: Extent,
    *,
    idempotency_key: str | None = None,
    metadata: bool = False,
    since: str | None = None,
    turns: int = 1,
) -> Loaded | None:
    """Read a session, or return `None` if there is none. A window with a gap or a bad row is refused.

    Its `metadata` is read only if asked for: a run has no use for it, and it may be large.
    A window of a `turn` goes back to the user's message `since`, if there is such a message.
    A window of a `page` has this many `turns`.
    """
    named = {"id": session_id, "window": window, "idempotency_key": idempotency_key, "metadata": metadata}
    extent = {"since": since, "turns": turns}
    if not (found := await query(db, "read the session", SQL["session"], **named, **extent)):
        return None
    [row] = found
    check_session_format(session_id, row.format)
    with decoding(f"Session '{session_id}'"):
        details = loads(row.details)
        session = _session(session_id, row, details)
        output, error = rows.output_and_error(details["outcome"])
    session.history = Window(
        session_id,
        _messages(session_id, row),
        base=row.base,
        indexed=bool(row.indexed),
        handoffs_before=(row.handoffs or "").split(),
    )
    repeated = details["repeated"] and KeyedRun(**details["repeated"])
    return Loaded(session, row.committed_head, output, error, repeated)


async def load_existing(db: Queryable, session_id: str, window: Extent, *, metadata: bool = False) -> Loaded:
    """Like `load`, but a missing session is a `NotFoundError`."""
    if (loaded := await load(db, session_id, window, metadata=metadata)) is None:
        raise no_session(session_id)
    return loaded


async def load_or_salvage(
    db: Queryable, session_id: str, window: Extent
) -> tuple[Session, HelixError | None]:
    """Load a session, and return it with `None`.

    If it is damaged, return just enough of it to end its run, with the error that says what is damaged.
    """
    try:
        return await _with_whole_usage(db, await load_existing(db, session_id, window)), None
    except NewerSessionError:
        raise
    except (HistoryIncompleteError, CorruptRowError) as damage:
        reason = damage
    with suppress(CorruptRowError):
        return (await load_existing(db, session_id, "none")).session, reason
    if not (found := await query(db, "read the session", SQL["damaged_session"], id=session_id)):
        raise no_session(session_id)
    [row] = found
    session, now = _bare_session(session_id, row, row.stop), datetime.now(UTC)
    for call_id in row.unanswered:
        session.questions[call_id] = Question(
            call_id=call_id, kind="client", tool_name="", arguments={}, created_at=now
        )
    return session, reason


async def _with_whole_usage(db: Queryable, loaded: Loaded) -> Session:
    """Restore the run's full usage, including its cost, from the chunks that were stored after the last commit.

    Storing a chunk, such as a child's, updates only the four basic counts in the `progress` column.
    """
    session, counted = loaded.session, loaded.session.progress.usage
    if session.head > loaded.committed_head and counted.requests and counted.cost is None:
        named = {"key": session.key, "committed_head": loaded.committed_head, "head": session.head}
        for row in await query(db, "read the run's usage", SQL["usage_since_commit"], **named):
            with decoding(f"The stream of session '{session.id}'"):
                since = sum(filter(None, (NewChunk(loads(line)).usage for line in row.lines)), Usage())
                whole = usage_after(row.more_progress and loads(row.more_progress), since, counted)
            session.progress = replace(session.progress, usage=whole)
    return session


def _bare_session(session_id: str, row: Row, stop: Json) -> Session:
    return Session(
        id=session_id,
        agent=row.agent,
        history=Window(session_id, base=row.message_count),
        key=row.key,
        status=row.status,
        version=row.version,
        run_id=row.run_id,
        epoch=row.epoch,
        owner=row.owner,
        head=row.stream_head,
        stop=Stop.from_column(stop),
    )


def _session(session_id: str, row: Row, details: JsonObject) -> Session:
    check_row_format(row.row_format)
    session = _bare_session(session_id, row, details["stop"])
    session.tenant_id, session.user_id = row.tenant_id, row.user_id
    session.parent, session.depth = row.parent, row.depth
    session.companion, session.delegated = row.companion, row.delegated
    session.context, session.metadata = from_jsonb(row.context), row.metadata and from_jsonb(row.metadata)
    session.progress = Progress.from_json(keyed_progress(details["progress"], details["more_progress"]))
    session.staged = {call["call_id"]: rows.staged_call(call) for call in details["staged"] or ()}
    session.inherited_writes = any(staged.writes for staged in session.staged.values())
    session.questions = {asked["call_id"]: rows.question(asked) for asked in details["questions"] or ()}
    session.mail_due = row.mail_due
    session.compacted = None if row.compacted else NOT_COMPACTED
    session.asked = set(details["asked"] or ())
    session.state = fold_changes(from_jsonb(row.state), row.changes.split("\n") if row.changes else [])
    session.state_lag = len(row.changes or "")
    session.size = len(row.state) + len(row.context) + len(row.metadata or "") + len(row.messages or "")
    return session


def _messages(session_id: str, row: Row) -> list[Message]:
    problem = f"The history of session '{session_id}' cannot be read whole"
    try:
        with decoding("It"):
            stored = loads(row.messages) if row.messages else []
        messages = [rows.stored_message(session_id, message) for message in stored]
    except CorruptRowError as error:
        raise HistoryIncompleteError(f"{problem}. {error}") from error
    count = row.base + len(stored)
    if count != row.message_count or (stored and stored[-1]["position"] != count - 1):
        raise HistoryIncompleteError(
            f"{problem}: {count} of its {row.message_count} messages are stored. Restore them."
        )
    return messages


async def earlier_page(db: Queryable, session_id: str, turns: int, before: int) -> Window:
    """This many turns before a position, and the message at that position."""
    found = await query(
        db, "read the history", SQL["earlier_page"], id=session_id, turns=turns, before=before
    )
    with decoding(f"The history of session '{session_id}'"):
        messages = [rows.stored_message(session_id, loads(row.message)) for row in found]
    return Window(session_id, messages, base=found[0].position if found else 0)


async def run_endings(db: Queryable, session_id: str, run_ids: Collection[str]) -> list[RunEnding]:
    found = await query(db, "read the runs", SQL["run_endings"], id=session_id, runs=list(run_ids))
    with decoding("A run"):
        check_row_format(max((row.format for row in found), default=0))
        return [
            RunEnding(row.id, row.status, *rows.output_and_error(row.outcome and loads(row.outcome)))
            for row in found
        ]


async def revision(db: Queryable, session_id: str) -> Revision:
    if not (found := await query(db, "read the session", SQL["revision"], id=session_id)):
        raise no_session(session_id)
    return Revision(digest([found[0].facts]), found[0].stopping)


async def unfinished_text(db: Queryable, session: Session) -> str:
    """The text that has been streamed of a reply which was never stored, as when its process died."""
    if (after := session.progress.unfinished.get(session.id)) is None:
        return ""
    found = await query(db, "read the reply so far", SQL["chunks_after"], key=session.key, after=after)
    lines = (line for row in found for line in row.body.split("\n")[max(after + 1 - row.first_sequence, 0) :])
    with decoding(f"The stream of session '{session.id}'"):
        own = [chunk for chunk in map(loads, lines) if chunk.get("agentId", session.id) == session.id]
        return "".join(chunk["delta"] for chunk in own if chunk["type"] == "text_delta")


async def keyed_session_id(db: Queryable, entry: Entry, secret: str) -> str:
    """The session that an entry's idempotency key names.

    Every release derives the same id, but so can a stranger who knows the key. If one has taken that id, the
    session gets another, which is derived with the store's secret.
    """
    public = entry.new_session_id()
    private = str(uuid.UUID(digest([secret, public])))
    named = {
        "agent": entry.agent,
        "tenant_id": entry.tenant_id,
        "user_id": entry.user_id,
        "key": entry.idempotency_key,
    }
    [row] = await query(db, "read the session", SQL["keyed_session"], public=public, private=private, **named)
    return private if row.private else public


async def find_facts(db: Queryable, session: Session, kind: FactKind, names: Collection[str]) -> set[str]:
    """Which of these are facts of the history. The index is asked only about what lies before the window."""
    history = session.history
    found = {name for name in names if Fact(kind, name) in history.facts}
    if history.base and (others := [name for name in names if name not in found]):
        named = {"key": session.key, "kind": kind, "names": others, "before": history.base}
        found.update(row.name for row in await query(db, "read the index", SQL["facts"], **named))
    return found


async def may_have_message(db: Queryable, session_id: str, message_ids: Collection[str]) -> bool:
    """Whether a user's message in the history, or any mail, has one of these ids. True if the index is out of date."""
    found = await query(db, "read the index", SQL["may_have_message"], id=session_id, names=list(message_ids))
    return any(row.found for row in found)


async def find_result(db: Queryable, session: Session, call_id: str) -> Message | None:
    """The tool message that answers a call, wherever in the history it is."""
    found = await query(db, "read the result", SQL["results_after_call"], key=session.key, call_id=call_id)
    results = (rows.stored_message(session.id, loads(row.message)) for row in found)
    return next((result for result in results if result.tool_result.tool_call_id == call_id), None)


async def latest_compaction(db: Queryable, key: int) -> Compacted:
    if not (found := await query(db, "read the summary", SQL["compaction"], key=key)):
        return NOT_COMPACTED
    [row] = found
    with decoding("The summary"):
        check_row_format(row.format)
        body = loads(row.body)
        return Compacted(
            base=row.base,
            cleared=row.cleared,
            start=row.start,
            made_at=row.made_at,
            summary=body["summary"],
            kept=tuple(message_from(message, "user") for message in body["kept"]),
            replies=body["replies"],
        )


async def live_checkpoints(db: Queryable, key: int, version: int) -> list[StoredCheckpoint]:
    """The checkpoints up to `version` that no rewind has retired, oldest first."""
    found = await query(db, "read the checkpoints", SQL["live_checkpoints"], key=key, version=version)
    with decoding("A checkpoint"):
        check_row_format(max((row.format for row in found), default=0))
    return [
        StoredCheckpoint(
            id=row.id,
            kind=row.kind,
            version=row.version,
            message_count=row.message_count,
            stream_head=row.stream_head,
            step=row.step,
            changes=row.changes,
        )
        for row in found
    ]
