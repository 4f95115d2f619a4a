"""Sending only the recent part of a long history."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from haltwise.budgets.config import require_count
from haltwise.budgets.errors import UsageError
from haltwise.providers.items import AssistantMessage, Message, ToolResult, UserMessage


@dataclass(frozen=True, slots=True)
class HistoryWindow:
    """Send the newest `max_turns` replies with their results, or as many as fit `max_tokens`.

    The user's prompt and the newest message are always sent. A reply and its results stay or go
    together. Tokens are counted by their upper bound, a byte each, so the window is never
    overfull. The run's own history keeps everything.
    """

    max_turns: int | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        require_count("HistoryWindow.max_turns", self.max_turns)
        require_count("HistoryWindow.max_tokens", self.max_tokens)
        if self.max_turns is None and self.max_tokens is None:
            raise UsageError("A HistoryWindow needs max_turns or max_tokens.")

    def apply(
        self, messages: Sequence[Message], prompt: Message | None, size: Callable[[Message], int]
    ) -> list[Message]:
        start, turns, tokens = len(messages), 0, size(prompt) if prompt else 0
        for at in reversed(range(len(messages))):
            message = messages[at]
            tokens += 0 if message is prompt else size(message)
            turns += isinstance(message, AssistantMessage)
            if isinstance(message, ToolResult):
                continue
            full = turns > (self.max_turns or turns) or tokens > (self.max_tokens or tokens)
            if full and start < len(messages):
                break
            start = at
        kept = list(messages[start:])
        if prompt and not any(message is prompt for message in kept):
            return [prompt, *kept]
        # Some providers want the user to speak first.
        first = next((at for at, message in enumerate(kept) if isinstance(message, UserMessage)), 0)
        return kept[first:]
