"""Graphs: tables whose states run child machines."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from haltwise.budgets.config import require_count
from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import checks_keywords
from haltwise.states.definition import Definition
from haltwise.states.guardrail import Guardrails, GuardrailSides
from haltwise.states.names import as_tuple, require_name, suggest
from haltwise.states.nodes import Node, NodeLike, Remembering, remembering_in
from haltwise.states.row import DONE, ERROR, OK, Row, require_each_can_fire
from haltwise.states.run_table import RESERVED, graph_table
from haltwise.states.table import Table


@checks_keywords
@dataclass(frozen=True, eq=False, repr=False)
class Graph(Definition):
    """A workflow of nodes joined by `OK` and `ERROR` rows. The first node is the entry.

    An `OK` row gives the next node this one's output. An `ERROR` row gives it this one's input.

    Attributes:
        max_steps: Node visits in all. With it, a cycle needs no `limit`.
    """

    name: str
    _: KW_ONLY
    nodes: Mapping[str, NodeLike]
    table: Sequence[Row]
    max_steps: int | None = None
    input_guardrails: Guardrails = ()
    output_guardrails: Guardrails = ()

    steps: Mapping[str, Node] = field(init=False)
    """`nodes`, each as a `Node`."""
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        require_name("A graph", self.name)
        require_count("max_steps", self.max_steps)
        if not isinstance(self.nodes, Mapping) or not self.nodes:
            raise self._refuse("nodes must be a dict of names and nodes, with at least one.")
        for name in self.nodes:
            require_name("A node", name)
            if name in RESERVED:
                problem = f"{name!r} is one of the machine's own states. Rename the node."
                raise self._refuse(problem).at("nodes", name)
        steps = {name: Node.of(node) for name, node in self.nodes.items()}
        vars(self).update(
            nodes=dict(self.nodes),
            table=as_tuple("table", self.table, Row),
            guardrails=GuardrailSides.of(self),
            steps=steps,
            depth=max(node.depth for node in steps.values()),
        )
        for number, row in enumerate(self.table):
            try:
                self._check_row(row)
            except UsageError as error:
                raise error.at("table", number) from None
        self._check_paths()
        require_each_can_fire(f"Graph {self.name!r}", ((row, row.on) for row in self.table))

    @cached_property
    def compiled(self) -> Table:
        return graph_table(self.name, list(self.steps), self.table, self.max_steps)

    @property
    def input_type(self) -> Any:
        return next(iter(self.steps.values())).input_type

    @cached_property
    def remembering(self) -> Remembering:
        """The agents and swarms that remember, by their paths below this graph."""
        return remembering_in(self.steps)

    def parts(self) -> list[Definition]:
        return [part for node in self.steps.values() for part in node.definitions()]

    def _refuse(self, problem: str) -> UsageError:
        return UsageError(f"Graph {self.name!r}: {problem}")

    def _check_row(self, row: Row) -> None:
        if row.on not in (OK, ERROR):
            raise self._refuse(f"{row!r}: a graph's events are OK and ERROR.")
        for name in (row.source, row.to):
            if name is not DONE and not (isinstance(name, str) and name in self.steps):
                raise self._refuse(f"{row!r}: {name!r} is not a node. {suggest(name, self.steps)}")
        if row.delay and row.to is DONE:
            raise self._refuse(f"{row!r}: there is no next node to delay.")

    def _check_paths(self) -> None:
        entry = next(iter(self.steps))
        links = [(row.source, "done" if row.to is DONE else str(row.to)) for row in self.table]
        came_from = _search(entry, links)
        finishing = _search("done", ((to, source) for source, to in links))
        for name in self.steps:
            if name not in came_from:
                raise self._refuse(
                    f"no path leads from the entry {entry!r} to {name!r}; its rows reach only "
                    f"{', '.join(came_from)}. Add a row to it, or remove it."
                ).at("nodes", name)
        for name in reversed(came_from):
            if name not in finishing:
                path = [name]
                while (before := came_from[path[-1]]) is not None:
                    path.append(before)
                raise self._refuse(
                    f"after {' -> '.join(reversed(path))} there is no way to DONE. "
                    f"Add a row such as Row({name!r}, OK, DONE)."
                ).at("nodes", name)
        if self.max_steps is None:
            unlimited: TopologicalSorter[str] = TopologicalSorter()
            for row, (source, to) in zip(self.table, links, strict=True):
                if row.limit is None:
                    unlimited.add(to, source)
            try:
                unlimited.prepare()
            except CycleError as cycle:
                raise self._refuse(
                    f"the cycle {' -> '.join(cycle.args[1])} could run for ever. "
                    "Give one of its rows a limit, or the graph max_steps."
                ) from None


def _search(start: str, links: Iterable[tuple[str, str]]) -> dict[str, str | None]:
    """Everything reachable from `start`, nearest first, with the step that led to it."""
    onward: dict[str, list[str]] = {}
    for source, to in links:
        onward.setdefault(source, []).append(to)
    came_from: dict[str, str | None] = {start: None}
    queue = [start]
    for source in queue:
        for to in onward.get(source, ()):
            if to not in came_from:
                came_from[to] = source
                queue.append(to)
    return came_from
