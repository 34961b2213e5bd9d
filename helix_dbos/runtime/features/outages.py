"""Waiting out a provider's outage, for an agent with `retry_for`. The run gives up its slot while it waits."""

import time
from datetime import timedelta

from helix_dbos.errors import HelixError, RunSupersededError
from helix_dbos.limits import Usage
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.steps.asking import asked_to_wait, backoff
from helix_dbos.session.commits import commit_state
from helix_dbos.session.effects.runs import DeferRun
from helix_dbos.session.model import Session
from helix_dbos.values.json import JsonObject

_OUTAGE = "outage"
"""The key in `Progress.more` for the request that a run last waited to repeat: since when, and how often."""


def plug_in(scope: Scope) -> None:
    if (retry_for := scope.agent.definition.retry_for) is not None:
        scope.stages.before_retry.append(lambda failure: _defer(scope, retry_for, failure))


def has_waited(session: Session) -> bool:
    """Whether the current run has been put off, and so has begun before."""
    return bool(session.progress.more.get(_OUTAGE, {}).get("run") == session.run_id)


async def _defer(scope: Scope, retry_for: timedelta, failure: HelixError) -> None:
    """Put the run off, and raise to leave it. Once `retry_for` is used up this returns, and the usual retries apply."""
    session, now = scope.session, time.time()
    outage: JsonObject = {"run": session.run_id, "step": session.progress.step, "since": now, "waits": 0}
    earlier = session.progress.more.get(_OUTAGE)
    if earlier and (earlier["run"], earlier["step"]) == (outage["run"], outage["step"]):
        outage = earlier
    left = outage["since"] + retry_for.total_seconds() - now
    if left <= asked_to_wait(failure) or scope.overrun(Usage(requests=1)):
        return
    seconds = asked_to_wait(failure) or min(backoff(outage["waits"]), left)
    scope.journal.remember(_OUTAGE, outage | {"waits": outage["waits"] + 1})
    await scope.journal.commit(commit_state("deferred", DeferRun(seconds)))
    scope.log.warning("The model call failed, and the run waits %.1f s for it: %s", seconds, failure)
    raise RunSupersededError("The run waits for its model, and any worker may go on with it.")
