"""The JSON in which the inspector and the command line report what they read."""

from dataclasses import fields, is_dataclass
from datetime import date
from decimal import Decimal
from typing import Any

from pydantic.alias_generators import to_camel

from helix_dbos.errors import HelixError
from helix_dbos.messages import Message, part_to_json
from helix_dbos.values.dollars import plain

# A session's context is the server's own. The rest is bulk, or means something only to a provider.
_WITHHELD_FIELDS = ("context", "result_schema", "edit_schema")
_WITHHELD_OF_PARTS = ("data", "provider")


def record(value: object) -> Any:
    """A result class as JSON with camelCase keys. The app's own JSON inside it is left as it is."""
    match value:
        case list():
            return [record(item) for item in value]
        case date():
            return value.isoformat()
        case Decimal():
            return plain(value)
        case HelixError():
            return value.detail
    if not is_dataclass(value):
        return value
    shown = (field.name for field in fields(value) if field.name not in _WITHHELD_FIELDS)
    body = {to_camel(name): record(getattr(value, name)) for name in shown}
    if isinstance(value, Message):
        parts = map(part_to_json, value.parts)
        body["parts"] = [{key: part[key] for key in part if key not in _WITHHELD_OF_PARTS} for part in parts]
    return body
