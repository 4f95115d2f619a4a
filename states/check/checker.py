"""`check` itself: the rules, the findings, the bound, and what they rest on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from haltwise.budgets.config import DEFAULT_MAX_TURNS, BudgetConfig, require_count
from haltwise.budgets.errors import UsageError
from haltwise.states.agent import Agent
from haltwise.states.check.arguments import arguments_in
from haltwise.states.check.assumptions import assumptions
from haltwise.states.check.bound import bound_of
from haltwise.states.check.data import totals_in
from haltwise.states.check.findings import Inspector
from haltwise.states.check.flow import Child
from haltwise.states.check.graphs import Flows
from haltwise.states.check.index import Index
from haltwise.states.check.needs import policy_findings
from haltwise.states.check.prover import Prover
from haltwise.states.check.record import RecordOps
from haltwise.states.check.report import Report, Severity
from haltwise.states.check.rules import Rule, bind
from haltwise.states.check.survey import Survey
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
    index = Index(target)
    catalog = index.catalog
    catalog.require_sources()
    automata = bind(target, rules)
    record, survey = RecordOps(index), Survey()
    root = Child(Flows(record).make(target, root=True), target.name, max_turns, budget)
    prover, findings, proved = Prover(index, record, root, survey), [], []
    for rule, automaton in automata:
        if finding := prover.verdict(rule, automaton):
            findings.append(finding)
        else:
            proved.append((rule, automaton))
            findings += prover.unguarded(rule)
    findings += Inspector(target, root, survey).findings()
    findings += policy_findings(index, record, root.flow, survey)
    findings.sort(key=lambda finding: get_args(Severity).index(finding.severity))
    bound = replace(bound_of(root, survey, max_input_tokens), totals=totals_in(index))
    accounts = tuple(dict.fromkeys((*(budget.accounts if budget else ()), *catalog.accounts)))
    return Report(
        target.name,
        tuple(findings),
        bound,
        tuple(rule for rule, _ in proved),
        assumptions(index, proved, prover.assumed, bound, max_input_tokens, accounts),
        arguments_in(index),
        accounts,
        tuple(dict.fromkeys(f"{tool}({key.label})" for tool, key in catalog.store_keys)),
    )
