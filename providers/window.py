"""Sending only the recent part of a long history."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from haltwise.budgets.config import require_count
from haltwise.budgets.errors import UsageError
from haltwise.providers.items import AssistantMessage, Message, ToolResult, UserMessage

MAX_BACKLOG = 200_000
"""Bytes. A summariser gets no more at once, and a model no more of what waits for a summary."""

Size = Callable[[Message], int]


@dataclass(frozen=True, slots=True)
class HistoryWindow:
    """A limit on the history that is sent: the newest `max_turns` replies, or `max_tokens`.

    The user's prompt and the newest message are always sent. A reply and its results stay or go
    together. Tokens are counted by their upper bound, a byte each, so the window is never
    overfull. The run's own history keeps everything.

    Attributes:
        summarize: An agent whose summary stands for what has left the window. When the window is
            full, its older half leaves at once, so that requests keep their prefix in between.
    """

    max_turns: int | None = None
    max_tokens: int | None = None
    summarize: Any = None

    def __post_init__(self) -> None:
        require_count("HistoryWindow.max_turns", self.max_turns)
        require_count("HistoryWindow.max_tokens", self.max_tokens)
        if self.max_turns is None and self.max_tokens is None:
            raise UsageError("A HistoryWindow needs max_turns or max_tokens.")

    def apply(
        self, messages: Sequence[Message], prompt: Message | None, size: Size, summarised: int = 0
    ) -> list[Message]:
        """What is sent of the messages after those that are `summarised`."""
        start = self._start(messages, summarised, prompt, size, 1)
        if self.summarize and start > summarised:  # Its summariser has failed, or is behind.
            start = min(start, _BACKLOG._start(messages, summarised, prompt, size, 1))
        kept = list(messages[start:])
        if prompt and not any(message is prompt for message in kept):
            return [prompt, *kept]
        if summarised:
            return kept
        # Some providers want the user to speak first.
        first = next((at for at, message in enumerate(kept) if isinstance(message, UserMessage)), 0)
        return kept[first:]

    def next_batch(
        self, messages: Sequence[Message], prompt: Message | None, size: Size, summarised: int
    ) -> int | None:
        """How many messages the next summary must stand for, if the window is full."""
        if self._start(messages, summarised, prompt, size, 1) == summarised:
            return None
        end, tokens = self._start(messages, summarised, prompt, size, 0.5), 0
        for at in range(summarised, end):
            tokens += size(messages[at])
            if (
                tokens > MAX_BACKLOG
                and at > summarised
                and not isinstance(messages[at], ToolResult)
            ):
                return at
        return end

    def _start(
        self,
        messages: Sequence[Message],
        floor: int,
        prompt: Message | None,
        size: Size,
        share: float,
    ) -> int:
        """The first message from `floor` on that is inside this `share` of the window."""
        most_turns, most_tokens = (
            (n or math.inf) * share for n in (self.max_turns, self.max_tokens)
        )
        start, turns, tokens = len(messages), 0, size(prompt) if prompt else 0
        for at in reversed(range(floor, len(messages))):
            message = messages[at]
            tokens += size(message) if self.max_tokens and message is not prompt else 0
            turns += isinstance(message, AssistantMessage)
            if isinstance(message, ToolResult):
                continue
            if (turns > most_turns or tokens > most_tokens) and start < len(messages):
                break
            start = at
        return start


_BACKLOG = HistoryWindow(max_tokens=MAX_BACKLOG)
