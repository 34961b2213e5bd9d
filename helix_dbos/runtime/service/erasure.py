"""Erasing all that is stored about a subject: a session, a user or a tenant.

Whatever is found through a session is removed before the session is. So after a crash or an error, calling again
finds all that is left.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from helix_dbos.errors import AgentAlreadyRunningError, InvalidInputError, NotFoundError
from helix_dbos.results import RUNNING
from helix_dbos.runtime.cluster.recent import RecentSessions
from helix_dbos.runtime.engine.workflows import Workflows
from helix_dbos.runtime.service.stops import Stops
from helix_dbos.runtime.tasks import logger
from helix_dbos.session.model import Stop
from helix_dbos.session.subject import Subject
from helix_dbos.store import mail, mentions, subjects
from helix_dbos.store.database import Database
from helix_dbos.store.mentions import Mentions
from helix_dbos.store.subjects import Root, Tree

_TREES_PER_PASS = 100
_CAREFUL_PASSES = 3
"""For this many passes, a tree that gains a run is left for the next pass. Then it is deleted regardless.

Otherwise callers that keep starting runs could keep it for ever.
"""
_STOP_SECONDS = 2
_REMOTE_STOP_SECONDS = 10
_PAUSE_SECONDS = 0.05


@dataclass
class Erasure:
    db: Database
    stops: Stops
    workflows: Workflows
    recent: RecentSessions

    async def erase(self, subject: Subject, progress: Callable[[int], object] | None = None) -> int:
        """Returns how many root sessions this call deleted. `progress` gets that number as it grows."""
        erased, passes = 0, Counter[int]()
        # If a user or a tenant is given too, the session may be someone else's. Its id is then used only once the
        # session has been found to be theirs.
        alone = subject.user_id is None and subject.tenant_id is None
        named = [subject.session_id] if subject.session_id and alone else []
        # Schedules go first, or a tick could begin a new session.
        await subjects.delete_schedules(self.db, subject, named)
        while roots := await subjects.roots(self.db, subject, limit=_TREES_PER_PASS):
            passes = Counter({root.key: passes[root.key] + 1 for root in roots})
            erased += await self._erase_trees(subject, roots, passes)
            if progress is not None:
                progress(erased)
        await self._drop_child_stops(subject, named)
        if subject.session_id is None:
            # A new bill takes its ids from its session. The sessions are gone, so none can bring the ids back.
            await subjects.clear_ledger(self.db, subject)
        if subject.user is not None:
            await self._erase_mentions(subject.tenant_id, subject.user)
        return erased

    async def _erase_trees(self, subject: Subject, roots: Sequence[Root], passes: Counter[int]) -> int:
        if (parent := roots[0].parent_id) is not None:
            raise InvalidInputError(
                f"Session '{roots[0].session_id}' is a child of '{parent}', which has copies of what it said. "
                "Erase the parent."
            )
        trees = await self._stopped(roots)
        session_ids = [session_id for tree in trees for session_id in tree.statuses]
        workflow_ids = [one for tree in trees for one in self.workflows.ids_of(tree.epochs)]
        await subjects.delete_schedules(self.db, subject, session_ids)
        await subjects.delete_signals(self.db, subject, roots)
        await self._drop_child_stops(subject, session_ids)
        await self.workflows.delete(workflow_ids)
        erased = 0
        for tree in trees:
            careful = passes[tree.root.key] <= _CAREFUL_PASSES
            erased += await subjects.delete_tree(self.db, tree, only_as_read=careful)
        for session_id in session_ids:
            self.recent.take(session_id)
        # DBOS writes a workflow's first row some time after our commit, so one may have come meanwhile.
        await self.workflows.wait_for_ends(_STOP_SECONDS, set(workflow_ids))
        await self.workflows.delete(workflow_ids)
        return erased

    async def _stopped(self, roots: Sequence[Root]) -> list[Tree]:
        """Abort the trees' runs, wait a moment for them to end, and return the trees.

        The wait lets each owner store the stops for its remote children. Once a tree is deleted, an owner that is
        late can write nothing.
        """
        for tree in await subjects.trees(self.db, roots):
            if not {*RUNNING, "paused"}.isdisjoint(tree.statuses.values()):
                with suppress(NotFoundError):  # Another caller has erased it.
                    await self.stops.request(
                        tree.root.session_id, Stop("abort", "the session is being erased")
                    )

        async def running() -> bool:
            trees = await subjects.trees(self.db, roots)
            return any(status in RUNNING for tree in trees for status in tree.statuses.values())

        await _wait_while(running, _STOP_SECONDS)
        return await subjects.trees(self.db, roots)

    async def _drop_child_stops(self, subject: Subject, session_ids: Sequence[str]) -> None:
        """Wait a while for remote children's stops to be sent, and delete the rest: they hold the subject's data."""
        await _wait_while(partial(subjects.child_stops, self.db, subject, session_ids), _REMOTE_STOP_SECONDS)
        for child_id in await subjects.delete_child_stops(self.db, subject, session_ids):
            logger.warning("Child %s was not told to stop before its parent was erased.", child_id)

    async def _erase_mentions(self, tenant_id: str | None, user_id: str) -> None:
        """Remove the user's messages and decisions from other people's sessions.

        A run in such a session could store them again from memory. It is not ours to stop, so this waits for it.
        """
        left = [
            found.key
            async for found in mentions.search(self.db, tenant_id, user_id)
            if await self._remains_after_erasing(found)
        ]
        busy: list[Mentions] = []

        async def any_busy() -> bool:
            found = await mentions.find(self.db, user_id, left)
            busy[:] = [one for one in found if await self._remains_after_erasing(one)]
            return bool(busy)

        if left and await _wait_while(any_busy, self.db.timeout):
            raise AgentAlreadyRunningError(
                f"The user's own sessions are erased, but session '{busy[0].session_id}', in which they wrote or "
                "approved something, has a run in progress. Erase again once it has ended, or interrupt it first.",
                retryable=True,
            )

    async def _remains_after_erasing(self, found: Mentions) -> bool:
        for message in found.mail:
            with suppress(NotFoundError):
                await mail.withdraw(self.db, found.session_id, message["id"], None)
        if found.new_rows:
            await mentions.rewrite(self.db, found)
        return bool(await mentions.find(self.db, found.user_id, [found.key]))


async def _wait_while(condition: Callable[[], Awaitable[object]], seconds: float) -> bool:
    """Returns whether the condition still held when the time ran out."""
    deadline = time.monotonic() + seconds
    while await condition():
        if time.monotonic() > deadline:
            return True
        await asyncio.sleep(_PAUSE_SECONDS)
    return False
