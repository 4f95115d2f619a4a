"""Today's names for the tools and states that a thread has stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from haltwise.engine.core.replay import changed
from haltwise.engine.deploy.holders import holders_of, paired, tables_at
from haltwise.engine.doubts import Doubt
from haltwise.engine.journal.carry import Carry, Path
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.records import Record, StoredMove, StoredStep
from haltwise.states.definition import Definition
from haltwise.states.plan import Plan
from haltwise.states.run_table import place, split


def tool_now(plan: Plan, name: str) -> str | None:
    if name in plan.tools:
        return name
    return next((now for now, tool in plan.tools.items() if name in tool.former_names), None)


def state_now(plan: Plan, table: Json | None, name: str | None) -> str | None:
    """`table` is the agent's outline of the time."""
    return dict(_renamed(plan, table)).get(name, name) if table else name


def _renamed(plan: Plan, table: Json) -> Iterator[tuple[str | None, str | None]]:
    """A state that is gone has become the new one that lists the same tools. Ties go by order."""
    old = {
        each.get("name"): frozenset(tool_now(plan, tool) for tool in each.get("tools", ()))
        for each in table["states"]
    }
    gone = {name: tools for name, tools in old.items() if name not in plan.stages}
    new = {name: frozenset(stage.tools) for name, stage in plan.stages.items() if name not in old}
    return paired(gone, new)


class Renames:
    """The states that have been renamed since a prompt began under the outline `then`.

    It is resumed as if they had always had today's names. That is refused if a node that
    remembers has been renamed, since only a new prompt can move its memory.
    """

    def __init__(self, target: Definition, then: Json) -> None:
        holders = holders_of(target, then)
        if moved := next((each for each in holders if each.was != each.path), None):
            raise changed(f"its node {'/'.join(moved.was)} is now {moved.label()}")
        self._names = {
            (holder.path, agent, old): new
            for holder in holders
            for agent, table in tables_at(then, holder.path).items()
            if (plan := holder.plans.get(agent))
            for old, new in _renamed(plan, table)
        }

    def _state(self, below: Path, agent: str, name: str | None) -> str | None:
        """`below` is the agent's path, less the target's name."""
        keys = ((below[:length], agent, name) for length in range(len(below) + 1))
        return next((self._names[key] for key in keys if key in self._names), name)

    def in_carry(self, carry: Carry, below: Path = ()) -> Carry:
        states = {agent: self._state(below, agent, name) for agent, name in carry.states.items()}
        nodes = {path: self.in_carry(each, path) for path, each in carry.nodes.items()}
        return replace(carry, states=states, nodes=nodes)

    def in_doubt(self, doubt: Doubt) -> Doubt:
        state = doubt.place and self._state(doubt.path[1:], *doubt.place)
        return replace(doubt, place=(doubt.place[0], state)) if doubt.place and state else doubt

    def in_records(self, records: Sequence[Record]) -> list[Record]:
        next_mover: dict[Path, str] = {}

        def renamed(move: StoredMove) -> StoredMove:
            # An accepted handoff leads into the table of the agent that moves next.
            into = next_mover.get(move.path, "") if move.event == "accepted" else move.machine
            next_mover[move.path] = move.machine
            source = self._position(move.path, move.machine, move.source)
            return move._replace(source=source, to=self._position(move.path, into, move.to))

        backwards = [
            replace(each, moves=[*map(renamed, each.moves[::-1])][::-1])
            if self._names and isinstance(each, StoredStep)
            else each
            for each in records[::-1]
        ]
        return backwards[::-1]

    def _position(self, path: Path, agent: str, name: str) -> str:
        state, phase = split(name)
        return place(self._state(path[1:], agent, state), phase)
