"""One way to describe, check and convert JSON, whether it was declared as a type or as a JSON Schema."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, partial
from typing import Any, Literal

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from helix_dbos.errors import InvalidInputError, describe
from helix_dbos.values.json import Json, JsonObject, dumps, explain, loads, to_json_value

_NEGATING_KEYWORDS = frozenset({"not", "oneOf", "if", "contains"})
"""The keywords that can refuse a value because a part of their schema accepted it."""
_MOST_ENCODINGS = 4
"""How deep JSON text may lie within JSON text."""


class _Untitled(GenerateJsonSchema):
    """Leaves out the titles made from field names: they cost tokens and tell a model nothing."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Shape:
    """The form of some JSON. `what` names it in errors."""

    def __init__(self, declared: Any, what: str) -> None:
        self.declared = declared
        self.what = what
        if isinstance(declared, BaseModel) or is_dataclass(type(declared)):
            raise InvalidInputError(f"{what} must be given as a class, not as an instance of one.")
        try:
            self._adapter = None if isinstance(declared, dict) else TypeAdapter[Any](declared)
        except (PydanticUserError, TypeError, NameError) as error:
            raise InvalidInputError(f"{what} cannot be stored as JSON. {why_not_json(error)}") from error

    @cached_property
    def schema(self) -> JsonObject:
        """The JSON Schema. Raises `InvalidInputError` for a type that has none."""
        if self._adapter is None:
            return dict(self.declared)
        try:
            schema = self._adapter.json_schema(schema_generator=_Untitled)
        except PydanticUserError as error:
            raise InvalidInputError(f"{self.what} has no JSON Schema. {why_not_json(error)}") from error
        if "$ref" in schema:  # A recursive model. Providers want the object itself at the top.
            schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
        return schema

    @property
    def core_schema(self) -> Any:
        """The schema that pydantic validates with. For a shape declared as a JSON Schema, it accepts anything."""
        return self._adapter.core_schema if self._adapter else {"type": "any"}

    def check_declaration(self) -> None:
        """Refuse, now and not at first use, a type that has no JSON Schema or a schema that is not valid."""
        from jsonschema import Draft202012Validator, SchemaError, validators

        try:
            kind: Any = validators.validator_for(self.schema, Draft202012Validator)
            kind.check_schema(self.schema, format_checker=None)  # Its patterns need not be Python's.
        except SchemaError as error:
            raise InvalidInputError(
                f"{self.what} is not a valid JSON Schema: {error.message[:300]}"
            ) from error

    def load(self, value: Json) -> Any:
        """Check JSON that follows the schema, and return it as a fresh Python value. Errors name each field."""
        return self._validate(value)

    def decoded(self, value: Json) -> Json:
        """Decode the parts that a model wrote as JSON text, if the value fits only then. Never raises."""
        if not _holds_json_text(value) or self._fits(value):
            return value
        with suppress(InvalidInputError):
            attempt = value
            for _ in range(_MOST_ENCODINGS):
                paths = set(_mistyped_texts(self._problems(attempt, list)))
                attempt = to_json_value(_decoded_at(attempt, paths, ()), self.what)
                if self._fits(attempt):
                    return attempt
        return value

    def _fits(self, value: Json) -> bool:
        try:
            self.load(value)
        except InvalidInputError:
            return False
        return True

    def dump(self, value: object, name: str) -> Json:
        """The inverse of `load`. `name` is the root of the path that an error gives."""
        return to_json_value(value, name, self._adapter, by_alias=True)

    def store(self, value: object, name: str, *, exclude: set[str] | None = None) -> Json:
        """Convert a value to JSON under its field names. Aliases may differ between reading and writing."""
        return to_json_value(value, name, self._adapter, by_alias=False, exclude=exclude)

    def restore(self, value: Json, *, aliases: bool = False, extra: Literal["ignore"] | None = None) -> Any:
        """The inverse of `store`. With `aliases`, a field may also be given as the schema has it."""
        return self._validate(value, by_name=True, by_alias=aliases, extra=extra)

    def _validate(self, value: Json, **naming: Any) -> Any:
        if self._adapter is None:
            self._check_schema(value)
            return value
        try:
            return self._adapter.validate_json(dumps(value), **naming)
        except ValidationError as error:
            raise InvalidInputError(f"{self.what} is not valid: {explain(error)}") from error
        except Exception as error:  # A validator of the user's raised something other than ValueError.
            raise InvalidInputError(f"{self.what} is not valid: {describe(error)}") from error

    def _check_schema(self, value: Json) -> None:
        from jsonschema.exceptions import best_match

        if (problem := self._problems(value, best_match)) is not None:
            where = ".".join(map(str, problem.absolute_path)) or "value"
            raise InvalidInputError(f"{self.what} is not valid: {where}: {problem.message[:300]}")

    def _problems(self, value: Json, collect: Callable[[Iterator[Any]], Any]) -> Any:
        """What `collect` makes of the ways in which a value breaks the JSON Schema."""
        from jsonschema import Draft202012Validator, validators
        from referencing import Registry

        def check(kind: Any) -> Any:
            # An empty registry keeps a `$ref` from ever being fetched.
            return collect(kind(self.schema, registry=Registry()).iter_errors(value))

        try:
            kind = validators.validator_for(self.schema, Draft202012Validator)
            try:
                return check(kind)
            except re.error:
                return check(_sparing_foreign_patterns(kind))
        except Exception as error:
            raise InvalidInputError(f"{self.what} has an unusable schema: {describe(error)}") from error


def why_not_json(error: Exception) -> str:
    """Say why pydantic refused a type. Its own advice is for the author of a model, and would mislead here."""
    said = str(error).partition("\n")[0]
    match getattr(error, "code", None):
        case "schema-for-unknown-type" | "invalid-for-json-schema":
            named = re.search(r"<class '(?:[^']*\.)?(\w+)'>", said)
            return (
                f"{named[1] if named else 'Its type'} has no JSON form. Use text, numbers, lists, dicts, "
                "enums, dataclasses or pydantic models."
            )
        case "typed-dict-version":
            return "Before Python 3.12, import TypedDict from typing_extensions."
    return said.rstrip(".") + "."


def _holds_json_text(value: Json) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_json_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and _decode(value) is not value


def _decode(text: str) -> Json:
    try:
        return loads(text)
    except ValueError:
        return text


def _mistyped_texts(problems: Iterable[Any]) -> Iterator[tuple[str | int, ...]]:
    """The paths at which there is text, and the schema or one of its alternatives wants something else."""
    for problem in problems:
        if problem.validator == "type" and isinstance(problem.instance, str):
            yield tuple(problem.absolute_path)
        yield from _mistyped_texts(problem.context)


def _decoded_at(value: Json, paths: set[tuple[str | int, ...]], path: tuple[str | int, ...]) -> Json:
    if isinstance(value, dict):
        return {key: _decoded_at(item, paths, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_decoded_at(item, paths, (*path, index)) for index, item in enumerate(value)]
    return _decode(value) if path in paths else value


def _sparing_foreign_patterns(kind: Any) -> Any:
    """A validator class, for one use, that refuses nothing on account of a pattern that `re` cannot compile.

    JSON Schema's patterns are ECMA-262's. Those that Python lacks are left to whoever owns the schema.
    """
    from jsonschema import validators

    skipped = 0

    def apply(keyword: str, *arguments: Any) -> Iterator[Any]:
        nonlocal skipped
        before = skipped
        try:
            errors = list(kind.VALIDATORS[keyword](*arguments) or ())
        except re.error:
            skipped += 1
            return
        if skipped == before or keyword not in _NEGATING_KEYWORDS:
            yield from errors

    extend: Any = validators.extend
    return extend(kind, {keyword: partial(apply, keyword) for keyword in kind.VALIDATORS})
