"""A session as it is held in memory between commits."""

import os
import re
import time
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal, TypeGuard

from helix_dbos.answers import Answer
from helix_dbos.limits import Usage
from helix_dbos.messages import HIDDEN, Message, ToolCall
from helix_dbos.results import RUNNING, PendingCall, PendingKind, Status
from helix_dbos.session.codec import usage_counts
from helix_dbos.values.json import JsonObject, dumps
from helix_dbos.values.patches import Patch
from helix_dbos.values.shapes import Shape


def new_id() -> str:
    """A version 7 UUID. Being ordered by time, such ids keep an index dense."""
    digits = f"{time.time_ns() // 1_000_000:012x}7{os.urandom(10).hex()}"
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-a{digits[17:20]}-{digits[20:32]}"


def is_uuid(value: object) -> TypeGuard[str]:
    """Whether a caller's run or checkpoint id could be one of ours."""
    return (
        isinstance(value, str)
        and re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", value) is not None
    )


@dataclass(frozen=True)
class Progress:
    """Counters that are stored with every chunk, so they always agree with the stream."""

    step: int = 0
    """The number of the session's latest reply."""
    turn_steps: int = 0
    forced: int = 0
    """How many times this turn's completion has been demanded."""
    usage: Usage = field(default_factory=Usage)
    unfinished: dict[str, int] = field(default_factory=dict)
    """For each agent in mid-reply, the sequence just before that reply's first delta."""
    cursors: dict[str, int] = field(default_factory=dict)
    """For each delegated call, the last sequence copied from the child's stream."""

    @cached_property
    def text(self) -> str:
        """The `progress` column."""
        counts = usage_counts(self.usage)
        return dumps(
            [self.step, self.turn_steps, self.forced, counts, self.unfinished, self.cursors]
        ).decode()


@dataclass(frozen=True, slots=True)
class Stop:
    """A request that a run end now."""

    kind: Literal["interrupt", "abort"]
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Staged:
    """One call of the open step: how often it was begun and, once it has one, its result."""

    starts: int = 0
    result: Message | None = None
    writes: Patch = field(default_factory=list)
    wave: int = 0
    final: bool = False
    stored: bool = True
    """False for a result that is only in hand, and goes straight into the step's commit."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """A call put to a person or a client. One lifted from a child has `via`: (our call's id, the child's)."""

    call_id: str
    kind: PendingKind
    tool_name: str
    arguments: JsonObject
    created_at: datetime
    expires_at: datetime | None = None
    result_schema: JsonObject | None = None
    via: tuple[str, str] | None = None
    answer: Answer | None = None
    own_clock: bool = True
    """False if another service keeps the deadline. It matters only until the question is stored."""

    def asked_at(self, now: datetime) -> "Question":
        """The question as its pause is committed. Nobody could answer it earlier, so its time starts here."""
        waited = now - self.created_at if self.own_clock else timedelta()
        return replace(self, created_at=now, expires_at=self.expires_at and self.expires_at + waited)

    def request(self) -> bytes:
        """The `request` column."""
        body = {"toolName": self.tool_name, "arguments": self.arguments}
        return dumps(body | {"resultSchema": self.result_schema, "via": self.via})

    def public(self, session_id: str) -> PendingCall:
        return PendingCall(
            session_id=session_id,
            tool_call_id=self.call_id,
            tool_name=self.tool_name,
            arguments=self.arguments,
            kind=self.kind,
            created_at=self.created_at,
            expires_at=self.expires_at,
            result_schema=self.result_schema,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Lineage:
    """Where a new child session hangs. Its entry is refused unless that run of the parent is still going."""

    key: int
    run_id: str
    epoch: int
    depth: int
    companion: str | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class Session:
    """What is stored, as of `version`. A `key` of 0 means that the first commit has yet to create it."""

    id: str
    agent: str
    key: int = 0
    user_id: str | None = None
    context: JsonObject = field(default_factory=dict)
    metadata: JsonObject = field(default_factory=dict)
    parent: int | None = None
    depth: int = 0
    delegated: bool = False
    status: Status = "completed"
    version: int = 0
    run_id: str = ""
    epoch: int = 0
    owner: str | None = None
    stop: Stop | None = None
    head: int = 0
    progress: Progress = field(default_factory=Progress)
    state: JsonObject = field(default_factory=dict)
    state_lag: int = 0
    """Bytes of changes that the stored state row does not hold yet."""
    state_checked: bool = False
    """Whether this process has brought the state up to its agent's `state_type`."""
    shape: Shape | None = None
    """That type, where the agent is known. Folded writes are checked against it."""
    inherited_writes: bool = False
    """Whether it was loaded with staged writes, which an earlier deploy may have made."""
    messages: list[Message] = field(default_factory=list)
    """The whole history, or nothing if the session was loaded without it."""
    call_ids: set[str] = field(default_factory=set)
    """Every call id in the history, or ever asked about."""
    staged: dict[str, Staged] = field(default_factory=dict)
    questions: dict[str, Question] = field(default_factory=dict)
    """The open step's questions, answered or not."""
    size: int = 0
    """Roughly the bytes that the history and the state take."""

    @property
    def running(self) -> bool:
        return self.status in RUNNING

    def open_calls(self) -> list[ToolCall]:
        """The calls of the last reply, if its results are not in the history yet."""
        return self.messages[-1].calls if self.messages else []

    def unanswered(self) -> list[Question]:
        return [question for question in self.questions.values() if question.answer is None]

    def pending(self) -> list[PendingCall]:
        return [question.public(self.id) for question in self.unanswered()]


def reply_position(messages: list[Message], added: list[Message]) -> int | None:
    """Where the latest reply of the current turn is, once `added` follow `messages`."""
    for position in reversed(range(len(messages) + len(added))):
        message = messages[position] if position < len(messages) else added[position - len(messages)]
        if message.role == "assistant":
            return position
        if message.role == "user" and not message.metadata.get(HIDDEN):
            break
    return None
