"""What a request costs: by the app's own prices, or else by the table that comes with genai-prices."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal, localcontext

from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import Usage
from helix_dbos.money import Price
from helix_dbos.values.dollars import EXACT


class Prices:
    """`given` is keyed by a model's `provider:name`, or by its name alone."""

    def __init__(self, given: Mapping[str, Price] | None) -> None:
        given = {} if given is None else given
        if not isinstance(given, Mapping) or not all(
            isinstance(name, str) and isinstance(price, Price) for name, price in given.items()
        ):
            raise InvalidInputError("prices must map each model's name to a Price(input=..., output=...).")
        self._given = dict(given)

    def priced(self, model: str, usage: Usage) -> Usage:
        """One request's usage with its cost. A cost that the model gave itself yields only to the app's price."""
        provider, _, name = model.partition(":")
        if price := self._given.get(model) or self._given.get(name):
            return replace(usage, cost=_cost_at(price, usage))
        if usage.cost is None and name:
            return replace(usage, cost=_listed_cost(provider, name, usage))
        return usage


def _cost_at(price: Price, usage: Usage) -> Decimal:
    fresh = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
    with localcontext(EXACT):
        cache = usage.cached_tokens * price.cache_read + usage.cache_write_tokens * price.cache_write
        return (fresh * price.input + cache + usage.output_tokens * price.output) / 1_000_000


def _listed_cost(provider: str, name: str, usage: Usage) -> Decimal | None:
    import genai_prices  # It takes half a second, which an app that names no provider need not pay.

    counts = genai_prices.Usage(
        input_tokens=max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens),
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        output_tokens=usage.output_tokens,
        output_reasoning_tokens=min(usage.reasoning_tokens, usage.output_tokens),
    )
    try:
        return genai_prices.calc_price(counts, name, provider_id=provider).total_price
    except (LookupError, ValueError):  # It knows no such model, or cannot price these counts.
        return None
