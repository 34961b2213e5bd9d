"""The rows of cron schedules: writing and listing them, and taking their ticks."""

from dataclasses import dataclass
from datetime import datetime

from helix_dbos.errors import HelixError, InvalidInputError
from helix_dbos.messages import part_from_json, part_to_json
from helix_dbos.paging import Page
from helix_dbos.results import Schedule
from helix_dbos.session.codec import moment
from helix_dbos.session.entry import Entry
from helix_dbos.session.formats import ROW_FORMAT, check_row_format, decoding
from helix_dbos.store.database import Database, DriverFailure, Row, query
from helix_dbos.store.queries import load_queries
from helix_dbos.values.cron import Cron
from helix_dbos.values.json import JsonObject, dumps, loads

SQL = load_queries("schedules")


@dataclass(frozen=True, slots=True, kw_only=True)
class Tick:
    """A tick that a worker has taken. Its times are by the database's clock."""

    key: int
    name: str
    cron: Cron
    at: datetime
    first_taken_at: datetime
    taken_at: datetime
    request: str | None
    """`None` if the tick is to be skipped, because the last one's turn is unfinished."""

    def entry(self) -> Entry:
        with decoding(f"Schedule '{self.name}'"):
            return _entry_from(loads(self.request or ""))


@dataclass(frozen=True, slots=True)
class Delivery:
    """Where a tick's message went. It is `repeated` if an earlier attempt had put it there."""

    session_id: str
    message_id: str | None
    repeated: bool


async def now(db: Database) -> datetime:
    [row] = await query(db, "read the database's clock", SQL["now"])
    return moment(row.now)


async def put(db: Database, name: str, entry: Entry, cron: Cron, first: datetime) -> Schedule:
    """Insert or replace a schedule. `first` is its next tick if it is new, or if its times have changed."""
    named = {"name": name, "cron": cron.expression, "timezone": cron.timezone, "first": first}
    named |= {"tenant_id": entry.tenant_id, "request": _request_of(entry)}
    if not (found := await query(db, "store the schedule", SQL["put"], **named)):
        raise InvalidInputError(f"Schedule '{name}' is another tenant's. Put the tenant's id in the name.")
    return _schedule(found[0])


async def remove(db: Database, name: str) -> bool:
    """Remove a schedule, and return whether it existed. It is read first, in case the delete's reply is lost."""
    if not await query(db, "read the schedule", SQL["exists"], name=name):
        return False
    try:
        return bool(await db.execute(SQL["remove"], {"name": name}))
    except DriverFailure:
        await query(db, "remove the schedule", SQL["remove"], name=name)
        return True


async def page(db: Database, tenant_id: str | None, cursor: str | None, limit: int) -> Page[Schedule]:
    found = await query(
        db, "read the schedules", SQL["page"], tenant_id=tenant_id, cursor=cursor, limit=limit + 1
    )
    next_cursor = str(found[limit - 1].page_key) if len(found) > limit else None
    return Page([_schedule(row) for row in found[:limit]], next_cursor)


async def take_due(db: Database, *, again: float, limit: int) -> list[Tick]:
    """Take the ticks that are due. Nobody else takes one for `again` seconds."""
    named = {"again": float(again), "limit": limit, "format": ROW_FORMAT}
    return [
        Tick(
            key=row.key,
            name=row.name,
            cron=Cron(row.cron, row.timezone),
            at=moment(row.tick),
            first_taken_at=moment(row.taken_at),
            taken_at=moment(row.now),
            request=row.request,
        )
        for row in await query(db, "take due ticks", SQL["take_due"], **named)
    ]


async def skip(db: Database, tick: Tick, following: datetime) -> None:
    await query(db, "skip a tick", SQL["skip"], **_as_taken(tick), following=following)


async def record(db: Database, tick: Tick, outcome: Delivery | HelixError, following: datetime) -> None:
    """Store what became of a tick, and move on to the following one. Only the first to do so has any effect."""
    if isinstance(outcome, HelixError):
        last = {"session": None, "message": None, "error": dumps(outcome.to_json()).decode()}
    else:
        last = {"session": outcome.session_id, "message": outcome.message_id, "error": None}
    await query(db, "record a tick", SQL["record"], **_as_taken(tick), **last, following=following)


def _as_taken(tick: Tick) -> dict[str, object]:
    return {"key": tick.key, "tick": tick.at, "cron": tick.cron.expression, "timezone": tick.cron.timezone}


def _request_of(entry: Entry) -> str:
    request = {
        "agent": entry.agent,
        "parts": [part_to_json(part) for part in entry.parts or ()],
        "sessionId": entry.session_id,
        "tenantId": entry.tenant_id,
        "userId": entry.user_id,
        "context": entry.context,
        "metadata": entry.metadata,
    }
    return dumps(request).decode()


def _entry_from(request: JsonObject) -> Entry:
    return Entry(
        kind="start",
        agent=request["agent"],
        parts=tuple(part_from_json(part) for part in request["parts"]),
        session_id=request["sessionId"],
        tenant_id=request["tenantId"],
        user_id=request["userId"],
        context=request["context"],
        metadata=request["metadata"],
    )


def _schedule(row: Row) -> Schedule:
    with decoding(f"Schedule '{row.name}'"):
        check_row_format(row.format)
        request = loads(row.request)
        return Schedule(
            name=row.name,
            agent=request["agent"],
            cron=row.cron,
            timezone=row.timezone,
            session_id=request["sessionId"],
            tenant_id=request["tenantId"],
            user_id=request["userId"],
            next_tick=moment(row.next_tick),
            last_tick=row.last_tick and moment(row.last_tick),
            last_session_id=row.last_session,
            last_error=row.last_error and HelixError.from_json(loads(row.last_error)),
        )
