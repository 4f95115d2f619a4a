"""The flows of graphs, `Parallel` and `Map`, and the one place where flows are made."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from operator import eq

from haltwise.states.agent import Agent
from haltwise.states.check.agents import OPEN, AgentFlow
from haltwise.states.check.flow import (
    EXPIRES,
    FAILED,
    FINISHED,
    LAST_RESORT,
    LINE,
    OUT_OF_TURNS,
    REST,
    UNFINISHED,
    Child,
    Flow,
    Location,
    Move,
    abruptly,
    try_row,
)
from haltwise.states.check.index import TableState
from haltwise.states.check.record import RecordOps
from haltwise.states.check.rules import Seen
from haltwise.states.check.swarms import SwarmFlow
from haltwise.states.check.trace import TraceStep
from haltwise.states.counters import STEPS, Op, Var, put, require, use
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph
from haltwise.states.nodes import Fan, Map, Node
from haltwise.states.swarm import Swarm

MAKES_ROOM = TraceStep("waits", "a branch that waits for a human")


class Flows:
    """The flows of one check: one for each definition, and for each place where one remembers."""

    def __init__(self, record: RecordOps) -> None:
        self._record = record
        self._made: dict[int, Flow] = {}

    def of(self, target: object) -> Flow:
        if id(target) not in self._made:
            self._made[id(target)] = self.make(target, root=False)
        return self._made[id(target)]

    def make(self, target: object, *, root: bool) -> Flow:
        if isinstance(target, Agent):
            return AgentFlow(target, self.of, self._record, root)
        if isinstance(target, Swarm):
            return SwarmFlow(target, self.of, self._record, root)
        if isinstance(target, Graph):
            return GraphFlow(target, self, root)
        if isinstance(target, Fan):
            return (MapFlow if isinstance(target, Map) else ParallelFlow)(target, self)
        assert isinstance(target, Node)
        return LeafFlow(target)

    def child(self, label: str | None, node: Node, *within: TableState) -> Child:
        if node.remembering():
            flow = self.make(node.target, root=False)
            flow.remember()
        else:
            flow = self.of(node.target if isinstance(node.target, Definition | Fan) else node)
        return Child(flow, label, node.max_turns, node.budget, node.timeout, within)


def _expiry(child: Child, to: Location) -> Iterator[Move]:
    """A node's own limits can stop it at any point, and then it has failed."""
    if child.timeout or child.budget:
        yield Move(to, LAST_RESORT, steps=(EXPIRES,), path=(child.label or "",))


class LeafFlow(Flow):
    """The flow of a function, or of a question for a human."""

    def __init__(self, node: Node) -> None:
        super().__init__("", ("opening",))
        self.code = node if node.function else None

    def opening(self) -> Iterator[Move]:
        for to, status in ((FINISHED, "ok"), (FAILED, "failed")):
            yield Move(to, LINE, steps=(TraceStep("node", "", status),), seen=self._seen(status))
        yield Move(UNFINISHED, steps=(REST,), seen=self._seen("unknown"))

    def _seen(self, status: str) -> tuple[Seen, ...]:
        return (Seen("start", self.code, ()), Seen("end", self.code, status)) if self.code else ()


class GraphFlow(Flow):
    """The flow of a graph, which calls the flow of each node that it visits."""

    def __init__(self, graph: Graph, flows: Flows, root: bool) -> None:
        self.graph, self.rows, self.root = graph, graph.compiled.rows, root
        self.children = {
            name: flows.child(name, node, (graph.name, name)) for name, node in graph.steps.items()
        }
        allowances = {STEPS: graph.max_steps} if graph.max_steps else {}
        super().__init__(graph.name, ("opening",), allowances)

    def opening(self) -> Iterator[Move]:
        (edge,) = self.rows["guardrail_in"]["passed"]
        yield Move(("visit", edge.to), ops=edge.ops)
        yield abruptly(self._end(UNFINISHED))

    def visit(self, name: str) -> Iterator[Move]:
        yield Move(
            ("back", name), seen=(Seen("enter", self.name, name),), child=self.children[name]
        )
        if self.graph.steps[name].mapper:
            yield abruptly(self._end(FAILED))

    def back(self, name: str, how: Location) -> Iterator[Move]:
        if how == UNFINISHED:
            yield Move(self._end(UNFINISHED))
            yield from _expiry(self.children[name], ("back", name, FAILED))
        else:
            yield Move(("fire", name, "ok" if how == FINISHED else "error", 0))

    def fire(self, name: str, event: str, at: int) -> Iterator[Move]:
        edges, failed = self.rows[name].get(event, []), self._end(FAILED)
        if at == len(edges):
            yield Move(failed)
            return
        edge = edges[at]
        taken = Move((edge.to,) if edge.to == "guardrail_out" else ("visit", edge.to))
        yield from try_row(self.name, edge, taken, ("fire", name, event, at + 1), failed)

    def guardrail_out(self) -> Iterator[Move]:
        yield Move(self._end(FINISHED))
        yield abruptly(self._end(UNFINISHED))

    def run_out(self, at: Location) -> Move:
        return Move(self._end(OUT_OF_TURNS))

    def _end(self, how: Location) -> Location:
        return ("ended", how) if self.root else how

    def ended(self, how: Location) -> Iterator[Move]:
        yield Move(how)
        # Any other ending may leave a call in doubt, so that a trace does not replay.
        length = None if how == FINISHED else LAST_RESORT
        yield Move(self.start).begin_prompt(how == UNFINISHED, length)


class FanFlow(Flow):
    """The flow of a fan. Its branches run one after another, each to its end or to any point.

    That stands for every interleaving. Branches share only counts, whose order does not matter,
    and a rule is broken by one branch's act after whatever the others have done by then.
    A location's `whole` says that every branch so far has ended.
    """

    def __init__(self, fan: Fan, flows: Flows) -> None:
        super().__init__("", ("opening",))
        self.fan, self.width = fan, fan.width
        self.children = [
            flows.child(None if isinstance(fan, Map) else name, node)
            for name, node in fan.nodes.items()
        ]
        slots = fan.max_concurrency
        self._free = (use(OPEN, slots).test(),) if slots < self.width else ()
        self._occupy = (use(OPEN, slots),) if slots < self.width else ()

    def opening(self) -> Iterator[Move]:
        yield Move(("branch", 0, True))

    def _between(self, at: int, whole: bool) -> Iterator[Move]:
        """What else may happen before the next branch."""
        # Branches that wait for a human give up their places, unless there is only one place.
        if self._occupy and self.fan.max_concurrency > 1 and not whole:
            yield Move(("branch", at, whole), LAST_RESORT, (put(OPEN, None),), (MAKES_ROOM,))
        if any(node.mapper for node in self.fan.nodes.values()):
            yield abruptly(FAILED)

    def _run(self, at: int, following: int, whole: bool, *ops: Op) -> Move:
        return Move(
            ("back", at, following, whole), ops=(*self._free, *ops), child=self.children[at]
        )

    def back(self, at: int, following: int, whole: bool, how: Location) -> Iterator[Move]:
        if how == UNFINISHED:
            yield Move(UNFINISHED)
            waits = TraceStep("waits", self.children[at].label or "the item")
            yield Move(("branch", following, False), LINE, self._occupy, (waits,))
            yield from _expiry(self.children[at], ("back", at, following, whole, FAILED))
        elif how == FAILED and self.fan.on_error == "stop":
            yield Move(FAILED)
        else:
            yield Move(("branch", following, whole))


class MapFlow(FanFlow):
    """The flow of a `Map`. Its items are alike, so the one that acts last can be put last."""

    def opening(self) -> Iterator[Move]:
        yield from super().opening()
        yield Move(FAILED, LAST_RESORT, steps=(EXPIRES,))  # Its input may not fit.

    def branch(self, _: int, whole: bool) -> Iterator[Move]:
        yield self._run(0, 0, whole, use(Var("items", self), self.width))
        yield Move(FINISHED if whole else UNFINISHED)
        yield from self._between(0, whole)


class ParallelFlow(FanFlow):
    """The flow of a `Parallel`. One branch may be held back until the others have acted."""

    def branch(self, at: int, whole: bool) -> Iterator[Move]:
        if not whole:
            yield Move(("late",), 1)
        if at >= self.width:
            yield Move(FINISHED if whole else UNFINISHED)
            return
        yield self._run(at, at + 1, whole)
        yield from self._between(at, whole)
        yield Move(("branch", at + 1, False), 0, self._occupy)
        yield Move(("branch", at + 1, False), 1, (*self._occupy, put(Var("late", self), at)))

    def late(self) -> Iterator[Move]:
        for at, child in enumerate(self.children):
            held = require(Var("late", self), partial(eq, at))
            yield Move(("last", at), ops=(held,), child=child)

    def last(self, at: int, how: Location) -> Iterator[Move]:
        yield Move(FAILED if how == FAILED and self.fan.on_error == "stop" else UNFINISHED)
        if how == UNFINISHED:
            yield from _expiry(self.children[at], ("last", at, FAILED))
