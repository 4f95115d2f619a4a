"""An agent, checked and compiled once: what each state offers, and the table between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from haltwise.budgets.errors import UsageError
from haltwise.providers.config import DEFAULT_CONFIG, LLMConfig
from haltwise.providers.llm import LLM, Schema
from haltwise.providers.names import resolve_llm
from haltwise.states.agent import Agent, AgentTool, Handoff, State, told_apart
from haltwise.states.callback import Callback
from haltwise.states.counters import Admission, admission, for_one_prompt
from haltwise.states.guardrail import require_plain_agent
from haltwise.states.names import require_distinct, suggest
from haltwise.states.row import (
    DONE,
    EXHAUSTED,
    PROMPT,
    REPLY,
    Row,
    Signal,
    ToolEvent,
    require_each_can_fire,
)
from haltwise.states.run_table import (
    NEXT_PROMPT,
    PHASES,
    agent_table,
    parse_event,
    place,
    tool_event,
)
from haltwise.states.schema import Shape, output_shape
from haltwise.states.table import Table
from haltwise.states.tool import FunctionTool, Tool, ToolLike, tool_name
from haltwise.states.walk import walk


class _Caching:
    """A base that gives a slotted class the `__dict__` which `cached_property` needs."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Stage(_Caching):
    """One state with the agent's own settings merged in. A plain agent has one, named None.

    Attributes:
        declared: The `State` as the user wrote it, with the limits of each visit.
        moving: The tools that have a row here. A call to one runs alone.
        has_toolless_rows: It has a row for `PROMPT`, `REPLY` or `EXHAUSTED`.
        summariser: The agent of its history window.
        fixed_instructions: The whole text, unless there is none or a function supplies part of it.
        state_instructions: What the state adds, unless a function supplies it.
        prepares: A request may have to wait for a summary, or for its instructions.
        limited: The admission of each tool here that can be used up or disabled.
    """

    name: str | None
    declared: State[Any]
    instructions: tuple[str | Callback, ...]
    tools: Mapping[str, Tool]
    declared_handoffs: tuple[Handoff, ...]
    llm: LLM | None
    config: LLMConfig
    output_type: Any
    output: Shape | None
    max_turns: int | None
    can_reply: bool
    next_prompt: str | None
    moving: frozenset[str]
    has_toolless_rows: bool
    limited: Mapping[str, Admission]
    summariser: Agent[Any] | None
    fixed_instructions: str | None
    state_instructions: str
    awaited_instructions: tuple[Callback, ...]
    prepares: bool

    @cached_property
    def handoffs(self) -> Mapping[str, Handoff]:
        """By tool name. Late, because a target may be a function that cannot be called yet."""
        handoffs = told_apart(self.declared_handoffs)
        names = [handoff.schema.name for handoff in handoffs]
        where = "An agent" if self.name is None else f"The state {self.name!r}"
        require_distinct(where, "tools or handoffs", [*self.tools, *names])
        return dict(zip(names, handoffs, strict=True))

    @cached_property
    def offered(self) -> frozenset[str | Handoff]:
        """Its tools' names and its handoffs.

        A call must be offered both when the model makes it and when it starts.
        """
        return frozenset((*self.tools, *self.handoffs.values()))

    @cached_property
    def once_named(self) -> Mapping[str, Tool]:
        """Its tools, by their names and those that they had `formerly`."""
        former = {name: tool for tool in self.tools.values() for name in tool.former_names}
        return {**former, **self.tools}

    @cached_property
    def schemas(self) -> tuple[Schema, ...]:
        tools = (tool.shape.schema for tool in self.tools.values())
        return (*tools, *(handoff.schema for handoff in self.handoffs.values()))


def _limited(tools: Mapping[str, Tool]) -> dict[str, Admission]:
    limited = {name: rule for name, tool in tools.items() if (rule := admission(tool)).needs}
    for rule in limited.values():
        for_one_prompt(rule.needs + rule.on_start + rule.on_failure)
    return limited


class Plan:
    """An agent, checked and compiled. `peers` are the handoffs that a swarm gives a member."""

    def __init__(self, agent: Agent[Any], peers: Sequence[Handoff] = ()) -> None:
        self.agent = agent
        self.tools: dict[str, Tool] = {}
        self._where = f"Agent {agent.name!r}"
        self._shapes: dict[int, Shape] = {}
        self._handoffs: dict[int, Handoff] = {}
        require_distinct(self._where, "states", (state.name for state in agent.states))
        if agent.table and not agent.states:
            raise UsageError(f"{self._where} has a table but no states. Add states=[State(...)].")

        common = self._tools(agent.tools)
        self._states = {state.name: state for state in agent.states}
        self._listed = {state.name: common | self._tools(state.tools) for state in agent.states}
        self._require_sources()
        self._toolless = {row.source for row in agent.table if isinstance(row.on, Signal)}
        self._moving: dict[str, set[str]] = {name: set() for name in self._states}
        self._rows = [(row, self._event(row)) for row in agent.table]
        require_each_can_fire(self._where, self._rows)
        self.has_prompt_rows = any(row.on is PROMPT for row in agent.table)
        self._llm = self._model(agent.llm)
        self._peers = tuple(peers)
        stages = [self._stage(state, self._listed[state.name]) for state in agent.states]
        stages = stages or [self._stage(None, common)]
        self.stages = {stage.name: stage for stage in stages}
        self.first = stages[0]
        self.handoffs = (*self._handoffs.values(), *peers)
        for stage in stages:
            if all(isinstance(each.target, Agent) for each in stage.declared_handoffs):
                _ = stage.handoffs  # A clash of names shows now wherever it can.

    @cached_property
    def table(self) -> Table:
        return agent_table(self, [(row, on, self._row_handoff(row)) for row, on in self._rows])

    @cached_property
    def stage_at(self) -> Mapping[str, Stage]:
        """The stage that each of the table's states, but `done`, belongs to."""
        return {place(name, at): stage for name, stage in self.stages.items() for at in PHASES}

    def at_next_prompt(self, stage: Stage) -> Stage:
        """Where a later prompt begins, if the agent was left in `stage`."""
        edges = self.table.rows[place(stage.name, "tool_exec")].get(NEXT_PROMPT)
        return self.stage_at[edges[0].to] if edges else stage

    @cached_property
    def answering(self) -> frozenset[str]:
        """The tools whose result a row can make the output."""
        events = (parse_event(event) for row, event in self._rows if row.to is DONE)
        return frozenset(name for kind, name in events if kind == "returned")

    def guards_of(self, event: str) -> list[Callback]:
        """The `when` of each row for `event` that has one, in any state."""
        return [row.guard for row, on in self._rows if on == event and row.guard]

    @cached_property
    def guarded_tools(self) -> frozenset[str]:
        """The tools whose arguments an input guardrail covers: their own, or their agent's."""
        return frozenset(
            name
            for name, tool in self.tools.items()
            if tool.guardrails.input
            or (isinstance(tool, AgentTool) and tool.agent.guardrails.input)
        )

    @cached_property
    def team(self) -> Mapping[str, Agent[Any]]:
        """Every agent that handoffs can make active, by the name under which threads store it."""
        team: dict[str, Agent[Any]] = {}
        for plan in walk([self], lambda plan: [way.agent.plan for way in plan.handoffs]):
            for stage in plan.stages.values():
                _ = stage.handoffs
            name = plan.agent.name
            if team.setdefault(name, plan.agent) is not plan.agent:
                raise UsageError(
                    f"{self._where} can hand off to two agents named {name!r}. Rename one."
                )
        return team

    def _stage(self, state: State[Any] | None, tools: dict[str, Tool]) -> Stage:
        agent, own = self.agent, state or State("plain")
        if own.next_prompt is not None and own.next_prompt not in self._states:
            raise UsageError(
                f"{self._where}: next_prompt of {own.name!r} is {own.next_prompt!r}, which is not "
                f"a state. {suggest(own.next_prompt, self._states)}"
            ).at("states", own.name, "next_prompt")
        config = own.llm_config or agent.llm_config or DEFAULT_CONFIG
        if not isinstance(config, LLMConfig):
            raise UsageError(f"{self._where}: llm_config must be an LLMConfig, not {config!r}.")
        summariser = config.history_window.summarize if config.history_window else None
        if summariser is not None:
            require_plain_agent("A HistoryWindow's summarize", summariser)
        output_type = own.output_type or agent.output_type or str
        if output_type is not str and id(output_type) not in self._shapes:
            self._shapes[id(output_type)] = output_shape(output_type, agent.phrases.output_tool)
        handoffs = dict.fromkeys(map(self._handoff, (*agent.handoffs, *own.handoffs)))
        instructions = tuple(
            text if isinstance(text, str) else Callback.of_context(text, "instructions", pure=False)
            for text in (agent.instructions, own.instructions)
            if text
        )
        texts = [part for part in instructions if isinstance(part, str)]
        functions = [part for part in instructions if isinstance(part, Callback)]
        awaited = tuple(each for each in functions if each.is_async)
        return Stage(
            name=state.name if state else None,
            declared=own,
            instructions=instructions,
            fixed_instructions="\n\n".join(texts) if texts and not functions else None,
            state_instructions=own.instructions if isinstance(own.instructions, str) else "",
            awaited_instructions=awaited,
            prepares=bool(summariser or awaited),
            tools=tools,
            declared_handoffs=(*handoffs, *self._peers),
            llm=self._model(own.llm) or self._llm,
            config=config,
            output_type=output_type,
            output=self._shapes.get(id(output_type)) if own.can_reply else None,
            max_turns=own.max_turns,
            can_reply=own.can_reply,
            next_prompt=own.next_prompt,
            moving=frozenset(self._moving[own.name] if state else ()),
            has_toolless_rows=own.name in self._toolless,
            limited=_limited(tools),
            summariser=summariser,
        )

    def _model(self, llm: LLM | str | None) -> LLM | None:
        if llm is None or isinstance(llm, LLM):
            return llm
        if not isinstance(llm, str):
            raise UsageError(f"{self._where}: llm must be an LLM or its name, not {llm!r}.")
        return resolve_llm(llm)

    def _tools(self, given: Sequence[ToolLike]) -> dict[str, Tool]:
        tools = {}
        for each in given:
            known = self.tools.get(tool_name(each))
            if known is None:
                known = each if isinstance(each, FunctionTool) else FunctionTool(each)
            elif each is not known and (isinstance(each, FunctionTool) or each != known.fn):
                raise UsageError(f"{self._where} has two tools named {known.name!r}. Rename one.")
            tools[known.name] = self.tools[known.name] = known
        return tools

    def _require_sources(self) -> None:
        """A name that is none of this agent's tools may be another agent's, unless it is close."""
        for tool in self.tools.values():
            for source in tool.policy.reads if tool.policy else ():
                if not isinstance(name := source.tool, str):
                    continue
                if tool_name(name) in self.tools:
                    source.require_fits(self.tools[tool_name(name)])
                    continue
                from difflib import get_close_matches

                if close := get_close_matches(name, self.tools.keys() - {tool.name}, 1, 0.85):
                    raise UsageError(
                        f"{self._where}, the tool {tool.name!r}: {source!r} names no tool of this "
                        f"agent. Did you mean {close[0]!r}? Give another agent's tool as itself."
                    ).at("tools", tool.name, "needs", name)

    def _handoff(self, given: Any) -> Handoff:
        if id(given) not in self._handoffs:
            self._handoffs[id(given)] = given if isinstance(given, Handoff) else Handoff(given)
        return self._handoffs[id(given)]

    def _row_handoff(self, row: Row) -> Handoff | None:
        return None if isinstance(row.to, str | Signal) else self._handoff(row.to)

    def _event(self, row: Row) -> str:
        """Check a row, and give the name of its event."""

        def refuse(problem: str, *name: str) -> UsageError:
            number = self.agent.table.index(row)
            return UsageError(f"{self._where}, {row!r}: {problem}").at("table", number, *name)

        for name in (row.source, row.to):
            if isinstance(name, str) and name not in self._states:
                raise refuse(f"{name!r} is not a state. {suggest(name, self._states)}", name)
        if isinstance(row.to, Signal) and row.to is not DONE:
            raise refuse("a row goes to a state, an agent or DONE.")
        if isinstance(row.to, FunctionTool | State):
            raise refuse("a row goes to a state's name, an agent or DONE.")
        if row.delay is not None:
            raise refuse("delay is for the rows of a graph.")
        self._row_handoff(row)
        state = self._states[row.source]
        if row.on is REPLY and not state.can_reply:
            raise refuse(f"{state.name!r} has can_reply=False, so it has no REPLY.")
        if row.on is EXHAUSTED and state.max_turns is None:
            raise refuse(f"{state.name!r} is never exhausted. Give it max_turns.")
        if isinstance(row.on, Signal):
            if row.on not in (PROMPT, REPLY, EXHAUSTED):
                raise refuse("an agent's events are tools' events, PROMPT, REPLY and EXHAUSTED.")
            return row.on.name.lower()

        event = row.on if isinstance(row.on, ToolEvent) else ToolEvent("returned", row.on)
        listed, name = self._listed[row.source], tool_name(event.tool)
        # A row may name the plain function of a tool that was wrapped under another name.
        if name not in listed:
            name = next((tool.name for tool in listed.values() if tool.fn == event.tool), name)
        if name in self.tools and name not in listed:
            raise refuse(f"{state.name!r} does not list {name!r}. Add it to that state's tools.")
        if name not in listed:
            raise refuse(f"{name!r} is not a tool. {suggest(name, self.tools)}", name)
        if row.when is bool and event.kind == "returned" and _always_true(listed[name].returns):
            kind = listed[name].returns.__name__
            raise refuse(f"every {kind} is true. Give when= a function that reads its fields.")
        self._moving[row.source].add(name)
        return tool_event(event.kind, name)


def _always_true(kind: Any) -> bool:
    record = isinstance(kind, type) and (is_dataclass(kind) or issubclass(kind, BaseModel))
    return record and not (hasattr(kind, "__bool__") or hasattr(kind, "__len__"))
