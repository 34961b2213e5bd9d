"""Seeing that no run is stranded: dispatching those without a workflow, and freeing those of dead replicas."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from dbos import DBOS, SetEnqueueOptions, SetWorkflowID, WorkflowStatus
from dbos import error as dbos_errors

from helix_dbos.runtime.cluster.heartbeat import Heartbeat
from helix_dbos.runtime.cluster.worker import Worker
from helix_dbos.runtime.engine import workflow
from helix_dbos.runtime.engine.host import ask, queue_name
from helix_dbos.runtime.tasks import Background, log_for, logged
from helix_dbos.store import ownership
from helix_dbos.store.ownership import Due

_TICK_SECONDS = 0.25
_SHARE_SECONDS = 1
_BATCH = 100
_CLAIM_SECONDS = 2
"""A workflow claims its run as it begins, so one that is older than this and has not is dead."""


class Sweep:
    def __init__(self, worker: Worker, heartbeat: Heartbeat) -> None:
        self.wake = asyncio.Event()
        self._worker = worker
        self._runtime = worker.runtime
        self._db = worker.runtime.db
        self._lease = worker.runtime.settings.failover_after
        self._heartbeat = heartbeat
        self._in_dbos = partial(ask, worker.runtime.settings)
        self._tidy = asyncio.Event()
        worker.on_room = self._poll_queue_soon

    def start(self, tasks: Background) -> None:
        # Apart, so that a stop is never held up by DBOS, nor a dispatch by a stop.
        tasks.repeat("check this replica's runs", self._check_held, _TICK_SECONDS, asyncio.Event())
        tasks.repeat("dispatch runs", self._dispatch_due, _TICK_SECONDS, self.wake)
        tasks.repeat("look for dead replicas", self._free_orphans, self._lease / 8, asyncio.Event())
        tasks.repeat("take waiting runs", self._share_load, _SHARE_SECONDS, asyncio.Event())
        tasks.repeat("cancel dead workflows", self._cancel_dead_workflows, self._lease * 4, self._tidy)

    async def _check_held(self) -> None:
        if self._worker.held:
            await self._worker.check_runs()

    async def _free_orphans(self) -> None:
        # An entry whose outcome stayed unknown may have made an idle replica an owner.
        if not self._worker.held:
            await self._worker.check_runs()
        if (as_of := self._heartbeat.witnessed) is None:
            return
        for session_id, run_id in await ownership.release_orphans(self._db, as_of):
            log_for(session_id, run_id).warning(
                "The run's process has died or frozen, so another takes it over"
            )
            self.wake.set()
        if await ownership.bury_replicas(self._db, as_of):
            self._tidy.set()

    async def _share_load(self) -> None:
        """DBOS knows nothing of the runs that skipped its queues, so it may have given more to a full replica."""
        worker, agents = self._worker, list(self._runtime.known)
        room = worker.free_slots if worker.accepting else 0
        if room and await ownership.release_waiting(self._db, worker.id, agents, room):
            self.wake.set()

    async def _dispatch_due(self) -> None:
        while self._worker.accepting:
            batch = await ownership.take_due(
                self._db, list(self._runtime.known), again=self._lease / 2, limit=_BATCH
            )
            for due in batch:
                if due.stopping or due.paused:
                    act = self._runtime.stops.carry_out if due.stopping else self._runtime.answers.expire
                    await logged("attend to a paused or stopped run", act(due.lease.session_id))
            runs = [due for due in batch if not (due.stopping or due.paused)]
            if fresh := [due for due in runs if not due.dispatched]:
                await self._dispatch(fresh)
            if waiting := [due for due in runs if due.dispatched]:
                await self._check_queued(waiting)
            if len(batch) < _BATCH:
                return

    def _id(self, due: Due, epoch: int | None = None) -> str:
        return workflow.workflow_id(self._runtime.tag, due.lease.run_id, epoch or due.lease.epoch)

    async def _dispatch(self, runs: list[Due]) -> None:
        """Give each run a workflow. A child skips the queue, where it could wait behind its own parent."""
        queued = []
        for due in runs:
            if due.child and self._runtime.known[due.agent].agent.queue is None:
                self._worker.start_workflow(due.lease, due.agent, child=True)
            else:
                queued.append(due)
        if earlier := [self._id(due, epoch) for due in runs for epoch in range(1, due.lease.epoch)]:
            # Apart, because a frozen process may still hold their rows.
            retiring = self._retire(earlier, {due.agent for due in queued})
            self._runtime.errands.spawn(logged("cancel replaced workflows", retiring))
        if queued:
            await self._in_dbos(self._enqueue, queued)

    async def _retire(self, workflows: list[str], agents: set[str]) -> None:
        """Until they are cancelled, replaced workflows count against their queues' concurrency."""
        await self._in_dbos(DBOS.cancel_workflows, workflows)
        for agent in agents:
            self._poll_queue(agent)

    def _enqueue(self, runs: list[Due]) -> None:
        for due in runs:
            # A run that was taken over has had its turn in the queue, and goes ahead of those that have not.
            with SetWorkflowID(self._id(due)), SetEnqueueOptions(priority=2 if due.lease.epoch == 1 else 1):
                arguments = workflow.arguments(self._runtime.tag, due.lease, due.agent, due.child)
                DBOS.enqueue_workflow(self._queue(due.agent), workflow.run_workflow, *arguments)
        for agent in {due.agent for due in runs}:
            self._poll_queue(agent)

    async def _check_queued(self, runs: list[Due]) -> None:
        """Release the runs whose workflow is missing, has ended without them, or waits for a version that is gone."""
        ids = [self._id(due) for due in runs]
        found = await self._in_dbos(
            DBOS.list_workflows, workflow_ids=ids, load_input=False, load_output=False
        )
        statuses = {status.workflow_id: status for status in found}
        versions = {
            agent: await ownership.live_versions(self._db, agent) for agent in {due.agent for due in runs}
        }
        for due in runs:
            taken = due.lease in self._worker.held
            if not (taken or _will_run(statuses.get(self._id(due)), versions[due.agent])):
                await ownership.release(self._db, due.lease, None)
                self.wake.set()

    async def _cancel_dead_workflows(self) -> None:
        """Cancel the workflows whose runs have ended or moved on, as when a process died just after a run's end."""
        before = (datetime.now(UTC) - timedelta(seconds=1)).isoformat()
        find = partial(
            self._in_dbos, DBOS.list_workflows, end_time=before, **workflow.ours(self._runtime.tag)
        )
        # A backlog may be long, and whatever is stuck in it comes to be the oldest.
        found = await find(status="PENDING") + await find(status="ENQUEUED", limit=_BATCH)
        runs = {status.workflow_id: workflow.run_and_epoch(status.workflow_id) for status in found}
        current = (
            await ownership.current_epochs(self._db, [run_id for run_id, _ in runs.values()]) if runs else {}
        )
        if dead := [name for name, (run_id, epoch) in runs.items() if current.get(run_id) != epoch]:
            await self._in_dbos(DBOS.cancel_workflows, dead)

    def _queue(self, agent: str) -> str:
        return queue_name(self._runtime.tag, agent)

    def _poll_queue(self, agent: str) -> None:
        with suppress(dbos_errors.DBOSException):  # DBOS has shut down.
            DBOS.wake_queue(self._queue(agent))

    def _poll_queue_soon(self, agent: str) -> None:
        """A queue has room once DBOS has recorded the workflow's end, a moment after the run's."""
        asyncio.get_running_loop().call_later(0.02, self._poll_queue, agent)


def _will_run(status: WorkflowStatus | None, live_versions: set[str]) -> bool:
    if status is None:
        return False
    if status.status == "ENQUEUED":
        return status.app_version in live_versions
    began = max(status.dequeued_at or 0, status.created_at or 0) / 1000
    return status.status == "PENDING" and time.time() - began < _CLAIM_SECONDS
