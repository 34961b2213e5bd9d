"""Which budgets a session's requests are under, and getting a request its room in them."""

import asyncio
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from helix_dbos.agent import Agent
from helix_dbos.errors import HelixError
from helix_dbos.limits import Usage
from helix_dbos.models import ModelRequest
from helix_dbos.models.prices import Prices
from helix_dbos.money import Budget, checked_budgets
from helix_dbos.runtime.features.money.estimates import Typical
from helix_dbos.runtime.features.money.reserving import Reserving
from helix_dbos.runtime.features.usage_limits import no_price
from helix_dbos.runtime.run.user_code import AskFunction
from helix_dbos.session.model import Session
from helix_dbos.store.ledger import Reservation, Verdict
from helix_dbos.store.ownership import Lease
from helix_dbos.values.dollars import EXACT, plain

_BUDGETS = "budgets"
"""The key under which a session hands its budgets down to its children."""
_SURE_SHARE = Decimal("0.95")
"""An estimate is a little off either way, so a budget with this much of it left is not yet spent."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_WHEN = {"day": " a day", "month": " a month", "total": ""}


def may_have_budgets(session: Session, agents: Iterable[Agent[Any, Any]]) -> bool:
    return _BUDGETS in session.inherited or any(agent.budget is not None for agent in agents)


async def budgets_of(
    session: Session, agents: Iterable[Agent[Any, Any]], ask: AskFunction
) -> frozenset[Budget]:
    """These agents' budgets, and those of the session's parent. Of two with one name and period, the lower counts."""
    budgets = [
        Budget(name, usd=usd, period=period) for name, usd, period in session.inherited.get(_BUDGETS, ())
    ]
    for agent in agents:
        given = await ask("budget function", agent.budget) if callable(agent.budget) else agent.budget
        budgets += checked_budgets(given, f"What the budget function of agent '{agent.name}' returns")
    lowest = {(one.name, one.period): one for one in sorted(budgets, key=lambda one: one.usd, reverse=True)}
    session.handed_down[_BUDGETS] = [[one.name, plain(one.usd), one.period] for one in lowest.values()]
    return frozenset(lowest.values())


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """The budgets of one agent in one session. `owner` is its run, if it is in one."""

    budgets: frozenset[Budget]
    agent: str
    owner: Lease | None
    prices: Prices
    typical: Typical
    reserving: Reserving

    async def reserve(
        self, request_id: str, model: str, request: ModelRequest, give_back: Callable[[], None]
    ) -> None:
        """Wait while only other requests' reservations are in the way, since they may well cost less."""
        pause = _FIRST_PAUSE_SECONDS
        while True:
            expected, certain = self.typical.expected((self.agent, model), request)
            amount = self.prices.priced(model, expected).cost
            least = amount if certain is expected else self.prices.priced(model, certain).cost
            if amount is None or least is None:
                raise no_price(f"The model '{model}' has no price, so it cannot be held to a budget.")
            reservation = Reservation(
                request_id=request_id,
                owner=self.owner,
                amount=amount,
                least=EXACT.multiply(least, _SURE_SHARE),
            )
            verdict = await self.reserving.reserve(self.budgets, reservation, give_back)
            if verdict.kind == "granted":
                return
            if verdict.kind == "spent":
                raise _spent(verdict)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def learn(self, model: str, request: ModelRequest, used: Usage) -> None:
        self.typical.learn((self.agent, model), request, used)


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
