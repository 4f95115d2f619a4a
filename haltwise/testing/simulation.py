"""Performs a script's steps on a `Run`, and has the oracle check all that follows from them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from haltwise.budgets.errors import UsageError, describe
from haltwise.engine.effects import (
    CallModel,
    Cut,
    Deadline,
    Effect,
    Outcome,
    Raised,
    Returned,
    RunCode,
    RunGuardrail,
    RunInstructions,
    Wait,
)
from haltwise.engine.events import Event, TransitionEvent
from haltwise.engine.interrupts import Interrupt, Paused
from haltwise.engine.items import ToolResultItem
from haltwise.engine.journal.records import encode
from haltwise.engine.journal.retry import retry
from haltwise.engine.journal.thread import Thread
from haltwise.engine.result import RunResult
from haltwise.engine.run import Run
from haltwise.providers.errors import ModelError
from haltwise.states.agent import Agent
from haltwise.states.context import RunContext
from haltwise.states.errors import CheckpointError, ToolRetry
from haltwise.states.guardrail import Verdict
from haltwise.testing.driver import VirtualDriver, on_own_loop
from haltwise.testing.memory import is_useful
from haltwise.testing.oracle import Oracle
from haltwise.testing.pauses import confirm, decide, interrupt_for, supersede
from haltwise.testing.provider import SaysOk, Store, deliver, input_tokens
from haltwise.testing.results import require_same
from haltwise.testing.stand_in import block_real_models
from haltwise.testing.steps import (
    MODES,
    OF_A_HUMAN,
    OF_AN_EFFECT,
    RUN,
    Step,
    model_outcome,
    name_in_script,
)
from haltwise.testing.subject import Subject
from haltwise.testing.values import typed
from haltwise.testing.watch import FULL_RESULT, HALTS, RESUMING, STREAMING, Broken, Coverage

MAX_STEPS = 100_000
"""A run that takes more steps than this counts as one that never halts."""


class Simulation(VirtualDriver):
    """A driver of one thread by steps. `perform` raises `Broken` as soon as a check fails.

    Attributes:
        steps: The steps that have been performed.
        lines: The transcript: those steps, and what came of them.
        results: One for each time that a prompt has ended.
        failed_instructions: A step has made async instructions fail, with none of their own code.
    """

    _oracle: Oracle
    started = failed_instructions = _ended_on_a_request = False
    ended = True

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._context = subject.new_context()
        self._store = Store()
        self._modes: set[str] = set()
        self._input: dict[Effect, int] = {}
        self._lost: dict[str, RunCode] = {}
        self._calls = count(1)
        self.steps: list[Step] = []
        self.lines: list[object] = []
        self.results: list[RunResult[Any]] = []
        self.coverage = Coverage(self.steps)

    @property
    def stored(self) -> bool:
        return "is stored" in self._modes

    @property
    def can_crash(self) -> bool:
        """Not while a guardrail runs: it holds records back, so the crash would undo steps."""
        screens = self._oracle.judges or any(isinstance(e, RunGuardrail) for e in self.under_way)
        return self.stored and not (screens or self.run.closing)

    @property
    def is_paused(self) -> bool:
        """Whether it waits in a store, where the user's next message would find it."""
        return self.stored and not (self.ended or self.run.running)

    @property
    def can_retry(self) -> bool:
        """The oracle can go back over one failure, if only the end of requests followed it."""
        if not (self.ended and self.stored and self._ended_on_a_request):
            return False
        result = self.results[-1]
        return [each for each in result.errors if isinstance(each, ModelError)] == [result.error]

    def next_timer(self) -> float | None:
        """Seconds until a timeout, deadline or wait ends."""
        due = self._next_due()[0]
        return None if due == math.inf else max(0, math.ceil((due - self.now) * 1000) / 1000)

    def fitting(self, step: Step) -> list[Effect]:
        kind = OF_AN_EFFECT[step.does]
        return [e for e in self.under_way if isinstance(e, kind) and name_in_script(e) == step.who]

    def agent_at(self, path: tuple[str, ...]) -> Agent[Any] | None:
        """None inside a run that real code has started."""
        watch = self._oracle.visits.get(path)
        return watch.agent if watch else None

    def asked_of(self, ask: Interrupt) -> tuple[object, Any]:
        """The function or question that an `Answer` stands for, and the type that it must have."""
        if ask.kind == "unknown" and (effect := self._lost.get(f"{ask.path}{ask.tool}")):
            return effect.callback.fn, effect.returns
        watch = self._oracle.visits.get(ask.path)
        question = watch.part if watch and not ask.tool else None
        return question, getattr(question, "output_type", Any)

    # Steps.

    def play(self, script: Iterable[Step]) -> None:
        """Perform the steps that fit, and cancel the run if they do not end it."""
        for step in script:
            self.perform(step)
        if not self.started:
            self.perform(Step(RUN, "starts"))
        self.perform(Step(RUN, "is cancelled"))

    def compare(self) -> None:
        """The thread has ended. It must give the same from its journal, and with no stream.

        Only its last prompt is loaded, as each load reads the whole thread, and any prompt may be
        the last. Steps that run real code are not played twice.
        """
        if self.stored:
            require_same(RESUMING, self.results[-1], self._load(self.run.dump()).result)
        if "is streamed" in self._modes and all(step.does != "runs" for step in self.steps):
            plain = Simulation(self._subject)
            plain.play(step for step in self.steps if step.does != "is streamed")
            for first, second in zip(self.results, plain.results, strict=False):
                require_same(STREAMING, first, second)

    def perform(self, step: Step) -> None:
        """A step that does not fit the run as it is now does nothing."""
        if not self.started and step.does not in (*MODES, "starts"):
            self.perform(Step(RUN, "starts"))
        action = self._action(step)
        if action is None:
            return
        self.steps.append(step)
        self.lines.append(step)
        if len(self.steps) > MAX_STEPS:
            raise Broken(HALTS, f"The run is still going after {MAX_STEPS:,} steps.")
        try:
            action()
            self.settle()
        except (Broken, UsageError):
            raise
        except Exception as error:
            message = f"The engine raised {describe(error)}"
            raise Broken(FULL_RESULT, message) from error

    def _action(self, step: Step) -> Callable[[], None] | None:
        does = step.does
        if does in MODES:
            return None if self.started or does in self._modes else lambda: self._modes.add(does)
        if does == "starts":
            fits = not self.started or (self.ended and self.stored)
            return (lambda: self._start(step.value)) if fits else None
        if does == "is retried":
            return self._retry if self.can_retry else None
        if self.ended:
            return None
        if does in OF_AN_EFFECT:
            effect: Any = next(iter(self.fitting(step)[step.nth :]), None)
            if effect and does == "runs" and not self._subject.code(effect.callback.fn):
                raise UsageError(f"{step!r} needs real=[{step.who}], or a fake in results=.")
            return (lambda: self._end(effect, step)) if effect else None
        if does in OF_A_HUMAN:
            return self._decision(step)
        if does == "is superseded":
            return partial(supersede, self.run, self._oracle) if self.is_paused else None
        if does == "waits":
            return (lambda: self._wait(step.value or 0)) if self.run.running else None
        if does == "crashes":
            return self._crash if self.can_crash else None
        return self._cancel

    def _decision(self, step: Step) -> Callable[[], None] | None:
        run, oracle, ask = self.run, self._oracle, interrupt_for(self.run, step)
        if ask and step.does != "is confirmed":
            return partial(decide, run, oracle, ask, step, self.asked_of(ask)[1])
        if ask and self.is_paused:
            return partial(confirm, run, oracle, ask, step.value or "Yes.")
        return None

    def _start(self, value: Any) -> None:
        subject, target = self._subject, self._subject.target
        prompt = typed("" if value is None else value, target.input_type)
        after = self.run.dump() if self.started else ""
        last = self._oracle if self.started else None
        self._oracle = Oracle(subject, self.coverage, last, prompt)
        begin = partial(
            Run,
            target,
            prompt,
            max_turns=subject.max_turns,
            budget=subject.budget,
            after=after,
            run_id=f"{len(self.results)}".ljust(32, "0"),
        )
        try:
            self.drive(begin(journal=self.stored, **self._options()))
        except CheckpointError:
            if after:
                raise
            self._modes.discard("is stored")  # The prompt has no JSON form.
            self.drive(begin(journal=False, **self._options()))
        self.started, self.ended = True, False

    def _options(self) -> dict[str, Any]:
        return {
            "context": self._context,
            "error_handlers": self._subject.error_handlers,
            "llm": SaysOk,
            "_store": self._store,
            "durable": self.stored,
            "stream": "is streamed" in self._modes,
        }

    def _cancel(self) -> None:
        self._oracle.stop("it was cancelled")
        self.run.cancel()

    def _crash(self) -> None:
        for effect in self.under_way:
            self._ended(effect, Cut.LOST)
        self.drive(self._load(self.run.dump()))
        self._oracle.crashed()
        self.run.recover()

    def _retry(self) -> None:
        dump = self.run.dump()
        plan = retry(Thread(dump.splitlines()).prompts[-1])
        self.drive(self._load(dump + "".join(f"{encode(each)}\n" for each in plan.records)))
        self.ended = False
        self._oracle.retried()
        self.run.retry(plan.finished)

    def _load(self, dump: str) -> Run[Any]:
        try:
            return Run.load(self._subject.target, dump, **self._options())
        except Exception as error:
            message = f"The run cannot be loaded from its own journal: {describe(error)}"
            raise Broken(RESUMING, message) from error

    # Time.

    def _next_due(self) -> tuple[float, Effect | None]:
        dues = [(wait.until, wait) for wait in self.timers if not wait.cancelled]
        timeouts = [(at + e.timeout, e) for e, at in self.under_way.items() if e.timeout]
        return min([*dues, *timeouts], key=lambda due: due[0], default=(math.inf, None))

    def _wait(self, seconds: float) -> None:
        until = self.now + seconds
        while not self.ended and self.run.running:
            due, effect = self._next_due()
            self.now = max(self.now, min(due, until))
            self._oracle.time_passed(self.now, self.under_way)
            if effect is None or due > until:
                return
            if isinstance(effect, Wait):
                self.feed(effect, Returned())
            else:
                self.lines.append(f"  {name_in_script(effect)} times out at {self.now:g} s")
                self.feed(effect, Cut.TIMED_OUT)
            self.settle()

    # Effects.

    def _end(self, effect: Effect, step: Step) -> None:
        # The mark tells this fault's error from any other in the result.
        mark = f"(call {next(self._calls)})"
        outcome: Outcome
        if isinstance(effect, CallModel):
            said = model_outcome(step, f"The provider failed {mark}.")
            outcome = deliver(effect, said, self._input.pop(effect), self._modes)
        elif step.does == "runs":
            assert isinstance(effect, RunCode)
            outcome = self._call(effect)
            self.lines.append(f"  {_gist(outcome)}")
        elif step.does == "returns":
            assert isinstance(effect, RunCode)
            outcome = Returned(typed(step.value, effect.returns))
        elif step.does == "allows":
            outcome = Returned(Verdict.allow())
        elif step.does in ("trips", "denies"):
            outcome = Returned(Verdict.trip(mark) if step.does == "trips" else Verdict.deny(mark))
        else:
            kind = ToolRetry if step.does == "hints" else RuntimeError
            outcome = Raised(step.value if isinstance(step.value, Exception) else kind(mark))
        self.feed(effect, outcome, mark)

    def _call(self, effect: RunCode) -> Outcome:
        """Run the user's own function, or their fake of it, as the driver would."""
        own, fn = effect.callback, self._subject.code(effect.callback.fn)
        effect.use(replace(own, fn=fn))
        try:
            with block_real_models():
                value = self.run.call(effect)
                return on_own_loop(value) if inspect.isawaitable(value) else Returned(value)
        except (Exception, Paused) as error:
            return Raised(error)
        finally:
            effect.use(own)

    def feed(self, effect: Effect, outcome: Outcome, mark: str = "") -> None:
        is_request = isinstance(effect, CallModel) and not self._subject.aside_at(effect.path)
        self._ended_on_a_request = is_request and len(self.under_way) == 1
        if not isinstance(effect, Wait):
            self._ended(effect, outcome, mark)
        super().feed(effect, outcome)

    def _ended(self, effect: Effect, outcome: Outcome, mark: str = "") -> None:
        if isinstance(effect, RunCode) and isinstance(outcome, Cut):
            self._lost[f"{effect.path}{effect.name}"] = effect
        if isinstance(effect, RunInstructions) and not isinstance(outcome, Returned):
            self.failed_instructions |= not self._subject.code(effect.callback.fn)
        self._oracle.ended(effect, outcome, mark, durable=self.stored)

    def heard(self, event: Event) -> None:
        if isinstance(event, TransitionEvent) and event.row is not None:
            watch = self._oracle.visits.get(event.path)
            self.lines.append(watch.part.table[event.row] if watch else "  takes a row")
        elif isinstance(item := getattr(event, "item", None), ToolResultItem):
            if item.status == "denied":
                self.lines.append(f"  {item.name} is denied: {item.result.text}")
            elif item.status == "ok" and is_useful(item.result):
                self.coverage.gave.setdefault(item.name, len(self.steps))
        self._oracle.heard(event, self.now)

    def began(self, effect: Effect) -> None:
        if isinstance(effect, CallModel):
            self._input[effect] = input_tokens(effect, self._modes)
        elif not isinstance(effect, RunGuardrail):
            self.lines.append(f"  {name_in_script(effect)} starts")
        self._oracle.began(effect, self._input.get(effect, 0))

    def settle(self) -> None:
        if self.ended:
            return
        super().settle()
        if self.run.closing and not self.run.running:
            self.run.kill()
            super().settle()
        waits = (w for w in self.timers if not (w.cancelled or isinstance(w, Deadline)))
        if not (self.run.running or self.run.interrupts):
            self._conclude()
        elif self.run.running and not (self.under_way or any(waits)):
            raise Broken(HALTS, "The run is waiting, and nothing is under way.")

    def _conclude(self) -> None:
        self.ended = True
        result = self.run.result
        self.results.append(result)
        ending = describe(result.error) if result.error else result.status
        self.lines.append(f"  the run ends: {ending}")
        self._oracle.conclude(result, self.run.now, list(self.under_way))
        context = RunContext(self._context, result.state, result.usage, outputs=result.outputs)
        for check in self._subject.invariants:
            name = f"The invariant {check.name}"
            try:
                verdict = check.fn(*check.arguments(lambda: context, result))
            except Exception as error:
                raise Broken(name, f"It raised {describe(error)}") from error
            if verdict is not None and not verdict:
                raise Broken(name, f"It gave {verdict!r} for {result!r}.")


def _gist(outcome: Outcome) -> str:
    if isinstance(outcome, Raised):
        return f"it raises {describe(outcome.error)}"
    return f"it returns {getattr(outcome, 'value', None)!r}"
