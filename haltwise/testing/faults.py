"""What has gone wrong in one prompt, and so which errors its result must have, in which order."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from haltwise.budgets.errors import LimitError, RunError, describe
from haltwise.engine.effects import RunCode, RunNode, RunTool
from haltwise.engine.result import RunResult
from haltwise.providers.errors import LLMError, ModelError, ModelRefusal
from haltwise.providers.llm import LLMResponse
from haltwise.states.agent import Agent
from haltwise.states.errors import (
    CodeError,
    GuardrailError,
    GuardrailStop,
    InputGuardrailTripwireTriggered,
    OutputGuardrailTripwireTriggered,
    ToolGuardrailTripwireTriggered,
)
from haltwise.states.guardrail import Verdict
from haltwise.states.nodes import Fan
from haltwise.states.run_table import tool_event
from haltwise.states.tool import Tool
from haltwise.testing.steps import name_in_script
from haltwise.testing.watch import RESOLVER, Broken, Watch

# The documented order, written out again so that the resolver is not held to its own table.
_ORDER = (
    InputGuardrailTripwireTriggered,
    ToolGuardrailTripwireTriggered,
    OutputGuardrailTripwireTriggered,
    GuardrailStop,
    CodeError,
    ModelError,
    LimitError,
)


@dataclass(slots=True)
class _Fault:
    """A thing that went wrong, and so must be among the errors.

    Attributes:
        mark: Text that its error has.
        ends: The machine that it must end, if nothing there can take it.
        among: Faults with the same value tie, and the one that `began` first must win.
    """

    what: str
    kind: type[RunError]
    mark: str = ""
    ends: Watch | None = None
    among: Hashable = None
    began: int = 0

    def is_cause_of(self, error: RunError) -> bool:
        return isinstance(error, self.kind) and self.mark in str(error)


class Faults:
    """The faults of one prompt. Each comes with the `mark` that the simulation put in its error."""

    def __init__(self) -> None:
        self._all: list[_Fault] = []

    def __bool__(self) -> bool:
        return bool(self._all)

    def of_model(self, watch: Watch, said: LLMResponse | None, mark: str) -> None:
        if said is None:
            self._all.append(_Fault("The provider's failure", LLMError, mark, watch))
        elif said.stop == "refusal":
            self._all.append(_Fault("The refusal", ModelRefusal, ends=watch))
        elif said.stop == "length":
            self._all.append(_Fault("The cut-off reply", RunError))

    def of_guardrail(
        self, watch: Watch, name: str, frame: object, said: object, mark: str, began: int
    ) -> None:
        kind = GuardrailStop if isinstance(said, Verdict) else GuardrailError
        fault = _Fault(f"The block by {name}", kind, name, watch)
        if isinstance(said, Verdict) and said.reason == mark:
            fault.mark, fault.among, fault.began = mark, frame, began
        self._all.append(fault)

    def of_code(self, watch: Watch, effect: RunCode, mark: str, began: int | None) -> None:
        """Ties go by the order of the calls. `began` is None if it may have left its place."""
        fault = _Fault(f"The failure of {name_in_script(effect)}", CodeError, mark)
        fan = watch.parent and watch.parent.part
        if isinstance(effect, RunTool) and not _can_take_failure(watch.agent, effect.tool):
            fault.ends = watch
        elif isinstance(effect, RunNode) and isinstance(fan, Fan) and fan.on_error == "stop":
            fault.ends = watch.parent
        if began is not None:
            fault.among, fault.began = fault.ends, began
        self._all.append(fault)

    def retried(self, error: RunError) -> None:
        for fault in self._all:
            if fault.is_cause_of(error):
                fault.ends = None

    def check_winner(self, watch: Watch, winner: RunError | None) -> None:
        """A machine has ended with `winner`."""
        own = next((f for f in self._all if f.among and winner and f.is_cause_of(winner)), None)
        for fault in (each for each in self._all if each.ends is watch):
            tie = own and own.among == fault.among and fault.began < own.began
            if winner is None or tie or _rank(fault.kind) < _rank(type(winner)):
                ending = f"{watch} ended with {describe(winner) if winner else 'no error'}"
                raise Broken(RESOLVER, f"{fault.what} should have won, and {ending}")

    def check_errors(self, result: RunResult[Any]) -> None:
        status, winner, errors = result.status, result.error, result.errors
        for fault in self._all:
            if not any(map(fault.is_cause_of, errors)):
                raise Broken(RESOLVER, f"{fault.what} is not in the result's errors.")
        if (status == "failed") != (winner is not None) or (winner and winner is not errors[0]):
            raise Broken(RESOLVER, f"A {status} run has the error {winner!r}, of {errors!r}.")
        for error in (each for each in errors if isinstance(each, GuardrailStop)):
            if winner is None or _rank(type(error)) < _rank(type(winner)):
                raise Broken(RESOLVER, f"{error!r} should have won over {winner or status!r}.")


def _rank(kind: type[RunError]) -> int:
    ranks = (at for at, each in enumerate(_ORDER) if issubclass(kind, each))
    return next(ranks, _ORDER.index(CodeError))


def _can_take_failure(agent: Agent[Any], tool: Tool) -> bool:
    events = (edge.event for edge in agent.compiled.edges)
    return tool.max_retries is not None or tool_event("failed", tool.name) in events
