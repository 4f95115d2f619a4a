"""A reply as a list of pieces, which is how it is read, stored and sent back."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from decimal import Decimal
from typing import Any

from haltwise.budgets.usage import TokenUsage
from haltwise.providers.deltas import ArgumentsDelta, Delta, ReasoningDelta
from haltwise.providers.http.vendors import Vendor
from haltwise.providers.items import AssistantMessage, Native, ToolCall
from haltwise.providers.llm import LLMRequest, LLMResponse, Stop
from haltwise.providers.wire.origin import Origin
from haltwise.providers.wire.values import Json, nested, tokens

Piece = tuple[Json, str | ToolCall | None]
"""A part of a reply: the fields that only its origin understands, then its text or its call."""

_USUAL_TIERS = (None, "default", "standard")


class Reply(ABC):
    """One reply, which is read whole or event by event.

    On a shape that the protocol does not allow, its methods may raise any of `MALFORMED`.

    Attributes:
        closed: The stream's last event has come.
        complete: The model has finished, though usage may follow.
        tier: The field by which the provider says which of its rates applied, and its value.
    """

    MALFORMED = (ValueError, TypeError, LookupError, AttributeError)

    closed = False
    complete = False
    stop: Stop = "end"
    usage: TokenUsage | None = None
    tier: tuple[str, str] | None = None

    def __init__(self, request: LLMRequest, vendor: Vendor, streamed: bool) -> None:
        self._streamed = streamed
        self._request = request
        self._vendor = vendor
        self._news: list[Delta] = []
        self._thoughts: list[str] = []
        self._paragraph: object = None
        self._text_given = 0

    @abstractmethod
    def take_whole(self, body: Any) -> None: ...

    @abstractmethod
    def take_event(self, event: Any) -> None: ...

    @abstractmethod
    def pieces(self) -> list[Piece]: ...

    def end_stream(self) -> None:
        """Take the `[DONE]` marker."""
        self.closed = True

    # Deltas.

    def news(self, output_tool: str | None) -> list[Delta]:
        """The deltas since the last call. Text beside an output tool is no answer, and waits."""
        news, self._news = self._news, []
        if output_tool:
            return [delta for delta in news if not isinstance(delta, str)]
        self._text_given += sum([len(delta) for delta in news if isinstance(delta, str)])
        return news

    def last_news(self, response: LLMResponse) -> list[Delta]:
        """What is left once the whole reply is in, with the rest of its text."""
        news: list[Delta] = [delta for delta in self._news if not isinstance(delta, str)]
        rest = "" if response.stop == "refusal" else response.text[self._text_given :]
        return [*news, rest] if rest else news

    def _say(self, text: str) -> None:
        if text and self._streamed:
            self._news.append(text)

    def _think(self, text: str, paragraph: object = None) -> None:
        """Add to the reasoning. A blank line goes before the text of another `paragraph`."""
        if text:
            gap = "\n\n" if self._thoughts and paragraph != self._paragraph else ""
            self._paragraph = paragraph
            self._thoughts.append(gap + text)
            self._news.append(ReasoningDelta(gap + text))

    def _add_arguments(self, index: int, call_id: str, name: str, text: str) -> None:
        if text and self._streamed:
            self._news.append(ArgumentsDelta(index, call_id, name, text))

    # The whole reply.

    def _take_counts(
        self, usage: Json, sent: Any, received: Any, read: Any, written: Any, reasoning: Any
    ) -> None:
        """Set `usage`, unless a count is missing."""
        total = usage.get("total_tokens")
        if sent is None or (received is None and total is None):
            return
        sent, output, reasoning = tokens(sent), tokens(received), tokens(reasoning)
        # Gemini and xAI count reasoning beside the output, and not in it.
        if total is None:
            output += reasoning if reasoning > output else 0
        elif (beside := tokens(total) - sent - output) > 0:
            output += beside
            reasoning = reasoning or (0 if received is None else beside)
        cost = _stated_cost(usage) if self._vendor.reports_cost else None
        self.usage = TokenUsage(sent, output, tokens(read), tokens(written), reasoning, cost)

    def _take_tier(self, fields: Json) -> None:
        for name in ("service_tier", "speed"):
            if (tier := fields.get(name)) not in _USUAL_TIERS and isinstance(tier, str):
                self.tier = (name, tier)

    def response(self, origin: Origin, output_tool: str | None) -> LLMResponse:
        pieces = self.pieces()
        if output_tool:
            pieces = _with_output_as_text(pieces, output_tool)
        text, calls, has_fields = "", [], False
        for fields, item in pieces:
            if isinstance(item, ToolCall):
                calls.append(item)
            elif item:
                text += item
            if fields:
                has_fields = True
        native = None
        if has_fields:
            native = Native(origin.text, [[fields, _slot(item)] for fields, item in pieces])
        elif origin.checksum is not None:
            native = Native(origin.text, [])  # `Origin.bound_to` reads it for the next request.
        stop = "tool_calls" if calls and self.stop == "end" else self.stop
        return LLMResponse(text, tuple(calls), self.usage, stop, native, "".join(self._thoughts))


def _with_output_as_text(pieces: list[Piece], output_tool: str) -> list[Piece]:
    """An answer beside other calls was given without their results, so it is dropped."""
    calls = [item for _, item in pieces if isinstance(item, ToolCall)]
    outputs = [call for call in calls if call.name == output_tool]
    if outputs and outputs == calls:
        return [({}, outputs[0].arguments)]
    return [piece for piece in pieces if piece[1] not in outputs]


def _stated_cost(usage: Json) -> float | None:
    """OpenRouter's cost of a request. With the user's own key, the provider's bill is extra."""
    parts: list[Any] = [usage.get("cost")]
    if usage.get("is_byok"):
        parts.append(nested(usage, "cost_details", "upstream_inference_cost"))
    if all(type(part) in (int, float) and 0 <= part < math.inf for part in parts):
        return float(sum(Decimal(str(part)) for part in parts))
    return None


def _slot(item: str | ToolCall | None) -> int | str | None:
    """A text's length or a call's name. `Native` holds no more, so a filter's edit is final."""
    return item.name if isinstance(item, ToolCall) else None if item is None else len(item)


def replay(message: AssistantMessage, origin: Origin) -> list[Piece]:
    """The pieces of `message`: as they came if they came from `origin` and are unedited."""
    layout = message.native.data if message.native and message.native.origin == origin.text else ()
    if (
        not layout
        or sum(slot for _, slot in layout if isinstance(slot, int)) != len(message.text)
        or [slot for _, slot in layout if isinstance(slot, str)] != [c.name for c in message.calls]
    ):
        calls_only: list[Piece] = [({}, call) for call in message.calls]
        return [({}, message.text), *calls_only] if message.text else calls_only
    pieces: list[Piece] = []
    at, calls = 0, iter(message.calls)
    for fields, slot in layout:
        if isinstance(slot, int):
            pieces.append((fields, message.text[at : at + slot]))
            at += slot
        else:
            pieces.append((fields, None if slot is None else next(calls)))
    return pieces
