"""A definition's twin: the same tables, names and counts, with none of the user's code.

A trace says how each guard decides and each tool ends, and no value need exist that the user's own
functions would treat so. A twin's functions take those decisions from the run's context.

It keeps `once_per` and `max_total`, which the trace's arguments settle. It drops `needs`, as its
tools have no results to give: there the trace says which calls are denied.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from inspect import Parameter, Signature
from typing import Any

from haltwise.budgets.config import BudgetConfig
from haltwise.states.agent import Agent, AgentTool, Handoff
from haltwise.states.check.swarms import is_open
from haltwise.states.check.trace import TraceStep
from haltwise.states.context import RunContext
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph
from haltwise.states.guardrail import Guardrail, Verdict
from haltwise.states.nodes import Map, Node, Parallel
from haltwise.states.policy.sources import HUMAN
from haltwise.states.row import DONE, OK, Row, ToolEvent
from haltwise.states.run_table import parse_event
from haltwise.states.swarm import Swarm
from haltwise.states.tool import FunctionTool, Tool, ToolOptions, ToolUse
from haltwise.states.until import Combined, Predicate, Until

ITEMS = "(items)"
"""The graph, and its one node, around the twin of a `Map`, which has no guardrails to wait at."""

_DROPPED = {"description", "max_result_tokens", "timeout", "needs", "formerly"}
"""The options that a tool's twin lacks. Any other goes to it, so a new counter does too."""


@dataclass(slots=True)
class Decisions:
    """A twin's context: the trace's steps that its functions have yet to answer for.

    Attributes:
        items: How many items the next `Map` gets.
        chosen: How many members have been chosen, whose events a replay has yet to hear.
        unasked: The tools whose calls need no approval now, if only some of them do.
    """

    steps: list[TraceStep] = field(default_factory=list)
    items: int = 0
    chosen: int = 0
    unasked: Collection[str] = ()

    def first(self, kind: str) -> TraceStep | None:
        return next((step for step in self.steps if step.kind == kind), None)

    def take(self, kind: str) -> TraceStep | None:
        if step := self.first(kind):
            self.steps.remove(step)
        return step

    def add(self, steps: Iterable[TraceStep]) -> None:
        self.steps += steps

    def map_over(self, items: int) -> None:
        self.items = items

    def skip_approvals(self, tools: Collection[str]) -> None:
        self.unasked = tools

    def choose_member(self) -> str:
        """One step of the engine can choose twice, before a replay hears of the first choice."""
        step = next((each for each in self.steps if each.kind == "member" and each.value), None)
        if step is None:
            return ""
        self.steps.remove(step)
        self.chosen += 1
        return step.name

    def heard(self, kind: str) -> None:
        """The engine has taken a row for an event of this kind."""
        if kind == "next" and self.chosen:
            self.chosen -= 1
        elif kind in ("until", "next"):
            self.take("until" if kind == "until" else "member")


def _guard(ctx: RunContext[Decisions]) -> bool:
    step = ctx.context.take("when")
    if step and step.value == "failed":
        raise RuntimeError("The trace has this guard raise.")
    return bool(step and step.value)


def _until(ctx: RunContext[Decisions]) -> bool:
    return ctx.context.first("until") is not None


def _member(ctx: RunContext[Decisions]) -> str:
    return ctx.context.choose_member()


def entry(_: object) -> Verdict:
    """Every twin machine's input guardrail, so that it starts only when a replay lets it."""
    return Verdict.allow()


def admission(_: object) -> Verdict:
    """Stands for a tool's needs and input guardrails."""
    return Verdict.allow()


def _result(_: object) -> Verdict:
    return Verdict.allow()


def answer(_: object) -> Verdict:
    """Stands for an agent's output guardrails."""
    return Verdict.allow()


def _asks(ctx: RunContext[Decisions], use: ToolUse) -> bool:
    return use.tool not in ctx.context.unasked


def _taking(names: Collection[str]) -> Callable[..., str]:
    """A function that has these parameters, and needs none of them."""

    def code(**_: Any) -> str:
        return ""

    each = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Any) for name in names]
    vars(code)["__signature__"] = Signature(each, return_annotation=str)
    code.__annotations__ = {**dict.fromkeys(names, Any), "return": str}
    return code


def _code(input: str = "") -> str:
    return input


def counts_of(budget: BudgetConfig | None) -> BudgetConfig | None:
    """The ceilings that a trace keeps to."""
    return budget and BudgetConfig(
        turn_budget=budget.turn_budget, tool_call_budget=budget.tool_call_budget
    )


@lru_cache(maxsize=1)
def twin_of(target: Definition) -> tuple[Any, dict[int, Any]]:
    """The twin, and by `id` what its agents, tools, nodes' functions and guardrails stand for.

    The last one is kept, as a report's traces are usually replayed one after another.
    """
    twins = _Twins()
    return twins.of(target), twins.originals


class _Twins:
    """A maker of twins. Every child gets a timeout, by which a replay can stop it at any point."""

    def __init__(self) -> None:
        self._made: dict[int, Any] = {}
        self._functions: dict[int, Callable[..., str]] = {}
        self.originals: dict[int, Any] = {}

    def of(self, real: Any) -> Any:
        if id(real) not in self._made:
            makers: dict[type, Callable[[Any], Any]] = {
                Agent: self._agent,
                Graph: self._graph,
                Swarm: self._swarm,
                Handoff: self._handoff,
                FunctionTool: self._tool,
                Parallel: self._parallel,
                Map: self._map,
            }
            make = next((makers[kind] for kind in makers if isinstance(real, kind)), None)
            self._made[id(real)] = make(real) if make else _code
            self.originals[id(self._made[id(real)])] = real
        return self._made[id(real)]

    def _agent(self, real: Agent[Any]) -> Agent[Any]:
        states = [
            replace(
                stage.declared,
                instructions=None,
                tools=[self.of(tool) for tool in stage.tools.values()],
                handoffs=[self.of(handoff) for handoff in stage.handoffs.values()],
                llm=None,
                llm_config=None,
                output_type=None,
            )
            for stage in real.plan.stages.values()
        ]
        rows = {}
        for edge in real.compiled.edges:
            if edge.row:
                kind, tool = parse_event(edge.event)
                on = ToolEvent(kind, tool) if tool else edge.row.on
                to = self.of(edge.handoff) if edge.handoff else edge.row.to
                rows[edge.number] = self._row(replace(edge.row, on=on, to=to))
        shape: dict[str, Any] = {"states": states, "table": list(rows.values())}
        if not real.states:
            shape = {"tools": states[0].tools, "handoffs": states[0].handoffs}
        shape["output_guardrails"] = [answer] if real.guardrails.output else []
        concurrent = real.max_concurrent_tools
        return Agent(real.name, input_guardrails=[entry], max_concurrent_tools=concurrent, **shape)

    def _row(self, row: Row) -> Row:
        """Each row gets a guard of its own, as a second row with the same one is refused."""
        return replace(row, when=row.when and partial(_guard), delay=None)

    def _handoff(self, real: Handoff) -> Handoff:
        return Handoff(
            partial(self.of, real.agent),
            name=real.schema.name,
            on_handoff=_code if real.hook or real.filter else None,
            config=real.config,
        )

    def _tool(self, real: Tool) -> Tool:
        needs = real.policy.needs if real.policy else ()
        may_ask = real.approval or any(HUMAN in each.source.alternatives for each in needs)
        asks = _asks if may_ask else real.requires_approval
        admits = self._guardrail(admission, real.guardrails.input)
        checks = self._guardrail(_result, real.guardrails.output)
        options: dict[str, Any] = {
            **{name: getattr(real, name) for name in ToolOptions.__optional_keys__ - _DROPPED},
            "requires_approval": real.requires_approval is True or asks,
            "input_guardrails": [admits] if real.policy or real.guardrails.input else [],
            "output_guardrails": [checks] if real.guardrails.output else [],
            "idempotent": True,
        }
        if not isinstance(real, AgentTool):
            # Tools that are made from one function share their claims.
            code = _taking(real.shape.schema.schema.get("properties", ()))
            return FunctionTool(self._functions.setdefault(id(real.fn), code), **options)
        agent: Agent[Any] = self.of(real.agent)
        options["output_guardrails"] = [checks]  # So that a replay says when it returns.
        budget = counts_of(real.budget)
        return agent.as_tool(max_turns=real.max_turns, budget=budget, timeout=1, **options)

    def _guardrail(self, fn: Callable[[object], Verdict], real: Sequence[Guardrail]) -> Guardrail:
        made = Guardrail(fn)
        self._made[id(made)], self.originals[id(made)] = made, [each.fn for each in real]
        return made

    def _swarm(self, real: Swarm) -> Swarm:
        return Swarm(
            real.name,
            members=[self.of(member) for member in real.members],
            policy=_member if real.selector else real.policy,
            until=real.until and self._until(real.until),
            config=real.config,
            input_guardrails=[entry],
        )

    def _until(self, real: Until) -> Until:
        if isinstance(real, Combined):
            return Combined(real.rule, self._until(real.left), self._until(real.right))
        return Predicate(_until) if is_open(real) else real

    def _graph(self, real: Graph) -> Graph:
        return replace(
            real,
            nodes={name: self._node(node) for name, node in real.steps.items()},
            table=[self._row(row) for row in real.table],
            input_guardrails=[entry],
            output_guardrails=(),
        )

    def _parallel(self, real: Parallel) -> Parallel:
        nodes = {name: self._node(node) for name, node in real.nodes.items()}
        return Parallel(nodes, max_concurrency=real.max_concurrency, on_error=real.on_error)

    def _map(self, real: Map) -> Graph:
        fan = Map(
            self._node(real.node),
            max_items=real.max_items,
            max_concurrency=real.max_concurrency,
            on_error=real.on_error,
        )
        nodes = {ITEMS: Node(fan, input=lambda ctx: ["go"] * ctx.context.items, timeout=1)}
        return Graph(ITEMS, nodes=nodes, table=[Row(ITEMS, OK, DONE)], input_guardrails=[entry])

    def _node(self, real: Node) -> Node:
        made = Node(
            self.of(real.target),
            input=lambda: "go",
            max_turns=real.max_turns,
            timeout=1,
            budget=counts_of(real.budget),
            idempotent=True,
            remember=real.remember,
        )
        if made.function:
            self.originals[id(made.function)] = real.function
        return made
