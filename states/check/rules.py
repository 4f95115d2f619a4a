"""Rules about tools. Each binds to a small automaton, which judges real and imagined runs alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from haltwise.budgets.config import require_count
from haltwise.budgets.errors import UsageError
from haltwise.states.agent import State
from haltwise.states.callback import name_of
from haltwise.states.check.catalog import Catalog, Place
from haltwise.states.definition import Definition
from haltwise.states.names import as_tuple
from haltwise.states.tool import ToolLike, tool_name

BROKEN = -1
"""The state of an automaton whose rule has been broken. Every automaton starts at 0."""


class Seen(NamedTuple):
    """What a rule can observe.

    kind   name     detail
    start  tool     the places of the machines that it is under
    end    tool     its status
    row    machine  the row's number and event
    enter  machine  the state of its table
    """

    kind: Literal["start", "end", "row", "enter"]
    name: str
    detail: Any


class Judge(NamedTuple):
    """A rule's automaton.

    Attributes:
        carry: Its state at the start of a thread's next prompt.
        ceiling: Set if its state is a count, which breaks the rule by passing this.
        counted: The tools whose starts it counts.
        inside: The places that matter to it while a child runs under them.
    """

    step: Callable[[int, Seen], int]
    carry: Callable[[int], int] = int
    ceiling: int | None = None
    counted: frozenset[str] = frozenset()
    inside: frozenset[Place] = frozenset()


class Rule(ABC):
    """What `before`, `at_most`, `never_after`, `only_in` and `only_after` give."""

    __slots__ = ()

    @abstractmethod
    def bind(self, catalog: Catalog) -> Judge:
        """Raises `UsageError` if it names something that the catalog lacks."""


@dataclass(frozen=True, slots=True, repr=False)
class Before(Rule):
    first: ToolLike | str
    then: ToolLike | str
    when: Callable[..., Any] | None = None

    def bind(self, catalog: Catalog) -> Judge:
        first, then = catalog.tools(self.first), catalog.tools(self.then)
        if self.when is None:
            return _gate(then, {Seen("end", name, "ok") for name in first})
        rows = catalog.rows(first, self.when)
        return _gate(then, {Seen("row", machine, row) for machine, row in rows})

    def __repr__(self) -> str:
        when = f", when={name_of(self.when)}" if self.when else ""
        return f"before({tool_name(self.first)}, {tool_name(self.then)}{when})"


@dataclass(frozen=True, slots=True, repr=False)
class AtMost(Rule):
    tool: ToolLike | str
    times: int

    def bind(self, catalog: Catalog) -> Judge:
        names, times = catalog.tools(self.tool), self.times

        def step(count: int, seen: Seen) -> int:
            if seen.kind != "start" or seen.name not in names:
                return count
            return count + 1 if count < times else BROKEN

        return Judge(step, lambda _: 0, times, names)

    def __repr__(self) -> str:
        return f"at_most({tool_name(self.tool)}, {self.times})"


@dataclass(frozen=True, slots=True, repr=False)
class NeverAfter(Rule):
    tool: ToolLike | str
    after: ToolLike | str

    def bind(self, catalog: Catalog) -> Judge:
        names, after = catalog.tools(self.tool), catalog.tools(self.after)

        def step(state: int, seen: Seen) -> int:
            running, closed = divmod(state, 2)
            if seen.kind == "start" and seen.name in names:
                return BROKEN if closed else state + 2
            if seen.kind != "end":
                return state
            if running and seen.name in names:
                running -= 1
            # A result that a guardrail blocked comes from a call that has had its effect.
            if seen.name in after and seen.detail in ("ok", "blocked"):
                return BROKEN if running else 1
            return 2 * running + closed

        return Judge(step, lambda state: state % 2)

    def __repr__(self) -> str:
        return f"never_after({tool_name(self.tool)}, {tool_name(self.after)})"


@dataclass(frozen=True, slots=True, repr=False)
class OnlyIn(Rule):
    tool: ToolLike | str
    states: tuple[str, ...]
    or_after: bool

    def bind(self, catalog: Catalog) -> Judge:
        names = catalog.tools(self.tool)
        places = frozenset(place for state in self.states for place in catalog.places(state))
        if self.or_after:
            return _gate(names, {Seen("enter", *place) for place in places})

        def step(state: int, seen: Seen) -> int:
            starts = seen.kind == "start" and seen.name in names
            return BROKEN if starts and places.isdisjoint(seen.detail) else state

        return Judge(step, inside=places)

    def __repr__(self) -> str:
        name = "only_after" if self.or_after else "only_in"
        return f"{name}({', '.join([tool_name(self.tool), *map(repr, self.states)])})"


def _gate(tools: frozenset[str], openers: set[Seen]) -> Judge:
    def step(opened: int, seen: Seen) -> int:
        if opened or seen in openers:
            return 1
        return BROKEN if seen.kind == "start" and seen.name in tools else 0

    return Judge(step)


def before(a: ToolLike | str, b: ToolLike | str, when: Callable[..., Any] | None = None) -> Rule:
    """`b` never starts unless `a` has returned, through a row with the guard `when` if given."""
    if when is not None and not callable(when):
        raise UsageError(f"before: when is the function that a row has as its guard, not {when!r}.")
    return Before(a, b, when)


def at_most(tool: ToolLike | str, n: int) -> Rule:
    """`tool` starts at most `n` times for each prompt, whatever comes of each start."""
    require_count("at_most: n", n, 0, optional=False)
    return AtMost(tool, n)


def never_after(a: ToolLike | str, b: ToolLike | str) -> Rule:
    """`a` never runs after `b`: it is not under way when `b` returns, and never starts later."""
    return NeverAfter(a, b)


def only_in(tool: ToolLike | str, *states: State[Any] | str) -> Rule:
    """`tool` starts only in one of these states, or under one of these nodes or members."""
    return OnlyIn(tool, _names("only_in", states), False)


def only_after(tool: ToolLike | str, *states: State[Any] | str) -> Rule:
    """`tool` starts only in or after one of these states, nodes or members."""
    return OnlyIn(tool, _names("only_after", states), True)


def _names(rule: str, states: Sequence[State[Any] | str]) -> tuple[str, ...]:
    names = tuple(getattr(state, "name", state) for state in states)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{rule} takes a tool, and then one or more states as separate arguments.")
    return tuple(map(str, names))


def bind(target: Definition, rules: Sequence[Rule]) -> list[tuple[Rule, Judge]]:
    """Each rule with its automaton."""
    catalog, bound = Catalog(target), []
    for rule in as_tuple("rules", rules, Rule):
        try:
            bound.append((rule, rule.bind(catalog)))
        except UsageError as error:
            raise UsageError(f"{rule!r}: {error}") from None
    return bound
