"""A session's summary, and the paged lists. See `Helix` for what each one holds."""

from dataclasses import dataclass, replace
from typing import Any, get_args

from helix_dbos.agent import Agent
from helix_dbos.errors import InvalidInputError
from helix_dbos.files import FileInfo
from helix_dbos.mail import WaitingMessage
from helix_dbos.messages import Message
from helix_dbos.paging import Page
from helix_dbos.results import Checkpoint, OwedResult, PendingCall, PendingKind, RunInfo, SessionInfo, Status
from helix_dbos.store import listing
from helix_dbos.store.database import Database
from helix_dbos.store.files import made_whole
from helix_dbos.store.listing import Paging
from helix_dbos.values.json import JsonObject, check_id, check_session_id, to_json_object

_CHOICES = {"status": get_args(Status), "kind": get_args(PendingKind)}


@dataclass
class Lists:
    db: Database

    async def session(self, session_id: str, *, brief: bool = False) -> SessionInfo:
        return await listing.session_info(self.db, check_session_id(session_id), brief=brief)

    async def messages(self, session_id: str, *, cursor: str | None = None, limit: int) -> Page[Message]:
        session_id = check_session_id(session_id)
        page = await listing.messages(self.db, session_id, Paging(cursor, limit))
        return Page(await made_whole(self.db, session_id, page.items), page.next_cursor)

    async def stored_messages(
        self, session_id: str, *, cursor: str | None = None, limit: int
    ) -> Page[Message]:
        """Like `messages`, but without reading the bytes of files and large results."""
        return await listing.messages(
            self.db, check_session_id(session_id), Paging(cursor, limit), with_bytes=False
        )

    async def files(self, session_id: str, *, cursor: str | None = None, limit: int) -> Page[FileInfo]:
        return await listing.files(self.db, check_session_id(session_id), Paging(cursor, limit))

    async def checkpoints(
        self, session_id: str, *, cursor: str | None = None, limit: int
    ) -> Page[Checkpoint]:
        return await listing.checkpoints(self.db, check_session_id(session_id), Paging(cursor, limit))

    async def runs(self, session_id: str, *, cursor: str | None = None, limit: int) -> Page[RunInfo]:
        return await listing.runs(self.db, check_session_id(session_id), Paging(cursor, limit))

    async def mailbox(
        self, session_id: str, *, cursor: str | None = None, limit: int
    ) -> Page[WaitingMessage]:
        session_id = check_session_id(session_id)
        page = await listing.mailbox(self.db, session_id, Paging(cursor, limit))
        # What a retry has put back in the mailbox has its files stored apart.
        whole = await made_whole(self.db, session_id, [mail.message for mail in page])
        return Page(
            [replace(mail, message=one) for mail, one in zip(page, whole, strict=True)], page.next_cursor
        )

    async def owed_results(
        self, *, parked: bool, cursor: str | None = None, limit: int, **filters: Any
    ) -> Page[OwedResult]:
        checked = checked_filters(filters) | {"parked": bool(parked)}
        return await listing.owed_results(self.db, checked, Paging(cursor, limit))

    async def sessions(self, *, cursor: str | None = None, limit: int, **filters: Any) -> Page[SessionInfo]:
        return await listing.sessions(self.db, checked_filters(filters), Paging(cursor, limit))

    async def counts(self, **filters: Any) -> dict[Status, int]:
        return dict.fromkeys(get_args(Status), 0) | await listing.counts(self.db, checked_filters(filters))

    async def pending(self, *, cursor: str | None = None, limit: int, **filters: Any) -> Page[PendingCall]:
        return await listing.pending(self.db, checked_filters(filters), Paging(cursor, limit))


def checked_filters(filters: JsonObject) -> JsonObject:
    return {name: _checked_filter(name, value) for name, value in filters.items() if value is not None}


def _checked_filter(name: str, value: object) -> object:
    if name in ("metadata", "context"):
        return to_json_object(value, name)
    if name in _CHOICES and value not in _CHOICES[name]:
        raise InvalidInputError(f"{name} must be one of: {', '.join(_CHOICES[name])}.")
    return check_id(value.name if isinstance(value, Agent) else value, name)
