"""What a graph's states run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from types import GenericAlias
from typing import Any, Literal, TypeAlias

from haltwise.budgets.config import (
    DEFAULT_MAX_TURNS,
    BudgetConfig,
    require_amount,
    require_count,
    require_type,
)
from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import checks_keywords
from haltwise.states.agent import Agent
from haltwise.states.callback import Callback, return_type, value_type
from haltwise.states.definition import Definition
from haltwise.states.names import require_name
from haltwise.states.pickling import Rebuilt
from haltwise.states.swarm import Swarm
from haltwise.states.tool import FunctionTool
from haltwise.states.walk import walk

MAX_DEPTH = 50
"""How deeply graphs, `Parallel` and `Map` may nest."""

NodeLike: TypeAlias = "Node | Definition | Fan | HumanInput | Callable[..., Any]"
OnError = Literal["stop", "collect"]
Remembering = Mapping[tuple[str, ...], Definition]


@dataclass(frozen=True, slots=True)
class HumanInput:
    """A node that pauses the run with a question. Its output is the `Answer`'s value.

    Attributes:
        question: Text, or a plain function of the node's input.
        output_type: What the answer is validated as.
    """

    question: str | Callable[..., str]
    output_type: Any = Any
    wording: Callback | None = field(init=False, default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.question, str):
            object.__setattr__(self, "wording", Callback.of(self.question, "question", pure=True))


@checks_keywords
@dataclass(frozen=True, eq=False)
class Node(Rebuilt):
    """A node with options.

    Attributes:
        input: A plain function of the `RunContext` that gives the node its input.
        max_turns: Model steps for each visit: 10 by default for an agent or a function.
        timeout: Seconds for each visit.
        idempotent: For a function: it may run again after a crash or a pause.
        remember: For an agent or swarm: it keeps its history and states across visits and prompts.
    """

    target: Definition | Fan | HumanInput | Callable[..., Any]
    _: KW_ONLY
    input: Callable[..., Any] | None = None
    max_turns: int | None = None
    timeout: float | None = None
    budget: BudgetConfig | None = None
    idempotent: bool = False
    remember: bool = False

    mapper: Callback | None = field(init=False, repr=False)
    function: Callback | None = field(init=False, repr=False)
    returns: Any = field(init=False, repr=False)
    depth: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        require_count("max_turns", self.max_turns)
        require_amount("timeout", self.timeout)
        require_type("budget", self.budget, BudgetConfig)
        target, function = self.target, None
        if isinstance(target, FunctionTool):
            raise UsageError(
                f"The tool {target.name!r} cannot be a node, where its approval, guardrails and "
                "limits would not apply. Give it to an agent, or use its plain function, tool.fn."
            )
        if self.remember and not isinstance(target, Agent | Swarm):
            raise UsageError(
                f"Only an agent or a swarm can remember, not {target!r:.80}. Inside a graph, give "
                "remember=True to the Node of that agent."
            )
        if not isinstance(target, Definition | Fan | HumanInput):
            function = Callback.of(target, "A node that is not an agent, graph or swarm")
        if self.max_turns is None and (function or isinstance(target, Agent)):
            vars(self)["max_turns"] = DEFAULT_MAX_TURNS
        vars(self).update(
            mapper=self.input and Callback.of_context(self.input, "A node's input"),
            function=function,
            returns=return_type(function.fn) if function else Any,
            depth=getattr(target, "depth", 0) + 1,
        )
        if self.depth > MAX_DEPTH:
            raise UsageError(f"Nodes nest more than {MAX_DEPTH} deep. Flatten the graph.")

    @classmethod
    def of(cls, given: NodeLike) -> Node:
        return given if isinstance(given, Node) else cls(given)

    @property
    def input_type(self) -> Any:
        target = self.target
        if self.mapper or isinstance(target, HumanInput):
            return Any
        if self.function:
            return value_type(self.function)
        if isinstance(target, Fan):
            first = next(iter(target.nodes.values())).input_type
            return GenericAlias(list, first) if isinstance(target, Map) else first
        return getattr(target, "input_type", Any)

    def definitions(self) -> list[Definition]:
        """What this node runs, itself or in its branches."""
        nodes = walk([self], lambda node: node.branches.values())
        return [node.target for node in nodes if isinstance(node.target, Definition)]

    @property
    def branches(self) -> Mapping[str, Node]:
        """Those of a `Parallel`, or the one of a `Map`."""
        return self.target.nodes if isinstance(self.target, Fan) else {}

    def remembering(self) -> Remembering:
        """The agents and swarms that remember, by their paths below this node."""
        if not isinstance(self.target, Definition):
            return remembering_in(self.branches)
        return {(): self.target} if self.remember else getattr(self.target, "remembering", {})


def remembering_in(nodes: Mapping[str, Node]) -> Remembering:
    return {
        (name, *path): each
        for name, node in nodes.items()
        for path, each in node.remembering().items()
    }


class Fan:
    """A node of concurrent branches. With `on_error="collect"`, a failed one gives its error.

    Attributes:
        width: The most branches that it runs.
    """

    def __init__(
        self, nodes: Mapping[str, NodeLike], max_concurrency: int, on_error: OnError
    ) -> None:
        require_count("max_concurrency", max_concurrency, optional=False)
        if on_error not in ("stop", "collect"):
            raise UsageError(f'on_error is "stop" or "collect", not {on_error!r}.')
        for name in nodes:
            require_name("A branch", name)
        self.nodes: Mapping[str, Node] = {name: Node.of(node) for name, node in nodes.items()}
        self.max_concurrency = max_concurrency
        self.on_error = on_error
        self.width = len(self.nodes)
        self.depth = max(node.depth for node in self.nodes.values())


class Parallel(Fan):
    """A node that gives its input to every branch, and a dict of their outputs to the next node."""

    def __init__(
        self,
        branches: Mapping[str, NodeLike] | None = None,
        /,
        *,
        max_concurrency: int = 128,
        on_error: OnError = "stop",
        **named: NodeLike,
    ) -> None:
        if not isinstance(branches, Mapping | None) or not (branches or named):
            raise UsageError("Parallel needs named branches, as in Parallel(a=first, b=second).")
        super().__init__({**(branches or {}), **named}, max_concurrency, on_error)


class Map(Fan):
    """A node that runs `node` on each item of a list, and gives the outputs in the same order."""

    def __init__(
        self,
        node: NodeLike,
        *,
        max_items: int,
        max_concurrency: int = 16,
        on_error: OnError = "stop",
    ) -> None:
        require_count("max_items", max_items, optional=False)
        super().__init__({"item": node}, max_concurrency, on_error)
        self.node = self.nodes["item"]
        if self.node.remembering():
            raise UsageError("The items of a Map run at once, so no node in one can remember.")
        self.max_items = self.width = max_items
