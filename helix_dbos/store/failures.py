"""Finding the sessions whose latest run has failed."""

from datetime import timedelta
from typing import NamedTuple

from helix_dbos.store.database import Database, query
from helix_dbos.store.queries import load_queries

SQL = load_queries("failures")
_PER_READ = 2000


class Failure(NamedTuple):
    session_id: str
    run_id: str


async def find(db: Database, within: timedelta | None, **filters: object) -> list[Failure]:
    """Oldest first. The filters are `code`, `agent` and `tenant_id`."""
    named = dict.fromkeys(("code", "agent", "tenant_id")) | filters | {"within": within, "limit": _PER_READ}
    failures: list[Failure] = []
    after = 0
    while found := await query(db, "find the failed sessions", SQL["find"], **named, after=after):
        failures += [Failure(row.id, row.run_id) for row in found]
        after = found[-1].key
    return failures


async def still_stands(db: Database, failure: Failure) -> bool:
    """Whether the session exists, and has had no later run."""
    return bool(
        await query(db, "read the session", SQL["still_stands"], id=failure.session_id, run=failure.run_id)
    )
