"""Expiring what finished runs leave behind, and deleting old sessions on request."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING

from helix_dbos.errors import InvalidInputError
from helix_dbos.runtime.engine import host as dbos_host
from helix_dbos.runtime.engine import workflow
from helix_dbos.runtime.tasks import Background, logged
from helix_dbos.store import retention

if TYPE_CHECKING:
    from helix_dbos.runtime.wiring import Runtime

_VOID_AGE = timedelta(days=1)
"""No network holds a statement for this long."""
_LONGEST_AGE = timedelta(days=365_000)
"""Anything longer means the same, and would overflow a date."""
_BATCH = 100
_TREES = 25
_SCAN = 2000
_FINISHED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]


@dataclass(frozen=True, slots=True)
class Expired:
    """What a pass removed: the chunks of this many runs, void checkpoints, and DBOS workflows."""

    runs: int
    voids: int
    workflows: int


@dataclass(frozen=True, slots=True)
class Pruned:
    """How many root sessions were deleted, and how many sessions beneath them."""

    sessions: int = 0
    children: int = 0


def keep_expiring(runtime: Runtime, tasks: Background) -> None:
    """Make a pass every minute, or more often under a shorter retention."""
    kept = runtime.settings.retention
    seconds = 60 if kept is None else min(max(kept.total_seconds(), 1), 60)
    tasks.repeat("expire old rows", partial(expire, runtime), seconds, asyncio.Event())


async def expire(runtime: Runtime, older_than: timedelta | None = None) -> Expired:
    """Make one full pass now, over the runs that ended `older_than` ago: by default, the retention."""
    db, age = runtime.db, runtime.settings.retention if older_than is None else older_than
    voids = await _in_batches(partial(retention.expire_voids, db, _VOID_AGE))
    if age is None:
        return Expired(0, voids, 0)
    age = _checked(age)
    runs = await _in_batches(partial(retention.expire_chunks, db, age))
    cutoff = datetime.now(UTC) - max(age, _longest_rate_period(runtime))
    return Expired(runs, voids, await _in_batches(partial(_expire_workflows, runtime, cutoff.isoformat())))


def _checked(age: object) -> timedelta:
    if not isinstance(age, timedelta) or age < timedelta():
        raise InvalidInputError("older_than must be a timedelta that is not negative.")
    return min(age, _LONGEST_AGE)


def _longest_rate_period(runtime: Runtime) -> timedelta:
    """DBOS keeps to a queue's rate by counting its workflows of the last period, so those have to stay."""
    queues = [known.agent.queue for known in runtime.known.values()]
    return timedelta(seconds=max((q.period for q in queues if q and q.max_starts), default=0))


async def _in_batches(remove: Callable[[int], Awaitable[int]]) -> int:
    total = 0
    while (count := await remove(_BATCH)) == _BATCH:
        total += count
    return total + count


async def _expire_workflows(runtime: Runtime, cutoff: str, limit: int) -> int:
    def remove() -> int:
        with dbos_host.workflows(runtime.settings) as store:
            found = store.list_workflows(
                **workflow.ours(runtime.tag),
                status=_FINISHED,
                end_time=cutoff,
                completed_before=cutoff,
                limit=limit,
            )
            if found:
                store.delete_workflows([status.workflow_id for status in found])
        return len(found)

    return await dbos_host.ask(runtime.settings, remove)


async def prune(
    runtime: Runtime,
    older_than: timedelta,
    dry_run: bool = False,
    progress: Callable[[Pruned], object] | None = None,
) -> Pruned:
    """Delete each root session, with its children and DBOS rows, if all of them finished `older_than` ago.

    A tree with a running or paused session stays, and so does one that wakes meanwhile. `progress` gets the
    totals after each batch. With `dry_run`, nothing is deleted and the totals say what would be.
    """
    age, total, after = _checked(older_than), Pruned(), 0
    while True:
        last, roots = await retention.scan_roots(runtime.db, age, after, _SCAN)
        if last is None:
            return total
        after = last
        for start in range(0, len(roots), _TREES):
            trees = await retention.prune_trees(
                runtime.db, roots[start : start + _TREES], age, dry_run=dry_run
            )
            await _delete_workflows(runtime, [run for tree in trees for run in tree.runs])
            children = sum(tree.sessions - 1 for tree in trees)
            total = Pruned(total.sessions + len(trees), total.children + children)
            if progress is not None:
                progress(total)


async def _delete_workflows(runtime: Runtime, runs: list[tuple[str, int]]) -> None:
    """If this fails, the rows are left to expire."""
    ids = [
        workflow.workflow_id(runtime.tag, run_id, epoch)
        for run_id, epochs in runs
        for epoch in range(1, epochs + 1)
    ]
    if ids:
        removal = dbos_host.ask(runtime.settings, dbos_host.delete_workflows, runtime.settings, ids)
        await logged("delete old sessions' workflows", removal)
