"""The workflows of one store's runs: starting, finding and removing them."""

import asyncio
import contextvars
import hashlib
import time
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar

from dbos import DBOS, SetWorkflowID
from dbos import error as dbos_errors
from sqlalchemy.exc import DBAPIError

from helix_dbos.errors import TransportError
from helix_dbos.runtime.engine.functions import WORKFLOW, run_workflow
from helix_dbos.runtime.engine.host import workflow_store
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import in_thread, logger, threads
from helix_dbos.store.ownership import Lease

T = TypeVar("T")

_FINISHED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
_IDS_PER_DELETE = 500


class Workflows:
    """Each epoch of a run has one workflow. Its id holds `tag`, which tells this store's from any other's."""

    def __init__(self, settings: Settings, store_identity: str) -> None:
        self.tag = hashlib.sha256(store_identity.encode()).hexdigest()[:8]
        self._settings = settings
        self._running_here: set[str] = set()

    def id_of(self, run_id: str, epoch: int) -> str:
        return f"helix.{self.tag}.{run_id}.{epoch}"

    def ids_of(self, epochs: Mapping[str, int]) -> list[str]:
        """The ids of each run's first so many epochs."""
        return [
            self.id_of(run_id, epoch) for run_id, count in epochs.items() for epoch in range(1, count + 1)
        ]

    def start_here(self, lease: Lease, agent: str, *, child: bool) -> None:
        """Run a workflow on a thread of this process. DBOS retries for ever, so nothing waits for it to begin."""
        workflow_id = self.id_of(lease.run_id, lease.epoch)
        self._running_here.add(workflow_id)

        def run() -> None:
            try:
                with SetWorkflowID(workflow_id):
                    run_workflow(self.tag, lease.session_id, lease.run_id, lease.epoch, agent, child)
            except (Exception, dbos_errors.DBOSBaseException) as error:
                # A takeover, a delete or a shutdown. Our tables hold the run's outcome, so none of them fails it.
                logger.debug("The workflow of run %s ended early: %r", lease.run_id, error)
            finally:
                self._running_here.discard(workflow_id)

        threads.start(partial(contextvars.Context().run, run))

    async def wait_for_ends(self, seconds: float, ids: Set[str] | None = None) -> None:
        """Give DBOS time to record the ends of workflows that were started here: these, or else all."""
        deadline = time.monotonic() + seconds
        while self._running_here if ids is None else ids & self._running_here.copy():
            if time.monotonic() >= deadline:
                return
            await asyncio.sleep(0.005)

    async def elsewhere(self, status: str, limit: int | None) -> list[tuple[str, int]]:
        """The run and epoch of the oldest workflows with this status, apart from those that this process runs."""
        before = (datetime.now(UTC) - timedelta(seconds=1)).isoformat()
        here = self._running_here.copy()
        found = await self.ask(
            DBOS.list_workflows, status=status, limit=limit, end_time=before, **self._only_ours()
        )
        named = (one.workflow_id.split(".")[2:] for one in found if one.workflow_id not in here)
        return [(run_id, int(epoch)) for run_id, epoch in named]

    async def cancel(self, ids: Sequence[str]) -> None:
        await self.ask(DBOS.cancel_workflows, list(ids))

    async def delete(self, ids: Sequence[str]) -> None:
        def delete_all() -> None:
            with workflow_store(self._settings) as store:
                for start in range(0, len(ids), _IDS_PER_DELETE):
                    store.delete_workflows(list(ids[start : start + _IDS_PER_DELETE]))

        if ids:
            await self.ask(delete_all)

    async def expire(self, cutoff: datetime, limit: int) -> int:
        """Delete some workflows that ended before `cutoff`, and return how many."""

        def expire_some() -> int:
            before = {"end_time": cutoff.isoformat(), "completed_before": cutoff.isoformat()}
            with workflow_store(self._settings) as store:
                if found := store.list_workflows(
                    **self._only_ours(), **before, status=_FINISHED, limit=limit
                ):
                    store.delete_workflows([status.workflow_id for status in found])
            return len(found)

        return await self.ask(expire_some)

    def _only_ours(self) -> dict[str, Any]:
        """Keywords under which `list_workflows` finds this store's workflows, and never a host's."""
        prefix = f"helix.{self.tag}."
        return {"name": WORKFLOW, "workflow_id_prefix": prefix, "load_input": False, "load_output": False}

    async def ask(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Make a blocking call to DBOS, outside any workflow. It retries for ever, so the wait is bounded here."""
        try:
            async with asyncio.timeout(self._settings.database_timeout):
                return await in_thread(contextvars.Context().run, call, *args, **kwargs)
        except (TimeoutError, DBAPIError) as error:
            refusal = self._settings.login.refusal
            why = f": {refusal.reason}. {refusal.fix}" if refusal else ""
            raise TransportError(f"DBOS could not reach its database{why}.") from error
