"""A conversation as a model sees it, and the rule that every provider holds it to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, overload

from haltwise.providers.items import AssistantMessage, Message, ToolResult


class History(Sequence[Message]):
    """The messages that an append-only list held at one moment, without a copy.

    Views of one list share `memo`, where an adapter keeps the messages that it has encoded.
    """

    __slots__ = ("_length", "_messages", "memo")

    def __init__(self, messages: list[Message], memo: dict[Any, Any]) -> None:
        self._messages = messages
        self._length = len(messages)
        self.memo = memo

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Message]:
        return islice(self._messages, self._length)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        if isinstance(index, slice):
            return [self._messages[at] for at in range(self._length)[index]]
        return self._messages[range(self._length)[index]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


def history_problem(messages: Iterable[Message]) -> str | None:
    """Why a provider would reject `messages`: each call needs one result, right after it."""
    waiting: list[str] = []
    for message in messages:
        if isinstance(message, ToolResult):
            if message.call_id not in waiting:
                return f"the result for {message.call_id!r} does not follow a call with that id"
            waiting.remove(message.call_id)
        elif waiting:
            break
        elif isinstance(message, AssistantMessage):
            waiting = [call.id for call in message.calls]
    return f"the call {waiting[0]!r} has no result" if waiting else None


def keep_whole_exchanges(messages: Sequence[Message]) -> list[Message]:
    """Drop each reply that has lost one of its results, and each result that has lost its call."""
    kept: list[Message] = []
    for at, message in enumerate(messages):
        if isinstance(message, AssistantMessage) and message.calls:
            exchange = messages[at : at + 1 + len(message.calls)]
            if history_problem(exchange) is None:
                kept += exchange
        elif not isinstance(message, ToolResult):
            kept.append(message)
    return kept
