"""The things that a model can call."""

import inspect
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Self, TypeAlias, TypedDict, Unpack, overload

from typing_extensions import ParamSpec, TypeVar

from helix_dbos.context import CallContext, ToolContext
from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import check_seconds, checked_list
from helix_dbos.signatures import check_takes_one, is_async, read_signature, receiver_of
from helix_dbos.tool_types import NamesState
from helix_dbos.values.json import JsonObject, dumps
from helix_dbos.values.shapes import Shape

FINISH = "__finish__"
RequiresApproval: TypeAlias = bool | Callable[[CallContext], bool | Awaitable[bool]]

Function = TypeVar("Function", covariant=True, default=Callable[..., Any])
_Given = TypeVar("_Given", bound=Callable[..., Any])
_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_State = TypeVar("_State")

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_name(name: object, what: str) -> None:
    """Refuse a name that not every provider accepts."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidInputError(f"{what} must be 1 to 64 letters, digits, '_' or '-', not {name!r}.")


def _is_true_by_mistake(option: object) -> bool:
    """Whether a flag was given as a function, or as text such as "no". Python would take either for true."""
    return callable(option) or (isinstance(option, str) and option.lower() in ("no", "false", "off", "0"))


@dataclass(frozen=True, kw_only=True, eq=False)
class Tool:
    """Something that a model can call. Make one with `tool`, `client_tool`, `as_tool` or `remote_agent`."""

    name: str
    description: str = field(repr=False)
    arguments: Shape = field(repr=False)
    requires_approval: RequiresApproval = False
    approval_timeout: float | None = None
    editable: Sequence[str] = ()
    timeout: float | None = None
    idempotent: bool = False
    transactional: bool = False
    sequential: bool = False
    finishes: bool = False

    def __post_init__(self) -> None:
        check_name(self.name, "A tool's name")
        check_seconds(self.timeout, f"The timeout of tool '{self.name}'")
        check_seconds(self.approval_timeout, f"The approval_timeout of tool '{self.name}'")
        if not isinstance(self.requires_approval, bool) and not callable(self.requires_approval):
            raise InvalidInputError(f"Tool '{self.name}': requires_approval must be a bool or a function.")
        if callable(self.requires_approval):
            check_takes_one(self.requires_approval, f"Tool '{self.name}': requires_approval", "the call")
        for option in ("idempotent", "transactional", "sequential", "finishes"):
            if _is_true_by_mistake(getattr(self, option)):
                raise InvalidInputError(f"Tool '{self.name}': {option} must be True or False.")
        if not isinstance(self.description, str | None):
            raise InvalidInputError(f"Tool '{self.name}': description must be text.")
        if self.arguments.schema.get("type") != "object":
            raise InvalidInputError(f"The input of tool '{self.name}' must be an object, such as a model.")
        object.__setattr__(self, "editable", self._checked_editable())

    def _checked_editable(self) -> tuple[str, ...]:
        names = checked_list(self.editable, f"Tool '{self.name}': editable")
        known = self.arguments.schema.get("properties", {})
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise InvalidInputError(
                    f"Tool '{self.name}': editable names {name!r}, but its arguments are: {', '.join(known) or 'none'}."
                )
        return tuple(dict.fromkeys(names))

    @property
    def _edit_schema(self) -> JsonObject | None:
        """The JSON Schema of an approver's edit, if any argument is editable."""
        if not self.editable:
            return None
        whole = self.arguments.schema
        properties = {name: whole["properties"][name] for name in self.editable}
        shared = {"$defs": whole["$defs"]} if "$defs" in whole and b'"$ref"' in dumps(properties) else {}
        return {"type": "object", "properties": properties, **shared}

    @property
    def parameters(self) -> JsonObject:
        """The JSON Schema that the model is shown."""
        return {key: value for key, value in self.arguments.schema.items() if key != "title"}

    if TYPE_CHECKING:

        def _state(self) -> Any: ...
        @property
        def _takes_state(self: NamesState[_State]) -> Callable[[_State], None]: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class FunctionTool(Tool, Generic[Function]):
    """A tool that runs in this process. Calling it calls its function, which suits unit tests."""

    function: Callable[..., Any] = field(repr=False)
    receiver: str | None = field(default=None, repr=False)
    """`"self"` or `"cls"` while the function is a method that is not bound."""
    keywords: Callable[[Any, ToolContext], dict[str, Any]] = field(repr=False)
    """Turns the loaded arguments and the context into the function's keyword arguments."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.transactional and not is_async(self.function):
            raise InvalidInputError(f"Tool '{self.name}' is transactional, so it must be an async function.")

    def __call__(
        self: "FunctionTool[Callable[_Params, _Result]]", /, *args: _Params.args, **kwargs: _Params.kwargs
    ) -> _Result:
        result: _Result = self.function(*args, **kwargs)
        return result

    @overload
    def __get__(self, instance: None, owner: type, /) -> "FunctionTool": ...
    @overload
    def __get__(
        self: "FunctionTool[Callable[Concatenate[Any, _Params], _Result]]", instance: object, owner: type, /
    ) -> "FunctionTool[Callable[_Params, _Result]]": ...
    @overload
    def __get__(
        self: "FunctionTool[Callable[[], Any]]", instance: object, owner: type, /
    ) -> "FunctionTool": ...
    def __get__(self, instance: object, owner: type | None = None, /) -> "FunctionTool[Any]":
        """Bind a method's tool to the instance, or the class, that it is read from."""
        target = owner if self.receiver == "cls" else instance
        return self if self.receiver is None or target is None else self.bound_to(target)

    def bound_to(self, target: object) -> Self:
        """A copy of a method's tool that passes `target` as the method's first argument."""
        return replace(self, function=MethodType(self.function, target), receiver=None)

    if TYPE_CHECKING:

        @overload
        def _state(self: "FunctionTool[Callable[Concatenate[object, ...], Any]]") -> Any: ...
        @overload
        def _state(self: "FunctionTool[Callable[Concatenate[ToolContext[_State], ...], Any]]") -> _State: ...
        @overload
        def _state(self) -> Any: ...
        def _state(self) -> Any: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class ClientTool(Tool):
    """A tool that the caller runs. The run pauses until its result is submitted."""

    output: Shape | None = field(repr=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class Delegate(Tool):
    """A tool that hands a message to another agent, which works in a session of its own."""

    agent_name: str
    arguments: Shape = field(
        default_factory=lambda: Shape(
            {
                "type": "object",
                "properties": {
                    "message": {"type": "string", "description": "The task, with all that it needs."}
                },
                "required": ["message"],
                "additionalProperties": False,
            },
            "The sub-agent's input",
        ),
        repr=False,
    )


class Toolset(ABC):
    """Tools that are only known at run time, such as an MCP server's."""

    instructions: str = ""
    """What the model is told about these tools, after the agent's own instructions. `load` may change it."""

    @abstractmethod
    async def load(self) -> Sequence[Tool]:
        """Return the tools. Called before every step, so it should cache them."""

    @abstractmethod
    async def aclose(self) -> None:
        """Let go of any connection. A later `load` opens it again."""


class ToolOptions(TypedDict, total=False):
    """The keywords of `tool`."""

    name: str
    description: str
    requires_approval: RequiresApproval
    approval_timeout: float | None
    editable: Sequence[str]
    timeout: float | None
    idempotent: bool
    transactional: bool
    sequential: bool
    finishes: bool


@overload
def tool(function: _Given, /, **options: Unpack[ToolOptions]) -> FunctionTool[_Given]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[_Given], FunctionTool[_Given]]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a sync or async function or method a tool. Its schema comes from its hints and docstring.

    Args:
        name: Replaces the function's name.
        description: Replaces its docstring.
        requires_approval: Whether a person must approve each call first. A bool, or a function of the `CallContext`.
        approval_timeout: Seconds after which an unanswered approval fails the call.
        editable: The arguments that `approve(arguments=...)` may change.
        timeout: Seconds that the function may take.
        idempotent: The function may safely run again if a crash leaves its outcome unknown.
        transactional: Give it `ctx.db`, whose writes commit with its result, exactly once.
        sequential: Run it alone, after the calls before it in the reply.
        finishes: Its result is the run's output, and ends the run.
    """
    if unknown := options.keys() - ToolOptions.__annotations__.keys():
        raise InvalidInputError(f"tool() has no option '{min(unknown)}'.")
    local_names = sys._getframe(1).f_locals
    if function is None:
        return lambda function: _function_tool(function, options, local_names)
    return _function_tool(function, options, local_names)


def _function_tool(function: Any, options: ToolOptions, local_names: Mapping[str, Any]) -> FunctionTool:
    if isinstance(function, staticmethod) and (receiver := receiver_of(function.__func__)):
        raise InvalidInputError(
            f"Tool '{function.__name__}' is a static method, so rename its parameter '{receiver}'. "
            "That name marks a method that is to be bound."
        )
    if isinstance(function, staticmethod | classmethod):
        function = function.__func__
    if isinstance(function, MethodType) and isinstance(function.__func__, FunctionTool):
        function = function.__func__.bound_to(function.__self__)  # From Python 3.13, @classmethod gives this.
    if isinstance(function, FunctionTool):
        return replace(function, **options)
    if not callable(function):
        hint = " To name a tool, write tool(name=...)." if isinstance(function, str) else ""
        raise InvalidInputError(f"A tool must be a function, not {function!r}.{hint}")
    name = options.get("name", getattr(function, "__name__", "<lambda>"))
    if name == "<lambda>":
        raise InvalidInputError(
            "A lambda, a partial or a callable object has no name. Give it one: tool(function, name=...)."
        )
    check_name(name, "A tool's name")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInputError(
            f"Tool '{name}' yields, so its body would never run. Return the result, and report progress "
            "with ctx.emit()."
        )
    signature = read_signature(function, name, local_names)
    settings: dict[str, Any] = {"name": name, "description": signature.description, **options}
    return FunctionTool(
        function=function,
        receiver=receiver_of(function),
        arguments=signature.arguments,
        keywords=signature.keywords,
        **settings,
    )


def client_tool(
    name: str, *, description: str, input: Any, output: Any = None, timeout: float | None = None
) -> ClientTool:
    """Declare a tool that the caller runs, such as a browser.

    `input` and `output` are types or JSON Schemas. A call unanswered after `timeout` seconds fails.
    """
    result = None if output is None else Shape(output, f"The result of tool '{name}'")
    arguments = Shape(input, f"The input of tool '{name}'")
    for shape in filter(None, (arguments, result)):
        shape.check_declaration()
    return ClientTool(name=name, description=description, arguments=arguments, output=result, timeout=timeout)
