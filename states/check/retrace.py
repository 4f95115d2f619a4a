"""From a way that a search has found to a trace, with a test of whether it can really happen."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from haltwise.states.check.flow import EMPTY, Child, Env, Move, apply, next_prompt
from haltwise.states.check.graphs import LeafFlow, MapFlow, ParallelFlow
from haltwise.states.check.index import TableState, name_in_rule
from haltwise.states.check.rules import BROKEN, Automaton, Seen
from haltwise.states.check.trace import Trace, TraceStep
from haltwise.states.counters import Var

MAX_STEPS = 20_000

Trail = tuple[Any, Move, Any] | None
"""The trail so far, a move, and the trail of the child that it calls."""


class TooLarge(Exception):
    """A search or a trace has passed its limit."""


class _Everything(Container[Var]):
    """The set of all variables."""

    def __contains__(self, _: object) -> bool:
        return True


EVERYTHING = _Everything()


class Retrace:
    """A second pass along a trail, with every variable. It writes the steps until the rule breaks.

    Attributes:
        refused: The variables that did not allow a move.
    """

    def __init__(self, root: Child, automaton: Automaton, trail: Trail) -> None:
        self._judge = automaton
        self.steps: list[TraceStep] = []
        self.refused: set[Var] = set()
        self.state = 0
        self.through(root, trail, EMPTY, (root.flow.name,), ())
        self.trace = Trace(tuple(self.steps))

    def through(
        self,
        child: Child,
        trail: Trail,
        outer: Env,
        path: tuple[str, ...],
        inside: tuple[TableState, ...],
    ) -> Env:
        automaton, moves = self._judge, _unwind(trail)
        if len(self.steps) > MAX_STEPS:
            raise TooLarge
        first = env = child.enter(outer, EVERYTHING)
        if isinstance(child.flow, MapFlow):
            items = sum(move.child is not None for move, _ in moves)
            self.steps.append(TraceStep("begin", "", items, path))
        elif len(path) > 1 and not isinstance(child.flow, LeafFlow | ParallelFlow):
            self.steps.append(TraceStep("begin", "", "tool" if child.is_tool else None, path))
        reply, item = 0, -1
        for move, its_trail in moves:
            for op in move.ops:
                after = apply((op,), env, EVERYTHING)
                if after is None:
                    self.refused.add(op.var)
                env = env if after is None else after
            if move.prompts:
                env, self.state = next_prompt(env, first), automaton.carry(self.state)
            here = (*path, *(label or str(item) for label in move.path))
            for seen in move.seen:
                before, self.state = self.state, automaton.step(self.state, under(seen, inside))
                given = (
                    automaton.arguments[before]
                    if automaton.arguments and before != self.state
                    else {}
                )
                if given:
                    self._give(reply, given)
                if self.state == BROKEN and seen.kind == "start":
                    shown = (given,) if given else ()
                    self.steps.append(
                        TraceStep("starts", name_in_rule(seen.subject), None, here, shown)
                    )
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
            if move.child and its_trail:
                item += 1
                below = (*here, move.child.label or str(item))
                env = self.through(move.child, its_trail, env, below, (*inside, *move.child.within))
            if self.state == BROKEN:
                return env
        return child.leave(outer, first, env)

    def _give(self, reply: int, arguments: Mapping[str, Any]) -> None:
        """They are those of the reply's last call so far."""
        step = self.steps[reply]
        earlier = [*step.arguments, *[{}] * len(step.value)][: len(step.value) - 1]
        self.steps[reply] = step._replace(arguments=(*earlier, arguments))


def _unwind(trail: Trail) -> list[tuple[Move, Trail]]:
    moves = []
    while trail:
        trail, move, child = trail
        moves.append((move, child))
    return moves[::-1]


def under(seen: Seen, inside: tuple[TableState, ...]) -> Seen:
    """What a flow has seen, with the places of the machines above it."""
    return (
        seen._replace(detail=(*inside, *seen.detail)) if inside and seen.kind == "start" else seen
    )
