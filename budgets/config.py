"""The ceilings that a user sets on a run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import Literal, get_args

from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import checks_keywords

DEFAULT_MAX_TURNS = 10

MAX_LOST_REQUESTS = 5
"""How many requests that a crash or a cancel cut off are sent again for one turn, in all of its
prompt's resumes. One more fails the run."""

SUMMARY_TURNS = 2
"""How often a summariser may reply before it has given a summary."""

INSTRUCTIONS_TIMEOUT = 30
"""Seconds that async instructions may take."""

DEFAULT_OUTPUT_CAP = 4096
"""The output that a request under a ceiling waits for room for, where the user has set no cap."""

MAX_OUTPUT_CAP = 128_000
"""The highest output cap that a budget gives a model whose own limit is not known."""

MIN_OUTPUT_CAP = 16
"""The lowest output cap that is sent. The Responses API rejects less."""


def require_count(name: str, value: object, least: int = 1, *, optional: bool = True) -> None:
    """Refuse anything but a whole number of at least `least` (or None, if `optional`)."""
    if value is None and optional:
        return
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        problem = f"{name} must be a whole number of at least {least}, not {value!r}."
        raise UsageError(problem).at(name)


def require_type(name: str, value: object, kind: type, *, optional: bool = True) -> None:
    if not ((value is None and optional) or isinstance(value, kind)):
        raise UsageError(f"{name} takes a {kind.__name__}, not {value!r:.80}.")


def require_amount(name: str, value: object, *, zero: bool = False, money: bool = False) -> None:
    """Refuse anything but None or a finite number above zero (or zero itself, if `zero`)."""
    if value is None:
        return
    if (
        not isinstance(value, int | float | Decimal)
        or isinstance(value, bool)
        or (isinstance(value, Decimal) and not money)
        or not math.isfinite(value)
        or value < 0
        or (value == 0 and not zero)
    ):
        kind = "number" if money else "number (int or float)"
        least = "of at least 0" if zero else "above 0"
        raise UsageError(f"{name} must be a finite {kind} {least}, not {value!r}.")


Period = Literal["hour", "day", "month"]
_MAX_NAME = 512


@checks_keywords
@dataclass(frozen=True, slots=True)
class Account:
    """A ceiling that every run which names it shares, in whichever process.

    Attributes:
        cost: US dollars.
        tokens: Input and output tokens together.
        per: It renews with each hour, day or month, in UTC. With None it never does.
    """

    name: str
    _: KW_ONLY
    cost: float | Decimal | None = None
    tokens: int | None = None
    per: Period | None = None

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME and name.isprintable()):
            raise UsageError(f"An account's name is 1 to {_MAX_NAME} printable characters.")
        require_amount(f"Account {name!r}: cost", self.cost, zero=True, money=True)
        require_count(f"Account {name!r}: tokens", self.tokens, 0)
        if self.cost is None and self.tokens is None:
            raise UsageError(f"Account {name!r} needs a ceiling: cost= in dollars, or tokens=.")
        if self.per not in (*get_args(Period), None):
            raise UsageError(
                f'Account {name!r}: per is "hour", "day", "month" or None, not {self.per!r}.'
            )


@checks_keywords
@dataclass(frozen=True, slots=True)
class BudgetConfig:
    """The ceilings on a run and everything under it. None means no ceiling.

    Attributes:
        cost_budget: US dollars.
        token_budget: Input and output tokens together.
        turn_budget: Model steps.
        tool_call_budget: Tool calls. A reply that asks for more than remain starts none.
        time_budget: Seconds, not counting time spent paused.
        repeat_budget: Repeats of an identical call with an identical result.
        accounts: Ceilings that other runs share. They need a store.
    """

    cost_budget: float | Decimal | None = None
    token_budget: int | None = None
    turn_budget: int | None = None
    tool_call_budget: int | None = None
    time_budget: float | None = None
    repeat_budget: int | None = None
    accounts: Sequence[Account] = ()

    def __post_init__(self) -> None:
        require_amount("cost_budget", self.cost_budget, zero=True, money=True)
        require_count("token_budget", self.token_budget, 0)
        require_count("turn_budget", self.turn_budget, 0)
        require_count("tool_call_budget", self.tool_call_budget, 0)
        require_amount("time_budget", self.time_budget)
        require_count("repeat_budget", self.repeat_budget)
        listed = self.accounts if isinstance(self.accounts, list | tuple) else [None]
        if not all(isinstance(each, Account) for each in listed):
            raise UsageError(f"accounts takes a list of Account(...), not {self.accounts!r}.")
        object.__setattr__(self, "accounts", tuple(listed))

    @property
    def is_priced(self) -> bool:
        """Whether it has a ceiling in dollars."""
        costs = [each.cost for each in self.accounts if each.cost is not None]
        return self.cost_budget is not None or bool(costs)

    @property
    def is_capped(self) -> bool:
        """Whether it has a ceiling in dollars or tokens."""
        return self.cost_budget is not None or self.token_budget is not None or bool(self.accounts)
