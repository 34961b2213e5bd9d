"""Limits on sizes, tokens, concurrency and models, and the token counts that they apply to."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Literal, TypeVar

from helix_dbos.errors import InvalidInputError
from helix_dbos.values.dollars import EXACT, Dollars, plain, to_dollars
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
    """A count of model requests, with their tokens and their `cost` in dollars.

    `cost` is `None` if the price of any of the tokens is unknown. `input_tokens` includes `cached_tokens`, which
    were read from a provider's cache, and `cache_write_tokens`. `output_tokens` includes `reasoning_tokens`.
    `==` compares only the first four fields.
    """

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    # Release 0.1 had only the four counts above, and its programs compare usages.
    cache_write_tokens: int = field(default=0, compare=False)
    reasoning_tokens: int = field(default=0, compare=False)
    cost: Decimal | None = field(default=None, compare=False)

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
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self._cost_with(other),
        )

    def _cost_with(self, other: "Usage") -> Decimal | None:
        if self.cost is None:
            return None if self.total_tokens else other.cost
        if other.cost is None:
            return None if other.total_tokens else self.cost
        return EXACT.add(self.cost, other.cost)

    def to_json(self) -> JsonObject:
        """The wire's form. The cost is text, so that no reader takes it for a float."""
        body: JsonObject = {
            "requests": self.requests,
            "inputTokens": self.input_tokens,
            "outputTokens": self.output_tokens,
            "cachedTokens": self.cached_tokens,
        }
        if self.cache_write_tokens:
            body["cacheWriteTokens"] = self.cache_write_tokens
        if self.reasoning_tokens:
            body["reasoningTokens"] = self.reasoning_tokens
        if self.cost is not None:
            body["cost"] = plain(self.cost)
        return body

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
            int(body.get("cacheWriteTokens", 0)),
            int(body.get("reasoningTokens", 0)),
            None if body.get("cost") is None else to_dollars(body["cost"], "A usage's cost"),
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
    """The most that one run may use, its children included.

    A pause ends a run. With `per="turn"`, the limits apply to all the runs of a turn together.
    """

    max_requests: int | None = None
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    max_total_tokens: int | None = None
    max_cost: Dollars | None = None
    per: Literal["run", "turn"] = "run"

    def __post_init__(self) -> None:
        _check_optional_counts(
            self, "max_requests", "max_input_tokens", "max_output_tokens", "max_total_tokens"
        )
        if self.max_cost is not None:
            object.__setattr__(self, "max_cost", to_dollars(self.max_cost, "UsageLimits.max_cost"))
        if self.per not in ("run", "turn"):
            raise InvalidInputError(f"UsageLimits.per must be 'run' or 'turn', not {self.per!r}.")


@dataclass(frozen=True, kw_only=True)
class QueueLimits:
    """Limits on an agent's runs, across all replicas.

    Args:
        concurrency: How many runs may be in progress at once.
        max_starts: How many runs may start in any `period` seconds.
        per_tenant: How many runs one tenant may have at once. Sessions with no tenant are limited by user, and
            those with no user either count as one user's.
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
