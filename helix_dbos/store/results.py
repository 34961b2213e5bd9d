"""The results that are owed to `on_result`. A trigger adds them, in the commit that ends a root run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from helix_dbos.results import RunResult
from helix_dbos.session.codec import from_jsonb
from helix_dbos.session.formats import ROW_FORMAT, decoding
from helix_dbos.session.ids import result_key
from helix_dbos.store import rows
from helix_dbos.store.database import Database, Queryable, query
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import JsonObject

SQL = load_queries("results")


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try at delivering a result. Nobody else is given it while its lease is renewed."""

    key: int
    number: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Owed:
    agent: str
    result: RunResult
    idempotency_key: str
    tenant_id: str | None
    user_id: str | None
    context: JsonObject


async def register(db: Database, takers: Sequence[str], others: Sequence[str]) -> dict[str, int]:
    """Record that the agents in `takers` have an `on_result`. Those in `others` have none in this process.

    If one of the `others` has had none in any process for a day, its owed results are dropped. Returns how many,
    by agent.
    """
    found = await query(db, "register on_result", SQL["register"], takers=list(takers), others=list(others))
    return {row.agent: row.results for row in found}


async def take(
    db: Database, agents: Sequence[str], *, lease: float, limit: int
) -> tuple[list[Attempt], bool]:
    """Lease some due results, each the oldest of its session. Also returns whether more may be due."""
    named = {"agents": list(agents), "lease": float(lease), "limit": limit, "format": ROW_FORMAT}
    found = await query(db, "find owed results", SQL["take"], **named)
    return [Attempt(row.key, row.attempts) for row in found if not row.behind], len(found) == limit


async def read(db: Database, attempt: Attempt) -> Owed | None:
    """`None` if it has been delivered or deleted meanwhile."""
    if not (found := await query(db, "read an owed result", SQL["read"], key=attempt.key)):
        return None
    [row] = found
    with decoding(f"The result of run '{row.run_id}'"):
        return Owed(
            agent=row.agent,
            result=rows.run_result(row.id, row, from_jsonb(row.state or "{}")),
            idempotency_key=result_key(row.run_id, row.end_version),
            tenant_id=row.tenant_id,
            user_id=row.user_id,
            context=from_jsonb(row.context),
        )


async def renew(db: Database, attempts: Collection[Attempt], lease: float) -> None:
    held = {"keys": [one.key for one in attempts], "attempts": [one.number for one in attempts]}
    await query(db, "keep hold of owed results", SQL["renew"], **held, lease=float(lease))


async def settle(db: Queryable, attempt: Attempt) -> bool:
    """Record a delivery. False if another attempt has got there first, or the session is gone."""
    return bool(await query(db, "record a delivery", SQL["settle"], key=attempt.key))


async def fail(db: Database, attempt: Attempt, error: str, backoff: float) -> bool:
    """Record a failure, and return whether that has parked the result."""
    named = {"key": attempt.key, "attempts": attempt.number, "error": error.replace("\0", "")}
    found = await query(db, "record a failed delivery", SQL["fail"], **named, backoff=float(backoff))
    return bool(found and found[0].parked)


async def redeliver(db: Database, session_id: str | None, run_id: str | None) -> int:
    [row] = await query(db, "wake parked results", SQL["redeliver"], id=session_id, run=run_id)
    return int(row.results)
