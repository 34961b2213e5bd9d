"""A session's checkpoints, and where it stood at each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from helix_dbos.session.codec import from_jsonb
from helix_dbos.session.formats import decoding
from helix_dbos.values.json import JsonObject
from helix_dbos.values.patches import apply


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredCheckpoint:
    """A checkpoint that no rewind has retired, as a rewind or a fork needs it."""

    id: str
    kind: str
    version: int
    message_count: int
    stream_head: int
    step: int
    changes: str | None
    """Its column, still encoded."""


@dataclass(frozen=True, slots=True)
class Point:
    """Where a session stood at one of its checkpoints."""

    version: int
    message_count: int
    state: JsonObject


def fold_changes(state: JsonObject, changes: Iterable[str]) -> JsonObject:
    """Apply checkpoints' `changes` columns, in order."""
    folded: JsonObject = apply(state, (operation for text in changes for operation in from_jsonb(text)))
    return folded


def point_after(checkpoints: Sequence[StoredCheckpoint]) -> Point:
    """Where a session stood after these checkpoints, which are its first ones."""
    if not checkpoints:
        return Point(0, 0, {})
    with decoding("A checkpoint"):
        state = fold_changes({}, (checkpoint.changes for checkpoint in checkpoints if checkpoint.changes))
    return Point(checkpoints[-1].version, checkpoints[-1].message_count, state)
