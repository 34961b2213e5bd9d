"""Giving workflows to the runs that have none, and attending to stops and deadlines."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence

from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.cluster.chores import Chore
from helix_dbos.runtime.cluster.worker import Worker
from helix_dbos.runtime.engine.queues import Queues
from helix_dbos.runtime.engine.workflows import Workflows
from helix_dbos.runtime.tasks import Background, logged
from helix_dbos.store import dispatch, ownership
from helix_dbos.store.database import Database
from helix_dbos.store.dispatch import Due, Turns

_BATCH = 100


class RunDispatcher:
    """Starts the runs that wait, as rows, for a slot. Only the runs of an agent with `QueueLimits` go on a DBOS queue.

    A session that the dispatcher takes is due again after `again` seconds, in case this process dies with it.
    """

    def __init__(
        self,
        db: Database,
        worker: Worker,
        workflows: Workflows,
        queues: Queues,
        agents: Mapping[str, LoadedAgent],
        background: Background,
        *,
        again: float,
        carry_out_stop: Callable[[str], Awaitable[None]],
        attend_to_questions: Callable[[str], Awaitable[None]],
        chores: Sequence[Chore],
    ) -> None:
        self._db = db
        self._worker = worker
        self._workflows = workflows
        self._queues = queues
        self._agents = agents
        self._background = background
        self._again = again
        self._carry_out_stop = carry_out_stop
        self._attend_to_questions = attend_to_questions
        self._chores = chores
        self._for_slots = Turns(db, [name for name in agents if name not in queues.limits], again=again)
        self._for_queues = Turns(db, list(queues.limits), again=again)

    async def dispatch(self) -> None:
        """Take waiting runs and due sessions until there are no more, or no room for more."""
        while self._worker.accepting:
            found = await dispatch.look(self._db)
            waiting, due = "waiting" in found, "due" in found
            for chore in self._chores:
                if chore.name in found:
                    chore.wake.set()
            self._worker.runs_wait = waiting
            if not waiting:
                self._worker.lanes_waiting.clear()
            more = await self._fill_slots() if waiting else False
            self._worker.slots_awaited = waiting and (more or not self._worker.slots.free)
            more |= await self._attend_to_due() if due else False
            more |= await self._fill_queues() if waiting else False
            if not more:
                return

    async def _fill_slots(self) -> bool:
        slots = self._worker.slots
        room, held = min(slots.free, _BATCH), slots.by_lane.copy()
        taken = await self._for_slots.take(room, held=held, share=slots.share)
        held += Counter(due.lane for due in taken if due.lane is not None)
        self._worker.lanes_waiting = {lane for lane, runs in held.items() if runs >= slots.share}
        await self._start(taken)
        return 0 < room == len(taken)

    async def _fill_queues(self) -> bool:
        taken = await self._for_queues.take(_BATCH, held={}, share=_BATCH)
        await self._enqueue(taken)
        return len(taken) == _BATCH

    async def _attend_to_due(self) -> bool:
        batch = await dispatch.take_due(self._db, list(self._agents), again=self._again, limit=_BATCH)
        runs = [due for due in batch if not (due.stopping or due.paused)]
        await self._start([due for due in runs if due.agent not in self._queues.limits])
        for due in batch:
            if due.stopping or due.paused:
                attend = self._carry_out_stop if due.stopping else self._attend_to_questions
                attending = logged("attend to a paused or stopped run", attend(due.lease.session_id))
                await self._background.briefly(attending)
        await self._enqueue([due for due in runs if due.agent in self._queues.limits])
        return len(batch) == _BATCH

    async def _start(self, runs: list[Due]) -> None:
        """Start runs here. One that was dispatched before and never claimed needs a new epoch first."""
        worker, started, passed_over = self._worker, [], []
        for due in runs:
            if worker.holds(due.lease):
                continue
            agent, ready = self._agents[due.agent], worker.accepting and not due.dispatched
            if ready and (runner := worker.hold(due.lease, agent, due.lane, child=due.child)):
                worker.start(runner, child=due.child)
                started.append(due)
            else:
                passed_over.append(due)
        self._cancel_replaced(started)
        await self._release(passed_over)

    async def _enqueue(self, runs: list[Due]) -> None:
        """Put runs on their agents' queues, and see that those which are there already will be run."""
        if fresh := [due for due in runs if not due.dispatched]:
            self._cancel_replaced(fresh)
            await self._queues.enqueue(fresh)
        if waiting := [due for due in runs if due.dispatched]:
            agents = {due.agent for due in waiting}
            versions = {agent: await ownership.live_versions(self._db, agent) for agent in agents}
            stranded = await self._queues.stranded(waiting, versions)
            await self._release([due for due in stranded if not self._worker.holds(due.lease)])

    async def _release(self, runs: list[Due]) -> None:
        for due in runs:
            await ownership.release(self._db, due.lease, None)
            self._worker.wake.set()

    def _cancel_replaced(self, runs: list[Due]) -> None:
        """Cancel the workflows of earlier epochs. Nothing waits for that: a frozen process may hold their rows."""

        async def cancel() -> None:
            await self._workflows.cancel(replaced)
            self._queues.wake({due.agent for due in runs})  # Until now they counted against its concurrency.

        if replaced := self._workflows.ids_of({due.lease.run_id: due.lease.epoch - 1 for due in runs}):
            self._background.spawn(logged("cancel replaced workflows", cancel()))
