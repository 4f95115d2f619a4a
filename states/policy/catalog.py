"""Which of a tree's tools and nodes a policy or a rule means, when it names one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property
from types import CellType, MethodType
from typing import Any, NamedTuple

from haltwise.budgets.config import Account
from haltwise.budgets.errors import UsageError
from haltwise.states.agent import AgentTool
from haltwise.states.callback import name_of
from haltwise.states.contents import all_agents, own_nodes
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph
from haltwise.states.hints import layers
from haltwise.states.names import suggest
from haltwise.states.nodes import Map, Node
from haltwise.states.policy.policy import Key, Need, Policy, Total
from haltwise.states.policy.sources import FromCalls, ToolRef
from haltwise.states.tool import FunctionTool, Tool, tool_name
from haltwise.states.walk import walk


class Member(NamedTuple):
    """A tool as one agent has it, or a node that is a function, which has no agent."""

    agent: Any
    name: str
    code: Tool | Node

    @property
    def label(self) -> tuple[str | None, str]:
        return self.agent and self.agent.name, self.name

    @property
    def tool(self) -> Tool | None:
        return None if isinstance(self.code, Node) else self.code

    @property
    def policy(self) -> Policy | None:
        return self.tool.policy if self.tool else None

    @property
    def needs(self) -> tuple[Need, ...]:
        return self.policy.needs if self.policy else ()

    @property
    def keys(self) -> tuple[Key, ...]:
        return self.policy.keys if self.policy else ()

    @property
    def totals(self) -> tuple[Total, ...]:
        return self.policy.totals if self.policy else ()

    def __str__(self) -> str:
        return f"{self.agent.name}.{self.name}" if self.agent else f"the node {self.name}"


class Family(NamedTuple):
    """The tools and nodes that are made from one function, and how their calls are on record.

    Attributes:
        names: Theirs, and those that they had `formerly`.
        others: The agents and names of different tools that have one of those names.
    """

    members: tuple[Member, ...]
    names: frozenset[str]
    others: frozenset[tuple[str | None, str]]

    @property
    def calls(self) -> object:
        """The same for families that have the same calls."""
        return self.names, self.others

    def has(self, agent: str | None, name: str) -> bool:
        return name in self.names and (agent, name) not in self.others

    def member_for(self, agent: str | None, name: str) -> Member | None:
        """The one that a call is of, or else one that is like it."""
        own = (each for each in self.members if each.label == (agent, name))
        return next(own, self.members[0] if self.members else None)


def _branches(named: tuple[str, Node]) -> Iterable[tuple[str, Node]]:
    """The items of a `Map` go by the name of the `Map`."""
    name, node = named
    return [(name, node.target.node)] if isinstance(node.target, Map) else node.branches.items()


class Catalog:
    """The tools and nodes of a run's target, and of the targets of the runs around it."""

    _sound = False

    def __init__(self, *targets: Definition) -> None:
        self.targets = targets
        self.members = [
            Member(agent, name, tool)
            for target in targets
            for agent in all_agents(target)
            for name, tool in agent.plan.tools.items()
        ]
        graphs = (each for target in targets for each in target.reach if isinstance(each, Graph))
        for graph in graphs:
            nodes = walk(graph.steps.items(), _branches)
            self.members += (Member(None, name, node) for name, node in nodes if node.function)
        codes = dict.fromkeys(each.code for each in self.members)
        self.tools: list[Tool] = [each for each in codes if not isinstance(each, Node)]
        self.claiming = [each for each in self.tools if each.policy and each.policy.has_claims]
        self._families: dict[tuple[Any, Any], Family] = {}

    @classmethod
    def of(cls, target: Definition) -> Catalog:
        if "_catalog" not in vars(target):
            vars(target)["_catalog"] = cls(target)
        catalog: Catalog = vars(target)["_catalog"]
        return catalog

    @cached_property
    def accounts(self) -> list[Account]:
        """Those in the budgets of its nodes and tools."""
        nodes = [n for t in self.targets for each in t.reach for _, n in own_nodes(each)]
        budgets = (getattr(each, "budget", None) for each in (*nodes, *self.tools))
        return [account for each in budgets if each for account in each.accounts]

    @cached_property
    def store_keys(self) -> list[tuple[str, Key]]:
        """Each key with `scope="store"`, after the name of its tool."""
        return [(t.name, key) for t in self.claiming if t.policy for key in t.policy.store_keys]

    @property
    def needs_accounts(self) -> bool:
        return bool(self.accounts or self.store_keys)

    def family(self, named: ToolRef, near: Any = None) -> Family:
        """A name means the tool of the agent `near`, if that has one."""
        key = (named, near if isinstance(named, str) else None)
        if key not in self._families:
            self._families[key] = self._find(named, near)
        return self._families[key]

    def families(self, named: Sequence[ToolRef], near: Any) -> list[Family]:
        """For `ctx.calls`. A misspelt name would pass for a tool that was never called."""
        for each in named:
            if isinstance(each, str) and not self.family(each, near).members:
                known = suggest(each, dict.fromkeys(member.name for member in self.members))
                raise UsageError(f"ctx.calls: no tool or node is named {each!r}. {known}")
        return [self.family(each, near) for each in named]

    def made_from(self, *given: Any) -> list[Member]:
        """Those that run the function or agent of one of `given`, as it is or wrapped."""
        wanted = [*map(origin_of, given)]
        keys = {*map(_identity, wanted)}
        likely = self.members if None in keys else self._among(self._by_layer, (*keys, None))
        return [m for m in likely if any(each in wanted for each in layers_of(m.code))]

    def named(self, *names: str) -> list[Member]:
        return self._among(self._by_name, names)

    def uses_of(self, codes: Iterable[Tool | Node]) -> list[Member]:
        """Each use of these tools and nodes."""
        return self._among(self._by_code, codes)

    def _among(self, places: Mapping[object, list[int]], keys: Iterable[object]) -> list[Member]:
        found = {at for key in keys for at in places.get(key, ())}
        return [self.members[at] for at in sorted(found)]

    def _places(self, keys: Callable[[Member], Iterable[object]]) -> dict[object, list[int]]:
        places: dict[object, list[int]] = {}
        for at, member in enumerate(self.members):
            for key in keys(member):
                places.setdefault(key, []).append(at)
        return places

    @cached_property
    def _by_layer(self) -> dict[object, list[int]]:
        return self._places(lambda member: map(_identity, layers_of(member.code)))

    @cached_property
    def _by_name(self) -> dict[object, list[int]]:
        return self._places(lambda member: [member.name])

    @cached_property
    def _by_code(self) -> dict[object, list[int]]:
        return self._places(lambda member: [member.code])

    def _find(self, named: ToolRef, near: Any) -> Family:
        seeds: Sequence[Any] = [named]
        if isinstance(named, str):
            called = self.named(tool_name(named))
            own = [each for each in called if near and each.agent is near]
            seeds = [each.code for each in own or called]
        members = self.made_from(*seeds)
        made = [*seeds, *(each.code for each in members)]
        names = {each.name for each in members} or {tool_name(named)}
        names |= {name for t in made if isinstance(t, FunctionTool) for name in t.former_names}
        # A factory makes a new function for each agent, and that is still the one tool.
        codes, namesakes = set(map(_code, made)), self.named(*names)
        members += (m for m in namesakes if m not in members and _code(m.code) in codes)
        others = {each.label for each in namesakes}
        return Family((*members,), frozenset(names), frozenset(others - {m.label for m in members}))

    def require_sources(self) -> None:
        """Refuse a source whose name is no tool's, or whose path does not fit the tool named."""
        if self._sound:
            return
        for agent, name, code in self.members:
            policy = getattr(code, "policy", None)
            for source in policy.reads if policy else ():
                self._require_source(f"The tool {name!r}, needs", source, agent)
        self._sound = True

    def require_no_claims(self, called: Iterable[str]) -> None:
        """With no thread, nothing remembers what the calls in a prompt's history claimed."""
        names = set(called) if self.claiming else ()
        for tool in self.tools if names else ():
            inner = Catalog.of(tool.agent).claiming if isinstance(tool, AgentTool) else ()
            if (inner or tool in self.claiming) and self.family(tool).names.intersection(names):
                raise UsageError(
                    f"This prompt carries earlier calls of {tool.name}, and with no thread, "
                    "once_per and max_total would not count them. Keep the conversation in a "
                    "thread: pass checkpointer= and thread_id=, and send only the new message."
                )

    def _require_source(self, what: str, source: FromCalls, agent: Any) -> None:
        if not isinstance(source.tool, str):
            return
        members = self.family(source.tool, agent).members
        if not members:
            known = suggest(source.tool, dict.fromkeys(each.name for each in self.members))
            raise UsageError(f"{what}: {source!r} names no tool of {self.targets[0].name}. {known}")
        code = members[0].code
        source.require_fits(code if isinstance(code, FunctionTool) else origin_of(code))


def origin_of(code: Any) -> Any:
    """The function or agent that a tool or node is made from."""
    if isinstance(code, Node):
        return code.target
    return getattr(code, "agent", code.fn) if isinstance(code, FunctionTool) else code


def layers_of(code: Any) -> list[Any]:
    """Its origin, and whatever that wraps, down to the function that the user wrote."""
    origin = origin_of(code)
    return [*layers(origin)] if callable(origin) else [origin]


def _identity(layer: Any) -> int | None:
    """The same for layers that are equal. None for one that has its own idea of equality."""
    layer = layer.__func__ if isinstance(layer, MethodType) else layer
    equals: object = type(layer).__eq__
    return id(layer) if equals is object.__eq__ else None


def _code(code: Any) -> object:
    origin = origin_of(code)
    if not callable(origin):
        return origin.name
    for each in layers(origin):
        if address := getattr(each, "remote_address", None):  # All MCP tools have the same code.
            return address
    written = [*layers(origin)][-1]
    cells = getattr(written, "__closure__", None) or ()
    return getattr(written, "__code__", name_of(origin)), *map(_setting, cells)


def _setting(cell: CellType) -> object:
    """Tools that one factory made with different plain settings are different tools."""
    with suppress(ValueError):  # It is empty.
        if isinstance(value := cell.cell_contents, str | Enum):
            return value
    return None
