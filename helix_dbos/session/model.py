"""A session as it is held in memory between commits."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal

from helix_dbos.answers import Answer
from helix_dbos.errors import InvalidInputError, printable
from helix_dbos.limits import Usage
from helix_dbos.messages import Message, ToolCall
from helix_dbos.results import RUNNING, PendingCall, PendingKind, Status
from helix_dbos.session import formats
from helix_dbos.session.compacted import NOT_COMPACTED, Compacted
from helix_dbos.session.ids import child_id, lane_of
from helix_dbos.session.window import Window
from helix_dbos.values.json import JsonObject, dumps
from helix_dbos.values.patches import Patch
from helix_dbos.values.shapes import Shape
from helix_dbos.values.spares import Spares

INHERITED = "inherited"
"""The key in `Progress.more` for what a child's parent has handed down to it."""


@dataclass(frozen=True, kw_only=True)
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
    more: JsonObject = field(default_factory=dict)
    """Further keys, which only a commit changes. Those that this release does not know are kept."""

    @staticmethod
    def from_json(body: JsonObject) -> "Progress":
        more = dict(body)
        return Progress(
            step=more.pop("step"),
            turn_steps=more.pop("turnSteps"),
            forced=more.pop("forced"),
            usage=Usage.from_json(more.pop("usage")),
            unfinished=more.pop("unfinished"),
            cursors=more.pop("cursors"),
            more=more,
        )

    def to_json(self) -> JsonObject:
        counts = {"step": self.step, "turnSteps": self.turn_steps, "forced": self.forced}
        places = {"unfinished": self.unfinished, "cursors": self.cursors}
        return {**counts, "usage": self.usage.to_json(), **places, **self.more}

    @cached_property
    def column(self) -> str:
        """The `progress` column. It is cached, because every flush of tokens sends it."""
        return dumps(formats.progress_items(self.to_json())).decode()


@dataclass(frozen=True, slots=True)
class Stop:
    """A request that a run end now."""

    kind: Literal["interrupt", "abort"]
    reason: str | None = None

    @staticmethod
    def abort(reason: object) -> "Stop":
        """Check a caller's reason for an abort."""
        if not isinstance(reason, str | None):
            raise InvalidInputError("reason must be text.")
        return Stop("abort", reason and printable(reason))

    @staticmethod
    def from_column(stored: list[str] | JsonObject | None) -> "Stop | None":
        if stored is None:
            return None
        body = formats.keyed_stop(stored)
        return Stop(body["kind"], body.get("reason"))

    @property
    def column(self) -> str:
        """The `stop` column."""
        return dumps(formats.stop_items({"kind": self.kind, "reason": self.reason})).decode()


@dataclass(frozen=True, slots=True)
class Wait:
    """The signal whose payload is to be a call's result.

    `question_id` is the call's id, unless an approval's question has already used that id.
    """

    key: str
    timeout: float | None
    question_id: str

    def to_json(self) -> JsonObject:
        return {"key": self.key, "timeout": self.timeout, "questionId": self.question_id}

    @staticmethod
    def from_json(body: JsonObject) -> "Wait":
        return Wait(body["key"], body["timeout"], body["questionId"])


@dataclass(frozen=True, slots=True)
class StagedCall:
    """One call of the open step: how often it was begun and, once it has one, its result."""

    starts: int = 0
    result: Message | None = None
    writes: Patch = field(default_factory=list)
    group: int = 0
    """The calls of one group ran in parallel, and wrote against the same state."""
    final: bool = False
    """The call's own database writes committed with this result, so it must never run again."""
    stored: bool = True
    """False for a result that is only in memory, and goes straight into the step's commit."""
    wait: Wait | None = None
    """Set in place of a result, when the tool has run and returned `WaitFor`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """A call that waits for an approval, a client's result or a signal.

    If a sub-agent asked it, `via` has two ids: that of our call to the sub-agent, and that of the sub-agent's call.
    """

    call_id: str
    kind: PendingKind
    tool_name: str
    arguments: JsonObject
    created_at: datetime
    expires_at: datetime | None = None
    result_schema: JsonObject | None = None
    signal_key: str | None = None
    edit_schema: JsonObject | None = None
    edit_error: str | None = None
    via: tuple[str, str] | None = None
    answer: Answer | None = None
    own_clock: bool = True
    """False if another service keeps the deadline. It matters only until the question is stored."""

    @property
    def editable(self) -> list[str]:
        return list(self.edit_schema["properties"]) if self.edit_schema else []

    @property
    def edit(self) -> JsonObject:
        """What its approver changed in the arguments."""
        return (self.answer and self.answer.arguments) or {}

    def asked_at(self, now: datetime) -> "Question":
        """The question as its pause is committed. Nobody could answer it earlier, so its time starts here."""
        waited = now - self.created_at if self.own_clock else timedelta()
        return replace(self, created_at=now, expires_at=self.expires_at and self.expires_at + waited)

    def request(self) -> bytes:
        """The `request` column."""
        body = {"toolName": self.tool_name, "arguments": self.arguments}
        body |= {"editSchema": self.edit_schema} if self.edit_schema else {}
        body |= {"editError": self.edit_error} if self.edit_error else {}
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
            signal_key=self.signal_key,
            editable=self.editable,
            edit_schema=self.edit_schema,
            edit_error=self.edit_error,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class ParentRun:
    """The run that starts a child. The child's entry is refused unless that run is still going."""

    key: int
    run_id: str
    epoch: int
    depth: int


@dataclass(slots=True, kw_only=True, eq=False)
class Session:
    """What is stored, as of `version`. A `key` of 0 means that the first commit has yet to create it."""

    id: str
    agent: str
    history: Window
    key: int = 0
    tenant_id: str | None = None
    user_id: str | None = None
    context: JsonObject = field(default_factory=dict)
    metadata: JsonObject | None = field(default_factory=dict)
    """`None` if it was not loaded."""
    parent: int | None = None
    depth: int = 0
    companion: str | None = None
    """The name under which its parent knows it, if it is a companion."""
    delegated: bool = False
    """Whether this is a sub-agent's session. Only its parent can start, answer or retry it."""
    status: Status = "completed"
    version: int = 0
    checkpoint_id: str | None = None
    """The checkpoint of the latest commit that this process made."""
    run_id: str = ""
    epoch: int = 0
    owner: str | None = None
    stop: Stop | None = None
    head: int = 0
    """The stream's last sequence."""
    progress: Progress = field(default_factory=Progress)
    state: JsonObject = field(default_factory=dict)
    state_lag: int = 0
    """Bytes of changes that the stored state row does not hold yet."""
    state_size: int = 0
    """The state's bytes when this process last encoded it. It has since grown by at most `state_lag`."""
    state_checked: bool = False
    """Whether this process has brought the state up to its agent's `state_type`."""
    shape: Shape | None = None
    """The agent's state type, if the agent is defined here. Folded writes are checked against it."""
    spares: Spares = field(default_factory=Spares)
    inherited_writes: bool = False
    """Whether it was loaded with staged writes, which an earlier deploy may have made."""
    staged: dict[str, StagedCall] = field(default_factory=dict)
    questions: dict[str, Question] = field(default_factory=dict)
    """The open step's questions, answered or not."""
    asked: set[str] = field(default_factory=set)
    """The id of every question ever asked. Even after a rewind none is reused, since its answer may still come."""
    compacted: Compacted | None = NOT_COMPACTED
    """`None` if the session has been compacted, and that has yet to be read."""
    mail_due: bool = False
    """Whether mail may be due, as of the last load or commit."""
    handed_down: JsonObject = field(default_factory=dict)
    """What this run's features want its children to have as `inherited`. It is not stored here."""
    size: int = 0
    """Roughly the bytes that the window and the state take."""

    @staticmethod
    def new(session_id: str, agent: str) -> "Session":
        return Session(id=session_id, agent=agent, history=Window(session_id))

    @property
    def active_agent(self) -> str:
        return self.history.handoffs[-1] if self.history.handoffs else self.agent

    @property
    def earlier_agents(self) -> list[str]:
        """The other agents that have had the session, its own first."""
        return [
            name for name in dict.fromkeys([self.agent, *self.history.handoffs]) if name != self.active_agent
        ]

    @property
    def inherited(self) -> JsonObject:
        inherited: JsonObject = self.progress.more.get(INHERITED, {})
        return inherited

    @property
    def lane(self) -> str | None:
        return lane_of(self.tenant_id, self.user_id)

    @property
    def running(self) -> bool:
        return self.status in RUNNING

    @property
    def replying(self) -> bool:
        """Whether the stream ends in deltas of a reply that is not stored."""
        return self.id in self.progress.unfinished

    def open_calls(self) -> list[ToolCall]:
        """The calls of the last reply, if its results are not in the history yet."""
        return self.history.last.calls if self.history.messages else []

    def as_edited(self, call: ToolCall) -> ToolCall:
        """An open call with the arguments that it runs with. The history keeps the model's own."""
        question = self.questions.get(call.tool_call_id)
        return replace(call, arguments=call.arguments | question.edit) if question and question.edit else call

    def used_call_ids(self) -> Set[str]:
        """The ids that a new call cannot have: those of the window's calls, and of any call that led to a question."""
        if not self.asked:
            return self.history.call_ids
        return self.history.call_ids | {call_id.partition(".")[0] for call_id in self.asked}

    def starts_of(self, call: ToolCall) -> int:
        """How often an open call has been begun."""
        staged = self.staged.get(call.tool_call_id)
        return staged.starts if staged else 0

    def result_of(self, call: ToolCall) -> Message | None:
        """An open call's result, if it has one."""
        staged = self.staged.get(call.tool_call_id)
        return staged.result if staged else None

    def wait_of(self, call: ToolCall) -> Wait | None:
        staged = self.staged.get(call.tool_call_id)
        return staged.wait if staged else None

    def question_of(self, call: ToolCall) -> Question | None:
        """The question whose answer an open call needs next, if it has been asked."""
        wait = self.wait_of(call)
        return self.questions.get(wait.question_id if wait else call.tool_call_id)

    def child_id(self, call: ToolCall) -> str:
        """The id of the session that an open call starts."""
        return child_id(self.id, self.history.last, call.tool_call_id)

    def unanswered(self) -> list[Question]:
        return [question for question in self.questions.values() if question.answer is None]

    def pending(self) -> list[PendingCall]:
        return [question.public(self.id) for question in self.unanswered()]
