"""An upper bound on the input of a dialogue's next request.

Bytes are about four times too many for prose. So once a request has been billed, the bound is that
bill, plus the bytes of whatever that request did not hold.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from operator import is_
from typing import Any

from haltwise.budgets.usage import Bill
from haltwise.providers.families import ModelFamily
from haltwise.providers.history import History
from haltwise.providers.items import AssistantMessage, Message, ToolResult, UserMessage
from haltwise.providers.llm import LLM, LLMRequest
from haltwise.providers.tokens import (
    MESSAGE_ALLOWANCE,
    family_for,
    message_bound,
    preamble_bound,
    request_bound,
    schema_text,
)


class InputBound:
    """The bound for one list of messages, which is only appended to.

    Attributes:
        bill: That of the last request under a ceiling. Its spans are places in that list.
    """

    _marked: tuple[Sequence[object], int] | None = None

    def __init__(self, messages: list[Message], memo: dict[Any, Any]) -> None:
        self._messages, self._memo = messages, memo
        self._sums: dict[ModelFamily | None, tuple[int, int]] = {}
        self.bill: Bill | None = None

    def of(self, llm: LLM, request: LLMRequest) -> int:
        family, bill = family_for(llm, request), self.bill
        if bill is None or bill.model != _model_mark(llm):
            return self.from_bytes(request, family)
        messages = request.messages
        if not self._is_whole(request):
            bill = self.bill_over(messages)
            assert bill
        tokens, replies = bill.input_tokens, []
        for message in _outside(messages, bill.spans):
            tokens += (size := message_bound(message, family))
            if isinstance(message, AssistantMessage):
                replies.append(size)
        # Hidden reasoning can come back as input, and be more tokens than its reply has bytes.
        tokens += max(0, bill.output_tokens + MESSAGE_ALLOWANCE - min(replies, default=0))
        if bill.preamble != self._mark_of(request):
            tokens += preamble_bound(request)
            if family.binds_reasoning:  # Reasoning that was left out may be sent again.
                held = _inside(messages, bill.spans)
                tokens += sum(message_bound(m) for m in held if getattr(m, "native", None))
        return min(tokens, self.from_bytes(request, family)) if bill.holds_more else tokens

    def from_bytes(self, request: LLMRequest, family: ModelFamily | None = None) -> int:
        """With no `family`, no file is opened."""
        if not self._is_whole(request):
            return request_bound(request, family)
        count, size = self._sums.get(family, (0, 0))
        size += sum(message_bound(each, family) for each in self._messages[count:])
        self._sums[family] = len(self._messages), size
        return preamble_bound(request, family, size) + size

    def _mark_of(self, request: LLMRequest) -> int:
        """Most requests have the very preamble of the one before."""
        parts = (
            request.instructions,
            request.must_call,
            request.config,
            request.tools,
            request.output,
        )
        if not (self._marked and all(map(is_, parts, self._marked[0]))):
            self._marked = parts, _preamble_mark(request)
        return self._marked[1]

    def _is_whole(self, request: LLMRequest) -> bool:
        """False for a window, or a history that has been rewritten since."""
        return isinstance(request.messages, History) and request.messages.memo is self._memo

    def bill_for(self, llm: LLM, request: LLMRequest, tokens: int, output_tokens: int) -> Bill:
        sent, whole = request.messages, self._is_whole(request)
        spans = [(0, len(sent))] if whole else []
        bill = Bill(_model_mark(llm), self._mark_of(request), tokens, output_tokens, spans)
        if whole:
            return bill
        # A window holds the newest messages, so the others need not be looked at.
        return _placed(bill, map(_key, sent), self._messages, len(self._messages) - len(sent))

    def keep(self, bill: Bill) -> None:
        self.bill = bill

    def bill_over(self, messages: Sequence[Message]) -> Bill | None:
        """The bill, with its spans as places in `messages`, which may differ in any way."""
        if self.bill is None or messages is self._messages:
            return self.bill
        return _placed(self.bill, self._billed_keys(self.bill), messages)

    def _billed_keys(self, bill: Bill) -> list[int]:
        return [*map(_key, _inside(self._messages, bill.spans))]

    # A history that the caller carries, as `to_input_list()`, has its bill on its last reply.

    def leave_bill(self, history: Sequence[Message]) -> None:
        if self.bill and (reply := _last_reply(history)):
            reply._keep_bill((self.bill, self._billed_keys(self.bill)))

    def take_bill(self, prompt: Sequence[Message]) -> None:
        if left := getattr(_last_reply(prompt), "_bill", None):
            self.bill = _placed(left[0], left[1], self._messages)


def _last_reply(messages: Sequence[Message]) -> AssistantMessage | None:
    return next((each for each in reversed(messages) if isinstance(each, AssistantMessage)), None)


def _key(message: Message) -> int:
    """Equal for messages that cost the same."""
    content: Hashable
    if isinstance(message, UserMessage):
        content = tuple(message.content) if isinstance(message.content, list) else message.content
    elif isinstance(message, ToolResult):
        content = (message.call_id, message.content, message.is_error, *message.media)
    else:
        content = (message.text, id(message.native), *message.calls)
    return hash(content)


def _placed(bill: Bill, billed: Iterable[int], messages: Sequence[Message], first: int = 0) -> Bill:
    """`bill`, with the spans of `messages` that have the `billed` keys. Each key counts once."""
    left = Counter(billed)
    spans: list[tuple[int, int]] = []
    for at, key in enumerate(map(_key, messages[max(first, 0) :]), max(first, 0)):
        if left[key]:
            left[key] -= 1
            start = spans.pop()[0] if spans and spans[-1][1] == at else at
            spans.append((start, at + 1))
    return bill._replace(spans=spans, holds_more=bill.holds_more or any(left.values()))


def _inside(messages: Sequence[Message], spans: Sequence[Sequence[int]]) -> list[Message]:
    return [each for start, end in spans for each in messages[start:end]]


def _outside(messages: Sequence[Message], spans: Sequence[Sequence[int]]) -> list[Message]:
    found: list[Message] = []
    at = 0
    for start, end in spans:
        if at < start:
            found += messages[at:start]
        at = end
    return [*found, *messages[at:]]


def _model_mark(llm: LLM) -> int:
    return zlib.crc32(f"{llm.name} {llm.provider}".encode(errors="replace"))


def _preamble_mark(request: LLMRequest) -> int:
    settings = f"{request.instructions}{request.must_call}{request.config}"
    mark = zlib.crc32(settings.encode(errors="replace"))
    for schema in filter(None, (*request.tools, request.output)):
        mark = zlib.crc32(schema_text(schema), mark)
    return mark
