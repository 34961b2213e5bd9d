"""The shops that the desk serves. A real app would read them from a table of its own."""

import os
from dataclasses import dataclass

from desk_model import scripted

from helix_dbos import Price
from helix_dbos.models import Model


@dataclass(frozen=True, kw_only=True)
class Tenant:
    model: Model | str
    monthly_usd: float
    managers: set[str]
    staff: set[str]


TENANTS = {
    "acme": Tenant(
        model=os.getenv("HELIX_MODEL") or scripted("large"),
        monthly_usd=50,
        managers={"mia"},
        staff={"mia", "bo"},
    ),
    "globex": Tenant(
        model=os.getenv("HELIX_MODEL") or scripted("small"),
        monthly_usd=0.003,  # Two scripted replies, so that the demo runs out.
        managers={"bo"},
        staff={"bo"},
    ),
}
# Dollars a million tokens. Providers' models need no entry.
PRICES = {"large": Price(input=3, output=15), "small": Price(input=1, output=5)}
