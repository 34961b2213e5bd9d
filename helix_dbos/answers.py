"""A person's or a client's answer to a pending call."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from helix_dbos.errors import InvalidInputError, printable
from helix_dbos.values.json import Json, JsonObject, check_id, to_json_object, to_json_value

UNSET: Any = object()
"""Stands for an argument that was not given, where `None` is a value."""


@dataclass(frozen=True, slots=True)
class Answer:
    """An answer to a pending call. `value` is the result, the error's text, or the reason for a decision."""

    kind: Literal["approved", "denied", "result", "error", "timeout"]
    value: Json = None
    by: str | None = None
    at: datetime = field(default_factory=lambda: datetime.now(UTC))
    key: str | None = None
    """Identifies this answer, so that a replayed workflow's repeat is not taken for someone else's answer."""
    arguments: JsonObject | None = None
    """What an approval changes in the call's arguments."""

    @staticmethod
    def decision(
        approved: bool, *, reason: str | None = None, by: str | None = None, arguments: object = None
    ) -> "Answer":
        """Build an approval or a denial from a caller's arguments, and check them."""
        if not isinstance(reason, str | None):
            raise InvalidInputError("reason must be text.")
        decider = None if by is None else check_id(by, "by")
        if arguments is not None and not approved:
            raise InvalidInputError("arguments go with an approval, not with a denial.")
        edit = None if arguments is None else to_json_object(arguments, "arguments")
        return Answer(
            "approved" if approved else "denied", reason and printable(reason), decider, arguments=edit
        )

    @staticmethod
    def outcome(*, result: object = UNSET, error: str | None = None) -> "Answer":
        """Build a client tool's result or error from a caller's arguments, and check them."""
        if (result is UNSET) == (error is None):
            raise InvalidInputError("Give exactly one of result and error.")
        if error is None:
            return Answer("result", to_json_value(result, "result"))
        if not isinstance(error, str):
            raise InvalidInputError("error must be text.")
        return Answer("error", printable(error))

    def to_json(self) -> JsonObject:
        """The stored form."""
        body = {"kind": self.kind, "value": self.value, "by": self.by, "at": self.at.isoformat()}
        optional = {"key": self.key, "arguments": self.arguments}
        return body | {name: value for name, value in optional.items() if value}

    @staticmethod
    def from_json(body: JsonObject) -> "Answer":
        """Read what `to_json` wrote."""
        return Answer(
            body["kind"],
            body["value"],
            body["by"],
            datetime.fromisoformat(body["at"]),
            body.get("key"),
            body.get("arguments"),
        )
