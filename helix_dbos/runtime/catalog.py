"""The agents that a `Helix` was given, and the names under which callers may start them."""

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakSet

from helix_dbos.agent import Agent, AgentTool, check_handoffs
from helix_dbos.errors import InvalidInputError, NotFoundError
from helix_dbos.limits import checked_list
from helix_dbos.runtime.tasks import logger
from helix_dbos.tools import check_name


class Catalog:
    """The agents given to `Helix`, and their children. A bare name stands for an agent that runs elsewhere."""

    def __init__(self, agents: Sequence[Agent[Any, Any] | str], *, worker: bool) -> None:
        agents = checked_list(agents, "agents")
        self._any_name = not (worker or agents)
        self._namesakes: WeakSet[Agent[Any, Any]] = WeakSet()
        self.listed: dict[str, Agent[Any, Any] | None] = {}
        for item in agents:
            if not isinstance(item, Agent):
                check_name(item, "Each of agents, if it is not an Agent,")
            name, agent = (item.name, item) if isinstance(item, Agent) else (item, None)
            if self.listed.setdefault(name, agent) is not agent:
                raise InvalidInputError(f"Two agents are named '{name}'.")
        self.agents = {name: agent for name, agent in self.listed.items() if agent is not None}
        for agent in list(self.agents.values()):
            self._add_children(agent)
        for agent in self.agents.values():
            for name in set(agent._handoff_names) - self.agents.keys():
                raise InvalidInputError(
                    f"Agent '{agent.name}' hands off to '{name}', which is not defined here. "
                    "Pass that Agent to Helix(agents=[...])."
                )
            check_handoffs(agent, self.agents)

    def _add_children(self, parent: Agent[Any, Any]) -> None:
        for child in _children(parent):
            if child.name not in self.agents:
                self.agents[child.name] = child
                self._add_children(child)
            elif _original(self.agents[child.name]) is not _original(child):  # A listed override stands in.
                raise InvalidInputError(f"Two agents are named '{child.name}'.")

    def name_of(self, agent: Agent[Any, Any] | str, *, trusted: bool = True) -> str:
        """The name under which a caller may start this agent.

        A non-worker that lists none takes any name from the app's own code, but not from a request.
        """
        name = agent.name if isinstance(agent, Agent) else agent
        if self._any_name and trusted:
            check_name(name, "An agent's name")
        elif not isinstance(name, str) or name not in self.listed:
            raise NotFoundError(f"There is no agent {str(name)[:100]!r}. Pass it to Helix(agents=[...]).")
        listed = self.agents.get(name)
        if isinstance(agent, Agent) and listed and agent._original and agent.model is not listed.model:
            raise InvalidInputError(
                f"Pass the overridden '{name}' to Helix(agents=[...]), or use it in a with block."
            )
        if isinstance(agent, Agent) and listed and _original(agent) is not _original(listed):
            self._warn_of_namesake(agent, listed)
        return name

    def _warn_of_namesake(self, given: Agent[Any, Any], listed: Agent[Any, Any]) -> None:
        if given not in self._namesakes:
            self._namesakes.add(given)
            logger.warning(
                "The agent that was passed, %s, is not the one that Helix has under that name, %s. "
                "The second one runs, with its own model, credentials and tools. Give each its own name.",
                _described(given),
                _described(listed),
            )


def _described(agent: Agent[Any, Any]) -> str:
    """Enough to tell namesakes apart, and no secret."""
    model = agent.model
    name = model if isinstance(model, str) else getattr(model, "model_name", type(model).__name__)
    return f"{agent!r} at {id(agent):#x} with model {name}"


def _children(agent: Agent[Any, Any]) -> Iterator[Agent[Any, Any]]:
    yield from (item.agent for item in agent.tools if isinstance(item, AgentTool))
    yield from agent.companions
    yield from (target for target in agent.handoffs if isinstance(target, Agent))


def _original(agent: Agent[Any, Any]) -> Agent[Any, Any]:
    return agent if agent._original is None else _original(agent._original)
