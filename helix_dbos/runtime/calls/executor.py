"""The base class of tool executors, and the three results that an executor can return."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.runtime.run.user_code import copy_json
from helix_dbos.session import outcomes
from helix_dbos.session.model import Question
from helix_dbos.session.outcomes import Outcome
from helix_dbos.tools import Tool

SomeTool = TypeVar("SomeTool", bound=Tool)

MAX_STARTS = 4
"""A call that may run again does so at most three times."""


@dataclass(frozen=True, slots=True)
class Finished:
    """The call has its outcome, which has yet to be stored."""

    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Stored:
    """The executor has stored the outcome itself."""

    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Waiting:
    """The call cannot go on until these are answered."""

    questions: list[Question]


Result: TypeAlias = Finished | Stored | Waiting


class ToolExecutor(ABC, Generic[SomeTool]):
    """Runs the calls of one kind of tool. The dispatcher sees to approvals, stages, tracing and storing."""

    starts_with_reply: ClassVar[bool] = False
    """Whether `run` always begins with a plain `call.mark()`, which can then be stored with the reply."""

    @abstractmethod
    def handles(self, tool: Tool) -> bool: ...

    @abstractmethod
    async def run(self, call: OpenCall, tool: SomeTool, arguments: Any) -> Result:
        """Run a call that has passed its checks, until it has an outcome or has to wait."""

    def load_arguments(self, call: OpenCall, tool: SomeTool) -> Any:
        """The `arguments` for `run`. Raises `InvalidInputError` if the model's arguments are invalid."""
        return tool.arguments.load(copy_json(call.call.arguments))

    def refuse_restart(self, call: OpenCall, tool: SomeTool) -> Outcome | None:
        """The outcome of a call that a crash cut short, if it must not run again."""
        allowed = MAX_STARTS if tool.idempotent else 1
        return outcomes.outcome_unknown(call.call) if call.earlier_starts >= allowed else None

    def is_under_way(self, call: OpenCall) -> bool:
        """Whether the call is already running elsewhere, as a sub-agent may be. It then skips `before_call`."""
        return False

    def check_answer(self, call: OpenCall, tool: SomeTool, outcome: Outcome) -> Outcome:
        """The outcome to store for a call that an answer has settled."""
        return outcome
