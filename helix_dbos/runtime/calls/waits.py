"""A call whose tool has returned `WaitFor`: it has run, and only its result is still to come."""

import hashlib
from dataclasses import replace
from functools import partial

from helix_dbos.messages import SIGNAL
from helix_dbos.runtime.calls.executor import Finished, Result, Stored, Waiting
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.tasks import through_outages
from helix_dbos.session import outcomes
from helix_dbos.session.model import Wait
from helix_dbos.store import signals


async def begin_any_wait(call: OpenCall, result: Result) -> Result:
    """If the tool returned `WaitFor`, store the wait so that the tool never runs again, and begin waiting."""
    if isinstance(result, Finished) and result.outcome.wait:
        result = Stored(await call.recorder.record(call.place, result.outcome))
    if isinstance(result, Stored) and result.outcome.wait:
        return await go_on_waiting(call, result.outcome.wait)
    return result


async def go_on_waiting(call: OpenCall, wait: Wait) -> Result:
    """Finish the call if its wait has been answered or its signal is already stored. Otherwise ask for a pause."""
    if (asked := call.scope.session.question_of(call.call)) and (
        settled := outcomes.answered(call.call, asked)
    ):
        return Finished(settled)
    if came := await through_outages(partial(signals.find, call.scope.db, [wait.key])):
        # This call never gets a pending row, so an export or an erasure finds its signal by this digest.
        taken = {SIGNAL: hashlib.sha256(wait.key.encode()).hexdigest()[:32]}
        return Finished(outcomes.succeeded(call.call, came[wait.key].value, metadata=taken))
    return Waiting([replace(call.ask("signal", wait.timeout), call_id=wait.question_id, signal_key=wait.key)])
