"""A `Helix`'s options, checked once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import StoreLimits, check_count, check_seconds
from helix_dbos.models.prices import Prices
from helix_dbos.store.location import check_schema
from helix_dbos.store.login import Login
from helix_dbos.store.pools import PoolSizes

_DEFAULT_RESULT_BYTES = 1024 * 1024


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `Helix` for what each one means."""

    login: Login
    schema: str
    limits: StoreLimits
    max_result_bytes: int | None
    deps: Any = field(repr=False)
    session_factory: Callable[[], Any] | None
    worker: bool
    max_concurrent_runs: int
    max_parallel_calls: int | None
    max_depth: int
    pool_size: int
    database_timeout: float
    failover_after: float
    hung_after: float
    drain_timeout: float
    retention: timedelta | None
    trace_content: bool
    prices: Prices
    connection_limit: int | None = None
    """The role's or the database's. It is read as `Helix` opens."""

    def __post_init__(self) -> None:
        check_schema(self.schema)
        if not isinstance(self.limits, StoreLimits):
            raise InvalidInputError("limits must be a StoreLimits.")
        for name in ("max_concurrent_runs", "max_depth", "pool_size"):
            check_count(getattr(self, name), name)
        if self.max_parallel_calls is not None:
            check_count(self.max_parallel_calls, "max_parallel_calls")
        for name in ("database_timeout", "failover_after", "hung_after"):
            check_seconds(getattr(self, name) or 0, name)
        if self.drain_timeout is None:
            raise InvalidInputError("drain_timeout must be a number of seconds. 0 hands runs over at once.")
        check_seconds(self.drain_timeout, "drain_timeout", zero=True)
        if not (self.session_factory is None or callable(self.session_factory)):
            raise InvalidInputError("session_factory must make sessions, as an async_sessionmaker does.")
        if not (
            self.retention is None
            or (isinstance(self.retention, timedelta) and self.retention >= timedelta())
        ):
            raise InvalidInputError("retention must be a timedelta that is not negative, or None.")
        if self.max_result_bytes is not None:
            check_count(self.max_result_bytes, "max_result_bytes")
            if self.max_result_bytes > (self.limits.max_state_bytes or self.max_result_bytes):
                raise InvalidInputError(
                    f"max_result_bytes ({self.max_result_bytes}) is over max_state_bytes "
                    f"({self.limits.max_state_bytes}), so such a result could never be stored. Lower it."
                )

    @property
    def pools(self) -> PoolSizes:
        return PoolSizes.of(self.pool_size, self.connection_limit)

    @property
    def result_limit(self) -> int:
        """The largest answer accepted."""
        return self.max_result_bytes or min(
            _DEFAULT_RESULT_BYTES, self.limits.max_state_bytes or _DEFAULT_RESULT_BYTES
        )
