"""An MCP tool's input schema, made acceptable to providers: one that they refuse fails the whole request."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from helix_dbos.errors import InvalidInputError
from helix_dbos.values.json import Json, JsonObject
from helix_dbos.values.shapes import Shape

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_THE_TOP = (*_COMBINATORS, "not", "enum", "const")


def mended(schema: Json) -> Json:
    """Put right the slips whose meaning is plain, such as no schema at all, or no `type` at its top."""
    if schema and not isinstance(schema, dict):
        return schema
    result = copy.deepcopy(schema or {})
    with suppress(AttributeError, TypeError):  # What cannot be walked is no schema, as `checked` will say.
        for part in _parts(result):
            _mend_part(part)
    return {"type": "object"} | result


def _mend_part(part: JsonObject) -> None:
    for keyword, value in list(part.items()):
        is_unset = value is None and keyword not in ("default", "const")
        if is_unset or (keyword == "properties" and value == []):  # PHP writes an empty object as a list.
            del part[keyword]
    for name, form in part.get("properties", {}).items():
        # Early drafts of JSON Schema put `required` on the property itself.
        is_marked = isinstance(form, dict) and isinstance(form.get("required"), bool)
        if is_marked and form.pop("required") and name not in part.get("required", ()):
            part.setdefault("required", []).append(name)


def checked(schema: Json, what: str) -> Shape:
    """Raise `InvalidInputError` unless this is a valid JSON Schema that refers to nothing outside itself."""
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise InvalidInputError(f"{what} is not a JSON Schema.")
    shape = Shape(schema, what)
    shape.check_declaration()
    for part in _parts(schema):
        if "$ref" in part and _target(schema, part["$ref"]) is None:
            raise InvalidInputError(f"{what} refers to {part['$ref']!r}, which it does not contain.")
    return shape


def for_providers(schema: JsonObject) -> tuple[JsonObject, JsonObject]:
    """Split a checked schema into one that providers accept, and the rules that must be told in words.

    Anthropic and OpenAI refuse alternatives at the top of a schema, and OpenAI an array without `items`.
    """
    shown = copy.deepcopy(schema)
    for part in list(_parts(shown)):
        kinds = part.get("type")
        if kinds == "array" or (isinstance(kinds, list) and "array" in kinds):
            part.setdefault("items", {})
    properties = _all_properties(shown)
    rules = {keyword: shown.pop(keyword) for keyword in _REFUSED_AT_THE_TOP if keyword in shown}
    return shown | {"properties": properties}, rules


def _all_properties(schema: JsonObject) -> JsonObject:
    """The schema's own properties, and those of its alternatives. One that differs among them may be any."""
    forms: dict[str, list[Json]] = {}
    branches = [schema]
    for branch in branches:
        for name, form in branch.get("properties", {}).items():
            if form not in forms.setdefault(name, []):
                forms[name].append(form)
        inner = [item for keyword in _COMBINATORS for item in branch.get(keyword, ())]
        if "$ref" in branch:
            inner.append(_target(schema, branch["$ref"]))
        branches += [item for item in inner if isinstance(item, dict) and item not in branches]
    merged = {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in forms.items()}
    own: JsonObject = schema.get("properties", {})
    return merged | own


def _dialect(schema: JsonObject) -> Any:
    return specification_with(schema.get("$schema", ""), default=DRAFT202012)


def _parts(schema: JsonObject) -> Iterator[JsonObject]:
    """A schema and every schema inside it."""
    dialect, waiting = _dialect(schema), [schema]
    while waiting:
        part = waiting.pop()
        yield part
        waiting += [inner for inner in dialect.subresources_of(part) if isinstance(inner, dict)]


def _target(schema: JsonObject, reference: str) -> Json:
    """What a `$ref` points to in its own schema, or `None`. Nothing is ever fetched."""
    resolver = Registry[Any]().resolver_with_root(_dialect(schema).create_resource(schema))
    try:
        return resolver.lookup(reference).contents
    except Unresolvable:
        return None
