"""Messages and items as a summary holds them: pointing into its prompt's records where it can."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

from haltwise.engine.content import readable, shown
from haltwise.engine.items import (
    HandoffFailedItem,
    HandoffItem,
    MessageItem,
    ReasoningItem,
    RunItem,
    ToolCallItem,
    ToolResultItem,
)
from haltwise.engine.journal.codec import Json, dump_message, load_message, load_result
from haltwise.providers.items import AssistantMessage, Message, ToolCall, ToolResult
from haltwise.states.policy.policy import Denial


class Packer:
    """A writer of items, which gives a record's number in place of what that record has."""

    def __init__(self, records: Sequence[Json]) -> None:
        self._records = records
        self._replies: dict[tuple[str, str], int] = {}
        self._calls: dict[tuple[str, ...], list[int]] = {}
        self._ids: dict[str, list[int]] = {}
        self._values: dict[str, int] = {}
        self._reasoning: dict[str, int] = {}
        self._media: dict[str, list[Any]] = {}
        for at in reversed(range(len(records))):
            if (record := records[at])["t"] in ("begin", "charge", "summary"):
                continue
            holder = record["prompt"] if record["t"] == "start" and "prompt" in record else record
            if "item" in holder or "items" in holder:
                self._media.update(_media_in(holder, [at] if holder is record else [at, "prompt"]))
            if "reasoning" in record:
                self._reasoning.setdefault(record["reasoning"], at)
            if "reply" in record:
                calls = record["reply"].get("calls", ())
                self._replies[record["reply"]["assistant"], calls[0][0] if calls else ""] = at
                for place, call in enumerate(calls):
                    self._calls[tuple(call)] = self._ids[call[0]] = [at, place]
                    self._calls[call[1], call[2]] = [at, place]
            elif "value" in holder:
                self._values[shown(holder["value"])] = at

    def message(self, message: Message) -> Any:
        data = dump_message(message)
        if isinstance(message, AssistantMessage):
            at = self._replies.get((message.text, message.calls[0].id if message.calls else ""))
            if at is not None and self._records[at]["reply"] == data:
                return at
            return {**data, "calls": [*map(self._call, message.calls)]} if message.calls else data
        for part in (data.get("media") or data.get("user") or ()) if self._media else ():
            if isinstance(part, dict) and "data" in part:
                part["data"] = self._media.get(part["data"], part["data"])
        if isinstance(message, ToolResult):
            data["result"] = self._ids.get(message.call_id, message.call_id)
            data["content"] = self._values.get(message.content, message.content)
        elif isinstance(message.content, str):
            data["user"] = self._values.get(message.content, message.content)
        return data

    def _call(self, call: ToolCall) -> list[Any]:
        """`[record, place]`, then the id if the engine replaced it; or else the whole call."""
        whole = (call.id, call.name, call.arguments)
        if whole in self._calls:
            return self._calls[whole]
        return [*self._calls[whole[1:]], call.id] if whole[1:] in self._calls else list(whole)

    def item(self, item: RunItem) -> list[Any]:
        if isinstance(item, ToolCallItem):
            return ["call", item.agent, self._call(item.call)]
        if isinstance(item, ToolResultItem):
            return self._result(item)
        if isinstance(item, MessageItem):
            return ["message", item.agent, self.message(item.message)]
        if isinstance(item, ReasoningItem):
            return ["reasoning", item.agent, self._reasoning.get(item.text, item.text)]
        if isinstance(item, HandoffItem):
            return ["handoff", item.agent, item.target]
        return ["handoff_failed", item.agent, item.target, item.reason]

    def _result(self, item: ToolResultItem) -> list[Any]:
        call = self._call(item.call)
        result, output = self.message(item.result), readable(item.output)
        del result["result"]
        if (denial := item.denial) is not None:
            result["denial"] = [denial.policy, denial.argument, str(denial)]
        at = self._values.get(shown(output))
        known = at is not None and _value(self._records[at]) == output
        nested = [self.item(each) for each in item.nested]
        return ["result", item.agent, call, item.status, result, at if known else [output], *nested]


class Unpacker:
    """A reader of what `Packer` wrote."""

    def __init__(self, records: Sequence[Json]) -> None:
        self._records = records

    def message(self, data: Any) -> Any:
        if isinstance(data, int):
            return load_message(self._records[data]["reply"])
        if "result" in data:
            call = data["result"]
            return self._result(self._whole(call)[0] if type(call) is list else call, data)
        if "user" in data:
            return load_message({"user": self._content(data["user"])})
        return load_message({**data, "calls": [*map(self._whole, data.get("calls", ()))]})

    def _result(self, call_id: Any, data: Json) -> Any:
        media = self._content(data["media"]) if "media" in data else ()
        return load_result(call_id, self._content(data["content"]), data.get("error"), media)

    def _content(self, data: Any) -> Any:
        """Text, the number of the record that has it, or a list of parts."""
        if type(data) is int:
            return shown(_value(self._records[data]))
        return [*map(self._part, data)] if type(data) is list else data

    def _part(self, part: Json) -> Json:
        place = part.get("data")
        return (
            {**part, "data": reduce(getitem, place, self._records)} if type(place) is list else part
        )

    def _whole(self, data: Sequence[Any]) -> list[Any]:
        if isinstance(data[0], str):
            return list(data)
        call: list[Any] = self._records[data[0]]["reply"]["calls"][data[1]]
        return [data[2], *call[1:]] if len(data) > 2 else call

    def item(self, data: Sequence[Any]) -> RunItem:
        kind, agent, first, *rest = data
        if kind == "message":
            return MessageItem(agent, self.message(first))
        if kind == "reasoning":
            text = self._records[first]["reasoning"] if isinstance(first, int) else first
            return ReasoningItem(agent, text)
        if kind == "handoff":
            return HandoffItem(agent, first)
        if kind == "handoff_failed":
            return HandoffFailedItem(agent, first, *rest)
        call = ToolCall(*self._whole(first))
        if kind == "call":
            return ToolCallItem(agent, call)
        status, result, output, *nested = rest
        output = _value(self._records[output]) if isinstance(output, int) else output[0]
        message, inner = self._result(call.id, result), tuple(map(self.item, nested))
        denial = Denial.of(*result["denial"]) if "denial" in result else None
        return ToolResultItem(agent, call, status, message, output, inner, denial)


def _media_in(data: Any, place: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """The content of each inline image or document, with the keys that lead to it."""
    if isinstance(data, dict) and "part" in data and isinstance(data.get("data"), str):
        yield data["data"], [*place, "data"]
    elif isinstance(data, dict | list):
        for key, each in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _media_in(each, [*place, key])


def _value(record: Mapping[str, Any]) -> Any:
    return (record["prompt"] if record["t"] == "start" else record)["value"]
