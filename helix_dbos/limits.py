"""Limits on sizes, tokens, concurrency and models, and the token counts that they apply to."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import TypeVar

from helix_dbos.errors import InvalidInputError
from helix_dbos.values.json import JsonObject

POSTGRES_MAX_JSONB_BYTES = 2**28 - 1
"""The most that Postgres holds in one `jsonb` value, and so the limit when `StoreLimits` sets none."""
_MAX_SECONDS = 1e9
_Item = TypeVar("_Item")


def check_count(value: object, name: str, *, minimum: int = 1) -> None:
    """Refuse anything but an integer of at least `minimum`."""
    if type(value) is not int or value < minimum:
        kind = "a positive integer" if minimum == 1 else f"an integer of at least {minimum}"
        raise InvalidInputError(f"{name} must be {kind}, not {value!r}.")


def check_seconds(value: object, name: str, *, zero: bool = False) -> None:
    """Refuse anything but `None` or a positive number of seconds that a date can be moved by."""
    if value is None or (zero and value == 0):
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= _MAX_SECONDS:
        raise InvalidInputError(f"{name} must be a positive number of seconds, at most 1e9, not {value!r}.")


def checked_list(value: Iterable[_Item], name: str) -> list[_Item]:
    """Refuse one item, or text, where several are wanted."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InvalidInputError(f"{name} must be a list, not {type(value).__name__}.")
    return list(value)


def _check_optional_counts(limits: object, *names: str) -> None:
    for name in names:
        if (value := getattr(limits, name)) is not None:
            check_count(value, f"{type(limits).__name__}.{name}")


@dataclass(frozen=True, slots=True)
class Usage:
    """Model requests and tokens. `cached_tokens` are the input tokens read from a provider's cache."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
        )

    def to_json(self) -> JsonObject:
        """The wire's form."""
        return {
            "requests": self.requests,
            "inputTokens": self.input_tokens,
            "outputTokens": self.output_tokens,
            "cachedTokens": self.cached_tokens,
        }

    @staticmethod
    def from_json(body: JsonObject | None) -> "Usage":
        """Read what `to_json` wrote."""
        if not body:
            return Usage()
        return Usage(
            int(body.get("requests", 0)),
            int(body.get("inputTokens", 0)),
            int(body.get("outputTokens", 0)),
            int(body.get("cachedTokens", 0)),
        )


@dataclass(frozen=True, kw_only=True)
class StoreLimits:
    """The largest writes accepted, in UTF-8 bytes of JSON. `None` leaves only Postgres's own cap."""

    max_state_bytes: int | None = None
    max_staged_write_bytes: int | None = None
    max_message_bytes: int | None = None

    def __post_init__(self) -> None:
        _check_optional_counts(self, *(limit.name for limit in fields(self)))


@dataclass(frozen=True, kw_only=True)
class UsageLimits:
    """The most that one run may use, its children included."""

    max_requests: int | None = None
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    max_total_tokens: int | None = None

    def __post_init__(self) -> None:
        _check_optional_counts(self, *(limit.name for limit in fields(self)))


@dataclass(frozen=True, kw_only=True)
class QueueLimits:
    """An agent's limits across all replicas: runs at once, and starts in any `period` seconds.

    `per_tenant` is how many runs one tenant may have at once or, among sessions with no tenant, one user.
    Sessions with neither count as one user's.
    """

    concurrency: int | None = None
    max_starts: int | None = None
    period: float = 60.0
    per_tenant: int | None = None

    def __post_init__(self) -> None:
        _check_optional_counts(self, "concurrency", "max_starts", "per_tenant")
        check_seconds(self.period or -1, "QueueLimits.period")


@dataclass(frozen=True, kw_only=True)
class ModelCapabilities:
    """The ways in which a model can be made to produce an agent's output.

    `recursive_schemas` is false for a model that cannot take a schema that refers to itself.
    """

    forced_tool_choice: bool = True
    native_output: bool = False
    recursive_schemas: bool = True
