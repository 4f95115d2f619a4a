"""From an outline to a figure: which boxes and arrows stand for which states and edges.

Arrows join siblings only, so each cluster can be laid out alone. Agents that hand off to one
another are siblings, as a team. A machine is opened once, however many nodes run it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from haltwise.states.diagram import wording
from haltwise.states.diagram.figure import Arrow, Box, Figure, Shape, Stroke, lines
from haltwise.states.outline import Json, handed_to
from haltwise.states.run_table import PHASES, parse_event, place, split
from haltwise.states.table import ANY
from haltwise.states.walk import walk

MAX_CLUSTER_DEPTH = 60


class Site(NamedTuple):
    """A machine where it runs. `entry` is the first agent of its team, or else the machine."""

    entry: int
    machine: int


class StateKey(NamedTuple):
    """A state of a table or, with `tool`, the tool of that name, which runs an agent."""

    site: Site
    state: str
    tool: bool = False


class EdgeKey(NamedTuple):
    """An edge: a row's number, a source and event, or a state and the agent that it hands to."""

    site: Site
    edge: int | tuple[str, str] | tuple[str | None, int]


def sketch(outline: Json, *, phases: bool = False) -> Figure:
    sketcher = _Sketcher(outline, phases)
    return Figure(sketcher.machine(0, outline["machines"][0]["name"], [], 0), dict(sketcher.marks))


def team(outline: Json, entry: int, members: Collection[int] = ()) -> list[int]:
    """The agents that handoffs can make active, short of a swarm's other `members`."""

    def onward(at: int) -> Iterator[int]:
        return (to for to in handed_to(outline["machines"][at]) if to not in members)

    return list(walk([entry], onward, nearest_first=True))


class _Sketcher:
    """The maker of one figure. `marks` has the ids that stand for each state and edge."""

    def __init__(self, outline: Json, phases: bool) -> None:
        self._outline, self._machines, self._phases = outline, outline["machines"], phases
        self._ids = count()
        self._opened: dict[Hashable, str] = {}
        self.marks: dict[Hashable, list[str]] = defaultdict(list)

    # Boxes and arrows.

    def _box(self, shape: Shape, title: str = "", notes: Iterable[str] = ()) -> Box:
        return Box(f"n{next(self._ids)}", shape, lines([title]), lines(notes))

    def _add(self, parent: Box, box: Box, *keys: Hashable) -> Box:
        parent.boxes.append(box)
        self._mark(box.id, keys)
        return box

    def _join(
        self,
        parent: Box,
        source: Box,
        target: Box,
        keys: Sequence[Hashable],
        label: Iterable[str] = (),
        stroke: Stroke = "default",
    ) -> None:
        arrow = Arrow(f"e{next(self._ids)}", source.id, target.id, lines(label), stroke)
        parent.arrows.append(arrow)
        self._mark(arrow.id, keys)
        if source.shape == "start":
            self._mark(source.id, keys)

    def _mark(self, id: str, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self.marks[key].append(id)

    def _reason_not_to_open(self, key: Hashable, title: str, depth: int) -> str:
        """Empty if the caller is to draw this machine's inside now."""
        if key in self._opened:
            return f"as drawn at {self._opened[key]}"
        if depth >= MAX_CLUSTER_DEPTH:
            return "nested too deeply to draw"
        self._opened[key] = title
        return ""

    # Machines.

    def machine(
        self,
        at: int,
        title: str,
        terms: list[str],
        depth: int,
        members: frozenset[int] = frozenset(),
    ) -> Box:
        machine, site = self._machines[at], Site(at, at)
        notes = [*wording.machine(machine, title), *terms]
        is_agent = machine["kind"] == "agent"
        if is_agent and members.issuperset(handed_to(machine)):
            return self._agent(site, title, notes, depth)
        if why := self._reason_not_to_open((at, members), title, depth):
            return self._box("state", title, [*notes, why])
        parent = self._box("state", title, [*notes, "and its handoffs" if is_agent else ""])
        if is_agent:
            self._team(parent, at, members, depth)
        elif machine["kind"] in ("graph", "swarm"):
            self._graph_or_swarm(parent, site, depth)
        else:
            self._fan(parent, site, depth)
        return parent

    def _node(self, state: Json, depth: int, members: frozenset[int] = frozenset()) -> Box:
        terms = ["remembers" if "remembers" in state else "", wording.limits(state)]
        if "runs" in state:
            return self.machine(state["runs"], state["name"], terms, depth + 1, members)
        return self._box("state", state["name"], [wording.node(state), *terms])

    def _gate(self, parent: Box, machine: Json, side: str, keys: Sequence[Hashable]) -> Box:
        title = side if self._phases else wording.SIDES[side]
        return self._add(parent, self._box("gate", title, wording.gate(machine, side)), *keys)

    def _enter(self, parent: Box, machine: Json, keys: Sequence[Hashable], gated: bool) -> Box:
        """Add the start and any input gate. `keys` are the places of `guardrail_in`."""
        if not gated:
            return self._add(parent, self._box("start"), *keys)
        start = self._add(parent, self._box("start"))
        gate = self._gate(parent, machine, "guardrail_in", keys)
        self._join(parent, start, gate, keys)
        return gate

    def _fan(self, parent: Box, site: Site, depth: int) -> None:
        start, end = self._add(parent, self._box("start")), self._box("end")
        for state in self._machines[site.machine]["states"]:
            here = StateKey(site, state["name"])
            box = self._add(parent, self._node(state, depth), here)
            self._join(parent, start, box, [here])
            self._join(parent, box, end, [EdgeKey(site, ("fan_out", "joined"))])
        self._add(parent, end, StateKey(site, "done"))

    def _graph_or_swarm(self, parent: Box, site: Site, depth: int) -> None:
        machine, phases = self._machines[site.machine], self._phases
        states, end = machine["states"], self._box("end")
        members = frozenset(each["runs"] for each in states if machine["kind"] == "swarm")
        way_in, way_out = [StateKey(site, "guardrail_in")], [StateKey(site, "guardrail_out")]
        start = self._enter(parent, machine, way_in, phases or "guardrail_in" in machine)
        boxes = {"guardrail_in": start, "guardrail_out": end, "done": end}
        for state in states:
            name = state["name"]
            boxes[name] = self._add(parent, self._node(state, depth, members), StateKey(site, name))
        if phases or "guardrail_out" in machine:
            boxes["guardrail_out"] = self._gate(parent, machine, "guardrail_out", way_out)
        if phases:
            boxes[ANY] = self._add(parent, self._box("any", "any state"))
        self._add(parent, end, StateKey(site, "done"))

        for row, label in wording.rows(machine):
            label.append(wording.spends(row.get("spends", [])) if phases else "")
            keys = [EdgeKey(site, row["row"])]
            self._join(parent, boxes[row["source"]], boxes[row["to"]], keys, label, "row")
        for source, event, to, spends in machine["links"]:
            keys = [EdgeKey(site, (source, event))]
            if phases:
                self._join(parent, boxes[source], boxes[to], keys, [event, wording.spends(spends)])
            elif source == "guardrail_in":
                if to == states[0]["name"]:  # The others are where a thread's next prompt may go.
                    self._join(parent, boxes[source], boxes[to], keys)
            elif parse_event(event)[0] == "next":
                self._join(parent, boxes[source], boxes[to], keys, (), "row")
            elif source != ANY and boxes[source] is not end:
                label = ["until" if "until" in machine else "reply"] if event == "until" else []
                self._join(parent, boxes[source], boxes[to], keys, label)

    # Agents.

    def _team(self, parent: Box, entry: int, members: frozenset[int], depth: int) -> None:
        start, end = self._add(parent, self._box("start")), self._box("end")
        boxes = {}
        for at in team(self._outline, entry, members):
            agent, site = self._machines[at], Site(entry, at)
            box = self._agent(site, agent["name"], ["agent"], depth + 1)
            boxes[at] = self._add(parent, box, *_state_keys(site, agent["states"], PHASES))
        first = self._machines[entry]["states"]
        self._join(parent, start, boxes[entry], _state_keys(Site(entry, entry), first, PHASES[:1]))
        for at, box in boxes.items():
            agent, site = self._machines[at], Site(entry, at)
            for row, label in wording.rows(agent):
                if row.get("agent") in boxes:
                    label.insert(0, f"in {split(row['source'])[0]}")
                    keys = [EdgeKey(site, row["row"])]
                    self._join(parent, box, boxes[row["agent"]], keys, label, "row")
            offers: dict[tuple[str, int], list[str | None]] = defaultdict(list)
            for state in agent["states"]:
                for way in state.get("handoffs", {}).items():
                    offers[way].append(state.get("name"))
            for (tool, to), names in offers.items():
                if to in boxes:
                    some = len(names) < len(agent["states"])
                    label = [f"in {', '.join(map(str, names))}" if some else "", tool]
                    keys = [EdgeKey(site, (name, to)) for name in names]
                    self._join(parent, box, boxes[to], keys, label, "row")
            self._join(parent, box, end, [StateKey(site, "done")], [] if box.boxes else ["reply"])
        self._add(parent, end, *(StateKey(Site(entry, at), "done") for at in boxes))

    def _agent(self, site: Site, title: str, notes: list[str], depth: int) -> Box:
        agent = self._machines[site.machine]
        first = agent["states"][0]
        nests = any("runs" in tool for tool in agent.get("tools", {}).values())
        if depth and not (self._phases or nests or "name" in first):
            own = [*wording.tools(agent, first), *wording.state_notes(first, True)]
            return self._box("state", title, [*notes, *own, *wording.guardrails(agent)])
        if why := self._reason_not_to_open(site, title, depth):
            return self._box("state", title, [*notes, why])
        if self._phases and "name" not in first:
            parent = self._box("state", title, [*notes, *wording.state_notes(first, True)])
            callers = [self._run_machine(parent, site, first)]
        else:
            parent = self._box("state", title, notes)
            callers = self._own_states(parent, site)
        end = parent.boxes.pop()
        for name, tool in agent.get("tools", {}).items():
            if "runs" in tool:
                runs, key = tool["runs"], StateKey(site, name, tool=True)
                box = self.machine(runs, self._machines[runs]["name"], [], depth + 1)
                self._add(parent, box, key)
                pairs = zip(agent["states"], callers, strict=True)
                users = [caller for state, caller in pairs if name in state.get("tools", ())]
                keys = [key] if len(users) == 1 else []  # A path does not say which state called.
                for caller in users:
                    self._join(parent, caller, box, keys, [f"{name}()"], "uses")
        parent.boxes.append(end)
        return parent

    def _own_states(self, parent: Box, site: Site) -> list[Box]:
        """An agent's own states and rows. Gives the box of each state."""
        agent, phases = self._machines[site.machine], self._phases
        states = agent["states"]
        gates = [side for side in ("guardrail_in", "guardrail_out") if side in agent and not phases]
        way_in = _state_keys(site, states, ["guardrail_in"]) if "guardrail_in" in gates else []
        start = self._enter(parent, agent, way_in, bool(way_in))
        boxes = {}
        for state in states:
            notes = wording.state_notes(state, self._replies(state))
            if phases:
                box = self._box("state", state["name"], notes)
                self._run_machine(box, site, state)
            else:
                notes = [*wording.tools(agent, state), *notes]
                box = self._box("state", state.get("name", agent["name"]), notes)
            own = _state_keys(site, [state], [phase for phase in PHASES if phase not in gates])
            boxes[state.get("name")] = self._add(parent, box, *own)
        out = end = self._box("end")
        if "guardrail_out" in gates:
            out = self._gate(parent, agent, "guardrail_out", _state_keys(site, states, gates[-1:]))
            self._join(parent, out, end, _edge_keys(site, states, "guardrail_out", "passed"))
        self._add(parent, end, StateKey(site, "done"))

        entered = _edge_keys(site, states[:1], "guardrail_in", "passed")
        self._join(parent, start, boxes[states[0].get("name")], entered)
        never_reply = set()
        for row, label in wording.rows(agent):
            (source, _), (to, phase) = split(row["source"]), split(row["to"])
            if row["event"] == "reply" and not ("when" in row or "limit" in row):
                never_reply.add(source)
            if "agent" not in row:
                if phases:
                    label += [f"to {phase}", wording.spends(row.get("spends", []))]
                target = out if phase == "guardrail_out" else boxes[to]
                self._join(parent, boxes[source], target, [EdgeKey(site, row["row"])], label, "row")
        for state in states:
            if self._replies(state) and state.get("name") not in never_reply:
                keys = _edge_keys(site, [state], "llm_step", "reply")
                self._join(parent, boxes[state.get("name")], out, keys, ["reply"])
        return list(boxes.values())

    def _run_machine(self, parent: Box, site: Site, state: Json) -> Box:
        """One state's copy of the run machine. Gives the box of `tool_exec`."""
        agent, name = self._machines[site.machine], state.get("name")
        keys = {phase: [StateKey(site, place(name, phase))] for phase in PHASES}
        boxes = {"guardrail_in": self._enter(parent, agent, keys.pop("guardrail_in"), True)}
        way_out = keys.pop("guardrail_out")
        boxes["guardrail_out"] = self._gate(parent, agent, "guardrail_out", way_out)
        for phase, here in keys.items():
            notes = wording.tools(agent, state) if phase == "tool_exec" else []
            boxes[phase] = self._add(parent, self._box("state", phase, notes), *here)
        boxes[ANY] = self._add(parent, self._box("any", "any phase"))
        ended = _edge_keys(site, [state], "guardrail_out", "passed")
        boxes["done"] = self._add(parent, self._box("end"), *ended)
        for source, event, to, spends in self._outline["loops"][state["loop"]]:
            steps = _edge_keys(site, [state], source, event)
            self._join(parent, boxes[source], boxes[to], steps, [event, wording.spends(spends)])
        return boxes["tool_exec"]

    def _replies(self, state: Json) -> bool:
        return any(link[1] == "reply" for link in self._outline["loops"][state["loop"]])


def _state_keys(site: Site, states: Iterable[Json], phases: Sequence[str]) -> list[StateKey]:
    return [StateKey(site, place(each.get("name"), phase)) for each in states for phase in phases]


def _edge_keys(site: Site, states: Iterable[Json], phase: str, event: str) -> list[EdgeKey]:
    return [EdgeKey(site, (place(each.get("name"), phase), event)) for each in states]
