"""Prices, budgets, and what the ledger says was spent."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, fields
from datetime import date
from decimal import Decimal
from typing import Any, Literal, TypeAlias, get_args

from helix_dbos.context import RunContext
from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import Usage
from helix_dbos.values.dollars import Dollars, to_dollars
from helix_dbos.values.json import check_id

Period: TypeAlias = Literal["day", "month", "total"]
SpendKey: TypeAlias = Literal["tenant_id", "user_id", "agent", "model", "day", "month"]


@dataclass(frozen=True, init=False)
class Price:
    """What a model costs, in dollars per million tokens. `cache_read` and `cache_write` default to `input`."""

    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal

    def __init__(
        self,
        *,
        input: Dollars,
        output: Dollars,
        cache_read: Dollars | None = None,
        cache_write: Dollars | None = None,
    ) -> None:
        cache = (input if rate is None else rate for rate in (cache_read, cache_write))
        for field, rate in zip(fields(self), (input, output, *cache), strict=True):
            object.__setattr__(self, field.name, to_dollars(rate, f"Price.{field.name}"))


@dataclass(frozen=True, init=False)
class Budget:
    """A limit on spending, in dollars. All requests under a budget of the same name count towards it.

    `period` is a calendar `"day"` or `"month"` in UTC, or `"total"` for a limit that never resets.
    """

    name: str
    usd: Decimal
    period: Period

    def __init__(self, name: str, *, usd: Dollars, period: Period = "month") -> None:
        if period not in get_args(Period):
            raise InvalidInputError(f"Budget.period must be 'day', 'month' or 'total', not {period!r}.")
        object.__setattr__(self, "name", check_id(name, "A budget's name"))
        object.__setattr__(self, "usd", to_dollars(usd, "Budget.usd"))
        object.__setattr__(self, "period", period)


Budgets: TypeAlias = Budget | Sequence[Budget] | None
BudgetChoice: TypeAlias = Budgets | Callable[[RunContext], Budgets | Awaitable[Budgets]]


def checked_budgets(given: object, what: str) -> list[Budget]:
    """A budget, a list of them or `None`, as a list."""
    if given is None:
        return []
    budgets: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for budget in budgets:
        if not isinstance(budget, Budget):
            raise InvalidInputError(
                f"{what} must be a Budget or a list of them, not {type(budget).__name__}."
            )
    return budgets


@dataclass(frozen=True, slots=True, kw_only=True)
class Spend:
    """One row of `Helix.spend`: what a group of requests used and cost.

    A key that is not in `group_by` is `None`. So is an id that has been erased.
    """

    usage: Usage
    known_cost: Decimal
    """The cost of the requests that have a price. It is `usage.cost`, unless that is `None`."""
    estimated_requests: int
    """How many of the requests are estimates, as the provider did not say what they had used."""
    tenant_id: str | None = None
    user_id: str | None = None
    agent: str | None = None
    model: str | None = None
    day: date | None = None
    month: date | None = None
    """The month's first day."""
