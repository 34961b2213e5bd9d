"""Getting every bill into the ledger: with the commit of its reply or, if there is none, by itself."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from helix_dbos.models import Model
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.features.money.budgets import Allowance
from helix_dbos.runtime.features.money.estimates import Estimator
from helix_dbos.runtime.features.money.finding import BudgetFinder
from helix_dbos.runtime.features.money.meter import Meter
from helix_dbos.runtime.features.money.reserving import Reserver
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.settings import Settings
from helix_dbos.runtime.tasks import Background, logged, through_outages
from helix_dbos.session.effects.ledger import Bill
from helix_dbos.session.model import Session
from helix_dbos.store import ledger
from helix_dbos.store.database import Database
from helix_dbos.store.ownership import Lease


class Billing:
    def __init__(
        self, db: Database, settings: Settings, agents: Mapping[str, LoadedAgent], background: Background
    ) -> None:
        self._db = db
        self._prices = settings.prices
        self._finder = BudgetFinder(db, agents, settings.deps)
        self._background = background
        self._estimator = Estimator()
        self._reserver = Reserver(db, background)

    def plug_in(self, scope: Scope) -> None:
        session, bills = scope.session, _RunBills(self, scope)
        meter = Meter(agent=scope.agent.name, prices=self._prices, record=bills.record)
        scope.stages.wrap_model.append(partial(bills.before_request, meter))
        scope.stages.let_go.append(bills.let_go)
        if self._finder.may_have_budgets(session):
            scope.stages.begin_run.append(partial(self._hold_to_budgets, meter, session, bills.lease))

    @asynccontextmanager
    async def outside_a_run(self, session: Session) -> AsyncIterator[Meter]:
        """A meter whose bills are in the ledger by the end of the block."""
        writes: list[asyncio.Task[None]] = []
        meter = Meter(
            agent=session.active_agent,
            prices=self._prices,
            record=lambda bill, replied: writes.append(self.store(session, [bill])),
        )
        await self._hold_to_budgets(meter, session, None)
        try:
            yield meter
        finally:
            if writes:
                await asyncio.wait(writes, timeout=self._db.timeout)

    async def _hold_to_budgets(self, meter: Meter, session: Session, owner: Lease | None) -> None:
        if budgets := await self._finder.budgets_of(session):
            meter.allowance = Allowance(
                budgets=budgets,
                agent=meter.agent,
                owner=owner,
                prices=self._prices,
                estimator=self._estimator,
                reserver=self._reserver,
            )

    def store(
        self, session: Session, bills: Sequence[Bill], *, lost: Lease | None = None
    ) -> "asyncio.Task[None]":
        write = partial(ledger.bill, self._db, session.key, bills, lost=lost)
        return self._background.spawn(logged("write to the ledger", through_outages(write)))


class _RunBills:
    """Each bill rides in the run's next commit. One that may have to wait for that is also stored at once."""

    def __init__(self, billing: Billing, scope: Scope) -> None:
        self.lease = Lease(scope.session.id, scope.session.run_id, scope.session.epoch)
        self._billing = billing
        self._session = scope.session
        self._journal = scope.journal
        self._after = (self.lease.run_id, self.lease.epoch - 1) if self.lease.epoch > 1 else None

    def record(self, bill: Bill, replied: bool) -> None:
        if self._after and bill.usage:
            bill, self._after = replace(bill, after=self._after), None
        self._journal.riders.append(bill)
        if not (replied and self._journal.open):
            self._billing.store(self._session, [bill])

    def before_request(self, meter: Meter, model: Model) -> Model:
        """A reply that was thrown away has had no commit. Its bill must not wait for as long as a request takes."""
        if waiting := self._waiting():
            self._billing.store(self._session, waiting)
        return meter.wrap(model)

    def let_go(self) -> None:
        lost = None
        if not self._journal.open and self._session.owner is not None:
            lost = self.lease
        elif self._after and self._session.status == "completed":
            # It has completed with no request, so the last owner was not making one either.
            lost = replace(self.lease, epoch=self.lease.epoch - 1)
        if (waiting := self._waiting()) or lost:
            self._billing.store(self._session, waiting, lost=lost)

    def _waiting(self) -> list[Bill]:
        return [rider for rider in self._journal.riders if isinstance(rider, Bill)]
