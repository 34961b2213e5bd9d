"""Expiring what finished runs leave behind, and deleting old sessions on request."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import QueueLimits
from helix_dbos.runtime.engine.workflows import Workflows
from helix_dbos.runtime.tasks import logged, logger
from helix_dbos.store import retention
from helix_dbos.store.database import Database

_STOP_AGE = timedelta(days=1)
"""How long a stop is sent to a child in another service, before it is given up."""
_VOID_AGE = timedelta(days=1)
"""No network holds a statement for this long."""
_LONGEST_AGE = timedelta(days=365_000)
"""Anything longer means the same, and would overflow a date."""
_BATCH = 100
_TREES = 25
_SCAN = 2000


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


class Retention:
    """`kept` is how long a finished run's chunks and DBOS rows stay. `None` is for ever."""

    def __init__(
        self, db: Database, workflows: Workflows, kept: timedelta | None, queues: Iterable[QueueLimits]
    ) -> None:
        self.interval = 60 if kept is None else min(max(kept.total_seconds(), 1), 60)
        """Seconds between a worker's passes."""
        self._db = db
        self._workflows = workflows
        self._kept = kept
        # DBOS keeps to a queue's rate by counting its workflows of the last period, so those have to stay.
        periods = (queue.period for queue in queues if queue.max_starts)
        self._longest_period = timedelta(seconds=max(periods, default=0))

    async def expire(self, older_than: timedelta | None = None) -> Expired:
        """Make one full pass now, over the runs that ended `older_than` ago: by default, the retention."""
        db, age = self._db, self._kept if older_than is None else older_than
        voids = await _in_batches(partial(retention.expire_voids, db, _VOID_AGE))
        for child_id in await retention.expire_child_stops(db, _STOP_AGE):
            logger.warning("Child %s could not be told to stop for a day. It may still be at work.", child_id)
        if age is None:
            return Expired(0, voids, 0)
        age = _checked(age)
        runs = await _in_batches(partial(retention.expire_chunks, db, age))
        await _in_batches(partial(retention.expire_signals, db, age))
        cutoff = datetime.now(UTC) - max(age, self._longest_period)
        return Expired(runs, voids, await _in_batches(partial(self._workflows.expire, cutoff)))

    async def prune(
        self, older_than: timedelta, dry_run: bool = False, progress: Callable[[Pruned], object] | None = None
    ) -> Pruned:
        """Delete each root session, with its children and DBOS rows, if all of them finished `older_than` ago.

        A tree stays if a session in it is running or paused, has a timer or owes a result, or wakes meanwhile.
        `progress` gets the
        totals after each batch. With `dry_run`, nothing is deleted and the totals say what would be.
        """
        age, total, after = _checked(older_than), Pruned(), 0
        while True:
            last, roots = await retention.scan_roots(self._db, age, after, _SCAN)
            if last is None:
                return total
            after = last
            for start in range(0, len(roots), _TREES):
                trees = await retention.prune_trees(
                    self._db, roots[start : start + _TREES], age, dry_run=dry_run
                )
                ids = [workflow_id for tree in trees for workflow_id in self._workflows.ids_of(tree.epochs)]
                await logged("delete old sessions' workflows", self._workflows.delete(ids))  # Or they expire.
                children = sum(tree.sessions - 1 for tree in trees)
                total = Pruned(total.sessions + len(trees), total.children + children)
                if progress is not None:
                    progress(total)


def _checked(age: object) -> timedelta:
    if not isinstance(age, timedelta) or age < timedelta():
        raise InvalidInputError("older_than must be a timedelta that is not negative.")
    return min(age, _LONGEST_AGE)


async def _in_batches(remove: Callable[[int], Awaitable[int]]) -> int:
    total = 0
    while (count := await remove(_BATCH)) == _BATCH:
        total += count
    return total + count
