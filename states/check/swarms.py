"""The flow of a swarm. Its members share their counts and states, so it is one flow with theirs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from haltwise.states.agent import Agent
from haltwise.states.check.agents import AgentFlow, Seat
from haltwise.states.check.flow import (
    EXPIRES,
    FAILED,
    FINISHED,
    LAST_RESORT,
    TURNS_LEFT,
    Flow,
    Location,
    Move,
    stops,
)
from haltwise.states.check.record import RecordOps
from haltwise.states.check.rules import Seen
from haltwise.states.check.trace import TraceStep
from haltwise.states.counters import HANDOFFS, Op, Var, require
from haltwise.states.plan import Stage
from haltwise.states.run_table import tool_event
from haltwise.states.swarm import Swarm
from haltwise.states.tool import Tool
from haltwise.states.until import MemberReplied, MemberTurns, ToolSucceeded, Until

UNTIL = Var("until")
"""The conditions that have held, and the members' turns as far as one of them counts those."""

_UNMET: tuple[frozenset[Until], int] = (frozenset(), 0)


def is_open(leaf: Until) -> bool:
    """Whether the condition depends on text or on the user's code, and so can go either way."""
    return type(leaf) not in (MemberReplied, MemberTurns, ToolSucceeded)


class SwarmFlow(AgentFlow):
    """The flow of a swarm: its members' flows, joined by what follows each member's turn."""

    def __init__(
        self, swarm: Swarm, flow_of: Callable[[Agent[Any]], Flow], record: RecordOps, root: bool
    ) -> None:
        super().__init__(swarm, flow_of, record, root)
        self.swarm, self.members = swarm, swarm.plans
        self.allowances = {TURNS_LEFT: swarm.config.max_turns, HANDOFFS: swarm.config.max_handoffs}
        self._leaves = list(swarm.until.leaves()) if swarm.until else []

    def first_seats(self) -> list[Seat]:
        seats = [self.seat(plan, name) for name, plan in self.members.items()]
        return seats if self.swarm.policy == "handoff" else seats[:1]

    def next_seat(self, last: Seat) -> Seat:
        seats = self.first_seats()
        return next((seat for seat in seats if seat.member == last.member), seats[0])

    def take_up(self, seat: Seat, *ops: Op) -> Move:
        return Move(("arrive", seat), ops=ops, seen=(Seen("enter", self.name, seat.member),))

    def finish(self, seat: Seat, stage: Stage, handed_to: str | None) -> Location:
        return ("turn_over", seat, stage, handed_to)

    def turn_over(self, seat: Seat, stage: Stage, handed_to: str | None) -> Iterator[Move]:
        swarm, member = self.swarm, str(seat.member)
        finished, failed = self.end(FINISHED, seat, stage), self.end(FAILED, seat, stage)
        goes_on: tuple[Op, ...] = ()
        if until := swarm.until:
            note = self._note(None if handed_to else member)
            either = [leaf for leaf in self._leaves if is_open(leaf)]
            holds = require(UNTIL, lambda met: until.fired([*met[0], *either]) is not None)
            yield Move(finished, 0, (note, holds), (TraceStep("until"),))
            goes_on = (note, require(UNTIL, lambda met: until.fired([*met[0]]) is None))
        elif not handed_to:
            yield Move(finished)
            return
        chosen = swarm.selector and not handed_to
        for name in self.members if chosen else [handed_to or swarm.after(member)]:
            (edge,) = swarm.compiled.rows[member][tool_event("next", name)]
            following = self.seat(self.members[name], name)
            move = self.take_up(following, *goes_on, *seat.park(stage), *edge.ops)
            step = TraceStep("member", name, bool(chosen))
            yield from (stop.prepend(goes_on) for stop in stops(edge, failed, step))
            yield move.prepend(steps=(step,))
        if chosen or any(map(is_open, self._leaves)):
            yield Move(failed, LAST_RESORT, steps=(EXPIRES,))

    def _note(self, replied: str | None) -> Op:
        """Count a member's turn that has ended, and note the conditions that it meets."""
        counted = [leaf for leaf in self._leaves if isinstance(leaf, MemberTurns)]
        most = max((leaf.count for leaf in counted), default=0)
        spoken = {e for e in self._leaves if isinstance(e, MemberReplied) and e.member == replied}

        def change(before: Any) -> Any:
            met, turns = before or _UNMET
            turns = min(turns + 1, most)
            return met | spoken | {leaf for leaf in counted if leaf.count <= turns}, turns

        return Op(UNTIL, change)

    def succeeded(self, tool: Tool) -> tuple[Op, ...]:
        met = {e for e in self._leaves if isinstance(e, ToolSucceeded) and e.tool == tool.name}
        change = Op(UNTIL, lambda before: ((before or _UNMET)[0] | met, (before or _UNMET)[1]))
        return (change,) if met else ()

    def resume(self, seat: Seat, stage: Stage) -> Move:
        return self.take_up(self.next_seat(seat), *seat.park(stage))
