"""The one table type. Agents, graphs and swarms compile to it, and `transitions` executes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import transitions

from haltwise.states.row import Row

if TYPE_CHECKING:
    from haltwise.states.agent import Handoff

ANY = "*"
"""As a source: every state but `done`."""


@dataclass(frozen=True, slots=True)
class Edge:
    """A compiled row.

    Attributes:
        spends: The budgets that taking it is charged to. One that cannot pay stops the run.
        row: The user's row that it came from, with its guard, limit and delay.
        number: That row's place in the user's table.
        handoff: Where a row to another agent leads.
    """

    source: str
    event: str
    to: str
    spends: tuple[str, ...] = ()
    row: Row | None = None
    number: int | None = None
    handoff: Handoff | None = None

    @property
    def guard(self) -> str | None:
        return self.row.guard.name if self.row and self.row.guard else None

    @property
    def limit(self) -> int | None:
        return self.row.limit if self.row else None


class Cursor(Protocol):
    """A running machine, as its table sees it. Its two methods are the conditions."""

    state: str

    def matches(self, edge: Edge) -> bool:
        """Whether a user's row has firings left and its guard holds."""

    def affords(self, edge: Edge) -> bool:
        """Whether the budgets can pay for the edge. It comes last, so True takes the edge."""


class _Transition(transitions.Transition):
    """Without the callback slots, which no table uses, and the log lines that they write."""

    dest: str

    def execute(self, event_data: transitions.EventData) -> bool:
        for condition in self.conditions:
            if not condition.check(event_data):
                return False
        cursor: Any = event_data.model
        cursor.state = self.dest
        return True


class _Event(transitions.Event):
    """Likewise. The first transition whose conditions hold is taken."""

    def _trigger(self, event_data: transitions.EventData) -> bool:
        cursor: Any = event_data.model
        for transition in self.transitions[cursor.state]:  # noqa: SIM110 - a generator is slower
            if transition.execute(event_data):
                return True
        return False


class _Machine(transitions.Machine):
    event_cls = _Event
    transition_cls = _Transition


@dataclass(frozen=True)
class Table:
    """Immutable, so one table serves any number of runs at once. The first state is the initial."""

    name: str
    states: tuple[str, ...]
    edges: tuple[Edge, ...]

    @classmethod
    def of(cls, name: str, states: Iterable[str], edges: Iterable[Edge]) -> Table:
        """Add the state `done`, and write out the edges from `ANY`."""
        live, written = tuple(states), []
        for edge in edges:
            if edge.source == ANY:
                written += [Edge(state, edge.event, edge.to, edge.spends) for state in live]
            else:
                written.append(edge)
        return cls(name, (*live, "done"), tuple(written))

    @cached_property
    def triggers(self) -> Mapping[str, Mapping[str, Callable[[Cursor], bool]]]:
        """`triggers[state][event](cursor)` takes the first edge whose conditions hold."""
        machine = _Machine(
            model=None,
            states=list(self.states),
            initial=self.states[0],
            auto_transitions=False,
            queued=False,
            send_event=True,
        )
        triggers: dict[str, dict[str, Callable[[Cursor], bool]]] = {s: {} for s in self.states}
        for edge in self.edges:
            machine.add_transition(edge.event, edge.source, edge.to, _conditions(edge))
            triggers[edge.source][edge.event] = machine.events[edge.event].trigger
        return triggers


def _conditions(edge: Edge) -> list[Any]:
    def matches(event: Any) -> Any:
        return event.model.matches(edge)

    def affords(event: Any) -> Any:
        return event.model.affords(edge)

    return [matches, affords] if edge.row else [affords]
