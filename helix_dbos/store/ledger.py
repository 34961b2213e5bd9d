"""The ledger and the budgets: bills that go with no commit, reservations, and totals."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from helix_dbos.limits import Usage
from helix_dbos.money import Budget, Spend, SpendKey
from helix_dbos.session.effects.ledger import Bill
from helix_dbos.session.formats import usage_from
from helix_dbos.session.ids import digest
from helix_dbos.store.database import Database, Row, query
from helix_dbos.store.ownership import Lease
from helix_dbos.store.queries import load_queries
from helix_dbos.values.dollars import plain
from helix_dbos.values.json import JsonObject, dumps

SQL = load_queries("ledger")


@dataclass(frozen=True, kw_only=True)
class Reservation:
    """`amount` is what a request is expected to cost. It is refused only if a budget has less than `least` left."""

    request_id: str
    owner: Lease | None
    amount: Decimal
    least: Decimal


class Verdict(NamedTuple):
    kind: Literal["granted", "wait", "spent"]
    tightest: Budget
    remaining: Decimal


async def bill(db: Database, session_key: int, bills: Sequence[Bill], *, lost: Lease | None = None) -> None:
    """Store bills, each at most once.

    `lost` is an epoch whose owner lost the run, and is known to have made no other request. The row for the request
    that a sweep assumed it was making is removed.
    """
    named = {"run": lost and lost.run_id, "lost_epoch": lost and lost.epoch}
    encoded = dumps([one.to_json() for one in bills]).decode()
    await query(db, "write to the ledger", SQL["bill"], key=session_key, bills=encoded, **named)


async def reserve(db: Database, budgets: Sequence[Budget], wanted: Sequence[Reservation]) -> list[Verdict]:
    """Ask for room in all of these budgets, for each request in turn. It is safe to repeat."""
    # The budgets' rows are locked in this order.
    ordered = sorted(budgets, key=lambda budget: (budget.name, budget.period))
    named = [
        {"digest": digest([one.name, one.period]), "period": one.period, "usd": plain(one.usd)}
        for one in ordered
    ]
    requests = [
        {"id": one.request_id, "amount": plain(one.amount), "least": plain(one.least)}
        | ({"run": one.owner.run_id, "epoch": one.owner.epoch} if one.owner else {})
        for one in wanted
    ]
    encoded = {"budgets": dumps(named).decode(), "requests": dumps(requests).decode()}
    found = await query(db, "reserve from a budget", SQL["reserve"], **encoded)
    return [Verdict(row.verdict, ordered[row.tightest], row.remaining) for row in found]


async def spend(db: Database, filters: JsonObject, group_by: Sequence[SpendKey]) -> list[Spend]:
    """`group_by` goes into the statement, so the caller must have checked it."""
    keys = "".join(f"{key}, " for key in group_by)
    statement = SQL["spend"].replace("KEYS ", keys).replace("GROUPS", f"({', '.join(group_by)})")
    return [_spend(row, group_by) for row in await query(db, "read the ledger", statement, **filters)]


def _spend(row: Row, group_by: Sequence[SpendKey]) -> Spend:
    keys: dict[str, Any] = {key: getattr(row, key) for key in group_by}
    keys |= {key: date.fromisoformat(keys[key]) for key in keys.keys() & {"day", "month"}}
    usage = Usage(
        requests=row.requests,
        input_tokens=int(row.input_tokens),
        output_tokens=int(row.output_tokens),
        cached_tokens=int(row.cached_tokens),
        cache_write_tokens=int(row.cache_write_tokens),
        reasoning_tokens=int(row.reasoning_tokens),
        cost=None if row.unpriced else row.cost,
    )
    return Spend(usage=usage, known_cost=row.cost, estimated_requests=row.estimated, **keys)


async def earlier_in_turn(db: Database, session_key: int) -> Usage:
    """What the current turn had used before its current run."""
    found = await query(db, "read the turn's usage", SQL["earlier_runs_of_turn"], key=session_key)
    return sum((usage_from(row.usage, row.more_usage) for row in found), Usage())
