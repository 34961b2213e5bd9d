"""Hooks, and the event that each one takes. Every event is also a `RunContext`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias, TypeVar

from helix_dbos.context import CallContext, RunContext
from helix_dbos.errors import HelixError, InvalidInputError
from helix_dbos.limits import Usage
from helix_dbos.messages import Message
from helix_dbos.results import PendingCall
from helix_dbos.signatures import check_takes_one
from helix_dbos.values.json import Json, JsonObject

__all__ = [
    "AfterModel",
    "AfterSubAgent",
    "AfterTool",
    "AgentComplete",
    "AgentFail",
    "AgentPause",
    "BeforeModel",
    "BeforeSubAgent",
    "Hooks",
    "MessageStored",
    "StateChange",
]

_Event = TypeVar("_Event")
_Hook: TypeAlias = Callable[[_Event], object] | None


@dataclass(kw_only=True, eq=False)
class AgentComplete(RunContext):
    """The run is about to complete. Changes to `state` are stored with its completion."""

    text: str
    output: Json
    usage: Usage


@dataclass(kw_only=True, eq=False)
class AgentFail(RunContext):
    """The run has failed."""

    error: HelixError


@dataclass(kw_only=True, eq=False)
class AgentPause(RunContext):
    """The run has paused for these calls."""

    pending: Sequence[PendingCall]


@dataclass(kw_only=True, eq=False)
class BeforeModel(RunContext):
    """The model is about to be sent these instructions and messages."""

    instructions: str
    messages: Sequence[Message]


@dataclass(kw_only=True, eq=False)
class AfterModel(RunContext):
    """The model's reply is stored."""

    message: Message
    usage: Usage


@dataclass(kw_only=True, eq=False)
class AfterTool(CallContext):
    """A call has its result. `error` is what the tool raised, or why its result was refused."""

    success: bool
    result: Json
    error: BaseException | None


@dataclass(kw_only=True, eq=False)
class BeforeSubAgent(CallContext):
    """A child is about to be started."""

    sub_session_id: str


@dataclass(kw_only=True, eq=False)
class AfterSubAgent(AfterTool):
    """A child's call has its result."""

    sub_session_id: str


@dataclass(kw_only=True, eq=False)
class StateChange(RunContext):
    """A step's state writes are stored. `patches` are RFC 6902 operations."""

    patches: Sequence[JsonObject]
    changed_keys: Sequence[str]


@dataclass(kw_only=True, eq=False)
class MessageStored(RunContext):
    """A message has joined the history."""

    message: Message


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """Sync or async functions that are called as a run goes. Their return values are ignored.

    If `before_tool` or `before_sub_agent` raises, that call fails. If `on_agent_fail` or `on_agent_pause` raises,
    the error is logged. If any other hook raises, the run fails.

    Only `on_agent_start` and `on_agent_complete` can change `state`. After a crash, a hook may fire again.
    """

    on_agent_start: _Hook[RunContext] = None
    on_agent_complete: _Hook[AgentComplete] = None
    on_agent_fail: _Hook[AgentFail] = None
    on_agent_pause: _Hook[AgentPause] = None
    before_model: _Hook[BeforeModel] = None
    after_model: _Hook[AfterModel] = None
    before_tool: _Hook[CallContext] = None
    after_tool: _Hook[AfterTool] = None
    on_state_change: _Hook[StateChange] = None
    on_message: _Hook[MessageStored] = None
    before_sub_agent: _Hook[BeforeSubAgent] = None
    after_sub_agent: _Hook[AfterSubAgent] = None

    def __post_init__(self) -> None:
        for hook in fields(self):
            if (function := getattr(self, hook.name)) is None:
                continue
            if not callable(function):
                raise InvalidInputError(f"Hooks.{hook.name} must be a function, not {function!r}.")
            check_takes_one(function, f"Hooks.{hook.name}", "the event")


def checked_hooks(agent: str, given: Hooks | Sequence[Hooks] | None) -> Hooks | tuple[Hooks, ...] | None:
    """Check an agent's `hooks=`."""
    if isinstance(given, Hooks | None):
        return given
    listed = tuple(given) if isinstance(given, Sequence) and not isinstance(given, str) else (given,)
    for item in listed:
        if not isinstance(item, Hooks):
            raise InvalidInputError(
                f"Agent '{agent}': hooks cannot be a {type(item).__name__}. Give a Hooks, or a list of them."
            )
    return tuple(given)


def functions_by_hook(given: Hooks | Sequence[Hooks] | None) -> dict[str, list[Callable[[Any], object]]]:
    """The functions of each hook that has any, in the order in which they are fired."""
    functions: dict[str, list[Callable[[Any], object]]] = {}
    for hooks in [given] if isinstance(given, Hooks) else given or ():
        for hook in fields(Hooks):
            if (function := getattr(hooks, hook.name)) is not None:
                functions.setdefault(hook.name, []).append(function)
    return functions
