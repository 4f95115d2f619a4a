"""Proving a rule, or finding a shortest run that breaks it.

The search begins by tracking no variables, which is quick and misses no run. If nothing breaks
the rule then, nothing does. If something does, that way is retraced with every variable. Where
one refuses a move, the search starts over and tracks that variable too.
"""

from __future__ import annotations

import heapq
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

from haltwise.states.check.flow import (
    EMPTY,
    TURNS_LEFT,
    Child,
    Env,
    Flow,
    Location,
    Move,
    apply,
    next_prompt,
    outlasts_child,
)
from haltwise.states.check.index import TableState
from haltwise.states.check.record import RETURNED
from haltwise.states.check.retrace import EVERYTHING, Retrace, TooLarge, Trail, under
from haltwise.states.check.rules import BROKEN, Automaton, Seen
from haltwise.states.check.trace import Trace
from haltwise.states.counters import Var
from haltwise.states.walk import walk

MAX_WORK = 600_000
"""How many moves a search may try for a verdict."""
MAX_NESTING = 150

_FOUND: Location = ("exit", "found")
_NO_RULE = Automaton(lambda state, _: state)

Goal = tuple[Flow, Location | Move]


class _Recursive(Exception):
    """An agent is its own tool, so only the count of turns ends the descent."""


@dataclass(slots=True)
class Way:
    """A way through a flow as far as `at`, with the variables and the rule's state there."""

    at: Location
    env: Env
    state: int
    length: int
    trail: Trail


def counterexample(root: Child, automaton: Automaton) -> Trace | None:
    """A trace that breaks the rule, or None if no run does. Raises `TooLarge`.

    It is a shortest one, unless that takes much more work than finding any, or needs are in play.
    """
    search = _Search(root, automaton, MAX_WORK // 4)
    with suppress(TooLarge):
        trace, settled = search.attempt()
        if settled:
            return trace
    with suppress(TooLarge):
        search.work = MAX_WORK // 15
        return search.refine()
    with suppress(TooLarge):
        if found := _Search(root, automaton, MAX_WORK // 2, probing=True).attempt()[0]:
            return found
    search.work = MAX_WORK
    return search.refine()


class Routes:
    """A finder of the shortest traces to findings. One exploration serves for most of them."""

    def __init__(self, root: Child) -> None:
        self._root, self._work = root, MAX_WORK

    @cached_property
    def _plain(self) -> _Search:
        search = _Search(self._root, _NO_RULE, MAX_WORK)
        search.trails = {}
        with suppress(TooLarge):
            search.attempt()
        return search

    def to(self, goal: Goal) -> Trace:
        """Empty if none is found."""
        trails, (flow, _) = self._plain.trails or {}, goal
        if goal not in trails:
            return Trace()
        trail = trails[goal]
        while flow is not self._root.flow:
            flow, before, move = self._plain.callers[flow]
            trail = (before, move, trail)
        with suppress(TooLarge):
            again = Retrace(self._root, _NO_RULE, trail)
            if not again.refused:
                return again.trace
            search = _Search(self._root, _NO_RULE, min(self._work, MAX_WORK // 4), goal=goal)
            self._work -= search.work
            try:
                return search.refine() or Trace()
            finally:
                self._work += search.work
        return Trace()


class _Search:
    """One search for a run that breaks a rule, or that reaches a goal.

    Attributes:
        work: How many more moves it may try.
        probing: It tracks every variable, but comes to each location only once for each state of
            the rule. That proves nothing, and often finds a real trace at little cost.
        trails: If it is set: the first trail to each location and move.
        callers: The flow, trail and move from which each flow was first called.
    """

    trails: dict[Goal, Trail] | None = None

    def __init__(
        self,
        root: Child,
        automaton: Automaton,
        work: int,
        goal: Goal | None = None,
        probing: bool = False,
    ) -> None:
        self.root, self.automaton, self.work = root, automaton, work
        self.goal, self.probing = goal, probing
        self.chosen: set[Var] = set()
        self.tracked: Container[Var] = EVERYTHING if probing else self.chosen
        self.callers: dict[Flow, tuple[Flow, Trail, Move]] = {}
        self.greedy = probing and automaton.ceiling is not None

    def refine(self) -> Trace | None:
        while True:
            trace, settled = self.attempt()
            if settled:
                return trace

    def attempt(self) -> tuple[Trace | None, bool]:
        """A trace or None, and whether that is the answer. If not, it now tracks more."""
        self.known: dict[Any, list[Way] | None] = {}
        self.depth = 0
        try:
            ways = self.ways(self.root.flow, self.root.enter(EMPTY, self.tracked), 0, ())
        except _Recursive:
            self.chosen.add(TURNS_LEFT)
            return self.attempt()
        if not ways or ways[-1].at != _FOUND:
            return None, True
        again = Retrace(self.root, self.automaton, ways[-1].trail)
        assert not again.refused or again.refused - self.chosen, "Refining must make progress."
        self.chosen.update(walk(again.refused, self.root.flow.behind))
        return (None, False) if again.refused else (again.trace, True)

    def spend(self, work: int) -> None:
        self.work -= work
        if self.work < 0 or self.depth > MAX_NESTING:
            raise TooLarge

    def ways(self, flow: Flow, env: Env, state: int, inside: tuple[TableState, ...]) -> list[Way]:
        """What a flow can do from these values. If it can break the rule, that way comes last."""
        key = (flow, env, state, inside)
        if key not in self.known:
            self.known[key] = None
            self.depth += 1
            self.known[key] = _Exploration(self, flow, env, inside).run(state)
            self.depth -= 1
        found = self.known[key]
        if found is None:
            raise _Recursive
        return found


class _Exploration:
    """One flow's part of a search: Dijkstra's algorithm over locations, variables and the rule."""

    def __init__(
        self, search: _Search, flow: Flow, first: Env, inside: tuple[TableState, ...]
    ) -> None:
        self._search, self._flow, self._first, self._inside = search, flow, first, inside
        self._heap: list[tuple[int, int, int, Any, Env, Way]] = []
        self._order = count()
        self._best: dict[Any, list[tuple[int, Env]]] = {}
        self._most_sources = 0
        # An agent can go on only in a state that it has entered, and a rule's state never falls,
        # unless it is a count. So such a move waits for an entry with the rule's state no higher.
        self._entered: dict[Seen, int] = {}
        self._waiting: dict[Seen, list[tuple[Way, Move]]] = {}

    def run(self, state: int) -> list[Way]:
        search, flow = self._search, self._flow
        ways: dict[Any, Way] = {}
        self._push(flow.start, self._first, state, 0, None)
        while self._heap:
            _, _, _, key, sources, way = heapq.heappop(self._heap)
            if way.at is _FOUND:
                return [*ways.values(), way]
            if self._is_outdone(key, way.state, sources):
                continue
            self._best.setdefault(key, []).append((way.state, sources))
            if search.trails is not None:
                search.trails.setdefault((flow, way.at), way.trail)
            if way.at[0] == "exit":
                if way.env:
                    way.env = frozenset(item for item in way.env if outlasts_child(item[0]))
                if search.greedy:
                    ways[way.at] = way
                else:
                    ways.setdefault((way.at, way.env, way.state), way)
            moves = flow.moves(way.at)
            search.spend(len(moves))
            for move in moves:
                self._take(way, move)
        return list(ways.values())

    def _is_outdone(self, key: Any, state: int, sources: Env) -> bool:
        """A source that has returned only allows more, so a way with fewer adds nothing."""
        for earlier, had in self._best.get(key, ()):  # noqa: SIM110, for speed.
            if earlier >= state and had >= sources:
                return True
        return False

    def _push(self, at: Location, env: Env, state: int, length: int, trail: Trail) -> None:
        """The most sources first, and for a greedy search the highest count before that.

        Ways are compared only if they have the same key.
        """
        search = self._search
        sources = env and frozenset(item for item in env if item[0].kind == RETURNED)
        key: Any = (at, env - sources if sources else env, state)
        if search.probing:
            key = at if search.greedy else (at, state)
        if at is _FOUND:
            rank = -(1 << 62) if search.greedy else -self._most_sources
        elif self._is_outdone(key, state, sources):
            return
        else:
            rank = -len(sources) - (state << 20 if search.greedy else 0)
            if len(sources) > self._most_sources:
                self._most_sources = len(sources)
        way = Way(at, env, state, length, trail)
        heapq.heappush(self._heap, (rank, length, next(self._order), key, sources, way))

    def _take(self, way: Way, move: Move) -> None:
        search, state = self._search, way.state
        automaton, trail = search.automaton, (way.trail, move, None)
        if move.needs and not self._flow.remembers:  # There, an earlier visit may have entered.
            lowest = self._entered.get(move.needs)
            if lowest is None or (lowest > state and automaton.ceiling is None):
                self._waiting.setdefault(move.needs, []).append((way, move))
                return
        env = apply(move.ops, way.env, search.tracked)
        if env is None:
            return
        if move.prompts:
            env, state = next_prompt(env, self._first), automaton.carry(state)
        for seen in move.seen:
            state = state if state == BROKEN else automaton.step(state, under(seen, self._inside))
            if seen.kind == "enter" and state < self._entered.get(seen, state + 1):
                self._entered[seen] = state
                for waiting in self._waiting.pop(seen, ()):
                    self._take(*waiting)
        if state == automaton.safe:
            return
        if search.trails is not None:
            search.trails.setdefault((self._flow, move), trail)
        length, goal = way.length + move.length, search.goal
        if state == BROKEN or (goal and goal in ((self._flow, move), (self._flow, move.to))):
            self._push(_FOUND, EMPTY, BROKEN, length, trail)
        elif move.child:
            search.callers.setdefault(move.child.flow, (self._flow, way.trail, move))
            self._enter_child(move, move.child, Way(move.to, env, state, length, way.trail))
        else:
            self._push(move.to, env, state, length, trail)

    def _enter_child(self, move: Move, child: Child, way: Way) -> None:
        search = self._search
        ceiling, entered = search.automaton.ceiling, child.enter(way.env, search.tracked)
        inside = self._inside or tuple(search.automaton.inside.intersection(child.within))
        # A child adds the same to a count whatever it was, so one exploration serves them all.
        base = 0 if ceiling is None else way.state
        ways = search.ways(child.flow, entered, way.state - base, inside)
        search.spend(len(ways))
        for inner in ways:
            length, trail = way.length + inner.length, (way.trail, move, inner.trail)
            state = base + inner.state
            if inner.at == _FOUND or (ceiling is not None and state > ceiling):
                self._push(_FOUND, EMPTY, BROKEN, length, trail)
            else:
                env = child.leave(way.env, entered, inner.env) if entered or inner.env else way.env
                self._push((*move.to, inner.at), env, state, length, trail)
