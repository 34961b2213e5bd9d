"""Seeing that no run is stranded: dispatching those without a workflow, and freeing those of dead replicas."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.cluster.heartbeat import Heartbeat
from helix_dbos.runtime.cluster.worker import Worker
from helix_dbos.runtime.engine.workflows import Workflows
from helix_dbos.runtime.tasks import Background, log_for, logged
from helix_dbos.store import ownership
from helix_dbos.store.database import Database
from helix_dbos.store.ownership import Due

_TICK_SECONDS = 0.25
_BATCH = 100


@dataclass(kw_only=True)
class Sweep:
    """A run waits as a due row until a worker has a slot for it. Only `QueueLimits` put one on a DBOS queue."""

    db: Database
    worker: Worker
    workflows: Workflows
    heartbeat: Heartbeat
    agents: Mapping[str, LoadedAgent]
    failover_after: float
    carry_out_stop: Callable[[str], Awaitable[None]]
    expire_questions: Callable[[str], Awaitable[None]]
    tasks: Background = field(default_factory=Background)
    _replica_gone: asyncio.Event = field(default_factory=asyncio.Event)

    def start(self) -> None:
        # Apart, so that a stop is never held up by DBOS, nor a dispatch by a stop.
        repeat = self.tasks.repeat
        repeat("check this replica's runs", self._check_held, _TICK_SECONDS)
        repeat("dispatch runs", self._dispatch_due, _TICK_SECONDS, self.worker.wake)
        repeat("look for dead replicas", self._free_orphans, self.failover_after / 8)
        repeat(
            "cancel dead workflows", self._cancel_dead_workflows, self.failover_after * 4, self._replica_gone
        )

    async def _check_held(self) -> None:
        if self.worker.held:
            await self.worker.check_runs()

    async def _free_orphans(self) -> None:
        # An entry whose outcome stayed unknown may have made an idle replica an owner.
        if not self.worker.held:
            await self.worker.check_runs()
        if (as_of := self.heartbeat.witnessed) is None:
            return
        for session_id, run_id in await ownership.release_orphans(self.db, as_of):
            log_for(session_id, run_id).warning(
                "The run's process has died or frozen, so another takes it over"
            )
            self.worker.wake.set()
        if await ownership.bury_replicas(self.db, as_of):
            self._replica_gone.set()

    def _has_queue(self, agent: str) -> bool:
        return self.agents[agent].definition.queue is not None

    async def _dispatch_due(self) -> None:
        slot_agents = [name for name in self.agents if not self._has_queue(name)]
        while self.worker.accepting:
            room = min(self.worker.free_slots, _BATCH)
            batch = await ownership.take_due(
                self.db,
                list(self.agents),
                slot_agents=slot_agents,
                room=room,
                again=self.failover_after / 2,
                limit=_BATCH,
            )
            runs = [due for due in batch if not (due.stopping or due.paused)]
            direct = [due for due in runs if not self._has_queue(due.agent)]
            self.worker.backlog = sum(not due.child for due in direct) >= room
            await self._start(direct)
            for due in batch:
                if due.stopping or due.paused:
                    attend = self.carry_out_stop if due.stopping else self.expire_questions
                    await logged("attend to a paused or stopped run", attend(due.lease.session_id))
            await self._queue([due for due in runs if self._has_queue(due.agent)])
            if len(batch) < _BATCH:
                return

    async def _start(self, runs: list[Due]) -> None:
        """Start runs here. One that was dispatched before and never claimed needs a new epoch first."""
        started, passed_over = [], []
        for due in runs:
            if self.worker.holds(due.lease):
                continue
            ready = self.worker.accepting and not due.dispatched
            if ready and (runner := self.worker.hold(due.lease, self.agents[due.agent], child=due.child)):
                self.worker.start(runner, child=due.child)
                started.append(due)
            else:
                passed_over.append(due)
        self._cancel_replaced(started)
        await self._release(passed_over)

    async def _queue(self, runs: list[Due]) -> None:
        """Put runs on their agents' queues, and see that those which are there already will be run."""
        if fresh := [due for due in runs if not due.dispatched]:
            self._cancel_replaced(fresh)
            await self.workflows.enqueue(fresh)
        if waiting := [due for due in runs if due.dispatched]:
            agents = {due.agent for due in waiting}
            versions = {agent: await ownership.live_versions(self.db, agent) for agent in agents}
            stranded = await self.workflows.stranded(waiting, versions)
            await self._release([due for due in stranded if not self.worker.holds(due.lease)])

    async def _release(self, runs: list[Due]) -> None:
        for due in runs:
            await ownership.release(self.db, due.lease, None)
            self.worker.wake.set()

    def _cancel_replaced(self, runs: list[Due]) -> None:
        """Cancel the workflows of earlier epochs. Nothing waits for that: a frozen process may hold their rows."""

        async def cancel() -> None:
            await self.workflows.cancel(replaced)
            # Until now they counted against their queues' concurrency.
            self.workflows.wake_queues({due.agent for due in runs if self._has_queue(due.agent)})

        if replaced := self.workflows.ids_of({due.lease.run_id: due.lease.epoch - 1 for due in runs}):
            self.tasks.spawn(logged("cancel replaced workflows", cancel()))

    async def _cancel_dead_workflows(self) -> None:
        """Cancel the workflows whose runs have ended or moved on, as when a process died just after a run's end."""
        # A backlog may be long, and whatever is stuck in it comes to be the oldest.
        if not (found := await self.workflows.unfinished(queued_limit=_BATCH)):
            return
        current = await ownership.current_epochs(self.db, [run_id for run_id, _ in found])
        if dead := [
            self.workflows.id_of(run_id, epoch) for run_id, epoch in found if current.get(run_id) != epoch
        ]:
            await self.workflows.cancel(dead)
