"""Reading the ledger."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from typing import Any, get_args

from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import checked_list
from helix_dbos.money import Spend, SpendKey
from helix_dbos.runtime.service.lists import checked_filters
from helix_dbos.store import ledger
from helix_dbos.store.database import Database


@dataclass
class Spending:
    db: Database

    async def totals(
        self, *, since: date | None, until: date | None, group_by: Sequence[SpendKey], **filters: Any
    ) -> list[Spend]:
        keys: list[Any] = [group_by] if isinstance(group_by, str) else checked_list(group_by, "group_by")
        for key in keys:
            if key not in get_args(SpendKey):
                raise InvalidInputError(f"group_by takes {', '.join(get_args(SpendKey))}, and not {key!r}.")
        checked = dict.fromkeys(("tenant_id", "user_id", "agent")) | checked_filters(filters)
        times = {"since": _moment(since, "since"), "until": _moment(until, "until")}
        return await ledger.spend(self.db, checked | times, list(dict.fromkeys(keys)))


def _moment(value: object, name: str) -> datetime | None:
    if value is None or (isinstance(value, datetime) and value.utcoffset() is not None):
        return value
    if isinstance(value, date) and not isinstance(value, datetime):
        return datetime.combine(value, time(), UTC)
    raise InvalidInputError(f"{name} must be a date, or a datetime with a time zone, not {value!r}.")
