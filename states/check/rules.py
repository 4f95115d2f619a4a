"""Rules about calls. Each binds to a small automaton, which reads real and imagined runs alike."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, NamedTuple, get_args

from haltwise.budgets.config import require_amount, require_count
from haltwise.budgets.errors import UsageError
from haltwise.states.agent import State
from haltwise.states.callback import name_of
from haltwise.states.check.index import Code, Index, Named, RowKey, TableState, name_in_rule
from haltwise.states.definition import Definition
from haltwise.states.guardrail import Guardrail, GuardrailFunction, Judge
from haltwise.states.names import as_tuple
from haltwise.states.policy.fields import require_argument, require_number
from haltwise.states.policy.policy import Key
from haltwise.states.policy.sources import HUMAN, USER, FromContext, Source
from haltwise.states.policy.values import Path, as_number, parse_path

OverOrder = Literal["before", "at_most", "never_after", "only_in", "only_after"]
OverData = Literal["comes_from", "once", "total", "approved", "guarded"]

BROKEN = -1
"""The state of an automaton whose rule has been broken. Every automaton starts at 0."""


class Seen(NamedTuple):
    """What a rule can observe.

    kind   subject           detail
    start  a `Code`          the places of the machines that it is under
    end    a `Code`          its status
    row    a machine's name  the row's number and event
    enter  a machine's name  the state of its table
    """

    kind: Literal["start", "end", "row", "enter"]
    subject: Any
    detail: Any


class Automaton(NamedTuple):
    """A rule's automaton.

    Attributes:
        covers: The tools and nodes that the rule names.
        carry: Its state at the start of a thread's next prompt.
        ceiling: Set if its state is a count of their starts, which breaks the rule by passing this.
        inside: The places that matter to it while a child runs under them.
        arguments: For a trace: those of the call that takes it on from each state.
        safe: A state from which nothing can break the rule, so that a search need not go on.
    """

    step: Callable[[int, Seen], int]
    covers: frozenset[Code] = frozenset()
    carry: Callable[[int], int] = int
    ceiling: int | None = None
    inside: frozenset[TableState] = frozenset()
    arguments: Sequence[Mapping[str, Any]] = ()
    safe: int | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Rule:
    """A claim about every run, which `before`, `comes_from` and the like give.

    Attributes:
        kind: The name of the function that gave it.
        tools: The one or two that it names.
        values: The count of `at_most`, the states of `only_in` and `only_after`, the origins of
            `comes_from`, the `Decimal` limit of `total`, or the function or `Judge` of `guarded`.
        arguments: The argument of `comes_from`, the `per` of `once`, or the `of` of `total`.
    """

    kind: OverOrder | OverData
    tools: tuple[Named, ...]
    values: tuple[Any, ...] = ()
    when: Callable[..., Any] | None = None
    arguments: tuple[str, ...] = ()

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(parse_path(self.kind, each) for each in self.arguments)

    @property
    def is_over_data(self) -> bool:
        """It is about more than the order of calls, so its automaton is never broken."""
        return self.kind in get_args(OverData)

    def __repr__(self) -> str:
        names = self.arguments
        rest = [*map(repr, self.values), *([f"when={name_of(self.when)}"] if self.when else [])]
        if self.kind == "comes_from":
            origins = (repr(e) if isinstance(e, Source) else name_in_rule(e) for e in self.values)
            rest = [repr(names[0]), *origins]
        elif self.kind == "once" and names:
            rest = [f"per={names[0] if len(names) == 1 else names!r}"]
        elif self.kind == "total":
            rest = [f"of={names[0]!r}", f"at_most={self.values[0]}"]
        elif self.kind == "guarded":
            rest = [f"by={guardrail_name(self.values[0])}"]
        return f"{self.kind}({', '.join([*map(name_in_rule, self.tools), *rest])})"

    def automaton(self, index: Index) -> Automaton:
        """Raises `UsageError` if it names something that the index lacks."""
        if self.kind == "never_after":
            return _never_after(*index.covered_by_each(*self.tools))
        if self.kind == "before":
            first, then = index.covered_by_each(*self.tools)
            if self.when:
                return after_rows(then, index.guarded_rows(first, self.when), first)
            return _gate(then, {Seen("end", code, "ok") for code in first}, first)
        codes = index.covered_by(*self.tools)
        if self.kind == "at_most":
            return _at_most(codes, *self.values)
        if self.is_over_data:
            self._require_names(index, codes)
            return Automaton(lambda state, _: state, codes)
        places = frozenset(place for state in self.values for place in index.places(state))
        if self.kind == "only_after":
            return _gate(codes, {Seen("enter", *place) for place in places})
        return _only_in(codes, places)

    def _require_names(self, index: Index, codes: frozenset[Code]) -> None:
        """One tool that has the argument is enough. The others then break the rule."""
        for origin in self.values if self.kind == "comes_from" else ():
            if not isinstance(origin, Source):
                index.covered_by(origin)
        require = require_number if self.kind == "total" else require_argument
        tools = [use.tool for use in index.uses_of(codes) if use.tool]
        for path in self.paths:
            refusals = []
            for tool in tools:
                try:
                    require(self.kind, tool, path)
                except UsageError as error:
                    refusals.append(str(error).removeprefix(f"{self.kind}: "))
            if tools and len(refusals) == len(tools):
                raise UsageError(refusals[0])


def _at_most(codes: frozenset[Code], times: int) -> Automaton:
    def step(count: int, seen: Seen) -> int:
        if seen.kind != "start" or seen.subject not in codes:
            return count
        return count + 1 if count < times else BROKEN

    return Automaton(step, codes, lambda _: 0, times)


def _never_after(codes: frozenset[Code], after: frozenset[Code]) -> Automaton:
    """Its state is twice the calls under way, plus 1 once one of `after` has returned."""

    def step(state: int, seen: Seen) -> int:
        running, closed = divmod(state, 2)
        if seen.kind == "start" and seen.subject in codes:
            return BROKEN if closed else state + 2
        if seen.kind != "end":
            return state
        if running and seen.subject in codes:
            running -= 1
        # A result that a guardrail blocked or denied comes from a call that has had its effect.
        if seen.subject in after and seen.detail in ("ok", "blocked", "denied"):
            return BROKEN if running else 1
        return 2 * running + closed

    return Automaton(step, codes | after, lambda state: state % 2)


def _only_in(codes: frozenset[Code], places: frozenset[TableState]) -> Automaton:
    def step(state: int, seen: Seen) -> int:
        starts = seen.kind == "start" and seen.subject in codes
        return BROKEN if starts and places.isdisjoint(seen.detail) else state

    return Automaton(step, codes, inside=places)


def in_turn(calls: Sequence[tuple[Code, Mapping[str, Any]]], statuses: Container[str]) -> Automaton:
    """Broken once all but the last call have ended with one of `statuses`, and the last starts."""

    def step(done: int, seen: Seen) -> int:
        if seen.subject != calls[done][0]:
            return done
        if done == len(calls) - 1:
            return BROKEN if seen.kind == "start" else done
        return done + (seen.kind == "end" and seen.detail in statuses)

    return Automaton(step, arguments=[arguments for _, arguments in calls])


def after_rows(
    gated: frozenset[Code], rows: Iterable[RowKey], named: Iterable[Code] = ()
) -> Automaton:
    return _gate(gated, {Seen("row", *row) for row in rows}, named)


def _gate(gated: frozenset[Code], openers: set[Seen], named: Iterable[Code] = ()) -> Automaton:
    """None of `gated` starts until one of `openers` has been seen."""

    def step(opened: int, seen: Seen) -> int:
        if opened or seen in openers:
            return 1
        return BROKEN if seen.kind == "start" and seen.subject in gated else 0

    return Automaton(step, gated.union(named), safe=1)


def before(a: Named, b: Named, when: Callable[..., Any] | None = None) -> Rule:
    """`b` never starts unless `a` has returned, through a row with the guard `when` if given."""
    if when is not None and not callable(when):
        raise UsageError(f"before: when is the function that a row has as its guard, not {when!r}.")
    return Rule("before", (a, b), when=when)


def at_most(tool: Named, n: int) -> Rule:
    """`tool` starts at most `n` times for each prompt, whatever comes of each start."""
    require_count("at_most: n", n, 0, optional=False)
    return Rule("at_most", (tool,), (n,))


def never_after(a: Named, b: Named) -> Rule:
    """`a` never runs after `b`: it is not under way when `b` returns, and never starts later."""
    return Rule("never_after", (a, b))


def only_in(tool: Named, *states: State[Any] | str) -> Rule:
    """`tool` starts only in one of these states, or under one of these nodes or members."""
    return Rule("only_in", (tool,), _names("only_in", states))


def only_after(tool: Named, *states: State[Any] | str) -> Rule:
    """`tool` starts only in or after one of these states, nodes or members."""
    return Rule("only_after", (tool,), _names("only_after", states))


def comes_from(tool: Named, argument: str, *origins: Named | Source) -> Rule:
    """Every value of `argument` leads back to an origin: a tool, `USER`, `HUMAN` or a context.

    A context is given as `from_context(fn)`.
    """
    parse_path("comes_from: argument", argument)
    each_one = [o for e in origins for o in (e.alternatives if isinstance(e, Source) else [e])]
    if not each_one:
        raise UsageError("comes_from takes a tool, its argument, and then one or more origins.")
    for each in each_one:
        is_tool = callable(each) or isinstance(each, str | Definition)
        if not (is_tool or each in (USER, HUMAN) or isinstance(each, FromContext)):
            raise UsageError(
                f"comes_from: an origin is a tool, USER, HUMAN or from_context(fn), not {each!r}. "
                "Give each as a separate argument, and a tool as itself."
            )
    return Rule("comes_from", (tool,), (*each_one,), arguments=(argument,))


def once(tool: Named, per: str | Sequence[str] | Key = ()) -> Rule:
    """A thread makes one call for each value of `per`, or with no `per`, one call in all."""
    names: Any = per if isinstance(per, list | tuple) else [per]
    key = per if isinstance(per, Key) else Key(*names)
    return Rule("once", (tool,), arguments=key.arguments)


def total(tool: Named, of: str, at_most: float | Decimal) -> Rule:
    """The values of the argument `of`, in all of a thread's calls, add up to `at_most` or less."""
    parse_path("total: of", of)
    require_amount("total: at_most", "None" if at_most is None else at_most, zero=True, money=True)
    return Rule("total", (tool,), (as_number(at_most),), arguments=(of,))


def approved(tool: Named) -> Rule:
    """`tool` starts only once a human other than the chat's user has approved that call."""
    return Rule("approved", (tool,))


def guarded(tool: Named, by: Guardrail | Judge | GuardrailFunction) -> Rule:
    """Every call of `tool` passes the guardrail `by`."""
    if not (isinstance(by, Guardrail | Judge) or callable(by)):
        raise UsageError(f"guarded: by is a guardrail or its function, not {by!r}.")
    return Rule("guarded", (tool,), (by.fn if isinstance(by, Guardrail) else by,))


def guardrail_name(by: Judge | GuardrailFunction) -> str:
    return str(by.agent.name) if isinstance(by, Judge) else name_of(by)


def _names(rule: str, states: Sequence[State[Any] | str]) -> tuple[str, ...]:
    names = tuple(getattr(state, "name", state) for state in states)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{rule} takes a tool, and then one or more states as separate arguments.")
    return tuple(map(str, names))


def bind(target: Definition, rules: Sequence[Rule]) -> list[tuple[Rule, Automaton]]:
    """Each rule with its automaton."""
    index, bound = Index(target), []
    for rule in as_tuple("rules", rules, Rule):
        try:
            automaton = rule.automaton(index)
        except UsageError as error:
            raise UsageError(f"{rule!r}: {error}") from None
        if index.starts_afresh:
            automaton = automaton._replace(carry=lambda _: 0)
        bound.append((rule, automaton))
    return bound
