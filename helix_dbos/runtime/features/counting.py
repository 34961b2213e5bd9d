"""Counting the tool calls whose outcome a crash has left unknown."""

from functools import partial

from helix_dbos import metrics
from helix_dbos.messages import SYNTHETIC
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.run.stages import CallInfo
from helix_dbos.session.outcomes import Outcome


def plug_in(scope: Scope) -> None:
    if metrics.collecting():
        scope.stages.shape_result.append(partial(_counted, scope.agent.name))


async def _counted(agent: str, info: CallInfo, outcome: Outcome) -> Outcome:
    if outcome.message.metadata.get(SYNTHETIC, {}).get("kind") == "outcome_unknown":
        metrics.UNKNOWN_OUTCOMES.record(1, {"helix.kind": "tool", metrics.AGENT: agent})
    return outcome
