"""From the user's values to what a model is sent."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from haltwise.budgets.errors import UsageError
from haltwise.engine.json_form import Fallback, JsonForm, filled, json_text
from haltwise.providers.history import history_problem
from haltwise.providers.items import LLMInputContentItem, Media, Message, Part, Text, UserMessage
from haltwise.states.pickling import survives_pickle


def text_of(value: Any, fallback: Fallback | None = None) -> str:
    """A string, date or the like as plain text, and the rest as JSON, with media written out.

    May raise `ValueError`.
    """
    if isinstance(value, str):
        return value
    form = JsonForm(value, fallback)
    written = [
        (place, {name: getattr(each, name) for name in ("url", "data", "media_type", "name")})
        for place, each in form.media.items()
    ]
    return _text(filled(form.data, written) if written else form.data)


def written_out(value: Any) -> Any:
    """Its JSON form, with images and documents in full and not just named.

    May raise `ValueError`.
    """
    return json.loads(text_of([value], repr))[0]


def readable(value: Any) -> Any:
    """The JSON form of a value that has been accepted already, so that it cannot fail."""
    if value is None or type(value) is int or (type(value) is str and value.isascii()):
        return value
    try:
        return JsonForm(value, repr).data
    except ValueError:
        return repr(value)


def shown(value: Any) -> str:
    """`readable`, as text."""
    return value if isinstance(value, str) else _text(readable(value))


def picklable(value: Any) -> Any:
    """`value`, or else what a stored thread would show of it."""
    return value if survives_pickle(value) else readable(value)


def _text(data: Any) -> str:
    return data if isinstance(data, str) else json_text(data)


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
        text, media = result_content(value)
        if not media:
            return [UserMessage(text)]
        items = [Text(text), *media] if text else [*media]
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
    """A tool's result as text and media. In data, a label stands where each medium stood."""
    if isinstance(value, str):
        return value if value.isascii() else _sendable(value), ()
    if type(value) is int:
        return str(value), ()
    if isinstance(value, int | float | dict) or not (parts := _parts(value)):
        form = JsonForm(value)
        # A view of media, or the like, comes back from a store as a list of them.
        parts = _parts(filled(form.data, form.media.items())) if form.media else None
        if not parts:
            return _sendable(_text(form.data)), tuple(form.media.values())
    text = "\n".join(part.text for part in parts if isinstance(part, Text))
    return _sendable(text), tuple(part for part in parts if isinstance(part, Media))


def _parts(value: Any) -> list[LLMInputContentItem] | None:
    items = content_items(value)
    return items if items and all(isinstance(item, Part) for item in items) else None


def _sendable(text: str) -> str:
    """Lone surrogates, as in a file name that is not UTF-8, are written as their escapes."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def truncate(text: str, limit: int, marker: str) -> str:
    """At most `limit` bytes, marker included. No token is shorter than a byte."""
    data, mark = text[: limit + 1].encode(errors="replace"), marker.encode()
    if len(data) <= limit:
        return text
    return (data[: max(0, limit - len(mark))] + mark)[:limit].decode(errors="ignore")


def digest_of(value: Any) -> str:
    """The same for equal data, in any process."""
    try:
        return digest(text_of([value], repr))
    except ValueError:
        return digest(repr(value))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
