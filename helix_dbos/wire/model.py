"""The base of the JSON bodies that the server writes and the client reads."""

from datetime import datetime
from typing import Annotated, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, WithJsonSchema
from pydantic.alias_generators import to_camel

_Value = TypeVar("_Value")

Omittable: TypeAlias = Annotated[_Value | None, Field(exclude_if=lambda value: value is None)]
"""A key that is left out when it has no value."""
Time: TypeAlias = Annotated[
    datetime, PlainSerializer(datetime.isoformat), WithJsonSchema({"type": "string", "format": "date-time"})
]
Count: TypeAlias = Annotated[int, Field(ge=0)]


class Body(BaseModel):
    """An object with camelCase keys. A reader ignores the keys that it does not know."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
    )
