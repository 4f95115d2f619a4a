"""What each flow can reach, and the least that it must spend on the way."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence, Set
from functools import cache, cached_property
from itertools import count, repeat
from typing import NamedTuple

from haltwise.states.check.agents import ASKED
from haltwise.states.check.flow import (
    EMPTY,
    EXITS,
    FINISHED,
    TURNS_LEFT,
    Child,
    Env,
    Flow,
    Location,
    Move,
    apply,
)
from haltwise.states.check.graphs import MapFlow, ParallelFlow
from haltwise.states.check.paths import Arc, Walks
from haltwise.states.check.rules import Seen
from haltwise.states.check.swarms import UNTIL
from haltwise.states.counters import Var
from haltwise.states.row import DONE, Row

SPARE = 5_000
"""How many combinations of counts `least` follows, beyond a few for each location."""


class Reach:
    """What some prompt of a thread might reach in a flow, whatever the limits, nearest first.

    Attributes:
        seen: Each thing that a rule can observe, with the first move that shows it.
        ahead: Each location, with its moves that neither give up nor begin another prompt.
    """

    def __init__(self, flow: Flow) -> None:
        self.moves: dict[Move, None] = {}
        self.seen: dict[Seen, Move] = {}
        self.ahead: dict[Location, list[Move]] = {flow.start: []}
        waiting: dict[Seen, list[tuple[Location, Move]]] = {}
        queue = deque((flow.start, move) for move in flow.moves(flow.start))
        while queue:
            at, move = queue.popleft()
            if move.needs and move.needs not in self.seen:
                waiting.setdefault(move.needs, []).append((at, move))
                continue
            self.moves[move] = None
            if not (move.prompts or _quits(move.to)):
                self.ahead[at].append(move)
            for seen in move.seen:
                self.seen.setdefault(seen, move)
                queue += waiting.pop(seen, ())
            for to in onward(move):
                if to not in self.ahead:
                    self.ahead[to] = []
                    queue += zip(repeat(to), flow.moves(to))
        self.children = {move: move.child for move in self.moves if move.child}

    def named(self, name: str) -> list[Location]:
        """The locations whose moves come from the flow's method of that name."""
        return [at for at in self.ahead if at[0] == name]

    @cached_property
    def variables(self) -> set[Var]:
        return {op.var for move in self.moves for op in move.ops}


class Least(NamedTuple):
    """The lower bounds on what a first prompt spends of one variable.

    Attributes:
        to_finish: Infinite if it cannot.
        to_rows: Each row to `DONE` that it can take, with what it has spent by then.
    """

    to_finish: float
    to_rows: list[tuple[Row, float]]


def onward(move: Move) -> Sequence[Location]:
    return [(*move.to, how) for how in EXITS] if move.child else (move.to,)


def _quits(to: Location) -> bool:
    return to[0] in ("exit", "ended") and FINISHED not in (to, to[-1])


def _row_to_done(move: Move) -> Row | None:
    row = move.edge and move.edge.row
    return row if row and row.to is DONE else None


def _cap_of(move: Move, tracked: Set[Var]) -> tuple[Var, int] | None:
    for op in move.ops:
        if op.cap is not None and op.var not in tracked:
            return op.var, op.cap
    return None


class Survey:
    """A record of what each flow can reach, worked out once for the findings and the bound."""

    def __init__(self) -> None:
        self.reach: Callable[[Flow], Reach] = cache(Reach)
        self.unfold = cache(self._unfold)
        self._least: dict[tuple[Flow, Var], Least | None] = {}

    def _unfold(
        self,
        flow: Flow,
        starts: Sequence[Location],
        env: Env,
        tracked: Set[Var],
        limit: float,
        endless: Set[Move],
    ) -> Walks | None:
        """One prompt's walks between places, each a location with the values of `tracked`.

        `starts` are its first places. None if it has more than `limit`, or takes one of `endless`.
        """
        ahead, queue, arcs = self.reach(flow).ahead, [(at, env) for at in starts], list[Arc]()
        places = {place: number for number, place in enumerate(queue)}
        for source, (at, before) in enumerate(queue):
            for move in ahead[at]:
                after = apply(move.ops, before, tracked)
                if after is None:
                    continue
                if move in endless:
                    return None
                capped = _cap_of(move, tracked)
                for to in onward(move):
                    number = places.setdefault(place := (to, after), len(queue))
                    if number == len(queue):
                        queue.append(place)
                    arcs.append((source, number, move, capped))
            if len(queue) > limit:
                return None
        return Walks(len(queue), arcs)

    def least(self, flow: Flow, var: Var) -> Least | None:
        """None if it is too much work to find."""
        if (flow, var) not in self._least:
            self._least[flow, var] = None  # What an agent that is its own tool finds meanwhile.
            self._least[flow, var] = self._measure(flow, var)
        return self._least[flow, var]

    def turns_to_finish(self, flow: Flow) -> float:
        if flow.remembers:  # A later visit may need fewer than the first.
            return 0
        if isinstance(flow, ParallelFlow) and flow.fan.on_error == "stop":
            return sum(self.turns_to_finish(child.flow) for child in flow.children)
        least = None if isinstance(flow, MapFlow | ParallelFlow) else self.least(flow, TURNS_LEFT)
        return least.to_finish if least else 0

    def _measure(self, flow: Flow, var: Var) -> Least | None:
        """Dijkstra's algorithm, until it has finished and taken every row to `DONE`."""
        reach, followed = self.reach(flow), (UNTIL, ASKED) if var == TURNS_LEFT else (UNTIL,)
        tracked = {each for each in reach.variables if each.lifetime == "visit" or each in followed}
        wanted = {id(row) for row in map(_row_to_done, reach.moves) if row}
        to_finish, to_rows, order = math.inf, [], count()
        heap: list[tuple[float, int, Location, Env]] = [(0, next(order), flow.start, EMPTY)]
        done: set[tuple[Location, Env]] = set()
        soonest: dict[Location, float] = {}
        met: set[Seen] = set()
        waiting: dict[Seen, list[tuple[Move, Env]]] = {}
        while heap and (wanted or to_finish == math.inf):
            spent, _, at, env = heapq.heappop(heap)
            if (at, env) in done:
                continue
            done.add((at, env))
            if len(done) > SPARE + 4 * len(reach.ahead):
                return None
            # A way that came here a turn sooner does as well: its next request offers every tool.
            plain = all(item[0] == ASKED for item in env)
            if plain and soonest.setdefault(at, spent) < spent:
                continue
            if at == FINISHED:
                to_finish = min(to_finish, spent)
            queue = [(move, env) for move in reach.ahead[at]]
            for move, before in queue:
                if move.needs and move.needs not in met:
                    waiting.setdefault(move.needs, []).append((move, before))
                elif (after := apply(move.ops, before, tracked)) is not None:
                    total = spent + sum(op.counts for op in move.ops if op.var == var)
                    if (row := _row_to_done(move)) and id(row) in wanted:
                        wanted.remove(id(row))
                        to_rows.append((row, total))
                    for seen in move.seen:
                        met.add(seen)
                        queue += waiting.pop(seen, ())
                    for to in onward(move):
                        if (to, after) not in done:
                            more = self._spent_by(move.child, to, var) if move.child else 0
                            heapq.heappush(heap, (total + more, next(order), to, after))
        return Least(to_finish, to_rows)

    def _spent_by(self, child: Child, to: Location, var: Var) -> float:
        turns = self.turns_to_finish(child.flow) if (var, to[-1]) == (TURNS_LEFT, FINISHED) else 0
        # A child that cannot finish has a finding of its own, which this would only repeat.
        return turns if turns < math.inf else 0
