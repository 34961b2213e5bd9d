"""The stops that are owed to children in other services."""

from collections.abc import Sequence
from dataclasses import dataclass

from helix_dbos.session.effects.children import ChildStop
from helix_dbos.session.formats import ROW_FORMAT
from helix_dbos.store.database import Database, query
from helix_dbos.store.queries import load_queries

SQL = load_queries("child_stops")


@dataclass(frozen=True, slots=True)
class Attempt:
    """One process's turn at sending a stop."""

    stop: ChildStop
    number: int


async def add(db: Database, stop: ChildStop) -> None:
    await query(db, "store a child's stop", SQL["add"], **stop.to_row())


async def take_due(db: Database, agents: Sequence[str], *, seconds: float, limit: int) -> list[Attempt]:
    """Take stops of these agents' children. Nobody else sends one for `seconds`."""
    named = {"agents": list(agents), "seconds": float(seconds), "limit": limit, "format": ROW_FORMAT}
    return [
        Attempt(ChildStop.from_row(row.child_id, row.agent, row.request), row.attempts)
        for row in await query(db, "find children to stop", SQL["take_due"], **named)
    ]


async def put_off(db: Database, attempt: Attempt, seconds: float) -> None:
    named = {"child_id": attempt.stop.child_id, "attempts": attempt.number, "seconds": float(seconds)}
    await query(db, "put a child's stop off", SQL["put_off"], **named)


async def remove(db: Database, attempt: Attempt) -> None:
    await query(
        db, "note a child's stop", SQL["remove"], child_id=attempt.stop.child_id, attempts=attempt.number
    )


async def withdraw(db: Database, child_id: str) -> bool:
    """Drop a child's stop, if it has one. False if that is being sent just now."""
    return not await query(db, "withdraw a child's stop", SQL["withdraw"], child_id=child_id)
