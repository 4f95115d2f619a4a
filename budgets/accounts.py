"""How a request draws on the accounts that runs share through their store."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal, NamedTuple

from haltwise.budgets.config import Account
from haltwise.budgets.config import Period as Period
from haltwise.budgets.money import to_atto

Unit = Literal["cost", "tokens", "calls"]
"""A cost is counted in attodollars. The keys with `scope="store"` are accounts of one call."""


@dataclass(frozen=True, slots=True)
class AccountInfo:
    """An account in a listing, in its present period. A ceiling is the one last reserved under.

    Attributes:
        cost: Dollars spent, with the reservations that are open. None if it counts none.
        tokens: Likewise.
        renews: None if it never does.
    """

    name: str
    per: Period | None
    cost: Decimal | None
    cost_limit: Decimal | None
    tokens: int | None
    token_limit: int | None
    renews: datetime | None


class Draw(NamedTuple):
    """What one reservation takes of one balance: `fixed`, and `rate` for each output token.

    A balance is known by its `name`, `per` and `unit`.
    """

    name: str
    per: Period | None
    unit: Unit
    limit: int
    fixed: int
    rate: int


class Caps(NamedTuple):
    """The output caps of a request: the lowest worth sending, or waiting for, and the highest."""

    least: int
    usual: int
    most: int


class Balance(NamedTuple):
    """One balance, in its present period.

    Attributes:
        used: All that is settled or reserved.
        in_flight: How many of its reservations are open, and are held by a process that lives.
        renews: In seconds since the epoch, or 0 for never.
    """

    used: int
    in_flight: int
    renews: int


class Grant(NamedTuple):
    """A store's answer to a reservation.

    Attributes:
        cap: The output tokens that it has reserved for. None if it has reserved nothing.
        tightest: The draw that refused it or kept it below `Caps.most`, by its place.
        left: What that balance had left.
        renews: When that balance does.
        wait: It was refused, and the requests in flight may yet make room.
    """

    cap: int | None
    tightest: int | None = None
    left: int = 0
    renews: datetime | None = None
    wait: bool = False


def grant(draws: Sequence[Draw], balances: Sequence[Balance], caps: Caps) -> Grant:
    """The one rule of every store. As a run's own ledger does, it leaves room for others."""
    found = Grant(caps.most)
    for at, (draw, balance) in enumerate(zip(draws, balances, strict=True)):
        left = draw.limit - balance.used
        if left >= draw.fixed and not draw.rate:
            continue
        room = (left - draw.fixed) // (draw.rate or 1)
        share = room // (4 + 2 * balance.in_flight)
        if share >= caps.most:
            continue
        known = (at, max(left, 0), renewal_date(balance.renews))
        if room >= caps.usual:
            cap = max(caps.usual, share)
        elif balance.in_flight:
            found = Grant(None, *known, wait=True)
            continue
        elif room >= caps.least:
            cap = room
        else:
            return Grant(None, *known)
        if found.cap is not None and cap < found.cap:
            found = Grant(cap, *known)
    return found


def renewal_date(seconds: int) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds else None


def draws_on(
    accounts: Sequence[Account], input_tokens: int, cost: tuple[int, int] | None
) -> list[Draw]:
    """`cost` is a fixed part and a rate. Of two ceilings on one balance, the lower holds."""
    draws = []
    for each in accounts:
        if each.tokens is not None:
            draws.append(Draw(each.name, each.per, "tokens", each.tokens, input_tokens, 1))
        if each.cost is not None:
            limit = to_atto(each.cost)
            # Unknown prices are refused before a run starts; here one affords nothing.
            draws.append(Draw(each.name, each.per, "cost", limit, *(cost or (limit + 1, 0))))
    if len(accounts) == 1:
        return draws
    highest_first = sorted(draws, key=lambda draw: -draw.limit)
    return list({draw[:3]: draw for draw in highest_first}.values())
