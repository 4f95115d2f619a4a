"""Between the checker and the engine: holding a run's events to rules, and replaying traces."""

from __future__ import annotations

from haltwise.engine.events import Event, ToolEndEvent, ToolStartEvent, TransitionEvent
from haltwise.states.check.monitor import Monitor


def observe(monitor: Monitor, event: Event) -> None:
    """Report any event of a run. `functools.partial(observe, monitor)` is an `on_event`."""
    if isinstance(event, TransitionEvent):
        monitor.moved(event.path, event.machine, event.source, event.event, event.to, event.row)
    elif isinstance(event, ToolStartEvent):
        monitor.started(event.path, event.tool)
    elif isinstance(event, ToolEndEvent):
        monitor.ended(event.tool, event.status)
