"""Putting an interrupt to a human, and the guardrails that their decision passes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from haltwise.engine.content import digest, shown
from haltwise.engine.core.frame import Frame
from haltwise.engine.core.gate import Gate, Side, chosen, joined
from haltwise.engine.core.step import Core
from haltwise.engine.effects import Ask, Cut, Outcome, Returned, UserReply, Vet
from haltwise.engine.events import InterruptEvent
from haltwise.engine.interrupts import Answer, Decision, Interrupt, Reject
from haltwise.providers.items import Message, UserMessage
from haltwise.states.guardrail import Guardrail, Prompt


class Input(NamedTuple):
    """What a machine or tool was given, and the guardrails that cover it.

    Attributes:
        seen: The names of those that it has been put to.
    """

    side: Side
    guardrails: Sequence[Guardrail]
    value: Any
    seen: list[str]


class Guarded(Frame):
    """A frame that may have input guardrails."""

    has_conversation = False

    def inputs(self) -> Sequence[Input]:
        return ()

    def hear(self, messages: Sequence[Message]) -> None:
        """Take the user's reply at a pause into its conversation."""
        raise NotImplementedError


def ask(
    frame: Frame,
    interrupt: Interrupt,
    then: Callable[[Outcome], None],
    returns: Any,
    vet: Vet | None = None,
    written: str | None = None,
) -> Ask:
    """`then` gets the decision once the guardrails have passed it, or else a `Cut`.

    An `interrupt` with no id is given one.
    """
    effect = Ask(returns, vet, written)
    frame.episode.issue(frame, effect, partial(_screen, effect, then))
    if not interrupt.id:
        interrupt = _with_id(interrupt, effect.id, frame.core)
    effect.put(interrupt)
    if frame.episode.host is None:
        frame.emit(InterruptEvent(frame.path, interrupt))
    return effect


def _with_id(asked: Interrupt, effect_id: str, core: Core) -> Interrupt:
    """An id is bound to its call, so an answer can never reach other arguments."""
    known = core.asked.get(effect_id)
    if known and known.tool == asked.tool and _extends(asked.arguments, known.arguments):
        return replace(asked, id=known.id, arguments=known.arguments)
    call = digest(json.dumps([asked.tool, asked.arguments], sort_keys=True))
    return replace(asked, id=f"{core.run_id[:8]}-{effect_id}-{call[:8]}")


def asked_in(interrupt: Interrupt) -> str:
    """The id of the effect that an interrupt's own id was made from."""
    return interrupt.id.partition("-")[2].rpartition("-")[0]


def _extends(now: Any, before: Any) -> bool:
    """Whether arguments differ only by the defaults of parameters that have been added since."""
    if isinstance(now, dict) and isinstance(before, dict):
        return all(name in now and _extends(now[name], each) for name, each in before.items())
    if isinstance(now, list) and isinstance(before, list) and len(now) == len(before):
        return all(map(_extends, now, before))
    return bool(now == before)


def _screen(effect: Ask, then: Callable[[Outcome], None], outcome: Outcome) -> None:
    if isinstance(outcome, Returned):
        checks = _checks(effect.frame, outcome.value, effect.reply)
        _check_next(effect, checks, then, outcome, True)
    else:
        then(outcome)


def _check_next(
    effect: Ask,
    checks: Iterator[Input],
    then: Callable[[Outcome], None],
    outcome: Outcome,
    passed: bool,
) -> None:
    frame = effect.frame
    if not passed or frame.stopping:
        then(Cut.SKIPPED)
    elif check := next(checks, None):
        go_on = partial(_check_next, effect, checks, then, outcome)
        Gate(frame, check.side, check.guardrails, check.value, go_on)
    else:
        if effect.reply:
            _pass_on(frame, effect.reply)
        _take_turn(frame, partial(then, outcome))


def _take_turn(frame: Frame, then: Callable[[], None]) -> None:
    if frame.stopping:
        return
    again = partial(_take_turn, frame, then)
    if not any(each.parent and each.parent.delays(each, again) for each in _above(frame)):
        then()


def _above(frame: Frame) -> list[Frame]:
    """From the outermost frame of its run down to it."""
    return [each for each in frame.lineage() if each.episode is frame.episode][::-1]


def _guarded(frame: Frame) -> list[Guarded]:
    return [each for each in _above(frame) if isinstance(each, Guarded)]


def _pass_on(frame: Frame, reply: UserReply) -> None:
    """The message has passed. Each conversation with an interrupt that it decides hears it."""

    def hearer(asker: Frame) -> tuple[str, ...] | None:
        return next((each.path for each in _guarded(asker) if each.has_conversation), None)

    def others() -> list[Any] | None:
        return [*filter(None, {hearer(each.frame): 0 for each in reply.beside})] or None

    paths = {hearer(frame), *map(tuple, frame.core.decide("heard by", others, rare=True) or ())}
    for each in frame.episode.machine.under_way():
        if isinstance(each, Guarded) and each.has_conversation and each.path in paths:
            paths.remove(each.path)
            each.hear(reply.messages)
    frame.episode.note_reply(reply.messages)
    frame.core.post(reply.decide_rest)


def _checks(frame: Frame, decision: Decision, reply: UserReply | None) -> Iterator[Input]:
    """The human's words, and then each input with the guardrails that a deploy has added to it."""
    inputs = [given for each in _guarded(frame) for given in each.inputs()]
    beside = (each for other in (reply.beside if reply else ()) for each in _guarded(other.frame))
    words = [*(reply.messages if reply else ()), *_words(decision)]
    covering: list[Guardrail] = []
    for each in chain(inputs, *(each.inputs() for each in beside)) if words else ():
        if isinstance(each.value, Prompt):
            covering = joined(covering, each.guardrails)
    if guardrails := chosen(frame, "answer guardrails", covering, []):
        yield Input("answer", guardrails, Prompt.of(words), [])
    for each in () if isinstance(decision, Reject) else inputs:
        unseen = [guardrail for guardrail in each.guardrails if guardrail.name not in each.seen]
        if added := chosen(frame, "added guardrails", unseen, []):
            yield each._replace(guardrails=added)
            each.seen.extend(guardrail.name for guardrail in added)


def _words(decision: Decision) -> list[Message]:
    text = str(decision.reason) if isinstance(decision, Reject) else ""
    if isinstance(decision, Answer) and not isinstance(decision.value, bool | None):
        text = shown(decision.value)
    return [UserMessage(text)] if text else []
