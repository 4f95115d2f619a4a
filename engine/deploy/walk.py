"""The walk: a thread's history, put to today's rows."""

from __future__ import annotations

from typing import Any

from haltwise.engine.core.memory import Counts
from haltwise.engine.deploy.history import Happening, ThreadHistory, stage_in
from haltwise.engine.deploy.holders import Holder
from haltwise.engine.deploy.renames import state_now, tool_now
from haltwise.engine.deploy.verdicts import Verdicts
from haltwise.engine.journal.entries import Stored
from haltwise.engine.journal.thread import Thread
from haltwise.states.definition import Definition
from haltwise.states.plan import Stage
from haltwise.states.run_table import NEXT_PROMPT, place, split, tool_event
from haltwise.states.swarm import Swarm
from haltwise.states.table import Budget, Edge, Position


class Walk:
    """Where today's rows lead a holder. It is a `Cursor` of each agent's table, and runs no tool.

    Attributes:
        states: Where each agent that has been active ends.
        held_by: The agent that still has the thread, if the rows bar a handoff that it made.
        refusal: The first call that cannot be reconciled, since the last `start_in`.
    """

    position: Position

    def __init__(
        self,
        target: Definition,
        holder: Holder,
        thread: Thread,
        context: Any = None,
        thread_id: str | None = None,
    ) -> None:
        self.holder, self.history = holder, (history := ThreadHistory(thread, holder.was))
        self.verdicts = Verdicts(target, holder, history, context, thread_id)
        self.states: dict[str, str | None] = {}
        self.held_by: str | None = None
        self.refusal: str | None = None
        self._plans, self._counts = holder.plans, dict[int, Counts]()
        own = holder.definition
        self._takes_turns = isinstance(own, Swarm) and own.policy != "handoff"
        self._active, self._row_leads_to = "", ""
        for number, each in enumerate(history.happenings):
            if each.kind == "start_in":
                self.held_by = self.refusal = None
            if each.agent in self._plans:
                self._take(number, each)
            self._active = each.agent

    def note(self) -> dict[str, Any]:
        """What the next prompt's `start` record keeps of it."""
        found = {"states": self.states, "agent": self.held_by, "verdicts": self.verdicts.new}
        return {name: value for name, value in found.items() if value}

    def _take(self, number: int, event: Happening) -> None:
        self._event, self._plan = event, self._plans[event.agent]
        self.states.setdefault(event.agent, self._plan.first.name)
        if event.kind == "start_in":
            self._start_in(event)
        elif event.kind in ("arrived", "handed_to"):
            self._arrive(event)
        elif event.kind == NEXT_PROMPT:
            self.states[event.agent] = self._plan.at_next_prompt(self._stage).name
        elif event.kind != "unheard":
            seen = self.verdicts.turn_to(number)
            name = self._tool(event) if event.tool else event.kind
            if name and seen and not self.held_by:
                self._fire(tool_event(event.kind, name) if event.tool else name)

    @property
    def _stage(self) -> Stage:
        return self._plan.stages[self.states[self._event.agent]]

    def _refuse(self, problem: str) -> None:
        node = f" at {self.holder.label()}" if self.holder.path else ""
        self.refusal = self.refusal or f"in prompt {self._event.prompt + 1}{node}, {problem}"

    def _start_in(self, event: Happening) -> None:
        state = state_now(self._plan, self.history.table_at(event), event.state)
        if state in self._plan.stages:
            self.states[event.agent] = state
        elif state is not None:
            self._refuse(f"it was started in {state!r}, and {event.agent} no longer has that state")

    def _arrive(self, event: Happening) -> None:
        """A handoff that was made stands, unless its agent is in a state that cannot make it."""
        source = self._plans.get(self._active)
        turn = event.kind == "arrived" and (event.agent != self._active or self._takes_turns)
        if turn or event.agent == self.held_by:
            self.held_by = None
        elif event.kind == "handed_to" and source and not self.held_by:
            here = source.stages[self.states[self._active]].handoffs.values()
            allowed = {self._row_leads_to, *(way.agent.name for way in here)}
            if event.agent in {way.agent.name for way in source.handoffs} - allowed:
                self.held_by = self._active
        self._row_leads_to = ""

    def _tool(self, call: Happening) -> str | None:
        """Today's name for the tool of `call`, if that could be made here."""
        name, plan = tool_now(self._plan, call.tool), self._plan
        shown = show_call(call.tool, call.arguments)
        if name is None:
            if call.move and plan.agent.states and split(call.move.to)[0] != call.state:
                self._refuse(f"{shown} moved it, and {call.agent} no longer has that tool")
            return None
        if name in self._stage.tools and not self.held_by:
            return name
        then = stage_in(self.history.table_at(call), call.state)
        has_rows = any(name in stage.moving for stage in plan.stages.values())
        if call.ran and has_rows and (not then or call.tool in then.get("tools", ())):
            holder = self.held_by or call.agent
            self._refuse(
                f"{shown} was called where today's rows have {holder} in the state "
                f"{self.states[holder]!r}, which does not list it"
            )
        return None

    # As a `Cursor`.

    def _fire(self, event: str) -> None:
        """It begins anew for each event, in the phase that has that event's rows."""
        phase, self._row_leads_to = "llm_step" if event == "reply" else "tool_exec", ""
        self.position = self._plan.table.positions[place(self._stage.name, phase)]
        if trigger := self.position.triggers.get(event):
            trigger(self, self._counts.setdefault(self._event.visit, Counts()))

    def matches(self, edge: Edge, counts: Counts) -> bool:
        if counts.refusing(edge.ops):
            return False
        return not edge.guard or self.verdicts.of(self._plan, self._stage, edge)

    def affords(self, budget: Budget, counts: Counts) -> bool:
        """What has happened was paid for at the time."""
        return True

    def entered(self, source: Position, edge: Edge, counts: Counts) -> None:
        """A handoff that was never made is not made here, since its filter and hook never ran."""
        counts.apply(edge.ops)
        self.states[self._event.agent] = self._plan.stage_at[edge.to].name
        self._row_leads_to = edge.handoff.agent.name if edge.handoff else ""


def show_call(name: str, arguments: str) -> str:
    given = Stored(text=arguments).written()
    return f"{name}({', '.join(f'{key!s:.40}={value!r:.60}' for key, value in given.items())})"
