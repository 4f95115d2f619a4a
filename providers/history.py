"""A conversation as a model sees it, and the rule that every provider holds it to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar, overload

from haltwise.providers.items import AssistantMessage, Message, ToolResult

T = TypeVar("T")


class Prefix(Sequence[T]):
    """What an append-only list held at one moment, without a copy."""

    __slots__ = ("_items", "_length")

    def __init__(self, items: list[T]) -> None:
        self._items, self._length = items, len(items)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return islice(self._items, self._length)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        at = range(self._length)[index]
        return self._items[at] if isinstance(at, int) else [*map(self._items.__getitem__, at)]

    def __eq__(self, other: object) -> bool:
        own = self._items if len(self._items) == self._length else list(self)
        return isinstance(other, Sequence) and own == (other if type(other) is list else [*other])

    def __repr__(self) -> str:
        return repr(list(self))


class History(Prefix[Message]):
    """A dialogue's messages at one moment.

    Views of one list share `memo`, where an adapter keeps the messages that it has encoded.
    """

    __slots__ = ("memo",)

    def __init__(self, messages: list[Message], memo: dict[Any, Any]) -> None:
        self._items = messages
        self._length = len(messages)
        self.memo = memo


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
