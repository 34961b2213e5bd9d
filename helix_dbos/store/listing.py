"""Paged lists. A cursor is the key of the last item, so a page costs the same however deep it is."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import Usage, check_count
from helix_dbos.messages import Message
from helix_dbos.results import Checkpoint, Page, PendingCall, RunInfo, SessionInfo
from helix_dbos.session.codec import check_format, decoding, from_jsonb, micros, moment, to_jsonb
from helix_dbos.store.database import Database, Row, query
from helix_dbos.store.loading import (
    MESSAGE,
    QUESTION,
    no_session,
    outcome_from,
    question_from,
    stored_message,
)
from helix_dbos.values.json import JsonObject, loads

Item = TypeVar("Item")

MAX_PAGE = 1000

_SESSIONS = f"""
SELECT s.key, s.id, s.agent, s.status, s.run_id::text, s.user_id,
    (SELECT id FROM {{schema}}.agent_sessions WHERE key = s.parent), s.metadata::text, s.context::text, s.usage,
    s.message_count, {micros("s.created_at")}, {micros("s.updated_at")}
FROM {{schema}}.agent_sessions s
"""
_PENDING = f"""
SELECT p.key, s.id, {QUESTION}::text
FROM {{schema}}.agent_pending p JOIN {{schema}}.agent_sessions s ON s.key = p.session
"""
_MESSAGES = f"SELECT m.position, {MESSAGE}::text FROM {{schema}}.agent_messages m"
_CHECKPOINTS = f"""
SELECT version, id::text, run_id::text, kind, step, message_count, changes::text, {micros("created_at")}, format
FROM {{schema}}.agent_checkpoints
"""
_RUNS = f"""
SELECT r.start_version, r.id::text, r.entry, coalesce(r.status, s.status), r.usage, r.claims, r.start_sequence,
    r.end_sequence, {micros("r.started_at")}, {micros("r.ended_at")}, r.outcome::text, r.format
FROM {{schema}}.agent_runs r JOIN {{schema}}.agent_sessions s ON s.key = r.session
"""
_KEY_OF = "(SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s)"
_FILTERS = {
    "user_id": "s.user_id = %(user_id)s",
    "agent": "s.agent = %(agent)s",
    "status": "s.status = %(status)s",
    "kind": "p.kind = %(kind)s",
    "id": "s.id = %(id)s",
    "parent": "s.parent = (SELECT key FROM {schema}.agent_sessions WHERE id = %(parent)s)",
    "metadata": "s.metadata <> '{}' AND s.metadata @> %(metadata)s::jsonb",
    "context": "s.context <> '{}' AND s.context @> %(context)s::jsonb",
}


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


def _conditions(filters: JsonObject) -> tuple[list[str], JsonObject]:
    given = {name: value for name, value in filters.items() if value is not None and value != {}}
    bound = {
        name: to_jsonb(value).decode() if isinstance(value, dict) else value for name, value in given.items()
    }
    return [_FILTERS[name] for name in given], bound


async def _page(
    db: Database,
    select: str,
    order: str,
    conditions: list[str],
    parameters: JsonObject,
    paging: Paging,
    decode: Callable[[Row], Item],
) -> Page[Item]:
    """`order` is the first column selected, with `DESC` after it for newest first."""
    if paging.cursor is not None:
        column, _, descending = order.partition(" ")
        conditions = [*conditions, f"{column} {'<' if descending else '>'} %(cursor)s::bigint"]
    statement = f"{select} WHERE {' AND '.join(conditions)} ORDER BY {order} LIMIT %(limit)s"
    rows = await query(
        db, "read the list", statement, **parameters, cursor=paging.cursor, limit=paging.limit + 1
    )
    with decoding("A listed row"):
        items = [decode(row) for row in rows[: paging.limit]]
    return Page(items, str(rows[paging.limit - 1][0]) if len(rows) > paging.limit else None)


async def _page_of_session(
    db: Database,
    session_id: str,
    select: str,
    where: str,
    order: str,
    paging: Paging,
    decode: Callable[[Row], Item],
) -> Page[Item]:
    page = await _page(db, select, order, [f"{where} = {_KEY_OF}"], {"id": session_id}, paging, decode)
    if not page.items:
        await session_info(db, session_id)  # An unknown session is an error, not an empty list.
    return page


def _info(row: Row) -> SessionInfo:
    (
        _,
        session_id,
        agent,
        status,
        run_id,
        user_id,
        parent,
        metadata,
        context,
        usage,
        count,
        created,
        updated,
    ) = row
    return SessionInfo(
        session_id=session_id,
        agent=agent,
        status=status,
        run_id=run_id,
        user_id=user_id,
        parent_session_id=parent,
        metadata=from_jsonb(metadata),
        context=from_jsonb(context),
        usage=Usage(*usage),
        message_count=count,
        created_at=moment(created),
        updated_at=moment(updated),
    )


async def session_info(db: Database, session_id: str) -> SessionInfo:
    """One session's summary."""
    if not (rows := await query(db, "read the session", f"{_SESSIONS} WHERE s.id = %(id)s", id=session_id)):
        raise no_session(session_id)
    return _info(rows[0])


async def sessions(db: Database, paging: Paging, **filters: Any) -> Page[SessionInfo]:
    """Root sessions, or those of one `parent`, newest first."""
    conditions, parameters = _conditions(filters)
    if "parent" not in parameters:
        conditions.append("s.parent IS NULL")
    return await _page(db, _SESSIONS, "s.key DESC", conditions, parameters, paging, _info)


async def pending(db: Database, paging: Paging, **filters: Any) -> Page[PendingCall]:
    """Calls that wait for an answer, oldest first."""
    conditions, parameters = _conditions(filters)
    conditions.append("p.listed AND NOT p.settled AND p.answer IS NULL")
    return await _page(
        db,
        _PENDING,
        "p.key",
        conditions,
        parameters,
        paging,
        lambda row: question_from(loads(row[2])).public(row[1]),
    )


async def messages(db: Database, session_id: str, paging: Paging) -> Page[Message]:
    """A session's history, oldest first."""

    def decode(row: Row) -> Message:
        return stored_message(session_id, loads(row[1]))

    return await _page_of_session(db, session_id, _MESSAGES, "m.session", "m.position", paging, decode)


async def checkpoints(db: Database, session_id: str, paging: Paging) -> Page[Checkpoint]:
    """A session's live checkpoints, oldest first."""

    def decode(row: Row) -> Checkpoint:
        version, checkpoint_id, run_id, kind, step, count, changes, created, layout = row
        check_format(layout)
        return Checkpoint(
            id=checkpoint_id,
            session_id=session_id,
            run_id=run_id,
            version=version,
            kind=kind,
            step=step,
            message_count=count,
            changes=from_jsonb(changes or "[]"),
            created_at=moment(created),
        )

    return await _page_of_session(
        db, session_id, _CHECKPOINTS, "NOT retired AND session", "version", paging, decode
    )


async def runs(db: Database, session_id: str, paging: Paging) -> Page[RunInfo]:
    """A session's runs, oldest first."""

    def decode(row: Row) -> RunInfo:
        _, run_id, entry, status, usage, claims, start, end, started, ended, outcome, layout = row
        check_format(layout)
        output, error = outcome_from(outcome and loads(outcome))
        return RunInfo(
            session_id=session_id,
            run_id=run_id,
            entry=entry,
            status=status,
            usage=Usage(*usage or ()),
            takeovers=max(claims - 1, 0),
            start_sequence=start,
            end_sequence=end,
            started_at=moment(started),
            ended_at=ended and moment(ended),
            output=output,
            error=error,
        )

    return await _page_of_session(db, session_id, _RUNS, "r.session", "r.start_version", paging, decode)
