"""What an agent's requests hold: its instructions, its tools and a window of its history."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from haltwise.engine.core.dialogue import transcript
from haltwise.engine.core.frame import Frame
from haltwise.engine.core.speaker import Speaker
from haltwise.engine.core.stand_ins import removed_agent
from haltwise.engine.effects import Cut, Outcome, Raised, Returned, RunInstructions
from haltwise.engine.journal import labels
from haltwise.providers.history import History
from haltwise.providers.items import Message, UserMessage
from haltwise.providers.llm import LLMRequest
from haltwise.providers.tokens import message_bound
from haltwise.states.callback import Callback
from haltwise.states.plan import Plan, Stage

_NO_INSTRUCTIONS = Callback.of(lambda: "", "instructions")


class Requester(Speaker):
    """A machine that builds requests. Some need effects first: a summary, or async instructions.

    Attributes:
        turn: The number of the step in hand.
    """

    plan: Plan
    stage: Stage
    turn: int
    _replies: int
    _summarised_at = _instructed_at = 0
    _summariser_failed = False
    _awaited: Mapping[Callback, str] = {}

    def usable(self, tool: str) -> bool:
        return self.counts.refusing(self.stage.limited[tool].needs) is None

    def request(self) -> LLMRequest:
        stage, dialogue, agent = self.stage, self.dialogue, self.plan.agent
        messages: Sequence[Message] = History(dialogue.messages, dialogue.memo)
        if window := stage.config.history_window:
            covered, text = (stage.summariser and dialogue.recap) or (0, "")
            messages = window.apply(dialogue.messages, dialogue.prompt, message_bound, covered)
            if covered:
                messages = [UserMessage(self.phrases.summary.format(text=text)), *messages]
        tools = stage.schemas
        if stage.limited and (gone := [name for name in stage.limited if not self.usable(name)]):
            tools = tuple(schema for schema in tools if schema.name not in gone)
        instructions = stage.fixed_instructions
        if instructions is None and stage.instructions:
            instructions = "\n\n".join(map(self._written, stage.instructions))
        return LLMRequest(
            messages,
            instructions,
            tools,
            stage.output.schema if stage.output else None,
            stage.config,
            stage.config.max_output_tokens,
            not stage.can_reply and bool(tools),
            self.turn,
            agent.name,
            stage.name,
            agent.phrases,
            stage.state_instructions,
        )

    def refuse_content(self, *, for_size: bool, said: str = "") -> None:
        """A request has failed on what it holds, which the thread's next prompts must leave out."""
        marker = self.phrases.left_out
        self.dialogue.refuse(marker, for_size=for_size, with_prompt=not self._replies, said=said)

    def _written(self, part: str | Callback) -> str:
        if isinstance(part, str):
            return part
        if part.is_async:  # Only a request that a replay restores has none, and that is not sent.
            return self._awaited.get(part, "")
        return str(self.consult("instructions", part, None, _text))

    def prepares(self, then: Callable[[], None]) -> bool:
        """Whether this turn's request must wait for an effect, after which `then` is called."""
        label = labels.PREPARE + "/".join(self.path)
        match self.core.decide(label, self._next_need, rare=True):
            case ["summary", str(name), int(covered)]:
                self._summarise(name, covered, then)
            case ["instructions"]:
                self._instruct(then)
            case _:
                return False
        return True

    def _next_need(self) -> list[Any] | None:
        stage, dialogue = self.stage, self.dialogue
        window = stage.config.history_window
        if window and stage.summariser and self._summarised_at != self.turn:
            covered = dialogue.recap.covers if dialogue.recap else 0
            end = window.next_batch(dialogue.messages, dialogue.prompt, message_bound, covered)
            if end and not self._summariser_failed:
                return ["summary", stage.summariser.name, end]
        return ["instructions"] if self.lacks_instructions else None

    # Summaries.

    def _summarise(self, name: str, end: int, then: Callable[[], None]) -> None:
        agent, self._summarised_at = self.stage.summariser, self.turn
        agent = agent if agent and agent.name == name else removed_agent(name)
        recap = self.dialogue.recap
        lines = [agent.phrases.summary.format(text=recap.text)] if recap else []
        lines += transcript(self.dialogue.to_summarise(end), agent.phrases)
        aside = self.episode.summarising(self, agent, "\n".join(lines))
        self.adopt(aside, partial(self._summarised, end, then))

    def _summarised(self, end: int, then: Callable[[], None], aside: Frame) -> None:
        """After a failure the messages are sent as they are, and the next prompt tries again."""
        if aside.completed:
            self.dialogue.summarised(end, aside.output)
        elif self.stopping:
            self.absorb(aside.causes)
        else:
            self._summariser_failed = True
            self.episode.take_as_handled(aside.causes)
        then()

    # Async instructions. No store gets their text, so after a replay they are asked for again.

    @property
    def lacks_instructions(self) -> bool:
        if self._instructed_at != self.turn:
            return bool(self.stage.awaited_instructions)
        return any(each not in self._awaited for each in self.stage.awaited_instructions)

    def rejoin_record(self) -> None:
        self._awaited = {}

    def _instruct(self, then: Callable[[], None]) -> None:
        if self._instructed_at != self.turn:
            self._instructed_at, self._awaited = self.turn, {}
        missing = (each for each in self.stage.awaited_instructions if each not in self._awaited)
        effect = RunInstructions(self.agent.name, next(missing, _NO_INSTRUCTIONS))
        self.episode.issue(self, effect, partial(self._instructed, effect, then))

    def _instructed(
        self, effect: RunInstructions, then: Callable[[], None], outcome: Outcome
    ) -> None:
        if outcome is Cut.TIMED_OUT:
            outcome = Raised(TimeoutError(f"no text within {effect.timeout} s"))
        if isinstance(outcome, Raised):
            raise self.blamed("instructions", outcome.error) from outcome.error
        if isinstance(outcome, Returned):
            checked = partial(self.attempt, "instructions", _text, outcome.value)
            self.core.decide("instructed", lambda: checked() and None, rare=True)
            self._awaited = {**self._awaited, effect.callback: outcome.value or ""}
        then()


def _text(result: object) -> str:
    if not isinstance(result, str):
        raise TypeError(f"it must return a string, not {type(result).__name__}")
    return result
