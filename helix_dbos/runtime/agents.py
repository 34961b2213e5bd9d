"""The agents that a process knows, each with its model and tools made ready."""

import asyncio
import copy
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from helix_dbos.agent import Agent
from helix_dbos.compaction import Compaction
from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import ModelCapabilities
from helix_dbos.messages import Message, ToolCall
from helix_dbos.models import Model, ToolSpec
from helix_dbos.models.resolve import resolve_model
from helix_dbos.results import RunResult
from helix_dbos.runtime.tasks import in_thread, logged
from helix_dbos.session.planners.completion import Completion, completion_for
from helix_dbos.session.tokens import Budget
from helix_dbos.tools import Tool, Toolset
from helix_dbos.values import state
from helix_dbos.values.shapes import Shape

_ONLY_WITH_TOOLS = ("tool_choice", "parallel_tool_calls")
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
                raise InvalidInputError(
                    f"Agent '{agent}' has two tools named '{tool.name}'. If one is an MCP server's, "
                    "give mcp_tools() a prefix, or leave the tool out with include."
                )
        return Toolbox(by_name, [ToolSpec(tool.name, tool.description, tool.parameters) for tool in tools])

    def decoded(self, reply: Message) -> Message:
        """A reply in which arguments that were sent as JSON text are decoded, where their tool needs that.

        It is done before the reply is stored, so that hooks and approvers see what the tool will get.
        """
        parts = tuple(self._decoded(part) if isinstance(part, ToolCall) else part for part in reply.parts)
        return reply if parts == reply.parts else replace(reply, parts=parts)

    def _decoded(self, call: ToolCall) -> ToolCall:
        tool = self.by_name.get(call.tool_name)
        arguments = tool.arguments.decoded(call.arguments) if tool else call.arguments
        return call if arguments is call.arguments else replace(call, arguments=arguments)


class LoadedAgent:
    """An agent that is defined in this process. Await `prepare` before using `model`, `completion` or `toolbox`."""

    model: Model
    summariser: Model
    completion: Completion | None

    def __init__(self, agent: Agent[Any, Any], builtin: Sequence[Tool]) -> None:
        self.definition = agent
        self.name = agent.name
        self.state: Shape = agent._state
        self._builtin = builtin
        self._spec: object = self  # What `model` was resolved from; nothing yet.
        self._adapters: list[Any] = []
        self._toolbox: tuple[list[Tool], Toolbox] | None = None
        self._preparing = asyncio.Lock()

    async def prepare(self) -> None:
        """Resolve the model, and refuse an agent that it cannot finish."""
        if (spec := self.definition.model) is self._spec:
            return
        async with self._preparing:
            if spec is self._spec:
                return
            model, compaction = await self._resolved(spec), self.definition.compaction
            self.summariser = (
                await self._resolved(compaction.model) if compaction and compaction.model else model
            )
            declared = self.definition.capabilities or getattr(model, "capabilities", None)
            self.completion = completion_for(self.definition, declared or ModelCapabilities())
            self.model, self._spec = model, spec

    async def _resolved(self, spec: object) -> Model:
        model = await in_thread(resolve_model, spec) if isinstance(spec, str) else resolve_model(spec)
        self._adapters += [model] if model is not spec else []
        return model

    @property
    def budget(self) -> Budget:
        """The sizes that compaction keeps to."""
        window, other = (getattr(model, "context_window", None) for model in (self.model, self.summariser))
        return Budget.of(self.definition.compaction or Compaction(), window, other)

    @property
    def summariser_settings(self) -> Mapping[str, Any]:
        """A transcript is sent only once, so a provider is not asked to cache it."""
        own = self.definition.model_settings if self.summariser is self.model else {}
        settings = {name: value for name, value in own.items() if name not in _ONLY_WITH_TOOLS}
        return settings | ({"cache": False} if self.summariser in self._adapters else {})

    async def toolbox(self, calls: Sequence[ToolCall] = ()) -> Toolbox:
        """All the tools, or enough for these open calls, which a toolset that they do not need must not hold up."""
        items = [*self.definition.tools, *self._builtin, *([self.completion.tool] if self.completion else [])]
        called = {call.tool_name for call in calls}
        needs_toolsets = not called or called - {item.name for item in items if isinstance(item, Tool)}
        tools: list[Tool] = []
        for item in items:
            if isinstance(item, Tool):
                tools.append(item)
            elif needs_toolsets:
                tools += await item.load()
        if self._toolbox is None or self._toolbox[0] != tools:
            self._toolbox = tools, Toolbox.of(self.name, tools)
        return self._toolbox[1]

    def typed(self, result: RunResult) -> RunResult:
        """Give a result's state and output their types. What no longer fits a type stays as JSON."""
        output = copy.deepcopy(result.output)
        try:
            typed_state = state.load(self.state, result.state)
        except InvalidInputError:
            typed_state = copy.deepcopy(result.state)
        if output is not None and self.definition.output_type is not None:
            with suppress(InvalidInputError):
                output = self._output.restore(output)
        return replace(result, state=typed_state, output=output)

    @cached_property
    def _output(self) -> Shape:
        return Shape(self.definition.output_type, "The output")

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Close the agent's connections afterwards, except a toolset's that another `Helix` still uses."""
        loop = asyncio.get_running_loop()
        toolsets = {id(item): item for item in self.definition.tools if isinstance(item, Toolset)}
        uses = _toolset_uses.setdefault(loop, [])
        uses += toolsets
        try:
            yield
        finally:
            for key in toolsets:
                uses.remove(key)
            for closable in [*self._adapters, *(item for key, item in toolsets.items() if key not in uses)]:
                await logged(f"close a connection of agent '{self.name}'", closable.aclose())
