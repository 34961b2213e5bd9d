"""What tools, instructions, hooks and `on_result` are given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Generic, Protocol

from typing_extensions import TypeVar

from helix_dbos.errors import InvalidInputError
from helix_dbos.files import Files
from helix_dbos.messages import UserInput
from helix_dbos.results import Output, RunResult
from helix_dbos.values.json import Json, JsonObject, check_id, to_json_value
from helix_dbos.values.state import StateDraft

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession

State = TypeVar("State", default=Any)
Deps = TypeVar("Deps", default=Any)


@dataclass(frozen=True, slots=True)
class Approval:
    """Who approved a call, and when."""

    by: str | None
    at: datetime


@dataclass(kw_only=True, eq=False)
class RunContext(Generic[State, Deps]):
    """What an agent's own functions, such as its instructions and guards, are told about a run.

    `context` is the trusted JSON that the app gave this session. `deps` is what was given to `Helix(deps=)`.
    """

    session_id: str
    run_id: str
    agent_name: str
    step: int
    user_id: str | None
    tenant_id: str | None = None
    context: Mapping[str, Json] = field(repr=False)
    deps: Deps = field(repr=False)
    _draft: StateDraft = field(repr=False)

    @property
    def state(self) -> State:
        """A private copy of the state. What a tool changes in it is stored with the tool's result."""
        state: State = self._draft.value
        return state

    @state.setter
    def state(self, value: State) -> None:
        self._draft.replace(value)


@dataclass(kw_only=True, eq=False)
class CallContext(RunContext[State, Deps]):
    """A call that has not run yet, as a `requires_approval` predicate and `before_tool` see it."""

    tool_call_id: str
    tool_name: str
    arguments: JsonObject


class _ToolMailbox(Protocol):
    def send(self, message: UserInput, **options: Any) -> str: ...

    def withdraw(self, message_id: str | None, key: str | None) -> None: ...


@dataclass(kw_only=True, eq=False)
class ToolContext(RunContext[State, Deps]):
    """What a running tool is given as `ctx`.

    `idempotency_key` stays the same if the call runs again, so pass it to any service that takes one.
    """

    tool_call_id: str
    idempotency_key: str
    approval: Approval | None
    files: Files = field(repr=False)
    _emit: Callable[[str, Json], None] = field(repr=False)
    _mail: _ToolMailbox = field(repr=False)
    _db: "AsyncSession | None" = field(default=None, repr=False)

    def emit(self, name: str, data: object = None) -> None:
        """Put a `custom` chunk on the run's stream. Safe to call from a sync tool's thread."""
        self._emit(check_id(name, "An event's name"), to_json_value(data, "data", shown=True))

    def send(
        self,
        message: UserInput,
        *,
        at: datetime | timedelta | None = None,
        key: str | None = None,
        unless_message: bool = False,
    ) -> str:
        """Send a message to this session, as `Helix.send` does, and return the message's id.

        The message is stored with this call's result. If the call fails, nothing is sent.
        """
        return self._mail.send(message, at=at, key=key, unless_message=unless_message)

    def withdraw(self, *, message_id: str | None = None, key: str | None = None) -> None:
        """Withdraw a message from this session's mailbox, as `Helix.withdraw` does, if this call succeeds."""
        self._mail.withdraw(message_id, key)

    @property
    def db(self) -> "AsyncSession":
        """A SQLAlchemy session whose writes commit together with this call's result, exactly once."""
        if self._db is None:
            raise InvalidInputError("ctx.db is only available in a tool declared with transactional=True.")
        return self._db


@dataclass(kw_only=True, eq=False)
class ResultContext(Generic[State, Deps, Output]):
    """What `on_result` is told about a run that has ended.

    `idempotency_key` stays the same if `on_result` is called again for the same result.
    """

    result: RunResult[State, Output]
    idempotency_key: str
    session_id: str
    run_id: str
    agent_name: str
    user_id: str | None
    tenant_id: str | None = None
    context: Mapping[str, Json] = field(repr=False)
    deps: Deps = field(repr=False)
    _db: "AsyncSession | None" = field(default=None, repr=False)

    @property
    def db(self) -> "AsyncSession":
        """A SQLAlchemy session whose writes commit, exactly once, if `on_result` returns without raising."""
        if self._db is None:
            raise InvalidInputError("ctx.db is only available if on_result is an async function.")
        return self._db
