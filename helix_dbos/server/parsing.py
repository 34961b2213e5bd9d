"""The base of the models that requests are read into, and the kinds of field that they share."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from helix_dbos.errors import InvalidInputError
from helix_dbos.values.json import MAX_ID_BYTES, JsonObject, check_id, to_json_object

_Model = TypeVar("_Model", bound=BaseModel)

FIELD = "<field>"
"""In the text of a validator's `ValueError`, this stands for the path of the field."""
HEADER = object()
"""Annotates a field that is read from the header named by its alias."""

_COUNT = re.compile(r"[0-9]{1,18}")
_EXPECTED = {
    "string_type": "text",
    "bool_type": "true or false",
    "list_type": "a list",
    "model_type": "an object",
}


class Received(BaseModel):
    """An object that a caller sent, with camelCase keys. Nothing is coerced, and unknown keys are ignored."""

    model_config = ConfigDict(frozen=True, strict=True, alias_generator=to_camel, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _missing_is_null(cls, given: object) -> object:
        """Treat a missing key as null, so that its error is the field's own, which says what the value must be."""
        if not isinstance(given, dict):
            return given
        return {field.alias: None for field in cls.model_fields.values() if field.is_required()} | given


class RequestModel(Received):
    """All that a route reads of a request.

    A field comes from a header if it is a `HEADER`, and from the path if the path names it. The rest are the
    body of a POST, or the query of a GET.
    """

    storable: ClassVar[bool] = True
    """Whether the whole body is made safe to store. If not, the route must check each value that it takes."""

    @classmethod
    def session_in(cls, values: JsonObject) -> str | None:
        """The id of the session that the request names. It is read first, so that a refusal can name it too."""
        return None


def parse(model: type[_Model], value: object, path: str = "") -> _Model:
    """Read what lies at `path` in a request, or raise `InvalidInputError` naming the first field at fault."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
    path += "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    if problem["type"] == "value_error":
        text = str(problem["ctx"]["error"])
    elif problem["type"] in _EXPECTED:
        text = f"{FIELD} must be {_EXPECTED[problem['type']]}."
    else:
        text = f"{FIELD} is not valid: {problem['msg']}."
    raise InvalidInputError(text.replace(FIELD, path.removeprefix(".")))


def refused_as(text: str) -> WrapValidator:
    """Annotates a field whose every fault is reported with this text."""

    def validate(value: object, inner: Callable[[object], object]) -> object:
        try:
            return inner(value)
        except ValidationError:
            raise ValueError(text) from None

    return WrapValidator(validate)


def checked_by(check: Callable[[Any, str], object]) -> BeforeValidator:
    """Annotates a field with a function of a value and its name, which may raise `InvalidInputError`."""

    def validate(value: object) -> object:
        try:
            return check(value, FIELD)
        except InvalidInputError as error:
            raise ValueError(error.message) from None

    return BeforeValidator(validate)


def check_count_text(text: str, name: str) -> int:
    """Return the whole number that a parameter or a header spells."""
    if not _COUNT.fullmatch(text):
        raise InvalidInputError(f"{name} must be a whole number, from 0 and of at most 18 digits.")
    return int(text)


def _check_flag_text(text: str, name: str) -> bool:
    if text not in ("true", "false"):
        raise InvalidInputError(f"{name} must be true or false.")
    return text == "true"


def _check_time_text(text: Any, name: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        time = None
    if time is None or time.utcoffset() is None:
        raise InvalidInputError(f"{name} must be an ISO 8601 time with a zone, such as 2030-01-31T09:00:00Z.")
    return time


def _check_object(value: object, name: str) -> JsonObject:
    return value if isinstance(value, dict) else to_json_object(value, name)


Id: TypeAlias = Annotated[
    str, checked_by(check_id), WithJsonSchema({"type": "string", "minLength": 1, "maxLength": MAX_ID_BYTES})
]
Object: TypeAlias = Annotated[JsonObject, checked_by(_check_object)]
CountText: TypeAlias = Annotated[
    int, checked_by(check_count_text), WithJsonSchema({"type": "integer", "minimum": 0})
]
TimeText: TypeAlias = Annotated[datetime, checked_by(_check_time_text)]
FlagText: TypeAlias = Annotated[bool, checked_by(_check_flag_text)]
FileForm: TypeAlias = Annotated[
    Literal["inline", "link"],
    refused_as(f"{FIELD} must be 'inline' or 'link'."),
    Field(description="Whether files and large results come whole, or as links to /file."),
]
