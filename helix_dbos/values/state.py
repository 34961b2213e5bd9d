"""An agent's state as its code sees it, and the writes that the code made."""

from typing import Any, get_origin

from helix_dbos.errors import InvalidInputError
from helix_dbos.values.json import JsonObject
from helix_dbos.values.patches import Patch, apply_beneath, diff, overlay
from helix_dbos.values.shapes import Shape

_UNREAD: Any = object()


def state_shape(state_type: Any, what: str) -> Shape:
    """The shape of a `state_type`. Refuses a type whose values are not JSON objects."""
    if (get_origin(state_type) or state_type) in (bool, int, float, str, bytes, list, tuple, set, frozenset):
        raise _not_an_object(what)
    return Shape(state_type or dict[str, Any], what)


def _not_an_object(what: str) -> InvalidInputError:
    return InvalidInputError(f"{what} must be a model, a dataclass, a TypedDict or a dict.")


def load(shape: Shape, stored: JsonObject) -> Any:
    """Return a private, typed copy of stored state."""
    return _restore_old(shape, _known_part(shape, stored))


def _restore_old(shape: Shape, value: JsonObject, *, aliases: bool = False) -> Any:
    try:
        return shape.restore(value, aliases=aliases)
    except InvalidInputError:  # A nested model that forbids extras may have met a field that it once had.
        return shape.restore(value, aliases=aliases, extra="ignore")


def normalize(shape: Shape, stored: JsonObject) -> JsonObject:
    """Check stored state, give new fields their defaults, and keep the fields that the type no longer knows."""
    merged: JsonObject = overlay(stored, _stored_form(shape, load(shape, stored)))
    return merged


def with_keys(shape: Shape, stored: JsonObject, given: JsonObject) -> JsonObject:
    """Like `normalize`, after setting a caller's keys. Those may be field names or aliases."""
    names = _names_by_alias(shape)
    given = {names.get(key, key): value for key, value in given.items()}
    known = _stored_form(shape, _restore_old(shape, _known_part(shape, stored) | given, aliases=True))
    shape.restore(known | given, aliases=True)  # What is new gets no such allowance.
    if unknown := given.keys() - known.keys() - _fields(shape).keys():
        raise InvalidInputError(f"{shape.what} has no field {min(unknown)[:100]!r}.")
    merged: JsonObject = overlay({key: value for key, value in stored.items() if key not in given}, known)
    return merged


def _stored_form(shape: Shape, value: object) -> JsonObject:
    known = shape.store(value, "state")
    if not isinstance(known, dict):
        raise _not_an_object(shape.what)
    return known


def _fields(shape: Shape) -> dict[str, Any]:
    return getattr(shape.declared, "model_fields", {})


def _names_by_alias(shape: Shape) -> dict[str, str]:
    fields = _fields(shape)
    pairs = (
        (alias, name)
        for name in fields
        for alias in (fields[name].validation_alias, fields[name].serialization_alias)
    )
    return {alias: name for alias, name in pairs if isinstance(alias, str) and alias not in fields}


def _known_part(shape: Shape, stored: JsonObject) -> JsonObject:
    """Hide retired fields from a model that forbids extras, which would otherwise refuse its own old data."""
    if getattr(shape.declared, "model_config", {}).get("extra") != "forbid":
        return stored
    return {key: value for key, value in stored.items() if key in _fields(shape)}


class StateDraft:
    """One caller's private copy of the state. It is made on first use, so code that ignores it pays nothing."""

    def __init__(self, shape: Shape, stored: JsonObject) -> None:
        self._shape = shape
        self._stored = stored
        self._value = _UNREAD

    @property
    def value(self) -> Any:
        if self._value is _UNREAD:
            self._value = load(self._shape, self._stored)
            self._before = _stored_form(self._shape, self._value)
        return self._value

    def replace(self, value: Any) -> None:
        _ = self.value  # Writes are measured from the state as it was read.
        self._value = value

    def writes(self) -> Patch:
        """What changed. Raises `InvalidInputError`, naming the path, if it cannot be stored or is not valid."""
        if self._value is _UNREAD:
            return []
        shape, stored = self._shape, self._stored
        after = _stored_form(shape, self._value)
        patch = diff(self._before, after)
        if patch and (checked := _stored_form(shape, shape.restore(after))) != after:
            patch = diff(self._before, checked)  # Validation coerced, sorted or filled in some of it.
        if patch and self._before != stored:
            # Reading did the same to the stored state, so the patch's paths may not be the stored ones.
            return diff(stored, apply_beneath(stored, self._before, patch))
        return patch
