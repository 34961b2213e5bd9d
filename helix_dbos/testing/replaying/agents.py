"""Today's agents, made ready for a replay. No model is resolved, so none needs its key."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from helix_dbos.agent import Agent, AgentTool
from helix_dbos.errors import InvalidInputError, NotFoundError
from helix_dbos.limits import ModelCapabilities
from helix_dbos.runtime.agents import LoadedAgent
from helix_dbos.runtime.wiring import loaded_agent
from helix_dbos.session.planners.completion import completion_for
from helix_dbos.tools import Tool, Toolset

_ANY_MODEL = ModelCapabilities(forced_tool_choice=True, native_output=True, recursive_schemas=True)


class Agents:
    """Finds agents by name. One that the replayed agent refers to wins over one of the same name in the `Helix`."""

    def __init__(
        self, listed: Mapping[str, Agent[Any, Any]], deps: object, connections: AsyncExitStack
    ) -> None:
        self.deps = deps
        self._listed = listed
        self._reached: dict[str, Agent[Any, Any]] = {}
        self._connections = connections
        self._open_toolsets: set[int] = set()

    def root(self, agent: Agent[Any, Any] | str) -> LoadedAgent:
        if isinstance(agent, Agent):
            self._reach(agent)
        elif not isinstance(agent, str):
            raise InvalidInputError(f"replay() takes an Agent or its name, not a {type(agent).__name__}.")
        name = agent.name if isinstance(agent, Agent) else agent
        if (loaded := self.named(name)) is None:
            raise NotFoundError(f"There is no agent {name[:100]!r}. Give the Agent itself.")
        return loaded

    def named(self, name: str) -> LoadedAgent | None:
        known = {**self._listed, **self._reached}
        if (agent := known.get(name)) is None:
            return None
        if missing := set(agent._handoff_names) - known.keys():
            raise InvalidInputError(
                f"Agent '{name}' hands off to '{min(missing)}', which is not defined here. "
                "Pass that Agent to Helix(agents=[...])."
            )
        loaded = loaded_agent(agent, known)
        loaded.completion = completion_for(agent, _ANY_MODEL)
        return loaded

    async def use_tools(self, agent: LoadedAgent, tools: tuple[Tool | Toolset, ...]) -> None:
        """Give an agent its tools. Any toolset among them is closed when the replay ends."""
        agent.tools = tools
        for tool in tools:
            if isinstance(tool, AgentTool):
                self._reach(tool.agent)
        if new := {id(tool) for tool in tools if isinstance(tool, Toolset)} - self._open_toolsets:
            self._open_toolsets |= new
            await self._connections.enter_async_context(agent.in_use())

    def _reach(self, agent: Agent[Any, Any]) -> None:
        if agent.name not in self._reached:
            self._reached[agent.name] = agent
            delegates = [tool.agent for tool in agent.tools if isinstance(tool, AgentTool)]
            for other in [*delegates, *agent.companions, *agent.handoffs]:
                if isinstance(other, Agent):
                    self._reach(other)
