"""What is under test: a definition, the user's options, and where its values come from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypedDict

from hypothesis import strategies as st

from haltwise.budgets.config import DEFAULT_MAX_TURNS, BudgetConfig
from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import require_known
from haltwise.engine.effects import RunCode, RunInstructions
from haltwise.engine.options import Options
from haltwise.states.agent import Agent, AgentTool, State
from haltwise.states.callback import Callback
from haltwise.states.check import check
from haltwise.states.check.denials import can_deny
from haltwise.states.check.monitor import Monitor
from haltwise.states.check.report import Bound
from haltwise.states.check.rules import Rule
from haltwise.states.contents import all_agents, own_nodes
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph
from haltwise.states.guardrail import Guardrail, Judge
from haltwise.states.names import as_tuple, suggest
from haltwise.states.nodes import Fan
from haltwise.states.policy.catalog import Catalog, Member, origin_of
from haltwise.states.policy.sources import USER, FromCalls
from haltwise.states.policy.values import Path
from haltwise.states.row import PROMPT
from haltwise.states.swarm import Swarm
from haltwise.states.until import Predicate, TextMentioned
from haltwise.testing.audit import Audit, data_rules
from haltwise.testing.dice import T
from haltwise.testing.in_code import constants, records_of
from haltwise.testing.steps import RUN
from haltwise.testing.values import Strategy, Values, mostly

Examples = Sequence[Any] | Strategy


class SubjectOptions(TypedDict, total=False):
    """The options of `fuzz`, `assert_terminates` and `strategies.runs`.

    Attributes:
        rules: The checker's rules, which every run must keep.
        once: Tools and nodes, such as payments, that must not succeed twice for one prompt.
        invariants: Functions of each `RunResult`, or of a `RunContext` and it. One fails by
            raising, or by returning anything false but None.
        prompts: Examples or a strategy. By default they are generated.
        context_factory: Makes a new `context` for each run.
        results: By tool, node, guardrail or handler: examples, a strategy, or a function to call
            in its place. By agent or `Judge`: its model's answers. By `HumanInput`: the human's.
        arguments: By tool: examples or a strategy, of dicts, for the model to pass.
        real: The tools, nodes, guardrails, hooks and async instructions whose own code may run.
    """

    max_turns: int | None
    budget: BudgetConfig | None
    error_handlers: Mapping[str, Callable[..., Any]] | None
    rules: Sequence[Rule]
    once: Sequence[Any]
    invariants: Sequence[Callable[..., object]]
    prompts: Examples | None
    context: Any
    context_factory: Callable[[], Any] | None
    results: Mapping[Any, Examples | Callable[..., Any]]
    arguments: Mapping[Any, Examples]
    real: Sequence[Any]


class Subject:
    """A definition under test, with the user's options checked and looked up.

    Attributes:
        known: By name of a tool whose code runs: the records that the code can reach.
        once: The ids of the functions that must not succeed twice for one prompt.
        listed: Each list of examples that the user gave, by the strategy that stands for it.
    """

    def __init__(self, target: Agent[Any] | Graph | Swarm, options: SubjectOptions) -> None:
        require_known("The testing kit", options, SubjectOptions.__optional_keys__)
        if not isinstance(target, Agent | Graph | Swarm):
            raise UsageError(f"The target is an agent, graph or swarm, not {target!r}.")
        if options.get("context") is not None and options.get("context_factory"):
            raise UsageError("Give context or context_factory, not both.")
        self.target, self._options = target, options
        self.max_turns, self.budget = options.get("max_turns"), options.get("budget")
        if self.max_turns is None and isinstance(target, Agent):
            self.max_turns = DEFAULT_MAX_TURNS
        self.error_handlers = options.get("error_handlers")
        self.new_context = options.get("context_factory") or (lambda: options.get("context"))
        handlers = Options.of(None, self.max_turns, self.budget, self.error_handlers).handlers
        self._parts = [*_parts(target), *((key, each.fn) for key, each in handlers.items())]
        self.names = {RUN, *(name for name, _ in self._parts)}
        rules = as_tuple("rules", options.get("rules", ()), Rule)
        self.monitor = Monitor(target, rules)
        self._rules = data_rules(target, rules)
        self._catalog = Catalog.of(target)
        invariants = as_tuple("invariants", options.get("invariants", ()))
        self.invariants = [Callback.of(each, "An invariant", pure=True) for each in invariants]
        self._real = self._functions("real", options.get("real", ()))
        self.once = self._functions("once", options.get("once", ()))
        self.listed: dict[Strategy, Sequence[Any]] = {}
        self._results = self._by_part("results", options.get("results", {}))
        self._arguments = self._by_part("arguments", options.get("arguments", {}))
        prompts = options.get("prompts")
        self._prompts = None if prompts is None else self._strategy("prompts", prompts)
        self._made: dict[int, tuple[object, Any]] = {}
        self._by_schema: dict[str, Strategy] = {}
        # Now, as the runs may change what the tools' code can reach.
        self.known = {
            tool.name: records_of(self.code(_part_of(tool)))
            for tool in self._catalog.tools
            if self.code(_part_of(tool))
        }

    def _find(self, option: str, key: Any) -> list[Any]:
        inner = _part_of(key)
        found = [part for name, part in self._parts if key == name or inner == part]
        if not found:
            known = suggest(key, sorted(self.names - {RUN}))
            raise UsageError(f"{option}: {key!r} is no part of {self.target.name!r}. {known}")
        return found

    def _functions(self, option: str, keys: Sequence[Any]) -> set[int]:
        parts = [part for key in as_tuple(option, keys) for part in self._find(option, key)]
        for part in parts:
            if not callable(part):
                raise UsageError(f"{option} takes the user's own functions, not {part!r}.")
        return set(map(id, parts))

    def _by_part(self, option: str, given: Mapping[Any, Any]) -> dict[int, Any]:
        if not isinstance(given, Mapping):
            raise UsageError(f"{option} takes a dict, not {type(given).__name__}.")
        found = {}
        for key, value in given.items():
            for part in self._find(option, key):
                fake = option == "results" and callable(value) and callable(part)
                found[id(part)] = value if fake else self._strategy(f"{option}[{key!r}]", value)
        return found

    def _once_for(self, part: object, make: Callable[[], T]) -> T:
        """What `make` gave the first time. It goes by `id`, as a type may have no hash."""
        if id(part) not in self._made:
            self._made[id(part)] = part, make()
        made: T = self._made[id(part)][1]
        return made

    def _strategy(self, what: str, given: Any) -> Strategy:
        if isinstance(given, st.SearchStrategy):
            return given
        if not isinstance(given, list | tuple) or not given:
            raise UsageError(f"{what} takes a list of one or more examples, or a strategy.")
        self.listed[strategy := st.sampled_from(given)] = given
        return strategy

    # What the user chose for a part.

    def code(self, fn: Any) -> Any:
        """What may run for the user's function: itself, a fake, or None."""
        if id(fn) in self._real:
            return fn
        fake = self._results.get(id(fn))
        return fake if callable(fake) else None

    def can_deny(self, guardrail: Guardrail) -> bool:
        """`check` counts on a guardrail whose code shows that it never denies."""
        return self._once_for(guardrail, lambda: can_deny([guardrail]))

    def given_results(self, part: object) -> Strategy | None:
        given = self._results.get(id(part))
        return given if isinstance(given, st.SearchStrategy) else None

    def given_arguments(self, part: object) -> Strategy | None:
        return self._arguments.get(id(_part_of(part)))

    # Generated values.

    @cached_property
    def values(self) -> Values:
        return Values(_constants(self.target))

    def of_type(self, kind: Any, what: str) -> Strategy:
        return self._once_for(kind, lambda: self.values.of_type(kind, what))

    def results_of(self, effect: RunCode, what: str) -> Strategy:
        if isinstance(effect, RunInstructions):
            return self.values.text
        return self._once_for(effect.callback, lambda: self._shaped(effect, what))

    def _shaped(self, effect: RunCode, what: str) -> Strategy:
        """Where its type leaves them open, results often have the fields that policies read."""
        made = self.of_type(effect.returns, what)
        paths = [path for source in self.reads.get(effect.name, ()) for path in _paths(source)]
        shaped = self.values.with_fields(paths, effect.returns)
        return made if shaped is None else mostly(shaped, made)

    def of_schema(self, schema: Mapping[str, Any]) -> Strategy:
        """Equal schemas share a strategy, and so a pool of values."""
        if (text := repr(schema)) not in self._by_schema:
            self._by_schema[text] = self.values.of_schema(schema)
        return self._by_schema[text]

    @cached_property
    def keywords(self) -> list[str]:
        """Words that `PROMPT` rows look for. A pool of generated text may hardly have them."""
        if self._prompts is not None or self.target.input_type not in (Any, str):
            return []
        guards = (row.guard for each in self.agents for row in each.table if row.on is PROMPT)
        found = (each for guard in filter(None, guards) for each in constants(guard.fn))
        return [each for each in found if isinstance(each, str)]

    def prompt_strategy(self) -> Strategy:
        if self._prompts is not None:
            return self._prompts
        kind = self.target.input_type
        return self.values.text if kind is Any else self.of_type(kind, "The graph's input")

    @cached_property
    def agents(self) -> list[Agent[Any]]:
        return all_agents(self.target)

    def aside_at(self, path: tuple[str, ...]) -> Definition | None:
        """The judge or summariser whose machine has this path, if one does."""
        if len(path) < 3 or not path[-2].startswith(("judge[", "summary[")):
            return None
        asides = (aside for each in self.target.reach for aside in each.asides())
        return next((each for each in asides if each.name == path[-1]), None)

    # Policies.

    @cached_property
    def watched(self) -> list[str]:
        """The names of the tools that have a policy, or a rule over data."""
        members = [member for rule in self._rules for member in rule.covers]
        names = [tool.name for tool in self._catalog.tools if tool.policy]
        return list(dict.fromkeys([*names, *(each.name for each in members if each.agent)]))

    @cached_property
    def involved(self) -> set[str]:
        """Those, and the names of the tools that their values may come from."""
        origins = (each for rule in self._rules for each in rule.origins)
        sources = (tool.name for tool in self._catalog.tools if tool.name in self.reads)
        return {*self.watched, *sources, *(e.name for e in origins if isinstance(e, Member))}

    @cached_property
    def is_about_threads(self) -> bool:
        """Whether it has what shows only over several prompts, or at a pause in a store."""
        rows = (row.on for agent in self.agents for row in agent.table)
        approvals = (tool.requires_approval for tool in self._catalog.tools)
        nodes = (node.remember for each in self.target.reach for _, node in own_nodes(each))
        return bool(self.watched or PROMPT in rows or USER in approvals or any(nodes))

    def new_audit(self) -> Audit | None:
        return Audit(self.target, self._rules) if self.watched or self._rules else None

    @cached_property
    def reads(self) -> dict[str, list[FromCalls]]:
        """By name of a tool or node: the sources that read its calls."""
        found: dict[str, list[FromCalls]] = {}
        for member in self._catalog.members:
            for source in member.policy.reads if member.policy else ():
                for name in self._catalog.family(source.tool, member.agent).names:
                    found.setdefault(name, []).append(source)
        return found

    # Limits.

    @cached_property
    def bound(self) -> Bound | None:
        return check(self.target, max_turns=self.max_turns, budget=self.budget).bound

    @cached_property
    def one_turn_limit(self) -> bool:
        """Whether only the run's own `max_turns` can give `MaxTurnsExceeded`."""
        return isinstance(self.target, Agent) and not any(
            part.max_turns
            for agent in self.agents
            for part in (*agent.states, *agent.plan.tools.values())
            if isinstance(part, State | AgentTool)
        )

    def with_more_turns(self, factor: int) -> Subject:
        """With `factor` times the turns, and no budget, handlers, rules, invariants or bound."""
        turns = self.max_turns and factor * max(self.max_turns, DEFAULT_MAX_TURNS)
        options = self._options.copy()
        options.update({"max_turns": turns, "budget": None, "rules": (), "once": ()})
        loose = Subject(self.target, options)
        loose.invariants, loose.error_handlers, loose.bound = [], None, None
        return loose


def _paths(source: FromCalls) -> list[Path]:
    return [source.steps, *(path for path, _ in source.filters)] if source.side == "result" else []


def _part_of(wrapper: Any) -> Any:
    """The agent or function inside a tool, node, guardrail or judge."""
    inner = wrapper.fn if isinstance(wrapper, Guardrail) else origin_of(wrapper)
    return inner.agent if isinstance(inner, Judge) else inner


def _parts(target: Definition) -> Iterator[tuple[str, Any]]:
    """Every agent, question and function that a step can be about, under each of its names."""
    for each in target.reach:
        if isinstance(each, Agent):
            yield each.name, each
            yield from ((name, _part_of(tool)) for name, tool in each.plan.tools.items())
            for stage in each.plan.stages.values():
                awaited = (RunInstructions(each.name, part) for part in stage.awaited_instructions)
                yield from ((effect.name, effect.callback.fn) for effect in awaited)
            yield from ((way.schema.name, way.hook.fn) for way in each.plan.handoffs if way.hook)
        for name, node in own_nodes(each):
            if node.function:
                yield from ((alias, node.function.fn) for alias in (name, node.function.name))
            elif not isinstance(node.target, Fan):
                yield name, node.target
        yield from ((rail.name, _part_of(rail)) for rail in _guardrails(each))


def _guardrails(owner: Definition) -> list[Guardrail]:
    tools = owner.plan.tools.values() if isinstance(owner, Agent) else ()
    sides = [owner.guardrails, *(tool.guardrails for tool in tools)]
    return [rail for each in sides for rail in (*each.input, *each.output)]


def _constants(target: Definition) -> Iterator[Any]:
    """The values that guards, approvals, verdicts, selectors and `until` may be looking for."""
    deciders: list[Callback | None] = []
    for each in target.reach:
        deciders += [rail.callback for rail in _guardrails(each) if rail.judge]
        if isinstance(each, Agent | Graph):
            deciders += [row.guard for row in each.table]
        if isinstance(each, Agent):
            deciders += [tool.approval for tool in each.plan.tools.values()]
        if isinstance(each, Swarm):
            deciders.append(each.selector)
            for leaf in each.until.leaves() if each.until else ():
                if isinstance(leaf, Predicate):
                    deciders.append(leaf.callback)
                elif isinstance(leaf, TextMentioned):
                    yield leaf.text
    for decider in filter(None, deciders):
        yield from constants(decider.fn)
