"""The rules over data. Each is held against the policies of the tools that it covers.

Where those fall short, a `Breach` names the calls that would break the rule. The tables may still
keep them from happening, which a search decides.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import reduce
from typing import Any, NamedTuple

from haltwise.states.check.arguments import example, is_under, takes
from haltwise.states.check.findings import listed
from haltwise.states.check.index import Code, Index, name_in_rule
from haltwise.states.check.origins import WayBack
from haltwise.states.check.rules import Rule, guardrail_name
from haltwise.states.policy.catalog import Member
from haltwise.states.policy.policy import Key
from haltwise.states.policy.sources import HUMAN, USER
from haltwise.states.policy.values import EXACT, Path


class CallInBreach(NamedTuple):
    """A call in a breach, with the arguments that matter."""

    code: Code
    arguments: Mapping[str, Any] = {}


class Breach(NamedTuple):
    """A series of calls that the policies allow, and that breaks a rule if a run can make it.

    Attributes:
        is_only_way: If no run can, the fault that `why` names does no harm.
    """

    why: str
    calls: Sequence[CallInBreach]
    is_only_way: bool = True


class BreachFinder:
    """A finder of the breaches of one rule over data, among the tools and nodes that it covers.

    Attributes:
        assumed: What a proof rests on. It is complete once `breaches` has been read to its end.
    """

    def __init__(self, index: Index, rule: Rule, uses: Sequence[Member]) -> None:
        self._index, self._rule, self._uses = index, rule, uses
        self.assumed: dict[str, None] = {}

    def breaches(self) -> Iterator[Breach]:
        found: Iterator[Breach] = getattr(self, f"_{self._rule.kind}")()
        nodes = {use.code: use.name for use in self._uses if not use.tool}
        for breach in found:
            if breach.calls and (node := nodes.get(breach.calls[-1].code)):
                breach = breach._replace(why=f"the node {node} runs it, and a node has no policy")
            yield breach

    def _comes_from(self) -> Iterator[Breach]:
        way, (path,) = WayBack(self._index, self._rule.values), self._rule.paths
        for use in self._uses:
            if gap := way.gap(use, path):
                calls = [
                    CallInBreach(each.code, example(each, [at] if at else [], number))
                    for number, (each, at) in enumerate(gap.calls, 1)
                ]
                yield Breach(gap.why, calls, len(calls) == 1)
            elif not way.reached:
                yield Breach(f"no source of {use.name} leads to any of its origins", (), False)
            else:
                self.assumed |= way.assumed

    def _once(self) -> Iterator[Breach]:
        per = self._rule.paths
        for second in self._uses:
            keys, counted = _keys_within(second, per), self._index.counted_by(second)
            shared = {(key.name, key.paths) for key in keys if key.name}
            for first in sorted(self._uses, key=lambda use: use is not second):
                if not keys:
                    names = listed(self._rule.arguments)
                    why = f"{second.name} has no once_per {f'on {names} alone' if per else 'Key()'}"
                elif first.code in counted and all(takes(first, path) for path in per):
                    continue
                elif shared.isdisjoint((k.name, k.paths) for k in _keys_within(first, per)):
                    why = f"{first} and {second} share no Key(name=...)"
                else:
                    continue
                both = enumerate((first, second), 1)
                yield Breach(
                    why, [CallInBreach(u.code, example(u, per, at, per)) for at, u in both]
                )

    def _total(self) -> Iterator[Breach]:
        (path,), (most,), (name,) = self._rule.paths, self._rule.values, self._rule.arguments
        within = []
        for use in self._uses:
            limit, over = _limit(use, path), Decimal(int(most) + 1)
            if limit is not None and limit <= most:
                within.append(use)
                continue
            has = f"no max_total on {name}" if limit is None else f"a max_total of {limit}"
            amounts = {path: over if limit is None else min(limit, over)}
            yield Breach(
                f"{use.name} has {has}", [CallInBreach(use.code, example(use, (), 1, (), amounts))]
            )
        calls, reached = [], Decimal(0)
        for number, (use, limit) in enumerate(_separate_totals(self._index, within, path), 1):
            calls.append(CallInBreach(use.code, example(use, (), number, (), {path: limit})))
            reached = EXACT.add(reached, limit)
            if reached > most:
                names = listed(name_in_rule(call.code) for call in calls)
                yield Breach(f"{names} each have a max_total of their own", calls, False)
                return

    def _approved(self) -> Iterator[Breach]:
        for use in self._uses:
            asks = use.tool and use.tool.requires_approval
            if asks is True or any(need.source.alternatives == (HUMAN,) for need in use.needs):
                continue
            why = f"{use.name} has no requires_approval=True"
            if asks is USER:
                why = f"the chat's own user confirms the calls of {use.name}"
            elif use.tool and use.tool.approval:
                why = f"{use.tool.approval.name} can waive the approval of {use.name}"
            yield Breach(why, [CallInBreach(use.code)])
        self.assumed["Whoever answers an approval is a human, and not the chat's user."] = None

    def _guarded(self) -> Iterator[Breach]:
        (fn,) = self._rule.values
        for use in self._uses:
            if use.tool and any(each.fn == fn for each in use.tool.guardrails.input):
                continue
            why = f"{guardrail_name(fn)} is not one of the input_guardrails of {use.name}"
            if use.tool and any(each.fn == fn for each in use.tool.guardrails.output):
                why = f"{guardrail_name(fn)} sees only the result of {use.name}, once that has run"
            yield Breach(why, [CallInBreach(use.code)])


def totals_in(index: Index) -> dict[str, Decimal | None]:
    """Each `max_total`. Tools with one name are taken together, and have None if one has none."""
    found: dict[str, Decimal | None] = {}
    for use in index.uses:
        for total in use.totals:
            alike = [each for each in index.catalog.named(use.name) if takes(each, total.path)]
            most = None
            if all(_limit(each, total.path) is not None for each in alike):
                limits = (limit for _, limit in _separate_totals(index, alike, total.path))
                most = reduce(EXACT.add, limits, Decimal(0))
            found[f"{use.name}.{total.argument}"] = most
    return found


def _keys_within(use: Member, per: Sequence[Path]) -> list[Key]:
    """The keys that two calls must have in common, if they have the same values of `per`."""
    return [k for k in use.keys if all(any(is_under(p, each) for each in per) for p in k.paths)]


def _limit(use: Member, path: Path) -> Decimal | None:
    return next((each.limit for each in use.totals if each.path == path), None)


def _separate_totals(
    index: Index, uses: Sequence[Member], path: Path
) -> list[tuple[Member, Decimal]]:
    """The highest limit of each group of tools that count the same calls, and whose it is.

    A group comes before those whose calls it counts, since only then can each spend all it has.
    """
    groups: dict[frozenset[Code], tuple[Member, Decimal]] = {}
    for use in uses:
        counted = index.counted_by(use).intersection(each.code for each in uses)
        limit = _limit(use, path) or Decimal(0)
        if counted not in groups or limit > groups[counted][1]:
            groups[counted] = use, limit
    return [groups[counted] for counted in sorted(groups, key=len, reverse=True)]
