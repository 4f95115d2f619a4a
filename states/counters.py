"""What a table counts, as data that the engine and the checker both evaluate.

A limit is a variable, and operations that test and change it. The operations stand on a table's
edges and on each tool's admission. The engine applies them to the values of one run. The checker
applies the same ones to every value that a variable can have.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NamedTuple

from haltwise.budgets.errors import BudgetExceeded, LimitError, MaxHandoffsExceeded

REFUSED: Any = object()


class Var(NamedTuple):
    """A variable. Its value is None at the start of its lifetime.

    Attributes:
        lifetime: "visit" ends when one of the agent's rows is taken. "run" is one run of a graph,
            a swarm, or an agent with its handoffs. "prompt" also covers the agents that it uses
            as tools. "thread" is only for policies, as the record of calls keeps their values.
    """

    kind: str
    owner: Hashable = None
    lifetime: Literal["visit", "run", "prompt", "thread"] = "run"


class Op(NamedTuple):
    """One operation on a variable. `change` gives its next value, or `REFUSED`.

    Attributes:
        counts: It spends one unit of the variable.
        cap: How often it can do so in one run, if nothing ever resets the count.
        error: What stops the run when it refuses. With none, its edge is passed over.
        limit: How many units the variable has in each of its lifetimes.
    """

    var: Var
    change: Callable[[Any], Any]
    counts: bool = False
    cap: int | None = None
    error: Callable[[], LimitError] | None = None
    limit: float = math.inf

    def opposite(self) -> Op:
        """The test that this operation would refuse."""
        return require(self.var, lambda value: self.change(value) is REFUSED)

    def test(self) -> Op:
        """The test that it would not."""
        return require(self.var, lambda value: self.change(value) is not REFUSED)


def evaluate(ops: Iterable[Op], read: Callable[[Var], Any]) -> dict[Var, Any] | Op:
    """The values that `ops` change, in order, or the first of them that refuses."""
    changed: dict[Var, Any] = {}
    for op in ops:
        value = op.change(changed[op.var] if op.var in changed else read(op.var))
        if value is REFUSED:
            return op
        changed[op.var] = value
    return changed


def use(
    var: Var, limit: int, cap: int | None = None, error: Callable[[], LimitError] | None = None
) -> Op:
    return Op(var, lambda n: (n or 0) + 1 if (n or 0) < limit else REFUSED, True, cap, error, limit)


def require(var: Var, holds: Callable[[Any], bool]) -> Op:
    return Op(var, lambda value: value if holds(value) else REFUSED)


def put(var: Var, value: Any) -> Op:
    return Op(var, lambda _: value)


def shared_limit(each_ops: Iterable[Iterable[Op]]) -> float:
    """The lowest limit, for one run, that every one of these edges' ops counts against."""
    spent = [
        {(op.var, op.limit) for op in ops if op.counts and op.var.lifetime != "visit"}
        for ops in each_ops
    ]
    return min((limit for _, limit in set.intersection(*spent)), default=math.inf)


def for_one_prompt(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    """The engine starts a table's counters again with each prompt, so the checker must too."""
    for op in ops:
        if op.var.lifetime == "thread":
            raise NotImplementedError(f"The counter {op.var.kind!r} cannot outlast a prompt.")
    return ops


# The limits. `run_table.py` puts them on edges.


def row_limit(table: str, number: int, limit: int | None) -> tuple[Op, ...]:
    return (use(Var("firings", (table, number)), limit, cap=limit),) if limit else ()


def state_turn(agent: str, max_turns: int | None) -> tuple[Op, ...]:
    """When it refuses, the state is `EXHAUSTED`."""
    return (use(Var("turns", agent, "visit"), max_turns),) if max_turns else ()


STEPS = Var("steps")
HANDOFFS = Var("handoffs")


def graph_step(graph: str, max_steps: int | None) -> tuple[Op, ...]:
    def error() -> LimitError:
        message = f"The graph {graph} needs more than max_steps={max_steps} node visits."
        return BudgetExceeded(message, budget="max_steps")

    return (use(STEPS, max_steps, error=error),) if max_steps else ()


def swarm_handoff(swarm: str, limit: int) -> tuple[Op, ...]:
    def error() -> LimitError:
        return MaxHandoffsExceeded(f"The swarm {swarm} needs more than max_handoffs={limit}.")

    return (use(HANDOFFS, limit, cap=limit, error=error),)


class Admission(NamedTuple):
    """When a tool may start, and what its starts and failures count.

    Attributes:
        needs: Tests that must pass for it to be offered or dispatched.
        survives_failure: The run goes on after a failure that no row takes.
    """

    needs: tuple[Op, ...]
    on_start: tuple[Op, ...]
    on_failure: tuple[Op, ...]
    survives_failure: bool = False

    @property
    def most_starts(self) -> float:
        """For one prompt. A count with a shorter lifetime can start again, and so sets no limit."""
        lasting = (op for op in self.on_start if op.var.lifetime == "prompt")
        return min((op.limit for op in lasting), default=math.inf)


def admission(tool: Any) -> Admission:
    needs: list[Op] = []
    on_start = on_failure = tuple[Op, ...]()
    if tool.max_calls:
        on_start = (use(Var("starts", tool, "prompt"), tool.max_calls),)
        needs.append(on_start[0].test())
    if tool.max_retries is not None:
        failures, most = Var("failures", tool, "prompt"), tool.max_retries + 1
        on_failure = (Op(failures, lambda n: min((n or 0) + 1, most)),)
        needs.append(use(failures, most).test())
    return Admission(tuple(needs), on_start, on_failure, tool.max_retries is not None)
