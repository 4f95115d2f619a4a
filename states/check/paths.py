"""The heaviest walk through a directed graph, some of whose arcs can be taken only so often."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import add
from typing import Any

Weights = tuple[float, ...]
"""Several measures, each of which has its own heaviest walk."""


Arc = tuple[int, int, Hashable, tuple[Hashable, int] | None]
"""A source, a destination, the label that it is weighed by, and any counter with its cap.

Arcs with the same counter are taken at most that many times in all.
"""


def plus(a: Weights, b: Weights) -> Weights:
    return tuple(map(add, a, b))


def larger(a: Weights, b: Weights) -> Weights:
    return a if a == b else tuple(map(max, a, b))


def times(count: float, amount: float) -> float:
    """Unbounded times zero is zero."""
    return count * amount if count and amount else 0


def scaled(count: float, weights: Weights) -> Weights:
    return weights if count == 1 else tuple([times(count, each) for each in weights])


def components(size: int, arcs: Iterable[tuple[int, int]]) -> list[int]:
    """The strongly connected component of each node. No arc leads to a lower number."""
    ahead: list[list[int]] = [[] for _ in range(size)]
    behind: list[list[int]] = [[] for _ in range(size)]
    for source, to in arcs:
        ahead[source].append(to)
        behind[to].append(source)
    finished, entered, stack = [], [False] * size, list(range(size))
    while stack:
        node = stack.pop()
        if node < 0:
            finished.append(~node)
        elif not entered[node]:
            entered[node] = True
            stack += (~node, *ahead[node])
    found = [-1] * size
    for number, leader in enumerate(reversed(finished)):
        stack = [leader]
        while stack:
            node = stack.pop()
            if found[node] < 0:
                found[node] = number
                stack += behind[node]
    return found


class Walks:
    """The walks through one graph, which can be weighed in several ways.

    Within a component, a walk is a stretch of uncapped arcs, and then one more after each capped.
    """

    def __init__(self, size: int, arcs: Sequence[Arc]) -> None:
        self._part = part = components(size, (arc[:2] for arc in arcs))
        self._inner = [arc for arc in arcs if part[arc[0]] == part[arc[1]]]
        self._leaving = [arc for arc in arcs if part[arc[0]] != part[arc[1]]]
        self._leaving.sort(key=lambda arc: -part[arc[0]])
        uncapped = [arc for arc in self._inner if not arc[-1]]
        self._stretches = Walks(size, uncapped) if len(uncapped) < len(self._inner) else None

    def heaviest(self, weights: Mapping[Any, Weights], zero: Weights) -> list[Weights]:
        """For each node, an upper bound on any walk from it. With no capped cycle it is exact."""
        part = self._part
        stretch = self._stretches.heaviest(weights, zero) if self._stretches else None
        loops = self._loops(weights, stretch, zero)
        beyond = dict(loops)

        def from_node(node: int) -> Weights:
            rest = beyond.get(part[node], zero)
            return plus(stretch[node], rest) if stretch else rest

        for source, to, label, _ in self._leaving:
            number, walk = part[source], from_node(to)
            if label in weights:
                walk = plus(walk, weights[label])
            if number in loops:
                walk = plus(walk, loops[number])
            if walk is not zero:
                beyond[number] = larger(beyond[number], walk) if number in beyond else walk
        return [*map(from_node, range(len(part)))]

    def _loops(
        self, weights: Mapping[Any, Weights], stretch: list[Weights] | None, zero: Weights
    ) -> dict[int, Weights]:
        """The most that going round in each component can add."""
        rounds: dict[tuple[int, Hashable, float], Weights] = {}
        for source, to, label, capped in self._inner:
            if stretch and not capped:
                continue  # The stretches have it.
            counter, cap = capped or (None, math.inf)
            each = weights.get(label, zero)
            each = plus(each, stretch[to]) if stretch else each
            key = (self._part[source], counter, cap)
            rounds[key] = larger(rounds.get(key, zero), each)
        loops: dict[int, Weights] = {}
        for (number, _, cap), each in rounds.items():
            loops[number] = plus(loops.get(number, zero), scaled(cap, each))
        return loops
