"""Waiting for a locked row without holding a connection, which other sessions need.

A statement's `patience` is the `lock_timeout` that it sets. It is short, and the rest of the wait is in this process.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from helix_dbos.errors import CommitNotAppliedError, CommitOutcomeUnknownError
from helix_dbos.store.database import Database, DriverFailure, Parameters, Row

T = TypeVar("T")

LOCK_SECONDS = 5
"""How long one write waits for a row, in all."""
_FIRST_PATIENCE = "25ms"
"""Enough for our own writers, each of which holds a lock for one statement."""
_LATER_PATIENCE = "2ms"
_LONGEST_PAUSE_SECONDS = 0.4


async def waiting_for_locks(attempt: Callable[[str], Awaitable[T]], *, blocked: bool = False) -> T:
    """Repeat a statement until it gets its locks. `attempt` is told how long Postgres itself may wait for one.

    Pass `blocked` if the row is already known to be locked. Raises the last `DriverFailure` if the time runs out.
    """
    deadline, pause = time.monotonic() + LOCK_SECONDS, _LONGEST_PAUSE_SECONDS if blocked else 0.01
    patience = _LATER_PATIENCE if blocked else _FIRST_PATIENCE
    while True:
        try:
            return await attempt(patience)
        except DriverFailure as failure:
            if not failure.locked or time.monotonic() > deadline:
                raise
        await asyncio.sleep(pause)
        patience, pause = _LATER_PATIENCE, min(2 * pause, _LONGEST_PAUSE_SECONDS)


async def repeat_until_known(db: Database, action: str, statement: str, parameters: Parameters) -> list[Row]:
    """Run a write that is safe to repeat, with up to three tries. The statement must take a `patience` parameter."""
    lost = False
    for _ in range(3):
        try:
            return await waiting_for_locks(
                lambda patience: db.execute(statement, {**parameters, "patience": patience})
            )
        except DriverFailure as failure:
            if failure.kind in ("size", "rejected"):
                raise failure.as_error(action) from failure.cause
            lost, last = lost or failure.kind == "lost", failure
            if failure.locked:
                break
    if lost:
        raise CommitOutcomeUnknownError(f"Could not {action} for certain: {last.reason}.") from last.cause
    raise CommitNotAppliedError(
        f"Could not {action}, because {last.reason}. Nothing was written. {last.advice('send it again')}"
    ) from last.cause
