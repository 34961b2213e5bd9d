"""An agent's state as its code sees it, and the writes that the code made.

Each caller gets a private, typed copy of the stored JSON. Its writes are the difference between the copy's stored
form before and after. A large field is copied apart from the rest, and watched. While it is unchanged it need not
be converted or validated again, and its copy can serve the next caller.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_origin

from helix_dbos.errors import InvalidInputError
from helix_dbos.values.fields import restore_around, restore_field, runs_code_on_whole, stands_alone
from helix_dbos.values.json import Json, JsonObject, dumps, loads
from helix_dbos.values.patches import Patch, apply_beneath, diff, overlay, same
from helix_dbos.values.shapes import Shape
from helix_dbos.values.spares import Copies, Spares
from helix_dbos.values.watch import Watch

_Restore = Callable[[Shape, JsonObject], Any]

_LARGE_FIELD_BYTES = 8192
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
    if _is_plain(shape):
        return loads(dumps(stored))  # Its records share their keys, which halves their memory.
    return _restore_leniently(shape, _known_part(shape, stored))


def _restore_leniently(shape: Shape, value: JsonObject, *, aliases: bool = False) -> Any:
    try:
        return shape.restore(value, aliases=aliases)
    except InvalidInputError:  # A nested model that forbids extras may have met a field that it once had.
        return shape.restore(value, aliases=aliases, extra="ignore")


def normalize(shape: Shape, stored: JsonObject, spares: Spares | None = None) -> JsonObject:
    """Check stored state, give new fields their defaults, and keep the fields that the type no longer knows."""
    copies = spares.take(shape, stored) if spares else {}
    known = _checked(shape, _known_part(shape, stored), copies, load)
    if spares:
        spares.keep(shape, stored, copies)
    merged: JsonObject = overlay(stored, known)
    return merged


def with_keys(shape: Shape, stored: JsonObject, given: JsonObject) -> JsonObject:
    """Like `normalize`, after setting a caller's keys. Those may be field names or aliases."""
    names = _names_by_alias(shape)
    given = {names.get(key, key): value for key, value in given.items()}
    known = _stored_form(shape, _restore_leniently(shape, _known_part(shape, stored) | given, aliases=True))
    shape.restore(known | given, aliases=True)  # The caller's keys are checked strictly.
    if unknown := given.keys() - known.keys() - _fields(shape).keys():
        raise InvalidInputError(f"{shape.what} has no field {min(unknown)[:100]!r}.")
    merged: JsonObject = overlay({key: value for key, value in stored.items() if key not in given}, known)
    return merged


def _stored_form(shape: Shape, value: object, exclude: set[str] | None = None) -> JsonObject:
    known = shape.store(value, "state", exclude=exclude)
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


def _is_plain(shape: Shape) -> bool:
    """Whether the type takes any JSON object as it is."""
    return shape.declared in (dict, dict[str, Any])


def _checked(shape: Shape, state: JsonObject, copies: Copies, restore: _Restore) -> JsonObject:
    """The stored form of a state once it has been validated, around `copies` or else by `restore`."""
    if _is_plain(shape):
        return state
    value, copies = _validated(shape, state, copies, restore)
    return _stored_form_around(
        shape, value, state, _untouched(value, copies) if runs_code_on_whole(shape) else copies
    )


def _validated(shape: Shape, state: JsonObject, copies: Copies, restore: _Restore) -> tuple[Any, Copies]:
    """A typed state, and which of `copies` it was made with."""
    if copies:
        with suppress(Exception):  # `restore` then says what is wrong, or makes allowance for it.
            value = restore_around(shape, state, {name: watch.value for name, watch in copies.items()})
            return value, _held_by(value, copies)
    return restore(shape, state), {}


def _stored_form_around(shape: Shape, value: Any, state: JsonObject, copies: Copies) -> JsonObject:
    """The stored form of `value`. For the fields in `copies` it is taken from `state`."""
    return _stored_form(shape, value, set(copies) or None) | {name: state[name] for name in copies}


def _held_by(value: Any, copies: Copies) -> Copies:
    return {name: watch for name, watch in copies.items() if _field(value, name) is watch.value}


def _untouched(value: Any, copies: Copies) -> Copies:
    return {name: watch for name, watch in _held_by(value, copies).items() if watch.unchanged()}


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def _new_copies(shape: Shape, state: JsonObject, besides: Copies) -> Copies:
    """Copy and watch the large fields for which that is possible."""
    copies = {}
    for name, part in state.items():
        if name not in besides and _is_large(part) and stands_alone(shape, name):
            with suppress(Exception):  # Validating the whole state then says what is wrong.
                value = loads(dumps(part)) if _is_plain(shape) else restore_field(shape, name, part)
                if watch := Watch.of(value):
                    copies[name] = watch
    return copies


def _is_large(part: Json) -> bool:
    return len(part if isinstance(part, str) else dumps(part)) >= _LARGE_FIELD_BYTES


class StateDraft:
    """One caller's private copy of the state. It is made on first use, so code that ignores it pays nothing."""

    def __init__(self, shape: Shape, stored: JsonObject, spares: Spares) -> None:
        self._shape = shape
        self._stored = stored
        self._spares = spares
        self._value = _UNREAD

    @property
    def value(self) -> Any:
        if self._value is _UNREAD:
            self._read()
        return self._value

    def _read(self) -> None:
        shape, stored = self._shape, self._stored
        known, spare = _known_part(shape, stored), self._spares.take(shape, stored)
        value, copies = _validated(shape, known, spare | _new_copies(shape, known, spare), load)
        reused = {name: watch for name, watch in copies.items() if name in spare}
        before = stored if _is_plain(shape) else _stored_form_around(shape, value, stored, reused)
        # A new copy cannot stand for the stored field if validation has coerced, filled in or dropped any of it.
        copies = {
            name: watch
            for name, watch in copies.items()
            if name in before and same(before[name], stored[name])
        }
        self._spares.keep(shape, stored, copies)
        self._before = before | {name: stored[name] for name in copies}
        self._reused, self._copies, self._type, self._value = reused.keys(), copies, type(value), value

    def replace(self, value: Any) -> None:
        _ = self.value  # Writes are measured from the state as it was read.
        self._value = value

    def writes(self) -> Patch:
        """What changed. Raises `InvalidInputError`, naming the path, if it cannot be stored or is not valid."""
        if self._value is _UNREAD:
            return []
        shape, stored = self._shape, self._stored
        copies = _untouched(self._value, self._copies) if type(self._value) is self._type else {}
        before, after = self._as_read(copies), _stored_form_around(shape, self._value, stored, copies)
        patch = diff(before, after)
        if patch and (checked := _checked(shape, after, copies, Shape.restore)) != after:
            patch = diff(before, checked)  # Validation coerced, sorted or filled in some of it.
        if patch and before != stored:
            # Reading did the same to the stored state, so the patch's paths may not be the stored ones.
            return diff(stored, apply_beneath(stored, before, patch))
        return patch

    def _as_read(self, untouched: Copies) -> JsonObject:
        """The stored form of the state as the caller got it.

        If a reused copy has changed, the state's own validator may have done that, and it is not the caller's write.
        """
        changed = self._reused - untouched.keys()
        if not changed or not runs_code_on_whole(self._shape):
            return self._before
        form = _stored_form(self._shape, load(self._shape, self._stored))
        return self._before | {name: form[name] for name in changed if name in form}
