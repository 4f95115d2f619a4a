"""Between the checker and the engine: holding a run's events to rules, and replaying traces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from haltwise.budgets.config import BudgetConfig
from haltwise.budgets.errors import UsageError
from haltwise.engine.events import (
    Event,
    NodeEndEvent,
    NodeStartEvent,
    ToolEndEvent,
    ToolStartEvent,
    TransitionEvent,
)
from haltwise.engine.result import RunResult
from haltwise.states.check.monitor import Monitor
from haltwise.states.check.rules import Rule
from haltwise.states.check.trace import OF_A_MODEL, Trace
from haltwise.states.definition import Definition
from haltwise.states.names import as_tuple
from haltwise.testing.player import Player, as_in_target, reply_in
from haltwise.testing.scripted import Reply
from haltwise.testing.twin import counts_of


def observe(monitor: Monitor, event: Event) -> None:
    """Report any event of a run. `functools.partial(observe, monitor)` is an `on_event`."""
    if isinstance(event, TransitionEvent):
        monitor.moved(event.path, event.machine, event.source, event.event, event.to, event.row)
    elif isinstance(event, ToolStartEvent):
        monitor.started(event.path, event.tool)
    elif isinstance(event, ToolEndEvent):
        monitor.ended(event.tool, event.status, event.path)
    elif isinstance(event, NodeStartEvent):
        monitor.node_started(event.path, event.node)
    elif isinstance(event, NodeEndEvent):
        monitor.node_ended(event.path, event.node, event.completed)


def script(trace: Trace, arguments: Mapping[str, Mapping[str, Any]] = {}) -> list[Reply]:
    """The model's part in a trace, for a `ScriptedLLM`.

    `arguments` has each tool's, by name. Those that the trace gives take their place.
    """
    steps = (step for step in trace if step.kind in OF_A_MODEL)
    return [reply_in(step, lambda name: arguments.get(name, {})) for step in steps]


@dataclass(frozen=True, slots=True)
class Replay:
    """What `replay` gives: a result for each prompt, the events, and the rules that they break."""

    results: list[RunResult[Any]]
    events: list[Event]
    broken: list[Rule]


def replay(
    target: Definition,
    trace: Trace,
    *,
    rules: Sequence[Rule] = (),
    max_turns: int | None = None,
    budget: BudgetConfig | None = None,
) -> Replay:
    """Carry out a trace on the engine, and cancel the run where it ends.

    The tables and counts are `target`'s. Its tools, guards and nodes are never called: they end as
    the trace says. `once_per` and `max_total` are enforced, and `needs` are not, as there are no
    results for them to read. Pass the `max_turns` and `budget` that `check` was given.

    Raises:
        UsageError: The engine does not go the way of the trace.
    """
    if not isinstance(trace, Trace):
        raise UsageError(f"replay takes a finding's trace, not {type(trace).__name__}.")
    rules = as_tuple("rules", rules, Rule)
    monitor = Monitor(target, rules)
    player = Player(target, trace, rules, {"max_turns": max_turns, "budget": counts_of(budget)})
    player.play()
    for events in player.events:
        monitor.prompt()
        for event in events:
            observe(monitor, as_in_target(event))
    broken = [rule for rule in rules if rule in (*monitor.broken, *player.audit.broken)]
    return Replay(player.results, list(chain(*player.events)), broken)
