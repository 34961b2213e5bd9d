"""Removing what is old, a small batch to a statement."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from helix_dbos.store.database import Database, query
from helix_dbos.store.queries import load_queries

SQL = load_queries("retention")


@dataclass(frozen=True, slots=True)
class Tree:
    """A root session and all beneath it. Once it is deleted, `epochs` says how many each of its runs had."""

    sessions: int
    epochs: Mapping[str, int]


async def expire_chunks(db: Database, age: timedelta, limit: int) -> int:
    """Drop the chunks of some runs that ended at least `age` ago, and return how many runs that was."""
    [row] = await query(db, "expire stream chunks", SQL["expire_chunks"], age=age, limit=limit)
    return int(row.expired)


async def expire_voids(db: Database, age: timedelta, limit: int) -> int:
    """Drop some void checkpoints that are at least `age` old, and return how many."""
    [row] = await query(db, "expire void checkpoints", SQL["expire_voids"], age=age, limit=limit)
    return int(row.expired)


async def expire_signals(db: Database, age: timedelta, limit: int) -> int:
    """Drop some signals that are at least `age` old and that no call still waits for, and return how many."""
    [row] = await query(db, "expire signals", SQL["expire_signals"], age=age, limit=limit)
    return int(row.expired)


async def expire_child_stops(db: Database, age: timedelta) -> list[str]:
    """Give up the stops that nobody has delivered in `age`, and return their children's ids."""
    return [row.child_id for row in await query(db, "expire old stops", SQL["expire_child_stops"], age=age)]


async def scan_roots(db: Database, age: timedelta, after: int, limit: int) -> tuple[int | None, list[int]]:
    """Look at the sessions past a key. Returns the last key seen, if any, and the roots idle for `age`."""
    [row] = await query(db, "find old sessions", SQL["scan_roots"], age=age, after=after, limit=limit)
    return row.last, row.roots or []


async def prune_trees(db: Database, roots: Sequence[int], age: timedelta, *, dry_run: bool) -> list[Tree]:
    """Delete those of these trees in which every session has been finished for `age`, and return them."""
    statement = SQL["count_trees" if dry_run else "delete_trees"]
    found = await query(db, "delete old sessions", statement, roots=list(roots), age=age)
    return [Tree(row.sessions, row.epochs or {}) for row in found]
