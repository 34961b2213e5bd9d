"""Validating a state's large fields apart from the rest of it.

`restore_field` validates one field alone. `restore_around` validates the other fields, and builds the state around
values that are already validated. The state's own validators run then, and see every field. The two give the same
result as validating the whole only for a field that `stands_alone`.

All of this reads pydantic's core schema of the type, and builds validators from its parts.
"""

from collections.abc import Mapping
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from helix_dbos.values.json import Json, JsonObject, dumps
from helix_dbos.values.shapes import Shape

_Schema = dict[str, Any]
_WITH_FIELDS = {"model": "model-fields", "dataclass": "dataclass-args"}
_OWN_FIELDS = ("model-fields", "dataclass-args", "typed-dict")


def stands_alone(shape: Shape, name: str) -> bool:
    """Whether a field is validated and serialized the same, whatever the other fields hold."""
    *wrappers, root = _layers(shape)
    if name == "__all__" or any("serialization" in layer for layer in (*wrappers, root)):
        return False  # To pydantic's `exclude`, that name means every field.
    if root["type"] == "dict":
        any_key = root.get("keys_schema", {"type": "any"}) in ({"type": "any"}, {"type": "str"})
        any_size = root.keys().isdisjoint(("min_length", "max_length"))
        return any_key and any_size and not runs_code_on_whole(shape)
    field = _fields(root).get(name)
    return field is not None and not _sees_siblings([field, shape.core_schema.get("definitions")])


def runs_code_on_whole(shape: Shape) -> bool:
    """Whether validating runs code of the user's that is given more than one field, and so could change any."""
    *wrappers, root = _layers(shape)
    validators = any(layer["type"] != "definitions" for layer in wrappers)
    parts = [*_fields(root).values(), shape.core_schema.get("definitions")]
    return validators or bool(root.get("post_init")) or _sees_siblings(parts)


def restore_field(shape: Shape, name: str, stored: Json) -> Any:
    """What `shape.restore` makes of a field that stands alone, before any code of the whole state sees it."""
    *wrappers, root = _layers(shape)
    if root["type"] == "dict":
        schema = root.get("values_schema", core_schema.any_schema())
    else:
        schema = _fields(root)[name]["schema"]
    return _validate(schema, [layer for layer in wrappers if layer["type"] == "definitions"], root, stored)


def restore_around(shape: Shape, stored: JsonObject, ready: Mapping[str, Any]) -> Any:
    """Like `shape.restore`, but the fields in `ready`, which must stand alone, get those very values."""
    *wrappers, root = _layers(shape)
    schema: Any
    if root["type"] == "dict":
        given = {name: value for name, value in stored.items() if name not in ready}
        schema = core_schema.no_info_after_validator_function(
            lambda rest: {name: ready[name] if name in ready else rest[name] for name in stored}, root
        )
    else:
        given = stored | dict.fromkeys(ready)
        schema = _with_ready_fields(root, ready)
    return _validate(schema, wrappers, root, given)


def _validate(schema: Any, wrappers: list[_Schema], root: _Schema, given: Json) -> Any:
    for layer in reversed(wrappers):
        schema = layer | {"schema": schema}
    validator = SchemaValidator(schema, root.get("config"))
    return validator.validate_json(dumps(given), by_name=True, by_alias=False)


def _layers(shape: Shape) -> list[Any]:
    """The type's schema, from the outside in: any definitions and after validators, and last the object."""
    layers = [shape.core_schema]
    while layers[-1]["type"] in ("definitions", "function-after"):
        layers.append(layers[-1]["schema"])
    return layers


def _fields(root: _Schema) -> dict[str, _Schema]:
    """The object's fields. It has none here if a before validator or an `__init__` must be given all the JSON."""
    if root["type"] == "typed-dict":
        return dict(root["fields"])
    if root["type"] not in _WITH_FIELDS or root.get("custom_init"):
        return {}
    if (inner := root["schema"])["type"] != _WITH_FIELDS[root["type"]]:
        return {}
    fields = inner["fields"]
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def _sees_siblings(schema: Any) -> bool:
    """Whether a function in it is given `info.data`, or the object that has the field."""
    if isinstance(schema, list | tuple):
        return any(map(_sees_siblings, schema))
    if not isinstance(schema, dict) or schema.get("type") in _OWN_FIELDS:
        return False
    if schema.get("type") == "with-info" or schema.get("is_field_serializer"):
        return True
    # A union's choices are keyed by the user's tags. Only in a schema do these two keys hold the user's data.
    data = ("default", "metadata") if isinstance(schema.get("type"), str) else ()
    return bool(schema.get("default_factory_takes_data")) or any(
        _sees_siblings(part) for key, part in schema.items() if key not in data
    )


def _with_ready_fields(root: _Schema, ready: Mapping[str, Any]) -> Any:
    fields = dict(_fields(root))
    for name, value in ready.items():
        fields[name] = fields[name] | {"schema": _always(value)}
    if root["type"] == "typed-dict":
        return root | {"fields": fields}
    # Given a class, pydantic-core would use the class's own validator. So the instance is made here.
    if root["type"] == "model":
        inner = root["schema"] | {"fields": fields}
        return core_schema.no_info_after_validator_function(lambda parts: _model(root, parts), inner)
    inner = root["schema"] | {"fields": list(fields.values())}
    return core_schema.no_info_after_validator_function(lambda parts: _dataclass(root, parts), inner)


def _always(value: Any) -> Any:
    # Not a `partial`: pydantic-core names a function that has no name by its repr, arguments and all.
    return core_schema.no_info_plain_validator_function(lambda _: value)


def _model(root: _Schema, validated: tuple[Any, Any, Any]) -> Any:
    model = object.__new__(root["cls"])
    parts = ("__dict__", "__pydantic_extra__", "__pydantic_fields_set__", "__pydantic_private__")
    model.__setstate__(dict(zip(parts, (*validated, None), strict=True)))
    if root.get("post_init"):
        model.model_post_init(None)
    return model


def _dataclass(root: _Schema, validated: tuple[Any, Any]) -> Any:
    instance = object.__new__(root["cls"])
    fields, init_only = validated
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    if root.get("post_init"):
        instance.__post_init__(*init_only or ())
    return instance
