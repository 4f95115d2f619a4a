"""A tool call that may start: the tool itself, its output guardrails, and how it ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from haltwise.budgets.errors import RunError
from haltwise.engine.content import digest
from haltwise.engine.core.arguments import read_again
from haltwise.engine.core.frame import Frame
from haltwise.engine.core.gate import Gate, chosen, declared
from haltwise.engine.core.permit import Approver, Permit
from haltwise.engine.doubts import Doubt
from haltwise.engine.effects import Cut, Effect, RunGuardrail, RunTool
from haltwise.engine.events import ToolStartEvent
from haltwise.engine.items import RunItem, ToolStatus
from haltwise.engine.journal import labels
from haltwise.engine.journal.codec import Json
from haltwise.engine.resolver import ENDS_THE_TREE, Cause
from haltwise.providers.items import ToolCall, UserMessage
from haltwise.states.agent import AgentTool
from haltwise.states.errors import (
    InputGuardrailTripwireTriggered,
    ToolError,
    ToolRetry,
)
from haltwise.states.policy.policy import Denial
from haltwise.states.tool import Tool

if TYPE_CHECKING:
    from haltwise.engine.core.agent import AgentMachine


class ToolRun(Permit):
    """A model's call of a tool. Its `output` is the result, exception, hint or reason.

    Args:
        at: The call's place in its reply.
        bare: Its arguments as JSON, out of any wrapping.
        approved_by: Who gave it these arguments, as they approved the call.

    Attributes:
        failure: For "failed": what ends the run, unless a row or `max_retries` takes it.
    """

    machine: AgentMachine
    items: tuple[RunItem, ...]
    failure: Sequence[Cause] = ()
    is_corrected = False
    _place: tuple[str, str] | None = None

    def __init__(
        self,
        machine: AgentMachine,
        at: int,
        call: ToolCall,
        tool: Tool,
        arguments: Mapping[str, Any],
        bare: str,
        approved_by: Approver | None = None,
    ) -> None:
        super().__init__(machine)
        if approved_by:
            self.approved_by, self.is_corrected = approved_by, True
        self.began = False
        self.status = "not_run"
        self.machine = machine
        self.at = at
        self.call = call
        self.tool = tool
        self.name = tool.name
        self.arguments = arguments
        self._bare = bare
        if machine.stage.name:
            self._place = machine.agent.name, machine.stage.name
        if isinstance(tool, AgentTool):
            self.agent = tool.agent
        if tool.guardrails.output:
            self.holds_text = any(guardrail.hold_text for guardrail in tool.guardrails.output)
            self.hear_text(self.text_sinks)

    @property
    def what(self) -> str:
        return f"The tool {self.name}"

    @property
    def idempotent(self) -> bool:
        return self.tool.idempotent

    @property
    def returns(self) -> Any:
        return self.tool.returns

    @property
    def value(self) -> Any:
        return self.tool.value_of(self.output)

    def wrap(self, message: str) -> RunError:
        return ToolError(f"{self.what} {message}", tool=self.name)

    def takes_denial(self, side: str) -> bool:
        return side in ("tool input", "tool output")

    def deny(self, side: str, denial: Denial) -> None:
        if side == "tool output" and self.came_to == "ok":
            self.came_to, self.items = "withheld", ()
        self.end("denied", denial)

    def child_admitted(self) -> None:
        self.machine.show_call(self.call)

    @property
    def arguments_blocked(self) -> bool:
        inner = any(isinstance(c.error, InputGuardrailTripwireTriggered) for c in self.causes)
        return (self.status == "blocked" and not self.began) or (inner and self.began)

    # Doubt.

    def input_digest(self) -> str:
        return digest(self.call.arguments)

    def as_doubt(self) -> Doubt:
        place = self._place if self.in_doubt else None
        known = self.idempotency_key, self.name, self.path, self.call.arguments
        return Doubt(*known, place=place, agent=self.entry.agent if self.entry else None)

    def begin_fields(self, effect: Effect) -> Json:
        if effect is not self.effect:
            return {"checks": self.at} if isinstance(effect, RunGuardrail) else {}
        fields = super().begin_fields(effect)
        shared = self.entry and self.entry.shared
        return {**fields, "shared": shared} if shared else fields

    def doubt(self) -> None:
        """An agent that ran no tool has had no effect."""
        if self._inner or self.repeats or self._has_claims or not self.agent:
            super().doubt()

    @property
    def _has_claims(self) -> bool:
        return self.tool.policy is not None and self.tool.policy.has_claims

    def table_knows(self) -> None:
        """The table has gone on from how this call ended, so its doubt holds up no other tool."""
        self._place = None
        if doubt := self.core.doubts and self.core.doubts.get(self.idempotency_key):
            self.core.doubt(replace(doubt, place=None))

    # Running.

    def enter(self) -> None:
        tool = self.tool
        if self.core.journal and self.waits_for_forks():
            return
        if not self.began:
            self.began, self.status = True, "unknown"
            if tool.policy:
                self.note_keys_used()
            if self.sinks:
                self.emit(ToolStartEvent(self.path, self.name, self.call.id))
        if not self.agent:
            super().enter()
            return
        assert isinstance(tool, AgentTool)
        if not self.key:
            self.key = self.episode.nested_key()
            self._note_start()
        prompt = [UserMessage(self.arguments["input"])]
        child = self.machine.nested(self, self.guest_path[-1], tool.agent, prompt)
        child.limit(tool.max_turns, tool.budget, tool.timeout)
        self.adopt(child, self._child_ended)

    def _note_start(self) -> None:
        """An agent's tool has no effect of its own, and so no `begin` record."""
        self.start_on_record()
        self.unjournaled = True
        if self.core.journal and self.entry:
            noted: Json = {"key": self.entry.key, "name": self.name, "path": self.path}
            noted |= {"input": self.input_digest(), "shared": self.entry.shared}
            self.core.journal.add("calls", noted)

    def make_effect(self) -> RunTool:
        exact = self.core.journal is not None and self.name in self.machine.plan.answering
        return RunTool(self.tool, self.arguments, exact)

    @property
    def guest_path(self) -> tuple[str, ...]:
        return (*self.path, f"{self.name}[{self.rank}]")

    def _child_ended(self, child: Frame) -> None:
        self.items = tuple(child.items)
        if self.tool.guardrails.output and not child.completed:
            self.items = ()  # No answer is coming for those guardrails to pass.
        if child.completed:
            self.settle()
            self.came_to = "ok"
            self.returned(child.output)
        elif self.stopping:
            self.doubt()
            failed = child.causes and not isinstance(child.error, ENDS_THE_TREE)
            self.status = "failed" if failed else "unknown"
            self.absorb(child.causes)
        elif not any(getattr(c.error, "budget", None) == "timeout" for c in child.causes):
            self.leave_inner_keys("/".join(child.path))
            self.came_to = "failed"
            self._failed(child.causes, child.error)
        elif self.idempotent:
            self.doubt()
            self._failed(child.causes, child.error)
        else:
            self.doubt()
            self.episode.take_as_handled(child.causes)
            self.unsure(Cut.TIMED_OUT)

    # Output guardrails, and how it ends.

    def returned(self, value: Any) -> None:
        if self.core.journal or self.tool.guardrails.output:
            self._tell_model("ok", value, declared(self, self.machine.agent, "output", self.tool))
        else:
            self.end("ok", value)

    def _tell_model(self, status: ToolStatus, value: Any, guardrails: Sequence[Any]) -> None:
        if guardrails:
            Gate(self, "tool output", guardrails, value, partial(self._checked, status, value))
        else:
            self.end(status, value)

    def _checked(self, status: ToolStatus, value: Any, passed: bool) -> None:
        if passed:
            self.end(status, value)
            return
        if status == "ok":
            self.doubt()
        self.items = ()
        self.end("blocked", None)

    def raised(self, error: BaseException) -> None:
        if isinstance(error, ToolRetry):
            self.came_to = "unknown" if self.repeats or self.was_cut_off else None
            readers = [each for each in self.tool.guardrails.output if each.takes_text]
            self._tell_model("retry", str(error), chosen(self, "hint guardrails", readers, []))
        elif isinstance(blamed := self.blame(error), ENDS_THE_TREE):
            self.fail(blamed)  # Its status stays "unknown": it may well have had its effect.
        else:
            self._failed([self.cause(blamed)], error)

    def cut_off(self, how: Cut) -> None:
        timeout = f"its timeout of {self.tool.timeout} s"
        if how is Cut.SKIPPED or not self.began:
            self.began = self.entries > 1
            self.end("unknown" if self.began else "not_run", None)
        elif how is Cut.TIMED_OUT and self.idempotent:
            self.raised(TimeoutError(f"no result within {timeout}"))
        elif self.idempotent or (how is not Cut.TIMED_OUT and self._nothing_goes_on()):
            self.end("unknown", None)
        else:
            self.fail(self.unknown(f"passed {timeout}" if how is Cut.TIMED_OUT else "was cut off"))

    def _nothing_goes_on(self) -> bool:
        """The whole tree is stopping, or its run was a stranger's and has been cancelled."""
        episode = self.episode
        return bool(self.core.root.machine.stopping or (episode.owner and episode.cancelled))

    def had_no_effect(self, reason: str) -> None:
        if self.began:
            super().had_no_effect(reason)
        else:
            self.end("not_run", None)

    def _failed(self, causes: Sequence[Cause], error: BaseException | None) -> None:
        if self.came_to and self._has_claims:
            self.doubt()  # It may have had its effect before it raised.
        self.failure = causes
        self.end("failed", error)

    def end(self, status: ToolStatus, output: Any) -> None:
        self.status = status
        self.output = output
        self.completed = True
        self.finish()


class DoubtedCall(ToolRun):
    """A call in doubt that holds up a new one. A human says which way it went."""

    def __init__(self, machine: AgentMachine, doubt: Doubt) -> None:
        tool = machine.stage.once_named[doubt.name]
        [call] = machine.dialogue.identify((ToolCall("", tool.name, doubt.arguments or ""),))
        super().__init__(machine, -1, call, tool, *read_again(tool, doubt))
        self.repeats = doubt

    def start(self) -> None:
        self.core.decide(labels.UNWRITTEN, lambda: [self.name, self.call.arguments])
        self.put_on_record(self._new_entry(self.arguments))
        self.ask_about_repeat()

    def child_admitted(self) -> None:
        """No reply holds this call."""
