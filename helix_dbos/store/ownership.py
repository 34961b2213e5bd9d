"""Who runs what: heartbeats, claims, releases, stops, and the sessions that are due a look."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from helix_dbos.errors import CommitNotAppliedError, CommitOutcomeUnknownError
from helix_dbos.session.codec import micros, moment
from helix_dbos.session.model import Stop
from helix_dbos.store.database import Database, DriverFailure, query
from helix_dbos.values.json import dumps

_BEAT = f"""
INSERT INTO {{schema}}.agent_replicas (id, alive_until, version, agents)
VALUES (%(id)s, now() + make_interval(secs => %(lease)s), %(version)s, %(agents)s)
ON CONFLICT (id) DO UPDATE SET alive_until = excluded.alive_until
RETURNING {micros("now()")}
"""
_CLAIM = """
WITH claimed AS (
    UPDATE {schema}.agent_sessions
    SET owner = %(owner)s, due_at = NULL, claims = claims + (owner IS NULL)::integer,
        status = CASE WHEN %(active)s THEN 'active' ELSE status END
    WHERE id = %(id)s AND run_id = %(run)s AND epoch = %(epoch)s AND status IN ('queued', 'active')
        AND (owner IS NULL OR owner = %(owner)s)
    RETURNING claims, (SELECT owner IS NULL FROM {schema}.agent_sessions WHERE id = %(id)s) AS fresh
), counted AS (
    UPDATE {schema}.agent_runs SET claims = agent_runs.claims + 1 FROM claimed WHERE id = %(run)s AND fresh
)
SELECT claims FROM claimed
"""
# Raising the epoch is the fence: whatever the old owner still sends is refused.
_RELEASE = """
UPDATE {schema}.agent_sessions
SET owner = NULL, epoch = epoch + 1, dispatched = false, status = 'queued', due_at = now()
"""
_RELEASE_ONE = f"""{_RELEASE}, claims = greatest(claims - %(forgiven)s, 0)
WHERE id = %(id)s AND run_id = %(run)s AND epoch = %(epoch)s AND status IN ('queued', 'active')
    AND owner IS NOT DISTINCT FROM %(owner)s::uuid
"""
_RELEASE_ORPHANS = f"""{_RELEASE}
WHERE key = ANY (ARRAY(
    SELECT key FROM {{schema}}.agent_sessions s
    WHERE owner IS NOT NULL
        AND NOT EXISTS (SELECT FROM {{schema}}.agent_replicas WHERE id = s.owner AND alive_until > %(as_of)s)
    FOR NO KEY UPDATE SKIP LOCKED))
RETURNING id, run_id::text
"""
# A run that is owned and still queued waits for one of its owner's slots. It has not begun, so no claim counts.
_RELEASE_WAITING = f"""
WITH released AS ({_RELEASE}, claims = greatest(claims - 1, 0)
    WHERE key = ANY (ARRAY(
        SELECT key FROM {{schema}}.agent_sessions
        WHERE owner IS NOT NULL AND owner <> %(replica)s AND status = 'queued' AND agent = ANY (%(agents)s)
        ORDER BY run_id LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED))
    RETURNING run_id
)
UPDATE {{schema}}.agent_runs SET claims = claims - 1 WHERE id = ANY (ARRAY(SELECT run_id FROM released)) RETURNING 1
"""
# A replica that has gone may have taken queued runs with it, or been the last of its version.
_BURY = """
WITH gone AS (DELETE FROM {schema}.agent_replicas WHERE alive_until <= %(as_of)s RETURNING id),
woken AS (
    UPDATE {schema}.agent_sessions SET due_at = now() WHERE key = ANY (ARRAY(
        SELECT key FROM {schema}.agent_sessions
        WHERE status = 'queued' AND owner IS NULL AND dispatched AND EXISTS (SELECT FROM gone)
        FOR NO KEY UPDATE SKIP LOCKED))
)
SELECT count(*) FROM gone
"""
# The longer a run has queued, the less often it is looked at. Any worker can end a stopped run, but one
# that knows its agent can also tell its remote children.
_TAKE_DUE = """
WITH due AS MATERIALIZED (
    SELECT key, dispatched FROM {schema}.agent_sessions
    WHERE due_at <= now() AND (agent = ANY (%(agents)s) OR stop IS NOT NULL AND NOT EXISTS (
        SELECT FROM {schema}.agent_replicas WHERE alive_until > now() AND agent = ANY (agents)))
    ORDER BY due_at LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED
)
UPDATE {schema}.agent_sessions s
SET dispatched = true, due_at = now() + make_interval(secs => %(again)s) + CASE
    WHEN s.status = 'queued' AND due.dispatched THEN least((now() - s.updated_at) / 4, '5 minutes') ELSE '0' END
FROM due WHERE s.key = due.key AND s.key = ANY (ARRAY(SELECT key FROM due))
RETURNING s.id, s.run_id::text, s.epoch, s.agent, s.parent IS NOT NULL, s.status = 'paused', s.stop IS NOT NULL,
    due.dispatched
"""


@dataclass(frozen=True, slots=True)
class Lease:
    """One epoch of one run. It has at most one workflow and one owner."""

    session_id: str
    run_id: str
    epoch: int


@dataclass(frozen=True, slots=True)
class Due:
    """A session that needs a worker's attention."""

    lease: Lease
    agent: str
    child: bool
    paused: bool
    stopping: bool
    dispatched: bool


async def store_identity(db: Database) -> str:
    """What tells this store from any other, also from one with the same names on another server."""
    statement = """
        SELECT current_database(), floor(extract(epoch FROM min(applied_at)) * 1000)::bigint
        FROM {schema}.agent_migrations
    """
    [(database, made)] = await query(db, "reach the database", statement)
    return f"{database}.{db.schema}.{made}"


async def beat(db: Database, replica: str, lease: float, version: str, agents: Sequence[str]) -> datetime:
    """Say that a replica is alive for `lease` more seconds by the database's clock, and return its time."""
    rows = await query(
        db, "send a heartbeat", _BEAT, id=replica, lease=float(lease), version=version, agents=list(agents)
    )
    return moment(rows[0][0])


async def live_versions(db: Database, agent: str) -> set[str]:
    """The application versions of the live replicas that know an agent."""
    statement = (
        "SELECT version FROM {schema}.agent_replicas WHERE alive_until > now() AND %(agent)s = ANY (agents)"
    )
    return {version for (version,) in await query(db, "read the replicas", statement, agent=agent)}


async def claim(db: Database, lease: Lease, owner: str, *, active: bool) -> int | None:
    """Take an unowned run. Returns how often it was claimed since its last commit, or `None` if it is not ours."""
    rows = await query(db, "claim a run", _CLAIM, **_named(lease), owner=owner, active=active)
    return int(rows[0][0]) if rows else None


async def release(db: Database, lease: Lease, owner: str | None, *, blameless: bool = False) -> None:
    """Give a run up for any worker to dispatch, unless it has moved on. A `blameless` claim is not counted."""
    await query(db, "release a run", _RELEASE_ONE, **_named(lease), owner=owner, forgiven=int(blameless))


def _named(lease: Lease) -> dict[str, object]:
    return {"id": lease.session_id, "run": lease.run_id, "epoch": lease.epoch}


async def release_orphans(db: Database, as_of: datetime) -> list[tuple[str, str]]:
    """Release the runs whose owners' heartbeats had lapsed by then. Returns their session and run ids."""
    rows = await query(db, "release runs", _RELEASE_ORPHANS, as_of=as_of)
    return [(session_id, run_id) for session_id, run_id in rows]


async def release_waiting(db: Database, replica: str, agents: Sequence[str], limit: int) -> int:
    """Release runs that wait for a slot on other replicas, for this one to take. Returns how many."""
    named = {"replica": replica, "agents": list(agents), "limit": limit}
    return len(await query(db, "release waiting runs", _RELEASE_WAITING, **named))


async def bury_replicas(db: Database, as_of: datetime) -> int:
    """Forget the replicas whose heartbeats had lapsed by then, and return how many there were."""
    [(count,)] = await query(db, "forget dead replicas", _BURY, as_of=as_of)
    return int(count)


async def owned(db: Database, owner: str) -> dict[Lease, Stop | None]:
    """The runs that the database says are this replica's, each with any stop asked of it."""
    statement = "SELECT id, run_id::text, epoch, stop FROM {schema}.agent_sessions WHERE owner = %(owner)s"
    rows = await query(db, "read this replica's runs", statement, owner=owner)
    return {Lease(*row[:3]): row[3] and Stop(*row[3]) for row in rows}


async def current_epochs(db: Database, run_ids: Sequence[str]) -> dict[str, int]:
    """The epoch of each of these runs that has not ended."""
    statement = """
        SELECT r.id::text, s.epoch FROM {schema}.agent_runs r JOIN {schema}.agent_sessions s ON s.key = r.session
        WHERE r.id = ANY (%(runs)s::uuid[]) AND r.status IS NULL
    """
    return dict(await query(db, "read runs", statement, runs=list(run_ids)))


async def take_due(db: Database, agents: Sequence[str], *, again: float, limit: int) -> list[Due]:
    """Take sessions that are due, and put each off by at least `again` seconds in case this worker dies."""
    rows = await query(db, "find due runs", _TAKE_DUE, agents=list(agents), again=float(again), limit=limit)
    return sorted((Due(Lease(*row[:3]), *row[3:]) for row in rows), key=lambda due: due.lease.run_id)


async def request_stop(db: Database, key: int, run_id: str, stop: Stop) -> list[str] | None:
    """Flag a run and all beneath it. Returns the sessions flagged, or `None` if the run is no longer current."""
    statement = "SELECT {schema}.agent_request_stop_v1(%(key)s::bigint, %(run)s, %(request)s, %(overrides)s)"
    request = dumps([stop.kind, stop.reason]).decode()
    parameters = {"key": key, "run": run_id, "request": request, "overrides": stop.kind == "abort"}
    lost = False
    for _ in range(3):  # Being tied to its run, a stop is safe to send again.
        try:
            asked: list[str] | None = (await db.execute(statement, parameters))[0][0]
            return asked
        except DriverFailure as failure:
            if failure.kind in ("size", "rejected"):
                raise failure.as_error("stop the run") from failure.cause
            lost, last = lost or failure.kind == "lost", failure
    if lost:
        raise CommitOutcomeUnknownError(f"The stop may not have been stored: {last.reason}.") from last.cause
    raise CommitNotAppliedError(
        f"The stop was not stored, because {last.reason}. Send it again."
    ) from last.cause
