"""A machine: a frame that moves through a table, and can move in no other way.

Each phase of its table is a method of the same name, which runs when a state of that phase is
entered. It issues effects or starts children, and in the end fires one of the state's events.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

from haltwise.budgets.errors import describe
from haltwise.budgets.ledger import Limit, Scope
from haltwise.engine.content import shown
from haltwise.engine.copies import copied
from haltwise.engine.core.asking import Guarded, Input
from haltwise.engine.core.dialogue import Dialogue
from haltwise.engine.core.episode import Episode
from haltwise.engine.core.frame import Frame, Sinks
from haltwise.engine.core.gate import Gate, declared
from haltwise.engine.core.memory import Counts, Memory
from haltwise.engine.effects import Cut, Outcome, Raised, Returned, RunHandler
from haltwise.engine.events import MachineEndEvent, MachineStartEvent, Status, TextDeltaEvent
from haltwise.engine.items import MessageItem, ReasoningItem, RunItem, ToolCallItem, ToolResultItem
from haltwise.engine.journal import labels
from haltwise.engine.journal.carry import Carry
from haltwise.engine.resolver import classify
from haltwise.engine.result import transition
from haltwise.providers.items import Message, ToolResult
from haltwise.states.agent import Agent
from haltwise.states.callback import Callback, return_type
from haltwise.states.definition import Definition
from haltwise.states.errors import CallbackError, GuardrailStop, InputGuardrailTripwireTriggered
from haltwise.states.guardrail import Guardrail
from haltwise.states.table import Budget, Edge, Position
from haltwise.states.until import Until

_START = Edge("", "start", "")
_DECLINE = Callback.of(lambda: None, "A handler")


class IllegalEvent(RuntimeError):
    """The engine fired an event that its table has no row for. That is a fault in haltwise."""


class Refused(Exception):
    """A limit's refusal to pay for an edge. A condition raises it, so no later row is tried."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self.stop = stop


class Machine(Guarded):
    """The run of an agent, graph, swarm or fan: its table's `Cursor`.

    Attributes:
        definition: The one whose guardrails these are.
        outer_sinks: The listeners that may see its answer once that has passed.
        accounts: In a root graph or swarm: the scopes of each node's or member's visits.
        agent: The active agent, or the last that a node or member ran.
        node_calls: In a node that may be visited after a failure, or under one: its finished calls.
        inside_call: A tool or node is running it.
        mapped: An `input=` made its input, which may so hold what no store may.
        remembers: It is a node whose next visit goes on from this one.
    """

    kind: ClassVar[Literal["agent", "graph", "swarm", "fan"]]
    items: list[RunItem]
    definition: Definition
    agent: Agent[Any] | None
    memory: Memory | None = None
    outputs: Mapping[str, Any] = {}
    stopped_by: Until | None = None
    outer_sinks: Sinks = ()
    node_calls: list[Any] | None = None
    accounts: Mapping[str, list[Scope]] = {}
    _seen: list[str]
    mapped = remembers = inside_call = _handler_called = _handler_answered = False

    def __init__(
        self, parent: Frame | Episode, label: str, start: Position, counts: Counts
    ) -> None:
        super().__init__(parent, label)
        self.position, self.counts = start, counts
        self.items = []
        if isinstance(parent, Machine) and parent.node_calls is not None:
            self.node_calls = parent.node_calls
        if self.episode.host or (self.parent and _is_under_call(self.parent)):
            self.inside_call = True
        if self.sinks:
            self.outer_sinks = self.text_sinks
            self.emit(MachineStartEvent(self.path, self.kind, start.table.name))

    @property
    def dialogues(self) -> Mapping[str, Dialogue]:
        """What each of its models is sent, as `Carry` names them."""
        return {}

    # Transitions.

    def start(self) -> None:
        getattr(self, self.position.phase)(_START, None)

    def fire(self, event: str, value: Any = None) -> bool:
        """Take the first row for `event` that is allowed. If a limit refuses it, this stops."""
        trigger = self.position.triggers.get(event)
        if trigger is None:
            raise self.illegal(event)
        try:
            return trigger(self, value)
        except Refused as refused:
            stop = refused.stop
        stop()
        return False

    def try_rows(self, event: str, value: Any) -> bool:
        """As `fire`, for an event that only the user's rows take, and so perhaps none."""
        return event in self.position.triggers and self.fire(event, value)

    def illegal(self, event: str) -> IllegalEvent:
        where = f"{self.position.place!r} of {self.position.table.name}"
        return IllegalEvent(f"The state {where} has no row for the event {event!r}.")

    def matches(self, edge: Edge, value: Any) -> bool:
        """Whether the edge's counters and guard let it be taken. Raises `Refused`."""
        refusing = self.counts.refusing(edge.ops) if edge.ops else None
        if refusing and not refusing.error:
            return False
        if (row := edge.row) and (guard := row.guard):
            label = f"when={guard.name} on {edge.event}"
            if not self.core.decide(label, lambda: self.consult(row, guard, copied(value), bool)):
                return False
        if refusing and refusing.error:
            raise Refused(partial(self.fail, refusing.error()))
        return True

    def entered(self, source: Position, edge: Edge, value: Any) -> None:
        move = (self.path, source.table.name, edge, self.core.now)
        if edge.ops:
            self.counts.apply(edge.ops)
        self.pay_for(edge, value)
        self.episode.moves.extend(move)
        if self.sinks:
            self.emit(transition(*move))
        if self.core.journal is not None:
            self.core.journal.moved(self.path, source.table.name, edge)
        try:
            getattr(self, self.position.phase)(edge, value)
        except CallbackError as error:
            self.fail(error)

    # Budgets. An agent's machine adds its own.

    def affords(self, budget: Budget, value: Any) -> bool:
        if budget in ("step", "member_turn"):
            return self.require(0, 0)
        if budget == "handler":
            return not self._handler_answered
        if budget != "handoff":
            raise NotImplementedError(f"A {self.kind} has no budget {budget!r}.")
        return True

    def pay_for(self, edge: Edge, value: Any) -> None:
        """The edge has been taken, and its state's code is next."""
        if "handler" in edge.spends:
            self._handler_answered = True

    def require(self, turns: int, tool_calls: int, wait: float = 0) -> bool:
        """Raise `Refused` unless the ledger has room for these, and the time to `wait`."""
        limit = None
        if turns or self.scope.timed or self.scope.counts_calls:
            limit = self.scope.lacks(self.core.now + wait, turns, tool_calls)
        if self.core.journal is not None:
            limit = self.core.journal.recorded(labels.LIMIT, limit)
        if limit is not None:
            why = "would run out during the wait" if wait else ""
            raise Refused(partial(self._run_into, Limit(*limit), why))
        return True

    def _run_into(self, limit: Limit, why: str) -> None:
        self.exceed(limit, why)
        if hint := self.hint():
            self.causes[-1].error.add_note(hint)

    def hint(self) -> str | None:
        """What may explain why it has run into a limit."""
        return None

    def run_as_node(self, *, mapped: bool, remembers: bool, may_repeat: bool) -> None:
        """Unless its history keeps its calls, they are taken only once its graph has its output."""
        self.mapped, self.remembers = mapped, remembers
        self.node_calls = [] if may_repeat and not remembers else None

    def carried(self) -> Carry:
        """What its conversation's next prompt would go on from."""
        assert self.memory and self.agent
        dialogues = {name: each.carried() for name, each in self.dialogues.items()}
        return Carry(self.agent.name, self.memory.states(), dialogues)

    def every_dialogue(self) -> Iterable[Dialogue]:
        """Those that hold what was written under it."""
        return self.dialogues.values()

    def account(self, name: str, scope: Scope) -> None:
        if self.parent is None:
            if name not in self.accounts:
                self.accounts = {**self.accounts, name: []}
            self.accounts[name].append(scope)

    # guardrail_in, as graphs and swarms have it.

    def guardrail_in(self, edge: Edge, value: Any) -> None:
        guardrails = declared(self, self.definition, "input")
        self._seen = [each.name for each in guardrails]
        if guardrails:
            Gate(self, "input", guardrails, self.given(), self.admitted)
        else:
            self.admitted(True)

    def given(self) -> Any:
        """Its input, as guardrails get it."""
        raise NotImplementedError

    def admitted(self, passed: bool) -> None:
        raise NotImplementedError

    def forget_input(self) -> None:
        for dialogue in self.dialogues.values() if self.remembers else ():
            dialogue.hide_prompt(self.phrases.blocked)

    def inputs(self) -> Sequence[Input]:
        guardrails = self.definition.guardrails.input
        return [Input("input", guardrails, self.given() if guardrails else None, self._seen)]

    # guardrail_out

    def output_guardrails(self) -> Sequence[Guardrail]:
        return declared(self, self.definition, "output")

    def hold_text(self, *owners: Definition) -> None:
        """Keep text under this machine from its listeners if a guardrail asks for that."""
        holds = True in [each.hold_text for owner in owners for each in owner.guardrails.output]
        if holds != self.holds_text:
            self.holds_text = holds
            self.hear_text(self.outer_sinks)

    def hear_text(self, sinks: Sinks) -> None:
        self.outer_sinks = sinks
        super().hear_text(sinks)

    def guardrail_out(self, edge: Edge, output: Any) -> None:
        if guardrails := self.output_guardrails():
            Gate(self, "output", guardrails, output, partial(self._decided, output))
        elif not self.stopping:
            self._decided(output, True)

    def _decided(self, output: Any, passed: bool) -> None:
        if not passed:
            self.answer_blocked()
            self.withdraw()
            return
        unsaid = self._handler_called or not self.text_sinks
        if unsaid and self.outer_sinks and self.episode.streaming and not self.stopping:
            self.stream_whole(output)
        self.accept()
        if not self.stopping:
            self.fire("passed", output)

    def stream_whole(self, output: Any) -> None:
        """The answer has passed, and listeners have had none of it."""
        self.emit(TextDeltaEvent(self.path, shown(output)), self.outer_sinks)

    def accept(self) -> None:
        """The answer has passed."""

    def answer_blocked(self) -> None:
        """It has not."""

    def withdraw(self) -> None:
        """A guardrail has not passed something, which any of the models' text here may quote."""
        relayed, every = self.episode.relayed, self.episode.blocked == "prompt"
        # Arguments are not covered as text is. They go only with the result or prompt they made.
        calls = {
            (item.agent, item.call.id)
            for item in self.items
            if (every and isinstance(item, ToolCallItem))
            or (isinstance(item, ToolResultItem) and (every or id(item.result) in relayed))
        }
        heard = {id(message) for reply in self.episode.replies for message in reply if every}
        kept: list[RunItem] = []
        for item in self.items:
            if isinstance(item, ReasoningItem):
                continue
            if isinstance(item, MessageItem) and item.role == "assistant":
                for dialogue in self.every_dialogue():
                    dialogue.hide_text(item.message)
                continue
            if isinstance(item, MessageItem) and id(item.message) in heard:
                continue
            if isinstance(item, ToolResultItem):
                item = self.blank(item) if id(item.result) in relayed else replace(item, nested=())
            if isinstance(item, ToolCallItem | ToolResultItem):
                hidden = (item.agent, item.call.id) in calls
                item = replace(item, call=replace(item.call, arguments="{}")) if hidden else item
            kept.append(item)
        self.items = kept
        for dialogue in self.every_dialogue():
            dialogue.hide_arguments({call_id for _, call_id in calls})
            dialogue.hide_what_may_quote()

    def blank(self, item: ToolResultItem) -> ToolResultItem:
        """No model will see this result again, so its call is in doubt."""
        call = self.episode.relayed[id(item.result)][1]
        call.doubt()
        result = ToolResult(item.call.id, call.phrases.blocked, is_error=True)
        for dialogue in self.every_dialogue():
            dialogue.hide(item.result, result)
            dialogue.forget_new_summary()
        return replace(item, status="blocked", result=result, output=None, nested=())

    def history(self) -> list[Message]:
        """What `to_input_list` gives of it."""
        raise NotImplementedError

    def summary(self) -> str | None:
        """What its model is sent in place of the oldest messages."""
        return None

    def snapshot(self) -> list[RunItem]:
        """The items so far, with those of the children that are still under way."""
        live = (child for child in self.live if isinstance(child, Machine))
        return [*self.items, *(item for child in live for item in child.snapshot())]

    # done, and the error handlers on the way there.

    def wind_up(self) -> None:
        key = self.core.decide("handler", self._handler_key, rare=True) if not self.parent else None
        if key:
            self._handler_called, self.stopping = True, 0
            self._call_handler(key)
        else:
            self.fire("stop")

    def done(self, edge: Edge, output: Any) -> None:
        if not self.stopping:
            self.output, self.completed = output, True
        elif self.parent is None:
            self._keep_out_what_was_blocked()
        elif edge.source.endswith("guardrail_in") and self.remembers:
            self.forget_input()
        self.finish()
        if self.sinks:
            self.emit(MachineEndEvent(self.path, self.status, self.error))

    def discard(self) -> None:
        for scopes in self.accounts.values():
            for scope in scopes:
                scope.owner.discard()
        self.node_calls = None
        super().discard()

    def _keep_out_what_was_blocked(self) -> None:
        errors = [cause.error for cause in self.causes]
        if any(isinstance(error, InputGuardrailTripwireTriggered) for error in errors):
            self.episode.block("prompt")  # Whatever a later agent or node was given came from it.
        if any(isinstance(error, GuardrailStop) for error in errors):
            self.withdraw()
        for dialogue in self.every_dialogue() if self.episode.blocked == "prompt" else ():
            dialogue.hide_prompt(self.phrases.blocked)

    @property
    def status(self) -> Status:
        if not self.finished:
            return "paused"
        return "failed" if self.causes else "completed" if self.completed else "cancelled"

    def _handler_key(self) -> str | None:
        """A handler may answer only if every cause has one, so that none hides another."""
        episode, winner = self.episode, self.error
        if not winner or self._handler_called or not episode.may_handle():
            return None
        keys = {classify(cause.error)[1] for cause in self.causes}
        return classify(winner)[1] if keys <= episode.options.handlers.keys() else None

    def _call_handler(self, key: str) -> None:
        error: Any = self.error
        error = error.with_result(self.episode.result_as("failed"))
        handler = self.episode.options.handlers.get(key, _DECLINE)
        effect = RunHandler(key, handler, error, return_type(handler.fn))
        self.episode.issue(self, effect, partial(self._handled, key))

    def _handled(self, key: str, outcome: Outcome) -> None:
        if isinstance(outcome, Raised):
            error = CallbackError(f"The {key} handler raised {describe(outcome.error)}")
            self.fail(error.caused_by(outcome.error))
        elif outcome is Cut.LOST and not self.stopping:
            self._call_handler(key)
        elif self.stopping or not isinstance(outcome, Returned) or outcome.value is None:
            self.stop(False)
        else:
            output = self.substitute(outcome.value)
            self.episode.take_as_handled(self.causes)
            self.causes = ()
            self.fire("handled", output)

    def substitute(self, output: Any) -> Any:
        """A handler's answer, as it will be offered."""
        return output


def _is_under_call(frame: Frame) -> bool:
    if isinstance(frame, Machine):
        return frame.inside_call
    return frame.is_call or (frame.parent is not None and _is_under_call(frame.parent))
