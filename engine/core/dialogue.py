"""What one model is sent: a growing list of messages."""

from __future__ import annotations

import re
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from haltwise.budgets.frozen import with_field
from haltwise.engine.core.input_bound import InputBound
from haltwise.engine.journal.carry import Past, Recap
from haltwise.providers.history import keep_whole_exchanges
from haltwise.providers.items import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from haltwise.providers.phrases import Phrases
from haltwise.providers.tokens import MESSAGE_ALLOWANCE, message_bound
from haltwise.states.guardrail import Prompt

_SHORT = 200
"""Bytes. A message of no more than this is not what makes a request too large."""

_ABOUT_MEDIA = re.compile(r"(?i)\b(image|document|file|pdf|media|url|vision)")
_ABOUT_SETTINGS = re.compile(
    r"(?i)\b(account|balance|billing|credit|quota|key|organi[sz]ation|parameter|model|max_|schema)"
)

_Instead = dict[int, tuple[Message, Message | None]]
"""By its id: a message, and what stands in its place, if anything does."""


class Dialogue:
    """The messages of one model, in three views.

    `messages` is what it is sent during this prompt. That list is only appended to, so requests
    can share it. `shown()` leaves out what a guardrail covers and has not passed. `carried()`
    also leaves out what a model or a budget would not take.

    Attributes:
        recap: The summary of its oldest messages, if a window has had one made.
    """

    _filtered_prompt: Sequence[Message] | None = None
    _parted = False

    def __init__(self, earlier: Past, prompt: Sequence[Message]) -> None:
        self._prompt, self._earlier = prompt, earlier
        self.recap = self._old_recap = earlier.recap
        self._by_handlers: list[Message] = []
        self._made: list[Message] = []
        self._itemless: list[Message] = []
        if earlier.handled:
            replies = (m for m in reversed(earlier.messages) if isinstance(m, AssistantMessage))
            self._by_handlers += islice(replies, earlier.handled)
        self._stored_ids, self._ids = earlier.call_ids, set(earlier.new_ids)
        self._hidden: _Instead = {}
        self._refused: _Instead = {}
        self._rewrite(earlier.messages)
        self.extend(prompt)
        if earlier.bill:
            self.bound.keep(earlier.bill)
        elif len(prompt) > 1:
            self.bound.take_bill(prompt)

    @property
    def prompt(self) -> Message | None:
        """The user's newest message, or what a filter has put in its place."""
        sent = self._prompt if self._filtered_prompt is None else self._filtered_prompt
        return next((m for m in reversed(sent) if isinstance(m, UserMessage)), None)

    def _rewrite(self, messages: Iterable[Message]) -> None:
        self.messages = list(messages)
        self.add = self.messages.append
        self.memo: dict[Any, Any] = {}
        self.bound = InputBound(self.messages, self.memo)

    def extend(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.messages.append(message)
            if isinstance(message, AssistantMessage):
                self._ids |= {call.id for call in message.calls if call.id not in self._stored_ids}

    def filter(self, kept: Sequence[Message]) -> None:
        """What the filter wrote is hidden where it copies something hidden."""
        known = set(map(id, self.messages))
        made = [each for each in kept if id(each) not in known]
        texts: set[str] = set()
        calls: dict[str, ToolCall] = {}
        for message, instead in self._hidden.values():
            if message.text and (instead is None or instead.text != message.text):
                texts.add(message.text)
            calls |= {call.id: call for call in getattr(instead, "calls", ())}
        self._made += made
        prompt = self.prompt
        self._filtered_prompt = [each for each in kept if each is prompt] or made
        self._rewrite(())
        self.extend(kept)
        self.recap = self._old_recap = None  # It may tell of what the filter left out.
        self.put_calls(calls)
        for message in made:
            if any(text in message.text for text in texts):
                self.hide_text(message)

    def follow(self, last_visit: Dialogue) -> None:
        """It goes on from a node's last visit in this prompt, which a guardrail may yet hide."""
        self._made = [*last_visit._made, *last_visit._prompt]
        self._itemless, self._old_recap = [*last_visit._itemless], last_visit._old_recap

    def add_handlers_answer(self, answer: AssistantMessage) -> None:
        self._by_handlers.append(answer)

    # What guardrails keep out.

    def shown(self) -> list[Message]:
        shown = self._with(self._hidden, self.messages)
        self.bound.leave_bill(shown)
        return shown

    def hide(self, message: Message, instead: Message | None = None) -> None:
        self._hidden[id(message)] = message, instead

    @property
    def hides_nothing(self) -> bool:
        return not self._hidden

    def hide_text(self, message: Message) -> None:
        """A reply's calls stay. Its reasoning may quote the text, and goes with it."""
        now = self._hidden.get(id(message), (message, message))[1]
        if isinstance(now, ToolResult):
            self.hide(message, replace(now, content="", media=()))
        else:
            calls = now.calls if isinstance(now, AssistantMessage) else ()
            self.hide(message, AssistantMessage("", calls) if calls else None)

    def put_calls(self, calls: Mapping[str, ToolCall]) -> None:
        """Show each of `calls` in place of the call with its id."""
        left = set(calls)
        for reply in reversed(self.messages):
            if not left:
                break
            if isinstance(reply, AssistantMessage) and left & {call.id for call in reply.calls}:
                left -= {call.id for call in reply.calls}
                now: Any = self._hidden.pop(id(reply), (reply, reply))[1]
                shown = tuple(calls.get(call.id, call) for call in now.calls) if now else ()
                if not now or (now.text, shown) != (reply.text, reply.calls):
                    self.hide(reply, now and AssistantMessage(now.text, shown))

    def hide_arguments(self, ids: Container[str]) -> None:
        """Those of this prompt's calls with these ids. An earlier call may have one of them too."""
        replies = (each for each in self.messages if isinstance(each, AssistantMessage))
        calls = (each for reply in replies for each in reply.calls if each.id in self._ids)
        self.put_calls({each.id: replace(each, arguments="{}") for each in calls if each.id in ids})

    def hide_with_prompt(self, message: Message) -> None:
        """As what a handoff's filter wrote, it may quote whatever a guardrail goes on to block."""
        self._made.append(message)

    def hide_text_if_blocked(self, reply: AssistantMessage) -> None:
        """No item holds this reply: it has no text, or has arguments that have yet to pass."""
        self._itemless.append(reply)

    def hide_what_may_quote(self) -> None:
        self.forget_new_summary()
        for message in (*self._made, *self._itemless):
            self.hide_text(message)

    def hide_prompt(self, marker: str) -> None:
        self.forget_new_summary()
        self._hidden |= self._without([*self._prompt, *self._made], marker)

    # Summaries.

    @property
    def summary(self) -> str | None:
        return self.recap.text if self.recap else None

    def to_summarise(self, end: int) -> list[Message]:
        """What is shown of the messages up to `end` that no summary has yet."""
        return self._with(self._hidden, self.messages[self.recap.covers if self.recap else 0 : end])

    def summarised(self, end: int, text: str) -> None:
        self.recap = Recap(end, text)

    def forget_new_summary(self) -> None:
        """One that was made in this prompt may tell of what is now being kept out."""
        self.recap = self._old_recap

    # What a model or a budget would not take.

    def carried(self) -> Past:
        """It shares this dialogue's list, which grows if the prompt goes on."""
        handled = 0
        for message in reversed(self.messages) if self._by_handlers else ():
            if isinstance(message, AssistantMessage):
                if not any(message is each for each in self._by_handlers):
                    break
                handled += 1
        instead, recap = self._refused | self._hidden, self.recap
        kept = self._with(instead, self.messages)
        if recap and instead:
            recap = recap._replace(covers=len(self._with(instead, self.messages[: recap.covers])))
        bill = self.bound.bill_over(kept)
        return Past(kept, handled, bool(self._refused), bill, recap, self._stored_ids, self._ids)

    def refuse(self, marker: str, *, for_size: bool, with_prompt: bool, said: str = "") -> None:
        """A request has failed on its content: on whatever came after a model's last reply.

        If that is little, and the prompt before failed so too, the cause is further back. It is
        looked for only if the failure has `said` something.
        """
        self.forget_new_summary()
        own, by_handlers = set(map(id, self._prompt)), set(map(id, self._by_handlers))
        accepted = list(self.messages)
        while accepted and (
            id(accepted[-1]) in by_handlers or not isinstance(accepted[-1], AssistantMessage)
        ):
            accepted.pop()
        new = [each for each in self.messages[len(accepted) :] if id(each) not in by_handlers]
        for message in new:
            instead: Message | None = None
            if id(message) in own:
                with_prompt = True
            elif isinstance(message, ToolResult):
                fits = for_size and not _is_large(message)
                instead = message if fits else _marked(message, marker)
            elif self._by_handlers:  # A handler has answered it.
                instead = UserMessage(marker)
            self._refused[id(message)] = message, instead
        if said and with_prompt and self._earlier.refused and not any(map(_is_large, new)):
            for message in _largest(accepted) if for_size else _named_in(said, accepted):
                self._refused[id(message)] = message, _marked(message, marker)
        if with_prompt:
            self.refuse_prompt(marker)

    def refuse_prompt(self, marker: str) -> None:
        self.forget_new_summary()
        self._refused |= self._without(self._prompt, marker)

    @property
    def refused_prompt(self) -> bool:
        return bool(self._prompt) and id(self._prompt[-1]) in self._refused

    @property
    def has_replied(self) -> bool:
        """Whether its model has, in this prompt."""
        later = self.messages[len(self._earlier.messages) :]
        return any(isinstance(each, AssistantMessage) for each in later)

    def _without(self, gone: Sequence[Message], marker: str) -> _Instead:
        """If a reply follows them, a marker stands in their place."""
        instead: _Instead = {id(each): (each, None) for each in gone}
        self._parted = True  # It may part a call from its result.
        first = next((at for at, m in enumerate(self.messages) if id(m) in instead), None)
        after = [] if first is None else self.messages[first:]
        if any(isinstance(m, AssistantMessage) and id(m) not in instead for m in after):
            instead[id(after[0])] = after[0], UserMessage(marker)
        return instead

    def _with(self, instead: _Instead, messages: list[Message]) -> list[Message]:
        if not instead:
            return messages
        found = (instead[id(each)][1] if id(each) in instead else each for each in messages)
        kept = [each for each in found if each is not None]
        return keep_whole_exchanges(kept) if self._parted else kept

    # Call ids.

    def is_new(self, call_id: str) -> bool:
        return bool(call_id) and call_id not in self._ids and call_id not in self._stored_ids

    def identify(self, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
        """Give a call whose id is empty or has been seen one of its own."""
        ids, stored = self._ids, self._stored_ids
        for at, call in enumerate(calls):
            fresh = call.id
            while not fresh or fresh in ids or fresh in stored:
                # Nine alphanumerics are what every provider accepts.
                fresh = f"c{zlib.crc32(f'{len(ids) + len(stored)}{fresh!a}'.encode()):08x}"
            ids.add(fresh)
            if fresh is not call.id:
                calls = (*calls[:at], with_field(call, "id", fresh), *calls[at + 1 :])
        return calls


def transcript(messages: Sequence[Message], phrases: Phrases) -> Iterator[str]:
    """A line for each message and call, led by its role or its tool's name."""
    line, tools = phrases.speaker.format, dict[str, str]()
    for message in messages:
        if isinstance(message, ToolResult):
            yield line(name=tools.get(message.call_id, "tool"), text=Prompt.of([message]))
        elif not isinstance(message, AssistantMessage):
            yield line(name="user", text=Prompt.of([message]))
        else:
            said = [message.text] if message.text else []
            said += (f"{call.name}({call.arguments})" for call in message.calls)
            tools |= {call.id: call.name for call in message.calls}
            yield from (line(name="assistant", text=each) for each in said)


def _is_large(message: Message) -> bool:
    return message_bound(message) > _SHORT + MESSAGE_ALLOWANCE or _has_media(message)


def _has_media(message: Message) -> bool:
    if isinstance(message, UserMessage):
        return not isinstance(message.content, str)
    return isinstance(message, ToolResult) and bool(message.media)


def _named_in(error: str, accepted: Sequence[Message]) -> list[Message]:
    """What the provider's error may blame. One about an account or a setting blames no message."""
    media = [*filter(_has_media, accepted)] if _ABOUT_MEDIA.search(error) else []
    return media or ([] if _ABOUT_SETTINGS.search(error) else [*accepted[-1:]])


def _largest(accepted: Sequence[Message]) -> list[Message]:
    """Those that make up half of the bytes."""
    found, left = [], sum(map(message_bound, accepted)) / 2
    for message in sorted(accepted, key=message_bound, reverse=True):
        if left > 0:
            found.append(message)
            left -= message_bound(message)
    return found


def _marked(message: Message, marker: str) -> Message:
    if isinstance(message, ToolResult):
        return replace(message, content=marker, media=())
    if isinstance(message, AssistantMessage):
        return AssistantMessage(marker, tuple(replace(c, arguments="{}") for c in message.calls))
    return UserMessage(marker)
