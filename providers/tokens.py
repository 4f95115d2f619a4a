"""Upper bounds on input tokens, without a tokenizer: no token is shorter than a byte.

Given a model's `family`, images and documents are opened and bounded by its rules. Without one they
get a flat allowance, which is for estimates where there is no ceiling.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from pydantic_core import to_json

from haltwise.providers.errors import LLMError
from haltwise.providers.families import ModelFamily, family_at, family_of
from haltwise.providers.items import (
    AssistantMessage,
    Image,
    Media,
    Message,
    Text,
    ToolResult,
    as_sent,
)
from haltwise.providers.llm import LLM, LLMRequest, Schema

REQUEST_ALLOWANCE = 1000
"""What a provider may add to a request by itself, such as its preamble for tools."""

PLAIN_ALLOWANCE = 200
"""The same for a long request with no tools, schema or files, where that is known to be little."""

MESSAGE_ALLOWANCE = 32
"""The framing of one message, call, tool or file."""

IMAGE_ALLOWANCE = 50_000
DOCUMENT_ALLOWANCE = 100_000

# In o200k_base, any two of these letters are a token, and so is a space with one. Its encoder
# merges neighbours until no two make a token, so such a pair cannot stay two single bytes. Each
# match therefore holds a merge, and matches are too far apart to share one. A word is split
# after "'s" and the like, so no match begins there.
_LETTER = "[a-il-pr-wy]"
_MERGE = f"(?: |(?<!')(?<!'.){_LETTER}){_LETTER}{_LETTER}?"


def family_for(llm: LLM, request: LLMRequest) -> ModelFamily:
    """The rules that bound `request`. An `extra_body` may add text, or name another model."""
    return family_of(llm.name) if request.config.extra_body else family_at(llm.provider, llm.name)


def text_bound(text: str, family: ModelFamily | None) -> int:
    return byte_length(text) - (re.subn(_MERGE, "", text)[1] if family and family.o200k else 0)


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def message_bound(message: Message, family: ModelFamily | None = None) -> int:
    size = MESSAGE_ALLOWANCE + text_bound(message.text, family)
    if isinstance(message, AssistantMessage):
        for call in message.calls:
            size += MESSAGE_ALLOWANCE + len(call.id) + byte_length(call.name + call.arguments)
        return size + (len(to_json(message.native.data)) if message.native else 0)
    if isinstance(message, ToolResult):
        size += len(message.call_id)
    for media in media_in(message):
        size += media_bound(media, family) if family else _allowance(media)
    return size


def preamble_bound(
    request: LLMRequest, family: ModelFamily | None = None, messages: int = 0
) -> int:
    """Everything in a request but its messages, whose own bound is `messages`."""
    text, allowance = text_bound(request.instructions or "", family), REQUEST_ALLOWANCE
    schemas = [*filter(None, (*request.tools, request.output))]
    if family and family.plain_requests and not schemas and _is_text(request.messages):
        # It falls only as the text grows, whose bound then has room for a surprise.
        allowance = max(PLAIN_ALLOWANCE, allowance - (text + messages) // 4)
    if extra := request.config.extra_body:  # Any field may be text that the model reads.
        text += byte_length(repr(dict(extra)))
    return allowance + text + sum(MESSAGE_ALLOWANCE + len(schema_text(each)) for each in schemas)


def _is_text(messages: Sequence[Message]) -> bool:
    return not any(isinstance(each, ToolResult) or media_in(each) for each in messages)


def request_bound(request: LLMRequest, family: ModelFamily | None = None) -> int:
    messages = sum(message_bound(each, family) for each in request.messages)
    return preamble_bound(request, family, messages) + messages


def schema_text(schema: Schema) -> bytes:
    if "text" not in schema.memo:
        schema.memo["text"] = to_json([schema.name, schema.description, schema.schema])
    text: bytes = schema.memo["text"]
    return text


def media_in(message: Message) -> Sequence[Media]:
    if isinstance(message, ToolResult):
        return message.media
    if isinstance(message, AssistantMessage) or isinstance(message.content, str):
        return ()
    return [part for part in message.content if not isinstance(part, Text)]


def media_bound(media: Media, family: ModelFamily) -> int:
    try:
        sent = as_sent(media)
    except LLMError:
        sent = media.data or ""  # It is not base64. The adapter will say so.
    if isinstance(sent, str):
        size = byte_length(sent)
    elif isinstance(sent, Image):
        size = family.vision.image(sent.data)
    else:
        # A document that cannot be read may fill the context. More than that is rejected.
        size = min(family.vision.document(sent.data) or family.context, family.context)
    return MESSAGE_ALLOWANCE + byte_length(media.name or "") + size


def _allowance(media: Media) -> int:
    if isinstance(media, Image):
        return IMAGE_ALLOWANCE
    plain = media.data is not None and (media.media_type or "").startswith("text/")
    return len(media.data or "") + (MESSAGE_ALLOWANCE if plain else DOCUMENT_ALLOWANCE)
