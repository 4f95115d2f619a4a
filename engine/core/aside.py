"""Asides: the agents that the engine itself asks, as a judge or for a summary.

Their requests are on the ledger, and are no turns of the run. No listener hears their text.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from haltwise.budgets.config import SUMMARY_TURNS
from haltwise.budgets.errors import BudgetExceeded, MaxTurnsExceeded, RunError
from haltwise.engine.content import result_content, shown
from haltwise.engine.core.agent import AgentMachine
from haltwise.engine.core.dialogue import Dialogue, transcript
from haltwise.engine.core.frame import HARD, Frame, Sinks
from haltwise.engine.core.machine import Refused
from haltwise.engine.core.memory import Memory
from haltwise.engine.core.model_step import ModelStep
from haltwise.engine.effects import Cut, Outcome, Raised, Returned, RunGuardrail
from haltwise.engine.events import WithoutText
from haltwise.engine.journal.carry import NO_PAST
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.outcomes import dump_outcome, outcome_of, read_outcome
from haltwise.providers.items import (
    AssistantMessage,
    Media,
    Message,
    Text,
    ToolResult,
    UserMessage,
    plain_text,
)
from haltwise.providers.llm import LLMResponse
from haltwise.providers.phrases import Phrases
from haltwise.states.agent import Agent
from haltwise.states.errors import CallbackError, CheckpointError
from haltwise.states.guardrail import Guardrail, Prompt
from haltwise.states.schema import Invalid
from haltwise.states.table import Budget, Edge
from haltwise.states.tool import ToolUse


class Aside(Frame):
    """The frame around a judge or a summariser, which keeps that agent's text from listeners."""

    holds_text = True

    def __init__(self, parent: Frame, kind: str) -> None:
        super().__init__(parent, f"{kind}[{parent.episode.next_aside()}]")
        self.listen(parent.sinks, ())

    def listen(self, sinks: Sinks, text_sinks: Sinks) -> None:
        super().listen(tuple(map(WithoutText, sinks)), ())


class AsideMachine(AgentMachine):
    """The agent of an aside. It counts its own turns."""

    def __init__(self, aside: Aside, agent: Agent[Any], given: Message, max_turns: int) -> None:
        dialogue = Dialogue(NO_PAST, [given])
        super().__init__(aside, agent.name, agent.plan, [given], dialogue, Memory({}))
        self._max_turns = max_turns

    def affords(self, budget: Budget, value: Any) -> bool:
        if budget != "turn":
            return super().affords(budget, value)
        if self.turn >= self._max_turns:
            problem = f"{self.agent.name} gave no valid output in {self._max_turns} replies."
            raise Refused(partial(self.fail, MaxTurnsExceeded(problem)))
        return self.require(0, 0)

    def pay_for(self, edge: Edge, value: Any) -> None:
        if "turn" not in edge.spends:
            super().pay_for(edge, value)


class Summarising(Aside):
    """One summary. It completes with the text."""

    def __init__(self, parent: Frame, agent: Agent[Any], text: str) -> None:
        super().__init__(parent, "summary")
        self._agent, self._text = agent, text

    def start(self) -> None:
        given = UserMessage(self._text)
        self.adopt(_Summariser(self, self._agent, given, SUMMARY_TURNS), self._ended)

    def _ended(self, machine: Frame) -> None:
        if machine.completed:
            self.complete(shown(machine.output))
        else:
            self.absorb(machine.causes)


class _Summariser(AsideMachine):
    """The agent that writes a summary."""

    def fail(
        self, error: RunError, *place: int, owner: Frame | None = None, hard: bool = False
    ) -> None:
        """A summary that is too dear stops nothing else: the run's own request may fit."""
        unsent = isinstance(error, BudgetExceeded) and not (hard or self.has_been_charged)
        super().fail(error, *place, owner=None if unsent else owner, hard=hard)

    @property
    def has_been_charged(self) -> bool:
        return any(each.path == self.path for each in self.scope.charges)


class Judging(Aside):
    """One judge's look at one value. Its `output` is what a guardrail's effect would end in."""

    def __init__(self, parent: Frame, guardrail: Guardrail, value: Any) -> None:
        super().__init__(parent, "judge")
        self.guardrail, self._value, self.output = guardrail, value, Cut.INTERRUPTED

    def start(self) -> None:
        self.limit(None, None, self.guardrail.timeout)
        self.adopt(_JudgeMachine(self, self.guardrail, self._value), self._ended)

    def stop(self, hard: bool) -> None:
        """A run that is stopping still wants its verdicts."""
        if hard:
            super().stop(hard)

    def _ended(self, machine: Frame) -> None:
        assert self.parent
        error = machine.error
        if machine.completed:
            self.complete(machine.output)
        elif self.stopping and self.parent.stopping != HARD:
            self.complete(Cut.TIMED_OUT)
        elif error is None or isinstance(error, BudgetExceeded | CheckpointError):
            self.parent.absorb(machine.causes)  # The run's own trouble, and not the judge's.
            self.complete(Cut.INTERRUPTED)
        else:
            self.complete(Raised(error))


class _JudgeMachine(AsideMachine):
    """The agent of a judge. Its replies may quote what it blocks, so only its verdict is stored."""

    screens = True

    def __init__(self, judging: Judging, guardrail: Guardrail, value: Any) -> None:
        assert guardrail.judge
        agent = guardrail.judge.agent
        super().__init__(judging, agent, _as_data(value, agent.phrases), guardrail.judge.max_turns)
        self._judging, self._guardrail = judging, guardrail

    def fail(
        self, error: RunError, *place: int, owner: Frame | None = None, hard: bool = False
    ) -> None:
        super().fail(error, *place, owner=owner, hard=hard)
        self.stop(hard)  # A soft stop from above does not reach it.

    def replied(self, response: LLMResponse, step: ModelStep) -> None:
        if self.stopping:
            return
        effect, outcome, problem = RunGuardrail(self._guardrail, None), None, ""

        def judge() -> Json | None:
            nonlocal outcome, problem
            try:
                outcome = self._verdict_on(response.text)
            except Invalid as invalid:
                problem = str(invalid)
            return dump_outcome(effect, outcome) if outcome else None

        if stored := self.core.decide("verdict", judge):
            self.fire("reply", outcome or outcome_of(effect, read_outcome(stored)))
            return
        said = problem and response.text.strip()  # A replay has neither.
        self.dialogue.add(AssistantMessage(said or self.phrases.filler))
        self.dialogue.add(UserMessage(self.phrases.bad_output.format(problem=problem).strip()))
        self.next_turn("invalid")

    def _verdict_on(self, text: str) -> Outcome:
        """Raises `Invalid`."""
        shape, verdict = self.stage.output, self._guardrail.callback
        if not text.strip():
            raise Invalid("It is empty.")
        try:
            output = self.attempt("output_type", shape.read, text)[0] if shape else text
            return Returned(self._judging.consult("verdict", verdict, output, lambda said: said))
        except CallbackError as error:
            return Raised(error.__cause__ or error)


def _as_data(value: Any, phrases: Phrases) -> UserMessage:
    """One user message, whatever roles the value has in it."""
    if isinstance(value, Prompt):
        text = "\n".join(transcript(value.messages, phrases)) if value.messages[1:] else value.text
        media = tuple(each for m in value.messages for each in _media_in(m))
    elif isinstance(value, ToolUse):
        text, media = shown({"tool": value.tool, "arguments": value.arguments}), ()
    else:
        try:
            text, media = result_content(value)
        except ValueError:
            text, media = shown(value), ()
    return UserMessage((Text(text), *media) if text and media else media or text)


def _media_in(message: Message) -> list[Media]:
    """Without text documents, which a `Prompt` has in its text."""
    parts = message.media if isinstance(message, ToolResult) else getattr(message, "parts", ())
    return [each for each in parts if isinstance(each, Media) and plain_text(each) is None]
