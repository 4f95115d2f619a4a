"""The agent machine: what happens in each state of the run table (`states/run_table.py`)."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from haltwise.budgets.errors import MaxTurnsExceeded, RunError, UsageError
from haltwise.engine.content import shown
from haltwise.engine.copies import copied
from haltwise.engine.core.arguments import same_arguments
from haltwise.engine.core.asking import Input
from haltwise.engine.core.batch import Batch
from haltwise.engine.core.dialogue import Dialogue
from haltwise.engine.core.episode import Episode
from haltwise.engine.core.frame import Frame
from haltwise.engine.core.gate import Gate, declared, joined
from haltwise.engine.core.memory import Memory
from haltwise.engine.core.model_step import ModelStep
from haltwise.engine.core.reading import read_output
from haltwise.engine.core.requester import Requester
from haltwise.engine.core.tool_call import ToolRun
from haltwise.engine.core.transfer import Transfer
from haltwise.engine.doubts import Doubt
from haltwise.engine.effects import WITHHELD
from haltwise.engine.events import PartialOutputEvent
from haltwise.engine.items import HandoffFailedItem, HandoffItem, RunItem, ToolResultItem
from haltwise.engine.journal.carry import NO_PAST
from haltwise.engine.journal.codec import validated
from haltwise.engine.journal.writer import Hold
from haltwise.engine.policy.words import typed_text
from haltwise.providers.items import AssistantMessage, Message, ToolCall, UserMessage
from haltwise.providers.llm import LLMResponse
from haltwise.states.agent import Agent
from haltwise.states.errors import CallbackError, HandoffError
from haltwise.states.guardrail import Guardrail, Prompt
from haltwise.states.plan import Plan, Stage
from haltwise.states.policy.policy import Denial
from haltwise.states.run_table import PROMPT_EVENT, place
from haltwise.states.schema import Invalid
from haltwise.states.table import Budget, Edge


class AgentMachine(Requester):
    """One agent run, through all of its handoffs.

    Attributes:
        definition: The entry agent, whose guardrails apply besides the active one's.
        early: The input gate that the first request is overlapping, until its verdict.
    """

    kind = "agent"
    definition: Agent[Any]
    memory: Memory
    _answers_at_pause = 0
    early: Gate | None = None
    is_paused = _prompt_is_due = False
    _early_reply: tuple[LLMResponse, Hold | None] | None = None
    _candidate: AssistantMessage | ToolResultItem | None = None

    def __init__(
        self,
        parent: Frame | Episode,
        label: str,
        plan: Plan,
        prompt: Sequence[Message],
        dialogue: Dialogue,
        memory: Memory,
        entry: Agent[Any] | None = None,
    ) -> None:
        self.core, self.path, self.memory = parent.core, (*parent.path, label), memory
        self.batch: Batch | None = None
        self.turn = 0
        self.prompt, self.definition = prompt, entry or plan.agent
        stage = memory.arrive(plan, self.moving_doubt)
        start = plan.table.positions[place(stage.name, "guardrail_in")]
        super().__init__(parent, label, start, memory.counts, dialogue)
        self._activate(plan, stage)

    def nested(
        self, parent: Frame, label: str, agent: Agent[Any], prompt: Sequence[Message]
    ) -> AgentMachine:
        dialogue, memory = Dialogue(NO_PAST, prompt), Memory({}, self.memory)
        return AgentMachine(parent, label, agent.plan, prompt, dialogue, memory)

    # Where it is.

    def _activate(self, plan: Plan, stage: Stage) -> None:
        self.plan, self.agent, self._replies = plan, plan.agent, 0
        self._move_to(stage)
        self.hold_text(self.definition, self.agent)

    def _move_to(self, stage: Stage) -> None:
        self.stage = stage
        self.memory.moved(self.agent.name, stage)

    def matches(self, edge: Edge, value: Any) -> bool:
        if edge.into:  # The target goes on in the state that it was left in.
            plan, stage = value
            return edge.into is plan.table and plan.stage_at[edge.to] is stage
        return super().matches(edge, value)

    def _follow(self, edge: Edge, value: Any) -> None:
        """One of the user's rows or a handoff has been taken."""
        if edge.into:
            self._activate(*value)
            return
        self._move_to(self.plan.stage_at[edge.to])
        if self.batch:
            self.batch.row_taken(guarded=edge.guard is not None)
        if isinstance(self._candidate, AssistantMessage) and self.position.phase != "guardrail_out":
            reply, self._candidate = self._candidate, None
            self.say(reply)

    def surroundings(self) -> tuple[str | None, Mapping[str, Any], RunError | None]:
        return self.stage.name, *super().surroundings()[1:]

    # Budgets.

    def affords(self, budget: Budget, value: Any) -> bool:
        match budget:
            case "turn":
                return self.require(1, 0)
            case "tool_calls":
                return bool(value.can_pay())
            case "tokens":
                return bool(value.can_reserve())
            case "retry":
                return bool(value.can_retry())
            case "answer":
                return self.episode.answered > self._answers_at_pause
            case "doubt":
                return value is not None or self.memory.is_due(self.agent.name)
            case "prompt":
                return self._prompt_is_due
        return super().affords(budget, value)

    def pay_for(self, edge: Edge, value: Any) -> None:
        if edge.row is not None or edge.into is not None:
            self._follow(edge, value)
        for budget in edge.spends:
            match budget:
                case "turn":
                    self.scope.spend(1, 0)
                case "tool_calls":
                    value.pay()
                case "tokens":
                    value.reserve()
                case "answer":
                    self._answers_at_pause = self.episode.answered
                case "prompt":
                    self._prompt_is_due = False
                case "doubt" if value is None:
                    self.memory.caught_up(self.agent.name)
                    self._move_to(self.plan.stage_at[self.position.place])
                case _:
                    super().pay_for(edge, value)

    def moving_doubt(self, plan: Plan, stage: Stage, but: ToolCall | None = None) -> Doubt | None:
        """A call in doubt that could have moved the table from `stage`, unless `but` repeats it."""

        def holds_up(doubt: Doubt) -> bool:
            if (doubt.path, doubt.place) != (self.path, (plan.agent.name, stage.name)):
                return False
            tool = stage.once_named.get(doubt.name)
            if tool is None or tool.name not in stage.moving:
                return False
            return not (but and but.name == tool.name and same_arguments(tool, doubt, but))

        return (
            self.core.recall("moving doubt", holds_up)
            if stage.moving and (self.core.takes_rare_decisions or self.core.doubts)
            else None
        )

    # guardrail_in

    def guardrail_in(self, edge: Edge, value: Any) -> None:
        guardrails: list[Guardrail] = []
        for agent in (self.definition, self.agent):
            if agent.name not in self.memory.seen:
                own = declared(self, agent, "input")
                self.memory.note_seen(agent.name, [each.name for each in own])
                guardrails = joined(guardrails, own) if own else guardrails
        if self.plan.has_prompt_rows or self._prompt_is_due:
            self._prompt_is_due = self.plan.has_prompt_rows and self._hears_prompt()
        # A state that can be left with no tool must not be, while a call of it is in doubt.
        unsteady = self.stage.has_toolless_rows or self.memory.is_due(self.agent.name)
        doubt = self.moving_doubt(self.plan, self.stage) if unsteady else None
        if not guardrails:
            self._admit(doubt)
            return

        def overlap() -> None:
            if not (doubt or (self._prompt_is_due and PROMPT_EVENT in self.position.triggers)):
                self.early = gate
                self.next_turn("passed")

        def decided(passed: bool) -> None:
            if self.early:
                self._catch_up()
            else:
                self._admit(doubt)

        gate = Gate(self, "input", guardrails, Prompt.of(self.prompt), decided, overlap)

    def _hears_prompt(self) -> bool:
        """Each agent does once. A prompt that began before it had `PROMPT` rows is not heard."""
        first, label = self.memory.first_arrival(self.agent.name), f"hears {'/'.join(self.path)}"
        return bool(first and self.core.decide(label, lambda: True, rare=True))

    def begin_prompt(self, event: str) -> None:
        """The prompt has passed. Unless a row takes it, go on to the model by `event`."""
        if self._prompt_is_due:
            self.batch = None
            if self.try_rows(PROMPT_EVENT, typed_text(self.prompt)) or self.stopping:
                return
        self.next_turn(event)

    def inputs(self) -> Sequence[Input]:
        agents = [each for each in {self.definition: 0, self.agent: 0} if each.guardrails.input]
        seen = self.memory.seen
        return [
            Input("input", a.guardrails.input, Prompt.of(self.prompt), seen[a.name]) for a in agents
        ]

    def _admit(self, doubt: Doubt | None) -> None:
        if self.stopping:
            return
        if isinstance(self.parent, ToolRun):
            self.parent.child_admitted()
        if doubt:
            self.batch = Batch(self, ())
            self.fire("in_doubt", doubt)
        else:
            self.begin_prompt("passed")

    def _catch_up(self) -> None:
        """The guardrails that the first request has overlapped have decided."""
        held, self._early_reply, self.early = self._early_reply, None, None
        if held and held[1] and self.core.journal:
            self.core.journal.release(held[1], blocked=bool(self.stopping), unused=True)
        if self.stopping:
            return
        if isinstance(self.parent, ToolRun):
            self.parent.child_admitted()
        if not held:
            for step in self.live:
                if isinstance(step, ModelStep):
                    step.release_text()
        # If the journal ends between a withheld reply and its verdict, ask again.
        elif self.core.decide("again", lambda: held[0].text is WITHHELD or None, rare=True):
            self._early_step.send_again()
        else:
            self._early_step.release_text()
            self.replied(held[0], self._early_step)

    # llm_step

    def next_turn(self, event: str) -> None:
        """Go to `llm_step` by `event`, unless this visit's turns are spent."""
        if self.fire(event) or self.stopping or self.try_rows("exhausted", None) or self.stopping:
            return
        self.fail(
            MaxTurnsExceeded(
                f"The state {self.stage.name!r} of {self.agent.name} needs more than its "
                f"max_turns={self.stage.max_turns} steps. An EXHAUSTED row can wrap up instead."
            )
        )

    def llm_step(self, edge: Edge, value: Any) -> None:
        if "tokens" in edge.spends:
            value.issue()
        elif "retry" in edge.spends:
            value.retry()
        else:
            self.batch = None
            messages = self.dialogue.messages
            if not messages or isinstance(messages[-1], AssistantMessage):
                self.say(UserMessage(self.phrases.go_on))
            self.turn += 1
            model: Any = self.stage.llm
            if self.episode.options.override is not None:
                model = self.attempt("llm", self.episode.options.override, model)
            ModelStep(self, model).send()

    def replied(self, response: LLMResponse, step: ModelStep) -> None:
        journal = self.core.journal
        self._replies += 1
        if self.stopping:
            if journal:
                journal.withhold_step()  # No guardrail will ever see it.
            return
        guarded = self.plan.guarded_tools
        if journal and (
            ((response.text or response.reasoning) and self.guarded)
            or (guarded and any(c.name in guarded for c in response.calls))
        ):
            journal.note(unchecked=True)
        if self.early:
            self._early_reply, self._early_step = (
                (response, journal.hold() if journal else None),
                step,
            )
            return
        calls = self.dialogue.identify(tuple(response.calls))
        if response.reasoning or self.reasoning:
            self.reasoning = response.reasoning
        if step.relay:
            step.relay.finish(response, calls)
        if calls:
            if journal and calls[1:] and calls != tuple(response.calls):
                journal.note(ids=[call.id for call in calls])
            self.say(AssistantMessage(response.text, calls, response.native), guarded)
            self.batch = Batch(self, calls)
            self.fire("calls", self.batch)
        else:
            self._answered(AssistantMessage(response.text, (), response.native))

    def _answered(self, message: AssistantMessage) -> None:
        shape, value, problem = self.stage.output, message.text, None
        if not self.stage.can_reply:
            problem = self.phrases.call_a_tool
        elif value is WITHHELD:
            pass
        elif shape:
            try:
                value = read_output(self, shape, self.stage.output_type, value)
            except Invalid as invalid:
                problem = self.phrases.bad_output.format(problem=invalid)
        elif not value.strip() and self.core.decide("empty", lambda: True, rare=True):
            problem = self.phrases.go_on
        if problem is None:
            self._candidate = message
            self.fire("reply", value)
        else:
            self.say(message)
            self.complain(
                problem, self.phrases.bad_output if shape and self.stage.can_reply else problem
            )
            self.next_turn("invalid")

    # tool_exec and paused

    def tool_exec(self, edge: Edge, value: Any) -> None:
        assert self.batch
        self.batch.advance()

    def paused(self, edge: Edge, value: Any) -> None:
        """Nothing happens until a human answers."""

    def notice_pause(self, idle: bool) -> None:
        if self.stopping or idle == self.is_paused:
            return
        if not idle:
            self.is_paused = False
            if not self.fire("answer"):
                raise self.illegal("answer")
        elif self.position.phase == "tool_exec":
            self.is_paused, self._answers_at_pause = True, self.episode.answered
            self.fire("ask")

    # handoff

    def handoff(self, edge: Edge, value: Any) -> None:
        if edge.handoff:
            value = (edge.handoff, None, None)
            if self.batch:
                self.batch.close()
        if not self.stopping:
            handoff, payload, at = value
            self.adopt(Transfer(self, handoff, payload, at, self.history_for), self._transferred)

    def history_for(self, transfer: Transfer) -> list[Message]:
        waiting = self.batch.untold() if self.batch else ()
        heard = (each for each in self.heard if isinstance(each, UserMessage))
        return [*self.dialogue.messages, *waiting, *heard]

    def _transferred(self, transfer: Transfer) -> None:
        error, accepted = transfer.error, transfer.completed and not self.stopping
        if self.batch and transfer.at is not None:
            if error:
                self.batch.put(transfer.at, "failed", self.phrases.handoff_failed)
            elif not accepted:
                self.batch.put(transfer.at, "not_run", self.phrases.not_run)
            self.batch.close()
        self.batch = None
        if error:
            self.note(HandoffFailedItem(self.agent.name, transfer.handoff.agent.name, str(error)))
            if transfer.handoff.config.on_error == "raise" or not isinstance(error, HandoffError):
                self.absorb(transfer.causes)
                return
            self.episode.take_as_handled(transfer.causes)
            if not self.stopping:
                self.next_turn("failed")
        elif accepted:
            self.hand_over(transfer)

    def hand_over(self, transfer: Transfer) -> None:
        target = transfer.handoff.agent.plan
        self.note(HandoffItem(self.agent.name, target.agent.name))
        if transfer.output is not None:
            self.dialogue.filter(transfer.output)
        self.fire("accepted", (target, self.memory.arrive(target, self.moving_doubt)))

    # guardrail_out and done

    def output_guardrails(self) -> Sequence[Guardrail]:
        own = declared(self, self.agent, "output")
        if self.definition is self.agent:
            return own
        return joined(declared(self, self.definition, "output"), own)

    def guardrail_out(self, edge: Edge, output: Any) -> None:
        if edge.event == PROMPT_EVENT:
            output = None  # Nobody has answered.
        elif edge.row and self.batch:
            self._candidate = self.batch.offer_last()
        super().guardrail_out(edge, output)

    def substitute(self, output: Any) -> Any:
        """It must be of a type that `final_output` can have."""
        team = self.definition.plan.team.values()
        stages = [stage for agent in team for stage in agent.plan.stages.values()]
        kinds = [self.stage.output_type, *(stage.output_type for stage in stages)]
        for kind in kinds if output is not WITHHELD else [Any]:
            with contextlib.suppress(UsageError):
                output = validated(output, kind, "", False)
                self.reasoning = ""
                self._candidate = answer = AssistantMessage(shown(output))
                self.dialogue.add_handlers_answer(answer)
                return output
        name = getattr(kinds[0], "__name__", kinds[0])
        raise CallbackError(f"A handler gave a {type(output).__name__}, and the output is {name}.")

    def takes_denial(self, side: str) -> bool:
        """Only a model can be asked again: not a tool whose result a row made the answer."""
        is_reply = isinstance(self._candidate, AssistantMessage) and not self._handler_called
        return side == "output" and is_reply

    def deny(self, side: str, denial: Denial) -> None:
        """The answer is not stored, so the model cannot be sent it again either."""
        answer, self._candidate = self._candidate, None
        assert isinstance(answer, AssistantMessage)
        self.withdraw_sources_of(answer)
        self.dialogue.add(AssistantMessage(self.phrases.blocked))
        self.say(UserMessage(self.phrases.denied.format(reason=denial).strip()))
        self.next_turn("denied")

    def stream_whole(self, output: Any) -> None:
        super().stream_whole(output)
        if self.stage.output:
            event = PartialOutputEvent(self.path, copied(output), self.attempts)
            self.emit(event, self.outer_sinks)

    def accept(self) -> None:
        source, self._candidate = self._candidate, None
        self.take_answer(source)
        if self.batch:
            self.batch.close()

    def withdraw(self) -> None:
        source, self._candidate = self._candidate, None
        if isinstance(source, ToolResultItem) and self.batch:
            if any(call is source.call for call in self.batch.calls):
                self.hide_call(source.call)
            self.batch.replace(source, self.blank(source))
        super().withdraw()

    def wind_up(self) -> None:
        if self.batch:
            self.batch.close()
        self.batch, self.is_paused = None, False
        super().wind_up()

    def snapshot(self) -> list[RunItem]:
        waiting = self.batch.finished() if self.batch else ()
        return [*self.items, *map(self.as_shown, waiting)]
