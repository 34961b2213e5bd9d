"""An MCP tool's input schema, made acceptable to providers: one that they refuse fails the whole request."""

import copy
import re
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
_REFUSED_AT_THE_TOP = (*_COMBINATORS, "$ref", "not", "enum", "const")
_PLAIN_KEY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
"""The names that Anthropic allows an argument."""
_LOCATION_KEYWORDS = ("$schema", "$id", "$anchor", "$defs", "definitions")
"""Keywords that say where a schema or its parts are, which is untrue once the parts have moved."""
_ANNOTATION_TYPES = {"title": str, "description": str, "format": str, "examples": list, "deprecated": bool}
"""Keywords that refuse no value, and the type that each must have."""


def mended(schema: Json) -> Json:
    """Put right the slips whose meaning is plain, such as no schema at all, or no `type` at its top."""
    if schema and not isinstance(schema, dict):
        return schema
    result = copy.deepcopy(schema or {})
    with suppress(AttributeError, TypeError):  # What cannot be walked is no schema, as `checked` will say.
        is_modern = _dialect(result) is DRAFT202012
        for part in _parts(result):
            _mend_part(part)
            if is_modern:
                _modernize(part)
    return {"type": "object"} | result


def _mend_part(part: JsonObject) -> None:
    for keyword, value in list(part.items()):
        is_unset = value is None and keyword not in ("default", "const")
        is_empty = keyword == "properties" and value == []  # PHP writes an empty object as a list.
        if is_unset or is_empty or not isinstance(value, _ANNOTATION_TYPES.get(keyword, object)):
            del part[keyword]
    if isinstance(part.get("required"), list):
        part["required"] = list(dict.fromkeys(part["required"]))
    for name, form in part.get("properties", {}).items():
        # Early drafts of JSON Schema put `required` on the property itself.
        is_marked = isinstance(form, dict) and isinstance(form.get("required"), bool)
        if is_marked and form.pop("required") and name not in part.get("required", ()):
            part.setdefault("required", []).append(name)


def _modernize(part: JsonObject) -> None:
    """Write tuples and exclusive bounds as draft 2020-12 does, the only draft that Anthropic accepts."""
    if isinstance(part.get("items"), list):
        if first := part.pop("items"):
            part["prefixItems"] = first
        if "additionalItems" in part:
            part["items"] = part.pop("additionalItems")
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(part.get(flag), bool) and part.pop(flag) and bound in part:
            part[flag] = part.pop(bound)


def checked(schema: Json, what: str) -> Shape:
    """Raise `InvalidInputError` unless this is a valid JSON Schema that refers to nothing outside itself."""
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise InvalidInputError(f"{what} is not a JSON Schema.")
    shape = Shape(schema, what)
    shape.check_declaration()
    for part in _parts(schema):
        if "$ref" in part and not isinstance(_target(schema, part["$ref"]), dict | bool):
            raise InvalidInputError(f"{what} refers to {part['$ref']!r}, which it does not contain.")
    return shape


def for_providers(schema: JsonObject) -> tuple[JsonObject, JsonObject]:
    """Split a checked schema into one that providers accept, and the rules that must be told in words.

    Anthropic and OpenAI refuse alternatives at the top of a schema, and OpenAI an array without `items`.
    """
    shown = copy.deepcopy(schema)
    parts = list(_parts(shown))
    definitions = _redirect_references(shown, parts)
    for part in parts:
        _modernize(part)
        for keyword in _LOCATION_KEYWORDS:
            part.pop(keyword, None)
        kinds = part.get("type")
        if kinds == "array" or (isinstance(kinds, list) and "array" in kinds):
            part.setdefault("items", {})
    if definitions:
        shown["$defs"] = copy.deepcopy(definitions)  # One of them may be the schema itself.
    shown["properties"] = _all_properties(shown)
    if "$ref" in shown and isinstance(target := _target(shown, shown.pop("$ref")), dict):
        shown = target | shown
    rules = {keyword: shown.pop(keyword) for keyword in _REFUSED_AT_THE_TOP if keyword in shown}
    return shown, rules | _take_odd_arguments(shown)


def _redirect_references(schema: JsonObject, parts: list[JsonObject]) -> JsonObject:
    """Point every `$ref` into `$defs`, the one place where all providers look. Return what belongs there."""
    referring = [part for part in parts if "$ref" in part]
    definitions: JsonObject = {}
    names: dict[str, str] = {}
    for reference in dict.fromkeys(part["$ref"] for part in referring):
        name = re.sub(r"[^A-Za-z0-9]+", "_", reference.rpartition("/")[2]).strip("_") or "root"
        while name in definitions:
            name += "_"
        names[reference], definitions[name] = name, _target(schema, reference)
    for part in referring:
        part["$ref"] = f"#/$defs/{names[part['$ref']]}"
    return definitions


def _take_odd_arguments(shown: JsonObject) -> JsonObject:
    """Move arguments such as `$top` out of a schema. Renaming them would hide them from approval rules."""
    properties, required = shown["properties"], shown.get("required", [])
    odd = {name: properties.pop(name) for name in list(properties) if not _PLAIN_KEY.fullmatch(name)}
    if not odd:
        return {}
    shown["additionalProperties"] = True
    shown["required"] = [name for name in required if name not in odd]
    return {"properties": odd, "required": [name for name in required if name in odd]}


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
    """A schema, and every schema that is inside it or that it refers to, once each."""
    dialect, waiting, seen = _dialect(schema), [schema], set()
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += dialect.subresources_of(part)
            if "$ref" in part:
                waiting.append(_target(schema, part["$ref"]))


def _target(schema: JsonObject, reference: str) -> Json:
    """What a `$ref` points to in its own schema, or `None`. Nothing is ever fetched."""
    resolver = Registry[Any]().resolver_with_root(_dialect(schema).create_resource(schema))
    try:
        return resolver.lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):  # The last two are for a path through a list or a text.
        return None
