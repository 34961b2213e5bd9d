"""Turning Python values into JSON values that Postgres, providers and browsers all accept."""

import io
import math
import re
import sys
import unicodedata
from collections.abc import AsyncIterator, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import pydantic_core
from pydantic import TypeAdapter, ValidationError

from helix_dbos.errors import InvalidInputError, describe

Json: TypeAlias = Any
"""`None`, a bool, a finite number, text, or a list or text-keyed dict of those."""
JsonObject: TypeAlias = dict[str, Any]
_Path: TypeAlias = tuple[str | int, ...]

MAX_DEPTH = 100
MAX_ID_BYTES = 256
_MAX_INTEGER = 10**4299  # Longer integers are refused by JSON parsers, Python's included.
_SURROGATE = re.compile("[\ud800-\udfff]")
_ANY: TypeAdapter[Any] = TypeAdapter(Any)


def dumps(value: Json) -> bytes:
    """Encode a JSON value as compact UTF-8 on one line, keeping key order."""
    return pydantic_core.to_json(value)


def loads(text: str | bytes) -> Json:
    """Decode JSON that this library wrote. Raises `ValueError` if it is malformed."""
    return pydantic_core.from_json(text, allow_inf_nan=False, cache_strings="keys")


def clean_text(text: str) -> str:
    """Join surrogate pairs, and replace lone surrogates with U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def check_id(value: object, what: str) -> str:
    """Return an id as it is stored: 1 to 256 bytes of text, not blank, without control characters."""
    if not isinstance(value, str):
        raise InvalidInputError(f"{what} must be text, not {type(value).__name__}.")
    text = clean_text(value)
    if not text.strip():
        raise InvalidInputError(f"{what} must not be blank.")
    if (size := len(text.encode())) > MAX_ID_BYTES:
        raise InvalidInputError(f"{what} is {size} bytes long; the most is {MAX_ID_BYTES}.")
    if not text.isprintable() and any(unicodedata.category(char) == "Cc" for char in text):
        raise InvalidInputError(f"{what} must not contain control characters.")
    return text


def check_session_id(value: object) -> str:
    return check_id(value, "The session id")


def optional_id(value: object, what: str) -> str | None:
    return None if value is None else check_id(value, what)


def optional_object(value: object, what: str) -> JsonObject | None:
    return None if value is None else to_json_object(value, what)


def to_json_value(
    value: object,
    what: str,
    adapter: TypeAdapter[Any] | None = None,
    *,
    by_alias: bool | None = None,
    shown: bool = False,
    exclude: set[str] | None = None,
) -> Json:
    """Return a deep copy of `value` made of JSON values, converting as pydantic does.

    `what` names the value in the `InvalidInputError` raised for a part that has no JSON form.
    With an `adapter`, the JSON is meant to be read back as that type. A value that is only `shown`, and never
    read back, also goes through the serializers that are for JSON alone. The fields in `exclude` are left out.
    """
    if type(value) is str and adapter is None:
        return clean_text(value)
    typed = adapter is not None
    dump = partial(
        (adapter or _ANY).dump_python,
        value,
        by_alias=by_alias,
        round_trip=typed,
        warnings=False,
        exclude=exclude,
    )
    try:
        # Python mode first: JSON mode would drain an open file or a generator, and turn NaN into null.
        plain = dump(mode="python")
    except Exception:
        plain = value  # Too deep or circular. The walk below finds where.
    conversion = _Conversion(what, typed)
    holder = conversion.walk([plain], ())
    if conversion.deferred or shown:
        json_mode = []
        with suppress(Exception):  # Each leaf is then converted alone, which names the one at fault.
            json_mode = [dump(mode="json", fallback=_builtin_or_raise)]
        conversion.finish(json_mode)
        if json_mode and shown:
            return conversion.as_serialized(holder[0], plain, json_mode[0], (0,))
    return holder[0]


def to_json_object(value: object, what: str) -> JsonObject:
    """Like `to_json_value`, for a value that must be an object."""
    converted = to_json_value(value, what)
    if not isinstance(converted, dict):
        raise InvalidInputError(f"{what} must be a JSON object, not {type(value).__name__}.")
    return converted


def explain(error: ValidationError) -> str:
    """List a validation error's fields and reasons, without echoing the input."""
    problems = [
        f"{'.'.join(map(str, problem['loc'])) or 'value'}: {problem['msg']}"
        for problem in error.errors(include_url=False, include_input=False)[:10]
    ]
    return "; ".join(problems)


def _are_ordinary_numbers(items: list[Any]) -> bool:
    """Whether a list holds only finite numbers of ordinary size. It runs at C speed, for vectors and tables."""
    try:
        return set(map(type, items)) <= {int, float} and sum(map(abs, items)) < 1e308
    except OverflowError:
        return False


def _as_builtin(item: Any) -> Any:
    """The plain form of a value that tools often return and pydantic does not know. Others come back as is."""
    if _is_instance(item, "numpy", "generic") or _is_instance(item, "numpy", "ndarray"):
        plain = (item.astype(str) if item.dtype.kind in "Mm" else item).tolist()  # Times, not tick counts.
        return item if type(plain) is type(item) else plain
    if _is_instance(item, "sqlalchemy", "Row"):
        return _row(item._fields, list(item))
    if _is_instance(item, "asyncpg", "Record") or _is_instance(item, "sqlite3", "Row"):
        return _row(item.keys(), list(item))
    return list(item) if isinstance(item, KeysView | ValuesView | ItemsView) else item


def _row(names: Iterable[str], values: list[Any]) -> Any:
    columns = dict(zip(names, values, strict=False))
    return columns if len(columns) == len(values) else values  # Two columns may share a name.


def _is_instance(item: object, module: str, name: str) -> bool:
    """`isinstance` for another library's class, without importing it. If it is not imported, it has no instances."""
    return isinstance(item, getattr(sys.modules.get(module), name, ()))


def _builtin_or_raise(item: object) -> Any:
    if (plain := _as_builtin(item)) is item:
        raise TypeError(f"{type(item).__name__} has no JSON form")
    return plain


class _Conversion:
    """One walk over a value. Leaves that only pydantic can convert wait until the rest is known to be safe."""

    def __init__(self, what: str, typed: bool) -> None:
        self.what = what
        self.typed = typed
        self.deferred: list[tuple[Any, _Path, object]] = []

    def walk(self, container: Any, path: _Path) -> Any:
        if len(path) > MAX_DEPTH:
            raise InvalidInputError(f"{self.name(path[:6])} nests more than {MAX_DEPTH} levels deep.")
        copy: Any
        if isinstance(container, Mapping):
            copy = {self.key(key, path): item for key, item in container.items()}
            slots: Any = list(copy.items())
        else:
            copy = list(container)
            slots = () if len(copy) > 16 and _are_ordinary_numbers(copy) else enumerate(copy)
        for slot, item in slots:
            kind = type(item)
            if kind is str:
                if not item.isascii():
                    copy[slot] = clean_text(item)
            elif item is not None and kind is not bool and not (kind is int and abs(item) < _MAX_INTEGER):
                copy[slot] = self.convert(item, copy, (*path, slot))
        return copy

    def convert(self, item: object, parent: Any, path: _Path) -> Json:
        if isinstance(item, float):
            if math.isfinite(item):
                return float(item)
            return "NaN" if math.isnan(item) else "Infinity" if item > 0 else "-Infinity"
        if isinstance(item, Mapping | list | tuple):
            return self.walk(item, path)
        if type(item) is int:
            raise InvalidInputError(f"{self.name(path)} is an integer with too many digits to store.")
        if isinstance(item, Iterator | AsyncIterator | io.IOBase):
            raise self.refuse(path, "an open file or an iterator")
        if (plain := _as_builtin(item)) is not item:
            return plain if type(plain) in (bool, int) else self.convert(plain, parent, path)
        self.deferred.append((parent, path, item))
        return None

    def finish(self, json_mode: list[Json]) -> None:
        while self.deferred:
            parent, path, item = self.deferred.pop()
            converted = self.leaf(item, path, json_mode)
            if self.typed and hasattr(item, "get_secret_value") and converted == "*" * 10:
                raise InvalidInputError(
                    f"{self.name(path)} is a secret, which would be stored masked. Keep it in deps."
                )
            if isinstance(item, set | frozenset) and isinstance(converted, list):
                converted = sorted(converted, key=repr)  # A set's order must not look like a change.
            parent[path[-1]] = self.walk([converted], path[:-1])[0]

    def as_serialized(self, made: Json, plain: Any, serialized: Json, path: _Path) -> Json:
        """Apply to `made` what JSON-only serializers changed, as when they mask a field.

        `made` is the walk's result, `plain` is pydantic's dump in Python mode, and `serialized` its dump in JSON mode.
        """
        if made == serialized:
            return made
        plain = _as_builtin(plain)
        if isinstance(plain, Mapping) and isinstance(serialized, dict) and list(made) == list(serialized):
            pairs = zip(made, plain.values(), strict=True)
            return {
                key: self.as_serialized(made[key], item, serialized[key], (*path, key)) for key, item in pairs
            }
        if isinstance(plain, list | tuple) and isinstance(serialized, list) and len(made) == len(serialized):
            return [
                self.as_serialized(made[at], plain[at], serialized[at], (*path, at))
                for at in range(len(made))
            ]
        if isinstance(plain, set | frozenset) or (isinstance(plain, float) and not math.isfinite(plain)):
            return made
        return self.walk([serialized], path[:-1])[0]

    def leaf(self, item: object, path: _Path, json_mode: Json) -> Json:
        try:
            for slot in path:
                json_mode = json_mode[slot]
        except (LookupError, TypeError):
            try:
                return pydantic_core.to_jsonable_python(item, fallback=_builtin_or_raise)
            except Exception as error:
                reason = f" ({describe(error)})" if isinstance(item, bytes | set | frozenset) else ""
                raise self.refuse(path, f"a value of type {type(item).__name__}{reason}") from None
        return json_mode

    def key(self, key: object, path: _Path) -> str:
        if type(key) is str:
            return clean_text(key)
        try:
            return clean_text(next(iter(pydantic_core.to_jsonable_python({_as_builtin(key): None}))))
        except Exception:
            raise self.refuse(path, f"a key of type {type(key).__name__}") from None

    def refuse(self, path: _Path, found: str) -> InvalidInputError:
        return InvalidInputError(f"{self.name(path)} holds {found}, which cannot be stored as JSON.")

    def name(self, path: _Path) -> str:
        return self.what + "".join(f"[{slot}]" if isinstance(slot, int) else f".{slot}" for slot in path[1:])
