"""What a run keeps count of, and what its agents remember across handoffs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from haltwise.states.counters import Op, Var, evaluate
from haltwise.states.errors import CheckpointError
from haltwise.states.names import suggest
from haltwise.states.plan import Plan, Stage


class Counts:
    """The values of a table's variables in one run. No handoff or resume resets any.

    Args:
        outer: Those of the agent that uses this one as a tool.
    """

    def __init__(self, outer: Counts | None = None) -> None:
        self._own: dict[Var, Any] = {}
        self._of_prompt: dict[Var, Any] = outer._of_prompt if outer else self._own

    def _home(self, var: Var) -> dict[Var, Any]:
        return self._of_prompt if var.lifetime == "prompt" else self._own

    def _read(self, var: Var) -> Any:
        return self._home(var).get(var)

    def refusing(self, ops: Sequence[Op]) -> Op | None:
        """The first of `ops` that would refuse."""
        found = evaluate(ops, self._read)
        return found if isinstance(found, Op) else None

    def apply(self, ops: Sequence[Op]) -> None:
        changed = evaluate(ops, self._read)
        assert not isinstance(changed, Op)
        for var, value in changed.items():
            self._home(var)[var] = value

    def give_back(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self._home(op.var)[op.var] -= op.counts


class Memory:
    """What the agents of one run share: their counts, and the state that each is in.

    Args:
        carried: The states that the thread's last prompt left them in.
        started: The agent that `start_in` has put in its state, which `next_prompt` leaves there.

    Attributes:
        seen: For each agent that has begun, the input guardrails that have seen the prompt.
    """

    _due: frozenset[str] = frozenset()
    _arrived: Sequence[str] = ()

    def __init__(
        self,
        carried: Mapping[str, str | None],
        outer: Memory | None = None,
        started: str | None = None,
    ) -> None:
        self._carried, self._started = carried, started
        self._stages: dict[str, Stage] = {}
        self.counts: Counts = Counts(outer.counts if outer else None)
        self.seen: dict[str, list[str]] = {}

    def arrive(self, plan: Plan, waits: Callable[[Plan, Stage], object]) -> Stage:
        """Where an agent starts or goes on. `next_prompt` moves it first, unless that `waits`."""
        name = plan.agent.name
        if name not in self._stages:
            self._stages[name] = left_in(plan, self._carried.get(name))
            if name in self._carried and self._stages[name].next_prompt and name != self._started:
                self._due |= {name}
        stage = self._stages[name]
        if name in self._due and not waits(plan, stage):
            self._due -= {name}
            stage = self._stages[name] = plan.at_next_prompt(stage)
        return stage

    def note_seen(self, agent: str, guardrails: list[str]) -> None:
        self.seen[agent] = guardrails

    def first_arrival(self, agent: str) -> bool:
        """True once for each agent."""
        first = agent not in self._arrived
        self._arrived = [*self._arrived, agent] if first else self._arrived
        return first

    def moved(self, agent: str, stage: Stage) -> None:
        self._stages[agent] = stage

    def is_due(self, agent: str) -> bool:
        """Whether `next_prompt` has yet to move it."""
        return agent in self._due

    def caught_up(self, agent: str) -> None:
        self._due -= {agent}

    def states(self) -> dict[str, str | None]:
        return {**self._carried, **{name: stage.name for name, stage in self._stages.items()}}


def left_in(plan: Plan, state: str | None) -> Stage:
    if state is not None and state not in plan.stages:
        known = suggest(state, filter(None, plan.stages))
        raise CheckpointError(
            f"The thread left {plan.agent.name!r} in the state {state!r}, which is gone. {known} "
            "Resume it with the definition that it began with, or end its prompt with "
            'store.abandon. A new prompt can say where it goes on with start_in="state".'
        )
    return plan.first if state is None else plan.stages[state]
