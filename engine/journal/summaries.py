"""The summary that each pause and ending adds, from which a thread is read with no definition.

A summary says what has changed since the one before. It points into the prompt's records in place
of repeating their text.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from haltwise.engine.content import readable
from haltwise.engine.interrupts import Interrupt
from haltwise.engine.items import RunItem
from haltwise.engine.journal.carry import Carry, common_start, dump_changes
from haltwise.engine.journal.codec import Json, dump_error
from haltwise.engine.journal.packing import Packer


@dataclass(slots=True, kw_only=True)
class Standing:
    """How a prompt stands at a pause or at its ending. Once it is stored, outputs are JSON values.

    Attributes:
        status: "interrupted" if records follow the last summary: it is running, or was cut off.
        prompt: The user's own items, unless they were blocked.
        handled: How many of `errors`, from the end, were handled and so not ranked.
    """

    status: Any = "interrupted"
    prompt: list[RunItem] = field(default_factory=list)
    items: list[RunItem] = field(default_factory=list)
    output: Any = None
    errors: Sequence[Exception] = field(default_factory=list)
    interrupts: list[Interrupt] = field(default_factory=list)
    handled: int = 0
    turns: int = 0
    tool_calls: int = 0


def summary(records: Sequence[Json], standing: Standing, before: Carry, after: Carry) -> Json:
    """`before` has the dialogues as of the thread's last summary."""
    earlier = [record for record in records if record["t"] == "summary"]
    stored: list[Any] = []
    for record in earlier:
        stored[record["items"][0] :] = record["items"][1]
    pack = Packer(records)
    items = [pack.item(item) for item in standing.items]
    keep = common_start(stored, items)
    made: Json = {
        "t": "summary",
        "status": standing.status,
        "items": [keep, items[keep:]],
        "errors": [dump_error(error) for error in standing.errors],
        "handled": standing.handled,
        "interrupts": [asdict(each) for each in standing.interrupts],
        "spent": [standing.turns, standing.tool_calls],
    }
    if not (earlier and standing.prompt):
        made["prompt"] = [pack.item(item) for item in standing.prompt]
    if standing.status != "paused":
        made["output"] = readable(standing.output)
    return made | dump_changes(pack, before, after)
