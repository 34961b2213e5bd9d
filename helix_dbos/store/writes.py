"""Turning a commit or a staged call into a `Write`: encoded, measured, and ready to send."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

from helix_dbos.limits import StoreLimits
from helix_dbos.session.codec import message_body
from helix_dbos.session.commits import Commit
from helix_dbos.session.effects.base import Effect, Encoding, LooseEffect
from helix_dbos.session.effects.files import KeepContents
from helix_dbos.session.effects.history import AppendMessages, RebuildIndex
from helix_dbos.session.effects.runs import OpenRun
from helix_dbos.session.effects.state import SaveState
from helix_dbos.session.formats import SESSION_FORMAT, more_progress
from helix_dbos.session.model import Session, StagedCall
from helix_dbos.session.sizes import ALWAYS_FITS_BYTES, SizeCheck
from helix_dbos.session.stream import Batch, NewChunk, number
from helix_dbos.store.database import Database, DriverFailure
from helix_dbos.store.excerpts import without_last_result
from helix_dbos.store.sending import SQL, Write
from helix_dbos.values.json import Json, JsonObject, dumps
from helix_dbos.values.patches import changed_keys


def encode_commit(
    session: Session, commit: Commit, limits: StoreLimits, buffered: Sequence[NewChunk] = ()
) -> Write:
    """Encode a commit after any chunks still buffered. Raises `StateSizeExceededError` if it cannot fit."""
    batch = number(session, [*buffered, *commit.chunks])
    if commit.counters:
        batch.progress = replace(batch.progress, **commit.counters)
    encoding = Encoding(
        session=session,
        limits=limits,
        kind=commit.kind,
        operation=commit.operation,
        progress=batch.progress,
        needs_exact_state=any(effect.needs_exact_state for effect in commit.effects),
        state_check=SizeCheck("The state", commit.operation, session.id, changed_keys(commit.changes)),
        state_lag=session.state_lag,
        state_size=session.state_size,
    )
    effects = sorted([*_upkeep(session, commit, encoding), *commit.effects], key=attrgetter("phase"))
    header: JsonObject = {**_commit_header(session, commit, batch), "effects": []}
    for effect in effects:
        header |= effect.precondition()
        if (arguments := effect.encode(encoding)) is not None:
            header["effects"].append({effect.name: arguments})
    chunks = batch.text
    if commit.kind == "step":  # Other kinds may rewind, and so move the positions of their messages.
        chunks, excerpt = without_last_result(chunks, commit.chunks, encoding.messages, session.history.end)
        header |= {"excerpt": excerpt.column} if excerpt else {}

    def applied(key: int, attempt: str) -> None:
        session.key, session.version, session.checkpoint_id = key, session.version + 1, attempt
        session.state_lag, session.state_size = encoding.state_lag, encoding.state_size
        session.size += len(encoding.messages) + len(encoding.changes)
        batch.apply(session)
        for effect in effects:
            effect.apply(session)

    return Write(
        session=session,
        statement=SQL["commit"],
        header=header,
        values={
            "messages": encoding.messages.decode() or None,
            "chunks": chunks or None,
            "changes": encoding.changes.decode() or None,
            "state": encoding.state.decode() or None,
        },
        batch=batch,
        largest=(encoding.state_check, len(encoding.state or encoding.changes or encoding.messages)),
        applied=applied,
    )


def _upkeep(session: Session, commit: Commit, encoding: Encoding) -> list[Effect]:
    """The effects that no planner asks for: keeping attachments, and updating the index and the state's row."""
    effects: list[Effect] = []
    if not session.history.indexed and session.history.base == 0:
        effects.append(RebuildIndex())
    if (appended := commit.find(AppendMessages)) and (contents := appended.contents):
        effects.append(KeepContents(contents))
    behind = not session.key or (encoding.needs_exact_state and session.state_lag > 0)
    if behind and commit.find(SaveState) is None:
        effects.append(SaveState(session.state, []))
    return effects


def _header(session: Session, batch: Batch, *, fenced: bool) -> JsonObject:
    """The header keys that every write has: the expected version, the run's fence, and its chunks' first sequence."""
    header = {"session": session.key, "version": session.version, "format": SESSION_FORMAT}
    fence = {"run": session.run_id, "epoch": session.epoch, "owner": session.owner} if fenced else {}
    return {**header, **fence, "first": batch.first, "progress": batch.progress.column}


def _commit_header(session: Session, commit: Commit, batch: Batch) -> JsonObject:
    opening = commit.find(OpenRun)
    header = _header(session, batch, fenced=opening is None and session.running)
    header |= {"kind": commit.kind, "step": batch.progress.step}
    if more := more_progress(batch.progress.more, batch.progress.usage):
        header["moreProgress"] = dumps(more).decode()
    if commit.despite_stop:
        header["stopping"] = True
    if opening is not None and not session.key:
        columns = ("id", "agent", "tenant_id", "user_id", "parent", "depth", "companion", "delegated")
        header["create"] = {name: getattr(session, name) for name in columns} | {"run_id": opening.run_id}
    return header


def measure_writes(
    session: Session, call_id: str, staged: StagedCall, limits: StoreLimits
) -> tuple[SizeCheck, bytes]:
    """Encode a call's state writes. Raises `StateSizeExceededError` if they are known not to fit."""
    check = SizeCheck("The tool's state write", "stage", session.id, changed_keys(staged.writes), call_id)
    return check, check.jsonb(staged.writes, limits.max_staged_write_bytes) if staged.writes else b""


def encode_staging(
    session: Session,
    call_id: str,
    staged: StagedCall,
    limits: StoreLimits,
    chunks: Sequence[NewChunk] = (),
    effects: Sequence[LooseEffect] = (),
) -> Write:
    """Encode a call's start mark or result. A stop does not refuse it: work that was done is kept."""
    check, writes = measure_writes(session, call_id, staged, limits)
    batch = number(session, chunks)
    call: JsonObject = {"call": call_id, "starts": staged.starts, "wave": staged.group, "final": staged.final}
    if staged.wait is not None:
        call["wait"] = dumps(staged.wait.to_json()).decode()
    if effects:
        call["effects"] = [{effect.name: effect.arguments(session.id, limits)} for effect in effects]

    def applied(key: int, attempt: str) -> None:
        batch.apply(session)
        session.staged[call_id] = staged

    return Write(
        session=session,
        statement=SQL["stage"],
        header=_header(session, batch, fenced=True) | call | {"stopping": True},
        values={
            "result": message_body(staged.result).decode() if staged.result else None,
            "chunks": batch.text or None,
            "writes": writes.decode() or None,
        },
        batch=batch,
        largest=(check, len(writes)),
        applied=applied,
        checkpointed=False,
    )


async def check_state_fits(db: Database, check: SizeCheck, state: Json, limit: int | None) -> None:
    """Raise if a commit of this state would be refused for its size. Only Postgres can judge a huge one."""
    text = check.jsonb(state, limit)
    if len(text) > ALWAYS_FITS_BYTES:
        try:
            await db.execute(SQL["try_jsonb"], {"value": text.decode()})
        except DriverFailure as failure:
            if failure.kind == "size":  # Any other failure is ignored, as the commit checks again.
                raise check.refused_by_postgres(len(text)) from failure.cause
