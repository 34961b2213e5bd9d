"""Ending a run that is stopped or has failed, from wherever its step had got to."""

from collections.abc import Awaitable, Callable

from helix_dbos import metrics
from helix_dbos.errors import (
    CommitOutcomeUnknownError,
    HelixError,
    RunSupersededError,
    StaleStateError,
    TransportError,
)
from helix_dbos.runtime.calls.recorder import stage_held_results
from helix_dbos.runtime.run.scope import RunFailure, Scope
from helix_dbos.session.commits import Commit
from helix_dbos.session.effects.runs import EndRun
from helix_dbos.session.model import Stop
from helix_dbos.session.planners.closing import failure_commit, stop_commit

LOST = (RunSupersededError, StaleStateError)
"""What a write raises when the run is no longer this process's."""


def count_ending(agent: str, ending: EndRun) -> None:
    failure = {"error.type": ending.error.code} if ending.error else {}
    metrics.ENDED_RUNS.record(1, {metrics.AGENT: agent, "helix.run.status": ending.status, **failure})


async def stop_run(scope: Scope, stop: Stop) -> None:
    await scope.journal.quiet()
    if not scope.session.running:  # The commit that was under way when the stop came has ended the run.
        return
    text, replying = "".join(scope.text_so_far), scope.journal.replying
    if stop.kind == "abort":
        await _keep_results(scope)

    def plan(refusal: HelixError | None) -> Commit:
        return stop_commit(
            scope.session, stop, refusal, replying=replying, text_so_far="" if refusal else text
        )

    await commit_ending(scope.journal.commit, plan)


async def fail_run(scope: Scope, failure: RunFailure) -> None:
    await scope.journal.quiet()
    if not failure.drop_writes:
        await _keep_results(scope)

    def plan(refusal: HelixError | None) -> Commit:
        dropped = failure.error if failure.drop_writes else refusal
        replying = scope.journal.replying
        return failure_commit(scope.session, failure.error, dropped, replying=replying, rerun=failure.rerun)

    await commit_ending(scope.journal.commit, plan)


async def _keep_results(scope: Scope) -> None:
    """Stage the results that are only in memory. Otherwise a retry would treat those calls as cut off."""
    try:
        await stage_held_results(scope)
    except LOST:
        raise
    except HelixError as error:
        scope.log.warning("A finished call's result is kept only in the history: %s", error)


async def commit_ending(
    commit: Callable[[Commit], Awaitable[None]], plan: Callable[[HelixError | None], Commit]
) -> Commit:
    """Commit the end of a run, and return the commit that landed.

    The first try is `plan(None)`. The open step's state writes may get that refused, as when they are too large.
    The second try is then `plan(refusal)`, which must leave those writes out.
    """
    try:
        await commit(planned := plan(None))
    except (*LOST, TransportError, CommitOutcomeUnknownError):
        raise
    except HelixError as refusal:
        await commit(planned := plan(refusal))
    return planned
