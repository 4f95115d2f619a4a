"""What a paused run asks of a human, and the answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Interrupt:
    """One open request. Its `id` never changes and is never used again.

    Attributes:
        kind: "approval" takes `Approve` or `Reject`. "question" takes `Answer` or `Reject`.
            "unknown" is a tool or node that was cut off: `Approve` runs it again, `Answer`
            supplies its result, and `Reject` records a failure.
        arguments: The call's arguments, as JSON values.
    """

    id: str
    kind: Literal["approval", "question", "unknown"]
    path: tuple[str, ...]
    tool: str | None = None
    arguments: Mapping[str, Any] | None = None
    question: str | None = None


@dataclass(frozen=True, slots=True)
class Approve:
    pass


@dataclass(frozen=True, slots=True)
class Reject:
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Answer:
    value: Any


Decision = Approve | Reject | Answer

ACCEPTS: Mapping[str, tuple[type, ...]] = {
    "approval": (Approve, Reject),
    "question": (Answer, Reject),
    "unknown": (Approve, Answer, Reject),
}


class Paused(BaseException):
    """Unwinds a tool that waits for a human. Like a cancellation, it is not for tools to catch."""
