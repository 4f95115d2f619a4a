"""Proving a rule, or finding a shortest run that breaks it.

The search begins by tracking no variables, which is quick and misses no run. If nothing breaks
the rule then, nothing does. If something does, that way is walked again with every variable. Where
one refuses a move, the search starts over and tracks that variable too.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from haltwise.states.check.catalog import Place
from haltwise.states.check.flow import (
    EMPTY,
    EXITS,
    TURNS,
    Call,
    Env,
    Flow,
    Location,
    Move,
    Var,
    apply,
    next_prompt,
)
from haltwise.states.check.graphs import LeafFlow, MapFlow, ParallelFlow
from haltwise.states.check.rules import BROKEN, Judge, Seen
from haltwise.states.check.trace import Step, Trace

MAX_WORK = 1_500_000
"""How many moves one search may try, and how many a trace may have."""
MAX_NESTING = 150

_FOUND: Location = ("exit", "found")
_NO_RULE = Judge(lambda state, _: state)

Goal = Callable[[Flow, Move], bool]
Trail = tuple[Any, Move, Any] | None
"""The trail so far, a move, and the trail of the child that it calls."""


class TooLarge(Exception):
    """The search has passed `MAX_WORK` or `MAX_NESTING`."""


class _Recursive(Exception):
    """An agent is its own tool, so only the count of turns ends the descent."""


class Way(NamedTuple):
    """The shortest way through a flow to one exit, with what it leaves."""

    exit: Location
    env: Env
    state: int
    length: int
    trail: Trail


def counterexample(root: Call, judge: Judge) -> Trace | None:
    """A shortest trace that breaks the rule, or None if no run does. Raises `TooLarge`."""
    search = _Search(root, judge, None)
    trace = search.refine(greedy=judge.ceiling is not None)
    if trace and judge.ceiling is not None:
        search.work = MAX_WORK * 9 // 10  # The verdict is in, so a shorter trace is worth little.
        with suppress(TooLarge):
            return search.refine(greedy=False)
    return trace


def way_to(root: Call, goal: Goal) -> Trace:
    """A shortest trace that ends in a move that `goal` accepts. Empty if none is found."""
    with suppress(TooLarge):
        return _Search(root, _NO_RULE, goal).refine(greedy=False) or Trace()
    return Trace()


class _Search:
    """
    Attributes:
        greedy: For a count: keep only the highest at each place. It gives the same verdict much
            sooner, though not the shortest trace.
    """

    def __init__(self, root: Call, judge: Judge, goal: Goal | None) -> None:
        self.root, self.judge, self.goal = root, judge, goal
        self.tracked: set[Var] = set()
        self.work = self.depth = 0

    def refine(self, *, greedy: bool) -> Trace | None:
        self.greedy = greedy
        while True:
            self.known: dict[Any, list[Way] | None] = {}
            self.depth = 0
            try:
                ways = self.ways(self.root.flow, self.root.enter(EMPTY, self.tracked), 0, ())
            except _Recursive:
                self.tracked.add(TURNS)
                continue
            if not ways or ways[-1].exit != _FOUND:
                return None
            walk = _Walk(self)
            walk.through(self.root, ways[-1].trail, EMPTY, (self.root.flow.name,), ())
            if not walk.refused:
                return Trace(tuple(walk.steps))
            assert not walk.refused <= self.tracked
            self.tracked |= walk.refused

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > MAX_WORK or self.depth > MAX_NESTING:
            raise TooLarge

    def ways(self, flow: Flow, env: Env, state: int, inside: tuple[Place, ...]) -> list[Way]:
        """What a flow can do from these values. If it can break the rule, that way comes last."""
        key = (flow, env, state, inside)
        if key not in self.known:
            self.known[key] = None
            self.depth += 1
            ways = self._explore(flow, env, state, inside)
            self.depth -= 1
            if self.greedy:  # The counts at each exit come in rising order.
                ways = list({(way.exit, way.env): way for way in ways}.values())
            self.known[key] = ways
        found = self.known[key]
        if found is None:
            raise _Recursive
        return found

    def _explore(self, flow: Flow, first: Env, state: int, inside: tuple[Place, ...]) -> list[Way]:
        judge, tracked, order = self.judge, self.tracked, count()
        heap: list[tuple[int, int, Location, Env, int, Trail]]
        heap = [(0, next(order), flow.start, first, state, None)]
        best: dict[Any, int] = {}
        ways: dict[tuple[Location, Env, int], Way] = {}
        while heap:
            length, _, at, env, state, trail = heapq.heappop(heap)
            if at == _FOUND:
                return [*ways.values(), Way(at, EMPTY, BROKEN, length, trail)]
            key = (at, env) if self.greedy else (at, env, state)
            if best.get(key, -1) >= state:
                continue
            best[key] = state
            if at in EXITS:
                shared = frozenset(item for item in env if item[0][0] in ("left", "starts"))
                ways.setdefault((at, shared, state), Way(at, shared, state, length, trail))
            moves = flow.moves(at)
            self.spend(len(moves))
            for move in moves:
                after = apply(move.ops, env, tracked) if tracked else env
                if after is None:
                    continue
                now, total = state, length + move.length
                if move.prompts:
                    after, now = next_prompt(after, first), judge.carry(now)
                for seen in move.seen:
                    now = now if now == BROKEN else judge.step(now, _under(seen, inside))
                if now == BROKEN or (self.goal and self.goal(flow, move)):
                    heapq.heappush(
                        heap, (total, next(order), _FOUND, EMPTY, 0, (trail, move, None))
                    )
                elif move.call is None:
                    if best.get((move.to, after, now), -1) < now:
                        here = (trail, move, None)
                        heapq.heappush(heap, (total, next(order), move.to, after, now, here))
                else:
                    for to, way in self._returns(move, move.call, after, now, inside):
                        entry = (total + way.length, next(order), to, way.env, way.state)
                        heapq.heappush(heap, (*entry, (trail, move, way.trail)))
        return sorted(ways.values(), key=lambda way: way.state) if self.greedy else [*ways.values()]

    def _returns(
        self, move: Move, call: Call, env: Env, state: int, inside: tuple[Place, ...]
    ) -> Iterator[tuple[Location, Way]]:
        judge, entered = self.judge, call.enter(env, self.tracked)
        inside = inside or tuple(judge.inside.intersection(call.within))
        # A child adds the same to a count whatever it was, so one exploration serves them all.
        base = 0 if judge.ceiling is None else state
        ways = self.ways(call.flow, entered, state - base, inside)
        self.spend(len(ways))
        for way in ways:
            now = base + way.state
            if way.exit == _FOUND or (judge.ceiling is not None and now > judge.ceiling):
                yield _FOUND, way
            else:
                left = call.leave(env, entered, way.env) if entered or way.env else env
                yield (*move.to, way.exit), way._replace(env=left, state=now)


class _Everything(Container[Var]):
    def __contains__(self, _: object) -> bool:
        return True


class _Walk:
    """Follows a trail with every variable, and writes down its steps until the rule breaks.

    Attributes:
        refused: The variables that did not allow a move.
    """

    def __init__(self, search: _Search) -> None:
        self._search = search
        self.steps: list[Step] = []
        self.refused: set[Var] = set()
        self.state = 0

    def through(
        self, call: Call, trail: Trail, outer: Env, path: tuple[str, ...], inside: tuple[Place, ...]
    ) -> Env:
        judge, every, moves = self._search.judge, _Everything(), _unwind(trail)
        self._search.spend(len(moves))
        first = env = call.enter(outer, every)
        if isinstance(call.flow, MapFlow):
            items = sum(move.call is not None for move, _ in moves)
            self.steps.append(Step("begin", "", items, path))
        elif len(path) > 1 and not isinstance(call.flow, LeafFlow | ParallelFlow):
            self.steps.append(Step("begin", "", "tool" if call.is_tool else None, path))
        reply, item = 0, -1
        for move, child in moves:
            for op in move.ops:
                after = apply((op,), env, every)
                if after is None:
                    self.refused.add(op.var)
                env = env if after is None else after
            if move.prompts:
                env, self.state = next_prompt(env, first), judge.carry(self.state)
            here = (*path, *(label or str(item) for label in move.path))
            for seen in move.seen:
                self.state = judge.step(self.state, _under(seen, inside))
                if self.state == BROKEN and seen.kind == "start":
                    self.steps.append(Step("starts", seen.name, None, here))
                    return env
                if self.state == BROKEN:
                    break
            for step in move.steps:
                if step.kind == "call":
                    calls = self.steps[reply]
                    self.steps[reply] = calls._replace(value=(*calls.value, step.name))
                else:
                    reply = len(self.steps) if step.kind == "calls" else reply
                    self.steps.append(step._replace(path=here))
            if move.call and child:
                item += 1
                below = (*here, move.call.label or str(item))
                env = self.through(move.call, child, env, below, (*inside, *move.call.within))
            if self.state == BROKEN:
                return env
        return call.leave(outer, first, env)


def _unwind(trail: Trail) -> list[tuple[Move, Trail]]:
    moves = []
    while trail:
        trail, move, child = trail
        moves.append((move, child))
    return moves[::-1]


def _under(seen: Seen, inside: tuple[Place, ...]) -> Seen:
    return (
        seen._replace(detail=(*inside, *seen.detail)) if inside and seen.kind == "start" else seen
    )
