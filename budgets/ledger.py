"""The ledger: a tree of scopes, each with its limits and what has been spent under it.

Whatever a scope spends counts in every scope above it, so a child can have a tighter budget and
never a looser one. A request is reserved before it is sent and settled after. Hence, in each
scope, spent + reserved never passes the ceiling unless a provider bills more than it could.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from haltwise.budgets.config import MIN_OUTPUT_CAP, Account, BudgetConfig
from haltwise.budgets.display import dollars
from haltwise.budgets.errors import BudgetExceeded, LimitError, MaxTurnsExceeded
from haltwise.budgets.money import to_atto, to_dollars
from haltwise.budgets.price import Price
from haltwise.budgets.usage import LedgerEntry, TokenUsage, Usage

NO_BUDGET = BudgetConfig()
TIME_LIMITS = ("time_budget", "timeout")
_ACCOUNT = "account:"
"""What the name of a `Limit` begins with, if it is an account."""


class Limit(NamedTuple):
    """The limit called `name` in the scope `depth` levels above the one that asked."""

    depth: int
    name: str


class Quote(NamedTuple):
    """The output cap that a request may have: 0 if it is refused, None if it must wait."""

    cap: int | None
    limit: Limit | None = None
    """What lowered the cap, refused the request or makes it wait."""


@dataclass(slots=True)
class Charge:
    """A request's tokens, and its cost in attodollars: as reserved, or as billed."""

    path: tuple[str, ...]
    model: str
    at: float
    used: TokenUsage
    cost: int | None
    estimated: bool
    error: str | None = None
    accounts: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        return self.used.input_tokens + self.used.output_tokens

    def entry(self) -> LedgerEntry:
        used = self.used
        return LedgerEntry(
            self.path,
            self.model,
            self.at,
            used.input_tokens,
            used.output_tokens,
            used.cached_input_tokens,
            used.cache_write_tokens,
            None if self.cost is None else to_dollars(self.cost),
            self.estimated,
            self.error,
            used.reasoning_tokens,
            self.accounts,
        )


_NO_LIMITS: Any = SimpleNamespace(
    accounts=(),
    account_names=(),
    priced=False,
    capped=False,
    timed=False,
    counts_calls=False,
    counts_repeats=False,
)
"""What stands above an outermost scope."""


class Scope:
    """One run's, node's or swarm's account.

    Attributes:
        owner: Whoever stops when one of these limits is reached.
        chain: The scopes that spending here counts in, from this one up.
        capped: A token or cost ceiling applies here, so requests must reserve.
    """

    __slots__ = (
        *("parent", "owner", "chain", "budget", "max_turns", "timeout", "deadline"),
        *("accounts", "account_names", "priced", "capped", "timed", "counts_calls"),
        *("counts_repeats", "_most_turns", "_most_calls", "_cost_limit", "_repeats"),
        *("charges", "turns", "tool_calls", "tokens", "cost", "_inputs", "_cached", "_reasoning"),
        *("_estimates", "_unpriced", "_held_tokens", "_held_cost", "_in_flight"),
    )
    _repeats: dict[Hashable, dict[int, int]]

    def __init__(
        self,
        parent: Scope | None,
        owner: Any,
        now: float,
        max_turns: int | None = None,
        budget: BudgetConfig | None = None,
        timeout: float | None = None,
    ) -> None:
        self.parent = parent
        self.owner = owner
        self.turns = self.tool_calls = self.tokens = self.cost = 0
        self._inputs = self._cached = self._reasoning = self._estimates = 0
        self._held_tokens = self._held_cost = self._in_flight = 0
        self._unpriced, self._most_calls = False, math.inf
        self._cost_limit: int | None = None
        self.max_turns = max_turns
        self._most_turns = sys.maxsize if max_turns is None else max_turns
        self.timeout = timeout
        self.budget = budget = budget or NO_BUDGET
        self.charges: list[Charge] = []
        self.chain: tuple[Scope, ...] = (self, *parent.chain) if parent else (self,)
        above = parent or _NO_LIMITS
        self.accounts: tuple[Account, ...] = above.accounts
        self.account_names: tuple[str, ...] = above.account_names
        self.priced: bool = above.priced
        self.capped: bool = above.capped
        self.counts_calls: bool = above.counts_calls
        self.counts_repeats: bool = above.counts_repeats
        self.deadline = now + timeout if timeout else math.inf
        if budget is not NO_BUDGET:
            self._take_limits(budget, now)
        self.timed: bool = above.timed or self.deadline < math.inf

    def _take_limits(self, budget: BudgetConfig, now: float) -> None:
        self.deadline = min(self.deadline, now + (budget.time_budget or math.inf))
        if budget.cost_budget is not None:
            self._cost_limit = to_atto(budget.cost_budget)
        if budget.turn_budget is not None:
            self._most_turns = min(self._most_turns, budget.turn_budget)
        if budget.tool_call_budget is not None:
            self._most_calls, self.counts_calls = budget.tool_call_budget, True
        if budget.repeat_budget is not None:
            self._repeats, self.counts_repeats = {}, True
        self.accounts += (*budget.accounts,)
        self.account_names = (*{each.name: None for each in self.accounts},)
        self.capped |= budget.is_capped
        self.priced |= budget.is_capped and budget.is_priced

    def discard(self) -> None:
        del self.owner, self.chain

    def owner_of(self, account: str) -> Any:
        """That of the outermost scope which names the account."""
        named = (s for s in reversed(self.chain) if any(a.name == account for a in s.accounts))
        return next(named, self).owner

    def lacks(self, now: float, turns: int, tool_calls: int) -> Limit | None:
        """The outermost limit that this would pass: no scope inside that one may handle it."""
        found = None
        for scope in self.chain:
            if now >= scope.deadline:
                name = scope.time_limit
            elif turns and scope.turns >= scope._most_turns:
                spent = scope._most_turns == scope.budget.turn_budget
                name = "turn_budget" if spent else "max_turns"
            elif tool_calls and scope.tool_calls + tool_calls > scope._most_calls:
                name = "tool_call_budget"
            else:
                continue
            found = Limit(len(self.chain) - len(scope.chain), name)
        return found

    def spend(self, turns: int, tool_calls: int) -> None:
        for scope in self.chain:
            scope.turns += turns
            scope.tool_calls += tool_calls

    def lacks_repeats(self, calls: Mapping[Hashable, int]) -> Limit | None:
        """A result is known only afterwards, so each call is taken to repeat its commonest."""
        found = None
        for depth, scope in enumerate(self.chain):
            for call, times in calls.items() if scope.budget.repeat_budget is not None else ():
                seen = max(scope._repeats.get(call, {}).values(), default=0)
                if _passes(seen + times - 1, scope.budget.repeat_budget):
                    found = Limit(depth, "repeat_budget")
        return found

    def note_result(self, call: Hashable, result: Hashable) -> None:
        for scope in self.chain:
            if scope.budget.repeat_budget is not None:
                results = scope._repeats.setdefault(call, {})
                results[hash(result)] = results.get(hash(result), 0) + 1

    def quote(self, input_tokens: int, cap: int, price: Price | None, most: int = 0) -> Quote:
        """The cap is lowered only where nothing is in flight, whose settling might make room.

        Where there is plenty, it is raised towards `most`.
        """
        ceilings, quote = self._affordable(input_tokens, price), None
        for limit, scope, affordable in ceilings:
            if affordable >= cap:
                continue
            if scope._in_flight:
                return Quote(None, limit)
            lowered = affordable if affordable >= MIN_OUTPUT_CAP else 0
            if quote is None or lowered <= (quote.cap or 0):
                quote = Quote(lowered, limit)
        return quote or _raised(ceilings, cap, max(cap, most))

    def shortfall(self, limit: Limit, input_tokens: int, price: Price | None) -> tuple[str, str]:
        """What the shortest reply to `input_tokens` needs of a ceiling, and what that has left."""
        scope = self.chain[limit.depth]
        if limit.name == "token_budget":
            left = (scope.budget.token_budget or 0) - scope.tokens
            return f"{input_tokens + MIN_OUTPUT_CAP:,} tokens", f"{max(0, left):,}"
        fixed, rate = price.worst(input_tokens) if price else (0, 0)
        needed = dollars(to_dollars(fixed + rate * MIN_OUTPUT_CAP))
        left = max(0, (scope._cost_limit or 0) - scope.cost)
        return needed if price else "an unknown amount", dollars(to_dollars(left))

    def _affordable(self, tokens: int, price: Price | None) -> list[tuple[Limit, Scope, int]]:
        """How many output tokens each ceiling leaves room for, after `tokens` of input."""
        found = []
        for depth, scope in enumerate(self.chain):
            if (ceiling := scope.budget.token_budget) is not None:
                left = ceiling - scope.tokens - scope._held_tokens - tokens
                found.append((Limit(depth, "token_budget"), scope, left))
            if scope._cost_limit is not None:
                # Unknown prices are refused before a run starts; here one affords nothing.
                fixed, rate = price.worst(tokens) if price else (scope._cost_limit + 1, 0)
                left = scope._cost_limit - scope.cost - scope._held_cost - fixed
                if rate or left < 0:
                    found.append((Limit(depth, "cost_budget"), scope, left // (rate or 1)))
        return found

    def hold(self, reservation: Charge, sign: int = 1) -> None:
        tokens, cost = sign * reservation.tokens, sign * (reservation.cost or 0)
        for scope in self.chain:
            scope._held_tokens += tokens
            scope._held_cost += cost
            scope._in_flight += sign

    def release(self, reservation: Charge) -> None:
        self.hold(reservation, -1)

    @property
    def open_reservations(self) -> int:
        return self._in_flight

    def record(self, charge: Charge, below: Scope | None = None) -> None:
        """Count a charge here and above, short of `below`, which has it already."""
        used = charge.used
        for scope in self.chain:
            if scope is below:
                break
            scope.charges.append(charge)
            scope.tokens += used.input_tokens + used.output_tokens
            scope._inputs += used.input_tokens
            if charge.cost is None:
                scope._unpriced = True
            else:
                scope.cost += charge.cost
            if used.cached_input_tokens or used.reasoning_tokens or charge.estimated:
                scope._cached += used.cached_input_tokens
                scope._reasoning += used.reasoning_tokens
                scope._estimates += charge.estimated

    def overbilled(self, reserved: Charge, billed: Charge) -> Limit | None:
        """The outermost ceiling whose guarantee this bill has broken."""
        more_tokens = billed.tokens > reserved.tokens
        more_cost = (billed.cost or 0) > (reserved.cost or 0)
        if not (more_tokens or more_cost):
            return None
        found = None
        for depth, scope in enumerate(self.chain):
            for each in scope.budget.accounts:
                if (more_tokens and each.tokens is not None) or (
                    more_cost and each.cost is not None
                ):
                    found = Limit(depth, _ACCOUNT + each.name)
            if more_tokens and scope.budget.token_budget is not None:
                found = Limit(depth, "token_budget")
            if more_cost and scope._cost_limit is not None:
                found = Limit(depth, "cost_budget")
        return found

    @property
    def time_limit(self) -> str:
        sooner = self.timeout is not None and not _passes(self.timeout, self.budget.time_budget)
        return "timeout" if sooner else "time_budget"

    def error(self, name: str, where: str, why: str = "") -> LimitError:
        if name == "max_turns":
            return MaxTurnsExceeded(f"{where} needs more than max_turns={self.max_turns} steps.")
        if name.startswith(_ACCOUNT):
            account = name.removeprefix(_ACCOUNT)
            error = BudgetExceeded(f"{where}: the account {account!r} {why}.", budget="accounts")
            return error.on_account(account, None)
        value = self.timeout if name == "timeout" else getattr(self.budget, name)
        why = why or ("has run out" if name in TIME_LIMITS else "cannot pay for the next step")
        return BudgetExceeded(f"{where}: {name}={value} {why}.", budget=name)


def _raised(ceilings: Iterable[tuple[Limit, Scope, int]], cap: int, most: int) -> Quote:
    """A request takes only a share of what is left, so that others can run beside it.

    The share shrinks with each reservation that is open, or was charged in full.
    """
    lowest = None
    for limit, scope, affordable in ceilings:
        share = max(cap, affordable // (4 + 2 * (scope._in_flight + scope._estimates)))
        if share < most:
            most, lowest = share, limit
    return Quote(most, lowest)


def _passes(amount: float, limit: float | None) -> bool:
    return limit is not None and amount > limit


def usage_of(scopes: Iterable[Scope]) -> Usage:
    turns = requests = tool_calls = tokens = inputs = cached = reasoning = cost = estimates = 0
    unpriced = False
    for scope in scopes:
        turns += scope.turns
        requests += len(scope.charges)
        tool_calls += scope.tool_calls
        tokens += scope.tokens
        inputs += scope._inputs
        cached += scope._cached
        reasoning += scope._reasoning
        cost += scope.cost
        estimates += scope._estimates
        unpriced |= scope._unpriced
    dollars = None if unpriced else to_dollars(cost)
    counts = turns, requests, tool_calls, inputs, tokens - inputs, cached
    return Usage(*counts, dollars, estimates > 0, reasoning)
