"""What a run gives back, however it ended."""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic

from haltwise.budgets.errors import RunError
from haltwise.budgets.ledger import Charge
from haltwise.budgets.usage import LedgerEntry, Usage
from haltwise.engine.content import picklable, shown
from haltwise.engine.copies import copied
from haltwise.engine.events import Status, TransitionEvent
from haltwise.engine.interrupts import Interrupt
from haltwise.engine.items import RunItem, ToolResultItem, items_of
from haltwise.engine.journal.summaries import Standing
from haltwise.providers.items import AssistantMessage, LLMInputContentItem, Message
from haltwise.states.agent import Agent, OutputT
from haltwise.states.definition import Definition
from haltwise.states.pickling import survives_pickle
from haltwise.states.table import Edge
from haltwise.states.until import Described, Until

Moves = list[Any]
"""The four arguments of `transition` for each row taken, end to end.

A tuple for each would be a fifth of what the garbage collector has to walk in a long run.
"""

_NAMES_A_KEY = re.compile(r"(?i)(api_?key|secret(_\w*key)?|password|token|headers)$")


def transition(path: tuple[str, ...], table: str, edge: Edge, at: float) -> TransitionEvent:
    return TransitionEvent(
        path, table, edge.source, edge.event, edge.to, at, edge.guard, edge.number
    )


@dataclass(eq=False, repr=False, kw_only=True)
class RunResult(Generic[OutputT]):
    """The result of one prompt.

    Attributes:
        final_output: None unless the run completed.
        new_items: What this prompt led to.
        state: The agent's table state, the graph's last node or the swarm's last member.
        error: The winning cause of a failed run.
        errors: Every cause, ranked, and then those that were handled.
        outputs: A graph's latest output of each node.
        usage_by: A graph's usage for each node that reached a model, or a swarm's for each member.
        stopped_by: The part of a swarm's `until` that ended it.
        summary: What `HistoryWindow(summarize=...)` has made of the oldest messages.
    """

    status: Status
    final_output: OutputT
    new_items: list[RunItem]
    last_agent: Agent[Any] | None
    state: str | None
    usage: Usage
    interrupts: list[Interrupt]
    error: RunError | None
    errors: list[RunError]
    outputs: Mapping[str, Any]
    usage_by: Mapping[str, Usage]
    stopped_by: Until | None
    summary: str | None = None
    thread_id: str | None = None

    _target: Definition | None = None
    _earlier: Sequence[Standing]
    _prompt: Sequence[Message]
    _messages: Sequence[Message]
    _moves: Moves
    _charges: Sequence[Charge]
    _resume: Any = field(default=None, init=False)
    """What `Runner.aresume` needs to go on from this pause, or `aretry` from this failure."""

    @cached_property
    def conversation_history(self) -> list[RunItem]:
        """The thread's earlier items, the prompt, and `new_items`."""
        earlier = (item for each in self._earlier for item in (*each.prompt, *each.items))
        prompt = items_of(self._target.name if self._target else "", self._prompt)
        return [*map(_unshared, earlier), *prompt, *self.new_items]

    @cached_property
    def transitions(self) -> list[TransitionEvent]:
        """Each row taken. Runs that a tool's code started have theirs in their own results."""
        parts = iter(self._moves)
        return [*map(transition, parts, parts, parts, parts)]

    @cached_property
    def ledger(self) -> list[LedgerEntry]:
        """One entry for each request under this run."""
        return [charge.entry() for charge in self._charges]

    def to_input_list(self) -> list[LLMInputContentItem]:
        """The history as the model last saw it, or a graph's prompt and output.

        Append a message to make the next prompt.
        """
        if self.outputs and self._messages and self.status == "completed":
            return [*self._messages, AssistantMessage(shown(self.final_output))]
        return list(self._messages)

    def _go_on_from(self, launch: Any) -> None:
        self._resume = launch

    def __getstate__(self) -> dict[str, Any]:
        """What the run gave, without the live run. Only `final_output` can fail to be pickled."""
        agent, until = self.last_agent, self.stopped_by
        return vars(self) | {
            "conversation_history": self.conversation_history,
            "transitions": self.transitions,
            "ledger": self.ledger,
            "outputs": {name: picklable(each) for name, each in self.outputs.items()},
            "usage_by": dict(self.usage_by),
            "last_agent": agent and (agent if _may_travel(agent) else Agent(agent.name)),
            "stopped_by": until if _may_travel(until) else Described(repr(until)),
            "_target": None,
            "_messages": list(self._messages),
            "_earlier": (),
            "_moves": [],
            "_charges": (),
            "_resume": None,
        }

    def __copy__(self) -> RunResult[OutputT]:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __repr__(self) -> str:
        ending = f"error={self.error!r}" if self.error else f"final_output={self.final_output!r}"
        return f"RunResult({self.status}, {ending}, state={self.state!r}, turns={self.usage.turns})"


def _unshared(item: RunItem) -> RunItem:
    """The thread's next prompt reads the same objects, so the caller gets a copy to change."""
    if not isinstance(item, ToolResultItem):
        return item
    return replace(item, output=copied(item.output), nested=tuple(map(_unshared, item.nested)))


class _KeylessPickler(pickle.Pickler):
    """A pickler that fails at any attribute or entry that holds a credential."""

    def persistent_id(self, obj: Any) -> None:
        for name, value in obj.items() if isinstance(obj, dict) else ():
            is_schema = isinstance(value, dict) and "type" in value  # A parameter of that name.
            if _NAMES_A_KEY.search(str(name)) and value and not is_schema:
                raise pickle.PicklingError(name)


def _may_travel(definition: object) -> bool:
    """Whether a pickled result may hold it. Results reach job queues' stores, and keys must not."""
    try:
        _KeylessPickler(io.BytesIO()).dump(definition)
    except Exception:  # The value's own code may raise anything.
        return False
    return survives_pickle(definition)
