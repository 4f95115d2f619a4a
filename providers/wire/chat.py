"""OpenAI's Chat Completions protocol, which many other services speak too."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from haltwise.budgets.keywords import checks_keywords
from haltwise.providers.errors import unsendable
from haltwise.providers.http.vendors import COMPATIBLE
from haltwise.providers.items import Image, Media, ToolCall, ToolResult, UserMessage
from haltwise.providers.llm import LLMRequest, Schema
from haltwise.providers.wire import sendable
from haltwise.providers.wire.adapter import HTTPAdapter
from haltwise.providers.wire.chat_reply import ChatReply
from haltwise.providers.wire.extra_body import reasoning_effort
from haltwise.providers.wire.reply import Piece
from haltwise.providers.wire.strict import described
from haltwise.providers.wire.values import Json
from haltwise.providers.wire.writer import Writer


class ChatWriter(Writer):
    """A `Writer` of Chat Completions requests."""

    protocol = "chat"
    path = "/chat/completions"
    reply_type = ChatReply

    def _fields(self, request: LLMRequest, output: Schema | None, stream: bool) -> Json:
        config, vendor = request.config, self.vendor
        fields: Json = {"model": self.model, "stop": config.stop or None}
        if vendor.seed:
            fields[vendor.seed] = config.seed
        if output:
            schema = described(output, "schema", vendor)
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        if stream:
            fields["stream"] = True
            fields["stream_options"] = {"include_usage": True} if vendor.stream_usage else None
        return fields

    def _finish(self, body: Json, cap: int | None) -> None:
        newer = self.vendor is COMPATIBLE and self.family.newer_cap_field
        body["max_completion_tokens" if newer else self.vendor.cap] = cap

    def _tool(self, schema: Schema) -> Json:
        function = described(schema, "parameters", self.vendor)
        return {"type": "function", "function": function}

    def _opening(self, request: LLMRequest) -> Json | None:
        return {"role": "system", "content": request.instructions} if request.instructions else None

    def _user(self, message: UserMessage, after_results: bool, filler: str) -> list[Json]:
        user: Json = {"role": "user", "content": message.content or ""}
        if not isinstance(user["content"], str):
            user["content"] = [self._part(part) for part in sendable.contents(message.parts)]
        if after_results and not self.vendor.user_after_tool:
            return [{"role": "assistant", "content": filler}, user]
        return [user]

    def _assistant(self, pieces: list[Piece], filler: str) -> list[Json]:
        vendor = self.vendor
        message: Json = {"role": "assistant"}
        text, calls = "", []
        for fields, item in pieces:
            if isinstance(item, ToolCall):
                function = sendable.function(item)
                call_id = sendable.identifier(item.id, self._call_ids)
                calls.append({"id": call_id, "type": "function", "function": function, **fields})
            else:
                message |= fields
                text += item or ""
        message["content"] = text or (None if calls else filler)
        if thinking := message.pop("thinking", None):
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
            message["content"] = [thought, *([{"type": "text", "text": text}] if text else [])]
        if calls:
            message["tool_calls"] = calls
            if vendor.reasoning_with_calls:
                message.setdefault("reasoning_content", "")
            if vendor.foreign_signature and "extra_content" not in message:
                stand_in = {"google": {"thought_signature": vendor.foreign_signature}}
                calls[0].setdefault("extra_content", stand_in)
        return [message]

    def _results(
        self, results: list[ToolResult], calls: Sequence[ToolCall], filler: str
    ) -> list[Json]:
        names = {call.id: call.name for call in calls} if self.vendor.names_results else {}
        items: list[Json] = []
        media: tuple[Media, ...] = ()
        for result in results:
            call_id = sendable.identifier(result.call_id, self._call_ids)
            items.append({"role": "tool", "tool_call_id": call_id, "content": result.content})
            if result.call_id in names:
                items[-1]["name"] = sendable.name(names[result.call_id])
            media += result.media
        # A tool message holds only text, and nothing may stand between two of them.
        if media:
            items += self._user(UserMessage(media), True, filler)
        return items

    def _part(self, part: str | Media) -> Json:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if isinstance(part, Image):
            return {"type": "image_url", "image_url": {"url": sendable.link(part)}}
        style = self.vendor.documents
        if style == "document_url":
            return {"type": "document_url", "document_url": sendable.link(part)}
        if style is None:
            raise unsendable(
                f"{self.vendor.name} takes no documents on Chat Completions. "
                f'Use "{self.vendor.name}-responses:{self.model}" or OpenAIResponses.'
            )
        if part.url and style == "file":
            raise unsendable(
                "Chat Completions takes no document by URL. "
                "Use Document.from_file or Document.from_bytes, or use OpenAIResponses."
            )
        return {"type": "file", "file": sendable.file(part)}


@checks_keywords
class OpenAIChat(HTTPAdapter):
    """A model behind `{base_url}/chat/completions`: OpenAI's, or a compatible service's.

    OpenAI's newer models may not have tools there while they reason. At OpenAI and Azure, such a
    request goes to `{base_url}/responses` instead.
    """

    _writer_type = ChatWriter

    def _writer_for(self, request: LLMRequest) -> Writer:
        chat = self._writer
        if chat.family.takes_tools_on_chat(reasoning_effort(request.config.extra_body)):
            return chat
        # A server that OPENAI_BASE_URL names stands in for OpenAI.
        proxy = chat.vendor is COMPATIBLE and self._base_url is None
        at_openai = proxy or chat.vendor.name in ("openai", "azure")
        return self._responses_writer if at_openai and request.tools else chat

    @cached_property
    def _responses_writer(self) -> Writer:
        from haltwise.providers.wire.responses import ResponsesWriter

        return ResponsesWriter(self.model, self._locate(ResponsesWriter.path))
