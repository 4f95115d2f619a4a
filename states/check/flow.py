"""What the checker explores: a machine's table, with every choice in it left open.

A flow has locations and moves. A move takes an edge of the compiled table, or makes one of the
choices that lead to an edge: what the model says, how a tool ends, what a `when` decides. A child
machine is one move, a `Call`, so that its flow is explored once however often it is used.

What the engine counts or remembers (a row's firings, the turns left, the state in which an agent
was left) is a variable, which moves test and change. An exploration tracks only some variables and
lets every test of the others pass. So it sees every run that can happen, and perhaps more.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from haltwise.budgets.config import BudgetConfig
from haltwise.states.check.catalog import Place
from haltwise.states.check.rules import Seen
from haltwise.states.check.trace import Step
from haltwise.states.table import Edge, Table

Var = tuple[str, Hashable]
Env = frozenset[tuple[Var, Any]]
"""The values of the tracked variables. One that is left out is None."""

Location = tuple[Any, ...]
"""The name of the flow's method that gives the moves from there, and its arguments."""

FINISHED: Location = ("exit", "finished")
FAILED: Location = ("exit", "failed")
CUT: Location = ("exit", "cut")
"""Any moment at which it is still under way."""
STARVED: Location = ("exit", "starved")
"""It needs a turn, and has none left."""
EXITS = (FINISHED, FAILED, CUT, STARVED)

TURNS: Var = ("left", "turns")
CALLS: Var = ("left", "tool calls")
EMPTY: Env = frozenset()
REFUSED: Any = object()

STEP = 100
"""The length of one printed step. Smaller amounts choose among traces that are equally long."""
FAR_FETCHED = 50 * STEP
"""For what can happen but seldom tells the reader anything, so that it is a last resort."""


class Op(NamedTuple):
    """`change` gives the variable's next value, or `REFUSED`.

    Attributes:
        counts: It spends one unit of the variable.
        cap: How often it can do so in one run of the flow, if nothing ever resets the count.
    """

    var: Var
    change: Callable[[Any], Any]
    counts: bool = False
    cap: int | None = None


def use(var: Var, limit: int, cap: int | None = None) -> Op:
    return Op(var, lambda n: (n or 0) + 1 if (n or 0) < limit else REFUSED, True, cap)


def take(var: Var) -> Op:
    """For a variable that counts down from a `Call`'s limit."""
    return Op(var, lambda left: left and left - 1 if left != 0 else REFUSED, True)


def require(var: Var, holds: Callable[[Any], bool]) -> Op:
    return Op(var, lambda value: value if holds(value) else REFUSED)


def room(var: Var, limit: int) -> Op:
    return require(var, lambda n: (n or 0) < limit)


def spent(var: Var, limit: int) -> Op:
    return require(var, lambda n: (n or 0) >= limit)


def put(var: Var, value: Any) -> Op:
    return Op(var, lambda _: value)


NO_TURNS = require(TURNS, lambda left: left == 0)


def apply(ops: Sequence[Op], env: Env, tracked: Container[Var]) -> Env | None:
    """The variables after a move, or None if they do not allow it."""
    values = None
    for op in ops:
        if op.var in tracked:
            values = dict(env) if values is None else values
            values[op.var] = op.change(values.get(op.var))
            if values[op.var] is REFUSED:
                return None
    return env if values is None else freeze(values)


def freeze(values: Mapping[Var, Any]) -> Env:
    return frozenset(item for item in values.items() if item[1] is not None)


def next_prompt(env: Env, first: Env) -> Env:
    """Only the agents' states outlast a prompt. `first` is what the thread's first began with."""
    return first | {(var, (value[1], value[1])) for var, value in env if var[0] == "parked"}


@dataclass(frozen=True, eq=False)
class Call:
    """A child machine, with the limits of this use of it.

    Attributes:
        label: Its part of the path. A `Map`'s items have None, and are numbered in a trace.
        within: Where its parent is meanwhile.
        is_tool: It shares its parent's count of each tool's starts.
    """

    flow: Flow
    label: str | None
    max_turns: int | None = None
    budget: BudgetConfig | None = None
    timeout: float | None = None
    within: tuple[Place, ...] = ()
    is_tool: bool = False

    @cached_property
    def limits(self) -> dict[Var, int]:
        budget = self.budget or BudgetConfig()
        turns = (self.max_turns, self.flow.allowances.get(TURNS), budget.turn_budget)
        limits = {
            TURNS: min((each for each in turns if each is not None), default=None),
            CALLS: budget.tool_call_budget,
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
        values, before = dict(outer), dict(entered)
        for var, value in left:
            if var[0] == "left" and var in values:
                values[var] -= before[var] - value
            elif var[0] == "starts" and self.is_tool:
                values[var] = value
        return freeze(values)

    def _shares(self, var: Var) -> bool:
        return var[0] == "left" or (var[0] == "starts" and self.is_tool)


@dataclass(slots=True, eq=False)
class Move:
    """
    Attributes:
        to: With a `call`, the way out that the child takes is added to it as a last argument.
        path: Where its steps happen, below the flow's own path.
        edge: The user's row that it takes.
        turn: The seat and stage of the model step that it pays for.
        needs: It goes on in a state that an agent was left in, so that has been entered before.
        prompts: It begins the thread's next prompt.
        passes: The row that it passes over because that row's limit is spent.
    """

    to: Location
    length: int = 0
    ops: tuple[Op, ...] = ()
    steps: tuple[Step, ...] = ()
    seen: tuple[Seen, ...] = ()
    path: tuple[str, ...] = ()
    call: Call | None = None
    edge: Edge | None = None
    turn: Any = None
    needs: Seen | None = None
    prompts: bool = False
    passes: Edge | None = None


@dataclass(eq=False)
class Flow:
    """Moves are made when they are first asked for, and kept.

    Attributes:
        allowances: The limits that the definition itself sets.
    """

    name: str
    start: Location
    allowances: Mapping[Var, int] = field(default_factory=dict)
    _moves: dict[Location, list[Move]] = field(default_factory=dict, repr=False)

    def moves(self, at: Location) -> list[Move]:
        found = self._moves.get(at)
        if found is None:
            starved = at[-1] == STARVED and at[0] != "ended"
            made = self._after_starved(at) if starved else getattr(self, at[0])(*at[1:])
            found = self._moves[at] = list(made)
        return found

    def _after_starved(self, at: Location) -> Iterator[Move]:
        """A limit can be handled only outside the scope that owns it."""
        yield Move((*at[:-1], FAILED), ops=(require(TURNS, lambda left: left != 0),))
        move = self.starve(at)
        move.ops = (NO_TURNS,)
        yield move

    def starve(self, at: Location) -> Move:
        """A child has taken this flow's last turn, and needs another."""
        return Move(STARVED)

    def exit(self, how: str) -> Iterator[Move]:
        return iter(())


def index(table: Table) -> dict[tuple[str, str], list[Edge]]:
    """The edges from each state on each event, in the order in which the engine tries them."""
    edges: dict[tuple[str, str], list[Edge]] = {}
    for edge in table.edges:
        edges.setdefault((edge.source, edge.event), []).append(edge)
    return edges


def worded(edge: Edge) -> str:
    """Its row as the user wrote it, but with the agent that a handoff's function gives."""
    assert edge.row
    return repr(replace(edge.row, to=edge.handoff.agent) if edge.handoff else edge.row)


def try_row(
    machine: str, edge: Edge, taken: Move, onward: Location, failed: Location
) -> Iterator[Move]:
    """One of the user's rows fires as `taken`, is passed over, or has its guard raise."""
    assert edge.row
    var, limit, path = ("firings", (machine, edge.number)), edge.limit, taken.path
    unspent = (room(var, limit),) if limit else ()
    taken.edge = edge
    taken.steps = (Step("row", machine, worded(edge)), *taken.steps)
    taken.seen = (Seen("row", machine, (edge.number, edge.event)), *taken.seen)
    if limit:
        taken.ops = (use(var, limit, cap=limit), *taken.ops)
    if edge.guard:
        taken.steps = (Step("when", edge.guard, True), *taken.steps)
    yield taken
    if edge.guard:
        yield Move(onward, 1, unspent, (Step("when", edge.guard, False),), path=path)
        yield Move(failed, 2 * STEP, unspent, (Step("when", edge.guard, "failed"),), path=path)
    if limit:
        yield Move(onward, 0, (spent(var, limit),), path=path, passes=edge)
