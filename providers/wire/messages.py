"""Anthropic's Messages protocol."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any

from haltwise.budgets.config import DEFAULT_OUTPUT_CAP
from haltwise.budgets.keywords import checks_keywords
from haltwise.budgets.price import Price
from haltwise.providers.http.credentials import ApiKey
from haltwise.providers.http.endpoint import Endpoint
from haltwise.providers.items import Image, Part, Text, ToolCall, ToolResult, UserMessage
from haltwise.providers.llm import LLMRequest, Schema
from haltwise.providers.wire import sendable
from haltwise.providers.wire.adapter import HTTPAdapter
from haltwise.providers.wire.billing import CACHE_WRITE
from haltwise.providers.wire.extra_body import reasoning_is_on
from haltwise.providers.wire.messages_reply import MessagesReply
from haltwise.providers.wire.parameter_names import with_stand_ins
from haltwise.providers.wire.reply import Piece
from haltwise.providers.wire.strict import ANTHROPIC, qualifies
from haltwise.providers.wire.values import Json, nested
from haltwise.providers.wire.writer import Writer

if TYPE_CHECKING:
    import httpx2

_VERSION = "2023-06-01"
_MIN_THINKING = 1024
_THINKING_BLOCKS = ("thinking", "redacted_thinking")

_ROOM_TO_THINK = 12_288
"""What a request with no output cap gets on top, where the model decides how long to think."""


class MessagesWriter(Writer):
    """A `Writer` of Messages requests."""

    protocol = "messages"
    path = "/v1/messages"
    reply_type = MessagesReply
    call_ids = r"[A-Za-z0-9_-]{1,64}"
    count_path = "/count_tokens"
    count_fields = ("model", "system", "thinking", "tool_choice", "output_config")

    def __init__(self, model: str, endpoint: Endpoint, prompt_caching: bool | None = False) -> None:
        super().__init__(model, endpoint)
        self._prompt_caching = prompt_caching

    def headers(self, key: str, is_token: bool) -> dict[str, str]:
        # Other servers of this protocol read the key from one header or the other.
        signed = {"x-api-key": key} if key else {}
        return super().headers(key, is_token) | signed | {"anthropic-version": _VERSION}

    def _takes_schema(self, output: Schema, beside_tools: bool) -> bool:
        return qualifies(output, ANTHROPIC) and super()._takes_schema(output, beside_tools)

    def _fields(self, request: LLMRequest, output: Schema | None, stream: bool) -> Json:
        config, instructions = request.config, request.instructions or ""
        fields: Json = {
            "model": self.model,
            "system": instructions if instructions.strip() else None,
            "stop_sequences": config.stop or None,
            "stream": stream or None,
        }
        if self._caches(request):
            # A mark may not have a shorter life than one after it, so both have the same.
            ttl = nested(config.extra_body, "cache_control", "ttl")
            fields["cache_control"] = mark = {"type": "ephemeral", **({"ttl": ttl} if ttl else {})}
            # Marks of their own let other runs, and other states, share these prefixes.
            marked = [_text(part) | {"cache_control": mark} for part in request.instruction_parts]
            fields["system"] = marked or None
        if output:
            fields["output_config"] = {"format": {"type": "json_schema", "schema": output.schema}}
        return fields

    def _caches(self, request: LLMRequest) -> bool:
        """A write costs more than other input, so by default a lone question is not written."""
        if self._prompt_caching is None:
            return bool(request.tools or request.state_instructions or len(request.messages) > 1)
        return self._prompt_caching

    def _tool_fields(self, request: LLMRequest, force: bool) -> Json:
        # A forced call is rejected beside a thinking budget, and skips adaptive thinking.
        asked = nested(request.config.extra_body, "thinking", "type")
        force = force and asked in (None, "disabled")
        choice: Json = {"type": "any" if force else "auto"}
        if request.config.parallel_tool_calls is False:
            return {"tool_choice": choice | {"disable_parallel_tool_use": True}}
        return {"tool_choice": choice if force else None}

    def _default_cap(self, body: Mapping[str, Any]) -> int:
        room = nested(body, "thinking", "budget_tokens")
        if not isinstance(room, int):
            room = _ROOM_TO_THINK if reasoning_is_on(self.family, body) else 0
        return DEFAULT_OUTPUT_CAP + room

    def _finish(self, body: Json, cap: int | None) -> None:
        body["max_tokens"] = cap = cap or self._default_cap(body)
        budget = nested(body, "thinking", "budget_tokens")
        if isinstance(budget, int) and budget >= cap:
            # Thinking must fit under the cap, and should leave room for an answer.
            lowered = body["thinking"] | {"budget_tokens": max(_MIN_THINKING, cap // 2)}
            body["thinking"] = lowered if cap > _MIN_THINKING else None

    def _tool(self, schema: Schema) -> Json:
        described = {"description": schema.description} if schema.description else {}
        return {"name": schema.name, **described, "input_schema": with_stand_ins(schema)}

    def _user(self, message: UserMessage, after_results: bool, filler: str) -> list[Json]:
        return [{"role": "user", "content": _blocks(message.parts) or [_text(filler)]}]

    def _assistant(self, pieces: list[Piece], filler: str) -> list[Json]:
        blocks: list[Json] = []
        gap = False
        for fields, item in pieces:
            # Blank text is rejected, and so are thinking blocks that its removal would join.
            if gap and fields.get("type") in _THINKING_BLOCKS:
                continue
            blank = isinstance(item, str) and not item.strip()
            gap = blank and bool(blocks) and blocks[-1]["type"] in _THINKING_BLOCKS
            if isinstance(item, ToolCall):
                call_id = sendable.identifier(item.id, self._call_ids)
                call = {"name": sendable.name(item.name), "input": sendable.parsed_arguments(item)}
                blocks.append({"type": "tool_use", "id": call_id, **call})
            elif item is None:
                blocks.append(fields)
            elif not blank:
                blocks.append(_text(item))
        if not blocks or blocks[-1]["type"] not in ("text", "tool_use"):
            blocks.append(_text(filler))
        return [{"role": "assistant", "content": blocks}]

    def _results(
        self, results: list[ToolResult], calls: Sequence[ToolCall], filler: str
    ) -> list[Json]:
        blocks = []
        for result in results:
            call_id = sendable.identifier(result.call_id, self._call_ids)
            block: Json = {"type": "tool_result", "tool_use_id": call_id}
            if result.media:
                block["content"] = _blocks((Text(result.content), *result.media)) or filler
            elif result.content.strip():
                block["content"] = result.content
            if result.is_error:
                block = {"content": filler, **block, "is_error": True}
            blocks.append(block)
        return [{"role": "user", "content": blocks}]


@checks_keywords
class AnthropicMessages(HTTPAdapter):
    """A model behind `{base_url}/v1/messages`.

    With `prompt_caching`, the instructions, the tools and the history are cached for five minutes.
    By default they are at Anthropic, for a request that is likely to have another follow it.
    """

    _writer_type = MessagesWriter
    _default_vendor = "anthropic"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        headers: Mapping[str, str] | None = None,
        price: Price | None = None,
        http_client: httpx2.AsyncClient | None = None,
        vendor: str | None = None,
        prompt_caching: bool | None = None,
    ) -> None:
        super().__init__(
            model,
            base_url=base_url,
            api_key=api_key,
            headers=headers,
            price=price,
            http_client=http_client,
            vendor=vendor,
        )
        self.prompt_caching = prompt_caching

    __init__.__doc__ = HTTPAdapter.__init__.__doc__

    @cached_property
    def _writer(self) -> Writer:
        caching = self.prompt_caching if self._cache_writes() else False
        return MessagesWriter(self.model, self._endpoint, caching)

    def _cache_writes(self) -> Decimal | None:
        asked = self.provider == "anthropic" if self.prompt_caching is None else self.prompt_caching
        return CACHE_WRITE if asked else None


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _blocks(parts: tuple[Part, ...]) -> list[Json]:
    """Blocks for `parts`, less those of blank text, which are rejected."""
    blocks = []
    for part in sendable.contents(parts):
        if isinstance(part, str):
            blocks += [_text(part)] if part.strip() else []
            continue
        inline = {"type": "base64", "media_type": part.media_type, "data": part.data}
        source = {"type": "url", "url": part.url} if part.url else inline
        kind = "image" if isinstance(part, Image) else "document"
        blocks.append({"type": kind, "source": source})
    return blocks
