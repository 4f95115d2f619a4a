"""How an agent's messages, calls and results enter its dialogue, its items and its events.

A model is sent all that it wrote during this prompt. Everyone else gets only what has passed the
guardrail that covers it: output guardrails for text, and a tool's input guardrails for arguments.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from haltwise.engine.core.dialogue import Dialogue
from haltwise.engine.core.episode import Episode
from haltwise.engine.core.frame import Frame, Sinks
from haltwise.engine.core.machine import Machine
from haltwise.engine.core.memory import Counts
from haltwise.engine.events import RunItemEvent, ToolArgumentsDeltaEvent
from haltwise.engine.items import MessageItem, ReasoningItem, RunItem, ToolCallItem, ToolResultItem
from haltwise.providers.items import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from haltwise.providers.phrases import Phrases
from haltwise.states.agent import Agent
from haltwise.states.table import Position


class Speaker(Machine):
    """A machine that talks to a model.

    Attributes:
        last_said: The last text that its model wrote.
        reasoning: That of its last reply, until the reply is said or has passed as the answer.
        attempts: How many requests it has begun.
        heard: The user's replies at a pause, which follow the results of the calls in hand.
    """

    agent: Agent[Any]
    prompt: Sequence[Message]
    heard: Sequence[Message] = ()
    last_said = reasoning = ""
    attempts = 0
    has_conversation = True
    _answer: object = None
    _hidden_calls: dict[str, bool] = {}  # noqa: RUF012 - `hide_call` gives it one of its own
    """By id, with whether listeners have had the call."""

    def __init__(
        self,
        parent: Frame | Episode,
        label: str,
        start: Position,
        counts: Counts,
        dialogue: Dialogue,
    ) -> None:
        super().__init__(parent, label, start, counts)
        self.dialogue = dialogue

    @property
    def dialogues(self) -> Mapping[str, Dialogue]:
        return {"": self.dialogue}

    @property
    def phrases(self) -> Phrases:
        return self.agent.phrases

    def history(self) -> list[Message]:
        return self.dialogue.shown()

    def summary(self) -> str | None:
        return self.dialogue.summary

    def hint(self) -> str | None:
        last = self.items[-1] if self.items else None
        if isinstance(last, ToolResultItem) and last.status in ("invalid", "unavailable"):
            return f"The last call of {self.agent.name} was refused. {last.result.content}"
        if isinstance(last, MessageItem) and last.role == "user":
            return f"The last reply of {self.agent.name} was not taken as its output. {last.text}"
        return None

    def count_attempt(self) -> None:
        self.attempts += 1

    def note(self, item: RunItem, sinks: Sinks | None = None) -> None:
        self.items.append(item)
        if self.sinks:
            self.emit(RunItemEvent(self.path, item), sinks)

    def say(self, message: UserMessage | AssistantMessage, guarded: Container[str] = ()) -> None:
        """A message that is not the answer. `guarded` are the tools that have input guardrails."""
        self.dialogue.add(message)
        name = self.agent.name
        if not isinstance(message, AssistantMessage):
            self.note(MessageItem(name, message), self.text_sinks)
            return
        if self.reasoning:
            self._note_reasoning()
        if message.text:
            self.last_said = message.text
            if self.guarded:
                self.dialogue.hide_text(message)
            elif any(call.name in guarded for call in message.calls):
                self.dialogue.hide_text_if_blocked(message)
                self.note(MessageItem(name, AssistantMessage(message.text)), self.text_sinks)
            else:
                self.note(MessageItem(name, message), self.text_sinks)
        elif message.native:
            self.dialogue.hide_text_if_blocked(message)
        for call in message.calls:
            if call.name in guarded:
                self.items.append(ToolCallItem(name, call))
                self.hide_call(call, told=False)
            else:
                self.note(ToolCallItem(name, call))

    def _note_reasoning(self) -> None:
        text, self.reasoning = self.reasoning, ""
        if not self.guarded:
            self.note(ReasoningItem(self.agent.name, text), self.text_sinks)

    def hear(self, messages: Sequence[Message]) -> None:
        self.heard, self.prompt = [*self.heard, *messages], [*self.prompt, *messages]

    def say_what_it_heard(self) -> None:
        heard, self.heard = self.heard, ()
        for message in heard:
            if isinstance(message, UserMessage):
                self.say(message)
                self.dialogue.hide_with_prompt(message)

    def complain(self, problem: str, phrase: str) -> None:
        """Tell the model what is wrong with its reply. The details of that may quote the reply."""
        message = shown = UserMessage(problem)
        if self.guarded and phrase != problem:
            self.dialogue.hide(message, shown := UserMessage(phrase.format(problem="").strip()))
        self.dialogue.add(message)
        self.note(MessageItem(self.agent.name, shown), self.text_sinks)

    def hide_call(self, call: ToolCall, *, told: bool = True) -> None:
        self._hidden_calls = self._hidden_calls or {}
        self._hidden_calls.setdefault(call.id, told)
        self._put_call(replace(call, arguments="{}"))

    def shows(self, call: ToolCall) -> bool:
        return call.id not in self._hidden_calls

    def show_call(self, call: ToolCall) -> None:
        """Its arguments have passed."""
        if self._hidden_calls.pop(call.id, None) is not None:
            if self.episode.streaming:
                whole = (call.name, call.id, call.arguments, self.attempts)
                self.emit(ToolArgumentsDeltaEvent(self.path, *whole), self.text_sinks)
            self.emit(RunItemEvent(self.path, self._put_call(call)))

    def _put_call(self, call: ToolCall) -> ToolCallItem:
        self.dialogue.put_calls({call.id: call})
        at = len(self.items) - 1
        while not (isinstance(item := self.items[at], ToolCallItem) and item.call.id == call.id):
            at -= 1
        self.items[at] = item = ToolCallItem(item.agent, call)
        return item

    def as_shown(self, item: ToolResultItem) -> ToolResultItem:
        if item.call.id not in self._hidden_calls:
            return item
        if item.status == "invalid":  # What is wrong with the arguments may quote them.
            said = self.phrases.bad_arguments.format(problem="").strip()
            self.dialogue.hide(item.result, result := replace(item.result, content=said))
            item = replace(item, result=result)
        return replace(item, call=replace(item.call, arguments="{}"))

    def add_result(self, item: ToolResultItem) -> None:
        self.dialogue.add(item.result)
        whole = item
        if self._hidden_calls and item.call.id in self._hidden_calls:
            item = self.as_shown(item)
            if not self._hidden_calls.pop(item.call.id):
                self.emit(RunItemEvent(self.path, ToolCallItem(item.agent, item.call)))
        if not (self.sinks and id(item.result) in self.episode.relayed):
            self.note(item)
            return
        self.items.append(item)
        bare = replace(item, result=ToolResult(item.call.id, ""), output=None, nested=())
        trusted = self.outer_sinks if whole is self._answer else self.text_sinks
        self.emit_guarded(RunItemEvent(self.path, item), RunItemEvent(self.path, bare), trusted)

    def withdraw_sources_of(self, denied: AssistantMessage) -> None:
        """The results of nested agents that a denied answer repeats go with it."""
        relayed = {
            at: item
            for at, item in enumerate(self.items)
            if isinstance(item, ToolResultItem) and id(item.result) in self.episode.relayed
        }

        def repeated() -> list[int] | None:
            texts = ((at, item.result.content) for at, item in relayed.items())
            return [at for at, text in texts if text in denied.text or denied.text in text] or None

        for at in self.core.decide("repeated", repeated, rare=True) or ():
            self.items[at] = self.blank(relayed[at])

    def take_answer(self, source: AssistantMessage | ToolResultItem | None) -> None:
        """The reply or result that holds the answer, which has passed."""
        if not isinstance(source, AssistantMessage):
            self._answer = source
        else:
            self.dialogue.add(source)
            if self.reasoning:
                self._note_reasoning()
            self.note(MessageItem(self.agent.name, source), self.outer_sinks)
