"""Reading a reply in OpenAI's Responses protocol."""

from __future__ import annotations

from typing import Any

from haltwise.providers.http.failures import interruption
from haltwise.providers.http.vendors import Vendor
from haltwise.providers.items import ToolCall
from haltwise.providers.llm import LLMRequest
from haltwise.providers.wire.extra_body import output_cap
from haltwise.providers.wire.reply import Piece, Reply
from haltwise.providers.wire.values import Json, nested, string


class ResponsesReply(Reply):
    """A Responses reply.

    Commentary is no part of an answer. It counts as text only where the reply has no other
    message, as before a call, and no output type is due. So a stream holds it until the end.
    """

    def __init__(self, request: LLMRequest, vendor: Vendor, streamed: bool) -> None:
        super().__init__(request, vendor, streamed)
        self._cap = output_cap(request) if vendor.hides_length else None
        self._muted = False
        self._calls: dict[int, tuple[str, str]] = {}
        self._items: list[Json] = []

    def take_whole(self, body: Any) -> None:
        if usage := body.get("usage"):
            self._take_tier(body)
            self._take_counts(
                usage,
                usage.get("input_tokens"),
                usage.get("output_tokens"),
                nested(usage, "input_tokens_details", "cached_tokens"),
                nested(usage, "input_tokens_details", "cache_write_tokens"),
                nested(usage, "output_tokens_details", "reasoning_tokens"),
            )
        status = body.get("status") or "completed"
        if body.get("error") or status not in ("completed", "incomplete"):
            raise interruption(body.get("error") or f"the response is {status}.", self.usage)
        if status == "incomplete":
            reason = (body.get("incomplete_details") or {}).get("reason")
            self.stop = "refusal" if reason == "content_filter" else "length"
        elif self._cap and self.usage and self.usage.output_tokens >= self._cap:
            self.stop = "length"
        # An item's `done` event holds the encrypted content that the server will take back.
        done = {item["id"]: item for item in self._items if item.get("type") == "reasoning"}
        output = body["output"] if not self._items else body.get("output") or self._items
        self._items = [done.get(item.get("id"), item) for item in output]
        if not self._thoughts:
            for at, thought in enumerate(_thoughts_in(self._items)):
                self._think(thought, at)
        self.complete = self.closed = True

    def take_event(self, event: Any) -> None:
        kind, at = event.get("type"), event.get("output_index", 0)
        if kind == "response.output_text.delta":
            self._say("" if self._muted else string(event["delta"]))
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            paragraph = at, event.get("summary_index"), event.get("content_index")
            self._think(string(event["delta"]), paragraph)
        elif kind == "response.function_call_arguments.delta" and at in self._calls:
            self._add_arguments(at, *self._calls[at], string(event["delta"]))
        elif kind == "response.output_item.added":
            item = event["item"]
            self._muted = _is_commentary(item)
            if item.get("type") == "function_call" and not item.get("arguments"):
                self._calls[at] = string(item.get("call_id")), string(item.get("name"))
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self.take_whole({"status": kind.removeprefix("response."), **event["response"]})
        elif kind == "error" or event.get("error"):
            raise interruption(event)

    def pieces(self) -> list[Piece]:
        messages = [item for item in self._items if item["type"] == "message"]
        has_answer = self._request.output or not all(map(_is_commentary, messages))
        pieces: list[Piece] = []
        for item in self._items:
            fields = {name: item[name] for name in ("id", "phase") if item.get(name)}
            if item["type"] == "function_call":
                arguments = string(item.get("arguments")) or "{}"
                call = ToolCall(string(item.get("call_id")), string(item["name"]), arguments)
                pieces.append((fields, call))
            elif item["type"] == "message" and not (has_answer and _is_commentary(item)):
                parts = item["content"]
                if any(part["type"] == "refusal" for part in parts):
                    self.stop = "refusal"
                texts = [string(part.get("text") or part.get("refusal")) for part in parts]
                pieces.append((fields, "".join(texts)))
            else:
                kept = {name: value for name, value in item.items() if value is not None}
                pieces.append((kept, None))
        return pieces


def _thoughts_in(items: list[Json]) -> list[str]:
    """The text of each reasoning item, or else its summaries."""
    reasoning = (item for item in items if item.get("type") == "reasoning")
    parts = (
        part for item in reasoning for part in item.get("content") or item.get("summary") or ()
    )
    return [string(part.get("text")) for part in parts]


def _is_commentary(item: Json) -> bool:
    return item.get("phase") == "commentary"
