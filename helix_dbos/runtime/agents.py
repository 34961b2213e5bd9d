"""The agents that a process knows, each with its model and tools made ready."""

import asyncio
import copy
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from helix_dbos.agent import Agent, AgentTool
from helix_dbos.errors import InvalidInputError, NotFoundError, RunStartRejectedError
from helix_dbos.limits import ModelCapabilities, checked_list
from helix_dbos.messages import ToolCall
from helix_dbos.models import Model, ToolSpec
from helix_dbos.models.resolve import resolve_model
from helix_dbos.results import RunResult
from helix_dbos.runtime.tasks import in_thread, logged
from helix_dbos.session.planners.completion import Completion, completion_for
from helix_dbos.tools import Tool, Toolset, check_name
from helix_dbos.values import state
from helix_dbos.values.json import JsonObject
from helix_dbos.values.shapes import Shape

_toolset_uses: WeakKeyDictionary[asyncio.AbstractEventLoop, list[int]] = WeakKeyDictionary()
"""A toolset's `id`, once for each open agent that has it. Its connection belongs to one event loop."""


@dataclass(frozen=True, slots=True)
class Toolbox:
    """The tools of one step."""

    by_name: Mapping[str, Tool]
    specs: Sequence[ToolSpec]

    @staticmethod
    def of(agent: str, tools: Sequence[Tool]) -> "Toolbox":
        by_name: dict[str, Tool] = {}
        for tool in tools:
            if by_name.setdefault(tool.name, tool) is not tool:
                raise InvalidInputError(f"Agent '{agent}' has two tools named '{tool.name}'.")
        return Toolbox(by_name, [ToolSpec(tool.name, tool.description, tool.parameters) for tool in tools])


class Known:
    """One agent. `prepare` must have been awaited before `model`, `completion` or `toolbox` is used."""

    model: Model
    completion: Completion | None

    def __init__(self, agent: Agent[Any, Any], builtin: Sequence[Tool]) -> None:
        self.agent = agent
        self.state: Shape = agent._state
        self._builtin = builtin
        self._spec: object = self  # What `model` was resolved from; nothing yet.
        self._adapters: list[Any] = []
        self._toolbox: tuple[list[Tool], Toolbox] | None = None
        self._preparing = asyncio.Lock()

    async def prepare(self) -> None:
        """Resolve the model, and refuse an agent that it cannot finish."""
        if (spec := self.agent.model) is self._spec:
            return
        async with self._preparing:
            if spec is self._spec:
                return
            model = await in_thread(resolve_model, spec) if isinstance(spec, str) else resolve_model(spec)
            self._adapters += [model] if model is not spec else []
            declared = self.agent.capabilities or getattr(model, "capabilities", None)
            self.completion = completion_for(self.agent, declared or ModelCapabilities())
            self.model, self._spec = model, spec

    async def toolbox(self, calls: Sequence[ToolCall] = ()) -> Toolbox:
        """All the tools, or enough for these open calls, which a toolset that they do not need must not hold up."""
        items = [*self.agent.tools, *self._builtin, *([self.completion.tool] if self.completion else [])]
        called = {call.tool_name for call in calls}
        needs_toolsets = not called or called - {item.name for item in items if isinstance(item, Tool)}
        tools: list[Tool] = []
        for item in items:
            if isinstance(item, Tool):
                tools.append(item)
            elif needs_toolsets:
                tools += await item.load()
        if self._toolbox is None or self._toolbox[0] != tools:
            self._toolbox = tools, Toolbox.of(self.agent.name, tools)
        return self._toolbox[1]

    def upgraded(self, session_id: str, stored: JsonObject) -> JsonObject:
        """Stored state, brought up to this deploy's `state_type`."""
        try:
            return state.normalize(self.state, stored)
        except InvalidInputError as error:
            raise RunStartRejectedError(
                f"The stored state of session '{session_id}' does not fit the agent's state_type. {error} "
                "Make the type accept it, or pass state= with a value that fits."
            ) from error

    def typed(self, result: RunResult) -> RunResult:
        """Give a result's state and output their types. What no longer fits a type stays as JSON."""
        output = copy.deepcopy(result.output)
        try:
            typed_state = state.load(self.state, result.state)
        except InvalidInputError:
            typed_state = copy.deepcopy(result.state)
        if output is not None and self.agent.output_type is not None:
            with suppress(InvalidInputError):
                output = self._output.restore(output)
        return replace(result, state=typed_state, output=output)

    @cached_property
    def _output(self) -> Shape:
        return Shape(self.agent.output_type, "The output")

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Close the agent's connections afterwards, except a toolset's that another `Helix` still uses."""
        loop = asyncio.get_running_loop()
        toolsets = {id(item): item for item in self.agent.tools if isinstance(item, Toolset)}
        uses = _toolset_uses.setdefault(loop, [])
        uses += toolsets
        try:
            yield
        finally:
            for key in toolsets:
                uses.remove(key)
            for closable in [*self._adapters, *(item for key, item in toolsets.items() if key not in uses)]:
                await logged(f"close a connection of agent '{self.agent.name}'", closable.aclose())


class Catalog:
    """The agents given to `Helix`, and their children. A bare name stands for an agent that runs elsewhere."""

    def __init__(self, agents: Sequence[Agent[Any, Any] | str], *, worker: bool) -> None:
        agents = checked_list(agents, "agents")
        self._any_name = not (worker or agents)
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
        return name


def _children(agent: Agent[Any, Any]) -> Iterator[Agent[Any, Any]]:
    yield from (item.agent for item in agent.tools if isinstance(item, AgentTool))
    yield from agent.companions


def _original(agent: Agent[Any, Any]) -> Agent[Any, Any]:
    return agent if agent._original is None else _original(agent._original)
