"""What a spec file may hold. These models validate it and give its JSON Schema, and no more."""

from __future__ import annotations

from dataclasses import fields
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from haltwise.providers.errors import ErrorKind
from haltwise.providers.phrases import Phrases

MAX_DEFINITIONS = 200
MAX_CONDITIONS = 16

SHAPES = {
    "text": (str, "text"),
    "flag": (bool, "true or false"),
    "list": (list, "a list"),
    "mapping": (dict, "a mapping"),
}

FORM = "\0"
"""Begins the label that a form of `either` adds to an error's location."""


class Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: Any) -> Any:
        known = [each.alias or name for name, each in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                raise PydanticCustomError("unknown_key", "", {"key": key, "known": known})
        return given


def either(**forms: Any) -> Any:
    """A choice made by shape: one of `SHAPES`, or a mapping that has the form as a key.

    So a mistake is reported for the form that was meant, and not for each.
    """

    def choose(given: Any) -> str | None:
        keys = given if isinstance(given, dict) else ()
        fits = (f for f in forms if (isinstance(given, SHAPES[f][0]) if f in SHAPES else f in keys))
        return next((FORM + form for form in fits), None)

    choice = Discriminator(
        choose,
        custom_error_type="no_form",
        custom_error_message="",
        custom_error_context={"forms": " ".join(forms)},
    )
    union = reduce(or_, (Annotated[kind, Tag(FORM + form)] for form, kind in forms.items()))
    return Annotated[union, choice]


def about(description: str | None = None, **options: Any) -> Any:
    """An optional key."""
    return Field(None, description=description, **options)


Name = Annotated[str, Field(min_length=1)]
Ref = Annotated[str, Field(min_length=1, description="NAME in `code`, FILE.py:NAME or MODULE:NAME")]
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
OnError = Literal["stop", "collect"]

if TYPE_CHECKING:  # The choices among forms, which the end of this module makes at run time.
    Llm: TypeAlias = Any
    Text: TypeAlias = Any
    Guard: TypeAlias = Any
    Approval: TypeAlias = Any
    Tool: TypeAlias = Any
    Way: TypeAlias = Any
    Line: TypeAlias = Any
    Step: TypeAlias = Any
    Policy: TypeAlias = Any
    Condition: TypeAlias = Any
    Rule: TypeAlias = Any
    Sources: TypeAlias = Any
    PhraseTable: TypeAlias = Any


class Function(Part):
    function: Ref


class TextFile(Part):
    file: Name = Field(description="A UTF-8 file, relative to this one.")


class Budget(Part):
    cost_budget: Amount = about("US dollars.")
    token_budget: Natural = about("Input and output tokens together.")
    turn_budget: Natural = about("Model steps.")
    tool_call_budget: Natural = about()
    time_budget: Seconds = about("Seconds, not counting pauses.")
    repeat_budget: Count = about("Repeats of an identical call with an identical result.")


# Models.


class Price(Part):
    """US dollars per million tokens."""

    input: Amount
    output: Amount
    cached_input: Amount = about()
    cache_write: Amount = about()
    per_request: Amount = about("Dollars for each request.")
    tiers: list[Tier] = about()


class Tier(Part):
    above: Natural = Field(description="A request with more input tokens has this price.")
    price: Price


class Server(Part):
    base_url: str = about()
    api_key_env: Name = about("The environment variable that holds the key.")
    vendor: str = about("The service, such as vllm, where base_url does not tell it.")
    price: Price = about()


class OpenAIChat(Server):
    openai_chat: Name


class OpenAIResponses(Server):
    openai_responses: Name


class AnthropicMessages(Server):
    anthropic_messages: Name
    prompt_caching: bool = about()


class Local(Part):
    local: Name | None = Field(description="A GGUF file, folder or hub repository, or nothing.")
    file: Name = about("Which of a repository's GGUF files.")
    revision: Name = about()
    context_size: Count = about()
    max_output_tokens: Count = about()
    threads: Count = about()
    cache_dir: Name = about()


class Fallback(Part):
    fallback: list[Llm] = Field(min_length=1, description="Models, tried in order.")
    on: list[ErrorKind] = about("The errors that move on to the next. By default, all.")


class Object(Part):
    object: Ref


class RetryPolicy(Part):
    max_retries: Natural = about()
    initial_delay: Amount = about()
    multiplier: Amount = about()
    max_delay: Amount = about()
    jitter: Amount = about(le=1)
    kinds: list[ErrorKind] = about()
    delays: dict[ErrorKind, Amount] = about()
    max_retry_after: Amount = about()


class HistoryWindow(Part):
    max_turns: Count = about()
    max_tokens: Count = about()


class LLMConfig(Part):
    temperature: float = about()
    top_p: float = about()
    seed: int = about()
    stop: list[str] = about()
    max_output_tokens: Count = about()
    parallel_tool_calls: bool = about()
    timeout: Seconds = about("Seconds for one request.")
    extra_body: dict[str, Any] = about("Further fields of the request, in the provider's terms.")
    num_retries: Natural = about()
    retry_policy: RetryPolicy = about()
    history_window: HistoryWindow = about()


# Tools, guardrails, handoffs and rows.


class Guardrail(Function):
    run_in_parallel: bool = about("Let the first model request overlap it.")
    timeout: Seconds | None = about("30 seconds by default. null for none.")
    hold_text: bool = about("false streams text before the verdict.")


class Guarded(Part):
    input_guardrails: list[Guard] = about()
    output_guardrails: list[Guard] = about()


class ToolOptions(Guarded):
    name: Name = about()
    description: str = about("The function's docstring by default.")
    max_retries: Natural = about("Failures that go back to the model before it is disabled.")
    max_result_tokens: Count = about()
    max_calls: Count = about("Starts for each prompt.")
    timeout: Seconds = about()
    requires_approval: Approval = about("true, or a predicate of the call.")
    idempotent: bool = about("It may run again after a crash or a pause.")


class FunctionTool(ToolOptions):
    function: Ref


class AgentTool(ToolOptions):
    agent: Name
    max_turns: Count = about()
    budget: Budget = about()


class HandoffConfig(Part):
    on_error: Literal["raise", "continue"] = about()


class Handoff(Part):
    target: Name = Field(description="An agent.")
    name: Name = about("transfer_to_<target> by default.")
    description: str = about()
    input_type: Ref = about()
    input_filter: Ref = about()
    on_handoff: Ref = about()
    config: HandoffConfig = about()


class Row(Part):
    source: Name
    on: Name = Field(
        description="A tool, failed(tool), rejected(tool), REPLY or EXHAUSTED. In a graph, OK or "
        "ERROR."
    )
    to: Way = Field(description="A state, node or agent, or DONE.")
    when: Ref = about()
    limit: Count = about("How often the row may fire for each prompt.")
    delay: Amount = about("In a graph: seconds to wait before the next node.")


# Rules.


class Before(Part):
    before: list[Name] = Field(min_length=2, max_length=2, description="[first, then]")
    when: Ref = about()


class AtMost(Part):
    # A file has only lists, which a strict tuple refuses.
    at_most: tuple[Name, Annotated[Natural, Field(strict=True)]] = Field(
        strict=False, description="[tool, times]"
    )


class NeverAfter(Part):
    never_after: list[Name] = Field(min_length=2, max_length=2, description="[tool, after]")


class OnlyIn(Part):
    only_in: list[Name] = Field(min_length=2, description="[tool, state, ...]")


class OnlyAfter(Part):
    only_after: list[Name] = Field(min_length=2, description="[tool, state, ...]")


class Definition(Guarded):
    rules: list[Rule] = about("What `haltwise check` proves, and `haltwise fuzz` watches.")


# Agents.


class Stage(Part):
    instructions: Text = about()
    tools: list[Tool] = about()
    handoffs: list[Way] = about()
    llm: Llm = about("A name such as openai:gpt-5-mini or local, or a mapping.")
    llm_config: LLMConfig = about()
    output_type: Ref = about()


class State(Stage):
    max_turns: Count = about("Model steps for each visit. Then the event is EXHAUSTED.")
    can_reply: bool = about("If false, the model must act.")
    next_prompt: Name = about("The state in which a thread's next message starts.")


class Agent(Stage, Definition):
    start: Name = about("The initial state. It is needed if there are several.")
    states: dict[str, State | None] = about()
    table: list[Line] = about("The first matching row wins.")
    max_concurrent_tools: Count = about()
    phrases: PhraseTable = about("Replacements for the strings that the protocol forces.")


# Graphs.


class NodeOptions(Part):
    input: Ref = about("A function of the RunContext that gives the node its input.")
    max_turns: Count = about()
    timeout: Seconds = about()
    budget: Budget = about()
    idempotent: bool = about()


class RunNode(NodeOptions):
    run: Name = Field(description="An agent, graph, swarm or function.")


class FanOptions(NodeOptions):
    max_concurrency: Count = about()
    on_error: OnError = about()


class Parallel(FanOptions):
    parallel: dict[str, Step] = Field(min_length=1)


class Map(FanOptions):
    map: Step
    max_items: Count


class HumanInput(NodeOptions):
    ask: Text = Field(description="The question.")
    output_type: Ref = about()


class Graph(Definition):
    start: Name = about("The entry node. It is needed if there are several.")
    nodes: dict[str, Step] = Field(min_length=1)
    table: list[Line]
    max_steps: Count = about("Node visits in all. With it, a cycle needs no limit.")


# Swarms.


class MemberReplied(Part):
    member_replied: Name


class TextMentioned(Part):
    text_mentioned: Name


class ToolSucceeded(Part):
    tool_succeeded: Name


class MemberTurns(Part):
    member_turns: Count


class Predicate(Part):
    predicate: Ref


class AnyOf(Part):
    any: list[Condition] = Field(min_length=1, max_length=MAX_CONDITIONS)


class AllOf(Part):
    all: list[Condition] = Field(min_length=1, max_length=MAX_CONDITIONS)


class SwarmConfig(Part):
    max_handoffs: Natural = about()
    max_turns: Count = about()


class Swarm(Definition):
    members: list[Name] = Field(min_length=1, description="Agents. The first starts.")
    policy: Policy = about()
    until: Condition = about("With none, a reply ends the swarm.")
    config: SwarmConfig = about()
    history: Literal["shared", "own"] = about()


class SpecFile(Part):
    """Agents, graphs and swarms for haltwise."""

    schema_: str = about("For editors.", alias="$schema")
    code: Sources = about("The .py files or modules in which a bare NAME is looked up.")
    main: Name = about("The definition that is meant when none is named.")
    tools: dict[str, Tool] = about("Tools with options, for agents to list by name.")
    agents: dict[str, Agent | None] = about()
    graphs: dict[str, Graph] = about()
    swarms: dict[str, Swarm] = about()


if not TYPE_CHECKING:
    Llm = either(
        text=Name,
        openai_chat=OpenAIChat,
        openai_responses=OpenAIResponses,
        anthropic_messages=AnthropicMessages,
        local=Local,
        fallback=Fallback,
        object=Object,
    )
    Text = either(text=str, function=Function, file=TextFile)
    Guard = either(text=Ref, function=Guardrail)
    Approval = either(function=Function, flag=bool)
    Tool = either(text=Ref, function=FunctionTool, agent=AgentTool)
    Way = either(text=Name, target=Handoff)
    Line = either(mapping=Row, list=Annotated[list[Name], Field(min_length=3, max_length=3)])
    Step = either(text=Name, run=RunNode, parallel=Parallel, map=Map, ask=HumanInput)
    Policy = either(text=Literal["handoff", "round_robin"], function=Function)
    Condition = either(
        member_replied=MemberReplied,
        text_mentioned=TextMentioned,
        tool_succeeded=ToolSucceeded,
        member_turns=MemberTurns,
        predicate=Predicate,
        any=AnyOf,
        all=AllOf,
    )
    Rule = either(
        before=Before, at_most=AtMost, never_after=NeverAfter, only_in=OnlyIn, only_after=OnlyAfter
    )
    Sources = either(text=Name, list=list[Name])
    PhraseTable = create_model(
        "Phrases", __base__=Part, **{each.name: (str, about()) for each in fields(Phrases)}
    )
