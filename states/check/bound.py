"""The most that one prompt can use: the heaviest way through each flow, held to its limits.

It assumes the worst of the model, which may put any number of calls in a reply, or spend a turn on
a tool that does not exist. So only limits that the engine enforces bring a figure down.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from haltwise.budgets.config import MAX_LOST_REQUESTS
from haltwise.budgets.money import to_atto, to_dollars
from haltwise.states.agent import Agent, AgentTool
from haltwise.states.check.agents import ANYWHERE, ASKED, OPEN, AgentFlow, admission_in, can_stall
from haltwise.states.check.denials import asks_human, can_deny
from haltwise.states.check.flow import (
    CALLS_LEFT,
    TURNS_LEFT,
    Child,
    Flow,
    Location,
    Move,
)
from haltwise.states.check.graphs import FanFlow, GraphFlow, LeafFlow, MapFlow
from haltwise.states.check.index import Code, in_play
from haltwise.states.check.paths import Weights, larger, plus, scaled, times
from haltwise.states.check.report import MEASURES, Bound
from haltwise.states.check.survey import Survey
from haltwise.states.check.worst import (
    BY_JUDGES,
    COST,
    INF,
    REQUESTS,
    SECONDS,
    TOKENS,
    TOOL_CALLS,
    TURNS,
    ZERO,
    Measurer,
    Worst,
    weights,
)
from haltwise.states.counters import Var, shared_limit
from haltwise.states.definition import Definition
from haltwise.states.guardrail import Guardrail
from haltwise.states.nodes import Node
from haltwise.states.tool import Tool

EXACT_SIZE = 4_000
"""Beyond this many combinations of a flow's counts, only those of a state's visit are followed."""
COARSE_SIZE = 60_000
"""Beyond this many, not even that is."""


def bound_of(root: Child, survey: Survey, max_input_tokens: int | None) -> Bound:
    usual, resumed = (
        _Bounder(survey, Measurer(max_input_tokens, lost)).of_child(root, INF, False)
        for lost in (0, MAX_LOST_REQUESTS)
    )
    return _as_bound(usual, _as_bound(resumed, None))


def _as_bound(worst: Worst, resumed: Bound | None) -> Bound:
    values: list[Any] = [None if amount == INF else amount for amount in worst.total[: SECONDS + 1]]
    if values[COST] is not None:
        values[COST] = to_dollars(values[COST])
    if values[SECONDS] is not None:
        values[SECONDS] = round(float(values[SECONDS]), 6)
    remedies = {
        REQUESTS: "A token_budget or cost_budget limits what they use",
        TOOL_CALLS: "Set that, or tool_call_budget",
        TOKENS: "Set token_budget",
        COST: "Set cost_budget",
        SECONDS: "Set that, or time_budget",
    }
    reasons = {
        MEASURES[at]: f"{worst.reasons.get(at, 'an agent is its own tool')}. {remedy}."
        for at, remedy in remedies.items()
        if values[at] is None
    }
    return Bound(**dict(zip(MEASURES, values, strict=True)), reasons=reasons, resumed=resumed)


def most_starts(root: Child, survey: Survey, codes: frozenset[Code]) -> float:
    """An upper bound on how often these tools and nodes start for one prompt."""
    return _Bounder(survey, Measurer(None, 0), codes).of_child(root, INF, False).total[TOOL_CALLS]


class _Bounder:
    """A calculator of the `Worst` of each flow.

    Given `only`, it counts nothing but the starts of those tools and nodes, as tool calls.
    """

    def __init__(
        self, survey: Survey, measurer: Measurer, only: frozenset[Code] | None = None
    ) -> None:
        self._survey, self._measurer, self._only = survey, measurer, only
        self._known: dict[tuple[object, ...], Worst] = {}
        self._open: set[Flow] = set()
        self._above: tuple[Guardrail, ...] = ()
        """The input guardrails of the machines under way, which a human's words must pass."""

    def of_child(self, child: Child, turns: float, queued: bool) -> Worst:
        """`queued`: under a token or cost ceiling, requests may have to wait for one another."""
        budget, turns = child.budget, min(turns, child.limits.get(TURNS_LEFT, INF))
        tokens = INF if not budget or budget.token_budget is None else budget.token_budget
        cost = INF if not budget or budget.cost_budget is None else to_atto(budget.cost_budget)
        for account in budget.accounts if budget else ():
            tokens = tokens if account.tokens is None else min(tokens, account.tokens)
            cost = cost if account.cost is None else min(cost, to_atto(account.cost))
        inner = self._flow(child.flow, turns, queued or min(tokens, cost) < INF)
        worst = Worst(inner.total, inner.turn, inner.rates, inner.holds_up)
        worst.cap(TURNS, turns)
        for measure, share in BY_JUDGES.items() if worst.turn != ZERO else ():
            worst.cap(measure, times(worst.total[TURNS], worst.turn[measure]) + worst.total[share])
        dearest, fee, cheapest = worst.rates
        if not any(isinstance(code, Node) for code in self._only or ()):  # No budget counts nodes.
            worst.cap(TOOL_CALLS, child.limits.get(CALLS_LEFT, INF))
        worst.cap(TOKENS, tokens)
        worst.cap(COST, cost)
        if cheapest > -INF:  # It asks a model.
            if worst.total[COST] < INF and cheapest:
                worst.cap(TOKENS, worst.total[COST] // -cheapest)
            fees = times(worst.total[REQUESTS], fee)
            worst.cap(COST, times(worst.total[TOKENS], dearest) + fees)
        for measure, share in BY_JUDGES.items():
            worst.cap(share, worst.total[measure])
        worst.cap(SECONDS, child.seconds or INF)
        worst.explain(inner.reasons)
        if isinstance(child.flow, LeafFlow) and child.flow.code and worst.total[SECONDS] == INF:
            worst.reasons[SECONDS] = f"the node {child.label or 'of a Map'} has no timeout"
        return worst

    def _flow(self, flow: Flow, turns: float, queued: bool) -> Worst:
        if flow in self._open:  # An agent is its own tool.
            assert isinstance(flow, AgentFlow)
            shares = BY_JUDGES.values() if any(e.asides() for e in flow.target.reach) else ()
            return Worst(weights(dict.fromkeys((*range(SECONDS + 1), *shares), INF)), holds_up=True)
        above = self._above
        key = (flow, turns, queued, above)
        if key not in self._known:
            self._open.add(flow)
            self._above = (*above, *self._input_guardrails(flow))
            worst = Worst()
            if isinstance(flow, AgentFlow):
                self._count_calls(worst, flow)
                if self._only is None:
                    self._agents(worst, flow, turns, queued)
            elif isinstance(flow, GraphFlow):
                self._graph(worst, flow, turns, queued)
            elif isinstance(flow, FanFlow):
                self._fan(worst, flow, turns, queued)
            elif isinstance(flow, LeafFlow) and flow.code:
                worst.add(SECONDS, INF)
                worst.add(TOOL_CALLS, flow.code in (self._only or ()))
            else:
                worst.hold_up()
                self._gate(worst, above)
            self._open.remove(flow)
            self._above = above
            self._known[key] = worst
        return self._known[key]

    def _input_guardrails(self, flow: Flow) -> Iterator[Guardrail]:
        if isinstance(flow, GraphFlow):
            yield from flow.graph.guardrails.input
        elif isinstance(flow, AgentFlow):
            for each in self._guarded(flow):
                yield from each.guardrails.input

    def _guarded(self, flow: AgentFlow) -> list[Definition]:
        """The agent or swarm, and each agent that can become active in it."""
        seats = (seat for _, seat, _ in self._survey.reach(flow).named("guardrail_in"))
        return [*dict.fromkeys((flow.target, *(seat.plan.agent for seat in seats)))]

    def _gate(
        self, worst: Worst, guardrails: Sequence[Guardrail], count: float = 1, reason: str = ""
    ) -> None:
        if guardrails:
            worst.repeat(worst.absorb(self._measurer.gate(guardrails)), count, reason)

    def _graph(self, worst: Worst, flow: GraphFlow, turns: float, queued: bool) -> None:
        reach, graph = self._survey.reach(flow), flow.graph
        used = {}
        for move in reach.moves:
            if move.child:
                used[move] = worst.absorb(self.of_child(move.child, turns, queued))
            elif move.edge and move.edge.row and move.edge.row.delay:
                used[move] = weights({SECONDS: float(move.edge.row.delay)})
        worst.repeat(self._heaviest(flow, [flow.start], {}, used))
        visits = (edge.ops for edge in graph.compiled.edges if edge.to in graph.steps)
        if (most := shared_limit(visits)) < INF:
            nodes = reduce(larger, (w for move, w in used.items() if move.child))
            delay = reduce(larger, (w for move, w in used.items() if not move.child), ZERO)
            worst.cap_all(scaled(most, plus(nodes, delay)))
        self._gate(worst, graph.guardrails.input)
        self._gate(worst, graph.guardrails.output)

    def _fan(self, worst: Worst, flow: FanFlow, turns: float, queued: bool) -> None:
        branches = [worst.absorb(self.of_child(child, turns, queued)) for child in flow.children]
        slots, longest = flow.fan.max_concurrency, max(each[SECONDS] for each in branches)
        worst.repeat(reduce(plus, branches), flow.width // len(branches))
        if worst.holds_up or (queued and worst.total[TURNS]):
            return  # Answers, verdicts or budget may reach the branches one at a time.
        if isinstance(flow, MapFlow) or slots >= flow.width:
            worst.cap(SECONDS, times(-(-flow.width // slots), longest))
        elif longest < INF:  # Every slot is busy until the branch that ends last has started.
            worst.cap(SECONDS, (worst.total[SECONDS] - longest) / slots + longest)

    def _count_calls(self, worst: Worst, flow: Flow) -> None:
        """Agents used as tools share the count of each tool's starts, so each is added once."""
        flows, tools = [flow], set()
        for each in flows:
            for tool, (start, calls) in self._tools(each).items():
                if tool not in tools:
                    tools.add(tool)
                    if self._only is None or start.seen[0].subject in self._only:
                        worst.add(TOOL_CALLS, calls, _uncounted(tool))
                    if start.child:
                        flows.append(start.child.flow)

    def _tools(self, flow: Flow) -> dict[Tool, tuple[Move, float]]:
        """The tools that can start, each with a move that starts it and how often it may."""
        found = {}
        for at in self._survey.reach(flow).named("tool"):
            _, _, stage, tool = at
            found[tool] = flow.moves(at)[0], admission_in(stage, tool.name).most_starts
        return found

    def _agents(self, worst: Worst, flow: AgentFlow, turns: float, queued: bool) -> None:
        reach = self._survey.reach(flow)
        used = {m: worst.absorb(self._measurer.turn(*m.turn)) for m in reach.moves if m.turn}
        starts = [flow.start, *dict.fromkeys(move.to for move in reach.moves if move.prompts)]
        parked = (var for var in reach.variables if var.kind == "parked" and flow.goes_on)
        env = dict.fromkeys(parked, ANYWHERE)
        # If all turns are alike, it does not matter which of them the limit cuts off.
        if any(each != worst.turn for each in used.values()):
            env[TURNS_LEFT] = turns
        total = self._heaviest(flow, starts, env, used)
        own_turns = min(turns, total[TURNS])
        worst.repeat(tuple(map(min, total, scaled(own_turns, worst.turn))))

        for tool, (start, calls) in self._tools(flow).items():
            self._tool(worst, tool, calls, self._call(worst, tool, start.child, turns, queued))
        for *_, handoff in reach.named("handoff"):
            if handoff.hook:
                worst.add(SECONDS, INF, f"nothing times the on_handoff of {handoff.schema.name}")

        guarded = self._guarded(flow)
        for each in guarded:
            self._gate(worst, each.guardrails.input)
        agents = [each for each in guarded if isinstance(each, Agent)]
        outputs = [guardrail for agent in agents for guardrail in agent.guardrails.output]
        answers: float = 1
        if flow.members:
            self._gate(worst, flow.target.guardrails.output)
            # A member's turn takes a step, unless it finds its state exhausted, and the next then
            # does. Or it ends by a row for the prompt, which each agent hears once.
            answers = 2 * own_turns + sum(agent.plan.has_prompt_rows for agent in agents)
        self._gate(worst, outputs, answers + own_turns if can_deny(outputs) else answers)

    def _call(
        self, worst: Worst, tool: Tool, child: Child | None, turns: float, queued: bool
    ) -> Weights:
        """What one call uses, but for the calls under it, which `_count_calls` has added."""
        if not (child and isinstance(tool, AgentTool)):
            if not tool.timeout:
                worst.reasons.setdefault(SECONDS, f"the tool {tool.name} has no timeout")
            return weights({SECONDS: float(tool.timeout or INF)})
        each = worst.absorb(self.of_child(child, turns, queued))
        for agent in in_play(tool.agent):  # The flow of one that is its own tool has left some out.
            for stage in agent.plan.stages.values() if isinstance(agent, Agent) else ():
                worst.absorb(self._measurer.turn(agent.name, stage))
        return (*each[:TOOL_CALLS], 0, *each[TOOL_CALLS + 1 :])

    def _tool(self, worst: Worst, tool: Tool, calls: float, each: Weights) -> None:
        asks, uncounted = asks_human(tool), _uncounted(tool)
        if asks:
            worst.hold_up()
        worst.repeat(each, calls, uncounted)
        self._gate(worst, tool.guardrails.input, calls, uncounted)
        self._gate(worst, tool.guardrails.output, calls, uncounted)
        if asks or can_deny(tool.guardrails.input):
            how = "rejected" if asks else "denied"
            why = f"nothing counts the {how} calls of {tool.name}, which guardrails read"
            self._gate(worst, (*tool.guardrails.input, *(self._above if asks else ())), INF, why)

    def _heaviest(
        self, flow: Flow, starts: list[Location], env: dict[Var, Any], used: dict[Move, Weights]
    ) -> Weights:
        """`env` has the first values of variables. Turns are followed only if it has those."""
        if all(each == ZERO for each in used.values()):
            return ZERO
        counts = self._counts(flow)
        endless = frozenset(move for move in used if move.turn and can_stall(move.to))
        if TURNS_LEFT not in env:
            counts -= {TURNS_LEFT}
        sizes: dict[frozenset[Var], float] = {counts: EXACT_SIZE}
        if not endless:
            visits = frozenset(var for var in counts if var.lifetime == "visit")
            sizes |= {visits: COARSE_SIZE, frozenset(): INF}
        stops = frozenset() if TURNS_LEFT in counts else endless
        for tracked, size in sizes.items():
            begin = frozenset(item for item in env.items() if item[0] in tracked)
            if walks := self._survey.unfold(flow, (*starts,), begin, tracked, size, stops):
                return reduce(larger, walks.heaviest(used, ZERO)[: len(starts)])
        return scaled(INF, reduce(larger, used.values()))

    def _counts(self, flow: Flow) -> frozenset[Var]:
        """The variables that decide which ways one prompt can go."""
        reach = self._survey.reach(flow)
        calls = reach.named("tool")
        with_rows = {tool for _, _, stage, tool in calls if tool.name in stage.moving}
        # The counts of a tool that no row names cannot change which way a run goes.
        ignored = {at[-1] for at in calls} - with_rows
        counts = (v for v in reach.variables - {ASKED, OPEN, CALLS_LEFT} if v.owner not in ignored)
        # Earlier prompts may have set the others to anything.
        return frozenset(var for var in counts if var.lifetime != "thread" or var.kind == "parked")


def _uncounted(tool: Tool) -> str:
    return f"one reply may hold any number of calls, and {tool.name} has no max_calls"
