"""Paged lists. A cursor is the key of the last item, so a page costs the same however deep it is."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from helix_dbos.errors import InvalidInputError, no_session
from helix_dbos.files import FileInfo
from helix_dbos.limits import check_count
from helix_dbos.mail import WaitingMessage
from helix_dbos.messages import Message
from helix_dbos.paging import Page
from helix_dbos.results import MAX_PAGE, Checkpoint, OwedResult, PendingCall, RunInfo, SessionInfo, Status
from helix_dbos.session.codec import from_jsonb, message_from, moment, to_jsonb
from helix_dbos.session.contents import stored_apart
from helix_dbos.session.formats import check_row_format, decoding, usage_from
from helix_dbos.session.ids import result_key
from helix_dbos.store import rows
from helix_dbos.store.database import Database, Row, query
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import JsonObject, loads

Item = TypeVar("Item")

SQL = load_queries("listing")
MAX_PAGE_BYTES = 16_000_000
_FILTERS = (
    "id",
    "parent",
    "tenant_id",
    "user_id",
    "agent",
    "status",
    "kind",
    "parked",
    "metadata",
    "context",
)


@dataclass(frozen=True, slots=True)
class Paging:
    """Which page is wanted."""

    cursor: str | None = None
    limit: int = 100

    def __post_init__(self) -> None:
        check_count(self.limit, "limit")
        if self.limit > MAX_PAGE:
            raise InvalidInputError(f"limit must be at most {MAX_PAGE}.")
        if self.cursor is not None and not re.fullmatch(r"[0-9]{1,18}", str(self.cursor)):
            raise InvalidInputError("cursor must be a page's next_cursor.")


async def _filtered(db: Database, name: str, filters: JsonObject, **more: object) -> list[Row]:
    bound = dict.fromkeys(_FILTERS) | {
        key: to_jsonb(value).decode() if isinstance(value, dict) else value
        for key, value in filters.items()
        if value
    }
    contains = (SQL["contains"].replace("KIND", kind) for kind in ("metadata", "context") if bound[kind])
    statement = SQL[name].replace("{containing}", " ".join(contains))
    return await query(db, "read the list", statement, **bound, **more)


async def _page(
    db: Database, name: str, filters: JsonObject, paging: Paging, decode: Callable[[Row], Item]
) -> Page[Item]:
    found = await _filtered(db, name, filters, brief=False, cursor=paging.cursor, limit=paging.limit + 1)
    with decoding("A listed row"):
        items = [decode(row) for row in found[: paging.limit]]
    return Page(items, str(found[paging.limit - 1].page_key) if len(found) > paging.limit else None)


async def _page_of_session(
    db: Database, name: str, session_id: str, paging: Paging, decode: Callable[[Row], Item]
) -> Page[Item]:
    page = await _page(db, name, {"id": session_id}, paging, decode)
    if not page.items:
        await session_info(db, session_id, brief=True)  # An unknown session is an error, not an empty list.
    return page


def _session_info(row: Row) -> SessionInfo:
    return SessionInfo(
        session_id=row.id,
        agent=row.agent,
        active_agent=row.handed_to or row.agent,
        status=row.status,
        run_id=row.run_id,
        tenant_id=row.tenant_id,
        user_id=row.user_id,
        parent_session_id=row.parent_id,
        metadata=from_jsonb(row.metadata),
        context=from_jsonb(row.context),
        usage=usage_from(row.usage, row.more_usage),
        message_count=row.message_count,
        created_at=moment(row.created_at),
        updated_at=moment(row.updated_at),
    )


async def session_info(db: Database, session_id: str, *, brief: bool = False) -> SessionInfo:
    """One session's summary. A `brief` one has no metadata and no context, which may be large."""
    if not (found := await query(db, "read the session", SQL["session"], id=session_id, brief=brief)):
        raise no_session(session_id)
    return _session_info(found[0])


async def sessions(db: Database, filters: JsonObject, paging: Paging) -> Page[SessionInfo]:
    """Root sessions, or those of one `parent`, newest first."""
    return await _page(db, "sessions", filters, paging, _session_info)


async def counts(db: Database, filters: JsonObject) -> dict[Status, int]:
    """How many sessions `sessions` would list, for each status that any has."""
    return {row.status: row.sessions for row in await _filtered(db, "counts", filters)}


async def pending(db: Database, filters: JsonObject, paging: Paging) -> Page[PendingCall]:
    """Calls that wait for an answer, oldest first."""

    def decode(row: Row) -> PendingCall:
        return rows.question(loads(row.question)).public(row.session_id)

    return await _page(db, "pending", filters, paging, decode)


async def messages(
    db: Database, session_id: str, paging: Paging, *, with_bytes: bool = True
) -> Page[Message]:
    """A session's history as it is stored, oldest first.

    The page also ends at a size. With `with_bytes`, that includes the messages' files and large results.
    """
    named = {"id": session_id, "cursor": paging.cursor, "limit": paging.limit + 1, "bytes": MAX_PAGE_BYTES}
    if not (found := await query(db, "read the list", SQL["messages"], **named)):
        await session_info(db, session_id, brief=True)
    items: list[Message] = []
    size = 0
    for row in found[: paging.limit]:
        if row.message is None or size >= MAX_PAGE_BYTES:
            break
        with decoding("A listed row"):
            items.append(rows.stored_message(session_id, loads(row.message)))
        size += len(row.message) + sum(file.size for file in stored_apart(items[-1]) if with_bytes)
    return Page(items, str(found[len(items) - 1].page_key) if len(found) > len(items) else None)


async def files(db: Database, session_id: str, paging: Paging) -> Page[FileInfo]:
    """The files that a session's tools have put, in the order of their last writes."""

    def decode(row: Row) -> FileInfo:
        check_row_format(row.format)
        return FileInfo(name=row.name, size=row.size, media_type=row.media_type)

    return await _page_of_session(db, "files", session_id, paging, decode)


async def mailbox(db: Database, session_id: str, paging: Paging) -> Page[WaitingMessage]:
    """The messages that wait to join a session's history, in the order sent."""

    def decode(row: Row) -> WaitingMessage:
        check_row_format(row.format)
        return WaitingMessage(
            session_id=session_id,
            message=message_from(loads(row.body), row.role, None, row.sent_at),
            mode=row.mode,
            sent_at=moment(row.sent_at),
            at=moment(row.due_at) if row.timer else None,
            key=row.name,
            unless_message=row.unless_message,
            held=row.held,
        )

    return await _page_of_session(db, "mailbox", session_id, paging, decode)


async def owed_results(db: Database, filters: JsonObject, paging: Paging) -> Page[OwedResult]:
    """The results that `on_result` has yet to take, oldest first."""

    def decode(row: Row) -> OwedResult:
        return OwedResult(
            session_id=row.id,
            run_id=row.run_id,
            agent=row.agent,
            status=row.status,
            idempotency_key=result_key(row.run_id, row.end_version),
            attempts=row.attempts,
            error=row.error,
            parked=row.parked,
            created_at=moment(row.created_at),
        )

    return await _page(db, "owed_results", filters, paging, decode)


async def checkpoints(db: Database, session_id: str, paging: Paging) -> Page[Checkpoint]:
    """A session's live checkpoints, oldest first."""

    def decode(row: Row) -> Checkpoint:
        check_row_format(row.format)
        return Checkpoint(
            id=row.id,
            session_id=session_id,
            run_id=row.run_id,
            version=row.page_key,
            kind=row.kind,
            step=row.step,
            message_count=row.message_count,
            changes=from_jsonb(row.changes or "[]"),
            created_at=moment(row.created_at),
        )

    return await _page_of_session(db, "checkpoints", session_id, paging, decode)


async def runs(db: Database, session_id: str, paging: Paging) -> Page[RunInfo]:
    """A session's runs, oldest first."""

    def decode(row: Row) -> RunInfo:
        check_row_format(row.format)
        output, error = rows.output_and_error(row.outcome and loads(row.outcome))
        return RunInfo(
            session_id=session_id,
            run_id=row.id,
            entry=row.entry,
            status=row.status,
            usage=usage_from(row.usage, row.more_usage),
            takeovers=max(row.claims - 1, 0),
            start_sequence=row.start_sequence,
            end_sequence=row.end_sequence,
            started_at=moment(row.started_at),
            ended_at=row.ended_at and moment(row.ended_at),
            output=output,
            error=error,
        )

    return await _page_of_session(db, "runs", session_id, paging, decode)
