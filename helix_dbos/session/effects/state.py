"""Changing a session's state, context and metadata."""

from dataclasses import dataclass

from helix_dbos.session.effects.base import Effect, Encoding
from helix_dbos.session.model import Session
from helix_dbos.session.sizes import ALWAYS_FITS_BYTES, SizeCheck
from helix_dbos.values.json import Json, JsonObject
from helix_dbos.values.patches import Patch

_INLINE_STATE_BYTES = 1800  # Up to here a row stays in its page, where its dead versions are reused.


@dataclass(frozen=True)
class SaveState(Effect):
    """The changes go in the commit's checkpoint, and the whole state in its row when that is due."""

    name = "state"

    state: JsonObject
    changes: Patch

    def encode(self, encoding: Encoding) -> Json:
        check, limit = encoding.state_check, encoding.limits.max_state_bytes if self.changes else None
        encoding.changes = check.jsonb(self.changes, None) if self.changes else b""
        encoding.state_lag += len(encoding.changes)
        at_most = encoding.state_size + encoding.state_lag
        if _may_lag(encoding) and at_most <= min(limit or ALWAYS_FITS_BYTES, ALWAYS_FITS_BYTES):
            return None  # It is known to fit, without being encoded.
        state = check.jsonb(self.state, limit)
        encoding.state_size = len(state)
        if _may_lag(encoding):
            return None
        encoding.state, encoding.state_lag = state, 0
        return {}

    def apply(self, session: Session) -> None:
        session.state = self.state


def _may_lag(encoding: Encoding) -> bool:
    """Rewriting the row only when the changes have caught up with half the state keeps a run's writes linear."""
    size = encoding.state_size
    small_part = 2 * encoding.state_lag <= size
    return _INLINE_STATE_BYTES < size < ALWAYS_FITS_BYTES and small_part and not encoding.needs_exact_state


@dataclass(frozen=True)
class SetAttributes(Effect):
    """Replaces the session's context, its metadata, or both. `None` leaves one as it is."""

    name = "attributes"

    context: JsonObject | None
    metadata: JsonObject | None

    def encode(self, encoding: Encoding) -> Json:
        session_id, limit = encoding.session.id, encoding.limits.max_state_bytes
        return {
            name: SizeCheck(f"The {name}", "state", session_id).jsonb(value, limit).decode()
            for name, value in (("context", self.context), ("metadata", self.metadata))
            if value is not None
        } or None

    def apply(self, session: Session) -> None:
        session.context = session.context if self.context is None else self.context
        session.metadata = session.metadata if self.metadata is None else self.metadata
