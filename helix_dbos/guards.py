"""Guards: checks on what goes to a provider, on what comes back, and on a run's output."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from helix_dbos.context import RunContext
from helix_dbos.errors import InvalidInputError, printable
from helix_dbos.limits import checked_list
from helix_dbos.messages import Message
from helix_dbos.signatures import can_take

if TYPE_CHECKING:
    from helix_dbos.models import ModelRequest

_Value = TypeVar("_Value")
_Function: TypeAlias = Callable[[RunContext, _Value], _Value | Awaitable[_Value]] | None


@dataclass(frozen=True, kw_only=True)
class Guard:
    """Checks on an agent's requests, replies and output.

    Each check is a sync or async function of the `RunContext` and a value, and returns that value or a changed one.
    Any check may raise `Refuse`, and `reply` and `output` may also raise `Revise`. A check that raises or returns
    anything else fails the run.

    Args:
        request: Gets each `ModelRequest` before it is sent, including those for a compaction's summary. Changing
            the request does not change the stored history.
        reply: Gets each reply, as a `Message`, before any of it is streamed or stored or any of its calls runs.
        output: Gets the output, as the agent's `output_type`. If the agent has none, it gets the last reply's
            text, or a finishing tool's result.
    """

    request: "_Function[ModelRequest]" = None
    reply: _Function[Message] = None
    output: _Function[Any] = None

    def __post_init__(self) -> None:
        for kind in fields(self):
            if (function := getattr(self, kind.name)) is None:
                continue
            if not callable(function):
                raise InvalidInputError(f"Guard.{kind.name} must be a function, not {function!r}.")
            if not can_take(function, 2):
                raise InvalidInputError(
                    f"Guard.{kind.name} must take two arguments, the context and the {kind.name}."
                )


class Revise(Exception):
    """Raised by a guard to send a reply or an output back to the model, which is told the `feedback`."""

    def __init__(self, feedback: str) -> None:
        self.feedback = _checked_text(feedback, "The feedback of Revise")
        super().__init__(self.feedback)


class Refuse(Exception):
    """Raised by a guard to fail the run with `framework_guard_refused`. The `reason` is in the error's message."""

    def __init__(self, reason: str) -> None:
        self.reason = _checked_text(reason, "The reason of Refuse")
        super().__init__(self.reason)


def _checked_text(text: object, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInputError(f"{what} must be text that is not blank.")
    return printable(text)


def checked_guards(agent: str, given: Sequence[Guard]) -> tuple[Guard, ...]:
    """Check an agent's `guards=`."""
    guards = checked_list(given, f"Agent '{agent}': guards")
    for guard in guards:
        if not isinstance(guard, Guard):
            raise InvalidInputError(
                f"Agent '{agent}': a guard cannot be a {type(guard).__name__}. "
                "Give Guard(request=...), Guard(reply=...) or Guard(output=...)."
            )
    return tuple(guards)
