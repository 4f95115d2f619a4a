"""The most that one turn, or one gate of guardrails, can use, and how such amounts combine."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from haltwise.budgets.config import INSTRUCTIONS_TIMEOUT, SUMMARY_TURNS
from haltwise.budgets.money import to_atto
from haltwise.providers.llm import LLM
from haltwise.states.check.paths import Weights, larger, plus, scaled, times
from haltwise.states.guardrail import Guardrail
from haltwise.states.plan import Stage

INF = math.inf
TURNS, REQUESTS, TOOL_CALLS, TOKENS, COST, SECONDS = range(6)
"""The places in `Weights` of the measures of a `Bound`. Costs are in attodollars."""
BY_JUDGES = {REQUESTS: 6, TOKENS: 7, COST: 8}
"""The places of the judges' shares of those, which no limit on turns holds down."""
ZERO: Weights = (0,) * 9


def weights(amounts: Mapping[int, float]) -> Weights:
    return tuple([amounts.get(at, 0) for at in range(len(ZERO))])


@dataclass(slots=True)
class Worst:
    """The most that something can use. Infinity is no bound.

    Attributes:
        turn: The most that one model step uses.
        rates: The dearest token, the dearest fee for a request, and minus the cheapest token.
        holds_up: The branches beside it may have to wait for it: for a human's answer, or, as no
            step is stored before its verdict, for a guardrail.
        reasons: Why each measure would have no bound.
    """

    total: Weights = ZERO
    turn: Weights = ZERO
    rates: Weights = (0, 0, -INF)
    holds_up: bool = False
    reasons: dict[int, str] = field(default_factory=dict)

    def absorb(self, other: Worst) -> Weights:
        """Take in all but its total, which the caller must combine."""
        self.turn, self.rates = larger(self.turn, other.turn), larger(self.rates, other.rates)
        self.holds_up |= other.holds_up
        self.reasons = other.reasons | self.reasons
        return other.total

    def repeat(self, each: Weights, count: float = 1, reason: str = "") -> None:
        """Add `each`, `count` times. `reason` is why that count has no bound, if it has none."""
        self.total = plus(self.total, scaled(count, each))
        for measure, amount in enumerate(each) if count == INF and reason else ():
            if amount:
                self.reasons.setdefault(measure, reason)

    def add(self, measure: int, amount: float, reason: str = "") -> None:
        """`reason` is why that amount has no bound, if it has none."""
        self._set(measure, self.total[measure] + amount)
        if amount == INF and reason:
            self.reasons.setdefault(measure, reason)

    def cap(self, measure: int, limit: float) -> None:
        if limit < self.total[measure]:
            self._set(measure, limit)

    def cap_all(self, limits: Weights) -> None:
        self.total = tuple(map(min, self.total, limits))

    def hold_up(self) -> None:
        self.holds_up = True

    def explain(self, reasons: dict[int, str]) -> None:
        """Take those of `reasons` whose measures still have no bound."""
        self.reasons = {at: why for at, why in reasons.items() if self.total[at] == INF}

    def _set(self, measure: int, amount: float) -> None:
        self.total = (*self.total[:measure], amount, *self.total[measure + 1 :])


class Measurer:
    """A measurer of turns and gates.

    Args:
        lost: How often each turn's request is sent again after a crash.
    """

    def __init__(self, max_input_tokens: int | None, lost: int) -> None:
        self._input, self._lost = max_input_tokens or INF, lost
        self._turns: dict[object, Worst] = {}

    def gate(self, guardrails: Sequence[Guardrail]) -> Worst:
        """Its functions run side by side, and then its judges, each within its timeout."""
        worst, judged = Worst(holds_up=True), [each for each in guardrails if each.judge]
        for group in filter(None, ([each for each in guardrails if not each.judge], judged)):
            slowest = max(group, key=lambda each: each.timeout or INF)
            reason = f"the guardrail {slowest.name} has no timeout"
            worst.add(SECONDS, float(slowest.timeout or INF), reason)
        for judge in filter(None, (each.judge for each in judged)):
            reply = worst.absorb(self._reply(judge.agent.name, judge.agent.plan.first))
            for measure, share in BY_JUDGES.items():
                worst.repeat(weights({measure: 1, share: 1}), judge.max_turns * reply[measure])
        return worst

    def turn(self, agent: str, stage: Stage) -> Worst:
        """One turn, which may begin with a summary."""
        alike = agent, id(stage.config), id(stage.llm), len(stage.awaited_instructions)
        if alike not in self._turns:
            worst = self._turns[alike] = self._reply(agent, stage)
            if summariser := stage.summariser:
                reply = worst.absorb(self._reply(summariser.name, summariser.plan.first))
                worst.repeat(reply, SUMMARY_TURNS)
            worst.add(TURNS, 1)
            worst.turn = worst.total
        return self._turns[alike]

    def _reply(self, agent: str, stage: Stage) -> Worst:
        """One reply, after its async instructions and every retry of every fallback."""
        config, max_input = stage.config, self._input
        models: tuple[LLM | None, ...] = stage.llm.candidates if stage.llm else (None,)
        tries, output = config.max_attempts, config.max_output_tokens or INF
        timeout = float(config.timeout or INF)
        worst, reason = Worst(), f"{agent} has no max_output_tokens"
        if max_input == INF:
            reason = "nothing limits the size of a prompt, unless you give check max_input_tokens"
        dearest: float = 0
        for model in models:
            worst.add(REQUESTS, tries)
            if model and (why := model.why_unbounded(config, "token_budget")):
                worst.add(TOKENS, INF, why)
            else:
                worst.add(TOKENS, tries * (max_input + output), reason)
            seconds = tries * timeout + config.max_retry_wait
            worst.add(SECONDS, seconds, f"the LLMConfig of {agent} has no timeout")
            price = model.price if model else None
            why = model.why_unbounded(config, "cost_budget") if model else None
            if price is None or why:
                worst.add(COST, INF, why or f"the model of {agent} has no known price")
                worst.rates, dearest = (INF, INF, 0), INF
                continue
            prices = [price, *(tier for _, tier in price.tiers)]
            rates = [
                to_atto(rate, 1_000_000)
                for each in prices
                for rate in (each.input, each.output, each.cached_input, each.cache_write)
                if rate is not None
            ]
            fee = max(to_atto(each.per_request) for each in prices)
            worst.rates = larger(worst.rates, (max(rates), fee, -min(rates)))
            cost = fee + times(max_input + output, max(rates))
            if max_input + output < INF:
                fixed, rate = price.worst(int(max_input))
                cost = fixed + rate * output
            worst.add(COST, tries * cost, reason)
            dearest = max(dearest, cost)
        request = {REQUESTS: 1, TOKENS: max_input + output, COST: dearest, SECONDS: timeout}
        worst.repeat(weights(request), self._lost)
        waits = len(stage.awaited_instructions) * (1 + self._lost)
        worst.add(SECONDS, waits * INSTRUCTIONS_TIMEOUT)
        return worst
