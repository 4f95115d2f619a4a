"""The tools, nodes, rows and states of a definition, as rules name them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from types import MethodType
from typing import Any

from haltwise.budgets.errors import UsageError
from haltwise.states.agent import Agent
from haltwise.states.callback import name_of
from haltwise.states.contents import all_agents, own_nodes
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph
from haltwise.states.names import suggest
from haltwise.states.nodes import Node
from haltwise.states.policy.catalog import Catalog, Member, layers_of
from haltwise.states.policy.sources import ToolRef
from haltwise.states.row import Row
from haltwise.states.run_table import RESERVED, parse_event
from haltwise.states.table import Edge
from haltwise.states.tool import Tool, ToolLike, tool_name
from haltwise.states.walk import walk

Named = ToolLike | Definition | str
"""How a rule names code: as a function, a tool, the agent behind a tool, or by a name."""

Code = Tool | Node
"""What a rule is about: a tool, or a node that is a function."""

TableState = tuple[str, str]
"""A machine's name, and a state of its compiled table."""

RowKey = tuple[str, tuple[int | None, str]]
"""A machine's name, and a row's number and event."""


def name_in_rule(given: Any) -> str:
    """A node goes by the name of its function."""
    given = given.target if isinstance(given, Node) else given
    return given.name if isinstance(given, Definition) else tool_name(given)


def function_of(given: Any) -> Any:
    """The function that the user wrote, or the agent behind `as_tool`."""
    return layers_of(given)[-1]


def returns_nothing(code: Code) -> bool:
    return code.returns in (None, type(None))


def in_play(target: Definition) -> list[Definition]:
    """It and all that it leads to, but for judges and summarisers, which only reply."""
    return list(walk([target], lambda each: each.parts()))


def codes_of(uses: Iterable[Member]) -> frozenset[Code]:
    return frozenset(use.code for use in uses)


class Index:
    """A look-up of the names in rules. It refuses an unknown one, whose rule would always hold.

    Attributes:
        uses: Each tool as each agent has it, and each node that is a function.
        starts_afresh: The thread's next prompt goes on from nothing that this one did.
    """

    def __init__(self, target: Definition) -> None:
        self.target, self.catalog, self.agents = target, Catalog.of(target), all_agents(target)
        self.uses, self.tools = self.catalog.members, self.catalog.tools
        self.uses_of = self.catalog.uses_of
        self.nodes = [named for each in target.reach for named in own_nodes(each)]
        self.starts_afresh = isinstance(target, Graph) and not target.remembering

    def family(self, source: ToolRef, agent: Any) -> frozenset[Code]:
        """Those whose calls the engine reads, where a policy of `agent` names this source."""
        return codes_of(self.catalog.family(source, agent).members)

    def counted_by(self, use: Member) -> frozenset[Code]:
        """Those whose calls the engine counts against a tool's keys and totals."""
        return self.family(use.tool, None) if use.tool else codes_of([use])

    def covered_by(self, given: Named) -> frozenset[Code]:
        """Every tool and node that is made from the function."""
        found = [] if isinstance(given, str) else self._made_from(given)
        found = found or self._named(name_in_rule(given))
        labels = {use.label for use in found if use.tool}
        for use in self.catalog.named(*(name for _, name in labels)):
            if use.label in labels and use not in found:  # Events could not tell the two apart.
                raise UsageError(
                    f"two agents are named {use.agent.name!r}, with different functions as "
                    f"{use.name}. Rename one."
                )
        return codes_of(found)

    def covered_by_each(self, a: Named, b: Named) -> tuple[frozenset[Code], frozenset[Code]]:
        """A rule between two tools of one function tells them apart by name."""
        first, second = self.covered_by(a), self.covered_by(b)
        if first == second:
            as_a = frozenset(code for code in first if name_in_rule(code) == name_in_rule(a))
            as_b = frozenset(code for code in first if name_in_rule(code) == name_in_rule(b))
            if as_a and as_b and as_a != as_b:
                return as_a, as_b
        return first, second

    def _made_from(self, given: Any) -> list[Member]:
        """A decorated function stands for the function that it wraps."""
        return self.catalog.made_from(next(filter(_is_undecorated, layers_of(given)), given))

    def _named(self, name: str) -> list[Member]:
        """Those made from the one function that has this name, or whose tool or node has it."""
        functions = {use: function_of(use.code) for use in self.uses}
        fits = {use: fn for use, fn in functions.items() if name_in_rule(fn) == name}
        fits = {use: use.code for use in self.uses if name_in_rule(use.code) == name} | fits
        fits = fits or {use: use.code for use in self.uses if use.name == name}
        if not fits:
            known = dict.fromkeys(name_in_rule(use.code) for use in self.uses)
            raise UsageError(f"{self.target!r} has no tool {name!r}. {suggest(name, known)}")
        for meant in fits.values():
            found = self._made_from(meant)
            if not (others := [use for use in fits if use not in found]):
                return found
        raise UsageError(
            f"{name!r} fits two functions, that of {others[0]} and that of {[*fits][-1]}. "
            "Give the rule the function itself, or rename one."
        )

    def rows(self, codes: frozenset[Code]) -> list[tuple[RowKey, Row]]:
        """The rows that take a result of one of `codes`."""
        return [(key, row) for key, row, code in self._rows if code in codes]

    def guarded_rows(self, codes: frozenset[Code], when: Callable[..., Any]) -> set[RowKey]:
        """Those of them whose guard is `when`."""
        rows = self.rows(codes)
        found = {key for key, row in rows if row.when == when}
        if not found:
            name = min(map(name_in_rule, codes))
            guards = ", ".join(dict.fromkeys(name_of(row.when) for _, row in rows if row.when))
            raise UsageError(
                f"no row on {name} has that very function as its guard. "
                + (f"Its rows have: {guards}." if guards else "None of its rows has a guard.")
            )
        for key, row, code in self._rows:
            # Events tell rows apart by their machine's name.
            if key in found and (row.when != when or code not in codes):
                raise UsageError(f"two machines are named {key[0]!r}. Rename one.")
        return found

    @cached_property
    def _rows(self) -> list[tuple[RowKey, Row, Code | None]]:
        return [
            ((each.name, (edge.number, edge.event)), edge.row, _returning(each, edge))
            for each in self.target.reach
            for edge in each.compiled.edges
            if edge.row
        ]

    def places(self, state: str) -> list[TableState]:
        """A state, node or member, as "name" or, where that is ambiguous, as "machine.name"."""
        found: dict[Definition, list[TableState]] = {}
        known: dict[str, None] = {}
        for each in self.target.reach:
            for place, name in _states(each).items():
                known[name] = None
                if state in (name, f"{each.name}.{name}"):
                    found.setdefault(each, []).append((each.name, place))
        if not found:
            raise UsageError(f"{self.target!r} has no state {state!r}. {suggest(state, known)}")
        first, *others = found
        if any(other.name == first.name for other in others):
            raise UsageError(f"two machines are named {first.name!r}. Rename one.")
        if others:
            raise UsageError(
                f"both {first!r} and {others[0]!r} have a state {state!r}. "
                f"Say which, as in {f'{first.name}.{state}'!r}."
            )
        return found[first]


def _is_undecorated(fn: Any) -> bool:
    return isinstance(fn, partial | MethodType) or not hasattr(fn, "__wrapped__")


def _returning(definition: Definition, edge: Edge) -> Code | None:
    """The tool or function whose result the edge takes."""
    kind, tool = parse_event(edge.event)
    if isinstance(definition, Agent) and kind == "returned":
        return definition.plan.tools[tool]
    if isinstance(definition, Graph) and kind == "ok":
        return definition.steps[edge.source]
    return None


def _states(definition: Definition) -> dict[str, str]:
    if isinstance(definition, Agent):
        return {at: stage.name for at, stage in definition.plan.stage_at.items() if stage.name}
    return {name: name for name in definition.compiled.states if name not in RESERVED}
