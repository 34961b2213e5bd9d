"""The five commits through which a session changes. Each describes a `Commit`; `binding` makes it a write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from helix_dbos.answers import Answer
from helix_dbos.errors import HelixError, SizeOperation
from helix_dbos.messages import Message
from helix_dbos.results import RunStatus
from helix_dbos.session.model import Lineage, Question, Session, new_id
from helix_dbos.store.stream_log import Line
from helix_dbos.values.json import Json, JsonObject
from helix_dbos.values.patches import Patch, diff

EntryKind: TypeAlias = Literal["start", "resume", "retry", "answer", "fork"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Opening:
    """Opens a run. With an `owner` it is active at once; without, it waits for a worker."""

    entry: EntryKind
    owner: str | None = None
    run_id: str = field(default_factory=new_id)
    idempotency_key: str | None = None
    fingerprint: str | None = None
    context: JsonObject | None = None
    metadata: JsonObject | None = None
    lineage: Lineage | None = None


@dataclass(frozen=True, slots=True)
class Ending:
    """Ends the current run."""

    status: RunStatus
    output: Json = None
    error: HelixError | None = None


@dataclass(frozen=True, slots=True)
class Rewind:
    """Where a truncation goes back to: the last checkpoint that stays, with its state, and the messages kept."""

    version: int
    message_count: int
    stream_head: int
    state: JsonObject


class Effects(TypedDict, total=False):
    """What any of the five commits may do besides."""

    lines: Sequence[Line]
    counters: Mapping[str, Any]
    opening: Opening | None
    ending: Ending | None
    marks: Sequence[str]
    rewrites: Mapping[str, Patch]
    ask: Sequence[Question]
    answers: Mapping[str, Answer]
    settle: Sequence[str]
    stopping: bool
    copy_of: tuple[int, int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Commit:
    """One atomic change to a session, pinned to the version that the session in memory has."""

    kind: str
    """What the checkpoint is called."""
    operation: SizeOperation
    messages: Sequence[Message] = ()
    state: JsonObject | None = None
    changes: Patch = field(default_factory=list)
    rewind: Rewind | None = None
    unstage: Sequence[str] = ()
    lines: Sequence[Line] = ()
    counters: Mapping[str, Any] = field(default_factory=dict)
    """New values for fields of `Progress`."""
    opening: Opening | None = None
    ending: Ending | None = None
    marks: Sequence[str] = ()
    """Calls that get their first start mark."""
    rewrites: Mapping[str, Patch] = field(default_factory=dict)
    """New writes for staged calls, because this commit changes the state that theirs were made against."""
    ask: Sequence[Question] = ()
    answers: Mapping[str, Answer] = field(default_factory=dict)
    settle: Sequence[str] = ()
    """Questions that can no longer be answered."""
    stopping: bool = False
    """This commit carries out a stop, so the stop does not refuse it."""
    copy_of: tuple[int, int] | None = None
    """For a fork: the key of the source, and the version up to which its checkpoints are copied."""


def append_messages(kind: str, messages: Sequence[Message], **effects: Unpack[Effects]) -> Commit:
    """Add messages to the history. A model's reply counts as its step's write."""
    return Commit(kind=kind, operation="step" if kind == "reply" else "append", messages=messages, **effects)


def truncate_messages(
    kind: str,
    rewind: Rewind,
    state: JsonObject,
    messages: Sequence[Message] = (),
    unstage: Sequence[str] = (),
    **effects: Unpack[Effects],
) -> Commit:
    """Go back to an earlier point, retiring the checkpoints after it, and go on with `state` and `messages`."""
    return Commit(
        kind=kind,
        operation="state",
        rewind=rewind,
        state=state,
        changes=diff(rewind.state, state),
        messages=messages,
        unstage=unstage,
        **effects,
    )


def promote_staging(
    kind: str, messages: Sequence[Message], unstage: Sequence[str], **effects: Unpack[Effects]
) -> Commit:
    """Move the open step's results into the history. Those already staged are not sent again."""
    return Commit(kind=kind, operation="step", messages=messages, unstage=unstage, **effects)


def save_state_and_promote_staging(
    kind: str,
    state: JsonObject,
    changes: Patch,
    messages: Sequence[Message],
    unstage: Sequence[str],
    **effects: Unpack[Effects],
) -> Commit:
    """Promote the open step's results together with the state that their writes fold to."""
    return Commit(
        kind=kind,
        operation="step",
        state=state,
        changes=changes,
        messages=messages,
        unstage=unstage,
        **effects,
    )


def commit_state(
    kind: str, session: Session, state: JsonObject | None = None, **effects: Unpack[Effects]
) -> Commit:
    """Change the state, the run's status or its questions, and leave the history as it is."""
    changes = [] if state is None else diff(session.state, state)
    return Commit(kind=kind, operation="state", state=state if changes else None, changes=changes, **effects)
