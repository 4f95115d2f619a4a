"""From the user's values to what a model is sent."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json, to_json

from haltwise.budgets.errors import UsageError
from haltwise.providers.history import history_problem
from haltwise.providers.items import LLMInputContentItem, Media, Message, Part, Text, UserMessage


def text_of(value: Any, fallback: Callable[[Any], Any] | None = None) -> str:
    """A string, date or the like as plain text, and the rest as JSON. May raise `ValueError`."""
    if isinstance(value, str):
        return value
    text = to_json(value, inf_nan_mode="strings", fallback=fallback).decode()
    return from_json(text) if text.startswith('"') else text


def stand_in(value: Any) -> Any:
    """For what has no JSON form."""
    return _show_error(value) if isinstance(value, BaseException) else repr(value)


def shown(value: Any) -> str:
    """`text_of` for a value that has been accepted already, so that it cannot fail."""
    try:
        return text_of(value, stand_in)
    except ValueError:
        return repr(value)


def content_items(value: Any) -> list[LLMInputContentItem] | None:
    """`value` as a list of input items, if it is one or a list of them (and of strings)."""
    given = value if isinstance(value, list | tuple) else [value]
    if not any(isinstance(each, LLMInputContentItem) for each in given):
        return None
    items = [Text(each) if isinstance(each, str) else each for each in given]
    return items if all(isinstance(each, LLMInputContentItem) for each in items) else None


def messages_of(value: Any) -> list[Message]:
    """A prompt or a node's input as messages. Neighbouring parts make one user message."""
    if isinstance(value, str):
        return [UserMessage(str(value))]
    items = content_items(value)
    if items is None:
        return [UserMessage(text_of(value, _show_error))]
    messages: list[Message] = []
    parts: list[Part] = []
    for item in (*items, None):
        if isinstance(item, Part):
            parts.append(item)
            continue
        if parts:
            messages.append(UserMessage(tuple(parts)))
            parts = []
        if item is not None:
            messages.append(item)
    if problem := history_problem(messages):
        raise UsageError(f"No provider would accept this prompt: {problem}.")
    return messages


def result_content(value: Any) -> tuple[str, tuple[Media, ...]]:
    """A tool's result as text and media."""
    if isinstance(value, str):
        return value, ()
    if isinstance(value, int | float | dict):
        return text_of(value), ()
    items = content_items(value)
    if items is None or not all(isinstance(item, Part) for item in items):
        return text_of(value, _show_error), ()
    text = "\n".join(item.text for item in items if isinstance(item, Text))
    return text, tuple(item for item in items if isinstance(item, Media))


def cut(text: str, limit: int, marker: str) -> str:
    """At most `limit` bytes, marker included. No token is shorter than a byte."""
    data, mark = text[: limit + 1].encode(errors="replace"), marker.encode()
    if len(data) <= limit:
        return text
    return (data[: max(0, limit - len(mark))] + mark)[:limit].decode(errors="ignore")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _show_error(value: Any) -> Any:
    """A collected failure is shown by its type: a model never sees an exception's text."""
    if isinstance(value, BaseException):
        return {"error": type(value).__name__}
    raise TypeError(f"{type(value).__name__} has no JSON form")
