"""Giving the model what an agent's toolsets, such as MCP servers, say about using their tools."""

from dataclasses import replace
from functools import partial

from helix_dbos.models import ModelRequest
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.tools import Toolset


def plug_in(scope: Scope) -> None:
    if scope.agent.definition._tools_function or any(isinstance(item, Toolset) for item in scope.agent.tools):
        scope.stages.prepare_request.append(partial(_with_instructions, scope))


async def _with_instructions(scope: Scope, request: ModelRequest) -> ModelRequest:
    return replace(request, instructions=with_toolsets(request.instructions, scope.agent))


def with_toolsets(instructions: str, agent: LoadedAgent) -> str:
    toolsets = (item for item in agent.tools if isinstance(item, Toolset))
    return "\n\n".join(filter(None, [instructions, *(toolset.instructions for toolset in toolsets)]))
