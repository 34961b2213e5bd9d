"""What a tool returns in order to wait for something outside."""

from dataclasses import dataclass
from datetime import timedelta

from helix_dbos.limits import check_seconds
from helix_dbos.values.json import check_id


@dataclass(frozen=True, slots=True)
class WaitFor:
    """Return this from a tool to pause the run until `helix.signal(key, payload)` is called.

    The payload becomes the call's result. If `timeout` (seconds or a `timedelta`) passes first, the call fails.
    """

    key: str
    timeout: float | timedelta | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", check_id(self.key, "A signal's key"))
        check_seconds(self._seconds, "The timeout of WaitFor")

    @property
    def _seconds(self) -> float | None:
        return self.timeout.total_seconds() if isinstance(self.timeout, timedelta) else self.timeout
