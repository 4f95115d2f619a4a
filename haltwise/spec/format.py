"""What a spec file may hold. These models validate it and give its JSON Schema, and no more.

A mapping takes its keys from the class that it builds, so a new option of a plain type needs no
change here. Only the keys whose form differs from Python's are written out.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

import haltwise as api
from haltwise.spec.forms import Amount, Count, Name, Natural, Ref, either, mapping, optional

MAX_DEFINITIONS = 200
MAX_CONDITIONS = 16


def _about(form: Any, description: str | None = None, **limits: Any) -> Any:
    return Annotated[form, Field(description=description, **limits)]


def _names(description: str, least: int, most: int | None = None) -> Any:
    return _about(list[Name], description, min_length=least, max_length=most)


Text: Any = either(text=str, function=Ref, file=_about(Name, "A UTF-8 file, relative to this one."))

# Models.


def _server(key: str, adapter: type) -> Any:
    variable = optional(Name, "The environment variable that holds the key.")
    own = {key: Name, "api_key_env": variable}
    return mapping(adapter.__name__, adapter, without="model api_key", **own)


Tier = mapping(
    "Tier",
    above=_about(Natural, "A request with more input tokens has this price."),
    price="Price",
)
Price = mapping("Price", api.Price)
Llm: Any = either(
    text=Name,
    openai_chat=_server("openai_chat", api.OpenAIChat),
    openai_responses=_server("openai_responses", api.OpenAIResponses),
    anthropic_messages=_server("anthropic_messages", api.AnthropicMessages),
    local=mapping(
        "Local",
        api.LocalLLM,
        without="model",
        local=_about(Name | None, "A GGUF file, folder or hub repository, or nothing."),
    ),
    fallback=mapping(
        "Fallback",
        api.FallbackLLM,
        fallback=_about("list[Llm]", "Models, tried in order.", min_length=1),
    ),
    object=Ref,
)

# Policies.

Names = either(text=Name, list=list[Name])
FromContext = mapping("FromContext", from_context=_about(Ref, "A function of the RunContext."))

_SOURCE_TOOL = _about(Name, "A tool's name, or FILE.py:NAME for a function.")
_COUNTING: dict[str, Any] = {
    "when": optional(Ref, "Only the calls whose result this function accepts count."),
    "last_call": optional(bool, "Only the tool's last call counts."),
}
_SOURCES = {
    "text": Literal["USER", "HUMAN", "ANYTHING"],
    "result_of": mapping(
        "ResultOf",
        result_of=_SOURCE_TOOL,
        path=optional(either(text=Name, function=Ref), "A field of the result, such as orders.id."),
        where=optional("dict[str, Sources]", "Keeps the records whose fields these sources give."),
        **_COUNTING,
    ),
    "argument_of": mapping(
        "ArgumentOf", argument_of=_SOURCE_TOOL, name=_about(Name, "The argument."), **_COUNTING
    ),
    "from_context": FromContext,
}
Alternative: Any = either(**_SOURCES, null=None)
Sources = either(**_SOURCES, list=_about(list[Alternative], "Any will do.", min_length=1))

Key = mapping("Key", api.Key, key=_about(Names, "The arguments. With none, it allows one call."))
KeyOrArgument: Any = either(text=Name, key=Key)
OncePer = either(text=Name, key=Key, list=_about(list[KeyOrArgument], min_length=1))

# Tools, guardrails, handoffs, rows and rules.

Approval = either(function=Ref, flag=bool, text=Literal["user", "USER"])
Guard = either(
    text=Ref,
    function=mapping("Guardrail", api.Guardrail, without="fn", function=Ref),
    judge=mapping("Judge", api.Judge, without="agent", judge=_about(Name, "An agent.")),
)
Tool = either(
    text=Ref,
    function=mapping("FunctionTool", api.FunctionTool, without="fn parameters", function=Ref),
    agent=mapping(
        "AgentTool", api.FunctionTool, api.Agent.as_tool, without="fn parameters", agent=Name
    ),
)
Way = either(text=Name, target=mapping("Handoff", api.Handoff, target=_about(Name, "An agent.")))

_EVENTS = (
    "A tool, failed(tool), rejected(tool), denied(tool), PROMPT, REPLY or EXHAUSTED. "
    "In a graph, OK or ERROR."
)
Line = either(
    mapping=mapping(
        "Row",
        api.Row,
        source=Name,
        on=_about(Name, _EVENTS),
        to=_about(Way, "A state, node or agent, or DONE."),
    ),
    list=_names("[source, on, to]", 3, 3),
)

Origin: Any = either(text=Name, from_context=FromContext)
Rule = either(
    comes_from=_about(list[Origin], "[tool, argument, origin, ...]", min_length=3),
    once=mapping("Once", once=Name, per=optional(Names, "The argument or arguments.")),
    # Before `at_most`, which is one of its keys.
    total=mapping("Total", total=Name, of=_about(Name, "The argument."), at_most=Amount),
    approved=Name,
    guarded=mapping("Guarded", guarded=Name, by=_about(Ref, "A guardrail.")),
    before=mapping("Before", before=_names("[first, then]", 2, 2), when=optional(Ref)),
    # A file has only lists, which a strict tuple refuses.
    at_most=_about(
        tuple[Name, Annotated[Natural, Field(strict=True)]], "[tool, times]", strict=False
    ),
    never_after=_names("[tool, after]", 2, 2),
    only_in=_names("[tool, state, ...]", 2),
    only_after=_names("[tool, state, ...]", 2),
)

# Agents, graphs and swarms.


def _definition(kind: type, **own: Any) -> Any:
    rules = optional("list[Rule]", "What `haltwise check` proves, and `haltwise fuzz` watches.")
    return mapping(kind.__name__, kind, without="name", **own, rules=rules)


def _node(title: str, *kinds: type, **own: Any) -> Any:
    return mapping(title, *kinds, api.Node, without="target node question", **own)


_START = optional(Name, "Where a run starts. It is needed if there are several to choose from.")

State = mapping("State", api.State, without="name")
Agent = _definition(api.Agent, start=_START, states=optional("dict[str, State | None]"))

Node = either(
    text=Name,
    run=_node("RunNode", run=_about(Name, "An agent, graph, swarm or function.")),
    parallel=_node("Parallel", api.Parallel, parallel=_about("dict[str, Node]", min_length=1)),
    map=_node("Map", api.Map, map="Node"),
    ask=_node("HumanInput", api.HumanInput, ask=_about(Text, "The question.")),
)
Graph = _definition(api.Graph, start=_START, nodes=_about("dict[str, Node]", min_length=1))

_CONDITIONS = _about("list[Until]", min_length=1, max_length=MAX_CONDITIONS)
Until = either(
    member_replied=Name,
    text_mentioned=Name,
    tool_succeeded=Name,
    member_turns=Count,
    predicate=Ref,
    any=_CONDITIONS,
    all=_CONDITIONS,
)
Swarm = _definition(
    api.Swarm,
    members=_names("Agents. The first starts.", 1),
    policy=optional(either(text=Literal["handoff", "round_robin"], function=Ref)),
    until=optional(Until, "With none, a reply ends the swarm."),
)

SpecFile = mapping(
    "SpecFile",
    schema_=optional(str, "For editors.", alias="$schema"),
    code=optional(Names, "The .py files or modules in which a bare NAME is looked up."),
    main=optional(Name, "The definition that is meant when none is named."),
    tools=optional("dict[str, Tool]", "Tools with options, for agents to list by name."),
    agents=optional("dict[str, Agent | None]"),
    graphs=optional("dict[str, Graph]"),
    swarms=optional("dict[str, Swarm]"),
)
