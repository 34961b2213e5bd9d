"""Amounts of money. They are decimals from the moment that they are given."""

from contextlib import suppress
from decimal import Context, Decimal, InvalidOperation
from typing import TypeAlias

from helix_dbos.errors import InvalidInputError

Dollars: TypeAlias = Decimal | int | float | str

EXACT = Context(prec=60)
"""For arithmetic, since the app may have lowered the precision of the thread's own context."""
_MOST_DOLLARS = 10**15
_MOST_PLACES = 40


def to_dollars(value: object, what: str) -> Decimal:
    """Check an amount of dollars. A float counts as the digits that were typed, so 0.1 is ten cents exactly."""
    if isinstance(value, Dollars):
        with suppress(InvalidOperation):
            amount = Decimal(str(value))
            if 0 <= amount <= _MOST_DOLLARS and int(amount.as_tuple().exponent) >= -_MOST_PLACES:
                return amount
    raise InvalidInputError(
        f"{what} must be a number of dollars from 0 to 1e15, such as 12.5 or '12.50', not {str(value)[:50]!r}."
    )


def plain(amount: Decimal) -> str:
    """An amount with no exponent and no trailing zeros."""
    return f"{amount.normalize(EXACT):f}"
