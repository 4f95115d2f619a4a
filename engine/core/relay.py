"""From the deltas of a streamed reply to events."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

from haltwise.engine.core.speaker import Speaker
from haltwise.engine.events import (
    Event,
    PartialOutputEvent,
    ReasoningDeltaEvent,
    TextDeltaEvent,
    ToolArgumentsDeltaEvent,
)
from haltwise.providers.deltas import ArgumentsDelta, Delta, ReasoningDelta
from haltwise.providers.items import ToolCall
from haltwise.providers.llm import LLMResponse
from haltwise.states.plan import Stage

_GROWTH = 32
"""An output is read again once it has grown by one part in this many, so all of it takes linear
time."""


class Relay:
    """The streaming of one attempt, to the listeners that may see its model's text.

    Args:
        guarded: The tools whose arguments wait for their input guardrails.
        held: The attempt overlaps input guardrails, so everything waits for `release`.

    Attributes:
        delivered: They have had some text, which another attempt would repeat.
    """

    delivered = False

    def __init__(self, machine: Speaker, stage: Stage, guarded: Container[str], held: bool) -> None:
        self._machine, self._stage, self._guarded = machine, stage, guarded
        self._held: list[Delta] | None = [] if held else None
        self._begin()

    def _begin(self) -> None:
        self._reasoning: list[str] = []
        self._arguments: dict[str, list[str]] = {}
        """What has been streamed, by the call's id."""
        self._calls: dict[int, list[str] | None] = {}
        """The same by its index, with None for a call that does not stream."""
        self._output_index: int | None = None
        shape = self._stage.output if self._stage.can_reply else None
        self._output = _GrowingOutput(shape.partial) if shape and shape.partial else None

    def take(self, delta: Delta) -> None:
        machine = self._machine
        if not machine.text_sinks:
            return
        if self._held is not None:
            self._held.append(delta)
        elif isinstance(delta, str):
            self._take_text(delta)
        elif isinstance(delta, ReasoningDelta):
            self._take_reasoning(delta.text)
        elif isinstance(delta, ArgumentsDelta):
            self._take_arguments(delta)
        else:
            machine.count_attempt()
            self._begin()

    def release(self) -> None:
        """The input guardrails that this request overlapped have passed."""
        held, self._held = self._held or (), None
        for delta in held:
            self.take(delta)

    def finish(self, response: LLMResponse, calls: Sequence[ToolCall]) -> None:
        """Tell what the model did not stream, so that the deltas join to the reply."""
        if not self._machine.text_sinks or self._machine.core.replaying:
            return
        self._take_reasoning(_rest(response.reasoning, self._reasoning))
        for call in calls:
            if self._is_shown(call.name):
                rest = _rest(call.arguments, self._arguments.get(call.id, ()))
                self._tell_arguments(call.name, call.id, rest)
        if self._output and not calls and self._is_read() and self._output.read(response.text):
            self._tell_output(self._output.value)

    def _take_text(self, text: str) -> None:
        if text:
            self.delivered = True
            self._tell(TextDeltaEvent(self._machine.path, text))
            if self._output and self._output_index is None:
                self._grow(text)

    def _take_reasoning(self, text: str) -> None:
        if text:
            self._reasoning.append(text)
            self._tell(ReasoningDeltaEvent(self._machine.path, text, self._machine.attempts))

    def _take_arguments(self, delta: ArgumentsDelta) -> None:
        machine = self._machine
        if not delta.text:
            return
        if delta.index not in self._calls:
            # The engine replaces an empty or repeated id, so that call waits for the whole reply.
            is_taken = delta.call_id in self._arguments
            keeps_id = not is_taken and machine.dialogue.is_new(delta.call_id)
            self._calls[delta.index] = None
            if self._is_shown(delta.name) and keeps_id:
                self._calls[delta.index] = self._arguments[delta.call_id] = []
            elif self._output and self._output_index is None and self._is_output(delta.name):
                self._output_index, self._output = delta.index, self._output.afresh()
        if (streamed := self._calls[delta.index]) is not None:
            streamed.append(delta.text)
            self._tell_arguments(delta.name, delta.call_id, delta.text)
        elif delta.index == self._output_index:
            self._grow(delta.text)

    def _is_listed(self, name: str) -> bool:
        return any(schema.name == name for schema in self._stage.schemas)

    def _is_shown(self, name: str) -> bool:
        return self._is_listed(name) and name not in self._guarded

    def _is_output(self, name: str) -> bool:
        return name == self._machine.phrases.output_tool and not self._is_listed(name)

    def _is_read(self) -> bool:
        """Whether anyone still reads the events. A stream that has discarded them never does."""
        return not all(getattr(sink, "discarded", False) for sink in self._machine.text_sinks)

    def _grow(self, text: str) -> None:
        assert self._output
        if self._is_read() and self._output.add(text):
            self._tell_output(self._output.value)

    def _tell_arguments(self, tool: str, call_id: str, text: str) -> None:
        machine = self._machine
        if text:
            self._tell(ToolArgumentsDeltaEvent(machine.path, tool, call_id, text, machine.attempts))

    def _tell_output(self, output: Any) -> None:
        self._tell(PartialOutputEvent(self._machine.path, output, self._machine.attempts))

    def _tell(self, event: Event) -> None:
        for sink in self._machine.text_sinks:
            sink.append(event)


def _rest(whole: str, streamed: Sequence[str]) -> str:
    start = "".join(streamed)
    return whole[len(start) :] if whole.startswith(start) else ""


class _GrowingOutput:
    """A structured output whose JSON is still arriving. Its methods say whether `value` changed."""

    value: Any = object()

    def __init__(self, reader: Callable[[str], Any]) -> None:
        self._reader = reader
        self._pieces: list[str] = []
        self._size = self._size_read = 0

    def afresh(self) -> _GrowingOutput:
        return _GrowingOutput(self._reader)

    def add(self, text: str) -> bool:
        self._pieces.append(text)
        self._size += len(text)
        if (self._size - self._size_read) * _GROWTH < self._size:
            return False
        self._size_read, self._pieces = self._size, ["".join(self._pieces)]
        return self.read(self._pieces[0])

    def read(self, text: str) -> bool:
        try:
            before, self.value = self.value, self._reader(text)
            return bool(self.value != before)
        except Exception:  # It is no JSON yet, or a class cannot be made with fields missing.
            return False
