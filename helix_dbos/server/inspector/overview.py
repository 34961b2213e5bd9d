"""The figures behind the overview's charts."""

from collections import Counter
from decimal import Decimal

from helix_dbos.runtime.service.inspection import Activity, Spent
from helix_dbos.server.gate import Caller
from helix_dbos.server.inspector.records import record
from helix_dbos.server.parsing import RequestModel
from helix_dbos.values.json import Json, JsonObject

_BARS = 10


class OverviewRequest(RequestModel):
    period: str = "day"
    tenant_id: str = ""


async def overview(caller: Caller, request: OverviewRequest) -> Json:
    """The data of each chart. A chart is `partial` if its query reached the limit on rows."""
    activity = await caller.service.inspection.activity(request.period, tenant_id=request.tenant_id or None)
    return {"runs": _runs(activity), "backlog": _backlog(activity), "spend": _spend(activity)}


def _runs(activity: Activity) -> JsonObject:
    slots: list[Counter[str]] = [Counter() for _ in range(activity.slots)]
    failures: Counter[str] = Counter()
    for count in activity.runs:
        # The database's clock may differ a little from this one.
        slots[min(max(count.slot, 0), activity.slots - 1)][count.status] += count.runs
        if count.status == "failed" and count.runs:
            failures[count.code or "unknown"] += count.runs
    return {
        "slots": [
            {"at": record(activity.since + activity.slot * place), "counts": dict(counts)}
            for place, counts in enumerate(slots)
        ],
        "failures": [{"code": code, "runs": runs} for code, runs in failures.most_common()],
        "partial": sum(count.rows_read for count in activity.runs) >= activity.most,
    }


def _backlog(activity: Activity) -> JsonObject:
    totals: Counter[str] = Counter()
    for row in activity.backlog:
        totals[row.status] += row.runs
    return {"rows": record(activity.backlog), "partial": max(totals.values(), default=0) >= activity.most}


def _spend(activity: Activity) -> JsonObject:
    tenants = [spent for spent in activity.spend if spent.agent is None]
    agents = [spent for spent in activity.spend if spent.agent is not None]
    total = _total(agents)
    return {
        "tenants": _largest(tenants),
        "agents": _largest(agents),
        "total": total,
        "partial": total["requests"] >= activity.most,
    }


def _largest(groups: list[Spent]) -> list[JsonObject]:
    """A bar for each of the largest groups, and then one for all the others together."""
    bars = [{"name": spent.agent or spent.tenant_id, **_total([spent])} for spent in groups[:_BARS]]
    return [*bars, {"others": len(rest), **_total(rest)}] if (rest := groups[_BARS:]) else bars


def _total(groups: list[Spent]) -> JsonObject:
    return {
        "cost": record(sum((spent.cost for spent in groups), Decimal())),
        "requests": sum(spent.requests for spent in groups),
        "unpriced": sum(spent.unpriced for spent in groups),
    }
