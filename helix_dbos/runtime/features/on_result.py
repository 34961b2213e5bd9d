"""Calling `on_result` for each result that is owed, until it succeeds. Any worker that defines the agent does."""

import asyncio
import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from helix_dbos import metrics
from helix_dbos.context import ResultContext
from helix_dbos.errors import HelixError, describe
from helix_dbos.results import RunResult
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.cluster.chores import Chore
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import (
    Background,
    call_user,
    log_for,
    logged,
    logger,
    must_propagate,
    through_outages,
)
from helix_dbos.session.commits import Commit
from helix_dbos.signatures import is_async
from helix_dbos.store import results
from helix_dbos.store.database import Database
from helix_dbos.store.result_transaction import ResultTransaction
from helix_dbos.store.results import Attempt, Owed
from helix_dbos.store.tool_pool import ToolPool

CALL_SECONDS = 120
"""A call that takes longer has failed."""
_MOST_AT_ONCE = 64
_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 300
_REGISTER_SECONDS = 3600


class ResultDelivery:
    """Delivers owed results. Its `pool` is separate from the tools', so that a slow handler delays no run."""

    def __init__(
        self, db: Database, agents: Mapping[str, LoadedAgent], settings: Settings, pool: ToolPool
    ) -> None:
        self.chore = Chore("results", self._deliver_due)
        self._db = db
        self._agents = agents
        self._handlers = {
            name: agent.definition.on_result for name, agent in agents.items() if agent.definition.on_result
        }
        self._settings = settings
        self._pool = pool
        self._under_way: set[Attempt] = set()
        self._taking = asyncio.Lock()
        self._renewing = asyncio.Lock()
        self._upkeep = Background()
        self._calls = Background()

    async def start(self) -> None:
        """Before any run can end here, the database must know which agents owe their results."""
        if self._handlers:
            await self._register()
        if self._settings.worker:
            self._upkeep.repeat("register on_result", self._register, _REGISTER_SECONDS)
        if self._settings.worker and self._handlers:
            self._upkeep.repeat("keep hold of owed results", self._renew, self._settings.failover_after / 4)

    async def close(self) -> None:
        """Deliver what the last runs have left, for as long as a drain may take. Others take up the rest."""
        if self._settings.worker and self._handlers:
            last_look = self._calls.spawn(logged("deliver results", self._deliver_all()))
            await asyncio.wait([last_look], timeout=max(self._settings.drain_timeout, 1))
        await self._calls.close()
        await self._upkeep.close()

    def plug_in(self, scope: Scope) -> None:
        async def after_run(result: RunResult, commit: Commit) -> None:
            self.chore.wake.set()

        if scope.agent.name in self._handlers:
            scope.stages.after_run.append(after_run)

    async def _register(self) -> None:
        others = [name for name in self._agents if name not in self._handlers]
        for agent, count in (await results.register(self._db, list(self._handlers), others)).items():
            logger.warning(
                "Agent '%s' has had no on_result for a day. Its %d owed results are dropped.", agent, count
            )

    async def _renew(self) -> None:
        async with self._renewing:
            if self._under_way:
                await results.renew(self._db, self._under_way, self._settings.failover_after)

    async def _deliver_all(self) -> None:
        while True:
            was_busy = bool(self._under_way)
            if not (await self._deliver_due() or was_busy or self._under_way):
                return
            await asyncio.sleep(0.02)

    async def _deliver_due(self) -> bool:
        # A take that shutdown cut off would leave its results leased to nobody.
        return bool(self._handlers) and await self._calls.shielded(self._take())

    async def _take(self) -> bool:
        async with self._taking:
            if (room := _MOST_AT_ONCE - len(self._under_way)) <= 0:
                return False
            lease = self._settings.failover_after
            taken, more = await results.take(self._db, list(self._handlers), lease=lease, limit=room)
            for attempt in taken:
                self._under_way.add(attempt)
                self._calls.spawn(logged("deliver a result", self._deliver(attempt)))
            return more

    async def _deliver(self, attempt: Attempt) -> None:
        try:
            owed = await results.read(self._db, attempt)
            failure = await self._failure_of(partial(self._call, attempt, owed)) if owed else None
        finally:
            async with self._renewing:  # A renewal that landed later would outlast the backoff.
                self._under_way.discard(attempt)
        if owed is not None and failure is not None:
            await self._put_off(attempt, owed, failure)
        self.chore.wake.set()

    async def _failure_of(self, call: Callable[[], Any]) -> BaseException | None:
        clock = asyncio.timeout(CALL_SECONDS)
        try:
            async with clock:
                await call()
        except BaseException as error:
            if must_propagate(error):
                raise
            return (
                HelixError(f"It did not return within {CALL_SECONDS} seconds.") if clock.expired() else error
            )
        return None

    async def _call(self, attempt: Attempt, owed: Owed) -> None:
        handler, result = self._handlers[owed.agent], self._agents[owed.agent].typed(owed.result)
        context = partial(
            ResultContext,
            result=result,
            idempotency_key=owed.idempotency_key,
            session_id=result.session_id,
            run_id=result.run_id,
            agent_name=owed.agent,
            tenant_id=owed.tenant_id,
            user_id=owed.user_id,
            context=owed.context,
            deps=self._settings.deps,
        )
        if not is_async(handler):
            await call_user(handler, context())
            await through_outages(partial(results.settle, self._db, attempt))
            return
        transaction = ResultTransaction(self._db, self._pool.new_session(), attempt, owed.idempotency_key)
        try:
            await call_user(handler, context(_db=transaction.session))
            await transaction.commit()
        finally:
            await transaction.close()

    async def _put_off(self, attempt: Attempt, owed: Owed, failure: BaseException) -> None:
        backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** min(attempt.number - 1, 16), _LONGEST_BACKOFF_SECONDS)
        parked = await results.fail(self._db, attempt, describe(failure), backoff * random.uniform(0.5, 1))
        metrics.FAILED_DELIVERIES.record(1, {metrics.AGENT: owed.agent, "helix.parked": str(parked).lower()})
        log = log_for(owed.result.session_id, owed.result.run_id)
        if parked:
            log.error(
                "on_result has failed for a day, so the result is parked until redeliver()", exc_info=failure
            )
        else:
            log.warning("on_result failed, and will be called again", exc_info=failure)
