"""Who runs what: heartbeats, claims, releases and stops."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from helix_dbos.session.codec import moment
from helix_dbos.session.formats import SESSION_FORMAT
from helix_dbos.session.model import Stop
from helix_dbos.store.database import Database, query
from helix_dbos.store.locks import repeat_until_known
from helix_dbos.store.queries import load_queries

SQL = load_queries("ownership")


@dataclass(frozen=True, slots=True)
class Lease:
    """One epoch of one run. It has at most one workflow and one owner."""

    session_id: str
    run_id: str
    epoch: int


@dataclass(frozen=True, slots=True)
class StoreIdentity:
    name: str
    """Unique to this store. It differs even from that of a store with the same database and schema names elsewhere."""
    secret: str = field(repr=False)


async def store_identity(db: Database) -> StoreIdentity:
    [row] = await query(db, "reach the database", SQL["store_identity"])
    return StoreIdentity(f"{row.database}.{db.schema}.{row.made}", row.secret)


async def beat(
    db: Database, replica: str, lease: float, version: str, agents: Sequence[str]
) -> tuple[datetime, bool]:
    """Say that a replica is alive for `lease` more seconds by the database's clock.

    Returns that clock's time, and whether a replica of the first release is alive.
    """
    knows = {"version": version, "agents": " ".join(agents), "format": SESSION_FORMAT}
    [row] = await query(db, "send a heartbeat", SQL["beat"], id=replica, lease=float(lease), **knows)
    return moment(row.now), row.first_release_alive


async def live_versions(db: Database, agent: str) -> set[str]:
    """The application versions of the live replicas that know an agent."""
    return {row.version for row in await query(db, "read the replicas", SQL["live_versions"], agent=agent)}


async def claim(db: Database, lease: Lease, owner: str) -> int | None:
    """Take an unowned run. Returns how often it was claimed since its last commit, or `None` if it is not ours."""
    found = await query(db, "claim a run", SQL["claim"], **_named(lease), owner=owner)
    return int(found[0].claims) if found else None


async def release(db: Database, lease: Lease, owner: str | None, *, blameless: bool = False) -> None:
    """Give a run up for any worker to dispatch, unless its epoch or owner has changed. It keeps its place in line.

    With `blameless`, the claim does not count towards the limit on claims without progress.
    """
    await query(db, "release a run", SQL["release"], **_named(lease), owner=owner, forgiven=int(blameless))


def _named(lease: Lease) -> dict[str, object]:
    return {"id": lease.session_id, "run": lease.run_id, "epoch": lease.epoch}


async def release_orphans(db: Database, as_of: datetime) -> list[tuple[str, str, str]]:
    """Release the runs whose owners' heartbeats had lapsed by then. Returns each one's session, run and agent."""
    return [
        (row.id, row.run_id, row.agent)
        for row in await query(db, "release runs", SQL["release_orphans"], as_of=as_of)
    ]


async def bury_replicas(db: Database, as_of: datetime) -> int:
    """Forget the replicas whose heartbeats had lapsed by then, and return how many there were."""
    [row] = await query(db, "forget dead replicas", SQL["bury_replicas"], as_of=as_of)
    return int(row.buried)


async def owned(db: Database, owner: str) -> dict[Lease, Stop | None]:
    """The runs that the database says are this replica's, each with any stop asked of it."""
    found = await query(db, "read this replica's runs", SQL["owned"], owner=owner)
    return {Lease(row.id, row.run_id, row.epoch): Stop.from_column(row.stop) for row in found}


async def current_epochs(db: Database, run_ids: Sequence[str], *, ended_within: float) -> dict[str, int]:
    """The epoch of each of these runs that has not ended, or did so within so many seconds."""
    found = await query(
        db, "read runs", SQL["current_epochs"], runs=list(run_ids), ended_within=float(ended_within)
    )
    return {row.run_id: row.epoch for row in found}


async def request_stop(db: Database, key: int, run_id: str, stop: Stop) -> list[str] | None:
    """Flag a run and all beneath it. Returns the sessions flagged, or `None` if the run is no longer current."""
    parameters = {"key": key, "run": run_id, "request": stop.column, "overrides": stop.kind == "abort"}
    # Being tied to its run, a stop is safe to send again.
    [row] = await repeat_until_known(db, "store the stop", SQL["request_stop"], parameters)
    asked: list[str] | None = row.asked
    return asked
