"""Failing a call whose result is over `max_message_bytes`, before it can fail its whole step."""

from functools import partial

from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.run.stages import CallInfo
from helix_dbos.session.codec import message_body
from helix_dbos.session.outcomes import Outcome
from helix_dbos.session.sizes import SizeCheck


def plug_in(scope: Scope) -> None:
    scope.stages.shape_result.append(partial(_measured, scope))


async def _measured(scope: Scope, info: CallInfo, outcome: Outcome) -> Outcome:
    if not outcome.failed:
        size = SizeCheck("The result", "step", scope.session.id, (), info.call.tool_call_id)
        size.check(len(message_body(outcome.message)), scope.settings.limits.max_message_bytes)
    return outcome
