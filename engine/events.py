"""What a run reports as it goes.

An event's `path` names its machine: the root's name, then each node, branch, item index, member
or tool call (`name[n]`) on the way down.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from haltwise.budgets.errors import RunError
from haltwise.budgets.frozen import quick_init
from haltwise.budgets.usage import LedgerEntry
from haltwise.engine.interrupts import Interrupt
from haltwise.engine.items import RunItem, ToolStatus
from haltwise.states.until import SwarmTurn

Status = Literal["completed", "paused", "failed", "cancelled"]


@dataclass(frozen=True, slots=True)
class Event:
    """The base of all events."""

    path: tuple[str, ...]


@quick_init
@dataclass(frozen=True, slots=True)
class TransitionEvent(Event):
    """A row was taken, `at` seconds into the run.

    Attributes:
        machine: The agent, graph or swarm whose table has the row.
        row: Its place in the user's `table`, if it is one of theirs.
    """

    machine: str
    source: str
    event: str
    to: str
    at: float
    guard: str | None = None
    row: int | None = None


@dataclass(frozen=True, slots=True)
class TextDeltaEvent(Event):
    """A piece of a model's text."""

    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDeltaEvent(Event):
    """A piece of a model's reasoning.

    Attributes:
        attempt: Which of this agent run's requests it is from, counted from 1. A request may
            fail after some pieces, and those of the next start afresh.
    """

    text: str
    attempt: int


@dataclass(frozen=True, slots=True)
class ToolArgumentsDeltaEvent(Event):
    """A piece of the JSON text of a call's arguments. `attempt` is as in `ReasoningDeltaEvent`."""

    tool: str
    call_id: str
    text: str
    attempt: int


@dataclass(frozen=True, slots=True)
class PartialOutputEvent(Event):
    """A structured output as far as it has come, which is not yet validated.

    Attributes:
        output: Of the `output_type`. A required field that has yet to come is None.
        attempt: As in `ReasoningDeltaEvent`. A new number voids the outputs before it.
    """

    output: Any
    attempt: int


@dataclass(frozen=True, slots=True)
class RunItemEvent(Event):
    """An item has been added to the run."""

    item: RunItem


@dataclass(frozen=True, slots=True)
class MachineStartEvent(Event):
    """An agent, graph, swarm or fan has started."""

    kind: Literal["agent", "graph", "swarm", "fan"]
    name: str


@dataclass(frozen=True, slots=True)
class MachineEndEvent(Event):
    """A machine's ending. It is "cancelled" if stopped from outside, with no error of its own."""

    status: Status
    error: RunError | None


@dataclass(frozen=True, slots=True)
class RequestEvent(Event):
    """A model request has been settled on the ledger."""

    entry: LedgerEntry


@dataclass(frozen=True, slots=True)
class RetryEvent(Event):
    """A failed request will be sent again after `delay` seconds, to `model`."""

    error: RunError
    delay: float
    model: str


@dataclass(frozen=True, slots=True)
class ToolStartEvent(Event):
    """A tool has started."""

    tool: str
    call_id: str


@dataclass(frozen=True, slots=True)
class ToolProgressEvent(Event):
    """What a tool gave to `ctx.emit`. From a graph's function, `call_id` is empty."""

    tool: str
    call_id: str
    data: Any


@dataclass(frozen=True, slots=True)
class ToolEndEvent(Event):
    """A tool has ended."""

    tool: str
    call_id: str
    status: ToolStatus


@dataclass(frozen=True, slots=True)
class ToolDeniedEvent(Event):
    """A call was denied. `policy` and `argument` are those of its `Denial`.

    If it `ran`, what was denied is its result. Otherwise it has no start or end event.
    """

    agent: str
    tool: str
    call_id: str
    policy: str
    argument: str
    ran: bool


@dataclass(frozen=True, slots=True)
class InterruptEvent(Event):
    """An interrupt has been put to a human."""

    interrupt: Interrupt


@dataclass(frozen=True, slots=True)
class NodeStartEvent(Event):
    """A graph's node has started."""

    node: str


@dataclass(frozen=True, slots=True)
class NodeEndEvent(Event):
    """A node has ended. `output` is None if an output guardrail further out has yet to see it.

    A node that was stopped from outside has no `error`, and has not `completed`.
    """

    node: str
    output: Any
    error: RunError | None
    completed: bool


@dataclass(frozen=True, slots=True)
class SwarmTurnStartEvent(Event):
    """A member's turn has started."""

    member: str
    number: int


@dataclass(frozen=True, slots=True)
class SwarmTurnEndEvent(Event):
    """A member's turn has ended. `turn` is None if it failed, or a guardrail has yet to see it."""

    member: str
    number: int
    turn: SwarmTurn | None


@dataclass(frozen=True, slots=True)
class SwarmHandoffEvent(Event):
    """The turn has passed to another member."""

    source: str
    target: str


@dataclass(frozen=True, slots=True)
class SwarmTurnInterruptEvent(Event):
    """A member's turn is waiting for a human."""

    member: str
    number: int
    interrupts: tuple[Interrupt, ...]


class Unread:
    """A buffer that is never full, for a reader who may itself be waiting for the run."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self.append = self._events.append

    def __len__(self) -> int:
        return 0

    def take(self) -> list[Event]:
        taken = self._events[:]
        del self._events[: len(taken)]  # A tool's thread may be adding more.
        return taken


class WithoutText:
    """A listener's buffer that hears what a run spent and where it went, and none of its text."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def __len__(self) -> int:
        return len(self._buffer)

    def append(self, event: Event) -> None:
        if isinstance(event, MachineEndEvent):
            self._buffer.append(replace(event, error=None))
        elif isinstance(event, NodeEndEvent):
            self._buffer.append(replace(event, output=None, error=None))
        elif isinstance(event, SwarmTurnEndEvent):
            self._buffer.append(replace(event, turn=None))
        elif not isinstance(event, _WITH_TEXT):
            self._buffer.append(event)


_WITH_TEXT = (
    TextDeltaEvent,
    ReasoningDeltaEvent,
    ToolArgumentsDeltaEvent,
    PartialOutputEvent,
    ToolProgressEvent,
    RunItemEvent,
    RetryEvent,
    InterruptEvent,
    SwarmTurnInterruptEvent,
)
