"""What the checker explores: a machine's table, with every choice in it left open.

A flow has locations and moves. A move takes an edge of the compiled table, or makes one of the
choices that lead to an edge: what the model says, how a tool ends, what a `when` decides. A child
machine is one move, a `Child`, so that its flow is explored once however often it is used.

What the engine counts or remembers is a variable, which moves test and change. The table's own
counters come with its edges (`states/counters.py`), and the checker adds a few, such as the turns
left and the state in which an agent was left. An exploration tracks only some variables and lets
every test of the others pass. So it sees every run that can happen, and perhaps more.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from haltwise.budgets.config import BudgetConfig
from haltwise.budgets.ledger import NO_BUDGET
from haltwise.states.check.index import TableState
from haltwise.states.check.rules import Seen
from haltwise.states.check.trace import TraceStep
from haltwise.states.counters import REFUSED, Op, Var, evaluate, require
from haltwise.states.table import Edge

Env = frozenset[tuple[Var, Any]]
"""The values of the tracked variables. One that is left out is None."""

Location = tuple[Any, ...]
"""The name of the flow's method that gives the moves from there, and its arguments."""

FINISHED: Location = ("exit", "finished")
FAILED: Location = ("exit", "failed")
UNFINISHED: Location = ("exit", "unfinished")
"""The way out at any moment before the end, where a run may be stopped or left to wait."""
OUT_OF_TURNS: Location = ("exit", "out of turns")
"""The way out for a machine that needs a turn and has none left."""
EXITS = (FINISHED, FAILED, UNFINISHED, OUT_OF_TURNS)

TURNS_LEFT = Var("left", "turns")
CALLS_LEFT = Var("left", "tool calls")
EMPTY: Env = frozenset()

LINE = 100
"""The length of one printed line of a trace. Smaller lengths break ties between traces."""
LAST_RESORT = 50 * LINE
"""The length of a move that can happen but seldom tells the reader anything."""

ABRUPT = TraceStep("expires", "abruptly")
"""A machine ends while it waits for no model, tool or node, where a replay may not stop it."""
EXPIRES, REST = TraceStep("expires"), TraceStep("rest")
_CANCEL, _PROMPT = TraceStep("cancel"), TraceStep("prompt")


def take(var: Var) -> Op:
    """Spend one unit of a variable that counts down from a `Child`'s limit."""
    return Op(var, lambda left: left and left - 1 if left != 0 else REFUSED, True)


NO_TURNS = require(TURNS_LEFT, lambda left: left == 0)
_TURNS_REMAIN = require(TURNS_LEFT, lambda left: left != 0)


def apply(ops: Sequence[Op], env: Env, tracked: Container[Var]) -> Env | None:
    """The variables after a move, or None if they do not allow it."""
    if not (ops and tracked and (ops := [op for op in ops if op.var in tracked])):
        return env
    values = dict(env)
    changed = evaluate(ops, values.get)
    if isinstance(changed, Op):
        return None
    for var, value in changed.items():
        if values.get(var) is not value:
            return freeze(values | changed)
    return env


def outlasts_child(var: Var) -> bool:
    """Whether what a child does to a variable can matter to its parent."""
    return var.kind == "left" or var.lifetime in ("prompt", "thread")


def freeze(values: Mapping[Var, Any]) -> Env:
    return frozenset(item for item in values.items() if item[1] is not None)


def next_prompt(env: Env, first: Env) -> Env:
    """The record and the agents' states outlast a prompt. The thread's first began with `first`."""
    return first.union(_carried(env).items())


def _carried(env: Env) -> dict[Var, Any]:
    """What lasts for the thread, with each agent moved on to its state's `next_prompt`."""
    kept = ((var, value) for var, value in env if var.lifetime == "thread")
    return {var: (v[1], v[1]) if var.kind == "parked" else v for var, v in kept}


@dataclass(frozen=True, eq=False)
class Child:
    """A child machine, with the limits of this use of it.

    Attributes:
        label: Its part of the path. A `Map`'s items have None, and are numbered in a trace.
        within: Where its parent is meanwhile.
        is_tool: It shares the variables of its parent that last for a prompt.
    """

    flow: Flow
    label: str | None
    max_turns: int | None = None
    budget: BudgetConfig | None = None
    timeout: float | None = None
    within: tuple[TableState, ...] = ()
    is_tool: bool = False

    @cached_property
    def limits(self) -> dict[Var, int]:
        budget = self.budget or NO_BUDGET
        turns = (self.max_turns, self.flow.allowances.get(TURNS_LEFT), budget.turn_budget)
        limits = {
            TURNS_LEFT: min((each for each in turns if each is not None), default=None),
            CALLS_LEFT: budget.tool_call_budget,
        }
        return {var: limit for var, limit in limits.items() if limit is not None}

    @property
    def seconds(self) -> float | None:
        limits = (self.timeout, self.budget and self.budget.time_budget)
        return min((float(each) for each in limits if each), default=None)

    def enter(self, env: Env, tracked: Container[Var]) -> Env:
        if not tracked:
            return EMPTY
        values = {var: value for var, value in env if self._shares(var)}
        for var, limit in self.limits.items():
            if var in tracked:
                values[var] = min(limit, values.get(var, limit))
        return freeze(values)

    def leave(self, outer: Env, entered: Env, left: Env) -> Env:
        values = {var: value for var, value in outer if not self._remembers(var)}
        before = dict(entered)
        for var, value in left:
            if var.kind == "left" and var in values:
                values[var] -= before[var] - value
            elif var.lifetime == "prompt" and self.is_tool:
                values[var] = value
        return freeze(values | _carried(left))

    def _shares(self, var: Var) -> bool:
        of_prompt = var.lifetime == "prompt" and self.is_tool
        return var.kind in ("left", "key") or of_prompt or self._remembers(var)

    def _remembers(self, var: Var) -> bool:
        return self.flow.remembers and var.kind in ("parked", "active")


@dataclass(slots=True, eq=False)
class Move:
    """One way from a location to another, with what it tests, changes and shows.

    Attributes:
        length: What it adds to a trace. A search prefers the shortest.
        to: With a `child`, the way out that the child takes is added to it as a last argument.
        path: Where its steps happen, below the flow's own path.
        edge: The user's row that it takes.
        turn: The agent's name and the stage of the model step that it pays for.
        needs: The entry into a state that must have come before, for an agent to go on there.
        prompts: It begins the thread's next prompt.
        passes: The row that it passes over because that row's limit is spent.
    """

    to: Location
    length: int = 0
    ops: tuple[Op, ...] = ()
    steps: tuple[TraceStep, ...] = ()
    seen: tuple[Seen, ...] = ()
    path: tuple[str, ...] = ()
    child: Child | None = None
    edge: Edge | None = None
    turn: Any = None
    needs: Seen | None = None
    prompts: bool = False
    passes: Edge | None = None

    def prepend(
        self,
        ops: tuple[Op, ...] = (),
        steps: tuple[TraceStep, ...] = (),
        seen: tuple[Seen, ...] = (),
        length: int = 0,
    ) -> Move:
        """Put these ahead of its own, while it is being made."""
        self.ops, self.steps, self.seen = ops + self.ops, steps + self.steps, seen + self.seen
        self.length += length
        return self

    def require_entry(self, entry: Seen) -> Move:
        self.needs = entry
        return self

    def take_row(self, edge: Edge) -> Move:
        self.edge = edge
        return self

    def begin_prompt(self, cancelled: bool, length: int | None = None) -> Move:
        """Make it the start of the thread's next prompt."""
        self.steps = (_CANCEL, _PROMPT) if cancelled else (_PROMPT,)
        self.length, self.path, self.prompts = length or LINE * len(self.steps), (), True
        return self


@dataclass(eq=False)
class Flow:
    """A machine's locations and moves. The moves are made when they are first asked for, and kept.

    Attributes:
        allowances: The limits that the definition itself sets.
        remembers: It is, or has in it, a node that goes on from where its last visit ended.
    """

    name: str
    start: Location
    allowances: Mapping[Var, int] = field(default_factory=dict)
    remembers: bool = False
    _moves: dict[Location, list[Move]] = field(default_factory=dict, repr=False)

    def remember(self) -> None:
        self.remembers = True

    def moves(self, at: Location) -> list[Move]:
        found = self._moves.get(at)
        if found is None:
            ran_out = at[-1] == OUT_OF_TURNS and at[0] != "ended"
            made = self._after_child_ran_out(at) if ran_out else getattr(self, at[0])(*at[1:])
            found = self._moves[at] = list(made)
        return found

    def _after_child_ran_out(self, at: Location) -> Iterator[Move]:
        """A child ran out of turns. If this flow has some left, only the child has failed."""
        yield Move((*at[:-1], FAILED), ops=(_TURNS_REMAIN,))
        yield self.run_out(at).prepend((NO_TURNS,))

    def run_out(self, at: Location) -> Move:
        """A child has taken this flow's last turn, and needs another."""
        return Move(OUT_OF_TURNS)

    def behind(self, var: Var) -> Iterable[Var]:
        """The variables that a search will have to track as well, once it tracks this one."""
        return ()

    def exit(self, how: str) -> Iterator[Move]:
        return iter(())


def abruptly(to: Location) -> Move:
    """An input does not fit, an `input=` raises, or a limit is reached during guardrails."""
    return Move(to, LAST_RESORT, steps=(ABRUPT,))


def worded(edge: Edge) -> str:
    """Its row as the user wrote it, but with the agent that a handoff's function gives."""
    assert edge.row
    return repr(replace(edge.row, to=edge.handoff.agent) if edge.handoff else edge.row)


def stops(
    edge: Edge, failed: Location, *steps: TraceStep, path: tuple[str, ...] = ()
) -> Iterator[Move]:
    """The ways in which one of an edge's counters ends the run."""
    for op in edge.ops:
        if op.error:
            yield Move(failed, LAST_RESORT, (*allowing(edge), op.opposite()), steps, path=path)


def allowing(edge: Edge) -> tuple[Op, ...]:
    """The tests that no counter passes over an edge."""
    return tuple([op.test() for op in passing(edge)])


def passing(edge: Edge) -> list[Op]:
    """The counters that can pass over an edge. One that the edge itself resets cannot."""
    reset = {op.var for op in edge.ops if not op.counts}
    return [op for op in edge.ops if not (op.error or op.var in reset)]


def try_row(
    machine: str, edge: Edge, taken: Move, onward: Location, failed: Location
) -> Iterator[Move]:
    """One of the user's rows fires as `taken`, is passed over, or has its guard raise."""
    unspent, path = allowing(edge), taken.path
    guard = (TraceStep("when", edge.guard, True),) if edge.guard else ()
    steps = (*guard, TraceStep("row", machine, worded(edge)))
    seen = Seen("row", machine, (edge.number, edge.event))
    yield taken.take_row(edge).prepend(edge.ops, steps, (seen,))
    yield from stops(edge, failed, *guard, path=path)
    if edge.guard:
        yield Move(onward, 1, unspent, (TraceStep("when", edge.guard, False),), path=path)
        yield Move(failed, 2 * LINE, unspent, (TraceStep("when", edge.guard, "failed"),), path=path)
    for op in passing(edge):
        yield Move(onward, 0, (op.opposite(),), path=path, passes=edge)
