"""The kit's own record of a thread's calls, kept from effects and events.

It shares nothing with the engine's record, which is what is being tested.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from haltwise.engine import events
from haltwise.engine.core.tool_call import ToolRun
from haltwise.engine.effects import (
    CallModel,
    Cut,
    Effect,
    Outcome,
    Raised,
    Returned,
    RunGuardrail,
    RunNode,
    RunTool,
)
from haltwise.engine.interrupts import Answer, Approve, Decision, Interrupt
from haltwise.engine.items import ToolResultItem
from haltwise.states.agent import Agent
from haltwise.states.context import RunContext
from haltwise.states.definition import Definition
from haltwise.states.errors import ToolRetry
from haltwise.states.hints import signature_of
from haltwise.states.policy.catalog import Catalog, Member
from haltwise.states.policy.sources import ToolRef
from haltwise.states.run_table import tool_event
from haltwise.testing.judges import allows, judging_of

Path = tuple[str, ...]

UNSEEN: Any = object()
"""The output of a call that has one, before the kit has been shown it."""


@dataclass(eq=False)
class LoggedCall:
    """One call of a tool or node. Times are counts of the outcomes and answers so far.

    Attributes:
        code: The tool, or the node's `Callback`.
        asked: When the model asked for it.
        key: Its idempotency key, once it has started.
        shown: Its arguments as an `Interrupt` has them.
        status: That of its `ToolEndEvent`, or "answered" if a human gave its result.
        holds: It may have had an effect, and no repeat has taken its place.
        was_cut_off: It, or the call that it repeats, ended with no outcome.
        passed: The functions of the guardrails that have allowed it.
        accepted: A row with a `when` took its result.
        refusal: What was wrong with its arguments when its input guardrails began.
    """

    code: Any
    agent: Agent[Any] | None
    name: str
    path: Path
    arguments: Mapping[str, Any]
    asked: int
    context: Callable[[], RunContext[Any]] | None = None
    key: str = ""
    shown: Any = None
    status: str = "running"
    output: Any = UNSEEN
    ended: int | None = None
    holds: bool = True
    was_cut_off: bool = False
    approved: bool = False
    accepted: bool = False
    passed: list[Any] = field(default_factory=list)
    refusal: str | None = None

    def note_refusal(self, refusal: str) -> None:
        self.refusal = refusal

    def is_of(self, members: Iterable[Member]) -> bool:
        return any(self.code is getattr(each.code, "function", each.code) for each in members)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.arguments.items())})"


class CallLog(ABC):
    """The calls that one thread has started. Report all that happens, in order.

    Args:
        originals: For a twin's run: what each of its parts stands for, by `id`.

    Attributes:
        prompts: What the user has typed.
        has_hidden_calls: The user's code has started a run, whose calls it cannot see.
        is_exact: No call has been in doubt, or has started with no effect to show for it.
        _open: The calls of each machine's last reply by their ids, or a node's call.
        _replies: The time, the agent and the number of calls of each machine's last reply.
        _starting: When each announced call started.
        _approved: The calls that a human other than the chat's user has just approved.
    """

    now = 0
    is_exact = True

    def __init__(self, target: Definition, originals: Mapping[int, Any] = {}) -> None:
        self.catalog, self._originals = Catalog.of(target), originals
        self.is_twin = bool(originals)
        self.calls: list[LoggedCall] = []
        self.prompts: list[Any] = []
        self.has_hidden_calls = False
        self._open: dict[Path, dict[str, LoggedCall]] = {}
        self._replies: dict[Path, tuple[int, Agent[Any], int]] = {}
        self._starting: dict[tuple[Path, str], int] = {}
        self._approved: set[tuple[Path, str | None]] = set()
        self._last: dict[Path, LoggedCall] = {}

    def note_hidden_call(self) -> None:
        self.has_hidden_calls = True

    @abstractmethod
    def dispatched(self, call: LoggedCall) -> None:
        """Its input guardrails begin."""

    @abstractmethod
    def started(self, call: LoggedCall, *, just_now: bool) -> None:
        """An agent's tool shows only in its first effect, which may have had to wait."""

    @abstractmethod
    def finished(self, call: LoggedCall) -> None: ...

    @abstractmethod
    def denied_at_once(self, agent: Agent[Any], item: ToolResultItem) -> None:
        """It was the outermost agent's only call, and nothing has happened since the reply."""

    def calls_of(self, named: ToolRef, near: Any = None) -> list[LoggedCall]:
        members = self.catalog.family(named, near).members
        return [call for call in self.calls if call.is_of(members)]

    # What the world does.

    def prompt(self, prompt: Any) -> None:
        self.prompts.append(prompt)
        self._open.clear()

    def answered(self, ask: Interrupt, decision: Decision, message: str | None = None) -> None:
        self.now += 1
        if message is not None:
            self.prompts.append(message)
        place = (ask.path, ask.call_id)
        self._approved.discard(place)
        if isinstance(decision, Approve) and not ask.by_user and message is None:
            self._approved.add(place)
        if isinstance(decision, Approve) and decision.arguments is not None:
            self._open.get(ask.path, {}).pop(str(ask.call_id), None)  # It is another call.
        if ask.kind != "unknown" or isinstance(decision, Approve):
            return
        named = [call for call in self.calls if call.name == ask.tool]
        for call in [each for each in named if each.shown == ask.arguments] or named:
            if isinstance(decision, Answer):
                self.calls.append(told := LoggedCall(**vars(call)))
                told.status, told.output, told.holds = "answered", decision.value, False
                told.asked = told.ended = self.now
            else:
                call.holds = False
        # What a human says of a call goes for those inside it that gave no result.
        for call in () if isinstance(decision, Answer) else self.calls:
            if len(call.path) > len(ask.path) and call.status != "ok":
                call.holds = False

    def ended(self, effect: Effect, outcome: Outcome) -> None:
        self.now += 1
        value = outcome.value if isinstance(outcome, Returned) else None
        if judging := judging_of(effect):
            # That a call starts only if the verdict allows it is for the oracle to see.
            if value and (call := self._call_in(judging.parent)):
                call.passed.append(judging.guardrail.fn)
        elif isinstance(effect, CallModel):
            self._open.pop(effect.path, None)
            agent = next(each.agent for each in effect.frame.lineage() if hasattr(each, "agent"))
            self._replies[effect.path] = self.now, agent, len(getattr(value, "calls", ()))
        elif (call := self._call_of(effect)) is None:
            return
        elif isinstance(effect, RunGuardrail):
            if allows(outcome):
                call.passed += self._originals.get(id(effect.guardrail), [effect.guardrail.fn])
        elif isinstance(effect, RunTool | RunNode):
            self._code_ended(call, effect, outcome)

    def _code_ended(self, call: LoggedCall, effect: Effect, outcome: Outcome) -> None:
        if isinstance(outcome, Returned):
            value = outcome.value
            call.output = snapshot(call.code.value_of(value) if call.agent else value)
        elif outcome is Cut.SKIPPED or (
            call.agent and isinstance(outcome, Raised) and isinstance(outcome.error, ToolRetry)
        ):
            call.holds = call.holds and call.was_cut_off
        else:
            call.was_cut_off, self.is_exact = True, False
        if isinstance(effect, RunNode) and isinstance(outcome, Returned | Raised):
            self._finish(call, "ok" if isinstance(outcome, Returned) else "failed")
        elif isinstance(effect, RunNode) and outcome is Cut.INTERRUPTED:
            self._finish(call, "unknown")

    # What the run does.

    def began(self, effect: Effect) -> None:
        code = isinstance(effect, RunNode) and self._original(effect.callback)
        if code and isinstance(effect, RunNode):  # A twin has a function for a question too.
            names = [*signature_of(code.fn).parameters][code.takes_ctx :][: code.arity]
            given = dict.fromkeys(names, snapshot(effect.value))
            call = LoggedCall(
                code, None, effect.name, effect.path, given, self.now, effect.frame.context
            )
            self._open[effect.path] = {"": call}
            self._start(call, effect.idempotency_key, just_now=True)
        for run in reversed([each for each in effect.frame.lineage() if isinstance(each, ToolRun)]):
            calls = self._open.setdefault(run.path, {})
            if is_new := run.call.id not in calls:
                calls[run.call.id] = self._new_call(run)
            call, place = calls[run.call.id], (run.path, run.call.id)
            call.context = run.machine.context
            if place in self._starting:
                at, call.approved = self._starting.pop(place), place in self._approved
                self._approved.discard(place)
                call.shown = run.interrupt("approval").arguments
                self._start(call, run.idempotency_key, just_now=at == self.now)
            elif is_new and not run.began:
                self.dispatched(call)

    def _original(self, part: object) -> Any:
        return self._originals.get(id(part), part)

    def _new_call(self, run: ToolRun) -> LoggedCall:
        tool, agent = self._original(run.tool), self._original(run.machine.agent)
        given = snapshot({**run.tool.defaults, **run.arguments})
        return LoggedCall(
            tool, agent, run.name, run.path, given, self._replies.get(run.path, (0,))[0]
        )

    def _start(self, call: LoggedCall, key: str, *, just_now: bool) -> None:
        call.key = key
        # A twin's code is idempotent only so that it need not ask. Each of its calls is a new one.
        for earlier in () if self.is_twin else self.calls:
            if earlier.key == key and earlier.holds:
                earlier.holds, call.was_cut_off = False, True
        self.started(call, just_now=just_now)
        self.calls.append(call)

    def heard(self, event: events.Event) -> None:
        match event:
            case events.MachineStartEvent():
                self._open.pop(event.path, None)
            case events.ToolStartEvent():
                self._starting[event.path, event.call_id] = self.now
            case events.ToolEndEvent():
                unseen = self._starting.pop((event.path, event.call_id), None) is not None
                self.is_exact &= not unseen and event.status in ("ok", "retry", "denied")
                if (call := self._open.get(event.path, {}).get(event.call_id)) and call.key:
                    self._finish(call, event.status)
            case events.TransitionEvent(guard=str()) if call := self._last.get(event.path):
                call.accepted |= event.event == tool_event("returned", call.name)
            case events.RunItemEvent(item=ToolResultItem() as item):
                self._item(event.path, item)

    def _finish(self, call: LoggedCall, status: str) -> None:
        call.status, call.ended, self._last[call.path] = status, self.now, call
        self.finished(call)

    def _item(self, path: Path, item: ToolResultItem) -> None:
        call = self._open.get(path, {}).get(item.call.id)
        at, agent, count = self._replies.get(path, (None, None, 0))
        if call and call.output is UNSEEN and item.status == "ok":
            call.output = snapshot(item.output)
        elif agent and item.status == "denied" and (at, count, len(path)) == (self.now, 1, 1):
            self.denied_at_once(agent, item)

    def _call_of(self, effect: Effect) -> LoggedCall | None:
        if isinstance(effect, RunNode):
            return self._open.get(effect.path, {}).get("")
        return self._call_in(effect.frame)

    def _call_in(self, frame: object) -> LoggedCall | None:
        if not isinstance(frame, ToolRun):
            return None
        return self._open.get(frame.path, {}).get(frame.call.id)


def snapshot(value: Any) -> Any:
    """The user's code may change a value later."""
    with suppress(Exception):
        return deepcopy(value)
    return value
