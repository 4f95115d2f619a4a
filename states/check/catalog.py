"""The tools, guarded rows and states of a definition, under the names that its events use."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from haltwise.budgets.errors import UsageError
from haltwise.states.agent import Agent
from haltwise.states.callback import name_of
from haltwise.states.definition import Definition
from haltwise.states.graph import RESERVED
from haltwise.states.names import suggest
from haltwise.states.tool import Tool, ToolLike, tool_name

Place = tuple[str, str]
"""A machine's name, and a state of its compiled table."""

RowKey = tuple[str, tuple[int | None, str]]
"""A machine's name, and a row's number and event."""


class Catalog:
    """A rule that named nothing would hold for no reason, so each look-up refuses that."""

    def __init__(self, target: Definition) -> None:
        self._target = target
        self._agents = [each for each in target.reach if isinstance(each, Agent)]

    @cached_property
    def _tools(self) -> list[Tool]:
        return [tool for agent in self._agents for tool in agent.plan.tools.values()]

    def tools(self, given: ToolLike | str) -> frozenset[str]:
        """A plain function stands for every tool that wraps it, under whatever name."""
        name = given.name if isinstance(given, Definition) else tool_name(given)
        found = frozenset(t.name for t in self._tools if t.name == name or t.fn == given)
        if not found:
            known = dict.fromkeys(tool.name for tool in self._tools)
            raise UsageError(f"{self._target!r} has no tool {name!r}. {suggest(name, known)}")
        return found

    def rows(self, tools: frozenset[str], when: Callable[..., Any]) -> set[RowKey]:
        """The rows on a result of one of `tools` whose guard is `when`."""
        events = {f"returned:{name}" for name in tools}
        rows = [
            ((agent.name, (edge.number, edge.event)), edge.row.when)
            for agent in self._agents
            for edge in agent.compiled.edges
            if edge.row and edge.event in events
        ]
        found = {key for key, guard in rows if guard == when}
        if not found:
            guards = ", ".join(dict.fromkeys(name_of(guard) for _, guard in rows if guard))
            raise UsageError(
                f"no row on {min(tools)} has that very function as its guard. "
                + (f"Its rows have: {guards}." if guards else "None of its rows has a guard.")
            )
        for key, guard in rows:
            if key in found and guard != when:
                raise UsageError(f"two agents are named {key[0]!r}. Rename one.")
        return found

    def places(self, state: str) -> list[Place]:
        """A state, node or member, as "name" or, where that is ambiguous, as "machine.name"."""
        found: dict[Definition, list[Place]] = {}
        known: dict[str, None] = {}
        for each in self._target.reach:
            for place, name in _states(each).items():
                known[name] = None
                if state in (name, f"{each.name}.{name}"):
                    found.setdefault(each, []).append((each.name, place))
        if not found:
            raise UsageError(f"{self._target!r} has no state {state!r}. {suggest(state, known)}")
        first, *others = found
        if any(other.name == first.name for other in others):
            raise UsageError(f"two machines are named {first.name!r}. Rename one.")
        if others:
            raise UsageError(
                f"both {first!r} and {others[0]!r} have a state {state!r}. "
                f"Say which, as in {f'{first.name}.{state}'!r}."
            )
        return found[first]


def _states(definition: Definition) -> dict[str, str]:
    if isinstance(definition, Agent):
        return {at: stage.name for at, stage in definition.plan.stage_at.items() if stage.name}
    return {name: name for name in definition.compiled.states if name not in RESERVED}
