"""What only the inspector reads."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import Usage
from helix_dbos.messages import Message
from helix_dbos.runtime.service import lifted
from helix_dbos.store import inspection, loading
from helix_dbos.store.database import Database
from helix_dbos.store.inspection import (
    Asked,
    Background,
    Backlog,
    Compaction,
    HistoryPage,
    RunCount,
    Sent,
    Spent,
    Standing,
)
from helix_dbos.values.json import JsonObject, check_session_id, optional_id

__all__ = ["Activity", "Asked", "Background", "HistoryPage", "Inspection", "OpenStep", "Spent"]

MOST_ROWS = 100_000
"""How many runs, sessions of one status, or bills the overview counts. It says so when there are more."""
_PERIODS = {
    "hour": (timedelta(minutes=2), 30),
    "day": (timedelta(hours=1), 24),
    "week": (timedelta(hours=6), 28),
    "month": (timedelta(days=1), 30),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenStep:
    """What a session has beside its history, as of `version`."""

    version: int
    state: JsonObject
    stream_sequence: int
    run_usage: Usage
    staged: list[Message]
    questions: list[Asked]
    root_id: str
    """The session on which the questions are answered."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Activity:
    """The figures for a period, which begins at `since` and is cut into `slots`. Each counts at most `most` rows."""

    since: datetime
    slot: timedelta
    slots: int
    most: int
    runs: list[RunCount]
    backlog: list[Backlog]
    spend: list[Spent]


@dataclass
class Inspection:
    db: Database

    async def standing(self, session_id: str) -> Standing:
        return await inspection.standing(self.db, check_session_id(session_id))

    async def sent(self, session_id: str, idempotency_key: str | None) -> Sent:
        if (key := optional_id(idempotency_key, "The idempotency key")) is None:
            return Sent()
        return await inspection.sent(self.db, check_session_id(session_id), key)

    async def open_step(self, session_id: str) -> OpenStep:
        loaded = await loading.load_existing(self.db, check_session_id(session_id), "none")
        session = loaded.session
        above = await lifted.answers_above(self.db, session)
        return OpenStep(
            version=session.version,
            state=session.state,
            stream_sequence=loaded.committed_head,
            run_usage=session.progress.usage,
            staged=[staged.result for staged in session.staged.values() if staged.result],
            questions=[
                Asked(replace(question, answer=question.answer or above.get(call_id)), settled=False)
                for call_id, question in session.questions.items()
            ],
            root_id=(await lifted.root_of(self.db, session)).id,
        )

    async def history(self, session_id: str, *, through: int, after: str | None = None) -> HistoryPage:
        """The last page of the commits up to a version. It stops early at the checkpoint `after`."""
        checked = check_session_id(session_id)
        return await inspection.history_page(self.db, checked, through=through, after=after)

    async def compaction(self, session_id: str) -> Compaction | None:
        return await inspection.latest_compaction(self.db, check_session_id(session_id))

    async def questions(self, session_id: str, call_ids: Collection[str]) -> list[Asked]:
        return await inspection.questions(self.db, check_session_id(session_id), call_ids)

    async def backgrounds(self, session_ids: Collection[str]) -> list[Background]:
        return await inspection.backgrounds(self.db, session_ids) if session_ids else []

    async def activity(self, period: str, *, tenant_id: str | None) -> Activity:
        if period not in _PERIODS:
            raise InvalidInputError(f"period must be one of: {', '.join(_PERIODS)}.")
        tenant_id = optional_id(tenant_id, "The tenant id")
        slot, slots = _PERIODS[period]
        epoch = datetime.fromtimestamp(0, UTC)
        since = epoch + slot * ((datetime.now(UTC) - epoch) // slot + 1 - slots)
        return Activity(
            since=since,
            slot=slot,
            slots=slots,
            most=MOST_ROWS,
            runs=await inspection.run_counts(
                self.db, since=since, slot=slot, tenant_id=tenant_id, most=MOST_ROWS
            ),
            backlog=await inspection.backlog(self.db, tenant_id=tenant_id, most=MOST_ROWS),
            spend=await inspection.spend(self.db, since=since, tenant_id=tenant_id, most=MOST_ROWS),
        )
