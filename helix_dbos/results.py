"""What entries and reads return."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, Protocol, Self, TypeAlias

from typing_extensions import TypeVar

from helix_dbos.chunks import Chunk
from helix_dbos.errors import HelixError
from helix_dbos.limits import Usage
from helix_dbos.messages import FINISH_REASON, Message
from helix_dbos.values.json import Json, JsonObject

State = TypeVar("State", default=Any)
Output = TypeVar("Output", default=Any)

RunStatus: TypeAlias = Literal["completed", "failed", "paused", "interrupted"]
Status: TypeAlias = Literal["queued", "active", "completed", "failed", "paused", "interrupted"]
PendingKind: TypeAlias = Literal["approval", "client", "signal"]
AnswerStatus: TypeAlias = Literal["accepted", "already_completed", "unknown_tool_call"]
OnPending: TypeAlias = Literal["cancel", "reject"]
FinishReason: TypeAlias = Literal["stop", "length"]
RUNNING = ("queued", "active")
MAX_PAGE = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class PendingCall:
    """A call that waits for an approval, a client's result or a signal.

    To approve it, deny it or give its result, pass its `session_id` and `tool_call_id` to the verb.
    """

    session_id: str
    tool_call_id: str
    tool_name: str
    arguments: JsonObject
    kind: PendingKind
    created_at: datetime
    expires_at: datetime | None = None
    result_schema: JsonObject | None = field(default=None, repr=False)
    signal_key: str | None = None
    editable: list[str] = field(default_factory=list)
    """The arguments that `approve` may change. `edit_schema` is the JSON Schema of such a change."""
    edit_schema: JsonObject | None = field(default=None, repr=False)
    edit_error: str | None = None
    """Why the tool refused an approver's edit, if that is why the call is pending again."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunResult(Generic[State, Output]):
    """How a run ended. `output` is `None` unless the run completed with one."""

    session_id: str
    run_id: str
    status: RunStatus
    text: str
    output: Output
    state: State
    usage: Usage
    pending: list[PendingCall]
    error: HelixError | None
    finish_reason: FinishReason = "stop"
    """It is `length` if the model's token limit cut the last reply short, so that `text` is not whole."""

    def raise_for_status(self) -> Self:
        """Raise the error of a failed run; otherwise return this result."""
        if self.error is not None:
            raise self.error
        return self


def finish_reason_of(reply: Message | None) -> FinishReason:
    return "length" if reply and reply.metadata.get(FINISH_REASON) == "length" else "stop"


@dataclass(frozen=True, slots=True)
class AnswerResult:
    """What became of an answer. If it was the last one that the session waited for, `run_id` is the run it began."""

    status: AnswerStatus
    run_id: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionInfo:
    """A session without its history or state. `usage` covers its runs that have ended, children included."""

    session_id: str
    agent: str
    status: Status
    run_id: str
    user_id: str | None
    parent_session_id: str | None
    metadata: JsonObject
    context: JsonObject
    usage: Usage
    message_count: int
    created_at: datetime
    updated_at: datetime
    tenant_id: str | None = None
    active_agent: str = ""
    """The agent that has the session now. It is `agent` until a handoff."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    """A session at one instant. The chunks after `stream_sequence` are what has happened since.

    `staged` holds the results that have arrived for a step which is still open, in call order.
    """

    session_id: str
    run_id: str
    status: Status
    messages: list[Message]
    state: JsonObject
    pending: list[PendingCall]
    stream_sequence: int
    staged: list[Message] = field(default_factory=list)
    output: Json = None
    error: HelixError | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class RunInfo:
    """One run of a session. `entry` is what began it, and `takeovers` is how often another process took it over."""

    session_id: str
    run_id: str
    entry: Literal["start", "resume", "retry", "answer", "fork"]
    status: Status
    usage: Usage
    takeovers: int
    start_sequence: int
    end_sequence: int | None
    started_at: datetime
    ended_at: datetime | None
    output: Json
    error: HelixError | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    """A point from which a session can be forked. `changes` is its change to the state, as RFC 6902 operations."""

    id: str
    session_id: str
    run_id: str
    version: int
    kind: str
    step: int
    message_count: int
    changes: list[JsonObject]
    created_at: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """A cron schedule, with its next and its last tick. Times are in UTC."""

    name: str
    agent: str
    cron: str
    timezone: str
    session_id: str | None
    """The session that every tick goes to, or `None` if each begins a new one."""
    tenant_id: str | None
    user_id: str | None
    next_tick: datetime
    last_tick: datetime | None
    """The latest tick that was not skipped."""
    last_session_id: str | None
    last_error: HelixError | None
    """Why the last tick could not start its turn, if it could not. For how a turn ended, read its session."""


@dataclass(frozen=True, slots=True, kw_only=True)
class OwedResult:
    """A run's result that has not been delivered to `on_result` yet.

    A `parked` one has failed for too long, and is not tried again until you call `redeliver`.
    """

    session_id: str
    run_id: str
    agent: str
    status: RunStatus
    idempotency_key: str
    attempts: int
    error: str | None
    parked: bool
    created_at: datetime


class RunSource(Protocol):
    """Where a `Run` reads from: a `Helix` or a `HelixClient`."""

    def stream(
        self, session_id: str, *, from_sequence: int | None = None, run_id: str | None = None
    ) -> AsyncIterator[Chunk]: ...

    async def result(
        self, session_id: str, *, run_id: str | None = None, timeout: float | None = None
    ) -> RunResult: ...


@dataclass(frozen=True, slots=True)
class Run(Generic[State, Output]):
    """A run that has been started. Dropping this handle does not stop it."""

    session_id: str
    run_id: str
    _source: RunSource = field(repr=False, compare=False)

    def stream(self, *, from_sequence: int | None = None) -> AsyncIterator[Chunk]:
        """Yield this run's chunks, from its start or after `from_sequence`, until it ends."""
        return self._source.stream(self.session_id, from_sequence=from_sequence, run_id=self.run_id)

    async def result(self, timeout: float | None = None) -> RunResult[State, Output]:
        """Wait until the run completes, fails, pauses or is interrupted."""
        return await self._source.result(self.session_id, run_id=self.run_id, timeout=timeout)
