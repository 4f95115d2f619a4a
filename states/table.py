"""The one table type. Agents, graphs and swarms compile to it, and `transitions` executes it.

A running machine is a `Cursor`. It moves only by `Position.triggers`. There `transitions` tries the
edges for the event in order, asks the cursor whether each is allowed, and enters the destination
of the first that is. Entering is what charges the edge and runs the state's code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter, is_
from typing import Any, Literal, Protocol

import transitions

from haltwise.budgets.frozen import quick_init
from haltwise.states.counters import Op
from haltwise.states.row import Row

ANY = "*"
"""As a source: every state but `done`."""

# fmt: off
Budget = Literal[
    # Charged by `pay_for`: on the ledger, and then in the machine itself.
    "turn", "tool_calls", "tokens", "answer", "handler", "prompt",
    # Charged by the edge's own `ops`.
    "step", "handoff",
    # Charged as the state is entered: the next attempt has one retry more, the doubt is put to a
    # human or `next_prompt` is no longer due, and the member's first row takes a swarm's turn.
    "retry", "doubt", "member_turn",
]
# fmt: on


@quick_init
@dataclass(frozen=True, slots=True)
class Edge:
    """A compiled row.

    Attributes:
        spends: The budgets that taking it is charged to. One that cannot pay stops the run.
        ops: What it tests and changes of the table's counters.
        row: The user's row that it came from, with its guard and delay.
        number: That row's place in the user's table.
        handoff: The `Handoff` that a row to another agent makes.
        into: The table that `to` is a state of, if that is another agent's.
    """

    source: str
    event: str
    to: str
    spends: tuple[Budget, ...] = ()
    ops: tuple[Op, ...] = ()
    row: Row | None = None
    number: int | None = None
    handoff: Any = None
    into: Table | None = None
    is_tested: bool = field(init=False, compare=False, repr=False)
    """Whether a counter, a guard or its target's state decides if it is taken."""

    def __post_init__(self) -> None:
        is_tested = self.ops or self.into or (self.row and self.row.guard)
        object.__setattr__(self, "is_tested", bool(is_tested))

    @property
    def guard(self) -> str | None:
        return self.row.guard.name if self.row and self.row.guard else None

    @property
    def limit(self) -> int | None:
        return self.row.limit if self.row else None


class Cursor(Protocol):
    """A running machine, as its table sees it. An event's one argument is its `value`."""

    position: Position
    """Where it is. Only `transitions` moves it from where it begins."""

    def matches(self, edge: Edge, value: Any) -> bool:
        """The condition of an edge that `is_tested`. No condition changes anything."""

    def affords(self, budget: Budget, value: Any) -> bool:
        """The condition of each budget that an edge `spends`."""

    def entered(self, source: Position, edge: Edge, value: Any) -> None:
        """The edge has been taken."""


class Position(transitions.State):
    """One state of one table.

    Attributes:
        place: Its name.
        phase: Which of a machine's methods is its code.
    """

    # The library's `name` is a property, which each trigger reads twice.
    __slots__ = ("name", "phase", "place", "table")
    name: Any

    def __init__(self, table: Table, place: str, phase: str) -> None:
        super().__init__(place)
        self.table, self.name, self.place, self.phase = table, place, place, phase

    def enter(self, event_data: Any) -> None:
        event_data.model.entered(event_data.state, event_data.transition.edge, event_data.args[0])

    @cached_property
    def triggers(self) -> Mapping[str, Callable[[Cursor, Any], bool]]:
        """`triggers[event](cursor, value)` takes the first edge that is allowed."""
        machine, events = self.table.machine, dict[str, transitions.Event]()
        for edge in self.table.leaving(self.place):
            to = (edge.into or self.table).positions[edge.to]
            event = events.setdefault(edge.event, transitions.Event(edge.event, machine))
            event.add_transition(_Transition(self, to, edge))
        return {name: event.trigger for name, event in events.items()}


class _Transition(transitions.Transition):
    """The library's transition for one edge, without the callback lists that no table fills.

    Going through those empty lists, and logging each, took a fifth of a graph node's time.
    """

    def __init__(self, source: Position, to: Position, edge: Edge) -> None:
        super().__init__(source.place, to.place)
        self.edge, self._to = edge, to

    def execute(self, event_data: Any) -> bool:
        cursor, edge = event_data.model, self.edge
        if edge.is_tested and not cursor.matches(edge, event_data.args[0]):
            return False
        for budget in edge.spends:
            if not cursor.affords(budget, event_data.args[0]):
                return False
        event_data.machine.set_state(self._to, cursor)
        self._to.enter(event_data)
        return True


class _LibraryMachine(transitions.Machine):
    """The library's machine, for cursors that hold their state as a `Position`."""

    # The library has these as properties, and each trigger reads them. Slots are quicker.
    __slots__ = ("finalize_event", "prepare_event")
    has_queue: Any = False
    get_model_state: Any = attrgetter("position")
    # Each move calls this twice, with those empty lists. `is_` does nothing, and does it in C.
    callbacks: Any = is_

    def set_state(self, state: Any, model: Any = None) -> None:
        model.position = state


class Table:
    """A machine's states and edges, which its runs share. The first state is the initial one.

    Args:
        phases: The `phase` of each state. `done` is added.
        link: Gives the edges that stand for one, where those lead into other tables. Tables can
            lead into each other, so it is called late.
    """

    def __init__(
        self,
        name: str,
        phases: Mapping[str, str],
        edges: Iterable[Edge],
        link: Callable[[Edge], Iterable[Edge]] = lambda edge: (edge,),
    ) -> None:
        self.name, self._link = name, link
        self._phases = {**phases, "done": "done"}
        self.states = tuple(self._phases)
        self.edges = tuple(
            written
            for edge in edges
            for written in (
                [replace(edge, source=state) for state in phases] if edge.source == ANY else [edge]
            )
        )

    @cached_property
    def positions(self) -> Mapping[str, Position]:
        return {place: Position(self, place, phase) for place, phase in self._phases.items()}

    @cached_property
    def machine(self) -> transitions.Machine:
        """It has no model of its own, so it keeps nothing of any run."""
        states = list(self.positions.values())
        return _LibraryMachine(
            None, states, states[0], auto_transitions=False, prepare_event=[], finalize_event=[]
        )

    @cached_property
    def rows(self) -> Mapping[str, Mapping[str, list[Edge]]]:
        """`rows[state][event]`: the edges in the order in which they are tried."""
        rows: dict[str, dict[str, list[Edge]]] = {state: {} for state in self.states}
        for edge in self.edges:
            rows[edge.source].setdefault(edge.event, []).append(edge)
        return rows

    def leaving(self, state: str) -> Iterator[Edge]:
        for edges in self.rows[state].values():
            for edge in edges:
                yield from self._link(edge)
