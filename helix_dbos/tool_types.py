"""How mypy tells that a tool suits an agent's state. Nothing here has an effect at run time.

`tool` cannot pick out the state with overloads: mypy gives up on those for a function that mentions `Any`, as
`ToolContext[Basket]` does through its deps. So a tool keeps its function's type, and the state is read from
that where the tool is given to an agent.
"""

from typing import Any, Protocol, TypeVar

_State = TypeVar("_State", covariant=True)
_Check = TypeVar("_Check", covariant=True)


class NamesState(Protocol[_State]):
    """Matching a tool with this gives the state of the first of its `_state` overloads that applies."""

    def _state(self) -> _State: ...


class Suits(Protocol[_Check]):
    """A tool that can be given an agent's state, written `Suits[Callable[[State], None]]`.

    mypy looks last at an argument that involves a function. So the agent's state is taken from its
    `state_type`, and the tools are then held to it.
    """

    @property
    def _takes_state(self) -> _Check: ...


class PlainFunction(Protocol):
    """A function that is not yet a tool. A tool has no `__name__`, so it cannot pass for one."""

    @property
    def __name__(self) -> str: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
