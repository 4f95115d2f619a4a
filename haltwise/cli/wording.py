"""Items, transitions and requests, each as a line or two."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from haltwise.budgets import display
from haltwise.budgets.escapes import printable
from haltwise.budgets.usage import LedgerEntry
from haltwise.cli.terminal import Span
from haltwise.engine.content import shown
from haltwise.engine.events import TransitionEvent
from haltwise.engine.interrupts import Interrupt
from haltwise.engine.items import (
    HandoffFailedItem,
    HandoffItem,
    ReasoningItem,
    RunItem,
    ToolCallItem,
    ToolResultItem,
)
from haltwise.states.diagram.wording import event_name
from haltwise.states.run_table import split

BRIEF = 160
"""Characters of a call or a result that are shown, without --verbose."""

MARGIN = "  "
"""Only our own lines begin in the first column, so a model cannot forge one."""

STATUS_STYLES = {"completed": "green", "failed": "red"}


def status(name: str) -> Span:
    return name, f"bold {STATUS_STYLES.get(name, 'yellow')}"


def one_line(text: str, limit: int | None = BRIEF) -> str:
    return printable(text if limit is None or len(text) <= limit else f"{text[:limit]}…")


def indented(text: str) -> str:
    return textwrap.indent(text, MARGIN)


def place(path: Sequence[str]) -> Span:
    """Where in the tree of machines. The root goes without saying."""
    return printable(f"[{'/'.join(path[1:])}] ") if len(path) > 1 else "", "dim"


def transition(move: TransitionEvent, *, phases: bool = False) -> list[Span]:
    """A row of the user's in their own terms, or with `phases` any row as the table has it."""
    source, event, to = move.source, move.event, move.to
    if not phases:
        event = event_name(event)
        if move.event in ("ok", "error"):  # A graph's nodes have no phases.
            to = "DONE" if to == "guardrail_out" else to
        else:
            source, (state, phase) = str(split(source)[0]), split(to)
            to = {"guardrail_out": "DONE", "handoff": "another agent"}.get(phase, str(state))
    cause = f"on {event}, when {move.guard}" if move.guard else f"on {event}"
    style = "dim" if move.row is None else "bold cyan"
    return [(printable(f"{source} → {to}"), style), (printable(f"  {cause}"), "dim")]


def item(made: RunItem, limit: int | None = BRIEF) -> list[Span]:
    """Anything but a message."""
    if isinstance(made, ToolCallItem):
        return [("call ", "magenta"), one_line(f"{made.name}({made.call.arguments})", limit)]
    if isinstance(made, ToolResultItem):
        word = ("result ", "green") if made.status == "ok" else (f"{made.status} ", "yellow")
        why = made.denial
        by = "" if why is None else f" by {display.denial(why.policy, why.argument)}"
        return [word, one_line(f"{made.name}{by}: {made.result.content}", limit)]
    if isinstance(made, ReasoningItem):
        return [("reasoning ", "dim"), (one_line(made.text, limit), "dim")]
    if isinstance(made, HandoffFailedItem):
        return [("failed handoff ", "yellow"), one_line(f"to {made.target}: {made.reason}", limit)]
    assert isinstance(made, HandoffItem)
    return [("handoff ", "magenta"), (printable(f"{made.agent} → {made.target}"), "bold cyan")]


def interrupt(asked: Interrupt) -> list[Span]:
    """Never cut, and with nothing invisible: a human decides on what this shows."""
    if asked.kind == "question":
        heading, body = f"{asker(asked)} asks:", str(asked.question)
    else:
        heading = f"{asked.tool} needs {'confirmation' if asked.by_user else 'approval'}."
        if asked.kind == "unknown":
            heading = f"{asked.tool} was cut off, and may or may not have had its effect."
        body = "\n".join(
            printable(f"{name} = {json.dumps(value, ensure_ascii=False)}")
            for name, value in (asked.arguments or {}).items()
        )
    lines = f"\n{indented(body)}" if body else ""
    title = [(printable(heading), "bold yellow"), (printable(f"  {asked.id}"), "dim")]
    return [place(asked.path), *title, lines]


def asker(asked: Interrupt) -> str:
    """The tool or the node."""
    return asked.tool or asked.path[-1]


def output(value: Any) -> str:
    return "" if value is None else shown(value)


def request(entry: LedgerEntry) -> Span:
    return printable(display.request(entry)), "dim"


def item_json(made: RunItem) -> dict[str, Any]:
    if isinstance(made, ToolCallItem):
        fields = {"type": "tool_call", **asdict(made.call)}
    elif isinstance(made, ToolResultItem):
        fields = {"type": "tool_result", "id": made.call.id, "name": made.name}
        fields |= {"status": made.status, "content": made.result.content}
        if (why := made.denial) is not None:
            fields |= {"policy": why.policy, "argument": why.argument}
        fields |= {"nested": [item_json(each) for each in made.nested]}
    elif isinstance(made, ReasoningItem):
        fields = {"type": "reasoning", "text": made.text}
    elif isinstance(made, HandoffItem | HandoffFailedItem):
        kind = "handoff" if isinstance(made, HandoffItem) else "handoff_failed"
        fields = {"type": kind, **asdict(made)}
    else:
        fields = {"type": "message", "role": made.role, "text": made.text}
    return {**fields, "agent": made.agent}
