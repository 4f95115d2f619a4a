"""OpenAI's Responses protocol."""

from __future__ import annotations

from collections.abc import Sequence

from haltwise.budgets.keywords import checks_keywords
from haltwise.providers.errors import unsendable
from haltwise.providers.families import UNKNOWN
from haltwise.providers.items import Image, Media, ToolCall, ToolResult, UserMessage
from haltwise.providers.llm import LLMRequest, Schema
from haltwise.providers.wire import sendable
from haltwise.providers.wire.adapter import HTTPAdapter
from haltwise.providers.wire.reply import Piece
from haltwise.providers.wire.responses_reply import ResponsesReply
from haltwise.providers.wire.strict import described
from haltwise.providers.wire.values import Json
from haltwise.providers.wire.writer import Writer

# Fields of Chat Completions, and where this protocol has them.
_RENAMED = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}


class ResponsesWriter(Writer):
    """A `Writer` of Responses requests."""

    protocol = "responses"
    path = "/responses"
    reply_type = ResponsesReply
    history_field = "input"
    call_ids = r"[A-Za-z0-9_.:-]{1,64}"
    count_path = "/input_tokens"
    count_fields = (
        *("model", "instructions", "reasoning", "text", "personality"),
        *("tool_choice", "parallel_tool_calls"),
    )

    def _fields(self, request: LLMRequest, output: Schema | None, stream: bool) -> Json:
        config = request.config
        if config.stop:
            raise unsendable(
                "the Responses protocol has no stop sequences. Leave out LLMConfig.stop, or use "
                "OpenAIChat with a model that takes them."
            )
        # A model that does not reason rejects this request, and a deployment may be one.
        may_be_any = self.vendor.deployments and self.family is UNKNOWN
        encrypted = self.family.encrypted_reasoning and not may_be_any
        fields: Json = {
            "model": self.model,
            "instructions": None if self._takes_breakpoints else request.instructions or None,
            "store": False,
            "include": ["reasoning.encrypted_content"] if encrypted else None,
            "stream": stream or None,
        }
        if output:
            schema = described(output, "schema", self.vendor)
            fields["text"] = {"format": {"type": "json_schema", "strict": False, **schema}}
        return fields

    @property
    def _takes_breakpoints(self) -> bool:
        return self.family.writes_cache and self.vendor.name == "openai"

    def _opening(self, request: LLMRequest) -> Json | None:
        """Such a model caches only up to a breakpoint, which `instructions` cannot hold."""
        if not (self._takes_breakpoints and (parts := request.instruction_parts)):
            return None
        mark = {"prompt_cache_breakpoint": {"mode": "explicit"}}
        return {"role": "developer", "content": [_part(part) | mark for part in parts]}

    def _finish(self, body: Json, cap: int | None) -> None:
        body["max_output_tokens"] = cap
        # One extra_body serves both protocols, since a model's name may pick either.
        for name, (outer, inner) in _RENAMED.items():
            if (value := body.pop(name, None)) is not None:
                body[outer] = {inner: value, **(body.get(outer) or {})}

    def _tool(self, schema: Schema) -> Json:
        # Without `strict`, the server makes every parameter required.
        function = described(schema, "parameters", self.vendor)
        return {"type": "function", "strict": False, **function}

    def _user(self, message: UserMessage, after_results: bool, filler: str) -> list[Json]:
        content = message.content or ""
        parts = content if isinstance(content, str) else [*map(_part, sendable.contents(content))]
        return [{"role": "user", "content": parts}]

    def _assistant(self, pieces: list[Piece], filler: str) -> list[Json]:
        if any(map(_is_bare_reasoning, pieces)):
            # Nothing is stored, so its id finds nothing. The other ids are rejected without it.
            pieces = [
                ({"phase": fields["phase"]} if "phase" in fields else {}, item)
                for fields, item in pieces
                if item is not None
            ]
        items: list[Json] = []
        for fields, item in pieces:
            if isinstance(item, ToolCall):
                call = sendable.function(item)
                call_id = sendable.identifier(item.id, self._call_ids)
                items.append({"type": "function_call", "call_id": call_id, **call, **fields})
            elif item is None:
                items.append(fields)
            else:
                items.append(_said(item, fields))
        # Reasoning is rejected without the item that it led to.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items or [_said(filler, {})]

    def _results(
        self, results: list[ToolResult], calls: Sequence[ToolCall], filler: str
    ) -> list[Json]:
        items: list[Json] = []
        for result in results:
            output: object = result.content
            if result.media:
                text = [result.content] if result.content else []
                output = [_part(part) for part in (*text, *sendable.contents(result.media))]
            call_id = sendable.identifier(result.call_id, self._call_ids)
            items.append({"type": "function_call_output", "call_id": call_id, "output": output})
        return items


@checks_keywords
class OpenAIResponses(HTTPAdapter):
    """A model behind `{base_url}/responses`.

    The server is asked to store nothing: each request holds the history and its reasoning.
    """

    _writer_type = ResponsesWriter


def _is_bare_reasoning(piece: Piece) -> bool:
    """Whether it is a reasoning item that does not hold its reasoning."""
    item = piece[0]
    held = item.get("encrypted_content") or item.get("content")
    return item.get("type") == "reasoning" and not held


def _said(text: str, fields: Json) -> Json:
    message = {"type": "message", "role": "assistant", "content": text, **fields}
    if "id" in fields:
        part = {"type": "output_text", "text": text, "annotations": []}
        message |= {"status": "completed", "content": [part]}
    return message


def _part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": sendable.link(part), "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_file", **sendable.file(part)}
