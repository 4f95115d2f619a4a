"""A definition's tables as JSON values: what diagrams are drawn from, and what a thread stores.

An outline has `machines`, the target's first, which refer to one another by their index in that
list. An agent's states each repeat the run machine, so those edges stand once, in `loops`. An edge
that every state has stands once too, from `ANY`. A field that is None or empty is left out.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any
from weakref import WeakKeyDictionary

from haltwise.budgets import display
from haltwise.budgets.config import DEFAULT_MAX_TURNS, BudgetConfig
from haltwise.states.agent import Agent, AgentTool
from haltwise.states.callback import name_of
from haltwise.states.definition import Definition
from haltwise.states.fingerprint import fingerprint
from haltwise.states.graph import Graph
from haltwise.states.guardrail import GuardrailSides
from haltwise.states.nodes import Fan, HumanInput, Map, Node
from haltwise.states.plan import Stage
from haltwise.states.policy.policy import Key, Policy
from haltwise.states.policy.sources import USER, FromCalls, FromContext, Source
from haltwise.states.run_table import FAN, NEXT_PROMPT, PHASES, split
from haltwise.states.swarm import Swarm
from haltwise.states.table import ANY, Edge, Table
from haltwise.states.tool import Tool, parameters_of
from haltwise.states.walk import walk

Json = dict[str, Any]
OwnEdge = tuple[str, str, str, tuple[str, ...]]
"""An edge of the engine's own: source, event, destination, and the budgets that it spends."""

_made: WeakKeyDictionary[Definition, Json] = WeakKeyDictionary()


def outline(target: Definition) -> Json:
    """The tables of `target` and of all that it leads to. Callers share it, so do not change it."""
    if target not in _made:
        # As a store would give it back, so that the two compare equal.
        _made[target] = json.loads(json.dumps(_Outliner(target).outline(), default=str))
    return _made[target]


class _Outliner:
    """The maker of one outline. It numbers machines as it meets them, which threads store."""

    def __init__(self, target: Definition) -> None:
        self._found: list[Definition | Fan] = [target]
        self._numbers: dict[Definition | Fan, int] = {target: 0}
        self._loops: dict[tuple[OwnEdge, ...], int] = {}

    def outline(self) -> Json:
        machines = [self._machine(each) for each in self._found]  # It grows as it is read.
        return _present(machines=machines, loops=list(self._loops))

    def _number(self, machine: Definition | Fan) -> int:
        if machine not in self._numbers:
            self._numbers[machine] = len(self._found)
            self._found.append(machine)
        return self._numbers[machine]

    def _machine(self, machine: Definition | Fan) -> Json:
        if isinstance(machine, Fan):
            return self._fan(machine)
        if isinstance(machine, Agent):
            own = self._agent(machine)
        elif isinstance(machine, Swarm):
            own = self._swarm(machine)
        else:
            assert isinstance(machine, Graph)
            own = self._graph(machine)
        is_agent = isinstance(machine, Agent)
        rows = [self._row(edge, with_code=is_agent) for edge in machine.compiled.edges if edge.row]
        return _present(name=machine.name, **own, rows=rows, **_guardrails(machine.guardrails))

    def _row(self, edge: Edge, *, with_code: bool) -> Json:
        """Only an agent's rows outlast a prompt, so only their guards need a fingerprint."""
        assert edge.row
        return _present(
            row=edge.number,
            source=edge.source,
            event=edge.event,
            to=edge.to,
            spends=edge.spends,
            when=edge.guard,
            code=fingerprint(edge.row.guard.fn) if edge.row.guard and with_code else None,
            limit=edge.limit,
            delay=edge.row.delay,
            agent=edge.handoff and self._number(edge.handoff.agent),
        )

    def _agent(self, agent: Agent[Any]) -> Json:
        loops: dict[str | None, list[OwnEdge]] = {name: [] for name in agent.plan.stages}
        for edge in agent.compiled.edges:
            if not edge.row and edge.event != NEXT_PROMPT:
                state, phase = split(edge.source)
                loops[state].append((phase, edge.event, split(edge.to)[1], edge.spends))
        return {
            "kind": "agent",
            "states": [self._stage(each, loops[name]) for name, each in agent.plan.stages.items()],
            "tools": {name: self._tool(tool) for name, tool in agent.plan.tools.items()},
        }

    def _stage(self, stage: Stage, loop: Sequence[OwnEdge]) -> Json:
        return _present(
            name=stage.name,
            loop=self._loops.setdefault(_folded(loop, len(PHASES)), len(self._loops)),
            tools=list(stage.tools),
            handoffs={name: self._number(way.agent) for name, way in stage.handoffs.items()},
            output=stage.output and name_of(stage.output_type),
            limits=_present(max_turns=stage.max_turns),
            next_prompt=stage.next_prompt,
            summariser=stage.summariser and stage.summariser.name,
        )

    def _tool(self, tool: Tool) -> Json:
        limits = _present(
            max_calls=tool.max_calls, max_retries=tool.max_retries, timeout=tool.timeout
        )
        runs, has_claims = None, tool.policy and tool.policy.has_claims
        if isinstance(tool, AgentTool):
            runs = self._number(tool.agent)
            limits |= _present(max_turns=tool.max_turns, **_ceilings(tool.budget))
        return _present(
            approval=tool.approval.name if tool.approval else bool(tool.requires_approval) or None,
            by_user=tool.requires_approval is USER or None,
            limits=limits,
            runs=runs,
            policy=tool.policy and _policy(tool.policy),
            claims_as=[tool.name, *tool.former_names] if has_claims else None,
            # A deploy that changes them may change how claims are read.
            parameters=parameters_of(tool) if has_claims else None,
            **_guardrails(tool.guardrails),
        )

    def _graph(self, graph: Graph) -> Json:
        return {
            "kind": "graph",
            "states": [self._node(name, node) for name, node in graph.steps.items()],
            "links": _links(graph.compiled),
            "limits": _present(max_steps=graph.max_steps),
        }

    def _fan(self, fan: Fan) -> Json:
        max_items = fan.max_items if isinstance(fan, Map) else None
        return _present(
            name=FAN.name,
            kind="map" if max_items else "parallel",
            states=[self._node(name, node) for name, node in fan.nodes.items()],
            links=_links(FAN),
            limits=_present(max_items=max_items),
            collects=fan.on_error == "collect" or None,
        )

    def _node(self, name: str, node: Node) -> Json:
        target = node.target
        # Most functions ask no model, so their default is left unsaid.
        turns = None if node.function and node.max_turns == DEFAULT_MAX_TURNS else node.max_turns
        return _present(
            name=name,
            runs=self._number(target) if isinstance(target, Definition | Fan) else None,
            function=node.function and node.function.name,
            remembers=node.remember or None,
            asks=isinstance(target, HumanInput) or None,
            limits=_present(max_turns=turns, timeout=node.timeout, **_ceilings(node.budget)),
        )

    def _swarm(self, swarm: Swarm) -> Json:
        return {
            "kind": "swarm",
            "states": [{"name": each.name, "runs": self._number(each)} for each in swarm.members],
            "links": _links(swarm.compiled),
            "limits": asdict(swarm.config),
            "policy": swarm.selector.name if swarm.selector else swarm.policy,
            "until": swarm.until and repr(swarm.until),
        }


def _policy(policy: Policy) -> Json:
    return _present(
        needs={each.argument: _source(each.source) for each in policy.needs},
        once_per=[*map(_key, policy.keys)],
        max_total={each.argument: f"{each.limit:f}" for each in policy.totals},
    )


def _source(source: Source) -> str:
    """In words, as "id of find_order (where owner from argument email of verify) or HUMAN"."""
    if isinstance(source, FromContext):
        return f"context {source.callback.name}"
    if not isinstance(source, FromCalls):
        either = source.alternatives
        return " or ".join(map(_source, either)) if len(either) > 1 else repr(source)
    part = f"{name_of(source.pick)}()" if source.pick else source.path or "result"
    part = f"argument {part}" if source.side == "argument" else part
    terms = [f"where {name} from {_source(each)}" for name, each in (source.where or {}).items()]
    terms += [f"when {name_of(source.when)}"] if source.when else []
    terms += ["last call"] if source.last_call else []
    return f"{part} of {source.tool_name}" + (f" ({', '.join(terms)})" if terms else "")


def _links(table: Table) -> tuple[OwnEdge, ...]:
    links = [(e.source, e.event, e.to, e.spends) for e in table.edges if not e.row]
    return _folded(links, len(table.states) - 1)


def _folded(links: Sequence[OwnEdge], states: int) -> tuple[OwnEdge, ...]:
    counts = Counter(link[1:] for link in links)
    everywhere = {rest for rest, count in counts.items() if count == states > 1}
    return tuple(dict.fromkeys((ANY, *e[1:]) if e[1:] in everywhere else e for e in links))


def _guardrails(guardrails: GuardrailSides) -> Json:
    return {
        "guardrail_in": [each.name for each in guardrails.input],
        "guardrail_out": [each.name for each in guardrails.output],
        "judges": [each.name for each in guardrails.judges],
    }


def _key(key: Key) -> Json:
    scope = None if key.scope == "thread" else key.scope
    return _present(arguments=key.arguments, name=key.name, scope=scope)


def _ceilings(budget: BudgetConfig | None) -> Json:
    if budget is None:
        return {}
    accounts = [[each.name, display.ceiling(each)] for each in budget.accounts]
    return asdict(budget) | {"accounts": accounts}


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, (), [], {})}


def handed_to(agent: Json) -> Iterator[int]:
    """The machines that an agent's handoffs and rows lead to."""
    for state in agent["states"]:
        yield from state.get("handoffs", {}).values()
    yield from (row["agent"] for row in agent.get("rows", ()) if "agent" in row)


def agents_in(drawn: Json, first: int = 0) -> dict[str, Json]:
    """The agents of machine `first` and of its handoffs, by name: none that is a tool or node."""
    machines = drawn["machines"]

    def led_to(number: int) -> Iterable[int]:
        machine = machines[number]
        if machine["kind"] == "swarm":
            return (each["runs"] for each in machine["states"])
        return handed_to(machine)

    reached = (machines[number] for number in walk([first], led_to))
    return {each["name"]: each for each in reached if each["kind"] == "agent"}


def guardrails_in(drawn: Json) -> dict[tuple[str, str, str], list[str] | None]:
    """The names of an outline's guardrails, by machine, tool (or "") and side.

    None stands where two machines of one name have different ones.
    """
    found: dict[tuple[str, str, str], list[str] | None] = {}
    for machine in drawn["machines"]:
        for tool, owner in [("", machine), *machine.get("tools", {}).items()]:
            for side, field in (("input", "guardrail_in"), ("output", "guardrail_out")):
                key, names = (machine["name"], tool, side), owner.get(field, [])
                found[key] = names if found.get(key, names) == names else None
    return found
