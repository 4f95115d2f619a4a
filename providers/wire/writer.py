"""Writing a request's body. Each message and schema is encoded once, and its bytes are kept."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from haltwise.budgets.config import MAX_OUTPUT_CAP
from haltwise.providers.config import LLMConfig
from haltwise.providers.errors import LLMError
from haltwise.providers.families import family_of
from haltwise.providers.history import History
from haltwise.providers.http.endpoint import Endpoint
from haltwise.providers.items import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from haltwise.providers.llm import LLMRequest, Schema
from haltwise.providers.wire.extra_body import extend, output_cap, reasoning_is_on
from haltwise.providers.wire.origin import Origin
from haltwise.providers.wire.reply import Piece, Reply, replay
from haltwise.providers.wire.schemas import offered_schemas, sendable_schema
from haltwise.providers.wire.values import Json, dump

_KEPT_HEADS = 32


class _Head(NamedTuple):
    """A body up to its history's first message, which is the same in most of an agent's requests.

    Attributes:
        preamble: What a model that binds its reasoning binds it to, besides the messages.
    """

    text: bytes
    has_opening: bool
    preamble: bytes | None
    output_tool: str | None


class _Encoded:
    """The first `length` messages of a history, and the origin of a reply that follows them."""

    __slots__ = ("items", "length", "origin")

    def __init__(self, origin: Origin) -> None:
        self.origin, self.length, self.items = origin, 0, bytearray()

    def add(self, chunks: Sequence[memoryview], origin: Origin, length: int) -> None:
        self.origin, self.length = origin, length
        for chunk in chunks:
            if self.items:
                self.items += b","
            self.items += chunk


class Writer(ABC):
    """An encoder of one protocol's requests, for one model at one server."""

    protocol: ClassVar[str]
    path: ClassVar[str]
    reply_type: ClassVar[type[Reply]]
    history_field: ClassVar[str] = "messages"
    call_ids: ClassVar[str | None] = None
    """The call ids that it accepts, unless that is up to the vendor."""
    count_path: ClassVar[str] = ""
    """What follows `path` where tokens are counted."""
    count_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that are taken there, besides the history and the tools."""

    def __init__(self, model: str, endpoint: Endpoint) -> None:
        self.model = model
        self.endpoint = endpoint
        self.vendor = endpoint.vendor
        self.family = family_of(model)
        self._call_ids = re.compile(self.call_ids or self.vendor.call_ids)
        # One host may serve many makers' models, and each rejects the others' signatures.
        self._origin = Origin(f"{self.protocol} {endpoint.host} {model}")
        self._heads: dict[object, tuple[_Head, object]] = {}

    @abstractmethod
    def _fields(self, request: LLMRequest, output: Schema | None, stream: bool) -> Json:
        """The body, less its history, tools and cap. A field that is None is left out."""

    @abstractmethod
    def _finish(self, body: Json, cap: int | None) -> None:
        """Set the output cap, in a body that has the user's `extra_body`."""

    @abstractmethod
    def _tool(self, schema: Schema) -> Json: ...

    @abstractmethod
    def _user(self, message: UserMessage, after_results: bool, filler: str) -> list[Json]: ...

    @abstractmethod
    def _assistant(self, pieces: list[Piece], filler: str) -> list[Json]: ...

    @abstractmethod
    def _results(
        self, results: list[ToolResult], calls: Sequence[ToolCall], filler: str
    ) -> list[Json]:
        """The results of one reply's `calls`."""

    def _tool_fields(self, request: LLMRequest, force: bool) -> Json:
        """What a body has only beside tools."""
        return {
            "tool_choice": self.vendor.force if force else None,
            "parallel_tool_calls": request.config.parallel_tool_calls,
        }

    def _opening(self, request: LLMRequest) -> Json | None:
        """An item that stands before the history."""
        return None

    def _takes_schema(self, output: Schema, beside_tools: bool) -> bool:
        when = self.vendor.schema if self.family.output_schema else "never"
        if self.vendor.chat_only_schema and self.protocol != "chat":
            return False
        return when == "always" or (when == "without tools" and not beside_tools)

    def headers(self, key: str, is_token: bool) -> dict[str, str]:
        """The protocol's headers. `is_token` says that `key` came from a function."""
        if not key:
            return {}
        bare = None if is_token and self.vendor.bearer_tokens else self.vendor.key_header
        return {bare: key} if bare else {"authorization": f"Bearer {key}"}

    def output_limit(self, request: LLMRequest) -> int:
        most = self.family.max_output
        cap = output_cap(request) or self._default_cap(request.config.extra_body)
        return min(cap, most or cap)

    def _default_cap(self, body: Mapping[str, Any]) -> int:
        """The most that is written for a request that has no cap."""
        return MAX_OUTPUT_CAP

    def write(
        self, request: LLMRequest, stream: bool, *, to_count: bool = False
    ) -> tuple[bytes, Origin, str | None]:
        """The body, the origin of its reply, and the tool that carries the output, if one does."""
        head = self._write_head(request, False, True) if to_count else self._head(request, stream)
        origin = self._origin
        if head.preamble is not None:
            origin = origin.bound_to(head.preamble, request.messages)
        history = self._encoded_history(request.messages, origin, request.phrases.filler)
        comma = b"," if head.has_opening and history.items else b""
        return b"".join((head.text, comma, history.items, b"]}")), history.origin, head.output_tool

    def _head(self, request: LLMRequest, stream: bool) -> _Head:
        config = request.config
        try:
            # It is the user's own dict, which may change.
            extra = dump(config.extra_body) if config.extra_body else None
        except LLMError:
            return self._write_head(request, stream)
        key = (
            id(config),
            id(request.tools),
            id(request.output),
            id(request.phrases),
            extra,
            request.instructions,
            request.state_instructions,
            request.max_output_tokens,
            request.must_call,
            len(request.messages) > 1,
            stream,
        )
        kept = self._heads.get(key)
        if kept is None:
            if len(self._heads) >= _KEPT_HEADS:
                self._heads.clear()
            # The objects are kept too, so that no other takes one of their ids.
            objects = (config, request.tools, request.output, request.phrases)
            kept = self._heads[key] = self._write_head(request, stream), objects
        return kept[0]

    def _write_head(self, request: LLMRequest, stream: bool, to_count: bool = False) -> _Head:
        """What this and its hooks read of `request` must be in the key that `_head` makes."""
        tools, output, output_tool = offered_schemas(request, self._takes_schema)
        fields = self._sampling(request.config) | self._fields(request, output, stream)
        if tools:
            # The engine enforces a call by itself, so forcing one only saves a turn.
            wanted = request.must_call or output_tool is not None
            force = wanted and self.family.forced_call and self.vendor.force is not None
            fields |= self._tool_fields(request, force)
        extend(fields, request.config.extra_body)
        cap, most = output_cap(request), self.family.max_output
        self._finish(fields, cap and min(cap, most or cap))
        if to_count:
            fields = {name: fields.get(name) for name in self.count_fields}

        listed = b",".join(map(self._encoded_tool, tools))
        parts = [dump({name: value for name, value in fields.items() if value is not None})[:-1]]
        if tools:
            parts += (b',"tools":[', listed, b"]")
        parts.append(f',"{self.history_field}":['.encode())
        if opening := self._opening(request):
            parts.append(dump(opening))
        preamble = None
        if self.family.binds_reasoning:
            preamble = dump([request.instructions, output and output.schema]) + listed
        return _Head(b"".join(parts), bool(opening), preamble, output_tool)

    def _sampling(self, config: LLMConfig) -> Json:
        """`temperature` and `top_p`, less what the model would reject."""
        family, temperature = self.family, config.temperature
        if family.sampling == "never" or (
            family.sampling == "without reasoning" and reasoning_is_on(family, config.extra_body)
        ):
            return {}
        with_top_p = family.sampling_together or temperature is None
        return {"temperature": temperature, "top_p": config.top_p if with_top_p else None}

    def _encoded_tool(self, schema: Schema) -> bytes:
        key = (self.protocol, self.vendor.name)
        encoded: bytes | None = schema.memo.get(key)
        if encoded is None:
            encoded = schema.memo[key] = dump(self._tool(sendable_schema(schema)))
        return encoded

    def _encoded_history(self, messages: Sequence[Message], first: Origin, filler: str) -> _Encoded:
        """What stands between a JSON array's brackets. A `History`'s messages are encoded once."""
        memo = messages.memo if isinstance(messages, History) else {}
        key = (self._origin, self.vendor.name, filler)
        known: _Encoded | None = memo.pop(key, None)  # So that no other thread adds to it too.
        length = len(messages)
        if known and known.length > length:
            memo[key] = known
            known, memo = None, {}  # An earlier view, which must not displace the later one.
        if known and known.length and known.origin.start == first.start:
            previous, *new = messages[known.length - 1 :]
        else:
            known = _Encoded(first)
            previous, *new = None, *messages
        origin, chunks = known.origin, []
        for turn in _turns(new):
            if isinstance(turn, list):
                calls = previous.calls if isinstance(previous, AssistantMessage) else ()
                items, previous = self._results(turn, calls, filler), turn[-1]
            elif isinstance(turn, AssistantMessage):
                items, previous = self._assistant(replay(turn, origin), filler), turn
            else:
                items, previous = self._user(turn, isinstance(previous, ToolResult), filler), turn
            chunks.append(chunk := memoryview(dump(items))[1:-1])
            origin = origin.after(chunk)
        known.add(chunks, origin, length)
        memo[key] = known
        return known


def _turns(messages: list[Any]) -> list[Any]:
    """Each message, except that one reply's results come together as a list."""
    turns: list[Any] = []
    for message in messages:
        if not isinstance(message, ToolResult):
            turns.append(message)
        elif turns and isinstance(turns[-1], list):
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns
