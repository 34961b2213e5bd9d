"""The workflows of one store's runs: starting, queueing, finding and removing them."""

import asyncio
import contextvars
import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar

from dbos import DBOS, SetEnqueueOptions, SetWorkflowID, WorkflowStatus
from dbos import error as dbos_errors
from sqlalchemy.exc import DBAPIError

from helix_dbos.errors import TransportError
from helix_dbos.runtime.engine.functions import WORKFLOW, run_workflow
from helix_dbos.runtime.engine.host import workflow_store
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import in_thread, logger, threads
from helix_dbos.store.ownership import Due, Lease

T = TypeVar("T")

_FINISHED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
_IDS_PER_DELETE = 500
_CLAIM_SECONDS = 2
"""A workflow claims its run as it begins, so one that is older than this and has not is dead."""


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

    def queue_of(self, agent: str) -> str:
        return f"helix.{self.tag}.{agent}"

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

    async def enqueue(self, runs: Sequence[Due]) -> None:
        """Put runs on their agents' queues."""

        def enqueue_all() -> None:
            for due in runs:
                lease = due.lease
                arguments = self.tag, lease.session_id, lease.run_id, lease.epoch, due.agent, due.child
                # A run that was taken over has had its turn in the queue, and goes ahead of those that have not.
                priority = 2 if lease.epoch == 1 else 1
                with (
                    SetWorkflowID(self.id_of(lease.run_id, lease.epoch)),
                    SetEnqueueOptions(priority=priority),
                ):
                    DBOS.enqueue_workflow(self.queue_of(due.agent), run_workflow, *arguments)

        await self._ask(enqueue_all)
        self.wake_queues({due.agent for due in runs})

    def wake_queues(self, agents: Iterable[str]) -> None:
        """Have DBOS look at these agents' queues now."""
        with suppress(dbos_errors.DBOSException):  # DBOS has shut down.
            for agent in agents:
                DBOS.wake_queue(self.queue_of(agent))

    async def stranded(self, runs: Sequence[Due], live_versions: Mapping[str, Set[str]]) -> list[Due]:
        """The runs whose workflow is missing, has ended without them, or waits for a version that is gone."""
        by_id = {self.id_of(due.lease.run_id, due.lease.epoch): due for due in runs}
        found = await self._ask(
            DBOS.list_workflows, workflow_ids=list(by_id), load_input=False, load_output=False
        )
        for status in found:
            if _will_run(status, live_versions[by_id[status.workflow_id].agent]):
                del by_id[status.workflow_id]
        return list(by_id.values())

    async def unfinished(self, queued_limit: int) -> list[tuple[str, int]]:
        """The run and epoch of each workflow in progress, and of the oldest that are queued."""
        before = (datetime.now(UTC) - timedelta(seconds=1)).isoformat()
        find = partial(self._ask, DBOS.list_workflows, end_time=before, **self._only_ours())
        found = await find(status="PENDING") + await find(status="ENQUEUED", limit=queued_limit)
        named = (status.workflow_id.split(".")[2:] for status in found)
        return [(run_id, int(epoch)) for run_id, epoch in named]

    async def cancel(self, ids: Sequence[str]) -> None:
        await self._ask(DBOS.cancel_workflows, list(ids))

    async def delete(self, ids: Sequence[str]) -> None:
        def delete_all() -> None:
            with workflow_store(self._settings) as store:
                for start in range(0, len(ids), _IDS_PER_DELETE):
                    store.delete_workflows(list(ids[start : start + _IDS_PER_DELETE]))

        if ids:
            await self._ask(delete_all)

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

        return await self._ask(expire_some)

    def _only_ours(self) -> dict[str, Any]:
        """Keywords under which `list_workflows` finds this store's workflows, and never a host's."""
        prefix = f"helix.{self.tag}."
        return {"name": WORKFLOW, "workflow_id_prefix": prefix, "load_input": False, "load_output": False}

    async def _ask(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Make a blocking call to DBOS, outside any workflow. It retries for ever, so the wait is bounded here."""
        try:
            async with asyncio.timeout(self._settings.database_timeout):
                return await in_thread(contextvars.Context().run, call, *args, **kwargs)
        except (TimeoutError, DBAPIError) as error:
            refusal = self._settings.login.refusal
            why = f": {refusal.reason}. {refusal.fix}" if refusal else ""
            raise TransportError(f"DBOS could not reach its database{why}.") from error


def _will_run(status: WorkflowStatus, live_versions: Set[str]) -> bool:
    if status.status == "ENQUEUED":
        return status.app_version in live_versions
    began = max(status.dequeued_at or 0, status.created_at or 0) / 1000
    return status.status == "PENDING" and time.time() - began < _CLAIM_SECONDS
