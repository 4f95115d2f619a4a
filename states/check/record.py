"""The thread's record of calls, as far as it decides whether a tool can start at all.

Flows know nothing of values. They follow two things: that a source has returned, which a need on it
waits for, and that the one call of a `Key()` is spent.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NamedTuple

from haltwise.states.agent import AgentTool
from haltwise.states.check.index import Code, Index
from haltwise.states.counters import Op, Var, put, require
from haltwise.states.nodes import Fan
from haltwise.states.policy.catalog import Member
from haltwise.states.policy.policy import CallClaim, Need
from haltwise.states.policy.sources import FromCalls, Source

MAX_CONDITIONS = 16
"""For one source. Leaving one out lets more runs through, which is safe."""

RETURNED = "returned"
"""The kind of the variable that says that a condition is met."""

Condition = frozenset[Code]
"""One of these must have returned."""


class Prerequisite(NamedTuple):
    """A need, and one condition without which no value meets it."""

    need: Need
    condition: Condition


class RecordOps:
    """The operations by which the flows of one target follow its record.

    Attributes:
        waits: For each tool that has a policy.
        sole_keys: For each `Key()`, the tools and nodes whose calls spend it.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self.waits: dict[Member, list[Prerequisite]] = {}
        self.sole_keys: set[frozenset[Code]] = set()
        self._needs: dict[Member, list[Op]] = {}
        self._keys: dict[Member, list[Op]] = {}
        self._overlaps = any(isinstance(node.target, Fan) for _, node in index.nodes) or any(
            isinstance(tool, AgentTool) for tool in index.tools
        )
        self._notes: dict[Code, dict[Var, Op]] = {}
        for use in index.uses:
            if use.policy:
                self.waits[use] = [
                    Prerequisite(need, condition)
                    for need in use.policy.needs
                    for condition in self._conditions(need.source, use.agent)
                ]
                self._needs[use] = list(self._follow_needs(self.waits[use]))
                self._keys[use] = list(self._follow_keys(use))

    def tests(self, use: Member, *, root: bool) -> list[Op]:
        """What must hold for a call to start.

        Children that overlap may each use what the other has put on record, and a flow runs each
        child in one piece. A graph's also find the results of earlier prompts there. So they are
        held to less than the root is.
        """
        needs, keys = self._needs.get(use, []), self._keys.get(use, [])
        return [*needs, *keys] if root else [] if self._overlaps else keys

    def notes(self, code: Code) -> tuple[Op, ...]:
        """What a call that returns puts on record. Any other may get its claims back."""
        return tuple(self._notes.get(code, {}).values())

    def behind(self, var: Var) -> Iterator[Var]:
        """What the sources that set a variable have to wait for themselves."""
        condition: Any = var.owner if var.kind == RETURNED else frozenset()
        for use in self._index.uses_of(condition):
            yield from (op.var for op in self._needs.get(use, ()))

    def waits_for(self, gated: frozenset[Code], first: frozenset[Code]) -> bool:
        """Whether each of `gated` has a need that only a result of `first` can meet."""
        return all(
            any(wait.condition and wait.condition <= first for wait in self.waits.get(use, ()))
            for use in self._index.uses_of(gated)
        )

    def _conditions(self, source: Source, agent: Any) -> list[Condition]:
        either = []
        for each in source.alternatives:
            if not isinstance(each, FromCalls):
                return []
            inner = (c for _, where in each.filters for c in self._conditions(where, agent))
            either.append([self._index.family(each.tool, agent), *inner])
        combined = islice(product(*either), MAX_CONDITIONS)
        return list(dict.fromkeys(frozenset[Code]().union(*each) for each in combined))

    def _follow_needs(self, waits: list[Prerequisite]) -> Iterator[Op]:
        for condition in dict.fromkeys(wait.condition for wait in waits):
            var = Var(RETURNED, condition, "thread")
            for code in condition:
                self._notes.setdefault(code, {})[var] = put(var, True)
            yield require(var, bool)

    def _follow_keys(self, use: Member) -> Iterator[Op]:
        for claim in _sole_claims(use):
            holders = self._index.counted_by(use)
            if claim.shared_as:
                sharers = (each for each in self._index.uses if claim in _sole_claims(each))
                holders = holders.union(each.code for each in sharers)
            self.sole_keys.add(holders)
            # The engine keeps the variables of each tool apart, and so their names are alike.
            var = claim.var._replace(owner=(holders, claim.var.owner))
            for code in holders:
                self._notes.setdefault(code, {})[var] = put(var, claim.amount)
            yield claim._replace(var=var).op.test()


def _sole_claims(use: Member) -> list[CallClaim]:
    """Those of its keys that have no arguments, which every call makes."""
    return [claim for claim in use.policy.claims({}) if not claim.argument] if use.policy else []
