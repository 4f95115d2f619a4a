"""Exact money: whole attodollars (10^-18) inside, `Decimal` dollars outside.

Integers keep sums exact whatever `decimal` context the application has set.
"""

from __future__ import annotations

from decimal import Decimal

_PLACES = 18


def to_atto(dollars: float | Decimal, per: int = 1) -> int:
    """`dollars / per` in attodollars, rounded up. A float counts as it is written."""
    numerator, denominator = Decimal(str(dollars)).as_integer_ratio()
    scaled: int = numerator * 10**_PLACES
    return -(-scaled // (denominator * per))


def to_dollars(atto: int) -> Decimal:
    whole, fraction = divmod(atto, 10**_PLACES)
    return Decimal(f"{whole}.{fraction:0{_PLACES}d}".rstrip("0"))
