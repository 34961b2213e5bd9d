"""A session's summary, and the paged lists. See `Helix` for what each one holds."""

from dataclasses import dataclass
from typing import Any, get_args

from helix_dbos.agent import Agent
from helix_dbos.errors import InvalidInputError
from helix_dbos.mail import WaitingMessage
from helix_dbos.messages import Message
from helix_dbos.results import (
    Checkpoint,
    OwedResult,
    Page,
    PendingCall,
    PendingKind,
    RunInfo,
    SessionInfo,
    Status,
)
from helix_dbos.store import listing
from helix_dbos.store.database import Database
from helix_dbos.store.listing import Paging
from helix_dbos.values.json import JsonObject, check_id, check_session_id, to_json_object

_CHOICES = {"status": get_args(Status), "kind": get_args(PendingKind)}


@dataclass
class Lists:
    db: Database

    async def session(self, session_id: str, *, brief: bool = False) -> SessionInfo:
        return await listing.session_info(self.db, check_session_id(session_id), brief=brief)

    async def messages(self, session_id: str, *, cursor: str | None = None, limit: int) -> Page[Message]:
        return await listing.messages(self.db, check_session_id(session_id), Paging(cursor, limit))

    async def checkpoints(
        self, session_id: str, *, cursor: str | None = None, limit: int
    ) -> Page[Checkpoint]:
        return await listing.checkpoints(self.db, check_session_id(session_id), Paging(cursor, limit))

    async def runs(self, session_id: str, *, cursor: str | None = None, limit: int) -> Page[RunInfo]:
        return await listing.runs(self.db, check_session_id(session_id), Paging(cursor, limit))

    async def mailbox(
        self, session_id: str, *, cursor: str | None = None, limit: int
    ) -> Page[WaitingMessage]:
        return await listing.mailbox(self.db, check_session_id(session_id), Paging(cursor, limit))

    async def owed_results(
        self, *, parked: bool, cursor: str | None = None, limit: int, **filters: Any
    ) -> Page[OwedResult]:
        checked = _checked_filters(filters) | {"parked": bool(parked)}
        return await listing.owed_results(self.db, checked, Paging(cursor, limit))

    async def sessions(self, *, cursor: str | None = None, limit: int, **filters: Any) -> Page[SessionInfo]:
        return await listing.sessions(self.db, _checked_filters(filters), Paging(cursor, limit))

    async def pending(self, *, cursor: str | None = None, limit: int, **filters: Any) -> Page[PendingCall]:
        return await listing.pending(self.db, _checked_filters(filters), Paging(cursor, limit))


def _checked_filters(filters: JsonObject) -> JsonObject:
    return {name: _checked_filter(name, value) for name, value in filters.items() if value is not None}


def _checked_filter(name: str, value: object) -> object:
    if name in ("metadata", "context"):
        return to_json_object(value, name)
    if name in _CHOICES and value not in _CHOICES[name]:
        raise InvalidInputError(f"{name} must be one of: {', '.join(_CHOICES[name])}.")
    return check_id(value.name if isinstance(value, Agent) else value, name)
