"""A worker's upkeep: checking its own runs, freeing those of dead replicas, and tidying up after them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from helix_dbos import metrics
from helix_dbos.runtime.cluster.chores import Chore
from helix_dbos.runtime.cluster.dispatcher import RunDispatcher
from helix_dbos.runtime.cluster.heartbeat import Heartbeat
from helix_dbos.runtime.cluster.retention import Retention
from helix_dbos.runtime.cluster.worker import Worker
from helix_dbos.runtime.engine.queues import Queues
from helix_dbos.runtime.engine.workflows import Workflows
from helix_dbos.runtime.tasks import Background, log_for
from helix_dbos.store import dispatch, ownership
from helix_dbos.store.database import Database

_TICK_SECONDS = 0.2
_BACKLOG_SECONDS = 5
_QUEUED_PER_PASS = 100
_LAST_STEP_SECONDS = 60
"""How long the workflow of a run that has ended may take over its hooks and its last record."""


@dataclass(kw_only=True)
class Sweep:
    db: Database
    worker: Worker
    dispatcher: RunDispatcher
    workflows: Workflows
    queues: Queues
    heartbeat: Heartbeat
    retention: Retention
    agents: Sequence[str]
    chores: Sequence[Chore]
    failover_after: float
    _tidy: asyncio.Event = field(default_factory=asyncio.Event)
    _replica_died: bool = True  # A replica may have died before this one started.

    def start(self, tasks: Background) -> None:
        # These are separate tasks, so that DBOS never delays a stop, and a stop never delays a dispatch.
        tasks.repeat("check this replica's runs", self._check_held, _TICK_SECONDS)
        tasks.repeat("dispatch runs", self.dispatcher.dispatch, _TICK_SECONDS, self.worker.wake)
        tasks.repeat("look at the other replicas", self._survey, min(self.failover_after / 8, 1))
        tasks.repeat(
            "cancel dead workflows", self._cancel_dead_workflows, self.failover_after * 4, self._tidy
        )
        tasks.repeat("expire old rows", self.retention.expire, self.retention.interval)
        tasks.repeat("measure the backlog", self._measure_backlog, _BACKLOG_SECONDS)
        for chore in self.chores:
            tasks.spawn(chore.serve())

    async def _check_held(self) -> None:
        if self.worker.held:
            await self.worker.check_runs()

    async def _survey(self) -> None:
        as_of = self.heartbeat.witnessed
        found = await dispatch.survey(self.db, self.worker.id, as_of, queues=bool(self.queues.limits))
        self.queues.wake(found.enqueued)
        if found.owning and not self.worker.held:
            # An entry whose outcome was unknown did commit, and made this process the owner of a run.
            await self.worker.check_runs()
        if found.deaths and as_of is not None:
            for session_id, run_id, agent in await ownership.release_orphans(self.db, as_of):
                log_for(session_id, run_id).warning(
                    "The run's process has died or frozen, so another takes it over"
                )
                metrics.TAKEOVERS.record(1, {metrics.AGENT: agent})
                self.worker.wake.set()
            if await ownership.bury_replicas(self.db, as_of):
                self._replica_died = True
                self._tidy.set()
        if self.queues.partitioned == self.heartbeat.beside_first_release and self.worker.accepting:
            await self.queues.register(partitioned=not self.heartbeat.beside_first_release)

    async def _cancel_dead_workflows(self) -> None:
        """Cancel the workflows whose runs have ended or moved on, as when a process died just after a run's end."""
        grace, self._replica_died = 0 if self._replica_died else _LAST_STEP_SECONDS, False
        # A queue may be long, so only its oldest workflows are read. One that is stuck ends up among them.
        for status, limit, seconds in (("PENDING", None, grace), ("ENQUEUED", _QUEUED_PER_PASS, 0)):
            if found := await self.workflows.elsewhere(status, limit):
                run_ids = [run_id for run_id, _ in found]
                current = await ownership.current_epochs(self.db, run_ids, ended_within=seconds)
                if dead := [self.workflows.id_of(*run) for run in found if current.get(run[0]) != run[1]]:
                    await self.workflows.cancel(dead)

    async def _measure_backlog(self) -> None:
        if metrics.collecting():
            found = {agent: (runs, seconds) for agent, runs, seconds in await dispatch.backlog(self.db)}
            # Include agents that are not defined here: one that no replica knows is the likeliest to have a backlog.
            self.agents = list({*self.agents, *found})
            for agent in self.agents:
                runs, seconds = found.get(agent, (0, 0))
                metrics.BACKLOG.record(runs, {metrics.AGENT: agent})
                metrics.BACKLOG_AGE.record(seconds, {metrics.AGENT: agent})
