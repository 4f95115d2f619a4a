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
from haltwise.providers.config import LLMConfig
from haltwise.providers.llm import LLM, Ceiling
from haltwise.providers.names import resolve_llm
from haltwise.states.agent import Agent, AgentTool
from haltwise.states.callback import Callback
from haltwise.states.contents import all_agents, own_nodes
from haltwise.states.definition import Definition
from haltwise.states.names import suggest

Override = LLM | str | Callable[[LLM | None], LLM]


@dataclass(slots=True)
class Options:
    """What the core needs of the options that a run was given."""

    context: Any
    max_turns: int | None
    budget: BudgetConfig | None
    handlers: Mapping[str, Callback]
    override: Callable[[LLM | None], LLM] | None
    start_in: str | None = None
    store: Any = None
    """The `Checkpointer` of the outermost run, for accounts."""
    prompt_id: str | None = None
    pool: Scope | None = None
    """A budget that several outermost runs share."""
    private: bool = False
    """A nested run that may be another user's, and so shares nothing but limits."""

    @classmethod
    def of(
        cls,
        context: Any = None,
        max_turns: int | None = None,
        budget: BudgetConfig | None = None,
        error_handlers: Mapping[str, Callable[..., Any]] | None = None,
        llm: Override | None = None,
        start_in: str | None = None,
        _store: Any = None,
        _prompt_id: str | None = None,
    ) -> Options:
        if not (start_in is None or isinstance(start_in, str)):
            raise UsageError(f"start_in takes the name of a state, not {start_in!r:.80}.")
        require_count("max_turns", max_turns)
        require_type("budget", budget, BudgetConfig)
        require_type("error_handlers", error_handlers, Mapping)
        handlers = {}
        for key, handler in (error_handlers or {}).items():
            if key not in HANDLER_KEYS:
                raise UsageError(f"error_handlers has no key {key!r}. {suggest(key, HANDLER_KEYS)}")
            handlers[key] = Callback.of(handler, f"The {key} handler")
        override = None if llm is None else _override(llm)
        return cls(context, max_turns, budget, handlers, override, start_in, _store, _prompt_id)

    def model(self, own: LLM | None) -> LLM | None:
        return self.override(own) if self.override else own

    def preflight(self, target: Definition, priced: bool, capped: bool = False) -> None:
        """Refuse a missing model, or one that cannot be held to a ceiling, before any request.

        `priced` and `capped` say that an outer run has a cost ceiling, or a ceiling of either kind.
        """
        needs = _NEEDS.get(target)
        if needs is None:
            needs = _NEEDS[target] = _needs(target)
        outer = "cost_budget" if priced else "token_budget" if capped else None
        ceilings = (outer, self.budget and _ceiling(self.budget))
        for agent, own, config, inner in needs:
            model = self.model(own)
            if model is None:
                raise UsageError(
                    f'The agent {agent!r} has no model. Give it one, as in llm="local".'
                )
            if model is not own:
                require_type("The result of the llm function", model, LLM)
            if "cost_budget" in ceilings or "cost_budget" in inner:
                _require_bounded(agent, model, config, "cost_budget")
            elif "token_budget" in ceilings or inner:
                _require_bounded(agent, model, config, "token_budget")


def _override(llm: Override) -> Callable[[LLM | None], LLM]:
    model = resolve_llm(llm) if isinstance(llm, str) else llm
    if isinstance(model, LLM):
        return lambda _: model
    if not callable(model):
        raise UsageError(f"llm takes an LLM, its name or a function, not {model!r}.")
    return model


def require_store(store: Any) -> None:
    if store is None or not store.keeps_accounts:
        lacks = f"{type(store).__name__} keeps none" if store else "this run has none"
        raise UsageError(
            f'Accounts, and keys with scope="store", are kept in the run\'s store, and {lacks}. '
            "Pass one, such as SQLiteCheckpointer(path), as Runner's checkpointer= or "
            "HaltwisePlugin's store=."
        )


def _require_bounded(agent: str, model: LLM, config: LLMConfig, ceiling: Ceiling) -> None:
    for candidate in model.candidates:
        if reason := candidate.why_unbounded(config, ceiling):
            raise UsageError(
                f"{candidate.name} (agent {agent!r}) cannot be held to a {ceiling}: {reason}"
            )
        if ceiling == "cost_budget" and candidate.price is None:
            raise UsageError(
                f"A cost_budget needs the price of {candidate.name} (agent {agent!r}), and "
                "none is known. Give the model price=Price(input=..., output=...)."
            )


_ModelUse = tuple[str, LLM | None, LLMConfig, set[Ceiling]]
_NEEDS: WeakKeyDictionary[Definition, list[_ModelUse]] = WeakKeyDictionary()


def _needs(target: Definition) -> list[_ModelUse]:
    """Each agent's models with their settings, and the ceilings that parts of `target` set."""
    under: dict[Definition, set[Ceiling]] = {each: set() for each in target.reach}
    for each in target.reach:
        for top, ceiling in _budgeted(each):
            for part in top.reach:
                under[part].add(ceiling)
    needs: dict[object, _ModelUse] = {}
    for agent in all_agents(target):
        _ = agent.plan.team
        for stage in agent.plan.stages.values():
            need = (agent.name, stage.llm, stage.config, under[agent])
            needs[agent, id(stage.llm), id(stage.config)] = need
    return list(needs.values())


def _budgeted(definition: Definition) -> Iterator[tuple[Definition, Ceiling]]:
    if isinstance(definition, Agent):
        for tool in definition.plan.tools.values():
            if isinstance(tool, AgentTool) and (ceiling := _ceiling(tool.budget)):
                yield tool.agent, ceiling
    for _, node in own_nodes(definition):
        if ceiling := _ceiling(node.budget):
            yield from ((each, ceiling) for each in node.definitions())


def _ceiling(budget: BudgetConfig | None) -> Ceiling | None:
    """The budget's ceiling that asks most of a model: a cost can be bounded only if tokens can."""
    if budget is None or not budget.is_capped:
        return None
    return "cost_budget" if budget.is_priced else "token_budget"
