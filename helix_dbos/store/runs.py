"""Reading one run: where its chunks lie, and how it ended."""

from dataclasses import dataclass

from helix_dbos.errors import NotFoundError
from helix_dbos.limits import Usage
from helix_dbos.results import PendingCall, RunResult, Status
from helix_dbos.session.codec import check_format, decoding, from_jsonb
from helix_dbos.session.model import is_uuid
from helix_dbos.store.database import Database, Row, query
from helix_dbos.store.loading import (
    MESSAGE,
    QUESTION,
    live_checkpoints,
    no_session,
    outcome_from,
    point_after,
    question_from,
    stored_message,
)
from helix_dbos.values.json import loads

_FROM_RUN = """
FROM {schema}.agent_sessions s
LEFT JOIN {schema}.agent_runs r ON r.session = s.key AND r.id = coalesce(%(run)s::uuid, s.run_id)
"""
_FIND = f"""
SELECT r.id::text, s.key, s.agent, coalesce(r.status, s.status), r.entry, r.start_sequence, s.stream_head
{_FROM_RUN} WHERE s.id = %(id)s
"""
_RESULT = f"""
SELECT r.id::text, s.key, s.agent, coalesce(r.status, s.status), r.format, r.usage, r.outcome::text, r.end_version,
    (SELECT state::text FROM {{schema}}.agent_states WHERE session = s.key AND version <= r.end_version),
    (SELECT {MESSAGE}::text FROM {{schema}}.agent_messages m, {{schema}}.agent_checkpoints k
        WHERE (m.session, m.position) = (s.key, r.reply_position)
            AND (k.session, k.version) = (s.key, r.end_version) AND NOT k.retired),
    (SELECT json_agg({QUESTION} ORDER BY p.key)::text FROM {{schema}}.agent_pending p
        WHERE p.session = s.key AND s.run_id = r.id AND NOT p.settled AND p.answer IS NULL)
{_FROM_RUN} WHERE s.id = %(id)s
"""


@dataclass(frozen=True, slots=True)
class RunPlace:
    """A run, and its place in its session's stream."""

    run_id: str
    key: int
    agent: str
    status: Status
    entry: str
    start_sequence: int
    head: int


@dataclass(frozen=True, slots=True)
class RunRecord:
    """A run's status and, if it has ended, its result, with state and output as JSON."""

    run_id: str
    agent: str
    status: Status
    result: RunResult | None

    @property
    def pending(self) -> list[PendingCall]:
        return self.result.pending if self.result else []


async def find_run(db: Database, session_id: str, run_id: str | None = None) -> RunPlace:
    """Find a run of a session, by default its current one."""
    return RunPlace(*await _row(db, _FIND, session_id, run_id))


async def read_run(db: Database, session_id: str, run_id: str | None = None) -> RunRecord:
    """Read how a run stands, by default the current one."""
    row = await _row(db, _RESULT, session_id, run_id)
    found, key, agent, status, layout, usage, outcome, version, state, reply, questions = row
    if version is None:
        return RunRecord(found, agent, status, None)
    with decoding(f"Run '{found}'"):
        check_format(layout)
        output, error = outcome_from(outcome and loads(outcome))
        result = RunResult(
            session_id=session_id,
            run_id=found,
            status=status,
            text=stored_message(session_id, loads(reply)).text if reply else "",
            output=output,
            # Once a later run has changed the state, this run's is rebuilt from the checkpoints.
            state=from_jsonb(state) if state else point_after(await live_checkpoints(db, key, version)).state,
            usage=Usage(*usage),
            pending=[question_from(asked).public(session_id) for asked in loads(questions or "[]")],
            error=error,
        )
    return RunRecord(found, agent, status, result)


async def _row(db: Database, statement: str, session_id: str, run_id: str | None) -> Row:
    no_run = NotFoundError(f"Session '{session_id}' has no run {run_id!r}.")
    if run_id is not None and not is_uuid(run_id):
        raise no_run
    rows = await query(db, "read the run", statement, id=session_id, run=run_id)
    if not rows:
        raise no_session(session_id)
    if rows[0][0] is None:
        raise no_run
    return rows[0]
