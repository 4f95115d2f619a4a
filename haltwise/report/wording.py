"""Values as the report words them."""

from __future__ import annotations

import json
import re
from typing import Any

from haltwise.engine.content import content_items
from haltwise.providers.items import (
    AssistantMessage,
    LLMInputContentItem,
    Media,
    ToolResult,
    UserMessage,
)

_STRING = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:\s*)?|,\s*')
_LINE = 160


def line(text: str) -> str:
    """Its beginning, on one line."""
    words = " ".join(text[: 4 * _LINE].split())
    return words if len(words) <= _LINE else f"{words[:_LINE]}…"


def decoded(text: str, *, bare_keys: bool = False) -> str:
    """JSON with its `\\uXXXX` escapes read. Numbers stay as written, and so does other text."""

    def rewrite(found: re.Match[str]) -> str:
        if not found[1]:
            return ", " if bare_keys else found[0]
        string = json.loads(found[1])
        if bare_keys and found[2] and string.isidentifier():
            return f"{string}: "
        return json.dumps(string, ensure_ascii=False) + (found[2] or "")

    if not (bare_keys or "\\u" in text):
        return text
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return text
    return _STRING.sub(rewrite, text)


def signature(name: str, arguments: str) -> str:
    """A call on one line, as `refund(order: "A-17")`."""
    text = decoded(arguments, bare_keys=True).strip()
    return f"{name}({line(text[1:-1] if text[:1] + text[-1:] == '{}' else text)})"


def value(given: Any) -> str:
    if isinstance(given, str):
        return decoded(given)
    if items := content_items(given):
        return "\n".join(map(content, items))
    return json.dumps(given, indent=2, ensure_ascii=False)


def content(item: LLMInputContentItem) -> str:
    """Media are named and never loaded."""
    if isinstance(item, Media):
        return f"[{type(item).__name__.lower()}: {item.name or item.url or item.media_type}]"
    if isinstance(item, UserMessage):
        return value(item.content) if item.content else ""
    if isinstance(item, ToolResult):
        return "\n".join(filter(None, [decoded(item.content), *map(content, item.media)]))
    calls = item.calls if isinstance(item, AssistantMessage) else ()
    return "\n".join(filter(None, [item.text, *(signature(c.name, c.arguments) for c in calls)]))
