"""Money, time, usage and denials, as text or JSON. Money is never rounded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from decimal import Decimal
from typing import Any

from haltwise.budgets.config import Account
from haltwise.budgets.money import to_atto, to_dollars
from haltwise.budgets.usage import LedgerEntry, Usage


def dollars(amount: Decimal, *, cents: bool = False) -> str:
    """As "$1200.5", or with `cents` as "$1,200.50"."""
    if not cents:
        return f"${amount:f}"
    whole, _, fraction = f"{amount:,f}".partition(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"


def seconds(amount: float) -> str:
    return f"{amount * 1000:.0f} ms" if amount < 1 else f"{amount:,.2f} s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def run_usage(used: Usage) -> str:
    """What one run used."""
    about = "about " if used.estimated else ""
    cost = "cost unknown" if used.cost is None else about + dollars(used.cost)
    steps = [count(used.turns, "turn"), count(used.tool_calls, "tool call")]
    return " · ".join([*steps, about + _tokens(used), cost])


def total_usage(used: Usage) -> str:
    """What many runs used together."""
    about = "at most " if used.estimated else ""
    cost = "an unknown cost" if used.cost is None else dollars(used.cost)
    return f"{about}{cost} and {used.total_tokens:,} tokens in {count(used.requests, 'request')}"


def request(entry: LedgerEntry) -> str:
    """One request, and how it ended."""
    cost = "" if entry.cost is None else f", {dollars(entry.cost)}"
    notes = "".join(f" ({note})" for note in (entry.error, entry.estimated and "estimated") if note)
    return f"request {entry.model}: {_tokens(entry)}{cost}{notes}{_drawn_on(entry)}"


def bill(entry: LedgerEntry) -> str:
    """What one request was billed for."""
    cached = f" ({entry.cached_input_tokens:,} cached)" if entry.cached_input_tokens else ""
    tokens = f"{entry.input_tokens:,} in{cached}, {entry.output_tokens:,} out"
    cost = "" if entry.cost is None else f", {dollars(entry.cost, cents=True)}"
    estimate = " (an estimate)" if entry.estimated else ""
    return f"{entry.model}: {tokens}{cost}{estimate}{_drawn_on(entry)}"


def ceiling(account: Account) -> str:
    """As "$50.00 and 9,000 tokens per day"."""
    most = [] if account.cost is None else [dollars(Decimal(str(account.cost)), cents=True)]
    most += [] if account.tokens is None else [count(account.tokens, "token")]
    return f"{' and '.join(most)} {f'per {account.per}' if account.per else 'in all'}"


def denial(policy: str, argument: str) -> str:
    """What denied a call, as "needs on order_id" or "the guardrail in_hours"."""
    if policy == "guardrail":
        return f"the guardrail {argument}"
    return f"{policy} on {argument}" if argument else policy


@dataclass(slots=True)
class Sum:
    """A total of turns and requests. `atto` counts those whose price is known."""

    turns: int = 0
    requests: int = 0
    tokens: int = 0
    atto: int = 0
    unpriced: int = 0
    estimated: bool = False

    @classmethod
    def of(cls, entries: Iterable[LedgerEntry]) -> Sum:
        total = cls()
        for entry in entries:
            total.add(entry)
        return total

    def add_turn(self) -> None:
        self.turns += 1

    def add(self, entry: LedgerEntry) -> None:
        self.requests += 1
        self.tokens += entry.total_tokens
        self.atto += to_atto(entry.cost or 0)
        self.unpriced += entry.cost is None
        self.estimated |= entry.estimated

    @property
    def cost(self) -> str:
        known = dollars(to_dollars(self.atto), cents=True)
        if not self.unpriced:
            return self._about(known)
        return f"at least {known}" if self.atto else "no known price"

    @property
    def used(self) -> str:
        return self._about(f"{self.tokens:,}")

    def _about(self, figure: str) -> str:
        return f"about {figure}" if self.estimated else figure

    def __str__(self) -> str:
        return f"{self.used} tokens, {self.cost}"


def money_json(amount: Decimal | None) -> str | None:
    """A string, which stays exact, and never has an exponent."""
    return None if amount is None else f"{amount:f}"


def usage_json(used: Usage | LedgerEntry) -> dict[str, Any]:
    return asdict(used) | {"cost": money_json(used.cost)}


def _drawn_on(entry: LedgerEntry) -> str:
    return f", from {', '.join(map(repr, entry.accounts))}" if entry.accounts else ""


def _tokens(used: Usage | LedgerEntry) -> str:
    return f"{used.input_tokens:,} tokens in, {used.output_tokens:,} out"
