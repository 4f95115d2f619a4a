"""Reading a reply in Anthropic's Messages protocol."""

from __future__ import annotations

from typing import Any

from pydantic_core import from_json

from haltwise.providers.errors import LLMError
from haltwise.providers.http.failures import interruption
from haltwise.providers.http.vendors import Vendor
from haltwise.providers.items import ToolCall
from haltwise.providers.llm import LLMRequest, Schema, Stop
from haltwise.providers.wire.parameter_names import stand_ins, with_own_names
from haltwise.providers.wire.reply import Piece, Reply
from haltwise.providers.wire.schemas import sendable_schema
from haltwise.providers.wire.values import Json, dump, nested, string, tokens

_INPUT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_COUNTS = (*_INPUT, "output_tokens")

_STOPS: dict[str, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}

_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class MessagesReply(Reply):
    """A Messages reply. Its blocks are collected by index, and joined at the end."""

    def __init__(self, request: LLMRequest, vendor: Vendor, streamed: bool) -> None:
        super().__init__(request, vendor, streamed)
        self._blocks: dict[int, Json] = {}
        self._deltas: dict[tuple[int, str], list[str]] = {}
        self._counts: Json = {}

    def take_whole(self, body: Any) -> None:
        if body.get("error"):
            raise interruption(body)
        for index, block in enumerate(body["content"]):
            self._take_block(index, block)
        self._finish(body.get("stop_reason"), body.get("usage"))

    def take_event(self, event: Any) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if name := _DELTA_FIELDS.get(delta["type"]):
                self._take_delta(event["index"], name, string(delta[name]))
        elif kind == "content_block_start":
            self._take_block(event["index"], event["content_block"])
        elif kind == "message_start":
            # Its output count is a placeholder, which must not pass for the final one.
            self._counts = {**(event["message"].get("usage") or {}), "output_tokens": None}
        elif kind == "message_delta":
            self._finish(event["delta"].get("stop_reason"), event.get("usage"))
        elif kind == "message_stop":
            self.closed = True
        elif kind == "error" or event.get("error"):
            raise interruption(event)

    def _take_block(self, index: int, block: Json) -> None:
        self._blocks[index] = block
        if block["type"] == "text":
            self._say(string(block.get("text")))
        elif block["type"] == "thinking":
            self._think(string(block.get("thinking")), index)

    def _take_delta(self, index: int, name: str, text: str) -> None:
        self._deltas.setdefault((index, name), []).append(text)
        if name == "text":
            self._say(text)
        elif name == "thinking":
            self._think(text, index)
        elif name == "partial_json" and (block := self._blocks[index])["type"] == "tool_use":
            tool = string(block["name"])
            schema = self._schema_of(tool)
            if not (schema and stand_ins(schema)):  # Those are put right only in the whole call.
                self._add_arguments(index, string(block["id"]), tool, text)

    def pieces(self) -> list[Piece]:
        for (index, name), parts in self._deltas.items():
            block = self._blocks[index]
            block[name] = string(block.get(name)) + "".join(parts)
        pieces: list[Piece] = []
        for block in self._blocks.values():
            streamed = string(block.pop("partial_json", None))
            if block["type"] == "text":
                pieces.append(({}, string(block["text"])))
            elif block["type"] == "tool_use":
                pieces.append(({}, self._call(block, streamed)))
            else:
                pieces.append((block | {"input": from_json(streamed)} if streamed else block, None))
        return pieces

    def _call(self, block: Json, streamed: str) -> ToolCall:
        name = string(block["name"])
        arguments = streamed or dump(block.get("input") or {}).decode()
        if schema := self._schema_of(name):
            arguments = with_own_names(arguments, schema)
        return ToolCall(string(block["id"]), name, arguments)

    def _schema_of(self, name: str) -> Schema | None:
        request = self._request
        output = request.output if name == request.phrases.output_tool else None
        schema = next((tool for tool in request.tools if tool.name == name), output)
        return schema and sendable_schema(schema)

    def _finish(self, reason: Any, usage: Json | None) -> None:
        # Streamed counts are running totals, so later ones replace earlier ones.
        counts = self._counts
        counts |= {name: count for name, count in (usage or {}).items() if count is not None}
        fresh, read, written, received = _totals(counts)
        # Gateways write 0 where they have no count, and no request is free.
        if (sent := fresh + read + written) and counts.get("output_tokens") is not None:
            thinking = nested(counts, "output_tokens_details", "thinking_tokens")
            self._take_counts(counts, sent, received, read, written, thinking)
            self._take_tier(counts)
        if reason == "schema_enforcement_failed":
            problem = f"the reply ended with {reason!r}."
            raise LLMError(problem, kind="bad_tool_call", usage=self.usage)
        if reason in ("pause_turn", "compaction"):
            problem = (
                f"the provider paused its own work ({reason!r}), so the reply is no answer. "
                "Leave out of extra_body what has it run tools or pause after compaction."
            )
            raise LLMError(problem, kind="protocol", usage=self.usage)
        self.stop = _STOPS.get(reason, self.stop)
        self.complete = True


def _totals(usage: Json) -> list[int]:
    """A request's `_COUNTS`. The top level leaves out some iterations, such as compaction."""
    totals = [tokens(usage.get(name)) for name in _COUNTS]
    if iterations := usage.get("iterations"):
        sums = [sum(tokens(each.get(name)) for each in iterations) for name in _COUNTS]
        return list(map(max, totals, sums))
    return totals
