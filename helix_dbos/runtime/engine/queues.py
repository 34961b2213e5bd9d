"""The DBOS queues of the agents that have `QueueLimits`. Each lane has a partition, so that they take turns."""

import time
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress

from dbos import DBOS, Queue, SetEnqueueOptions, SetWorkflowID, WorkflowStatus
from dbos import error as dbos_errors

from helix_dbos.limits import QueueLimits
from helix_dbos.runtime.engine import host
from helix_dbos.runtime.engine.functions import run_workflow
from helix_dbos.runtime.engine.workflows import Workflows
from helix_dbos.session.ids import digest
from helix_dbos.store.dispatch import Due

_CLAIM_SECONDS = 2
"""A workflow claims its run as it begins, so one that is older than this and has not is dead."""
_REST_SECONDS = 5


def _partition(due: Due) -> str:
    """A digest, because a workflow's row may outlive its session, and erasing a user could then not find it."""
    return f"lane:{digest(due.lane)}"


class Queues:
    """If DBOS is ours, a queue is polled only while it has runs. A host's DBOS polls its queues as it likes."""

    def __init__(self, workflows: Workflows, limits: Mapping[str, QueueLimits], per_process: int) -> None:
        self.limits = limits
        self.partitioned = False
        self._workflows = workflows
        self._per_process = per_process
        self._registered: dict[str, Queue] = {}
        self._pollers: dict[str, tuple[host.Poller, float]] = {}
        self._closed = False

    def _name(self, agent: str) -> str:
        return f"helix.{self._workflows.tag}.{agent}"

    async def register(self, *, partitioned: bool) -> None:
        """Store the limits. The first release gives its runs no partition, so beside it there can be none."""
        for agent, limits in self.limits.items():
            self._registered[agent] = await self._workflows.ask(self._register, agent, limits, partitioned)
        self.partitioned = partitioned

    def _register(self, agent: str, limits: QueueLimits, partitioned: bool) -> Queue:
        here = min(self._per_process, limits.concurrency or self._per_process)
        per_lane = limits.per_tenant and min(limits.per_tenant, limits.concurrency or limits.per_tenant)
        host.listen_to(self._name(agent))
        return DBOS.register_queue(
            self._name(agent),
            worker_concurrency=here,
            global_concurrency=limits.concurrency,
            partition_concurrency=per_lane if partitioned else None,
            partition_worker_concurrency=here if partitioned and not per_lane else None,
            limiter={"limit": limits.max_starts, "period": limits.period} if limits.max_starts else None,
            on_conflict="always_update",
        )

    async def enqueue(self, runs: Sequence[Due]) -> None:
        def enqueue_all() -> None:
            for due in runs:
                lease = due.lease
                arguments = (
                    self._workflows.tag,
                    lease.session_id,
                    lease.run_id,
                    lease.epoch,
                    due.agent,
                    due.child,
                )
                # A run that was taken over has had its turn, and goes ahead of its lane's that have not.
                options = SetEnqueueOptions(
                    priority=2 if lease.epoch == 1 else 1, queue_partition_key=_partition(due)
                )
                with SetWorkflowID(self._workflows.id_of(lease.run_id, lease.epoch)), options:
                    DBOS.enqueue_workflow(self._name(due.agent), run_workflow, *arguments)

        await self._workflows.ask(enqueue_all)
        self.wake({due.agent for due in runs})

    def wake(self, agents: Iterable[str]) -> None:
        """Have these agents' queues looked at now, and leave alone those that have had no runs for a while."""
        now = time.monotonic()
        for agent in () if self._closed else self._registered.keys() & agents:
            poller = self._pollers[agent][0] if agent in self._pollers else host.poll(self._registered[agent])
            if poller is not None:
                poller.wake()
                self._pollers[agent] = poller, now
            else:
                with suppress(dbos_errors.DBOSException):  # DBOS has shut down.
                    DBOS.wake_queue(self._name(agent))
        for agent in [agent for agent, (_, woken) in self._pollers.items() if woken < now - _REST_SECONDS]:
            self._pollers.pop(agent)[0].stop()

    def close(self) -> None:
        """Take no more. A draining worker has to hand back what it is given, which costs a run its turn."""
        self._closed = True
        while self._pollers:
            self._pollers.popitem()[1][0].stop()

    async def stranded(self, runs: Sequence[Due], live_versions: Mapping[str, Set[str]]) -> list[Due]:
        """The runs whose workflow is missing, has ended without them, or will never be dequeued."""
        by_id = {self._workflows.id_of(due.lease.run_id, due.lease.epoch): due for due in runs}
        found = await self._workflows.ask(
            DBOS.list_workflows, workflow_ids=list(by_id), load_input=False, load_output=False
        )
        for status in found:
            if self._will_run(status, live_versions[by_id[status.workflow_id].agent]):
                del by_id[status.workflow_id]
        return list(by_id.values())

    def _will_run(self, status: WorkflowStatus, live_versions: Set[str]) -> bool:
        if status.status == "ENQUEUED":
            in_reach = status.queue_partition_key is not None or not self.partitioned
            return in_reach and status.app_version in live_versions
        began = max(status.dequeued_at or 0, status.created_at or 0) / 1000
        return status.status == "PENDING" and time.time() - began < _CLAIM_SECONDS
