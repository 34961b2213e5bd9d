"""Getting a request its room in the budgets that it is under."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

from helix_dbos.errors import HelixError
from helix_dbos.limits import Usage
from helix_dbos.models import ModelRequest
from helix_dbos.models.prices import Prices
from helix_dbos.money import Budget
from helix_dbos.runtime.features.money.estimates import Estimator
from helix_dbos.runtime.features.money.reserving import Reserver
from helix_dbos.runtime.features.usage_limits import no_price
from helix_dbos.store.ledger import Reservation, Verdict
from helix_dbos.store.ownership import Lease
from helix_dbos.values.dollars import EXACT, plain

_SURE_SHARE = Decimal("0.95")
"""An estimate is a little off either way, so a budget with this much of it left is not yet spent."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_WHEN = {"day": " a day", "month": " a month", "total": ""}


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """The budgets of one agent in one session. `owner` is its run, if it is in one."""

    budgets: frozenset[Budget]
    agent: str
    owner: Lease | None
    prices: Prices
    estimator: Estimator
    reserver: Reserver

    async def reserve(
        self, request_id: str, model: str, request: ModelRequest, give_back: Callable[[], None]
    ) -> None:
        """Wait while only other requests' reservations are in the way, since they may well cost less."""
        pause = _FIRST_PAUSE_SECONDS
        while True:
            expected, certain = self.estimator.expected(self._kind(model), request)
            amount = self.prices.priced(model, expected).cost
            least = self.prices.priced(model, certain).cost
            if amount is None or least is None:
                raise no_price(f"The model '{model}' has no price, so it cannot be held to a budget.")
            reservation = Reservation(
                request_id=request_id,
                owner=self.owner,
                amount=amount,
                least=EXACT.multiply(least, _SURE_SHARE),
            )
            verdict = await self.reserver.reserve(self.budgets, reservation, give_back)
            if verdict.kind == "granted":
                return
            if verdict.kind == "spent":
                raise _spent(verdict)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def learn(self, model: str, request: ModelRequest, used: Usage) -> None:
        self.estimator.learn(self._kind(model), request, used)

    def _kind(self, model: str) -> tuple[str, ...]:
        """One tenant's long replies say nothing of another's, so the budgets' names are part of it."""
        return self.agent, model, *sorted(budget.name for budget in self.budgets)


def _spent(verdict: Verdict) -> HelixError:
    budget = verdict.tightest
    left = (
        f"${plain(verdict.remaining)} left, too little for a request"
        if verdict.remaining > 0
        else "nothing left"
    )
    return HelixError(
        f"The budget '{budget.name}' of ${plain(budget.usd)}{_WHEN[budget.period]} has {left}. "
        "Retry once it has been raised, or its next period has begun.",
        code="framework_budget_exceeded",
    )
