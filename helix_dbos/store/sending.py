"""Sending a write, and learning what became of it when its reply is lost."""

from collections.abc import Callable
from dataclasses import dataclass

from helix_dbos.errors import (
    CommitNotAppliedError,
    CommitOutcomeUnknownError,
    CommitStoppedError,
    HelixError,
    RunSupersededError,
    StaleStateError,
)
from helix_dbos.session.model import Session, new_id
from helix_dbos.session.sizes import Measured
from helix_dbos.store.database import Database, DriverFailure, Executor
from helix_dbos.store.stream_log import Batch
from helix_dbos.values.json import JsonObject, dumps, loads

_READ_BACK = "SELECT {schema}.agent_read_back_v1(%(attempt)s, %(key)s::bigint, %(id)s, %(staged)s)"
_MAX_STATEMENT_BYTES = 2**30 - 2**20  # Past 1 GiB, Postgres just drops the connection.


@dataclass(slots=True, kw_only=True, eq=False)
class Write:
    """A commit or a staging write, encoded and measured. Send it again after a transport error."""

    session: Session
    statement: str
    header: JsonObject
    """Says what to do. It holds users' JSON only as encoded text, so it never holds a NUL."""
    values: dict[str, str | None]
    batch: Batch
    largest: tuple[Measured, int]
    """The value that a size refusal from Postgres is about, and its bytes."""
    applied: Callable[[int], None]
    """Brings the session in memory up to date, given its key."""
    staging: bool = False
    unsettled: tuple[str, BaseException] | None = None
    """An attempt that may yet land, and how it failed. No other is sent until it is settled."""
    refusals: int = 0
    """Attempts that did not apply although the database was answering."""


def pinned(session: Session, *, fenced: bool = True) -> JsonObject:
    """The part of a header that ties a write to the version, and to the run and its owner."""
    header: JsonObject = {"session": session.key, "version": session.version}
    if fenced:
        header |= {"run": session.run_id, "epoch": session.epoch, "owner": session.owner}
    return header


async def send(db: Database, write: Write, through: Executor | None = None) -> None:
    """Make one attempt. Returns if the write is applied; each error says for certain that it is not.

    The exception is `CommitOutcomeUnknownError`, after which sending the same `Write` again is safe.
    """
    if write.unsettled is not None and await settle(db, write):
        return
    attempt = new_id()
    try:
        answer = await _attempt(through or db, write, attempt)
    except DriverFailure as failure:
        if failure.kind != "lost":
            write.refusals += failure.kind == "contended"
            raise _definite(write, failure) from failure.cause
        write.unsettled = (attempt, failure.cause)
        if await settle(db, write):
            return
        raise _definite(write, failure) from failure.cause
    _conclude(write, answer)


async def send_in_transaction(transaction: Executor, write: Write) -> None:
    """Make the write inside a caller's transaction. Its outcome is that transaction's, so nothing is read back."""
    try:
        _conclude(write, await _attempt(transaction, write, new_id()))
    except DriverFailure as failure:
        raise _definite(write, failure) from failure.cause


async def _attempt(executor: Executor, write: Write, attempt: str) -> str:
    parameters = write.values | {"c": dumps(write.header | {"attempt": attempt}).decode()}
    size = sum(len(text) if text.isascii() else len(text.encode()) for text in parameters.values() if text)
    if size > _MAX_STATEMENT_BYTES:
        raise write.largest[0].refused_by_postgres(size)
    [(answer,)] = await executor.execute(write.statement, parameters)
    return str(answer)


async def settle(db: Database, write: Write) -> bool:
    """Void the unsettled attempt and read it back. True if it was applied; false if it now never can be."""
    assert write.unsettled is not None
    attempt, cause = write.unsettled
    parameters = {
        "attempt": attempt,
        "key": write.session.key,
        "id": write.session.id,
        "staged": write.staging,
    }
    try:
        [(found,)] = await db.execute(_READ_BACK, parameters)
    except DriverFailure as failure:
        raise CommitOutcomeUnknownError(f"Reading it back failed: {failure.reason}.") from cause
    write.unsettled = None
    answer = decide(loads(found), write.header)
    if answer is None:
        write.refusals += 1
        return False
    _conclude(write, answer)
    return True


def decide(read_back: JsonObject, header: JsonObject) -> str | None:
    """Give the answer that the write's own reply held, or would hold now. `None`: nothing stands in its way."""
    if read_back["applied"] is not None:
        return str(read_back["applied"])
    now = read_back["session"] or {"key": 0, "version": 0}
    if "epoch" in header and any(now.get(name) != header[name] for name in ("run", "epoch", "owner")):
        return "superseded"
    return None if (now["key"], now["version"]) == (header["session"], header["version"]) else "stale"


def _conclude(write: Write, answer: str) -> None:
    name = f"Session '{write.session.id}'"
    match answer:
        case "stale":
            raise StaleStateError(f"{name} changed after it was read. Read it again.")
        case "superseded":
            raise RunSupersededError(f"{name} is no longer run by this process.")
        case "stopped":
            raise CommitStoppedError(f"{name} was asked to stop before this commit.")
    write.applied(int(answer))


def _definite(write: Write, failure: DriverFailure) -> HelixError:
    if failure.kind == "size":
        return write.largest[0].refused_by_postgres(write.largest[1])
    if failure.kind == "rejected":
        return failure.as_error(f"write to session '{write.session.id}'")
    return CommitNotAppliedError(f"Nothing was written, because {failure.reason}. Send it again.")
