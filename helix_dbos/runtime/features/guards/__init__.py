"""An agent's guards. Each runs before what it checks is sent or stored, so no recovery can skip one."""

from functools import partial

from helix_dbos.runtime.features.guards.chain import Chain
from helix_dbos.runtime.features.guards.outputs import guarded_outcome
from helix_dbos.runtime.features.guards.replies import ReplyScreen
from helix_dbos.runtime.features.guards.requests import RequestScreen
from helix_dbos.runtime.run.scope import Scope


def plug_in(scope: Scope) -> None:
    if not any(agent.definition.guards for agent in (scope.agent, *scope.earlier_agents)):
        return
    chain, stages = Chain.of(scope), scope.stages
    if chain.has("reply") or chain.has("output"):  # A reply's text may itself be the output.
        screen = ReplyScreen(scope, chain)
        stages.before_request.append(screen.before_request)
        stages.prepare_request.append(screen.prepare_request)
        stages.screen_reply.append(screen.screen_reply)
    if chain.has("request"):
        requests = RequestScreen(scope)
        stages.prepare_request.append(requests.prepare_request)
        stages.note_reply.append(requests.note_reply)
    if chain.has("output"):
        # It goes first, so that the size limits measure the output as the guards leave it.
        stages.shape_result.insert(0, partial(guarded_outcome, scope, chain))
