"""Writing a history as pydantic-ai messages, with only the reasoning that may go back."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from urllib.parse import urlsplit

from pydantic_ai import messages as ai
from pydantic_ai.models import Model

from haltwise.providers import items
from haltwise.providers.errors import unsendable
from haltwise.providers.families import family_of
from haltwise.providers.llm import LLMRequest, Schema
from haltwise.providers.wire import sendable
from haltwise.providers.wire.origin import Origin
from haltwise.providers.wire.reply import replay
from haltwise.providers.wire.values import dump


class TranslatedHistory:
    """The messages of one request as `model` is to get them, and the `origin` of its reply."""

    def __init__(self, model: Model, request: LLMRequest, tools: Sequence[Schema]) -> None:
        self._model, self._filler = model, request.phrases.filler
        host = urlsplit(model.base_url or "").netloc.rpartition("@")[2]
        self.origin = Origin(f"pydantic-ai {type(model).__name__} {host} {model.model_name}")
        if family_of(model.model_name).binds_reasoning:
            schemas = [(tool.name, tool.description, tool.schema) for tool in tools]
            preamble = dump([request.instructions, schemas])
            self.origin = self.origin.bound_to(preamble, request.messages)
        self._tool_names: dict[str, str] = {}
        self.messages: list[ai.ModelMessage] = []
        for _, group in groupby(request.messages, lambda m: isinstance(m, items.AssistantMessage)):
            alike = list(group)
            replies = [self._reply(m) for m in alike if isinstance(m, items.AssistantMessage)]
            self.messages += replies or [self._request(alike)]

    def _note(self, sent: object) -> None:
        if self.origin.checksum is not None:
            self.origin = self.origin.after(dump(sent))

    def _reply(self, message: items.AssistantMessage) -> ai.ModelResponse:
        pieces = replay(message, self.origin)
        self._note(pieces)
        parts: list[ai.ModelResponsePart] = []
        for fields, item in pieces:
            if isinstance(item, items.ToolCall):
                name = self._tool_names[item.id] = sendable.name(item.name)
                arguments, call_id = sendable.arguments(item), self._call_id(item.id)
                parts.append(ai.ToolCallPart(name, arguments, call_id, **fields))
            elif item is None:
                parts.append(ai.ThinkingPart(**fields))
            elif item.strip() or fields:
                parts.append(ai.TextPart(item, **fields))
        if not (message.text.strip() or message.calls):
            parts.append(ai.TextPart(self._filler))
        model = self._model
        return ai.ModelResponse(parts, model_name=model.model_name, provider_name=model.system)

    def _request(self, messages: Iterable[items.Message]) -> ai.ModelRequest:
        """Media follow the results as a user's, since pydantic-ai frames them with text there."""
        results: list[ai.ModelRequestPart] = []
        prompts: list[ai.ModelRequestPart] = []
        for message in messages:
            self._note(message)
            if isinstance(message, items.UserMessage):
                prompts.append(self._user(message.parts))
            elif isinstance(message, items.ToolResult):
                results.append(self._result(message))
                if message.media:
                    prompts.append(self._user(message.media))
        return ai.ModelRequest(results + prompts)

    def _result(self, result: items.ToolResult) -> ai.ToolReturnPart:
        return ai.ToolReturnPart(
            self._tool_names[result.call_id],
            result.content if result.content.strip() else self._filler,
            self._call_id(result.call_id),
            outcome="failed" if result.is_error else "success",
        )

    def _user(self, parts: Sequence[items.Part]) -> ai.UserPromptPart:
        content = [each for each in map(_content, sendable.contents(parts)) if each]
        has_text = any(isinstance(each, str) for each in content)
        has_document = any(isinstance(part, items.Document) for part in parts)
        if not content or (has_document and not has_text):  # Bedrock rejects either.
            content.insert(0, self._filler)
        return ai.UserPromptPart(content)

    def _call_id(self, call_id: str) -> str:
        profile = self._model.profile
        if length := profile.get("tool_call_id_length"):
            return sendable.identifier(call_id, re.compile(f"[A-Za-z0-9]{{{length}}}"))
        # Kimi goes astray unless its ids, such as "functions.add:0", come back as it wrote them.
        others = "_.:-" if "kimi" in self._model.model_name.lower() else "_-"
        return sendable.identifier(call_id, re.compile(f"[A-Za-z0-9{others}]{{1,40}}"))


def _content(part: str | items.Media) -> ai.UserContent | None:
    if isinstance(part, str):
        return part if part.strip() else None
    if part.url:
        kind = ai.ImageUrl if isinstance(part, items.Image) else ai.DocumentUrl
        return kind(part.url, media_type=part.media_type)
    try:
        return ai.BinaryContent(base64.b64decode(part.data or ""), media_type=part.media_type or "")
    except ValueError:
        raise unsendable(f"{type(part).__name__} data is not base64. Use from_bytes.") from None
