"""Reading one run: where its chunks lie, and how it ended."""

from collections.abc import Sequence
from dataclasses import dataclass

from helix_dbos.answers import Answer
from helix_dbos.errors import NotFoundError, no_session
from helix_dbos.results import AnswerResult, RunResult, Status
from helix_dbos.session.checkpoints import point_after
from helix_dbos.session.codec import from_jsonb
from helix_dbos.session.formats import decoding
from helix_dbos.session.ids import is_uuid
from helix_dbos.store import rows
from helix_dbos.store.database import Database, Row, query
from helix_dbos.store.loading import live_checkpoints
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import loads

SQL = load_queries("runs")


@dataclass(frozen=True, slots=True, kw_only=True)
class FoundRun:
    """A run, and its place in its session's stream."""

    run_id: str
    key: int
    agent: str
    status: Status
    entry: str
    start_sequence: int
    end_sequence: int | None
    head: int
    stopping: bool
    """Whether its session has been asked to stop, and has not yet."""
    has_mail: bool


@dataclass(frozen=True, slots=True)
class RunRecord:
    """A run's status and, if it has ended, its result, with state and output as JSON."""

    run_id: str
    agent: str
    status: Status
    result: RunResult | None


async def find_run(db: Database, session_id: str, run_id: str | None = None) -> FoundRun:
    """Find a run of a session, by default its current one."""
    return FoundRun(**(await _row(db, "find", session_id, run_id))._asdict())


async def read_run(db: Database, session_id: str, run_id: str | None = None) -> RunRecord:
    """Read how a run stands, by default the current one."""
    row = await _row(db, "result", session_id, run_id)
    if row.end_version is None:
        return RunRecord(row.run_id, row.agent, row.status, None)
    with decoding(f"Run '{row.run_id}'"):
        if row.state:
            state = from_jsonb(row.state)
        else:  # A later run has changed it, so this run's is rebuilt from the checkpoints.
            state = point_after(await live_checkpoints(db, row.key, row.end_version)).state
        return RunRecord(row.run_id, row.agent, row.status, rows.run_result(session_id, row, state))


async def run_at(db: Database, session_id: str, sequence: int) -> str | None:
    """The id of the run that a session's stream is in, just after this sequence."""
    found = await query(db, "read the run", SQL["at_sequence"], id=session_id, sequence=sequence)
    return str(found[0].run_id) if found else None


async def runs_after(db: Database, ended: Sequence[FoundRun]) -> dict[int, str | None]:
    """For each of these ended runs whose stream has gone on, the id of the run in which it has, by index.

    A run that has been deleted maps to `None`.
    """
    named = {"runs": [run.run_id for run in ended], "statuses": [run.status for run in ended]}
    return {row.place: row.run_id for row in await query(db, "look for later runs", SQL["later"], **named)}


async def has_paused(db: Database, run_id: str) -> bool:
    """Whether a run was paused, also if a stop has ended it since."""
    return bool(await query(db, "read the run", SQL["pause"], run=run_id))


async def answer_under(db: Database, session_id: str, call_id: str, key: str) -> AnswerResult | None:
    """If a call was already answered under this idempotency key, the result that the answer got then."""
    found = await query(db, "read the answer", SQL["answer"], id=session_id, call=call_id, key=key)
    if not found or Answer.from_json(loads(found[0].answer)).key != key:
        return None
    return AnswerResult("accepted", found[0].run_id)


async def _row(db: Database, name: str, session_id: str, run_id: str | None) -> Row:
    no_run = NotFoundError(f"Session '{session_id}' has no run {run_id!r}.")
    if run_id is not None and not is_uuid(run_id):
        raise no_run
    if not (found := await query(db, "read the run", SQL[name], id=session_id, run=run_id)):
        raise no_session(session_id)
    if found[0].run_id is None:
        raise no_run
    return found[0]
