"""Reading a pydantic-ai response as an `LLMResponse`."""

from __future__ import annotations

from pydantic_ai import messages as ai
from pydantic_ai.usage import RequestUsage
from pydantic_core import to_jsonable_python

from haltwise.budgets.usage import TokenUsage
from haltwise.providers.errors import ErrorKind, LLMError
from haltwise.providers.http.vendors import COMPATIBLE
from haltwise.providers.items import ToolCall
from haltwise.providers.llm import LLMRequest, Stop
from haltwise.providers.wire.reply import Piece, Reply
from haltwise.providers.wire.values import Json

_STOPS: dict[str | None, Stop] = {
    "stop": "end",
    "tool_call": "end",
    "length": "length",
    "content_filter": "refusal",
}


class ModelReply(Reply):
    """One response of a pydantic-ai model. A stream's events give only its deltas."""

    def __init__(self, request: LLMRequest, streamed: bool, over_network: bool) -> None:
        super().__init__(request, COMPATIBLE, streamed)
        self._over_network = over_network
        self._pieces: list[Piece] = []
        self._calls: dict[int, tuple[str, str]] = {}

    def take_event(self, event: ai.ModelResponseStreamEvent) -> None:
        """Arguments that come as a dict are not streamed: later deltas would merge into it."""
        match event:
            case ai.PartStartEvent(part=ai.TextPart(content=text)):
                self._say(text)
            case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
                self._say(text)
            case ai.PartStartEvent(index=at, part=ai.ThinkingPart(content=text)):
                self._think(text, at)
            case ai.PartDeltaEvent(index=at, delta=ai.ThinkingPartDelta(content_delta=str(text))):
                self._think(text, at)
            case ai.PartStartEvent(index=at, part=ai.ToolCallPart() as call):
                self._calls[at] = call.tool_call_id, call.tool_name
                if isinstance(call.args, str):
                    self._add_arguments(at, *self._calls[at], call.args)
            case ai.PartDeltaEvent(index=at, delta=ai.ToolCallPartDelta(args_delta=str(text))):
                if at in self._calls:
                    self._add_arguments(at, *self._calls[at], text)

    def take_whole(self, body: ai.ModelResponse) -> None:
        self.usage = _usage(body.usage)
        details = body.provider_details or {}
        # Vertex names its tier as a kind of traffic, such as ON_DEMAND_PRIORITY.
        _, _, tier = str(details.get("traffic_type")).lower().partition("on_demand_")
        self._take_tier({"service_tier": tier} if tier else details)
        self.stop = self._stop(body)
        streamed = bool(self._thoughts)
        for at, part in enumerate(body.parts):
            if isinstance(part, ai.ThinkingPart) and not streamed:
                self._think(part.content, at)
            if isinstance(part, ai.TextPart):
                self._pieces.append((_fields(part), part.content))
            elif isinstance(part, ai.ToolCallPart):
                call = ToolCall(part.tool_call_id, part.tool_name, _arguments(part))
                self._pieces.append((_fields(part), call))
            # Unsigned reasoning is left out, because pydantic-ai would send it back as text.
            elif isinstance(part, ai.ThinkingPart) and (fields := _fields(part)):
                thought = {"content": part.content, "signature": part.signature}
                self._pieces.append((fields | thought, None))

    def pieces(self) -> list[Piece]:
        return self._pieces

    def _stop(self, body: ai.ModelResponse) -> Stop:
        reason = (body.provider_details or {}).get("finish_reason") or body.finish_reason
        if body.state == "suspended":
            problem = "the reply was suspended, and going on with it would take another request."
            raise LLMError(problem, kind="protocol", usage=self.usage)
        if body.finish_reason in _STOPS:
            return _STOPS[body.finish_reason]
        if reason:
            about_call = any(word in str(reason).lower() for word in ("call", "tool"))
            # For Groq, pydantic-ai turns `tool_use_failed` into a reply with this reason.
            about_call |= (body.provider_name, reason) == ("groq", "error")
            kind: ErrorKind = "bad_tool_call" if about_call else "unknown"
            raise LLMError(f"the model stopped with {reason}.", kind=kind, usage=self.usage)
        if self._over_network:  # A server always gives a finish reason.
            raise LLMError("the reply ended before the model did.", kind="connection")
        return "end"


def _fields(part: ai.TextPart | ai.ToolCallPart | ai.ThinkingPart) -> Json:
    """What only the part's origin understands, such as Gemini's signature on a call."""
    if not (part.id or part.provider_details or getattr(part, "signature", None)):
        return {}
    details = to_jsonable_python(part.provider_details, bytes_mode="base64")
    return {"id": part.id, "provider_name": part.provider_name, "provider_details": details}


def _arguments(part: ai.ToolCallPart) -> str:
    """Text stays as the model wrote it, even if it is broken, so that the model is told."""
    return part.args if isinstance(part.args, str) and part.args else part.args_as_json_str()


def _usage(used: RequestUsage) -> TokenUsage | None:
    if used.unmeasured_requests or not used.input_tokens:
        return None
    return TokenUsage(
        used.input_tokens,
        used.output_tokens,
        used.cache_read_tokens,
        used.cache_write_tokens,
        used.output_reasoning_tokens,
        cost=None if used.cost is None else float(used.cost),  # Where a gateway states it.
    )
