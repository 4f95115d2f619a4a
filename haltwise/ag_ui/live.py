"""A run's events as the protocol's, while it runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ag_ui import core as ui

from haltwise.ag_ui.transcript import Ids, View
from haltwise.engine.content import readable
from haltwise.engine.events import (
    Event,
    PartialOutputEvent,
    ReasoningDeltaEvent,
    RequestEvent,
    RunItemEvent,
    TextDeltaEvent,
    ToolArgumentsDeltaEvent,
    ToolProgressEvent,
    TransitionEvent,
)
from haltwise.engine.items import MessageItem, ToolCallItem, ToolResultItem
from haltwise.states.contents import node_in
from haltwise.states.swarm import Swarm


@dataclass(slots=True)
class _OpenReply:
    """The ids of what one agent is in the middle of.

    Attributes:
        message: The message that its calls belong to.
        streamed: The calls whose arguments came as deltas, until their items come.
        calls: Those of them that are still open.
        asked: The last whole call with each of the model's own ids.
    """

    attempt: int = 0
    message: str | None = None
    text: str | None = None
    reasoning: str | None = None
    streamed: dict[str, str] = field(default_factory=dict)
    calls: list[str] = field(default_factory=list)
    asked: dict[str, str] = field(default_factory=dict)


class Translator:
    """A translator of one run's events. If the thread then says otherwise, a snapshot follows."""

    def __init__(self, view: View, ids: Ids, send: Callable[[ui.BaseEvent], None]) -> None:
        self._view, self._ids, self._send = view, ids, send
        self._replies = defaultdict[tuple[str, ...], _OpenReply](_OpenReply)
        self._state: dict[str, Any] = {}

    def take(self, event: Event) -> None:
        match event:
            case TransitionEvent() if (place := self._view.state(event)) and place != self._state:
                self._state = place
                self._send_state()
            case PartialOutputEvent(path=[_]):
                self._send_state(output=readable(event.output))
            case ToolProgressEvent():
                call = self._reporting(event)
                value = {"tool": event.tool, "toolCallId": call, "data": readable(event.data)}
                self._send(ui.CustomEvent(name="progress", value=value))
            case _ if _is_in_chat(self._view.target, event.path):
                self._take_from(self._replies[event.path], event)

    def close(self) -> None:
        for reply in self._replies.values():
            self._end(reply)

    def _reporting(self, event: ToolProgressEvent) -> str | None:
        """Of calls from before a pause that share an id, it cannot tell which."""
        calls = self._ids.open_calls(event.tool, event.call_id)
        own = self._replies[event.path].asked.get(event.call_id)
        return own if own in calls else calls[0] if len(calls) == 1 else None

    def _send_state(self, **more: Any) -> None:
        self._send(ui.StateSnapshotEvent(snapshot={**self._state, "status": "running", **more}))

    def _take_from(self, reply: _OpenReply, event: Event) -> None:
        if isinstance(event, ReasoningDeltaEvent | ToolArgumentsDeltaEvent):
            if reply.attempt not in (0, event.attempt):
                self._end(reply)  # The pieces so far are void, and no snapshot will have them.
            reply.attempt = event.attempt
        match event:
            case TextDeltaEvent():
                self._end_reasoning(reply)
                if not reply.text:
                    reply.text = reply.message = self._ids.new("reply")
                    self._send(ui.TextMessageStartEvent(message_id=reply.text, role="assistant"))
                self._send(ui.TextMessageContentEvent(message_id=reply.text, delta=event.text))
            case ReasoningDeltaEvent():
                if not (made := reply.reasoning):
                    reply.reasoning = made = self._ids.new("reasoning")
                    self._send(ui.ReasoningStartEvent(message_id=made))
                    self._send(ui.ReasoningMessageStartEvent(message_id=made))
                self._send(ui.ReasoningMessageContentEvent(message_id=made, delta=event.text))
            case ToolArgumentsDeltaEvent(call_id=own):
                if reply.streamed.get(own) not in reply.calls:
                    reply.streamed[own] = self._start_call(reply, event.tool, own)
                self._send(ui.ToolCallArgsEvent(tool_call_id=reply.streamed[own], delta=event.text))
            case RunItemEvent(item=ToolCallItem(call=call)):
                if not (made := reply.streamed.pop(call.id, None)):
                    made = self._start_call(reply, call.name, call.id)
                    self._send(ui.ToolCallArgsEvent(tool_call_id=made, delta=call.arguments))
                self._ids.arguments[made], reply.asked[call.id] = call.arguments, made
                self._end(reply)
            case RunItemEvent(item=ToolResultItem() as item):
                self._send_result(item)
                reply.message = None
            case RequestEvent() | RunItemEvent(item=MessageItem()):
                self._end(reply)

    def _start_call(self, reply: _OpenReply, tool: str, own: str) -> str:
        self._end_reasoning(reply)
        reply.message = parent = reply.message or self._ids.new("reply")
        reply.calls.append(made := self._ids.new_call(tool, own))
        self._send(
            ui.ToolCallStartEvent(tool_call_id=made, tool_call_name=tool, parent_message_id=parent)
        )
        return made

    def _send_result(self, item: ToolResultItem) -> None:
        if call := self._ids.answer(item.call):
            made, text = f"{call}:result", self._view.result(item)
            self._send(
                ui.ToolCallResultEvent(
                    message_id=made, tool_call_id=call, content=text, role="tool"
                )
            )

    def _end_reasoning(self, reply: _OpenReply) -> None:
        if reply.reasoning:
            self._send(ui.ReasoningMessageEndEvent(message_id=reply.reasoning))
            self._send(ui.ReasoningEndEvent(message_id=reply.reasoning))
            reply.reasoning = None

    def _end(self, reply: _OpenReply) -> None:
        self._end_reasoning(reply)
        if reply.text:
            self._send(ui.TextMessageEndEvent(message_id=reply.text))
        for call in reply.calls:
            self._send(ui.ToolCallEndEvent(tool_call_id=call))
        reply.text, reply.calls, reply.attempt = None, [], 0


def _is_in_chat(part: object, path: tuple[str, ...]) -> bool:
    """Nodes and members speak in the chat. Judges, and agents that code runs, do not."""
    for label in path[1:]:
        node = node_in(part, label)
        if not (node or isinstance(part, Swarm)):
            return False
        part = node and node.target
    return True
