"""Values and sums as the report words them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from haltwise.budgets.display import dollars
from haltwise.budgets.money import to_atto, to_dollars
from haltwise.budgets.usage import LedgerEntry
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


@dataclass(slots=True)
class Sum:
    """A total of turns and requests. `atto` counts those whose price is known."""

    turns: int = 0
    requests: int = 0
    tokens: int = 0
    atto: int = 0
    unpriced: int = 0
    estimated: bool = False

    @classmethod
    def of(cls, entries: Iterable[LedgerEntry]) -> Sum:
        total = cls()
        for entry in entries:
            total.add(entry)
        return total

    def add_turn(self) -> None:
        self.turns += 1

    def add(self, entry: LedgerEntry) -> None:
        self.requests += 1
        self.tokens += entry.total_tokens
        self.atto += to_atto(entry.cost or 0)
        self.unpriced += entry.cost is None
        self.estimated |= entry.estimated

    @property
    def cost(self) -> str:
        known = dollars(to_dollars(self.atto), cents=True)
        if not self.unpriced:
            return self._about(known)
        return f"at least {known}" if self.atto else "no known price"

    @property
    def used(self) -> str:
        return self._about(f"{self.tokens:,}")

    def _about(self, figure: str) -> str:
        return f"about {figure}" if self.estimated else figure

    def __str__(self) -> str:
        return f"{self.used} tokens, {self.cost}"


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
