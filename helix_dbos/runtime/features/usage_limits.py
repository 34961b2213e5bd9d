"""Ending a run that passes its agent's `usage_limits`."""

from functools import partial

from helix_dbos.errors import HelixError
from helix_dbos.limits import Usage, UsageLimits
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.tasks import through_outages
from helix_dbos.store.ledger import earlier_in_turn
from helix_dbos.values.dollars import plain, to_dollars

_ADVICE = "Retry to go on with a fresh allowance, or raise usage_limits."


def plug_in(scope: Scope) -> None:
    if (limits := scope.agent.definition.usage_limits) is None:
        return
    if limits.per == "run":
        scope.stages.check_usage.append(partial(_overrun, limits))
    else:
        scope.stages.begin_run.append(partial(_count_on_from_earlier_runs, scope, limits))


async def _count_on_from_earlier_runs(scope: Scope, limits: UsageLimits) -> None:
    earlier = await through_outages(partial(earlier_in_turn, scope.db, scope.session.key))
    scope.stages.check_usage.append(lambda usage: _overrun(limits, earlier + usage))


def _overrun(limits: UsageLimits, usage: Usage) -> HelixError | None:
    for name in ("requests", "input_tokens", "output_tokens", "total_tokens"):
        if (limit := getattr(limits, f"max_{name}")) is not None and getattr(usage, name) > limit:
            needed = f"{getattr(usage, name)} {name.replace('_', ' ')}"
            return _over(f"The {limits.per} needs {needed}, over its max_{name} of {limit}.")
    if limits.max_cost is None or not usage.total_tokens:
        return None
    if usage.cost is None:
        return no_price(f"The {limits.per} has used a model with no price, so it cannot be held to max_cost.")
    if usage.cost > (most := to_dollars(limits.max_cost, "max_cost")):
        return _over(f"The {limits.per} has cost ${plain(usage.cost)}, over its max_cost of ${plain(most)}.")
    return None


def _over(problem: str) -> HelixError:
    return HelixError(f"{problem} {_ADVICE}", code="framework_usage_limit")


def no_price(problem: str) -> HelixError:
    return HelixError(
        f"{problem} Give it one in Helix(prices={{name: Price(...)}}), and then retry.",
        code="framework_price_unknown",
    )
