"""Holding a real run to the rules."""

from __future__ import annotations

from collections.abc import Sequence

from haltwise.states.check.catalog import Place
from haltwise.states.check.rules import BROKEN, Rule, Seen, bind
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph

Path = tuple[str, ...]


class Monitor:
    """Follows one thread of `target`. Report its events in order, and read `broken`.

    The arguments of `started`, `ended` and `moved` are the fields of `ToolStartEvent`,
    `ToolEndEvent` and `TransitionEvent`.
    """

    def __init__(self, target: Definition, rules: Sequence[Rule]) -> None:
        self._bound = bind(target, rules)
        self._afresh = isinstance(target, Graph)
        self.reset()

    @property
    def broken(self) -> list[Rule]:
        """The rules that have been broken so far."""
        states = zip(self._bound, self._states, strict=True)
        return [rule for (rule, _), state in states if state == BROKEN]

    def reset(self) -> None:
        """A new thread begins."""
        self._states = [0] * len(self._bound)
        self._places: dict[Path, Place] = {}

    def prompt(self) -> None:
        """The thread's next prompt begins. Resuming after a pause is not a new prompt."""
        self._states = [
            state if state == BROKEN else 0 if self._afresh else judge.carry(state)
            for (_, judge), state in zip(self._bound, self._states, strict=True)
        ]

    def started(self, path: Path, tool: str) -> None:
        above = (self._places.get(path[: end + 1]) for end in range(len(path)))
        self._see(Seen("start", tool, tuple(filter(None, above))))

    def ended(self, tool: str, status: str) -> None:
        self._see(Seen("end", tool, status))

    def moved(
        self, path: Path, machine: str, source: str, event: str, to: str, row: int | None
    ) -> None:
        self._see(Seen("enter", machine, source))
        if event != "accepted":  # There, `to` is in the table of the handoff's target.
            self._places[path] = (machine, to)
            self._see(Seen("enter", machine, to))
        if row is not None:
            self._see(Seen("row", machine, (row, event)))

    def _see(self, seen: Seen) -> None:
        for at, (_, judge) in enumerate(self._bound):
            if self._states[at] != BROKEN:
                self._states[at] = judge.step(self._states[at], seen)
