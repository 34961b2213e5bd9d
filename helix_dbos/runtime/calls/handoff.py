"""A handoff. It is only a tool message: the session is the other agent's once that is in the history."""

from collections.abc import Mapping
from typing import Any

from helix_dbos.agent import Agent
from helix_dbos.handoffs import Handoff
from helix_dbos.messages import HANDOFF
from helix_dbos.runtime.calls.executor import Finished, Result, ToolExecutor
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.session import outcomes
from helix_dbos.tools import Tool


def handoff_tools(agent: Agent[Any, Any], agents: Mapping[str, Agent[Any, Any]]) -> list[Tool]:
    return [Handoff.to(name, agents[name].description) for name in agent._handoff_names]


class HandoffExecutor(ToolExecutor[Handoff]):
    def handles(self, tool: Tool) -> bool:
        return isinstance(tool, Handoff)

    async def run(self, call: OpenCall, tool: Handoff, arguments: Any) -> Result:
        session = call.scope.session
        for result in filter(None, map(session.result_of, session.open_calls())):
            if taker := result.metadata.get(HANDOFF):
                return Finished(
                    outcomes.not_executed(call.call, f"'{taker}' has been handed the conversation")
                )
        told = f"The conversation is now with the '{tool.agent_name}' agent."
        return Finished(outcomes.succeeded(call.call, told, metadata={HANDOFF: tool.agent_name}))
