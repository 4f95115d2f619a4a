"""Holding a real run to the rules."""

from __future__ import annotations

from collections.abc import Sequence

from haltwise.states.check.index import Code, TableState
from haltwise.states.check.rules import BROKEN, Rule, Seen, bind
from haltwise.states.contents import node_in
from haltwise.states.definition import Definition
from haltwise.states.policy.catalog import Catalog

Path = tuple[str, ...]


class Monitor:
    """A watcher of one real thread of `target`. Report its events in order, and read `broken`.

    The methods' arguments are the fields of the events for tools, nodes and transitions.
    """

    def __init__(self, target: Definition, rules: Sequence[Rule]) -> None:
        self._target, self._bound = target, bind(target, rules)
        tools = [use for use in Catalog.of(target).members if use.tool]
        self._tools = {use.label: use.code for use in tools}
        self._named = {use.name: use.code for use in tools}
        self.reset()

    @property
    def broken(self) -> list[Rule]:
        """The rules that have been broken so far."""
        states = zip(self._bound, self._states, strict=True)
        return [rule for (rule, _), state in states if state == BROKEN]

    def reset(self) -> None:
        """A new thread begins."""
        self._states = [0] * len(self._bound)
        self._places: dict[Path, TableState] = {}

    def prompt(self) -> None:
        """The thread's next prompt begins. Resuming after a pause is not a new prompt."""
        self._states = [
            state if state == BROKEN else automaton.carry(state)
            for (_, automaton), state in zip(self._bound, self._states, strict=True)
        ]

    def started(self, path: Path, tool: str) -> None:
        self._see(Seen("start", self._tool(path, tool), self._above(path)))

    def ended(self, tool: str, status: str, path: Path = ()) -> None:
        self._see(Seen("end", self._tool(path, tool), status))

    def node_started(self, path: Path, node: str) -> None:
        self._see(Seen("start", self._function((*path, node)), self._above(path)))

    def node_ended(self, path: Path, node: str, completed: bool) -> None:
        self._see(Seen("end", self._function((*path, node)), "ok" if completed else "failed"))

    def moved(
        self, path: Path, machine: str, source: str, event: str, to: str, row: int | None
    ) -> None:
        self._see(Seen("enter", machine, source))
        if event != "accepted":  # There, `to` is in the table of the handoff's target.
            self._places[path] = (machine, to)
            self._see(Seen("enter", machine, to))
        if row is not None:
            self._see(Seen("row", machine, (row, event)))

    def _above(self, path: Path) -> tuple[TableState, ...]:
        places = (self._places.get(path[: end + 1]) for end in range(len(path)))
        return tuple(filter(None, places))

    def _tool(self, path: Path, name: str) -> Code | None:
        """A run that the user's own code starts is not in the definition, so names must do."""
        agent, _ = self._places.get(path, ("", ""))
        return self._tools.get((agent, name)) or self._named.get(name)

    def _function(self, path: Path) -> Code | None:
        """The function of the node at `path`, if it is one of the target's."""
        part: object = self._target
        node = None
        for label in path[1:]:
            node = node_in(part, label)
            part = node and node.target
        return node

    def _see(self, seen: Seen) -> None:
        for at, (_, automaton) in enumerate(self._bound):
            if self._states[at] != BROKEN:
                self._states[at] = automaton.step(self._states[at], seen)
