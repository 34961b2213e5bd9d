"""Sending a write, and learning what became of it when its reply is lost."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from helix_dbos import metrics
from helix_dbos.errors import (
    CommitNotAppliedError,
    CommitOutcomeUnknownError,
    CommitStoppedError,
    HelixError,
    MailboxFullError,
    RunSupersededError,
    StaleStateError,
    StateSizeExceededError,
)
from helix_dbos.mail import MAX_TIMERS, MAX_WAITING
from helix_dbos.session.ids import new_id
from helix_dbos.session.model import Session
from helix_dbos.session.sizes import ALWAYS_FITS_BYTES, SizeCheck
from helix_dbos.session.stream import Batch
from helix_dbos.store.database import Database, DriverFailure, Queryable
from helix_dbos.store.locks import LOCK_SECONDS, waiting_for_locks
from helix_dbos.store.queries import load_queries
from helix_dbos.values.json import JsonObject, dumps, loads

SQL = load_queries("writes")
_MAX_SENDS = 5
_MAX_STATEMENT_BYTES = 2**30 - 2**20  # Past 1 GiB, Postgres just drops the connection.


class MailboxChangedError(StaleStateError):
    """A commit was to read a message that no longer waits, or to go ahead of one that does. Plan it again."""


@dataclass(slots=True, kw_only=True, eq=False)
class Write:
    """A commit, a staging write or a post, encoded and measured. Send it again after a transport error."""

    session: Session
    statement: str
    header: JsonObject
    """Says what to do. It holds users' JSON only as encoded text, so it never holds a NUL."""
    values: dict[str, str | None]
    batch: Batch
    largest: tuple[SizeCheck, int]
    """The value that is most likely the cause if Postgres refuses the write for its size, and its bytes."""
    applied: Callable[[int, str], None]
    """Brings the session in memory up to date, given its key and the id of the attempt that landed."""
    checkpointed: bool = True
    """Whether it is a commit. Any other write is read back from its own row."""
    unsettled: tuple[str, BaseException] | None = None
    """The id of an attempt that may yet land, and its error. No other is sent until `settle` has read it back."""
    refusals: int = 0
    """Attempts that did not apply although the database was answering."""
    blocked: bool = False
    """Whether the last attempt found a row locked. That is not counted in `refusals`, as a lock ends."""


async def send(db: Database, write: Write, through: Queryable | None = None) -> None:
    """Make one attempt, on the pool or `through` a tool's transaction. If this returns, the write is applied.

    After `CommitOutcomeUnknownError` it may have been applied, and sending the same `Write` again is safe.
    After any other error it has not been, and never will be.
    """
    if write.unsettled is not None and await settle(db, write):
        return
    attempt = new_id()
    try:
        if through is None:
            answer = await waiting_for_locks(partial(_attempt, db, write, attempt), blocked=write.blocked)
        else:
            answer = await _attempt(through, write, attempt)
    except DriverFailure as failure:
        if failure.kind != "lost":
            write.refusals += failure.kind == "contended" and not failure.locked
            raise _not_applied_error(write, failure) from failure.cause
        write.unsettled = (attempt, failure.cause)
        if await settle(db, write):
            return
        raise _not_applied_error(write, failure) from failure.cause
    _apply_answer(write, answer, attempt)


async def send_for_caller(db: Database, write: Write) -> None:
    """Like `send`, with a few more attempts after a transport error. They are bounded, so the caller gets an answer."""
    loop = asyncio.get_running_loop()
    began = loop.time()
    for sends in range(1, _MAX_SENDS + 1):
        try:
            return await send(db, write)
        except (CommitNotAppliedError, CommitOutcomeUnknownError):
            if sends == _MAX_SENDS or (sends > 1 and loop.time() - began > db.timeout / 2):
                raise
        await asyncio.sleep(0.025 * 2**sends)
    return None


async def send_in_transaction(transaction: Queryable, write: Write) -> None:
    """Make the write inside a caller's transaction. Its outcome is that transaction's, so nothing is read back."""
    attempt = new_id()
    try:
        _apply_answer(write, await _attempt(transaction, write, attempt), attempt)
    except DriverFailure as failure:
        raise _not_applied_error(write, failure) from failure.cause


async def _attempt(db: Queryable, write: Write, attempt: str, patience: str = f"{LOCK_SECONDS}s") -> str:
    parameters = write.values | {
        "c": dumps(write.header | {"attempt": attempt, "patience": patience}).decode()
    }
    if (size := _bytes_in(parameters.values())) > _MAX_STATEMENT_BYTES:
        raise write.largest[0].refused_by_postgres(size)
    try:
        [row] = await db.execute(write.statement, parameters)
    except DriverFailure as failure:
        write.blocked = failure.locked
        raise
    write.blocked = False
    return str(row.answer)


def _bytes_in(texts: Iterable[str | None]) -> int:
    return sum(len(text) if text.isascii() else len(text.encode()) for text in texts if text)


async def settle(db: Database, write: Write) -> bool:
    """Void the unsettled attempt and read it back. True if it was applied; false if it now never can be."""
    assert write.unsettled is not None
    attempt, cause = write.unsettled
    parameters = {
        "attempt": attempt,
        "key": write.session.key,
        "id": write.session.id,
        "staged": not write.checkpointed,
    }
    try:
        [row] = await waiting_for_locks(
            lambda patience: db.execute(SQL["read_back"], parameters | {"patience": patience})
        )
    except DriverFailure as failure:
        metrics.UNKNOWN_OUTCOMES.record(1, {"helix.kind": "commit", metrics.AGENT: write.session.agent})
        raise CommitOutcomeUnknownError(f"Reading it back failed: {failure.reason}.") from cause
    write.unsettled = None
    answer = decide(loads(row.found), write.header)
    if answer is None:
        write.refusals += 1
        return False
    _apply_answer(write, answer, attempt)
    write.session.mail_due = True  # The lost reply may have said so.
    return True


def decide(read_back: JsonObject, header: JsonObject) -> str | None:
    """Work out from a read-back what the database answered to the write, or would answer now.

    `None` means that the write was not applied, and could be if it were sent again.
    """
    if read_back["applied"] is not None:
        return str(read_back["applied"])
    now = read_back["session"] or {"key": 0, "version": 0}
    if "epoch" in header and any(now.get(name) != header[name] for name in ("run", "epoch", "owner")):
        return "superseded"
    pinned = header.get("version", now["version"])
    return None if (now["key"], now["version"]) == (header["session"], pinned) else "stale"


def _apply_answer(write: Write, answer: str, attempt: str) -> None:
    """Raise the error for a refusal. Any other answer is the session's key, and means that the write is applied."""
    name = f"Session '{write.session.id}'"
    match answer:
        case "stale":
            raise StaleStateError(f"{name} changed after it was read. Read it again.")
        case "mailbox":
            raise MailboxChangedError(f"{name} had its mail changed just now. Read it again.")
        case "superseded":
            raise RunSupersededError(f"{name} is no longer run by this process.")
        case "stopped":
            raise CommitStoppedError(f"{name} was asked to stop before this commit.")
    key, *news = answer.split()
    write.applied(int(key), attempt)
    write.session.mail_due = "mail" in news or (write.session.mail_due and not write.checkpointed)


def _not_applied_error(write: Write, failure: DriverFailure) -> HelixError:
    """The error for a write that is known not to have been applied."""
    if refusal := _mail_refusal(write.session.id, failure.sqlstate):
        return refusal
    if failure.kind == "size" and (too_large := _size_refusal(write)):
        return too_large
    if failure.kind in ("size", "rejected"):
        return failure.as_error(f"write to session '{write.session.id}'")
    return CommitNotAppliedError(
        f"Nothing was written, because {failure.reason}. {failure.advice('send it again')}"
    )


def _size_refusal(write: Write) -> StateSizeExceededError | None:
    """The error for SQLSTATE 54000, or `None` if the write is too small for its size to be the cause.

    Postgres gives that SQLSTATE for its other limits too, such as the size of a row in an app's own index.
    """
    check, size = write.largest
    if size > ALWAYS_FITS_BYTES:
        return check.refused_by_postgres(size)
    # The context and the metadata are in the header, and may be what is too large.
    size = len(dumps(write.header)) + _bytes_in(write.values.values())
    whole = replace(check, what="The write", changed_keys=())
    return whole.refused_by_postgres(size) if size > ALWAYS_FITS_BYTES else None


def _mail_refusal(session_id: str, sqlstate: str | None) -> HelixError | None:
    """The mail effects refuse a write by raising, which undoes the effects before them."""
    name = f"Session '{session_id}'"
    match sqlstate:
        case "HX001":
            return MailboxFullError(
                f"{name} has {MAX_WAITING} messages waiting, which is all that a mailbox holds. "
                "Answer or resume the session, or withdraw some."
            )
        case "HX002":
            return MailboxFullError(
                f"{name} has {MAX_TIMERS} timers, which is all that it may. Withdraw one, or replace one by its key."
            )
    return None
