"""Reading a Chat Completions reply, as each of the compatible services writes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from haltwise.budgets.usage import TokenUsage
from haltwise.providers.errors import ErrorKind, LLMError
from haltwise.providers.http.failures import interruption
from haltwise.providers.http.vendors import VENDORS, Vendor
from haltwise.providers.items import ToolCall
from haltwise.providers.llm import LLMRequest, Stop
from haltwise.providers.wire.reply import Piece, Reply
from haltwise.providers.wire.values import Json, dump, nested, string

_STOPS: dict[str, Stop] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "refusal",
}

_FAILED: dict[str, ErrorKind] = {
    "error": "server",
    "abort": "server",
    "insufficient_system_resource": "overloaded",
    "MALFORMED_FUNCTION_CALL": "bad_tool_call",
}

_REASONING_FIELDS = {name for vendor in VENDORS.values() for name in vendor.reasoning}

_OPEN, _CLOSE = "<think>", "</think>"


class _ArrivingCall:
    """A tool call whose fragments are still arriving."""

    id = name = ""

    def __init__(self, index: int) -> None:
        self.index = index
        self.arguments: list[str] = []
        self.fields: Json = {}

    def take(self, id: str, name: str, arguments: str, extra_content: object) -> None:
        self.id, self.name = self.id or id, self.name or name
        self.arguments.append(arguments)
        if extra_content:
            self.fields["extra_content"] = extra_content


class _ThinkTag:
    """A filter that gives a leading `<think>...</think>` to `think`, and drops space around it.

    `passed` says that the answer has begun, so that later text needs no filtering.
    """

    def __init__(self) -> None:
        self.passed = False
        self._state = "before"
        self._space: list[str] = []
        self._held = ""

    def take(self, text: str, think: Callable[[str], None]) -> str:
        text, self._held = self._held + text, ""
        if self._state == "before":
            start = text.lstrip()
            self._space.append(text[: len(text) - len(start)])
            if start.startswith(_OPEN):
                self._state, text = "inside", start[len(_OPEN) :]
            elif _OPEN.startswith(start):
                self._held = start
                return ""
            else:
                self.passed = True
                return "".join(self._space) + start
        if self._state == "inside":
            thought, closed, text = text.partition(_CLOSE)
            cut = thought.rfind("<")
            if not closed and cut >= 0 and _CLOSE.startswith(thought[cut:]):
                thought, self._held = thought[:cut], thought[cut:]
            think(thought)
            if not closed:
                return ""
            self._state = "after"
        text = text.lstrip()
        self.passed = bool(text)
        return text

    def rest(self) -> str:
        """What was held back as the start of a tag that never came."""
        waiting = self._state == "before" and not self.passed
        return "".join(self._space) + self._held if waiting else ""


class ChatReply(Reply):
    """A Chat Completions reply. A whole message is read as a stream's only delta."""

    def __init__(self, request: LLMRequest, vendor: Vendor, streamed: bool) -> None:
        super().__init__(request, vendor, streamed)
        self._tag = _ThinkTag()
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._calls: list[_ArrivingCall] = []
        self._by_index: dict[object, _ArrivingCall] = {}
        self._reasoning: dict[str, list[Any]] = {}
        self._begun = False

    def take_whole(self, body: Any) -> None:
        if not body.get("error"):
            choice = body["choices"][0]
            choice["delta"] = choice["message"]
            for index, call in enumerate(choice["message"].get("tool_calls") or ()):
                call["index"] = index
        self.take_event(body)

    def take_event(self, event: Any) -> None:
        if usage := event.get("usage") or ("x_groq" in event and nested(event, "x_groq", "usage")):
            self._take_usage(usage)
            self._take_tier(event)
        # An earlier event's counts may be running totals, so only this event's settle a failure.
        billed = self.usage if usage else None
        if event.get("error"):
            raise interruption(event, billed)
        choices = event.get("choices")
        if not choices:
            return
        self._begun = True
        choice = choices[0]
        if reason := choice.get("finish_reason"):
            self._finish(string(reason), choice, billed)
        delta = choice.get("delta")
        if not delta:
            return
        text = delta.get("content")
        if type(text) is not str:
            text = text and self._take_parts(text)
            self._take_others(delta)
        elif len(delta) > 1:
            self._take_others(delta)
        if text:
            text = text if self._tag.passed else self._tag.take(text, self._think)
            self._text.append(text)
            self._say(text)

    def end_stream(self) -> None:
        self.closed = True
        # Snowflake gives no finish reason.
        self.complete = self._begun

    def pieces(self) -> list[Piece]:
        if self._refusal:
            self.stop = "refusal"
            return [({}, "".join(self._refusal))]
        fields = {name: _joined(name, parts) for name, parts in self._reasoning.items()}
        text = "".join(self._text) + self._tag.rest() if self._text else ""
        pieces: list[Piece] = [(fields, text)]
        for call in self._calls:
            arguments = "".join(call.arguments) or "{}"
            pieces.append((call.fields, ToolCall(call.id, call.name, arguments)))
        return pieces

    def _finish(self, reason: str, choice: Json, billed: TokenUsage | None) -> None:
        self.complete = True
        if choice.get("error"):
            raise interruption(choice, billed)
        if reason in ("stop", "tool_calls"):
            return
        # Gemini writes a category and then a detail, as in "content_filter: SAFETY".
        category, _, detail = reason.partition(": ")
        if kind := _FAILED.get(detail or category):
            problem = f"the reply ended with {reason!r}."
            raise LLMError(problem, kind=kind, billed=True, usage=billed)
        self.stop = _STOPS.get(category, self.stop)

    def _take_usage(self, usage: Json) -> None:
        details = usage.get("prompt_tokens_details") or {}
        read = usage.get("prompt_cache_hit_tokens") or usage.get("num_cached_tokens")
        self._take_counts(
            usage,
            usage.get("prompt_tokens") or None,  # Gateways write 0 where they have no count.
            usage.get("completion_tokens"),
            details.get("cached_tokens") or read,
            details.get("cache_write_tokens"),
            nested(usage, "completion_tokens_details", "reasoning_tokens"),
        )

    def _take_parts(self, parts: Any) -> str:
        """Mistral's content, which is a list while the model thinks."""
        for part in parts:
            if part["type"] == "thinking":
                thought = "".join([string(each.get("text")) for each in part["thinking"]])
                self._think(thought)
                if "thinking" in self._vendor.reasoning:
                    self._reasoning.setdefault("thinking", []).append(thought)
        return "".join([part["text"] for part in parts if part["type"] == "text"])

    def _take_others(self, delta: Json) -> None:
        """Take a delta's calls, refusal and reasoning."""
        if not _REASONING_FIELDS.isdisjoint(delta):
            self._think(_thought_in(delta))
            for name in self._vendor.reasoning:
                if value := delta.get(name):
                    self._reasoning.setdefault(name, []).append(value)
        for call in delta.get("tool_calls") or ():
            self._take_call(call)
        if refusal := delta.get("refusal"):
            self._refusal.append(string(refusal))

    def _take_call(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        call_id, name = string(fragment.get("id")), string(function.get("name"))
        index = fragment.get("index")
        call = self._by_index.get(index)
        # Some services give every call the same index, or none. Then a name starts the next.
        if call is None or (
            name and call.name and (call_id != call.id if call_id else index is None)
        ):
            call = self._by_index[index] = _ArrivingCall(len(self._calls))
            self._calls.append(call)
        arguments = function.get("arguments")
        text = dump(arguments).decode() if isinstance(arguments, dict) else string(arguments)
        extra = "extra_content" in self._vendor.reasoning and fragment.get("extra_content")
        call.take(call_id, name, text, extra)
        self._add_arguments(call.index, call.id, call.name, text)


def _thought_in(delta: Json) -> str:
    """Some services say the same in several of these fields."""
    plain = delta.get("reasoning") or delta.get("reasoning_content")
    if isinstance(plain, str):
        return plain
    details = delta.get("reasoning_details") or ()
    return "".join([string(each.get("text") or each.get("summary")) for each in details])


def _joined(name: str, parts: list[Any]) -> Any:
    """A reasoning field's streamed `parts`, as an unstreamed reply would have had it."""
    if name == "extra_content" or len(parts) == 1:
        return parts[-1]
    if name != "reasoning_details":
        return "".join(parts)
    blocks: list[list[Json]] = []
    for fragment in (fragment for part in parts for fragment in part):
        if blocks and _continues(blocks[-1][-1], fragment):
            blocks[-1].append(fragment)
        else:
            blocks.append([fragment])
    return [_merged(block) for block in blocks]


def _continues(last: Json, fragment: Json) -> bool:
    """Text comes in fragments, and a signature ends them. Encrypted blocks come whole."""
    alike = all(last.get(name) == fragment.get(name) for name in ("type", "index"))
    return alike and not last.get("signature") and "data" not in last


def _merged(fragments: list[Json]) -> Json:
    block: Json = {}
    for fragment in fragments:
        block |= {name: value for name, value in fragment.items() if value or name not in block}
    for name in block.keys() & {"text", "summary"}:
        block[name] = "".join([string(fragment.get(name)) for fragment in fragments])
    return block
