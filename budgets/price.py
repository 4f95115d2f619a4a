"""What a model's tokens cost."""

from __future__ import annotations

from dataclasses import dataclass, field
from decimal import Decimal

from haltwise.budgets.config import require_amount, require_count
from haltwise.budgets.errors import UsageError
from haltwise.budgets.money import to_atto
from haltwise.budgets.usage import TokenUsage

_MILLION = 1_000_000


@dataclass(frozen=True, slots=True)
class Price:
    """A model's price, in US dollars per million tokens.

    Attributes:
        cached_input: Cache reads. Defaults to `input`.
        cache_write: Cache writes. Defaults to `input`, which the adapters raise to the
            provider's rate for writes.
        per_request: A flat fee, in dollars for each request.
        tiers: `(tokens, price)` pairs. A request with more input than `tokens` is billed
            wholly at that price.
    """

    input: float | Decimal
    output: float | Decimal
    cached_input: float | Decimal | None = None
    cache_write: float | Decimal | None = None
    per_request: float | Decimal = 0
    tiers: tuple[tuple[int, Price], ...] = ()
    _rates: tuple[int, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("input", "output", "cached_input", "cache_write", "per_request"):
            require_amount(f"Price.{name}", getattr(self, name), zero=True, money=True)
        for name in ("input", "output", "per_request"):
            if getattr(self, name) is None:
                raise UsageError(f"Price.{name} must be a finite number of at least 0, not None.")
        for start, _ in self.tiers:
            require_count("A price tier's start", start, 0, optional=False)
        given = (self.input, self.cached_input, self.cache_write, self.output)
        rates = [to_atto(self.input if rate is None else rate, _MILLION) for rate in given]
        object.__setattr__(self, "_rates", (*rates, to_atto(self.per_request)))
        object.__setattr__(self, "tiers", tuple(sorted(self.tiers, key=lambda tier: tier[0])))

    def charge(self, used: TokenUsage) -> int:
        """The cost of one request, in attodollars."""
        price = self
        for start, tier in self.tiers:
            if used.input_tokens > start:
                price = tier
        fresh, read, write, output, flat = price._rates
        uncached = max(0, used.input_tokens - used.cached_input_tokens - used.cache_write_tokens)
        return (
            flat
            + fresh * uncached
            + read * used.cached_input_tokens
            + write * used.cache_write_tokens
            + output * used.output_tokens
        )

    def worst(self, input_tokens: int) -> tuple[int, int]:
        """The most that up to `input_tokens` can cost, and then each output token (attodollars)."""
        fresh, read, write, output, flat = self._rates
        fixed = flat + max(fresh, read, write) * input_tokens
        for start, tier in self.tiers:
            if input_tokens > start:
                fresh, read, write, rate, flat = tier._rates
                fixed = max(fixed, flat + max(fresh, read, write) * input_tokens)
                output = max(output, rate)
        return fixed, output


def cost_of(used: TokenUsage, price: Price | None) -> int | None:
    """What a request cost in attodollars: as its provider says, or else at `price`, if known."""
    if used.cost is not None:
        return to_atto(used.cost)
    return price.charge(used) if price else None
