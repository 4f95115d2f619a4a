"""The rows that users write, and the events that they name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Final

from haltwise.budgets.config import require_amount, require_count
from haltwise.budgets.errors import UsageError
from haltwise.states.callback import Callback, name_of
from haltwise.states.tool import ToolLike, tool_name

if TYPE_CHECKING:
    from haltwise.states.agent import HandoffLike


class Signal(Enum):
    REPLY = auto()
    EXHAUSTED = auto()
    OK = auto()
    ERROR = auto()
    DONE = auto()

    def __repr__(self) -> str:
        return self.name


REPLY: Final = Signal.REPLY
EXHAUSTED: Final = Signal.EXHAUSTED
OK: Final = Signal.OK
ERROR: Final = Signal.ERROR
DONE: Final = Signal.DONE


@dataclass(frozen=True, slots=True)
class ToolEvent:
    """`kind` is "returned", "failed" or "rejected"."""

    kind: str
    tool: ToolLike | str

    def __repr__(self) -> str:
        name = tool_name(self.tool)
        return name if self.kind == "returned" else f"{self.kind}({name})"


def failed(tool: ToolLike | str) -> ToolEvent:
    """The event that the tool's code raised. Its value is the exception."""
    return ToolEvent("failed", tool)


def rejected(tool: ToolLike | str) -> ToolEvent:
    """The event that a human said no to the tool. Its value is their reason."""
    return ToolEvent("rejected", tool)


@dataclass(frozen=True, slots=True, repr=False)
class Row:
    """In `source`, on the event `on`, go `to`. The first matching row wins.

    Attributes:
        when: A plain function of the event's value.
        limit: How often the row may fire for each prompt (in a graph, each visit to the graph).
        delay: In a graph: seconds to wait before the next node, as for a retry.
    """

    source: str
    on: ToolLike | str | ToolEvent | Signal
    to: str | Signal | HandoffLike
    _: KW_ONLY
    when: Callable[..., Any] | None = None
    limit: int | None = None
    delay: float | None = None
    guard: Callback | None = field(init=False, default=None, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.source, str):
            raise UsageError(f"{self!r}: a row starts with a name, not {self.source!r}.")
        require_count(f"{self!r}: limit", self.limit)
        require_amount(f"{self!r}: delay", self.delay, zero=True)
        if self.when is not None:
            object.__setattr__(self, "guard", Callback.of(self.when, f"{self!r}: when", pure=True))

    def __repr__(self) -> str:
        parts = [_show(self.source), _show(self.on), _show(self.to)]
        if self.when is not None:
            parts.append(f"when={name_of(self.when)}")
        if self.limit is not None:
            parts.append(f"limit={self.limit}")
        return f"Row({', '.join(parts)})"


def _show(part: object) -> str:
    return tool_name(part) if callable(part) else repr(part)
