"""Ending a run that is stopped or has failed, from wherever its step had got to."""

from collections.abc import Callable

from helix_dbos.errors import HelixError, RunSupersededError, StaleStateError
from helix_dbos.runtime.calls.recorder import stage_held_results
from helix_dbos.runtime.run.scope import RunFailure, Scope
from helix_dbos.session.commits import Commit
from helix_dbos.session.model import Stop
from helix_dbos.session.planners.closing import failure_commit, stop_commit

LOST = (RunSupersededError, StaleStateError)
"""What a write raises when the run is no longer this process's."""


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

    await _commit_ending(scope, plan)


async def fail_run(scope: Scope, failure: RunFailure) -> None:
    await scope.journal.quiet()
    if not failure.drop_writes:
        await _keep_results(scope)

    def plan(refusal: HelixError | None) -> Commit:
        dropped = failure.error if failure.drop_writes else refusal
        replying = scope.journal.replying
        return failure_commit(scope.session, failure.error, dropped, replying=replying, rerun=failure.rerun)

    await _commit_ending(scope, plan)


async def _keep_results(scope: Scope) -> None:
    """A retry goes on from staging, and must not take a call that finished for one that was cut off."""
    try:
        await stage_held_results(scope)
    except LOST:
        raise
    except HelixError as error:
        scope.log.warning("A finished call's result is kept only in the history: %s", error)


async def _commit_ending(scope: Scope, plan: Callable[[HelixError | None], Commit]) -> None:
    """If the step's writes stand in the ending's way, commit it over the stored state."""
    try:
        await scope.journal.commit(plan(None))
    except LOST:
        raise
    except HelixError as refusal:
        await scope.journal.commit(plan(refusal))
