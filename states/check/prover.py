"""The verdict on each rule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from haltwise.states.check.agents import UNHEARD
from haltwise.states.check.bound import most_starts
from haltwise.states.check.data import BreachFinder, CallInBreach
from haltwise.states.check.denials import asks_human
from haltwise.states.check.flow import ABRUPT, Child
from haltwise.states.check.graphs import MAKES_ROOM
from haltwise.states.check.index import Code, Index, name_in_rule, returns_nothing
from haltwise.states.check.record import RecordOps
from haltwise.states.check.report import Finding
from haltwise.states.check.retrace import TooLarge
from haltwise.states.check.rules import Automaton, Rule, after_rows, in_turn
from haltwise.states.check.search import counterexample
from haltwise.states.check.survey import Survey
from haltwise.states.check.trace import Trace, TraceStep
from haltwise.states.nodes import Fan, Map, Node, Parallel

_MAY_HAVE_HAPPENED = ("ok", "failed", "blocked", "denied", "unknown")
_IN_DOUBT = "a call in doubt turns out to have had no effect, or a later one is its repeat"


class Prover:
    """A prover of one target's rules.

    Attributes:
        assumed: What the proofs of rules over data rest on.
    """

    def __init__(self, index: Index, record: RecordOps, root: Child, survey: Survey) -> None:
        self._index, self._record, self._root, self._survey = index, record, root, survey
        self.assumed: dict[str, None] = {}

    def verdict(self, rule: Rule, automaton: Automaton) -> Finding | None:
        """None if it is proved."""
        try:
            return (self._over_data if rule.is_over_data else self._over_order)(rule, automaton)
        except TooLarge:
            return self._unproved(
                rule,
                "it depends on too many combinations of counts. Lower the limits, or check the "
                "parts one by one",
            )

    def _broken(self, rule: Rule, how: str, trace: Trace, *, in_doubt: bool = False) -> Finding:
        unless = next(self._caveats(rule, trace), _IN_DOUBT if in_doubt else None)
        caveat = f". It may not replay, if {unless}" if unless else ""
        name, message = self._root.flow.name, f"{rule!r} is broken{how}{caveat}:"
        return Finding("broken_rule", "error", name, repr(rule), message, rule, lambda: trace)

    def _caveats(self, rule: Rule, trace: Trace) -> Iterator[str]:
        """When the engine would not go the way of the trace."""
        steps = {(step.kind, step.name) for step in trace}
        labels = {"item" if label.isdigit() else label for step in trace for label in step.path}
        passed = [node.target for name, node in self._index.nodes if name in labels]
        fans = set(map(type, passed))
        called = {name for step in trace if step.kind == "calls" for name in step.value}
        if any(_spends_twice(trace, holders) for holders in self._record.sole_keys):
            yield "an earlier call still holds the Key() of a later one"
        if rule.kind == "only_after" and Parallel in fans:
            yield "a branch that it leaves out enters one of those states just by starting"
        if ("prompt", "") in steps and fans & {Parallel, Map} and not self._index.starts_afresh:
            yield "a branch that it has yet to start holds back the others, as under a store"
        if MAKES_ROOM[:2] in steps:
            yield "no branch can wait for a human there, and so give up its place"
        asks = any(tool.name in called and asks_human(tool) for tool in self._index.tools)
        if asks and any(map(_is_crowded, passed)):
            yield "a branch that it leaves out takes the place of one that waits for approval"
        if passed and _returns_to_a_failure(trace.steps):
            yield "a call that failed is still in doubt when its node is visited again"
        if steps & {UNHEARD[:2], ABRUPT[:2]}:
            yield "no input or limit stops a machine just where the trace does"

    def _unproved(self, rule: Rule, why: str) -> Finding:
        message = f"{rule!r} is neither proved nor broken: {why}."
        return Finding("unproved_rule", "error", self._root.flow.name, repr(rule), message, rule)

    # Rules about order.

    def _over_order(self, rule: Rule, automaton: Automaton) -> Finding | None:
        ceiling, root = automaton.ceiling, self._root
        if ceiling is not None and most_starts(root, self._survey, automaton.covers) <= ceiling:
            return None  # Adding up is enough, however high the count.
        if self._follows_from_needs(rule) or (trace := counterexample(root, automaton)) is None:
            return None
        return self._broken(rule, " by this run", trace)

    def _follows_from_needs(self, rule: Rule) -> bool:
        """Not in a graph, whose rules forget earlier prompts while its record does not."""
        if rule.kind != "before" or rule.when or self._index.starts_afresh:
            return False
        first, then = self._index.covered_by_each(*rule.tools)
        return self._record.waits_for(then, first)

    def unguarded(self, rule: Rule) -> Iterator[Finding]:
        """Warn of a `before` that holds even if its first tool says no, as by returning False."""
        if rule.kind != "before" or rule.when or self._follows_from_needs(rule):
            return
        first, then = self._index.covered_by_each(*rule.tools)
        rows = self._index.rows(first)
        # What returns nothing can refuse only by raising, so its rows need no guard.
        silent = self._index.rows(frozenset(filter(returns_nothing, first)))
        trusted = {key for key, row in rows if row.when} | {key for key, _ in silent}
        if all(key in trusted for key, _ in rows):
            return
        with suppress(TooLarge):
            if trace := counterexample(self._root, after_rows(then, trusted)):
                (a, b), name = map(name_in_rule, rule.tools), self._root.flow.name
                message = (
                    f"{rule!r} holds, but no guard need accept the result of {a}, so {b} can "
                    f"follow even if that is False or None. Give the row on {a} a when=, and the "
                    "rule too."
                )
                yield Finding(
                    "unguarded_row", "warning", name, repr(rule), message, rule, lambda: trace
                )

    # Rules over data.

    def _over_data(self, rule: Rule, automaton: Automaton) -> Finding | None:
        finder = BreachFinder(self._index, rule, self._index.uses_of(automaton.covers))
        open_question = None
        for breach in finder.breaches():
            how, calls = f", as {breach.why}", breach.calls
            counts = len(calls) > 1 and rule.kind != "comes_from"
            trace = self._trace_of(calls, ("ok",)) if calls else None
            if counts and not trace:
                trace = self._trace_of(calls, _MAY_HAVE_HAPPENED)
            if trace:
                in_doubt = counts and any(map(_leaves_doubt, trace))
                return self._broken(rule, how, trace, in_doubt=in_doubt)
            if not breach.is_only_way:
                open_question = open_question or self._unproved(rule, breach.why)
        if not open_question:
            self.assumed |= finder.assumed
        return open_question

    def _trace_of(self, calls: Sequence[CallInBreach], statuses: tuple[str, ...]) -> Trace | None:
        """A run that makes `calls`, in which all but the last end with one of `statuses`."""
        trace = counterexample(self._root, in_turn(calls, statuses))
        if trace and isinstance(calls[-1].code, Node):  # So that it has surely had its effect.
            return Trace((*trace, TraceStep("node", "", "ok", trace.steps[-1].path)))
        return trace


def _is_crowded(target: object) -> bool:
    """Whether it is a fan with several places, and more branches than that."""
    return isinstance(target, Fan) and 1 < target.max_concurrency < target.width


def _returns_to_a_failure(steps: Sequence[TraceStep]) -> bool:
    """Whether an agent makes calls again after it has ended on a failure that a guard refused."""
    for at, (step, guard, after) in enumerate(zip(steps, steps[1:], steps[2:], strict=False)):
        ended = step.value == "failed" and guard.kind == "when" and after.path != step.path
        if ended and any((each.kind, each.path) == ("calls", step.path) for each in steps[at:]):
            return True
    return False


def _leaves_doubt(step: TraceStep) -> bool:
    stops = step.kind in ("cancel", "expires", "error", "waits", "starves", "spent")
    return stops or step.value in ("failed", "blocked")


def _spends_twice(trace: Trace, holders: frozenset[Code]) -> bool:
    """Whether one of them may be called while another holds the key that they share."""
    names = set(map(name_in_rule, holders))
    held = any(isinstance(code, Node) for code in holders)
    for step in trace:
        if step.kind == "calls" and (asked := sum(name in names for name in step.value)):
            if held or asked > 1:
                return True
            held = True
        elif step.kind == "tool" and step.name in names:
            held = step.value not in ("retry", "denied", "rejected")
    return False
