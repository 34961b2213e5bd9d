"""Asking an agent's `model` and `tools` functions what a run is to use. What they return lasts for that run alone."""

from collections.abc import Container
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from helix_dbos.agent import Agent, AgentTool, checked_tools
from helix_dbos.errors import InvalidInputError
from helix_dbos.model_spec import checked_models, is_model_function
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.run.user_code import ask_function
from helix_dbos.runtime.tasks import Background
from helix_dbos.session.model import Session
from helix_dbos.tools import Tool, Toolset


def plug_in(known_agents: Container[str], background: Background, scope: Scope) -> None:
    definition = scope.agent.definition
    if is_model_function(definition.model) or definition._tools_function:
        scope.agent, connections = scope.agent.for_one_run(), AsyncExitStack()
        scope.stages.begin_run.append(partial(_choose, scope, known_agents, connections))
        scope.stages.let_go.append(lambda: background.spawn(connections.aclose()))


async def _choose(scope: Scope, known_agents: Container[str], connections: AsyncExitStack) -> None:
    agent, session, deps = scope.agent, scope.session, scope.settings.deps
    try:
        await choose_models(agent, session, deps)
        if function := agent.definition._tools_function:
            agent.tools = _usable_tools(
                agent.definition,
                await ask_function("tools function", function, agent, session, deps),
                known_agents,
            )
    finally:
        await connections.enter_async_context(agent.in_use())


async def choose_models(agent: LoadedAgent, session: Session, deps: object) -> None:
    """Give a copy of an agent the models that its function chooses, if it has one."""
    function: Any = agent.definition.model
    if not is_model_function(function):
        return
    chosen = await ask_function("model function", function, agent, session, deps)
    try:
        await agent.use_models(checked_models(chosen))
    except InvalidInputError:  # Its message quotes what was given, and that may be a key.
        raise InvalidInputError(
            f"The model function of agent '{agent.name}' returned a {type(chosen).__name__} that is no model. "
            "Return a 'provider:name' string of a known provider, a model object, or a list of them."
        ) from None


def _usable_tools(
    agent: Agent[Any, Any], chosen: object, known_agents: Container[str]
) -> tuple[Tool | Toolset, ...]:
    problem = f"The tools function of agent '{agent.name}' returned"
    try:
        tools = checked_tools(agent, chosen)
    except InvalidInputError as error:
        raise InvalidInputError(f"{problem} something that cannot be used. {error}") from error
    for tool in tools:
        if isinstance(tool, AgentTool) and tool.agent_name not in known_agents:
            raise InvalidInputError(
                f"{problem} the sub-agent '{tool.agent_name}', which no worker could find after a crash. "
                "Pass it to Helix(agents=[...]) too."
            )
    return tools
