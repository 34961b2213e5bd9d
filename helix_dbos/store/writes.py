"""Turning a `Commit` or a staged call into a `Write`: encoded, measured, and ready to send."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from helix_dbos.errors import ABANDONED
from helix_dbos.limits import StoreLimits
from helix_dbos.messages import SYNTHETIC, TOOL_FAILED, Message
from helix_dbos.session.codec import message_body, microseconds_of, to_jsonb, usage_counts
from helix_dbos.session.commits import Commit, Ending, Opening
from helix_dbos.session.model import Session, Staged, reply_position
from helix_dbos.session.sizes import ALWAYS_FITS_BYTES, Measured
from helix_dbos.store.sending import Write, pinned
from helix_dbos.store.stream_log import Batch, Line, number
from helix_dbos.values.json import JsonObject, dumps
from helix_dbos.values.patches import changed_keys

_COMMIT = "SELECT {schema}.agent_commit_v1(%(c)s, %(messages)s, %(chunks)s, %(changes)s, %(state)s)"
_STAGE = "SELECT {schema}.agent_stage_v1(%(c)s, %(result)s, %(chunks)s, %(writes)s)"
_INLINE_STATE_BYTES = 1800  # Up to here a row stays in its page, where its dead versions are reused.


def bind_commit(
    session: Session, commit: Commit, limits: StoreLimits, buffered: Sequence[Line] = ()
) -> Write:
    """Encode a commit after any chunks still buffered. Raises `StateSizeExceededError` if it cannot fit."""
    batch = number(session, [*buffered, *commit.lines])
    if commit.counters:
        batch = replace(batch, progress=replace(batch.progress, **commit.counters))
    measured = Measured("The state", commit.operation, session.id, changed_keys(commit.changes))
    state, changes, lag = _state_columns(session, commit, measured, limits)
    messages = b"\n".join(_message_line(session, commit, message, limits) for message in commit.messages)
    return Write(
        session=session,
        statement=_COMMIT,
        header=_header(session, commit, batch, limits),
        values={
            "messages": messages.decode() or None,
            "chunks": batch.text or None,
            "changes": changes.decode() or None,
            "state": state.decode() or None,
        },
        batch=batch,
        largest=(measured, len(state) or len(changes) or len(messages)),
        applied=partial(_apply, session, commit, batch, lag, len(messages) + len(changes)),
    )


def _state_columns(
    session: Session, commit: Commit, measured: Measured, limits: StoreLimits
) -> tuple[bytes, bytes, int]:
    """The state row if it is due to be written, the changes, and the lag that remains."""
    exact = commit.opening is not None or commit.ending is not None or commit.rewind is not None
    if commit.state is None:
        due = not session.key or (exact and session.state_lag > 0)
        return (measured.jsonb(session.state, None), b"", 0) if due else (b"", b"", session.state_lag)
    state = measured.jsonb(commit.state, limits.max_state_bytes)
    changes = measured.jsonb(commit.changes, None) if commit.changes else b""
    lag = session.state_lag + len(changes)
    # Rewriting only when the changes have caught up with half the state keeps a run's writes linear.
    if exact or not _INLINE_STATE_BYTES < len(state) < ALWAYS_FITS_BYTES or 2 * lag > len(state):
        return state, changes, 0
    return b"", changes, lag


def _message_line(session: Session, commit: Commit, message: Message, limits: StoreLimits) -> bytes:
    at = microseconds_of(message.created_at)
    if message.role == "tool":
        call_id = message.tool_result.tool_call_id
        staged = session.staged.get(call_id)
        if staged is not None and staged.stored and staged.result is message:
            return f"staged {at} {call_id}".encode()
    body = message_body(message)
    # A failure is bounded, and so is an answer that a stop closes its step with. No limit may refuse those.
    if message.role != "tool" or (commit.kind == "step" and not message.metadata.get(TOOL_FAILED)):
        what = "The model's reply" if message.role == "assistant" else "The message"
        operation = "append" if message.role == "user" else commit.operation
        Measured(what, operation, session.id).check(len(body), limits.max_message_bytes)
    return f"{message.role} {at} ".encode() + body


def _header(session: Session, commit: Commit, batch: Batch, limits: StoreLimits) -> JsonObject:
    header = pinned(session, fenced=commit.opening is None and session.running)
    header |= {"kind": commit.kind, "first": batch.first, "step": batch.progress.step}
    header["progress"] = batch.progress.text
    optional = {
        "unstage": list(commit.unstage),
        "marks": list(commit.marks),
        "rewrites": {call_id: to_jsonb(writes).decode() for call_id, writes in commit.rewrites.items()},
        "settle": list(commit.settle),
        "stopping": commit.stopping,
        "truncate": commit.rewind
        and {"version": commit.rewind.version, "count": commit.rewind.message_count},
        "copy": commit.copy_of and {"session": commit.copy_of[0], "version": commit.copy_of[1]},
        "end": commit.ending and _ending(session, commit, commit.ending, batch, limits),
    }
    header |= {name: value for name, value in optional.items() if value}
    if commit.messages and any(map(_cut_short, session.staged.values())):
        failed = commit.ending is not None and commit.ending.status == "failed"
        header["stop_children"] = ["abort" if failed else "interrupt", ABANDONED]
    if commit.opening is not None:
        header |= _opening(session, commit.opening, limits)
    if commit.ask or commit.answers:
        header |= _questions(session, commit, limits)
    return header


def _cut_short(staged: Staged) -> bool:
    """Whether a call may have left a child behind: it has no result, or a deploy took its tool away."""
    return staged.result is None or staged.result.metadata.get(SYNTHETIC, {}).get("kind") == "outcome_unknown"


def _opening(session: Session, opening: Opening, limits: StoreLimits) -> JsonObject:
    run = {"id": opening.run_id, "entry": opening.entry, "owner": opening.owner}
    header: JsonObject = {"open": run | {"key": opening.idempotency_key, "fingerprint": opening.fingerprint}}
    for name, value in (("context", opening.context), ("metadata", opening.metadata)):
        if value is not None:
            header[name] = (
                Measured(f"The {name}", "state", session.id).jsonb(value, limits.max_state_bytes).decode()
            )
    if lineage := opening.lineage:
        header["parent"] = {"key": lineage.key, "run": lineage.run_id, "epoch": lineage.epoch}
    if not session.key:
        header["create"] = {"id": session.id, "agent": session.agent, "user_id": session.user_id}
        header["create"] |= {"parent": session.parent, "depth": session.depth, "delegated": session.delegated}
        header["create"]["companion"] = lineage and lineage.companion
    return header


def _ending(
    session: Session, commit: Commit, ending: Ending, batch: Batch, limits: StoreLimits
) -> JsonObject:
    outcome = None
    if ending.error is not None:
        outcome = dumps({"error": ending.error.to_json()})
    elif ending.output is not None:
        Measured("The output", "state", session.id).check(len(dumps(ending.output)), limits.max_state_bytes)
        outcome = dumps({"output": ending.output})
    return {
        "status": ending.status,
        "usage": "{" + ",".join(map(str, usage_counts(batch.progress.usage))) + "}",
        "reply": reply_position(session.messages, list(commit.messages)),
        "outcome": outcome and outcome.decode(),
    }


def _questions(session: Session, commit: Commit, limits: StoreLimits) -> JsonObject:
    if commit.ask:
        requests = [question.request() for question in commit.ask]
        Measured("The pending calls' input", "state", session.id).check(
            sum(map(len, requests)), limits.max_state_bytes
        )
        return {
            "ask": [
                {"id": asked.call_id, "kind": asked.kind, "request": request.decode()}
                | {"at": asked.created_at, "until": asked.expires_at}
                for asked, request in zip(commit.ask, requests, strict=True)
            ]
        }
    return {"answers": {call: dumps(answer.to_json()).decode() for call, answer in commit.answers.items()}}


def _apply(session: Session, commit: Commit, batch: Batch, lag: int, size: int, key: int) -> None:
    """Do in memory what the commit did in the database."""
    session.key = key
    session.version = (commit.copy_of[1] if commit.copy_of else session.version) + 1
    session.head, session.progress = batch.last, batch.progress
    session.state_lag = lag
    session.size += size
    if commit.state is not None:
        session.state = commit.state
    if commit.rewind is not None:
        del session.messages[commit.rewind.message_count :]
    if opening := commit.opening:
        session.run_id, session.owner, session.epoch = opening.run_id, opening.owner, 1
        session.status = "active" if opening.owner else "queued"
        session.context = session.context if opening.context is None else opening.context
        session.metadata = session.metadata if opening.metadata is None else opening.metadata
    for message in commit.messages:
        stored = Message(
            message.role, message.parts, message.metadata, message.id, session.run_id, message.created_at
        )
        session.messages.append(stored)
        session.call_ids.update(call.tool_call_id for call in message.calls)
    for call_id in commit.unstage:
        session.staged.pop(call_id, None)
    session.staged |= dict.fromkeys(commit.marks, Staged(starts=1))
    for call_id, writes in commit.rewrites.items():
        session.staged[call_id] = replace(session.staged[call_id], writes=writes)
    for call_id, answer in commit.answers.items():
        session.questions[call_id] = replace(session.questions[call_id], answer=answer)
    for call_id in commit.settle:
        session.questions.pop(call_id, None)
    session.questions |= {question.call_id: question for question in commit.ask}
    session.call_ids.update(question.call_id for question in commit.ask)
    if commit.ending is not None:
        session.status, session.owner, session.stop = commit.ending.status, None, None


def measure_writes(
    session: Session, call_id: str, staged: Staged, limits: StoreLimits
) -> tuple[Measured, bytes]:
    """Encode a call's state writes. Raises `StateSizeExceededError` if they are known not to fit."""
    measured = Measured("The tool's state write", "stage", session.id, changed_keys(staged.writes), call_id)
    return measured, measured.jsonb(staged.writes, limits.max_staged_write_bytes) if staged.writes else b""


def bind_stage(
    session: Session, call_id: str, staged: Staged, limits: StoreLimits, lines: Sequence[Line] = ()
) -> Write:
    """Encode a call's start mark or result. A stop does not refuse it: work that was done is kept."""
    measured, writes = measure_writes(session, call_id, staged, limits)
    batch = number(session, lines)
    header = pinned(session) | {"stopping": True, "first": batch.first, "progress": batch.progress.text}

    def applied(key: int) -> None:
        session.head, session.progress = batch.last, batch.progress
        session.staged[call_id] = staged

    return Write(
        session=session,
        statement=_STAGE,
        header=header
        | {"call": call_id, "starts": staged.starts, "wave": staged.wave, "final": staged.final},
        values={
            "result": message_body(staged.result).decode() if staged.result else None,
            "chunks": batch.text or None,
            "writes": writes.decode() or None,
        },
        batch=batch,
        largest=(measured, len(writes)),
        applied=applied,
        staging=True,
    )
