"""A gate: guardrails that all run on one value, before anything may act on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from haltwise.budgets.errors import describe
from haltwise.engine.core.frame import HARD, Frame
from haltwise.engine.core.stand_ins import as_it_was, forms_of, removed_guardrail
from haltwise.engine.effects import Cut, Outcome, Raised, Returned, RunGuardrail
from haltwise.engine.journal.outcomes import dump_outcome
from haltwise.engine.journal.writer import Hold
from haltwise.providers.errors import LLMError
from haltwise.providers.llm import ImpureCode
from haltwise.states.errors import (
    GuardrailError,
    GuardrailStop,
    InputGuardrailTripwireTriggered,
    OutputGuardrailTripwireTriggered,
    ToolGuardrailTripwireTriggered,
    ToolRetry,
)
from haltwise.states.guardrail import Guardrail, Prompt, Verdict
from haltwise.states.policy.policy import Denial

Side = Literal["input", "answer", "output", "tool input", "tool output"]
"""The guardrails of "answer" are those of "input", on what a human says at a pause."""

_TRIPS: dict[Side, type[GuardrailStop]] = {
    "input": InputGuardrailTripwireTriggered,
    "answer": InputGuardrailTripwireTriggered,
    "output": OutputGuardrailTripwireTriggered,
    "tool input": ToolGuardrailTripwireTriggered,
    "tool output": ToolGuardrailTripwireTriggered,
}


class Gate:
    """A check of one value by guardrails. It calls `then(passed)` when every verdict is in.

    So the first declared trip wins. `opened()` is called earlier, once only guardrails with
    `run_in_parallel` remain. If some deny and none trips, the frame's `deny` is called instead.

    Judges begin once the functions have passed, so no model is sent what a function blocks.
    """

    hold: Hold | None = None
    _opened: Callable[[], None] | None = None
    _denials: Mapping[int, tuple[str, str]] = {}

    def __init__(
        self,
        frame: Frame,
        side: Side,
        guardrails: Sequence[Guardrail],
        value: Any,
        then: Callable[[bool], None],
        opened: Callable[[], None] | None = None,
    ) -> None:
        self._frame, self._side, self._value = frame, side, value
        self._then, self._passed = then, True
        self._rank, journal = frame.next_rank(), frame.core.journal
        if journal:
            forms = journal.recorded("judges", forms_of(guardrails)) or [None] * len(guardrails)
            guardrails = [*map(as_it_was, guardrails, forms)] if journal.expected else guardrails
        self._open = dict(enumerate(guardrails))
        self._judges: list[int] = []
        if journal and side != "tool input":
            self.hold = journal.hold(only_prompt=side == "input")
        for place, guardrail in self._open.items():
            if guardrail.judge:
                self._judges.append(place)
            else:
                self._issue(place)
            if guardrail.run_in_parallel:
                self._opened = opened
        self._ask_judges()
        if self._opened:
            frame.core.soon.append((frame, lambda _: self._open_early(), None))

    def _ask_judges(self) -> None:
        if not self._judges or not all(g.judge or g.run_in_parallel for g in self._open.values()):
            return
        frame, judges, self._judges = self._frame, self._judges, []
        for place in judges:
            if self._denials or not self._passed:
                del self._open[place]
                continue
            judging = frame.episode.judging(frame, self._open[place], self._value)
            frame.adopt(judging, partial(self._judged, place))
            if frame.stopping == HARD:
                judging.stop(True)

    def _judged(self, place: int, judging: Frame) -> None:
        outcome, journal = judging.output, self._frame.core.journal
        if journal and outcome is not Cut.INTERRUPTED:
            said = dump_outcome(RunGuardrail(self._open[place], None), outcome).get("verdict")
            checks = getattr(self._frame, "at", None)
            journal.add("judged", [judging.path, self._open[place].name, self._side, checks, said])
        self._verdict(place, outcome)

    def _issue(self, place: int) -> None:
        effect, frame = RunGuardrail(self._open[place], self._value), self._frame
        frame.episode.issue(frame, effect, partial(self._verdict, place))
        if frame.stopping == HARD:
            frame.core.interrupt(effect, hard=True)

    def _verdict(self, place: int, outcome: Outcome) -> None:
        frame = self._frame
        if outcome is Cut.LOST and frame.stopping != HARD:
            self._issue(place)
            return
        guardrail = self._open.pop(place)
        verdict = outcome.value if isinstance(outcome, Returned) else None
        # A replay asks this even with no hold, as the gate may have had one the first time.
        if frame.core.journal and frame.core.decide("blind", self._blind, rare=True):
            message = "A guardrail had blocked this before the run was cut off."
            self._passed = False
            frame.fail(GuardrailError(message, guardrail=guardrail.name), self._rank, place)
        elif isinstance(verdict, Verdict) and verdict.denies and frame.takes_denial(self._side):
            self._denials = {**self._denials, place: (guardrail.name, str(verdict.reason or ""))}
        elif not (isinstance(verdict, Verdict) and verdict.allowed is True):
            self._passed = False
            if not (isinstance(outcome, Cut) and outcome is not Cut.TIMED_OUT and frame.stopping):
                frame.fail(self._error(guardrail, outcome), self._rank, place)
        self._ask_judges()
        if self._open:
            self._open_early()
        else:
            self._close()

    def _close(self) -> None:
        episode, journal, side = self._frame.episode, self._frame.core.journal, self._side
        if self._denials and self._passed and not self._frame.stopping:
            if journal and self.hold:
                journal.release(self.hold, blocked=True)
            self._frame.deny(side, Denial.of("guardrail", *self._denials[min(self._denials)]))
            return
        self._passed &= not self._denials
        # A node that merely ran out of time has not blocked the prompt: its graph may go on.
        blocked = not self._passed and (side != "input" or episode.machine.stopping > 0)
        if blocked and side == "answer":
            episode.block("answer")
        elif blocked and side == "input" and self._is_prompt():
            episode.block("prompt")
        if side == "input" and not self._passed:
            self._frame.forget_input()
        if journal and self.hold:
            journal.release(self.hold, blocked=blocked)
        self._then(self._passed)

    def _is_prompt(self) -> bool:
        episode, value = self._frame.episode, self._value
        same_text = isinstance(value, Prompt) and value == Prompt.of(episode.messages)
        return same_text or value is episode.prompt

    def _blind(self) -> bool | None:
        return (self.hold and self.hold.blind) or None

    def _open_early(self) -> None:
        if self._opened and self._open and all(g.run_in_parallel for g in self._open.values()):
            opened, self._opened = self._opened, None
            if not self._frame.stopping:
                opened()

    def _error(self, guardrail: Guardrail, outcome: Outcome) -> GuardrailStop:
        name, side = guardrail.name, self._side
        what = f"The {'input' if side == 'answer' else side} guardrail {name}"
        if isinstance(outcome, Returned) and isinstance(outcome.value, Verdict):
            reason = outcome.value.reason
            return _TRIPS[side](f"{what} tripped: {reason}", guardrail=name, reason=reason)
        if isinstance(outcome, Raised):
            # Only the type: the text of the user's exception may quote what was being checked.
            kind, _, text = describe(outcome.error).partition(":")
            said = f"cannot run:{text}" if kind == ImpureCode.__name__ else f"raised {kind}."
            if isinstance(outcome.error, ToolRetry):
                said += " To tell the model to try again, return Verdict.deny(reason)."
            elif guardrail.judge and isinstance(outcome.error, LLMError):
                said = f"got no reply from its model ({outcome.error.kind})."
            error = GuardrailError(f"{what} {said}", guardrail=name).caused_by(outcome.error)
            error.add_note(f"It was given a {type(self._value).__name__}.")
            return error
        if isinstance(outcome, Returned):
            problem = "gave no verdict. Return Verdict.allow(), .deny(reason) or .trip(reason)."
        else:
            problem = f"did not finish within its timeout of {guardrail.timeout} s."
        return GuardrailError(f"{what} {problem}", guardrail=name)


# Which guardrails a gate has. A deploy may add or remove some while a thread is paused. So a replay
# takes those that the journal names, and only the steps after it take today's.


def declared(frame: Frame, owner: Any, side: str, tool: Any = None) -> Sequence[Guardrail]:
    """The "input" or "output" guardrails of a definition, or of one of its tools."""
    today: Sequence[Guardrail] = getattr((tool or owner).guardrails, side)
    journal = frame.core.journal
    if journal is None:
        return today
    usual = None
    if not frame.episode.host:
        usual = journal.guardrails.get((owner.name, tool.name if tool else "", side))
    elif journal.expected and frame.core.asked:
        # Version 0.1 did not name a nested run's. Before a pause, each of them had begun.
        usual = [each.name for each in today if each.name in frame.episode.begun]
    if not (today or usual or frame.core.takes_rare_decisions):
        return today
    return chosen(frame, "guardrails", today, usual)


def chosen(
    frame: Frame, label: str, today: Sequence[Guardrail], usual: list[str] | None
) -> Sequence[Guardrail]:
    """The journal notes `today` unless those have the `usual` names."""
    names = [each.name for each in today]
    journal = frame.core.journal
    noted = journal.recorded(label, None if names == usual else names) if journal else names
    then = usual if noted is None else noted
    if then is None or then == names:
        return today
    left, found = list(today), []
    for name in then:
        same = next((each for each in left if each.name == name), None)
        if same:
            left.remove(same)
        found.append(same or removed_guardrail(name))
    return found


def joined(first: Sequence[Guardrail], second: Sequence[Guardrail]) -> list[Guardrail]:
    """A guardrail that two definitions declare runs once."""
    return [*first, *(each for each in second if each not in first)]
