"""Ending a run that passes its agent's `usage_limits`."""

from functools import partial

from helix_dbos.errors import HelixError
from helix_dbos.limits import Usage, UsageLimits
from helix_dbos.runtime.run.scope import Scope


def plug_in(scope: Scope) -> None:
    if (limits := scope.agent.definition.usage_limits) is not None:
        scope.stages.check_usage.append(partial(_overrun, limits))


def _overrun(limits: UsageLimits, usage: Usage) -> HelixError | None:
    for name in ("requests", "input_tokens", "output_tokens", "total_tokens"):
        if (limit := getattr(limits, f"max_{name}")) is not None and getattr(usage, name) > limit:
            return HelixError(
                f"The run needs {getattr(usage, name)} {name.replace('_', ' ')}, over its max_{name} of {limit}. "
                "Retry to go on with a fresh allowance, or raise usage_limits.",
                code="framework_usage_limit",
            )
    return None
