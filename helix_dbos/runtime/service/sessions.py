"""Forking and deleting whole sessions, and waking their parked results."""

import asyncio
import uuid
from contextlib import suppress
from dataclasses import dataclass

from helix_dbos.errors import RunStartRejectedError, StaleStateError
from helix_dbos.runtime.cluster.recent import RecentSessions
from helix_dbos.runtime.engine import functions
from helix_dbos.runtime.engine.workflows import Workflows
from helix_dbos.runtime.service.committer import Committer
from helix_dbos.runtime.service.stops import Stops
from helix_dbos.runtime.tasks import Background, logged
from helix_dbos.session.effects.runs import OpenRun
from helix_dbos.session.model import Stop
from helix_dbos.session.planners.forking import checkpoints_up_to, ending_at, plan_fork, run_that_ends_at
from helix_dbos.store import family, results
from helix_dbos.store.database import Database
from helix_dbos.store.loading import live_checkpoints, load, load_existing
from helix_dbos.store.runs import find_run, read_run
from helix_dbos.values.json import JsonObject, check_id, check_session_id, optional_id

_STOP_SECONDS = 2


@dataclass
class Sessions:
    db: Database
    committer: Committer
    stops: Stops
    workflows: Workflows
    recent: RecentSessions
    background: Background

    async def fork(self, session_id: str, checkpoint_id: str, new_id: str | None) -> str:
        """Make a session from a live checkpoint of another, and return its id."""
        key = functions.next_step_key()
        chosen = str(uuid.UUID(key) if key else uuid.uuid4()) if new_id is None else new_id
        source_id, fork_id = check_session_id(session_id), check_id(chosen, "The new session's id")

        async def open_run() -> JsonObject:
            await self.background.shielded(self._fork(source_id, checkpoint_id, fork_id, key))
            return {"forked": fork_id}

        return str((await functions.entry(open_run))["forked"])

    async def _fork(self, source_id: str, checkpoint_id: str, fork_id: str, key: str | None) -> None:
        if (
            key
            and (earlier := await load(self.db, fork_id, "none", idempotency_key=key))
            and earlier.repeated
        ):
            return
        source = (await load_existing(self.db, source_id, "all", metadata=True)).session
        kept = checkpoints_up_to(
            source, await live_checkpoints(self.db, source.key, source.version), checkpoint_id
        )
        count = kept[-1].message_count
        run_id = run_that_ends_at(source, count)
        ending = ending_at(
            source, count, (await read_run(self.db, source_id, run_id)).result if run_id else None
        )
        fork, commit = plan_fork(source, kept, fork_id, OpenRun(entry="fork", idempotency_key=key), ending)
        try:
            await self.committer.commit(fork, commit)
        except StaleStateError as error:
            raise RunStartRejectedError(
                f"Session '{fork_id}' already exists, or the checkpoint was retired just now."
            ) from error

    async def redeliver(self, session_id: str | None, run_id: str | None) -> int:
        """Have parked results tried again, and return how many there were."""
        named = optional_id(session_id, "The session id"), optional_id(run_id, "The run id")
        return await results.redeliver(self.db, *named)

    async def delete(self, session_id: str) -> None:
        """Abort a session's tree, and remove it with its DBOS rows."""
        session_id = check_session_id(session_id)
        key = (await find_run(self.db, session_id)).key
        await self.stops.request(session_id, Stop("abort", "the session is being deleted"))
        # Give owners a moment to store the stops for remote children. After the delete, a late one can write nothing.
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                while await family.tree_is_running(self.db, key):
                    await asyncio.sleep(0.05)
        ids = self.workflows.ids_of(await family.tree_epochs(self.db, key))
        await family.delete_tree(self.db, key)
        self.recent.take(session_id)
        await self.workflows.wait_for_ends(_STOP_SECONDS, set(ids))
        # If this fails, retention removes them later.
        await logged("delete a session's workflows", self.workflows.delete(ids))
