"""The five commits through which a session changes. Each takes further effects, which land with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict, TypeVar, Unpack

from helix_dbos.errors import SizeOperation
from helix_dbos.messages import Message
from helix_dbos.session.checkpoints import Point
from helix_dbos.session.effects.base import Effect
from helix_dbos.session.effects.history import AppendMessages, Rewind
from helix_dbos.session.effects.runs import EndRun
from helix_dbos.session.effects.staging import Unstage
from helix_dbos.session.effects.state import SaveState
from helix_dbos.session.stream import NewChunk
from helix_dbos.values.json import JsonObject
from helix_dbos.values.patches import Patch, diff

SomeEffect = TypeVar("SomeEffect", bound=Effect)


@dataclass(frozen=True, slots=True)
class Commit:
    """One atomic change to a session, pinned to the version that the session in memory has."""

    kind: str
    """The kind of its checkpoint, such as `reply` or `step`."""
    operation: SizeOperation
    """The `operation` of the `StateSizeExceededError`, if the commit is too large."""
    effects: Sequence[Effect]
    chunks: Sequence[NewChunk] = ()
    counters: Mapping[str, Any] = field(default_factory=dict)
    """New values for fields of `Progress`."""
    despite_stop: bool = False
    """Once a stop is requested, the database refuses every commit without this. A stop's or a failure's has it."""

    def find(self, kind: type[SomeEffect]) -> SomeEffect | None:
        for effect in self.effects:
            if type(effect) is kind:
                return effect
        return None

    @property
    def ending(self) -> EndRun | None:
        return self.find(EndRun)

    @property
    def changes(self) -> Patch:
        """What it does to the state."""
        return saved.changes if (saved := self.find(SaveState)) else []


class Options(TypedDict, total=False):
    """See `Commit`."""

    chunks: Sequence[NewChunk]
    counters: Mapping[str, Any]
    despite_stop: bool


def append_messages(
    kind: str, messages: Sequence[Message], *effects: Effect, **options: Unpack[Options]
) -> Commit:
    """Add messages to the history. A model's reply counts as its step's write."""
    operation: SizeOperation = "step" if kind == "reply" else "append"
    return Commit(kind, operation, [AppendMessages(messages), *effects], **options)


def truncate_messages(
    kind: str, point: Point, state: JsonObject, *effects: Effect, **options: Unpack[Options]
) -> Commit:
    """Go back to an earlier point, retiring the checkpoints after it, and go on with `state`."""
    rewind = [Rewind(point.version, point.message_count), SaveState(state, diff(point.state, state))]
    return Commit(kind, "state", [*rewind, *effects], **options)


def promote_staging(
    kind: str,
    messages: Sequence[Message],
    unstage: Sequence[str],
    *effects: Effect,
    **options: Unpack[Options],
) -> Commit:
    """Move the open step's results into the history."""
    return Commit(kind, "step", [AppendMessages(messages), Unstage(unstage), *effects], **options)


def save_state_and_promote_staging(
    kind: str,
    state: JsonObject,
    changes: Patch,
    messages: Sequence[Message],
    unstage: Sequence[str],
    *effects: Effect,
    **options: Unpack[Options],
) -> Commit:
    """Promote the open step's results together with the state that their writes fold to."""
    return promote_staging(kind, messages, unstage, SaveState(state, changes), *effects, **options)


def commit_state(kind: str, *effects: Effect, **options: Unpack[Options]) -> Commit:
    """Change the state, the run's status or its questions, and leave the history as it is."""
    return Commit(kind, "state", effects, **options)
