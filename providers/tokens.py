"""Upper bounds on input tokens, without a tokenizer: no token is shorter than a byte."""

from __future__ import annotations

from collections.abc import Iterable

from pydantic_core import to_json

from haltwise.providers.items import Image, Media, Message, Text, ToolResult, UserMessage
from haltwise.providers.llm import LLMRequest, Schema

REQUEST_ALLOWANCE = 1000
"""What a provider may add to a request by itself, such as its preamble for tools."""

MESSAGE_ALLOWANCE = 32
"""The framing of one message, call or tool."""

IMAGE_ALLOWANCE = 50_000
"""One image. The dearest known, a large one on gpt-4o-mini, is billed as 48,169 tokens."""

DOCUMENT_ALLOWANCE = 100_000
"""A document given by URL, or what an inline PDF's pages may cost beyond its bytes."""


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def message_bound(message: Message) -> int:
    size = MESSAGE_ALLOWANCE
    if isinstance(message, ToolResult):
        size += byte_length(message.content) + len(message.call_id)
        return size + sum(map(_media_bound, message.media))
    size += byte_length(message.text)
    if isinstance(message, UserMessage):
        parts = () if isinstance(message.content, str) else message.content
        return size + sum(_media_bound(part) for part in parts if not isinstance(part, Text))
    for call in message.calls:
        size += MESSAGE_ALLOWANCE + len(call.id) + byte_length(call.name + call.arguments)
    return size + (len(to_json(message.native.data)) if message.native else 0)


def preamble_bound(instructions: str | None, schemas: Iterable[Schema | None]) -> int:
    """Everything in a request but its messages."""
    size = REQUEST_ALLOWANCE + byte_length(instructions or "")
    return size + sum(schema_bound(schema) for schema in schemas if schema)


def request_bound(request: LLMRequest) -> int:
    preamble = preamble_bound(request.instructions, (*request.tools, request.output))
    return preamble + sum(map(message_bound, request.messages))


def schema_bound(schema: Schema) -> int:
    if "bound" not in schema.memo:
        described = to_json([schema.name, schema.description, schema.schema])
        schema.memo["bound"] = MESSAGE_ALLOWANCE + len(described)
    size: int = schema.memo["bound"]
    return size


def _media_bound(media: Media) -> int:
    if isinstance(media, Image):
        return IMAGE_ALLOWANCE
    plain = media.data is not None and (media.media_type or "").startswith("text/")
    return len(media.data or "") + (MESSAGE_ALLOWANCE if plain else DOCUMENT_ALLOWANCE)
