"""`check` itself: the rules, the findings, the bound, and what they rest on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import get_args

from haltwise.budgets.config import DEFAULT_MAX_TURNS, BudgetConfig, require_count
from haltwise.budgets.errors import UsageError
from haltwise.states.agent import Agent, AgentTool
from haltwise.states.check.bound import bound_of, most_starts
from haltwise.states.check.findings import Inspector, listed
from haltwise.states.check.flow import Call
from haltwise.states.check.graphs import Flows, LeafFlow
from haltwise.states.check.report import Bound, Finding, Report, Severity
from haltwise.states.check.rules import AtMost, Judge, NeverAfter, Rule, bind
from haltwise.states.check.search import counterexample
from haltwise.states.check.survey import Survey
from haltwise.states.check.walk import TooLarge
from haltwise.states.definition import Definition


def report_on(
    target: Definition,
    rules: Sequence[Rule],
    max_turns: int | None,
    budget: BudgetConfig | None,
    max_input_tokens: int | None,
) -> Report:
    if not isinstance(target, Definition):
        raise UsageError(f"check takes an Agent, a Graph or a Swarm, not {target!r}.")
    if not isinstance(budget, BudgetConfig | None):
        raise UsageError(f"budget takes a BudgetConfig, not {budget!r}.")
    require_count("max_turns", max_turns)
    require_count("max_input_tokens", max_input_tokens)
    if isinstance(target, Agent):
        max_turns = max_turns or DEFAULT_MAX_TURNS
    elif max_turns is not None:
        raise UsageError(
            "A graph or swarm is run with no max_turns. Set it on a Node or in SwarmConfig, or "
            "pass budget=BudgetConfig(turn_budget=...)."
        )
    judges = bind(target, rules)
    root, survey = Call(Flows().make(target, root=True), target.name, max_turns, budget), Survey()
    inspector = Inspector(target, root, survey)
    verdicts = [(rule, _verdict(root, survey, rule, judge)) for rule, judge in judges]
    findings = [*(finding for _, finding in verdicts if finding), *inspector.findings()]
    findings.sort(key=lambda finding: get_args(Severity).index(finding.severity))
    proved = tuple(rule for rule, finding in verdicts if finding is None)
    bound = bound_of(root, survey, max_input_tokens)
    nodes = [
        move.call.label or "a Map's"
        for flow in inspector.uses
        for move in survey.reach(flow).moves
        if move.call and isinstance(move.call.flow, LeafFlow) and move.call.flow.waits_for_code
    ]
    assumed = _assumptions(target, nodes, proved, bound, max_input_tokens)
    return Report(target.name, tuple(findings), bound, proved, tuple(assumed))


def _verdict(root: Call, survey: Survey, rule: Rule, judge: Judge) -> Finding | None:
    name = root.flow.name
    if judge.ceiling is not None and most_starts(root, survey, judge.counted) <= judge.ceiling:
        return None  # Adding up is enough, however high the count.
    try:
        trace = counterexample(root, judge)
    except TooLarge:
        message = (
            f"{rule!r} is neither proved nor broken: it depends on too many combinations of "
            "counts. Lower the limits, or check the parts one by one."
        )
        return Finding("unproved_rule", "error", name, repr(rule), message, rule)
    if trace is None:
        return None
    message = f"{rule!r} is broken by this run:"
    return Finding("broken_rule", "error", name, repr(rule), message, rule, lambda: trace)


def _assumptions(
    target: Definition,
    nodes: list[str],
    proved: tuple[Rule, ...],
    bound: Bound,
    max_input_tokens: int | None,
) -> Iterator[str]:
    agents = [each for each in target.reach if isinstance(each, Agent)]
    tools = [tool for agent in agents for tool in agent.plan.tools.values()]
    hooks = [each.hook.name for agent in agents for each in agent.plan.handoffs if each.hook]
    code = [*(tool.name for tool in tools if not isinstance(tool, AgentTool)), *nodes, *hooks]
    if code:
        yield (
            f"The code of {listed(code)} starts no run and calls no tool by itself. "
            "If it starts a run, only the limits bound that, and no rule covers it."
        )
    functions: dict[str, list[object]] = {}
    for tool in tools:
        known, code_of = functions.setdefault(tool.name, []), getattr(tool, "agent", tool.fn)
        if code_of not in known:
            known.append(code_of)
    if proved and (shared := [name for name, known in functions.items() if len(known) > 1]):
        yield f"Tools that share a name are one tool to a rule: {listed(shared)}."
    if any(isinstance(rule, AtMost) for rule in proved):
        yield "For at_most, a call that runs again after a crash or a pause is still one call."
    if any(isinstance(rule, NeverAfter) for rule in proved):
        yield "For never_after, a call that raises or is cut off has not had its effect."
    if lacking := [a.name for a in agents if any(not s.llm for s in a.plan.stages.values())]:
        yield f"The model that Runner is given for {listed(lacking)} has no fallbacks."
    if max_input_tokens:
        yield f"No request is charged for more than {max_input_tokens:,} input tokens."
    if bound.tokens or bound.cost:
        yield "Providers keep to the output cap, and bill no more input than was reserved."
    if bound.seconds:
        yield "Stores, listeners and error handlers take no time, and no call is entered twice."
