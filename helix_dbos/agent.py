"""An agent: a model, its instructions and its tools. Defining one does no I/O."""

import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Generic, Never, Self, TypeAlias

from typing_extensions import TypeForm

from helix_dbos.compaction import READ_RESULT, Compaction
from helix_dbos.context import ResultContext, RunContext, ToolContext
from helix_dbos.errors import InvalidInputError
from helix_dbos.guards import Guard, checked_guards
from helix_dbos.handoffs import check_can_share, check_can_take_over, handoff_tool_name
from helix_dbos.history import History
from helix_dbos.hooks import Hooks, checked_hooks
from helix_dbos.limits import ModelCapabilities, QueueLimits, UsageLimits, check_count, checked_list
from helix_dbos.model_spec import Models, checked_models, is_model_function
from helix_dbos.money import BudgetChoice, checked_budgets
from helix_dbos.results import Output, State
from helix_dbos.signatures import can_take, check_takes_one
from helix_dbos.tool_types import PlainFunction, Suits
from helix_dbos.tools import FINISH, Delegate, FunctionTool, RequiresApproval, Tool, Toolset, check_name, tool
from helix_dbos.values.shapes import Shape
from helix_dbos.values.state import state_shape

Instructions: TypeAlias = str | Callable[[RunContext], str | Awaitable[str]]
ModelChoice: TypeAlias = Models | Callable[[RunContext], Models | Awaitable[Models]]
_NO_OUTPUT: Any = None  # With `| None` in the annotation, mypy would not read `A | B` as a type.


# The last member has no values. It makes the type recursive, and only then does mypy check each item of a list
# rather than what the items have in common.
Tools: TypeAlias = Sequence[
    Suits[Callable[[State], None]] | Toolset | PlainFunction | tuple[Never, "Tools[State]"]
]
ToolsFunction: TypeAlias = Callable[[RunContext], Sequence[Any] | Awaitable[Sequence[Any]]]


class Agent(Generic[State, Output]):
    """A model with instructions, tools and typed state.

    Args:
        name: Stored with each session, so keep it stable across deploys.
        model: A `"provider:name"` string, a pydantic-ai `Model`, or a `helix_dbos.models.Model`. Also a list
            of them to try in order, or a sync or async function of the `RunContext` that chooses for each run.
        instructions: Text, or a sync or async function of the `RunContext`, called before each request.
        description: What a parent agent is told about this one.
        tools: Tools, toolsets and plain functions, or a function of the `RunContext` that lists them for each run.
        state_type: A model, dataclass or TypedDict. Without one, the state is a dict.
        output_type: The type of `result.output`. The run then ends only when the model gives one.
        model_settings: Passed to the model with each request.
        capabilities: How the model can be forced to finish, where its provider's profile is wrong.
        model_retries: How many times a request is repeated after a retryable provider error.
        retry_for: How long a run waits for a provider's outage to end. It holds no worker's slot meanwhile.
        hooks: A `Hooks`, or a list of them, which are fired in order.
        guards: Checks on each request, reply and output, applied in order.
        companions: Agents that this one may spawn as named, lasting children.
        handoffs: Agents that this one may give its session to. For one that is defined later, give its name.
        history: A function that chooses which messages the model is sent, such as `trim_history(...)`.
        compaction: `True` or a `Compaction`, to keep a session within its model's window however long it gets.
        max_steps: The most model replies in one turn.
        usage_limits: The most requests, tokens and dollars that one run or one turn may use.
        budget: A `Budget`, a list of them, or a function of the `RunContext` that returns either.
        queue: Limits on this agent's runs across all replicas.
        on_result: A sync or async function of a `ResultContext`. It is called when a root session's run
            ends, and called again until it returns without raising.
    """

    def __init__(
        self,
        name: str,
        *,
        model: ModelChoice,
        instructions: Instructions = "",
        description: str = "",
        tools: Tools[State] | ToolsFunction = (),
        state_type: type[State] | None = None,
        output_type: TypeForm[Output] = _NO_OUTPUT,
        model_settings: Mapping[str, Any] | None = None,
        capabilities: ModelCapabilities | None = None,
        model_retries: int = 3,
        retry_for: timedelta | None = None,
        hooks: Hooks | Sequence[Hooks] | None = None,
        guards: Sequence[Guard] = (),
        companions: Sequence["Agent[Any, Any]"] = (),
        handoffs: Sequence["Agent[Any, Any] | str"] = (),
        history: History | None = None,
        compaction: bool | Compaction | None = False,
        max_steps: int = 50,
        usage_limits: UsageLimits | None = None,
        budget: BudgetChoice = None,
        queue: QueueLimits | None = None,
        on_result: Callable[[ResultContext], object] | None = None,
    ) -> None:
        check_name(name, "An agent's name")
        _check_model_choice(name, model)
        _check_retry_for(name, retry_for)
        _check_budget(name, budget)
        check_count(max_steps, "max_steps")
        check_count(model_retries, "model_retries", minimum=0)
        _check_type(name, "instructions", instructions, str, or_function_of="the context")
        _check_type(name, "history", history, type(None), or_function_of="the messages")
        _check_type(name, "on_result", on_result, type(None), or_function_of="the context")
        _check_type(name, "compaction", compaction, bool | Compaction | None)
        _check_type(name, "usage_limits", usage_limits, UsageLimits | None)
        _check_type(name, "queue", queue, QueueLimits | None)
        _check_type(name, "capabilities", capabilities, ModelCapabilities | None)
        _check_type(name, "model_settings", model_settings, Mapping | None)
        companions = checked_list(companions, f"Agent '{name}': companions")
        for companion in companions:
            _check_type(name, "a companion", companion, Agent)
        if output_type is not None:
            Shape(output_type, f"The output_type of agent '{name}'")
        self.name = name
        self.model = model
        self.instructions = instructions
        self.description = description
        self.handoffs = tuple(checked_list(handoffs, f"Agent '{name}': handoffs"))
        self._handoff_names = _handoff_names(name, self.handoffs)
        self._reserved_names = {FINISH, *map(handoff_tool_name, self._handoff_names)}
        self._reserved_names |= {READ_RESULT} if compaction else set()
        self._tools_function = _tools_function(name, tools)
        self.tools = () if self._tools_function else checked_tools(self, tools)
        self.state_type = state_type
        self.output_type: TypeForm[Output] | None = output_type
        self.model_settings = dict(model_settings or {})
        self.capabilities = capabilities
        self.model_retries = model_retries
        self.retry_for = retry_for
        self.hooks = checked_hooks(name, hooks)
        self.guards = checked_guards(name, guards)
        self.companions = tuple(companions)
        self.history = history
        self.compaction = Compaction() if compaction is True else compaction or None
        self.max_steps = max_steps
        self.usage_limits = usage_limits
        self.budget = budget
        self.queue = queue
        self.on_result = on_result
        self._original: Agent[State, Output] | None = None
        self._state = state_shape(state_type, f"The state of agent '{name}'")
        check_handoffs(self, {})

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"

    def override(self, *, model: ModelChoice) -> Self:
        """Return a copy with another model, for tests.

        Give the copy to `Helix`, or use it in a `with` block to swap this agent's model for a while.
        """
        _check_model_choice(self.name, model)
        copied = copy.copy(self)
        copied.model, copied._original = model, self
        return copied

    def __enter__(self) -> Self:
        if self._original is None:
            raise InvalidInputError("Only the result of agent.override(...) can be used in a with block.")
        self._replaced_model, self._original.model = self._original.model, self.model
        return self

    def __exit__(self, *exception: object) -> None:
        if self._original is not None:
            self._original.model = self._replaced_model

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float | None = None,
        requires_approval: RequiresApproval = False,
        sequential: bool = False,
    ) -> "AgentTool":
        """Return a tool that takes a `message` and runs this agent on it, in a child session."""
        return AgentTool(
            name=name or self.name,
            description=description or self.description or f"Hand a task to the '{self.name}' agent.",
            agent=self,
            agent_name=self.name,
            timeout=timeout,
            requires_approval=requires_approval,
            sequential=sequential,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class AgentTool(Delegate):
    """A tool that runs another agent of this app."""

    agent: Agent[Any, Any] = field(repr=False)


def _check_type(agent: str, what: str, value: object, kind: Any, *, or_function_of: str = "") -> None:
    if or_function_of and callable(value):
        check_takes_one(value, f"Agent '{agent}': {what}", or_function_of)
    elif not isinstance(value, kind):
        raise InvalidInputError(f"Agent '{agent}': {what} cannot be a {type(value).__name__}.")


def _check_model_choice(agent: str, model: Any) -> None:
    if is_model_function(model):
        check_takes_one(model, f"Agent '{agent}': a model function", "the context")
    else:
        checked_models(model)


def _check_retry_for(agent: str, retry_for: object) -> None:
    if retry_for is not None and not (isinstance(retry_for, timedelta) and retry_for > timedelta()):
        raise InvalidInputError(
            f"Agent '{agent}': retry_for must be a positive timedelta, not {retry_for!r}."
        )


def _check_budget(agent: str, budget: object) -> None:
    if callable(budget):
        check_takes_one(budget, f"Agent '{agent}': a budget function", "the context")
    else:
        checked_budgets(budget, f"Agent '{agent}': budget")


def _handoff_names(agent: str, handoffs: Sequence[Any]) -> list[str]:
    names = [target.name if isinstance(target, Agent) else target for target in handoffs]
    for name in names:
        check_name(name, f"Agent '{agent}': each of handoffs, if it is not an Agent,")
    if agent in names or len(set(map(handoff_tool_name, names))) < len(names):
        raise InvalidInputError(f"Agent '{agent}': handoffs must be other agents, each given once.")
    return names


def reached_by_handoffs(
    agent: Agent[Any, Any], by_name: Mapping[str, Agent[Any, Any]]
) -> list[Agent[Any, Any]]:
    """The agent, and every agent that a chain of handoffs from it can reach.

    A handoff that is given by name is skipped unless `by_name` has it.
    """
    reached = [agent]
    for source in reached:
        targets = (by_name.get(one) if isinstance(one, str) else one for one in source.handoffs)
        names = {one.name for one in reached}
        reached += [target for target in targets if target and target.name not in names]
    return reached


def check_handoffs(agent: Agent[Any, Any], by_name: Mapping[str, Agent[Any, Any]]) -> None:
    """Refuse an agent whose handoffs lead to state types that cannot share one session."""
    reached = reached_by_handoffs(agent, by_name)
    for place, target in enumerate(reached[1:], 1):
        source = next(one for one in reached[:place] if target.name in one._handoff_names)
        check_can_take_over(source, target)
    check_can_share(*reached)


def _tools_function(agent: str, tools: Any) -> ToolsFunction | None:
    """The function that was given as `tools=`, or `None` if that was no function."""
    if isinstance(tools, Tool | Toolset) or not callable(tools):
        return None
    if not can_take(tools, 1) or _looks_like_a_tool(tools):
        raise InvalidInputError(
            f"Agent '{agent}': tools must be a list, or a function of the context that returns one."
        )
    function: ToolsFunction = tools
    return function


def _looks_like_a_tool(function: Callable[..., Any]) -> bool:
    """Whether a function given as `tools=` is more likely a single tool, with its list forgotten."""
    hints = getattr(function, "__annotations__", {})
    return any(
        hint in (str, int, float, bool, ToolContext) for name, hint in hints.items() if name != "return"
    )


def checked_tools(owner: Agent[Any, Any], given: Any) -> tuple[Tool | Toolset, ...]:
    """Check an agent's `tools=`, or what its tools function returned. Plain functions become tools."""
    tools: list[Tool | Toolset] = []
    agent, names = owner.name, set(owner._reserved_names)
    for item in checked_list(given, f"Agent '{agent}': tools"):
        if isinstance(item, Agent):
            raise InvalidInputError(f"Agent '{agent}': pass {item.name}.as_tool(), not the agent itself.")
        made = item if isinstance(item, Tool | Toolset) else tool(item)
        if isinstance(made, FunctionTool) and made.receiver:
            raise InvalidInputError(
                f"Agent '{agent}': tool '{made.name}' is a method. Take it from an instance, not from its class. "
                f"If it is a static method, rename its parameter '{made.receiver}'."
            )
        if isinstance(made, Tool):
            if made.name in names:
                raise InvalidInputError(f"Agent '{agent}': the tool name '{made.name}' is already taken.")
            names.add(made.name)
        tools.append(made)
    return tuple(tools)
