"""A session's children: its companions, and deleting the whole tree."""

from dataclasses import dataclass

from helix_dbos.errors import HelixError
from helix_dbos.limits import Usage
from helix_dbos.results import Status
from helix_dbos.session.formats import usage_from
from helix_dbos.session.model import Session
from helix_dbos.session.stream import Child
from helix_dbos.store.database import Database, DriverFailure, query
from helix_dbos.store.locks import waiting_for_locks
from helix_dbos.store.queries import load_queries
from helix_dbos.store.rows import output_and_error
from helix_dbos.values.json import loads

SQL = load_queries("family")


@dataclass(frozen=True, slots=True)
class EndedRun:
    run_id: str
    status: Status
    usage: Usage
    retried: bool


@dataclass(frozen=True, slots=True)
class Companion:
    """A named child, with its runs that have ended, oldest first."""

    name: str
    session_id: str
    agent: str
    status: Status
    dismissed: bool
    ended_runs: list[EndedRun]

    @property
    def child(self) -> Child:
        return Child(self.session_id, self.agent, self.name)


async def companions(db: Database, parent: Session) -> list[Companion]:
    named = {"key": parent.key, "run": parent.run_id, "epoch": parent.epoch}
    found = []
    for row in await query(db, "read companions", SQL["companions"], **named):
        ended = [
            EndedRun(run["id"], run["status"], usage_from(run["usage"], run["more_usage"]), run["retried"])
            for run in row.ended_runs or ()
        ]
        found.append(Companion(row.companion, row.id, row.agent, row.status, row.dismissed, ended))
    return found


async def retried_error(db: Database, run_id: str) -> HelixError | None:
    """The failure that a run is the retry of, if it is one."""
    found = await query(db, "read the runs", SQL["previous_outcome"], run=run_id)
    return output_and_error(loads(found[0].outcome or "null"))[1] if found else None


async def dismiss(db: Database, session_id: str) -> None:
    """Free a companion's name. Its session stays, as a child like any other."""
    await query(db, "end the companion", SQL["dismiss"], id=session_id)


async def tree_is_running(db: Database, key: int) -> bool:
    return bool(await query(db, "read the session's children", SQL["running_in_tree"], key=key))


async def tree_epochs(db: Database, key: int) -> dict[str, int]:
    """How many epochs each run in a session's tree had."""
    return {row.run_id: row.epochs for row in await query(db, "read the runs", SQL["runs_in_tree"], key=key)}


async def delete_tree(db: Database, key: int) -> None:
    try:
        await waiting_for_locks(
            lambda patience: db.execute(SQL["delete_tree"], {"key": key, "patience": patience})
        )
    except DriverFailure as failure:
        raise failure.as_error("delete the session") from failure.cause
