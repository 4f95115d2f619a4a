"""An episode: one run as the core sees it, either the outermost or one that a tool's code started.

All episodes of a tree share one core, ledger and resolver. Each has its own effects, listeners
and result, and its own part of the journal. `Run` is the episode that drivers use.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property, partial
from itertools import count
from typing import Any

from haltwise.budgets.errors import RunError
from haltwise.budgets.ledger import Scope
from haltwise.engine.content import digest
from haltwise.engine.core.answers import fitted
from haltwise.engine.core.frame import Frame, Sinks
from haltwise.engine.core.step import Core
from haltwise.engine.effects import Ask, Cut, Deadline, Effect, Outcome, Returned, UserReply
from haltwise.engine.events import Status
from haltwise.engine.interrupts import Decision, Interrupt, Reject
from haltwise.engine.journal.carry import Carry
from haltwise.engine.options import Options
from haltwise.engine.policy.enforcer import Enforcer
from haltwise.engine.resolver import Cause
from haltwise.engine.result import Moves, RunResult
from haltwise.providers.items import Message
from haltwise.states.agent import Agent
from haltwise.states.definition import Definition
from haltwise.states.guardrail import Guardrail
from haltwise.states.policy.catalog import Catalog


class Episode(ABC):
    """The effects that one run waits for, and how it is stopped and answered.

    Attributes:
        messages: The prompt. A graph's input that is no text has none.
        host: The call whose code started it.
        key: What the ids of its effects start with.
        ready: Effects that no driver has taken yet.
        busy: Pending effects that will end without a human. At 0 it has ended or paused.
        answered: How many of its interrupts have been closed.
        askers: The frames that have opened or closed an `Ask` in this step.
        handled: Errors that a row, retry, handler or collecting node took.
        calls: With a journal: the calls under way, by key.
        relayed: The calls whose results a model wrote or a row made an answer, by result.
        begun: In a replay: the names of all that its records say began.
        cut_off: The paths of the nodes that have been.
        owner: Tells its calls apart if it may be another user's run, or is inside one.
        is_old: Version 0.1 began its journal.
        carry: What its thread's earlier prompts left.
        remembered: The last visit to each node that remembers, by its path below the root.
        replies: The user's messages that have decided its interrupts.
        closing: A new prompt has rejected its interrupts, so it begins no request or call.
        acted: In a nested run: a tool or node of its own has run.
        dropped: The code that was awaiting it has been cancelled.
        blocked: What input guardrails have not passed: "prompt", or a human's "answer".
    """

    machine: Frame
    carry: Carry
    replies: Sequence[Sequence[Message]] = ()
    target: Definition
    options: Options
    prompt: Any
    messages: Sequence[Message]
    sinks: Sinks = ()
    text_sinks: Sinks = ()
    blocked: str | None = None
    begun: Container[str] = ()
    cut_off: frozenset[tuple[str, ...]] = frozenset()
    thread_id: str | None = None
    is_old = False
    _nested = _asides = answered = 0
    acted = streaming = cancelled = dropped = False

    def __init__(self, core: Core, scope: Scope | None, host: Any = None, key: str = "") -> None:
        self.core, self.host, self.key = core, host, key
        self.scope: Any = scope
        self._numbers, self.busy = count(1), 0
        self.owner, self.closing = "", False
        self.path: tuple[str, ...] = host.guest_path if host else ()
        self.pending: dict[str, Effect] = {}
        self.ready: list[Effect] = []
        self.asks: dict[Ask, None] = {}
        self.askers: list[Frame] = []
        self.calls: dict[str, Any] = {}
        self.relayed: dict[int, tuple[object, Any]] = {}
        self.handled: list[Cause] = []
        self.moves: Moves = []
        if host is None:
            core.begin_with(self)

    @abstractmethod
    def start(self) -> None:
        """Build the machine, and take the first step."""

    @abstractmethod
    def result_as(self, status: Status | None) -> RunResult[Any]:
        """The result so far, with the machine's own status if none is given."""

    @abstractmethod
    def judging(self, parent: Frame, guardrail: Guardrail, value: Any) -> Frame:
        """The frame of a judge. Like the next, it holds a machine, which no frame can import."""

    @abstractmethod
    def summarising(self, parent: Frame, agent: Agent[Any], transcript: str) -> Frame: ...

    @cached_property
    def remembered(self) -> dict[tuple[str, ...], Any]:
        return {}

    # What policies and `RunContext` know of its thread.

    @abstractmethod
    def typed(self) -> Sequence[str]:
        """The user's messages."""

    @property
    @abstractmethod
    def holder(self) -> str:
        """What holds its thread's keys in the store."""

    @cached_property
    def catalog(self) -> Catalog:
        if self.host is None:
            return Catalog.of(self.target)
        return Catalog(*self.host.episode.catalog.targets, self.target)

    @cached_property
    def enforcer(self) -> Enforcer:
        self.catalog.require_sources()
        return Enforcer(self.core.record, self.catalog, self.core.root, self.owner)

    # Effects.

    def issue(self, frame: Frame, effect: Effect, then: Callable[[Outcome], None]) -> None:
        id = f"{self.key}{next(self._numbers)}"
        effect.assign(id, frame, self.closing)
        self.pending[id] = effect
        if effect.performed:
            self.ready.append(effect)
        if effect.keeps_busy:
            self.busy += 1
        elif isinstance(effect, Deadline):
            return
        elif isinstance(effect, Ask):
            self.asks[effect] = None
            self.askers.append(frame)
        frame.live[effect] = then

    def begin(self, effect: Effect) -> bool:
        """Note that `effect` is starting. False means that it was withdrawn and must not."""
        if effect.id not in self.pending:
            return False
        effect.note_started()
        journal = self.core.journal
        if journal is not None and not journal.expected and effect.started:
            journal.started(effect, effect.frame.begin_fields(effect))
        return True

    def resolve(self, effect: Effect) -> Callable[[Outcome], None]:
        """It is pending no more. Gives what takes its outcome."""
        frame: Frame = effect.frame
        del self.pending[effect.id]
        if effect.keeps_busy:
            self.busy -= 1
        elif isinstance(effect, Deadline):
            return frame.time_out
        elif isinstance(effect, Ask):
            del self.asks[effect]
            self.answered += 1
            self.askers.append(frame)
        return frame.live.pop(effect)

    def requeue(self) -> None:
        """Make ready again whatever has not begun, as after a replay or a pause."""
        self.ready = [e for e in self.pending.values() if e.performed and not e.started]

    def nested_key(self) -> str:
        """A key for a call that has no effect of its own."""
        self._nested += 1
        return f"{self.key}n{self._nested}"

    def next_aside(self) -> int:
        self._asides += 1
        return self._asides

    @cached_property
    def _called(self) -> Counter[str]:
        return Counter()

    def key_for(self, call: str) -> str:
        """In a nested run: a call's idempotency key, which a repeat of the host gives it again.

        A driver of `Run` cannot store this run's records before its calls begin.
        """
        self._called[call] = times = self._called[call] + 1
        name = self.key.removeprefix(self.host.key)
        return f"{self.host.idempotency_key}.{digest(f'{name}{call}{times}')}"

    # What its frames tell it.

    def take_as_handled(self, causes: Sequence[Cause]) -> None:
        self.handled += causes

    def note_reply(self, messages: Sequence[Message]) -> None:
        self.replies = [*self.replies, messages]

    def note_relayed(self, result: object, call: Frame) -> None:
        self.relayed[id(result)] = result, call

    def note_call(self, key: str, call: Frame) -> None:
        self.calls[key] = call

    def forget_call(self, key: str) -> None:
        self.calls.pop(key, None)

    def remember(self, path: tuple[str, ...], visit: Frame) -> None:
        self.remembered[path] = visit

    def note_acted(self) -> None:
        self.acted = True

    def note_cut_off(self, path: tuple[str, ...]) -> None:
        self.cut_off |= {path}

    def block(self, what: str) -> None:
        self.blocked = self.blocked or what

    def may_handle(self) -> bool:
        return not (self.cancelled or self.blocked or (self.host and self.host.stopping))

    def notice_pauses(self, stepped: Frame) -> None:
        """Tell the frames whose waiting for a human this step may have begun or ended."""
        changed, self.askers = [*self.askers, stepped], []
        above: dict[Frame, None] = {}
        for each in changed:
            frame: Frame | None = each
            while frame:
                above.pop(frame, None)  # Each comes after all that are below it.
                above[frame] = None
                frame = frame.parent
        for each in above:
            idle = each.idle()
            each.notice_pause(idle)
            if each.parent:
                each.parent.notice_pause_of(each, idle)

    # What drivers ask of it.

    @property
    def running(self) -> bool:
        """False once it has ended, or can go no further without an answer."""
        return self.busy > 0

    @property
    def interrupts(self) -> list[Interrupt]:
        """In the order of declaration and of the calls, whenever each came up."""
        return [ask.interrupt for ask in sorted(self.asks, key=lambda ask: ask.frame.order())]

    def answer(self, answers: Mapping[str, Decision]) -> None:
        """Take all of `answers` or, if one does not fit, none."""
        self._decide(self._fitted(answers))

    def _decide(self, decisions: Sequence[tuple[Ask, Decision]]) -> None:
        for ask, decision in decisions:
            self.core.step(ask, Returned(decision), self.core.now)

    def check(self, answers: Mapping[str, Decision]) -> None:
        """Raise what `answer` would, and change nothing."""
        self._fitted(answers)

    def _fitted(self, answers: Mapping[str, Decision]) -> list[tuple[Ask, Decision]]:
        return fitted(self.asks, answers, stored=self.core.durable, nested=self.host is not None)

    def take_reply(
        self, messages: Sequence[Message], answers: Mapping[str, Decision], prompt_id: str | None
    ) -> None:
        """As `answer`, for what the user's message has decided. Guardrails see it first, once."""
        (ask, decision), *rest = sorted(
            self._fitted(answers), key=lambda e: isinstance(e[1], Reject)
        )
        beside = [each for each, _ in rest]
        ask.decide_by(UserReply(messages, prompt_id, beside, partial(self._decide, rest)))
        self._decide([(ask, decision)])

    def close_with(self, rejections: Mapping[str, Decision]) -> None:
        """As `answer`, and then run only guardrails. Its driver ends it with `kill`."""
        self.closing = True
        self.answer(rejections)

    def cancel(self, *, hard: bool = True) -> None:
        """Stop the run. It ends once all that is under way has been reported."""
        self.cancelled = self.cancelled or not self.machine.finished
        self.core.stop(self.machine, None, hard=hard)

    def kill(self) -> None:
        """End it now: nobody is left to report on its effects."""
        self.cancel(hard=not self.closing)
        while self.pending:
            self.core.step(next(iter(self.pending.values())), Cut.INTERRUPTED, self.core.now)

    def fail(self, error: RunError) -> None:
        """Stop the run because of a failure around it. That counts even if the run has ended."""
        if self.machine.finished:
            self.machine.halt(error, False)
        self.core.stop(self.machine, error, hard=False)
