"""The options of one call to `Runner`, checked before anything runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from haltwise.budgets.config import BudgetConfig, require_count, require_type
from haltwise.budgets.errors import UsageError
from haltwise.budgets.ledger import Scope
from haltwise.engine.resolver import HANDLER_KEYS
from haltwise.providers.llm import LLM
from haltwise.providers.names import resolve_llm
from haltwise.states.agent import Agent, AgentTool
from haltwise.states.callback import Callback
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph
from haltwise.states.names import suggest
from haltwise.states.nodes import Fan, Node

Override = LLM | str | Callable[[LLM | None], LLM]


@dataclass(slots=True)
class Options:
    context: Any
    max_turns: int | None
    budget: BudgetConfig | None
    handlers: Mapping[str, Callback]
    override: Callable[[LLM | None], LLM] | None
    parent: Scope | None = None
    """A budget that several outermost runs share."""

    @classmethod
    def of(
        cls,
        context: Any = None,
        max_turns: int | None = None,
        budget: BudgetConfig | None = None,
        error_handlers: Mapping[str, Callable[..., Any]] | None = None,
        llm: Override | None = None,
    ) -> Options:
        require_count("max_turns", max_turns)
        require_type("budget", budget, BudgetConfig)
        require_type("error_handlers", error_handlers, Mapping)
        handlers = {}
        for key, handler in (error_handlers or {}).items():
            if key not in HANDLER_KEYS:
                raise UsageError(f"error_handlers has no key {key!r}. {suggest(key, HANDLER_KEYS)}")
            handlers[key] = Callback.of(handler, f"The {key} handler")
        model = resolve_llm(llm) if isinstance(llm, str) else llm
        if not (model is None or isinstance(model, LLM) or callable(model)):
            raise UsageError(f"llm takes an LLM, its name or a function, not {model!r}.")
        override = (lambda _: model) if isinstance(model, LLM) else model
        return cls(context, max_turns, budget, handlers, override)

    def model(self, own: LLM | None) -> LLM | None:
        return self.override(own) if self.override else own

    def preflight(self, target: Definition, priced: bool) -> None:
        """Refuse a missing model, or an unknown price under a cost budget, before any request."""
        if target not in _NEEDS:
            _NEEDS[target] = _needs(target)
        priced = priced or _limits_cost(self.budget)
        for agent, own, budgeted in _NEEDS[target]:
            model = self.model(own)
            if model is None:
                raise UsageError(
                    f'The agent {agent!r} has no model. Give it one, as in llm="local".'
                )
            require_type("The result of the llm function", model, LLM)
            for candidate in model.candidates if priced or budgeted else ():
                if candidate.price is None:
                    raise UsageError(
                        f"A cost_budget needs the price of {candidate.name} (agent {agent!r}), and "
                        "none is known. Give the model price=Price(input=..., output=...)."
                    )


_NEEDS: WeakKeyDictionary[Definition, list[tuple[str, LLM | None, bool]]] = WeakKeyDictionary()


def _needs(target: Definition) -> list[tuple[str, LLM | None, bool]]:
    """Each agent's models, and whether a part of `target` puts them under a cost budget."""
    budgeted = {part for each in target.reach for top in _budgeted(each) for part in top.reach}
    agents = [each for each in target.reach if isinstance(each, Agent)]
    for agent in agents:
        _ = agent.plan.team
    return [
        (agent.name, llm, agent in budgeted)
        for agent in agents
        for llm in {id(stage.llm): stage.llm for stage in agent.plan.stages.values()}.values()
    ]


def _budgeted(definition: Definition) -> Iterator[Definition]:
    if isinstance(definition, Agent):
        for tool in definition.plan.tools.values():
            if isinstance(tool, AgentTool) and _limits_cost(tool.budget):
                yield tool.agent
    elif isinstance(definition, Graph):
        nodes: list[Node] = list(definition.steps.values())
        for node in nodes:
            if _limits_cost(node.budget):
                yield from node.definitions()
            elif isinstance(node.target, Fan):
                nodes += node.target.nodes.values()


def _limits_cost(budget: BudgetConfig | None) -> bool:
    return budget is not None and budget.cost_budget is not None
