"""Measuring writes against the limits, and saying truthfully why one was refused."""

from collections.abc import Sequence
from dataclasses import dataclass

from helix_dbos.errors import SizeOperation, StateSizeExceededError
from helix_dbos.limits import POSTGRES_MAX_JSONB_BYTES
from helix_dbos.session.codec import to_jsonb
from helix_dbos.values.json import Json

ALWAYS_FITS_BYTES = 8_000_000
"""As `jsonb`, JSON grows at most about eightfold, so Postgres never refuses a value under this size."""

_MAX_ARRAY_ITEMS = 2**24
_MAX_OBJECT_KEYS = 2**23


@dataclass(frozen=True, slots=True)
class SizeCheck:
    """Measures one write. Its fields are what a refusal says about that write."""

    what: str
    operation: SizeOperation
    session_id: str
    changed_keys: Sequence[str] = ()
    tool_call_id: str | None = None

    def check(self, size: int, limit: int | None) -> None:
        """Raise if `size` is over `limit`, or over what Postgres can hold."""
        limit = min(limit or POSTGRES_MAX_JSONB_BYTES, POSTGRES_MAX_JSONB_BYTES)
        if size > limit:
            raise self._error(size, limit)

    def jsonb(self, value: Json, limit: int | None) -> bytes:
        """Encode a value, and raise if it is already known not to fit."""
        text = to_jsonb(value)
        self.check(len(text), limit)
        if len(text) > 2 * _MAX_ARRAY_ITEMS and _has_too_many_items(value):
            raise self.refused_by_postgres(len(text))
        return text

    def refused_by_postgres(self, size: int) -> StateSizeExceededError:
        return self._error(size, POSTGRES_MAX_JSONB_BYTES)

    def _error(self, size: int, limit: int) -> StateSizeExceededError:
        keys = f" (keys: {name_keys(self.changed_keys)})" if self.changed_keys else ""
        return StateSizeExceededError(
            f"{self.what} is {excess(size, limit)}{keys}, so it was not stored in session '{self.session_id}'.",
            operation=self.operation,
            session_id=self.session_id,
            limit_bytes=limit,
            size_bytes=size,
            changed_keys=self.changed_keys,
            tool_call_id=self.tool_call_id,
        )


def check_payload(size: int, limit: int) -> None:
    """Refuse a signal's payload that is too large. A signal has no session, so the error names none."""
    if size > limit:
        raise StateSizeExceededError(
            f"The payload is {excess(size, limit)} of max_result_bytes, so the signal was not stored.",
            operation="state",
            session_id="",
            limit_bytes=limit,
            size_bytes=size,
        )


def excess(size: int, limit: int) -> str:
    """Compare a size with its limit. Postgres may refuse a value whose JSON is under it."""
    if size > limit:
        return f"{size} bytes, over the {limit}-byte limit"
    return f"{size} bytes of JSON, which Postgres cannot hold within its {limit}-byte limit on a jsonb value"


def name_keys(keys: Sequence[str]) -> str:
    """List keys for a message, however many and long they are."""
    return ", ".join(key[:60] for key in keys[:20]) + (
        f" and {len(keys) - 20} more" if len(keys) > 20 else ""
    )


def _has_too_many_items(value: Json) -> bool:
    if isinstance(value, list) and {dict, list}.isdisjoint(map(type, value)):
        return len(value) > _MAX_ARRAY_ITEMS
    if isinstance(value, dict):
        return len(value) > _MAX_OBJECT_KEYS or any(map(_has_too_many_items, value.values()))
    return isinstance(value, list) and (len(value) > _MAX_ARRAY_ITEMS or any(map(_has_too_many_items, value)))
