"""Agents, their states and their handoffs, as the user declares them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Never,
    TypeAlias,
    TypedDict,
    Unpack,
    overload,
)

from typing_extensions import TypeForm, TypeVar

from haltwise.budgets.config import BudgetConfig, require_count, require_type
from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import checks_keywords, require_known
from haltwise.providers.config import LLMConfig
from haltwise.providers.items import Message
from haltwise.providers.llm import LLM, Schema
from haltwise.providers.phrases import PHRASES, Phrases
from haltwise.states.callback import Callback, name_of
from haltwise.states.definition import Definition
from haltwise.states.guardrail import Guardrails, GuardrailSides
from haltwise.states.names import as_tuple, require_name
from haltwise.states.pickling import Rebuilt, picklable_target
from haltwise.states.row import Row, ToolEvent
from haltwise.states.schema import Shape, output_shape
from haltwise.states.tool import (
    FunctionTool,
    ToolLike,
    ToolOptions,
    distinct_tool_name,
    introduced,
    require_tool_name,
    safe_tool_name,
    tool_name,
)

if TYPE_CHECKING:
    from haltwise.states.plan import Plan
    from haltwise.states.table import Table

OutputT = TypeVar("OutputT", covariant=True, default=Any)
StateT = TypeVar("StateT", covariant=True, default=Never)
RowT = TypeVar("RowT", default=Never)
T = TypeVar("T")

Instructions = str | Callable[..., str | Awaitable[str]]
HandoffLike: TypeAlias = "Agent[Any] | Handoff | Callable[[], Agent[Any]]"


@dataclass(frozen=True, slots=True)
class HandoffConfig:
    """What a failed handoff does: "raise" a `HandoffError`, or "continue" with the same agent."""

    on_error: Literal["raise", "continue"] = "raise"

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "continue"):
            raise UsageError(f'on_error is "raise" or "continue", not {self.on_error!r}.')


@checks_keywords
@dataclass(frozen=True, eq=False, repr=False)
class Handoff(Rebuilt):
    """A way to another agent, which the model sees as a tool.

    Attributes:
        target: The agent, or a function that returns it, for cycles.
        name: `transfer_to_<target>` by default.
        input_type: What the model must pass. It goes to `on_handoff`.
        input_filter: A plain function from the messages so far to those that the target sees.
        on_handoff: A sync or async function, called before the target starts.
    """

    target: Agent[Any] | Callable[[], Agent[Any]]
    _: KW_ONLY
    name: str | None = None
    description: str | None = None
    input_type: Any = None
    input_filter: Callable[..., Sequence[Message]] | None = None
    on_handoff: Callable[..., object] | None = None
    config: HandoffConfig = field(default_factory=HandoffConfig)

    filter: Callback | None = field(init=False, repr=False)
    hook: Callback | None = field(init=False, repr=False)
    payload: Shape | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.target, Agent) and not callable(self.target):
            raise UsageError(
                f"A handoff goes to an agent, or a function that returns one, not {self.target!r}."
            )
        if self.name is not None:
            require_tool_name(self.name)
        require_type("config", self.config, HandoffConfig, optional=False)
        keep, hook = self.input_filter, self.on_handoff
        vars(self).update(
            filter=keep and Callback.of(keep, "input_filter", pure=True),
            hook=hook and Callback.of(hook, "on_handoff"),
            payload=self.input_type and output_shape(self.input_type, "input"),
        )

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"target": picklable_target(self.target)}

    def __repr__(self) -> str:
        return f"Handoff({name_of(self.target) if callable(self.target) else self.target!r})"

    @cached_property
    def agent(self) -> Agent[Any]:
        found = self.target if isinstance(self.target, Agent) else self.target()
        if not isinstance(found, Agent):
            raise UsageError(f"A handoff's target function returned {found!r}, not an agent.")
        return found

    @cached_property
    def schema(self) -> Schema:
        empty = {"type": "object", "properties": {}, "additionalProperties": False}
        written = self.name or self.agent.name
        name = tool_name(self.name) if self.name else safe_tool_name(f"transfer_to_{written}")
        shape = self.payload.schema.schema if self.payload else empty
        return Schema(name, shape, introduced(written, name, self.description))

    @cached_property
    def renamed(self) -> Handoff:
        """This handoff for a state in which another agent's name gives the same tool name."""
        if self.name:
            return self
        name = distinct_tool_name(f"transfer_to_{self.agent.name}")
        return replace(
            self, name=name, description=introduced(self.agent.name, "", self.description)
        )


def told_apart(handoffs: Sequence[Handoff]) -> list[Handoff]:
    """Only a name that clashes changes, because stored threads hold the others."""
    uses = Counter(name for name, _ in {(each.schema.name, each.agent.name) for each in handoffs})
    return [each.renamed if uses[each.schema.name] > 1 else each for each in handoffs]


class _SharedOptions(TypedDict, total=False):
    """The keywords that `State` and `Agent` share, for type checkers."""

    llm: LLM | str | None
    instructions: Instructions | None
    llm_config: LLMConfig | None
    tools: Sequence[ToolLike]
    handoffs: Sequence[HandoffLike]


class _StateOptions(_SharedOptions, total=False):
    """The keywords of `State`, for type checkers."""

    max_turns: int | None
    can_reply: bool
    next_prompt: str | None


@checks_keywords
@dataclass(frozen=True, eq=False)
class State(Rebuilt, Generic[StateT]):
    """A state of an agent's table.

    Its instructions, tools and handoffs add to the agent's. Its other fields replace them.

    Attributes:
        max_turns: Model steps for each visit. Then the event is `EXHAUSTED`.
        can_reply: If False, a reply costs a turn and is never the output.
        next_prompt: The state in which a thread's next message starts, if not this one.
    """

    name: str
    _: KW_ONLY
    instructions: Instructions | None = None
    tools: Sequence[ToolLike] = ()
    handoffs: Sequence[HandoffLike] = ()
    llm: LLM | str | None = None
    llm_config: LLMConfig | None = None
    output_type: TypeForm[StateT] | None = None
    max_turns: int | None = None
    can_reply: bool = True
    next_prompt: str | None = None

    if TYPE_CHECKING:

        @overload
        def __init__(
            self: State[Never],
            name: str,
            *,
            output_type: None = None,
            **options: Unpack[_StateOptions],
        ) -> None: ...
        @overload
        def __init__(
            self: State[T], name: str, *, output_type: TypeForm[T], **options: Unpack[_StateOptions]
        ) -> None: ...
        def __init__(self, name: str, **options: Any) -> None: ...

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"handoffs": [*map(picklable_target, self.handoffs)]}

    def __post_init__(self) -> None:
        require_name("A state", self.name)
        require_count(f"State {self.name!r}: max_turns", self.max_turns)
        vars(self).update(
            tools=as_tuple("tools", self.tools), handoffs=as_tuple("handoffs", self.handoffs)
        )


class _AgentOptions(_SharedOptions, total=False):
    """The keywords of `Agent`, for type checkers."""

    input_guardrails: Guardrails
    output_guardrails: Guardrails
    max_concurrent_tools: int
    phrases: Phrases


@checks_keywords
@dataclass(frozen=True, eq=False, repr=False)
class Agent(Definition, Generic[OutputT]):
    """An agent's frozen definition, for `Runner`. Without `states` it is the plain loop.

    Attributes:
        llm: An `LLM`, or a name such as "openai:gpt-5-mini" or "local".
        instructions: Text, or a sync or async function of the `RunContext`.
        max_concurrent_tools: How many calls of one reply run at once. 1 runs them in turn.
    """

    name: str
    _: KW_ONLY
    llm: LLM | str | None = None
    instructions: Instructions | None = None
    llm_config: LLMConfig | None = None
    tools: Sequence[ToolLike] = ()
    handoffs: Sequence[HandoffLike] = ()
    input_guardrails: Guardrails = ()
    output_guardrails: Guardrails = ()
    output_type: Any = None
    states: Sequence[State[Any]] = ()
    table: Sequence[Row] = ()
    max_concurrent_tools: int = 16
    phrases: Phrases = PHRASES

    plan: Plan = field(init=False)

    if TYPE_CHECKING:
        # The output is the agent's type, any state's, or what a row sends to DONE.
        # `states` and `table` have no defaults here, since pyright would add Unknown for them.
        @overload
        def __init__(
            self: Agent[str],
            name: str,
            *,
            output_type: None = None,
            **options: Unpack[_AgentOptions],
        ) -> None: ...
        @overload
        def __init__(
            self: Agent[T], name: str, *, output_type: TypeForm[T], **options: Unpack[_AgentOptions]
        ) -> None: ...
        @overload
        def __init__(
            self: Agent[str | StateT],
            name: str,
            *,
            output_type: None = None,
            states: Sequence[State[StateT]],
            **options: Unpack[_AgentOptions],
        ) -> None: ...
        @overload
        def __init__(
            self: Agent[T | StateT],
            name: str,
            *,
            output_type: TypeForm[T],
            states: Sequence[State[StateT]],
            **options: Unpack[_AgentOptions],
        ) -> None: ...
        @overload
        def __init__(
            self: Agent[str | StateT | RowT],
            name: str,
            *,
            output_type: None = None,
            states: Sequence[State[StateT]],
            table: Sequence[Row[RowT]],
            **options: Unpack[_AgentOptions],
        ) -> None: ...
        @overload
        def __init__(
            self: Agent[T | StateT | RowT],
            name: str,
            *,
            output_type: TypeForm[T],
            states: Sequence[State[StateT]],
            table: Sequence[Row[RowT]],
            **options: Unpack[_AgentOptions],
        ) -> None: ...
        def __init__(self, name: str, **options: Any) -> None: ...

    def __post_init__(self) -> None:
        from haltwise.states.plan import Plan

        require_name("An agent", self.name)
        require_type("phrases", self.phrases, Phrases, optional=False)
        require_count("max_concurrent_tools", self.max_concurrent_tools, optional=False)
        vars(self).update(
            tools=as_tuple("tools", self.tools),
            handoffs=as_tuple("handoffs", self.handoffs),
            states=as_tuple("states", self.states, State),
            table=as_tuple("table", self.table, Row),
            guardrails=GuardrailSides.of(self),
        )
        self._tell_agent_tools_apart()
        vars(self)["plan"] = Plan(self)
        for tool in self.plan.tools.values():
            if tool.is_method:
                raise UsageError(
                    f"The tool {tool.name!r} is a method, so take it from an instance of its class."
                )

    def _tell_agent_tools_apart(self) -> None:
        """Rename the tools of different agents whose names were shortened to the same one."""
        listed = [*self.tools, *(tool for state in self.states for tool in state.tools)]
        nested = [tool for tool in listed if isinstance(tool, AgentTool) and tool.named_by_default]
        uses = Counter(name for name, _ in {(tool.name, tool.agent.name) for tool in nested})
        renamed = {id(tool): tool.renamed() for tool in nested if uses[tool.name] > 1}
        if not renamed:
            return

        def swap(given: Any) -> Any:
            if isinstance(given, ToolEvent):
                return replace(given, tool=swap(given.tool))
            return renamed.get(id(given), given)

        vars(self).update(
            tools=tuple(map(swap, self.tools)),
            states=tuple(replace(each, tools=[*map(swap, each.tools)]) for each in self.states),
            table=tuple(replace(row, on=swap(row.on)) for row in self.table),
        )

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"handoffs": [*map(picklable_target, self.handoffs)]}

    @property
    def compiled(self) -> Table:
        return self.plan.table

    def parts(self) -> list[Definition]:
        nested = [tool.agent for tool in self.plan.tools.values() if isinstance(tool, AgentTool)]
        return [*(handoff.agent for handoff in self.plan.handoffs), *nested]

    def asides(self) -> list[Definition]:
        judges = [judge for tool in self.plan.tools.values() for judge in tool.guardrails.judges]
        summarisers = (stage.summariser for stage in self.plan.stages.values())
        return [*super().asides(), *judges, *filter(None, summarisers)]

    def as_tool(
        self,
        *,
        max_turns: int | None = None,
        budget: BudgetConfig | None = None,
        **options: Unpack[ToolOptions],
    ) -> AgentTool:
        """A tool that runs this agent on its one argument, `input`, within the caller's limits."""
        require_known("as_tool", options, {"max_turns", "budget", *ToolOptions.__optional_keys__})
        require_count("max_turns", max_turns)
        require_type("budget", budget, BudgetConfig)
        if "name" not in options:
            name = safe_tool_name(self.name)
            description = introduced(self.name, name, options.get("description"))
            options |= {"name": name, "description": description}
        return AgentTool(_nested, agent=self, max_turns=max_turns, budget=budget, **options)


def _nested(input: str) -> Any:
    raise UsageError("An agent's tool has no function to call. Use Runner.arun(agent, ...).")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AgentTool(FunctionTool[..., Any]):
    """What `Agent.as_tool` returns. The engine runs `agent` as a child machine."""

    agent: Agent[Any]
    max_turns: int | None = None
    budget: BudgetConfig | None = None

    @property
    def named_by_default(self) -> bool:
        return self.name == safe_tool_name(self.agent.name)

    def renamed(self) -> AgentTool:
        description = introduced(self.agent.name, "", self.description)
        return replace(self, name=distinct_tool_name(self.agent.name), description=description)
