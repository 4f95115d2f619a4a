"""The mistakes that show in a definition's flows, with no rule given."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from haltwise.states.agent import Agent, AgentTool
from haltwise.states.check.agents import AgentFlow, Seat, admission_in
from haltwise.states.check.denials import asks_human, can_deny, denied_before_start
from haltwise.states.check.flow import FINISHED, TURNS_LEFT, Child, Flow, Location, worded
from haltwise.states.check.graphs import FanFlow, GraphFlow, LeafFlow
from haltwise.states.check.index import in_play
from haltwise.states.check.paths import components
from haltwise.states.check.report import Finding, Kind, Severity
from haltwise.states.check.rules import Seen
from haltwise.states.check.search import Goal, Routes
from haltwise.states.check.survey import Survey, onward
from haltwise.states.check.trace import Trace
from haltwise.states.counters import HANDOFFS, STEPS, Var
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph
from haltwise.states.plan import Stage
from haltwise.states.run_table import parse_event, place, tool_event
from haltwise.states.swarm import Swarm
from haltwise.states.table import Edge
from haltwise.states.tool import Tool
from haltwise.states.walk import walk

MAX_ALIKE = 20
"""Findings of one kind in one machine. One more stands for the rest."""

_LIMITS = {
    TURNS_LEFT: ("turns", "the turn limit"),
    STEPS: ("node visits", "max_steps"),
    HANDOFFS: ("changes of member", "max_handoffs"),
}


def listed(names: Iterable[str]) -> str:
    every = list(dict.fromkeys(names))
    return ", ".join(every[:8]) + (f" and {len(every) - 8} more" if len(every) > 8 else "")


class Inspector:
    """A finder of the mistakes in one definition.

    Attributes:
        uses: Each flow that a run can reach, with the tightest turn limit that is put on it.
        untimed: The flows that can run with no time limit above them.
    """

    def __init__(self, target: Definition, root: Child, survey: Survey) -> None:
        self._target, self._routes, self._survey = target, Routes(root), survey
        self._found: dict[tuple[Kind, Severity, str], dict[str, Finding]] = {}
        self.uses: dict[Flow, float] = {}
        self.untimed: dict[Flow, None] = {}
        met, queue = set(), [(root, False)]
        for child, timed in queue:
            flow, timed = child.flow, timed or child.seconds is not None
            self.uses[flow] = min(
                self.uses.get(flow, math.inf), child.limits.get(TURNS_LEFT, math.inf)
            )
            if not timed:
                self.untimed[flow] = None
            if (flow, timed) not in met:
                met.add((flow, timed))
                queue += [(each, timed) for each in survey.reach(flow).children.values()]
        self._seen: dict[Seen, Goal] = {
            seen: (flow, move)
            for flow in reversed(self.uses)
            for seen, move in survey.reach(flow).seen.items()
        }

    def findings(self) -> Iterator[Finding]:
        self._unreachable()
        for definition in self._target.reach:
            if isinstance(definition, Agent):
                self._dead_rows(definition)
        for flow in self.uses:
            if isinstance(flow, AgentFlow | GraphFlow):
                if not self._dead_ends(flow):
                    self._out_of_reach(flow)
                self._missing_rows(flow)
                self._falling_through(flow)
        for flow in self.untimed:
            self._waits(flow)
        for (kind, severity, machine), alike in self._found.items():
            found = list(alike.values())
            yield from found[:MAX_ALIKE]
            if rest := found[MAX_ALIKE:]:
                subjects = listed(each.subject for each in rest)
                message = f"{len(rest)} more like these: {subjects}."
                yield Finding(kind, severity, machine, subjects, message, None, rest[0]._find)

    def _add(
        self,
        kind: Kind,
        severity: Severity,
        machine: str,
        subject: str,
        message: str,
        goal: Goal | None = None,
    ) -> None:
        find = partial(self._routes.to, goal) if goal else Trace
        finding = Finding(kind, severity, machine, subject, message, None, find)
        self._found.setdefault((kind, severity, machine), {}).setdefault(message, finding)

    # What no run reaches.

    def _unreachable(self) -> None:
        seen = self._seen
        started = {each.subject for each in seen if each.kind == "start"}
        for each in in_play(self._target):
            name = each.name
            if isinstance(each, Agent):
                states = {s: place(s, "llm_step") for s in each.plan.stages}
            else:
                assert isinstance(each, Graph | Swarm)
                states = {s: s for s in (each.steps if isinstance(each, Graph) else each.plans)}
            lost = [state for state, at in states.items() if Seen("enter", name, at) not in seen]
            if len(lost) == len(states):
                self._add("unreachable_state", "error", name, name, f"No run reaches {name}.")
            else:
                what = {Graph: "node", Swarm: "member"}.get(type(each), "state")
                for state in map(str, lost):
                    message = f"No run reaches the {what} {state!r}. Add a way there, or remove it."
                    self._add("unreachable_state", "error", name, state, message)
            for tool, made in each.plan.tools.items() if isinstance(each, Agent) else ():
                if made not in started:
                    message = (
                        f"The tool {tool} can never run: no run reaches a state that lists it."
                    )
                    self._add("unreachable_tool", "error", name, tool, message)

    def _dead_rows(self, agent: Agent[Any]) -> None:
        for edge in agent.compiled.edges:
            kind, name = parse_event(edge.event)
            if edge.row and name and (why := _why_never(kind, agent.plan.tools[name])):
                message = f"{worded(edge)} never fires: {why}."
                goal = self._seen.get(Seen("enter", agent.name, place(edge.row.source, "llm_step")))
                self._add("shadowed_row", "error", agent.name, worded(edge), message, goal)

    # What cannot finish.

    def _links(self, flow: Flow) -> Iterator[tuple[Location, Location]]:
        ahead = self._survey.reach(flow).ahead
        return ((at, to) for at, moves in ahead.items() for move in moves for to in onward(move))

    def _dead_ends(self, flow: AgentFlow | GraphFlow) -> bool:
        """Report each state from which a run can only fail. Gives whether the start is one."""
        behind: dict[Location, list[Location]] = defaultdict(list)
        for at, to in self._links(flow):
            behind[to].append(at)
        finishing = set(walk([FINISHED], behind.__getitem__, nearest_first=True))
        for at in self._survey.reach(flow).ahead:
            if at[0] in ("llm_step", "visit") and at not in finishing:
                if isinstance(flow, GraphFlow):
                    machine, state, hint = flow.name, at[1], "Add a row towards DONE"
                else:
                    _, seat, stage = at
                    machine, state = seat.name, stage.name or seat.name
                    hint = "Add a row to DONE, or to a state that can reply"
                message = f"Once in {state!r}, a run can only fail. {hint}."
                self._add("no_way_to_finish", "error", machine, state, message, (flow, at))
        return flow.start not in finishing

    def _out_of_reach(self, flow: AgentFlow | GraphFlow) -> None:
        limits: dict[Var, float] = {**flow.allowances, TURNS_LEFT: self.uses[flow]}
        for var, limit in limits.items():
            least = self._survey.least(flow, var) if limit < math.inf else None
            if least is None:
                continue
            unit, name = _LIMITS[var]
            needed = least.to_finish
            if needed == math.inf:
                message = "No run can finish: what would end it can never all happen."
                self._add("no_way_to_finish", "error", flow.name, flow.name, message)
                return
            if needed > limit:
                message = f"Finishing takes at least {needed} {unit}, and {name} is {limit}."
                self._add("out_of_reach", "error", flow.name, flow.name, message)
                continue
            for row, spent in least.to_rows:
                if spent > limit:
                    message = (
                        f"{row!r} takes at least {spent} {unit} to reach, and {name} is {limit}."
                    )
                    self._add("out_of_reach", "warning", flow.name, repr(row), message)

    # Rows that are missing, or that give way.

    def _missing_rows(self, flow: AgentFlow | GraphFlow) -> None:
        fatal: dict[str, dict[str, Location]] = {}
        for at in self._survey.reach(flow).named("fire"):
            machine, source, event, edges = _firing(flow, at)
            if at[-1] < len(edges) or _always_matches(edges):
                continue
            kind, name = parse_event(event)
            none = "no row" if not edges else "only rows with a when or a limit"
            if kind == "ok":
                message = (
                    f"The node {source!r} has {none} for OK, so the graph can get stuck there."
                )
            elif kind == "exhausted":
                message = f"{source!r} has {none} for EXHAUSTED, so its max_turns can fail the run."
            else:
                survives = kind == "failed" and admission_in(at[2], name).survives_failure
                if kind in ("error", "failed") and not survives:
                    fatal.setdefault(machine, {}).setdefault(name or source, at)
                continue
            self._add("no_row", "warning", machine, source, message, (flow, at))
        for machine, names in fatal.items():
            event = "ERROR" if isinstance(flow, GraphFlow) else "failed(...)"
            message = f"A failure of {listed(names)} can end the run, as no {event} row takes it."
            goal = (flow, next(iter(names.values())))
            self._add("no_row", "note", machine, listed(names), message, goal)
        for at in self._survey.reach(flow).named("tool"):
            _, seat, stage, tool = at
            has_row = seat.on(stage, "tool_exec", tool_event("rejected", tool.name))
            if asks_human(tool) and tool.name in stage.moving and not has_row:
                message = f"{stage.name!r} has no rejected({tool.name}) row, so it can ask again."
                self._add("no_row", "note", seat.name, tool.name, message, (flow, at))

    def _falling_through(self, flow: AgentFlow | GraphFlow) -> None:
        reach = self._survey.reach(flow)
        if not any(move.passes and move.passes.guard for move in reach.moves):
            return
        number = {at: index for index, at in enumerate(reach.ahead)}
        part = components(len(number), ((number[a], number[b]) for a, b in self._links(flow)))
        for at in reach.named("fire"):
            machine, _, _, edges = _firing(flow, at)
            edges = edges[at[-1] :]
            if not (edges and (row := edges[0].row) and row.when and row.limit):
                continue
            taken = flow.moves(at)[0]
            if part[number[taken.to]] != part[number[at]]:
                continue  # Nothing leads back here, so the limit is never spent.
            for other in edges[1:]:
                if other.row and other.row.when == row.when:
                    if other.limit is None:
                        break
                    continue
                name = worded(edges[0])
                then = worded(other) if other.row else "the reply's default, to end the run,"
                message = (
                    f"Once {name} has spent its limit, {then} gets what that guard accepts. "
                    "Put a row after it with the same when, and no limit."
                )
                passing = next(move for move in flow.moves(at) if move.passes)
                self._add("limit_falls_through", "warning", machine, name, message, (flow, passing))
                break

    # Waits.

    def _waits(self, flow: Flow) -> None:
        waits: dict[str, dict[str, Goal]] = {}

        def note(machine: str, what: str, goal: Goal) -> None:
            waits.setdefault(machine, {}).setdefault(what, goal)

        reach = self._survey.reach(flow)
        for at in reach.ahead:
            match at:
                case ("llm_step", seat, stage):
                    for what in _untimed(seat, stage):
                        note(seat.name, what, (flow, at))
                case ("handoff", seat, *_, handoff) if handoff.hook:
                    note(seat.name, f"the on_handoff of {handoff.schema.name}", (flow, at))
        for move, child in reach.children.items():
            if child.seconds is None and isinstance(child.flow, LeafFlow) and child.flow.code:
                machine = self._target.name if isinstance(flow, FanFlow) else flow.name
                note(machine, f"the node {child.label or 'of a Map'}", (flow, move))
        owner = getattr(flow, "graph", None) or getattr(flow, "swarm", None)
        for what in _untimed_guardrails(owner) if owner else ():
            note(flow.name, what, (flow, flow.start))
        for machine, whats in waits.items():
            message = f"No timeout or time_budget ends a wait for {listed(whats)}."
            goal = next(iter(whats.values()))
            self._add("no_timeout", "warning", machine, listed(whats), message, goal)


def _why_never(kind: str, tool: Tool) -> str | None:
    """Why the tool never has this kind of event."""
    if kind == "rejected" and not asks_human(tool):
        return f"{tool.name} has no requires_approval, so nobody rejects it"
    if kind == "denied" and not (denied_before_start(tool) or can_deny(tool.guardrails.output)):
        return f"{tool.name} has no policy that can deny a call, and no guardrail that does"
    return None


def _untimed(seat: Seat, stage: Stage) -> Iterator[str]:
    if stage.config.timeout is None:
        yield "the model"
    if stage.summariser and stage.summariser.plan.first.config.timeout is None:
        yield f"the summariser {stage.summariser.name}"
    for tool in stage.tools.values():
        if tool.timeout is None and not isinstance(tool, AgentTool):
            yield tool.name
        yield from _untimed_guardrails(tool)
    yield from _untimed_guardrails(seat.plan.agent)


def _untimed_guardrails(owner: Any) -> Iterator[str]:
    guardrails = (*owner.guardrails.input, *owner.guardrails.output)
    return (f"the guardrail {each.name}" for each in guardrails if each.timeout is None)


def _firing(flow: Flow, at: Location) -> tuple[str, str, str, Sequence[Edge]]:
    """The machine, state, event and edges of a location at which rows are tried."""
    if isinstance(flow, GraphFlow):
        return flow.name, at[1], at[2], flow.rows[at[1]].get(at[2], [])
    _, seat, stage, phase, event, _ = at
    return seat.name, stage.name, event, seat.on(stage, phase, event)


def _always_matches(edges: Sequence[Edge]) -> bool:
    return any(not (edge.guard or edge.limit) for edge in edges)
