"""Finding the sessions that need a worker: runs that wait their turn, stops, and deadlines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from helix_dbos.session.formats import SESSION_FORMAT
from helix_dbos.session.ids import lane_of
from helix_dbos.store.database import Database, query
from helix_dbos.store.ownership import Lease
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import dumps

SQL = load_queries("dispatch")
_TENANTS_REMEMBERED = 200


@dataclass(frozen=True, slots=True)
class Due:
    """A session that needs a worker's attention."""

    lease: Lease
    agent: str
    lane: str | None
    child: bool = False
    paused: bool = False
    stopping: bool = False
    dispatched: bool = False
    """Whether a workflow has been asked for already, for this epoch."""


class Survey(NamedTuple):
    deaths: bool
    """Whether some replica's heartbeat had lapsed, or some run's owner is no replica at all."""
    owning: bool
    """Whether the replica that asks owns any run."""
    enqueued: list[str]
    """The agents with runs that are dispatched and not yet claimed."""


class Backlog(NamedTuple):
    agent: str
    runs: int
    seconds: float
    """The age of the oldest."""


async def look(db: Database) -> set[str]:
    """The names of the kinds of work that exist now.

    `waiting` is root runs that need a slot or a queue, and `due` is sessions that need anything else. Any other name
    is a chore's.
    """
    [row] = await query(db, "look for work", SQL["look"])
    return {name for name, found in row._asdict().items() if found}


async def survey(db: Database, owner: str, as_of: datetime | None, *, queues: bool) -> Survey:
    [row] = await query(db, "look at the replicas", SQL["survey"], owner=owner, as_of=as_of, queues=queues)
    return Survey(*row)


async def backlog(db: Database) -> list[Backlog]:
    return [Backlog(*row) for row in await query(db, "measure the backlog", SQL["backlog"])]


class Turns:
    """Takes the root runs that wait for some agents. Lanes take turns, and so do the users in each."""

    def __init__(self, db: Database, agents: Sequence[str], *, again: float) -> None:
        self._db = db
        self._fixed = {"agents": " ".join(agents), "again": float(again), "format": SESSION_FORMAT}
        self._last = {"after_agent": "", "after_lane": ""}
        self._served: dict[str, str] = {}
        """For each tenant that was served lately, by lane: which of its users had the last turn."""

    async def take(self, room: int, *, held: Mapping[str, int], share: int) -> list[Due]:
        """Take up to `room` runs. `held` is how many runs each lane already has, and none may go above `share`."""
        if not (room and self._fixed["agents"]):
            return []
        named = {
            "room": room,
            "held": dumps(dict(held)).decode(),
            "share": share,
            "served": dumps(self._served).decode(),
            **self._fixed,
            **self._last,
        }
        found = await query(self._db, "take waiting runs", SQL["take_turns"], **named)
        taken = []
        for row in found:
            lane = lane_of(row.tenant_id, row.user_id)
            taken.append(Due(Lease(row.id, row.run_id, row.epoch), row.agent, lane))
            self._last = {"after_agent": row.agent, "after_lane": lane or ""}
            if lane and row.tenant_id is not None:
                self._served.pop(lane, None)
                self._served[lane] = row.user_id or ""
        self._served = dict(list(self._served.items())[-_TENANTS_REMEMBERED:])
        return taken


async def take_due(db: Database, agents: Sequence[str], *, again: float, limit: int) -> list[Due]:
    """Take the due sessions that `Turns` does not: children, stops, deadlines, and runs that nobody has claimed.

    Each falls due again after at least `again` seconds, in case this worker dies.
    """
    named = {"agents": " ".join(agents), "again": float(again), "limit": limit, "format": SESSION_FORMAT}
    found = await query(db, "find due runs", SQL["take_due"], **named)
    return [
        Due(
            Lease(row.id, row.run_id, row.epoch),
            row.agent,
            lane_of(row.tenant_id, row.user_id),
            row.child,
            row.paused,
            row.stopping,
            row.dispatched,
        )
        for row in sorted(found, key=lambda row: row.run_id)
    ]
