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
from helix_dbos.model_spec import checked_models, is_model_function
from helix_dbos.models import Model, ToolSpec
from helix_dbos.models.resolve import resolve_model
from helix_dbos.results import RunResult
from helix_dbos.runtime.tasks import in_thread, logged
from helix_dbos.session.planners.completion import Completion, completion_for
from helix_dbos.session.tokens import TokenBudget
from helix_dbos.tools import Tool, Toolset
from helix_dbos.values import state
from helix_dbos.values.json import Json
from helix_dbos.values.shapes import Shape

_ONLY_WITH_TOOLS = ("tool_choice", "parallel_tool_calls")
_MOST_NAMED_MODELS = 32
"""How many `provider:name` models of one agent keep their clients between runs."""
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
    """An agent that is defined in this process. Await `prepare` before using its models, `completion` or `toolbox`.

    If a function chooses the agent's model or tools, each run sets them on its own copy, from `for_one_run`.
    """

    models: Sequence[Model]
    summarisers: Sequence[Model]
    completion: Completion | None

    def __init__(
        self, agent: Agent[Any, Any], builtin: Sequence[Tool], output_types: Sequence[object] = ()
    ) -> None:
        self.definition = agent
        self.name = agent.name
        self.state: Shape = agent._state
        self.tools = agent.tools
        self._builtin = builtin
        self._output_types = output_types or [agent.output_type]
        """The output types of this agent and of every agent that it can hand off to."""
        self._spec: object = self  # What `models` was resolved from; nothing yet.
        self._toolbox: tuple[list[Tool], Toolbox] | None = None
        self._adapters: list[Any] = []
        """The models that were made here, and are closed with this object."""
        # The copies from `for_one_run` share the attributes below.
        self._lasting_adapters = self._adapters
        self._by_name: dict[str, Model] = {}
        self._completions: dict[ModelCapabilities, Completion | None] = {}
        self._resolving = asyncio.Lock()

    def for_one_run(self) -> "LoadedAgent":
        copied = copy.copy(self)
        copied._adapters = []
        return copied

    async def prepare(self) -> None:
        """Resolve the model. Raises if the model has no way to give the agent's `output_type`."""
        if (spec := self.definition.model) is not self._spec and not is_model_function(spec):
            async with self._resolving:
                if spec is not self._spec:
                    await self._use(checked_models(spec))
                    self._spec = spec

    async def use_models(self, specs: Sequence[object]) -> None:
        async with self._resolving:
            await self._use(specs)

    async def _use(self, specs: Sequence[object]) -> None:
        models, compaction = [await self._resolved(spec) for spec in specs], self.definition.compaction
        summarisers = [await self._resolved(compaction.model)] if compaction and compaction.model else models
        capabilities = self.definition.capabilities or _common_capabilities(models)
        if capabilities not in self._completions:
            self._completions[capabilities] = completion_for(self.definition, capabilities)
        self.models, self.summarisers, self.completion = models, summarisers, self._completions[capabilities]

    async def _resolved(self, spec: object) -> Model:
        if not isinstance(spec, str):
            model = resolve_model(spec)
            self._adapters += [model] if model is not spec else []
        elif spec in self._by_name:
            model = self._by_name[spec]
        elif len(self._by_name) < _MOST_NAMED_MODELS:
            model = self._by_name[spec] = await in_thread(resolve_model, spec)
            self._lasting_adapters.append(model)
        else:
            self._adapters.append(model := await in_thread(resolve_model, spec))
        return model

    @property
    def token_budget(self) -> TokenBudget:
        """The sizes that compaction keeps to."""
        options = self.definition.compaction or Compaction()
        return TokenBudget.of(options, _smallest_window(self.models), _smallest_window(self.summarisers))

    @property
    def summariser_settings(self) -> Mapping[str, Any]:
        """A transcript is sent only once, so a provider is not asked to cache it."""
        own = self.definition.model_settings if self.summarisers is self.models else {}
        settings = {name: value for name, value in own.items() if name not in _ONLY_WITH_TOOLS}
        adapters = [*self._adapters, *self._lasting_adapters]
        return settings | ({"cache": False} if all(model in adapters for model in self.summarisers) else {})

    async def toolbox(self, calls: Sequence[ToolCall] = ()) -> Toolbox:
        """The agent's tools. If none of the open `calls` needs a toolset, none is loaded, so none can delay them."""
        items = [*self.tools, *self._builtin, *([self.completion.tool] if self.completion else [])]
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
        try:
            typed_state = state.load(self.state, result.state)
        except InvalidInputError:
            typed_state = copy.deepcopy(result.state)
        return replace(result, state=typed_state, output=self._typed_output(result.output))

    def _typed_output(self, stored: Json) -> Any:
        """After a handoff, the output may be another agent's. So it gets the first type that keeps all of its data."""
        for shape in self._outputs if stored is not None else ():
            with suppress(InvalidInputError):
                output = shape.restore(copy.deepcopy(stored))
                if len(self._outputs) == 1 or shape.store(output, "output") == stored:
                    return output
        return copy.deepcopy(stored)

    @cached_property
    def _outputs(self) -> list[Shape]:
        return [Shape(kind, "The output") for kind in self._output_types if kind is not None]

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Close the agent's connections afterwards, except a toolset's that is still in use elsewhere."""
        loop = asyncio.get_running_loop()
        toolsets = {id(item): item for item in self.tools if isinstance(item, Toolset)}
        uses = _toolset_uses.setdefault(loop, [])
        uses += toolsets
        try:
            yield
        finally:
            for key in toolsets:
                uses.remove(key)
            for closable in [*self._adapters, *(item for key, item in toolsets.items() if key not in uses)]:
                await logged(f"close a connection of agent '{self.name}'", closable.aclose())


def _common_capabilities(models: Sequence[Model]) -> ModelCapabilities:
    """Any of the models may get a request, so only what all of them can do counts."""
    each = [getattr(model, "capabilities", None) or ModelCapabilities() for model in models]
    return ModelCapabilities(
        forced_tool_choice=all(one.forced_tool_choice for one in each),
        native_output=all(one.native_output for one in each),
        recursive_schemas=all(one.recursive_schemas for one in each),
    )


def _smallest_window(models: Sequence[Model]) -> int | None:
    return min(filter(None, (getattr(model, "context_window", None) for model in models)), default=None)
