"""A stored thread as the messages, state and interrupts that a browser may see."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ag_ui import core as ui

from haltwise.ag_ui.incoming import response_schema
from haltwise.engine.content import messages_of, shown
from haltwise.engine.events import TransitionEvent
from haltwise.engine.interrupts import Interrupt
from haltwise.engine.items import (
    MessageItem,
    ReasoningItem,
    RunItem,
    ToolCallItem,
    ToolResultItem,
    messages_among,
)
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.thread import StoredPrompt, Thread
from haltwise.providers.items import Image, Message, Part, Text, ToolCall, UserMessage
from haltwise.states.agent import Agent
from haltwise.states.definition import Definition
from haltwise.states.run_table import split
from haltwise.withdrawn import without_blocked


@dataclass(slots=True)
class _EarlierMessages:
    """The messages of a thread's prompts before its last, which no longer change."""

    prompts: int = 0
    messages: list[Json] = field(default_factory=list)
    ids: set[str] = field(default_factory=set)


class View:
    """What of a target's work is shown.

    Attributes:
        shows_replies: False if a graph or swarm has output guardrails. They never check the
            replies inside it, which the store has, so those must not come out in a snapshot.
    """

    def __init__(
        self, target: Definition, show_result: Callable[[ToolResultItem], bool] | None
    ) -> None:
        self.target, self._show_result = target, show_result
        self.shows_replies = isinstance(target, Agent) or all(
            isinstance(each, Agent) for each in target.reach if each.guardrails.output
        )
        self.pasts = WeakKeyDictionary[Thread, _EarlierMessages]()

    def result(self, item: ToolResultItem) -> str:
        """What the model is told of a failure or a denial is for the model alone."""
        if item.status == "ok" and self._show_result and self._show_result(item) is True:
            return item.result.content
        return json.dumps({"status": item.status})

    def state(self, move: TransitionEvent) -> dict[str, Any] | None:
        """Where a move of the outermost machine leaves it, if that is a place of the user's."""
        if len(move.path) > 1:
            return None
        place = move.source if move.to == "done" else move.to
        if isinstance(self.target, Agent):
            return {"machine": move.machine, "state": split(place)[0]}
        if place in ("guardrail_in", "guardrail_out"):
            return None
        return {"machine": move.machine, "state": place}


class Ids:
    """The ids of one prompt's messages and calls, which a live run and a snapshot give alike."""

    def __init__(self, prompt_id: str) -> None:
        self._prompt_id, self._counts = prompt_id, Counter[str]()
        self._unanswered: dict[tuple[str, str], list[str]] = {}
        self.arguments: dict[str, str] = {}
        """Those of each call, as the model wrote them."""

    def new(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{self._prompt_id}:{kind}:{self._counts[kind]}"

    def new_call(self, tool: str, call_id: str) -> str:
        """A model's own id is unique only among one agent's calls."""
        made = self.new(call_id)
        self._unanswered.setdefault((tool, call_id), []).append(made)
        return made

    def open_calls(self, tool: str, call_id: str) -> list[str]:
        """There are several if branches share an id."""
        return [*self._unanswered.get((tool, call_id), ())]

    def answer(self, call: ToolCall) -> str | None:
        if not (found := self._unanswered.get((call.name, call.id))):
            return None
        same = (each for each in reversed(found) if self.arguments.get(each) == call.arguments)
        found.remove(answered := next(same, found[-1]))
        return answered

    def waiting_at(self, interrupts: Sequence[Interrupt]) -> dict[str, str]:
        """The call that each interrupt is about, by its id, where that can be told."""
        groups: dict[tuple[str, str], list[Interrupt]] = {}
        for asked in interrupts:
            groups.setdefault((asked.tool or "", asked.call_id or ""), []).append(asked)
        found = {}
        for key, group in groups.items():
            calls = self.open_calls(*key)
            # Both are in the order of the branches. A call may have no interrupt, or the reverse.
            is_paired = len(calls) == len(group)
            for asked in group:
                fitting = (c for c in calls if is_paired or _is_about(asked, self.arguments[c]))
                if call := next(fitting, None):
                    found[asked.id] = call
                    calls.remove(call)
        return found


def _is_about(asked: Interrupt, written: str) -> bool:
    """Its own arguments are validated: they may have defaults, and a `Decimal` is text."""
    if asked.arguments is None:
        return False
    try:
        given = json.loads(written or "{}").items()
        return all(asked.arguments[name] in (value, str(value)) for name, value in given)
    except (ValueError, AttributeError, KeyError):
        return False


class Transcript:
    """A thread as the protocol has it.

    Attributes:
        ids: Those of its last prompt, from which a resume goes on.
    """

    def __init__(self, view: View, thread: Thread) -> None:
        self._view, self._prompts = view, thread.prompts
        self._past = past = view.pasts.setdefault(thread, _EarlierMessages())
        self.ids, self._last = Ids(""), list[Json]()
        for number in range(past.prompts, len(thread.prompts)):
            past.messages += self._last
            past.ids.update(each["id"] for each in self._last)
            past.prompts = number
            self.ids, self._last = self._turn(number)

    @property
    def messages(self) -> list[Json]:
        return self._past.messages + self._last

    def has(self, message_id: str) -> bool:
        return message_id in self._past.ids or any(each["id"] == message_id for each in self._last)

    def _turn(self, number: int) -> tuple[Ids, list[Json]]:
        prompt = without_blocked(self._prompts[number])
        name = prompt.prompt_id or f"prompt-{number}"  # The application itself may have sent it.
        ids, made = Ids(name), list[ui.Message](_from_user(name, _asked(prompt)))
        replies = [*_replies(name, prompt)]
        for place, item in enumerate(prompt.items):
            # Nothing may stand between calls and their results.
            while replies and replies[0][0] <= place and not isinstance(item, ToolResultItem):
                made += _from_user(*replies.pop(0)[1:])
            self._add(made, ids, item)
        made += (each for reply in replies for each in _from_user(*reply[1:]))
        if prompt.status == "completed" and not _ends_with(made, prompt.output):
            made.append(ui.AssistantMessage(id=ids.new("reply"), content=shown(prompt.output)))
        return ids, [each.model_dump(by_alias=True) for each in made]

    def _add(self, made: list[ui.Message], ids: Ids, item: RunItem) -> None:
        match item:
            case MessageItem(role="assistant") if self._view.shows_replies:
                made.append(ui.AssistantMessage(id=ids.new("reply"), content=item.text))
            case ReasoningItem() if self._view.shows_replies:
                made.append(ui.ReasoningMessage(id=ids.new("reasoning"), content=item.text))
            case ToolCallItem(call=call):
                if not (made and isinstance(reply := made[-1], ui.AssistantMessage)):
                    made.append(reply := ui.AssistantMessage(id=ids.new("reply")))
                function = ui.FunctionCall(name=call.name, arguments=call.arguments)
                reply.tool_calls = calls = reply.tool_calls or []
                calls.append(ui.ToolCall(id=ids.new_call(call.name, call.id), function=function))
                ids.arguments[calls[-1].id] = call.arguments
            case ToolResultItem(call=call) if answered := ids.answer(call):
                text = self._view.result(item)
                made.append(
                    ui.ToolMessage(id=f"{answered}:result", tool_call_id=answered, content=text)
                )

    @property
    def state(self) -> dict[str, Any]:
        last = self._prompts[-1] if self._prompts else None
        places = map(self._view.state, reversed(last.transitions if last else []))
        place = next(filter(None, places), {"machine": self._view.target.name, "state": None})
        status = last.status if last else "new"
        return {**place, "status": "running" if status == "interrupted" else status}

    def interrupt(self, asked: Interrupt, call: str | None) -> ui.Interrupt:
        about = asked.tool or ""
        if asked.arguments is not None:
            about += f" with {shown(asked.arguments)}"
        if asked.kind == "question":
            reason, message = "input_required", asked.question
        elif asked.kind == "unknown":
            reason, message = "haltwise:unknown", f"{about} may have run already. Run it again?"
        else:  # A nested agent's call is not among the messages.
            reason, message = "tool_call" if call else "confirmation", f"Run {about}?"
        return ui.Interrupt(
            id=asked.id,
            reason=reason,
            message=message,
            tool_call_id=call,
            response_schema=response_schema(asked),
            metadata={"kind": asked.kind, "tool": asked.tool, "arguments": asked.arguments},
        )


def _from_user(name: str, messages: Sequence[Message]) -> Iterator[ui.UserMessage]:
    if messages and isinstance(last := messages[-1], UserMessage):
        content = last.text if isinstance(last.content, str) else [*map(_part, last.parts)]
        yield ui.UserMessage(id=name, content=content)


def _part(part: Part) -> ui.ContentPart:
    if isinstance(part, Text):
        return ui.TextPart(text=part.text)
    if not (part.data and part.media_type):
        return ui.TextPart(text=f"[{part.part}]")
    source = ui.DataSource(value=part.data, mime_type=part.media_type)
    return (ui.ImagePart if isinstance(part, Image) else ui.DocumentPart)(source=source)


def _asked(prompt: StoredPrompt) -> Sequence[Message]:
    has_no_summary = not prompt.prompt and prompt.status == "interrupted"
    if has_no_summary and prompt.prompt_id and (given := prompt.given) is not None:
        return messages_of(given)
    return messages_among(prompt.prompt)


def _replies(name: str, prompt: StoredPrompt) -> Iterator[tuple[int, str, Sequence[Message]]]:
    """The messages that decided its pauses: how many items came before each, and its id."""
    for reply in prompt.replies():
        yield reply.items, reply.prompt_id or f"{name}:user:{reply.records}", reply.messages


def _ends_with(messages: Sequence[ui.Message], output: Any) -> bool:
    """Whether the answer is there already. A row, a node or a handler gives one with no reply."""
    if output is None or output == "":
        return True
    last = messages[-1] if messages else None
    if not isinstance(last, ui.AssistantMessage):
        return False
    return last.content == output or not isinstance(output, str)
