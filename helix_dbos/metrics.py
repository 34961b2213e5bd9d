"""OpenTelemetry metrics. Until the app has set up the SDK's meter provider, they cost nothing."""

import sys
from dataclasses import dataclass
from typing import Any, Literal

_BUCKET_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60)


def _provider() -> Any:
    # An app that has set a provider has imported these modules.
    """The app's meter provider, or `None` if it has not set up the SDK."""
    if (sdk := sys.modules.get("opentelemetry.sdk.metrics")) is None:
        return None
    provider = sys.modules["opentelemetry.metrics"].get_meter_provider()
    return provider if isinstance(provider, getattr(sdk, "MeterProvider", ())) else None


def collecting() -> bool:
    """Whether anything receives the metrics."""
    return _provider() is not None


@dataclass
class Metric:
    """One metric. Its instrument is created at first use, and again if the app changes its provider."""

    name: str
    kind: Literal["counter", "up_down_counter", "gauge", "histogram"]
    unit: str
    description: str
    _bound_provider: Any = None
    _record: Any = None

    def record(self, value: float, attributes: dict[str, str]) -> None:
        if (provider := _provider()) is None:
            return
        if provider is not self._bound_provider:
            create = getattr(provider.get_meter("helix_dbos"), f"create_{self.kind}")
            buckets = (
                {"explicit_bucket_boundaries_advisory": _BUCKET_SECONDS} if self.kind == "histogram" else {}
            )
            instrument = create(self.name, unit=self.unit, description=self.description, **buckets)
            self._record = getattr(instrument, {"gauge": "set", "histogram": "record"}.get(self.kind, "add"))
            self._bound_provider = provider
        self._record(value, attributes)


AGENT = "gen_ai.agent.name"

BACKLOG = Metric("helix.backlog.runs", "gauge", "{run}", "Runs that are queued.")
BACKLOG_AGE = Metric("helix.backlog.age", "gauge", "s", "The age of the oldest queued run.")
ACTIVE_RUNS = Metric("helix.runs.active", "up_down_counter", "{run}", "Runs that this process holds.")
ENDED_RUNS = Metric("helix.runs.ended", "counter", "{run}", "Runs that this process has ended.")
TAKEOVERS = Metric(
    "helix.runs.takeovers", "counter", "{run}", "Runs taken from a replica that died or froze."
)
POOL_WAIT = Metric("helix.pool.wait", "histogram", "s", "How long it took to get a database connection.")
UNKNOWN_OUTCOMES = Metric(
    "helix.outcomes.unknown",
    "counter",
    "{outcome}",
    "Tool calls and commits whose outcome could not be learned.",
)
FAILED_DELIVERIES = Metric("helix.results.failures", "counter", "{call}", "Calls of on_result that failed.")
