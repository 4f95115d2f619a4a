"""Holds a thread's calls to their tools' policies, and to the rules over data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from haltwise.engine.items import ToolResultItem
from haltwise.states.agent import Agent
from haltwise.states.check.index import Index, Named
from haltwise.states.check.rules import Rule
from haltwise.states.definition import Definition
from haltwise.states.policy.catalog import Member
from haltwise.states.policy.sources import Source
from haltwise.states.policy.values import as_number, values_at
from haltwise.testing.call_log import CallLog, LoggedCall
from haltwise.testing.origins import Origins
from haltwise.testing.permits import NeedsCheck, attempt, keys_of, overdrawn
from haltwise.testing.watch import POLICIES, Broken


class DataRule(NamedTuple):
    """A rule over data, with its names looked up."""

    given: Rule
    covers: Sequence[Member]
    origins: Sequence[Source | Member]


def data_rules(target: Definition, rules: Sequence[Rule]) -> list[DataRule]:
    index = Index(target)

    def members(named: Named) -> list[Member]:
        return index.uses_of(index.covered_by(named))

    def origins(rule: Rule) -> Iterator[Source | Member]:
        for each in rule.values if rule.kind == "comes_from" else ():
            yield from [each] if isinstance(each, Source) else members(each)

    return [
        DataRule(rule, members(rule.tools[0]), list(origins(rule)))
        for rule in rules
        if rule.is_over_data
    ]


class Audit(CallLog):
    """The judge of one thread's calls. It raises `Broken` if the engine fails a policy.

    A twin has only a part of each policy, so its runs are held to the rules alone.

    Attributes:
        broken: The rules over data that have been broken so far, each with how.
    """

    def __init__(
        self, target: Definition, rules: Sequence[DataRule], originals: Mapping[int, Any] = {}
    ) -> None:
        super().__init__(target, originals)
        self._rules = rules
        self.broken: dict[Rule, str] = {}

    def _has_policy(self, call: LoggedCall) -> bool:
        return bool(call.agent and call.code.policy and not self.is_twin)

    def dispatched(self, call: LoggedCall) -> None:
        if self._has_policy(call):
            call.note_refusal(NeedsCheck(self, call).unmet() or "")

    def started(self, call: LoggedCall, *, just_now: bool) -> None:
        if self._has_policy(call):
            # Needs are judged before the input guardrails, and again only after an approval.
            refusal = None if call.approved else call.refusal
            if refusal is None and just_now:
                refusal = NeedsCheck(self, call).unmet()
            if problem := refusal or overdrawn(self, call):
                raise Broken(POLICIES, f"{call} started, though {problem}.")
        for rule in self._rules_of(call):
            if problem := self._broken_by_start(rule, call):
                self.broken[rule.given] = f"{call} started, {problem}."

    def finished(self, call: LoggedCall) -> None:
        for rule in self._rules_of(call):
            if problem := self._broken_by_end(rule, call):
                self.broken[rule.given] = problem

    def denied_at_once(self, agent: Agent[Any], item: ToolResultItem) -> None:
        tool = agent.plan.tools[item.name]
        given = attempt(tool.shape.parse, item.call.arguments.strip() or "{}")
        if self.is_twin or given is None or self.has_hidden_calls or not self.is_exact:
            return
        call = LoggedCall(tool, agent, tool.name, (), {**tool.defaults, **given}, self.now)
        plain = all(isinstance(each, str | int | float) for each in call.arguments.values())
        is_barred = tool.policy and (
            NeedsCheck(self, call, strict=True).unmet() or overdrawn(self, call)
        )
        if plain and not is_barred:
            raise Broken(POLICIES, f"{call} was denied, though its policy permits it.")

    def _rules_of(self, call: LoggedCall) -> list[DataRule]:
        unbroken = (rule for rule in self._rules if rule.given not in self.broken)
        return [rule for rule in unbroken if call.is_of(rule.covers)]

    def _broken_by_start(self, bound: DataRule, call: LoggedCall) -> str | None:
        rule = bound.given
        if rule.kind == "approved" and not call.approved:
            return "and no human had approved it"
        if rule.kind == "guarded" and rule.values[0] not in call.passed:
            return "and had not passed that guardrail"
        if rule.kind in ("comes_from", "total") and _lacks_argument(call, rule):
            return f"and has no {rule.arguments[0]}"
        if rule.kind == "comes_from":
            for value in Origins(self, call, bound.origins).stray(rule.paths[0]):
                return f"and {value!r} leads back to no origin"
        return None

    def _broken_by_end(self, bound: DataRule, call: LoggedCall) -> str | None:
        """Counts wait for the end of a call, as one that raises `ToolRetry` has had no effect."""
        rule = bound.given
        made = [
            each for each in self.calls if each.holds and each.ended and each.is_of(bound.covers)
        ]
        if rule.kind == "total":
            values = (v for each in made for v in values_at(each.arguments, rule.paths[0]))
            spent = sum(map(_spent, values))
            if spent > Fraction(rule.values[0]):
                return f"With {call}, the calls add up to more."
        for other in made if rule.kind == "once" and call.holds else ():
            one, another = (keys_of(each.arguments, rule.paths) for each in (call, other))
            alike = one & another or _lacks_argument(call, rule) or _lacks_argument(other, rule)
            # A trace gives no input to a node, which could have any.
            alike = alike or (self.is_twin and not (call.agent and other.agent))
            if alike and other is not call:
                return f"The thread called {other}, and also {call}."
        return None


def _lacks_argument(call: LoggedCall, rule: Rule) -> bool:
    """A rule may cover tools and nodes that have no such argument, and so cannot keep it."""
    takes = call.code.shape.schema.schema.get("properties", ()) if call.agent else ()
    return any(path[0] not in (*takes, *call.arguments) for path in rule.paths)


def _spent(value: Any) -> Fraction | float:
    """What is no number may stand for any amount."""
    number = as_number(value or 0)
    return math.inf if number is None else max(Fraction(number), Fraction())
