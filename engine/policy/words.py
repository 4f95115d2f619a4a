"""What the user typed, and whether a value stands whole in it."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache, cached_property
from typing import Any

from haltwise.engine.policy.record import CallRecord
from haltwise.providers.items import Message, UserMessage
from haltwise.states.guardrail import Prompt
from haltwise.states.policy.values import as_spelled

# Thai, Japanese, Chinese and Korean put no space between a word and a number.
_LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
_JOINS = r"[-.@/+]"
_START = rf"(?<!{_LETTER})(?<!{_LETTER}{_JOINS})(?!(?<=[-.\u2212])(?<!\.\.)\d|(?<=\d[,:])\d)"
_END = rf"(?!{_JOINS}?{_LETTER}|(?<=\d)[,:]\d)"
_BETWEEN = "\n\0\n"
_NUMBER = rf"{_START}-?(?:\d{{1,3}}(?:,\d{{3}})+|\d+)(?:\.\d+)?{_END}"
_compiled = cache(re.compile)
"""These patterns take 6 ms to compile, which a program with no policy need not spend."""


def typed_in(prompt: Sequence[Message]) -> list[Prompt]:
    """The messages of one prompt that the user is sure to have written.

    In a history that was passed back in, others are the engine's words or another agent's.
    """
    is_history = not all(isinstance(each, UserMessage) for each in prompt)
    last = prompt[-1:] if is_history else prompt
    return [Prompt.typed((each,)) for each in last if isinstance(each, UserMessage)]


def typed_text(prompt: Sequence[Message]) -> Prompt:
    """All of those as one text, which is what a `PROMPT` row and `if_paused` get."""
    return Prompt.typed([message for each in typed_in(prompt) for message in each.messages])


class Words:
    """The text of the user's messages, without their attachments.

    Attributes:
        count: How many prompts, or replies at a pause, it has the text of.
    """

    _text = ""
    count = _scanned = 0

    def __init__(self) -> None:
        self._numbers: set[Decimal] = set()

    def add(self, sent: Iterable[Sequence[Message]], count: int) -> None:
        typed = "".join(_BETWEEN + text for each in sent for text in typed_in(each))
        # Wide digits and letters stand for the plain ones, but not the other way round.
        plain = unicodedata.normalize("NFKC", typed)
        self._text += (typed if plain == typed else typed + plain).lower()
        self.count = count

    def hold(self, value: Any) -> bool:
        found, text = as_spelled(value), self._text
        if isinstance(found, str):
            wanted = found.lower()
            at = text.rfind(wanted) if wanted.strip() and "\0" not in wanted else -1
            start, end = _compiled(_START), _compiled(_END)
            while at >= 0 and not (start.match(text, at) and end.match(text, at + len(wanted))):
                at = text.rfind(wanted, 0, at + len(wanted) - 1)
            return at >= 0
        written, self._scanned = _compiled(_NUMBER).findall(text, self._scanned), len(text)
        self._numbers.update(Decimal(each.replace(",", "")) for each in written)
        return found in self._numbers


class Typed:
    """The text that the user has typed, for the run `root` and in its thread's earlier prompts."""

    def __init__(self, record: CallRecord, root: Any) -> None:
        self._record, self._root, self._own = record, root, Words()

    def holds(self, value: Any) -> bool:
        root, own = self._root, self._own
        if own.count <= len(root.replies):
            own.add([root.messages, *root.replies][own.count :], len(root.replies) + 1)
        return own.hold(value) or self._earlier.hold(value)

    @cached_property
    def _earlier(self) -> Words:
        record = self._record
        words: Words = record.read().kept.indexes.setdefault("words", Words())
        new = record.thread.prompts[words.count : record.prompts] if record.thread else ()
        words.add((sent for each in new for sent in each.sent), record.prompts)
        return words
