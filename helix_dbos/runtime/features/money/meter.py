"""Watching each request to a model, to price it and to make its bill."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from functools import partial

from helix_dbos.history import BYTES_PER_TOKEN
from helix_dbos.limits import Usage
from helix_dbos.models import Model, ModelReply, ModelRequest
from helix_dbos.models.prices import Prices
from helix_dbos.models.protocol import ANSWERED_BY, CallDelta, Delta, ModelEvent
from helix_dbos.runtime.features.money import estimates
from helix_dbos.runtime.features.money.budgets import Allowance
from helix_dbos.session.effects.ledger import Bill
from helix_dbos.session.ids import new_id
from helix_dbos.values.json import clean_text

_LONGEST_NAME = 200


@dataclass(kw_only=True)
class Meter:
    """`record` gets each bill, and whether its request gave a reply."""

    agent: str
    prices: Prices
    record: Callable[[Bill, bool], None]
    allowance: Allowance | None = None

    def wrap(self, model: Model) -> Model:
        return _Metered(self, model)


@dataclass(slots=True)
class _Seen:
    """What has come of one request so far."""

    model: str
    usage: Usage | None = None
    characters: int = 0
    replied: bool = False
    failed: bool = False


@dataclass(slots=True)
class _Metered:
    meter: Meter
    model: Model

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelEvent]:
        request_id, seen = (
            new_id(),
            _Seen(_name(getattr(self.model, "name", None) or type(self.model).__name__)),
        )
        bill = partial(self._bill, request_id, request)
        if (allowance := self.meter.allowance) is not None:
            await allowance.reserve(request_id, seen.model, request, lambda: bill(replace(seen, failed=True)))
        events = None
        try:
            events = self.model.stream(request)
            async for event in events:
                if isinstance(event, Delta | CallDelta):
                    seen.characters += len(event.text)
                    yield event
                else:
                    yield self._priced(event, seen)
        except Exception:
            seen.failed = True
            raise
        finally:
            bill(seen)
            if close := getattr(events, "aclose", None):
                await close()

    def _priced(self, event: Usage | ModelReply, seen: _Seen) -> Usage | ModelReply:
        if isinstance(event, Usage):
            seen.usage = self.meter.prices.priced(seen.model, event)
            return seen.usage
        if event.provider and (answered_by := event.provider.get(ANSWERED_BY)):
            seen.model = _name(answered_by)
        seen.usage, seen.replied = self.meter.prices.priced(seen.model, event.usage), True
        return event if seen.usage is event.usage else replace(event, usage=seen.usage)

    def _bill(self, request_id: str, request: ModelRequest, seen: _Seen) -> None:
        meter, usage, allowance = self.meter, seen.usage, self.meter.allowance
        if estimated := _is_unreported(seen):
            guess = estimates.of_cut_request(request, usage, seen.characters // BYTES_PER_TOKEN)
            usage = meter.prices.priced(seen.model, guess)
        elif allowance and usage and seen.replied:
            allowance.learn(seen.model, request, usage)
        if usage or allowance:
            bill = Bill(
                request_id=request_id,
                agent=meter.agent,
                model=seen.model,
                usage=usage,
                estimated=estimated,
                reserved=allowance is not None,
            )
            meter.record(bill, seen.replied)


def _is_unreported(seen: _Seen) -> bool:
    """Whether the provider has billed more than it said. One that fails before it has sent anything bills nothing."""
    if seen.replied:  # Some of the servers that stand in for a provider report no usage at all.
        return ":" in seen.model and not (seen.usage and (seen.usage.total_tokens or seen.usage.cost))
    if seen.usage is None:
        return seen.characters > 0 or not seen.failed
    # Some providers begin with the input's count and one token of output, and give the rest only at the end.
    return not seen.usage.input_tokens or (seen.characters > 0 and seen.usage.output_tokens <= 1)


def _name(given: object) -> str:
    return clean_text(str(given)).replace("\0", "")[:_LONGEST_NAME]
