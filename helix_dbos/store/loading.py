"""Reading a session whole, as it is now or as it was at a checkpoint. Each read is one statement."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from helix_dbos.answers import Answer
from helix_dbos.errors import CorruptRowError, HelixError, HistoryIncompleteError, NotFoundError
from helix_dbos.limits import Usage
from helix_dbos.messages import Message
from helix_dbos.session.codec import check_format, decoding, from_jsonb, message_from, micros, moment
from helix_dbos.session.commits import Rewind
from helix_dbos.session.model import Progress, Question, Session, Staged, Stop
from helix_dbos.store.database import Executor, query
from helix_dbos.values.json import Json, JsonObject, loads
from helix_dbos.values.patches import apply

MESSAGE = f"json_build_array(m.position, m.format, m.body, m.role, m.run_id, {micros('m.created_at')})"
QUESTION = f"""json_build_array(p.format, p.call_id, p.kind, p.request, {micros("p.created_at")},
    {micros("p.expires_at")}, p.answer)"""

_SESSION = f"""
SELECT json_build_object(
    'format', greatest(s.format, t.format, r.format), 'key', s.key, 'agent', s.agent, 'user_id', s.user_id,
    'context', s.context::text, 'metadata', s.metadata::text, 'parent', s.parent, 'depth', s.depth,
    'delegated', s.delegated, 'status', s.status, 'version', s.version, 'run_id', s.run_id, 'epoch', s.epoch,
    'owner', s.owner, 'stop', s.stop, 'head', s.stream_head, 'progress', s.progress, 'count', s.message_count,
    'outcome', r.outcome,
    'committed', (SELECT stream_head FROM {{schema}}.agent_checkpoints WHERE session = s.key AND version = s.version),
    'staged', (SELECT json_agg(json_build_array(format, call_id, starts, result, writes::text, wave, final))
        FROM {{schema}}.agent_staging WHERE session = s.key),
    'questions', (SELECT json_agg({QUESTION} ORDER BY p.key)
        FROM {{schema}}.agent_pending p WHERE p.session = s.key AND NOT p.settled),
    'asked', (SELECT json_agg(call_id) FROM {{schema}}.agent_pending WHERE session = s.key),
    'repeated', (SELECT json_build_array(id, start_sequence, fingerprint)
        FROM {{schema}}.agent_runs WHERE session = s.key AND idempotency_key = CAST(%(idempotency_key)s AS text))
    )::text,
    t.state::text,
    (SELECT string_agg(changes::text, E'\\n' ORDER BY version) FROM {{schema}}.agent_checkpoints
        WHERE session = s.key AND version > greatest(t.version, coalesce(r.end_version, r.start_version))),
    (SELECT json_agg({MESSAGE} ORDER BY m.position)::text FROM {{schema}}.agent_messages m
        WHERE m.session = s.key AND CAST(%(history)s AS boolean))
FROM {{schema}}.agent_sessions s
LEFT JOIN {{schema}}.agent_states t ON t.session = s.key
LEFT JOIN {{schema}}.agent_runs r ON r.id = s.run_id
WHERE s.id = %(id)s
"""

_BARE_COLUMNS = ("key", "agent", "status", "version", "run_id", "epoch", "owner", "head")
_BARE = """
SELECT key, agent, status, version, run_id::text, epoch, owner::text, stream_head, stop,
    ARRAY(SELECT call_id FROM {schema}.agent_pending WHERE session = s.key AND NOT settled AND answer IS NULL)
FROM {schema}.agent_sessions s WHERE id = %(id)s
"""

_CHECKPOINTS = """
SELECT id::text, version, message_count, stream_head, step, changes::text, format
FROM {schema}.agent_checkpoints
WHERE session = CAST(%(key)s AS bigint) AND version <= CAST(%(version)s AS bigint) AND NOT retired
ORDER BY version
"""


@dataclass(frozen=True, slots=True)
class Loaded:
    """A session, and the facts about it that no commit needs."""

    session: Session
    committed_head: int
    """The stream's head at the last commit."""
    output: Json
    error: HelixError | None
    repeated: tuple[str, int, str] | None
    """The id, start sequence and fingerprint of the run that has the idempotency key asked about."""


def no_session(session_id: str) -> NotFoundError:
    return NotFoundError(f"There is no session '{session_id}'.")


async def load(
    executor: Executor, session_id: str, *, history: bool = True, idempotency_key: str | None = None
) -> Loaded | None:
    """Read a session, or return `None` if there is none. A history with a gap or a bad row is refused."""
    rows = await query(
        executor,
        "read the session",
        _SESSION,
        id=session_id,
        history=history,
        idempotency_key=idempotency_key,
    )
    if not rows:
        return None
    head, state, changes, messages = rows[0]
    with decoding(f"Session '{session_id}'"):
        row = loads(head)
        session = _session(session_id, row)
        session.state = fold_changes(from_jsonb(state), changes.split("\n") if changes else [])
        session.inherited_writes = any(staged.writes for staged in session.staged.values())
        session.state_lag = len(changes or "")
        session.size = len(state) + len(messages or "")
        output, error = outcome_from(row["outcome"])
    if history:
        session.messages = _history(session_id, messages, row["count"])
        # A call whose child's question was lifted stays used, also once a rewind has taken it away.
        session.call_ids.update([asked.partition(".")[0] for asked in session.call_ids])
        session.call_ids.update(call.tool_call_id for message in session.messages for call in message.calls)
    return Loaded(session, row["committed"], output, error, row["repeated"])


async def load_existing(executor: Executor, session_id: str, *, history: bool = True) -> Loaded:
    """Like `load`, but a missing session is a `NotFoundError`."""
    if (loaded := await load(executor, session_id, history=history)) is None:
        raise no_session(session_id)
    return loaded


async def load_to_end(executor: Executor, session_id: str) -> tuple[Session, HelixError | None]:
    """A session whole or, with the reason why not, as much of it as ending its run takes."""
    try:
        return (await load_existing(executor, session_id)).session, None
    except (HistoryIncompleteError, CorruptRowError) as damage:
        reason = damage
    with suppress(CorruptRowError):
        return (await load_existing(executor, session_id, history=False)).session, reason
    if not (rows := await query(executor, "read the session", _BARE, id=session_id)):
        raise no_session(session_id)
    *columns, stop, asked = rows[0]
    session = Session(
        id=session_id, **dict(zip(_BARE_COLUMNS, columns, strict=True)), stop=stop and Stop(*stop)
    )
    now = datetime.now(UTC)
    for call_id in asked:
        session.questions[call_id] = Question(
            call_id=call_id, kind="client", tool_name="", arguments={}, created_at=now
        )
    return session, reason


def _session(session_id: str, row: JsonObject) -> Session:
    check_format(row["format"])
    plain = (
        "key",
        "agent",
        "user_id",
        "parent",
        "depth",
        "delegated",
        "status",
        "version",
        "run_id",
        "epoch",
    )
    step, turn_steps, forced, counts, unfinished, cursors = row["progress"]
    questions = map(question_from, row["questions"] or ())
    return Session(
        id=session_id,
        **{name: row[name] for name in (*plain, "owner", "head")},
        context=from_jsonb(row["context"]),
        metadata=from_jsonb(row["metadata"]),
        stop=row["stop"] and Stop(*row["stop"]),
        progress=Progress(step, turn_steps, forced, Usage(*counts), unfinished, cursors),
        staged=dict(map(_staged, row["staged"] or ())),
        questions={question.call_id: question for question in questions},
        call_ids=set(row["asked"] or ()),
    )


def _staged(row: list[Any]) -> tuple[str, Staged]:
    layout, call_id, starts, body, writes, wave, final = row
    check_format(layout)
    result = body and message_from(body, "tool")
    return call_id, Staged(starts, result, from_jsonb(writes) if writes else [], wave, final)


def question_from(row: list[Any]) -> Question:
    """Decode what `QUESTION` selects."""
    layout, call_id, kind, request, created_at, expires_at, answer = row
    check_format(layout)
    return Question(
        call_id=call_id,
        kind=kind,
        tool_name=request["toolName"],
        arguments=request["arguments"],
        created_at=moment(created_at),
        expires_at=expires_at and moment(expires_at),
        result_schema=request["resultSchema"],
        via=request["via"] and tuple(request["via"]),
        answer=answer and Answer.from_json(answer),
    )


def stored_message(session_id: str, row: list[Any]) -> Message:
    """Decode what `MESSAGE` selects."""
    with decoding(f"Message {row[0]} of session '{session_id}'"):
        check_format(row[1])
        return message_from(*row[2:])


def outcome_from(outcome: JsonObject | None) -> tuple[Json, HelixError | None]:
    """A run's output and error."""
    outcome = outcome or {}
    return outcome.get("output"), HelixError.from_json(outcome["error"]) if "error" in outcome else None


def _history(session_id: str, text: str | None, count: int) -> list[Message]:
    problem = f"The history of session '{session_id}' cannot be read whole"
    try:
        with decoding("It"):
            rows = loads(text) if text else []
        messages = [stored_message(session_id, row) for row in rows]
    except CorruptRowError as error:
        raise HistoryIncompleteError(f"{problem}. {error}") from error
    if len(rows) != count or (rows and rows[-1][0] != count - 1):
        raise HistoryIncompleteError(
            f"{problem}: {len(rows)} of its {count} messages are stored. Restore them."
        )
    return messages


def fold_changes(state: JsonObject, changes: list[str]) -> JsonObject:
    """Apply checkpoints' `changes` columns, in order."""
    folded: JsonObject = apply(state, (operation for text in changes for operation in from_jsonb(text)))
    return folded


@dataclass(frozen=True, slots=True)
class Mark:
    """A live checkpoint, as a rewind or a fork needs it."""

    id: str
    version: int
    message_count: int
    stream_head: int
    step: int
    changes: str | None


async def live_checkpoints(executor: Executor, key: int, version: int) -> list[Mark]:
    """The checkpoints up to `version` that no rewind has retired, oldest first."""
    rows = await query(executor, "read the checkpoints", _CHECKPOINTS, key=key, version=version)
    with decoding("A checkpoint"):
        check_format(max((row[-1] for row in rows), default=0))
    return [Mark(*row[:-1]) for row in rows]


def point_after(marks: list[Mark]) -> Rewind:
    """Where a session stood after these checkpoints, which are its first ones."""
    with decoding("A checkpoint"):
        state = fold_changes({}, [mark.changes for mark in marks if mark.changes])
    if not marks:
        return Rewind(0, 0, 0, state)
    return Rewind(marks[-1].version, marks[-1].message_count, marks[-1].stream_head, state)
