"""From a valid spec file to the objects of the Python API."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from haltwise.spec.document import Value
from haltwise.spec.errors import SpecError
from haltwise.spec.format import MAX_DEFINITIONS
from haltwise.spec.making import Maker, each
from haltwise.spec.policies import Policies
from haltwise.spec.references import References, blame
from haltwise.states import until
from haltwise.states.agent import Agent, Handoff, State
from haltwise.states.check import rules
from haltwise.states.check.rules import Rule
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph
from haltwise.states.names import suggest
from haltwise.states.nodes import MAX_DEPTH, HumanInput, Map, Node, Parallel
from haltwise.states.policy.catalog import Catalog
from haltwise.states.row import DONE, Row, Signal, ToolEvent
from haltwise.states.swarm import Swarm
from haltwise.states.tool import FunctionTool, Tool

_SECTIONS = ("agents", "graphs", "swarms")
_CONDITIONS: dict[str, Callable[[Any], until.Until]] = {
    "member_replied": until.MemberReplied,
    "text_mentioned": until.TextMentioned,
    "tool_succeeded": until.ToolSucceeded,
    "member_turns": until.MemberTurns,
}


class _AgentByName:
    """An agent of the file as a handoff's target, which is how a cycle can be built."""

    def __init__(self, name: str, made: Mapping[str, Any]) -> None:
        self.__name__, self._made = name, made

    def __call__(self) -> Any:
        return self._made[self.__name__]

    def __repr__(self) -> str:
        return self.__name__


class Builder:
    """The builder of one file's definitions, each once. Each mistake is a `SpecError`."""

    def __init__(self, root: Value, folder: Path) -> None:
        self._declared: dict[str, tuple[str, Value]] = {}
        for section, entries in root.fields.items():
            for name, value in entries.fields.items() if section in _SECTIONS else ():
                self._declare(name, section, value)
        if not self._declared:
            raise root.error("The file defines nothing. Add agents, graphs or swarms.")
        if (main := root.fields.get("main")) and main.data not in self._declared:
            raise main.error(
                f"There is no definition {main.data!r}. {suggest(main.data, self._declared)}"
            )
        self._find = References(folder, root.fields.get("code"))
        self._named_tools = root.fields["tools"].fields if "tools" in root.fields else {}
        self._made: dict[str, Definition] = {}
        self._shared: dict[tuple[int, str | None], Any] = {}
        self._plain: list[Tool] = []
        self._open: list[str | None] = []
        self._root, self._policies = root, Policies(self._find)
        self._make = Maker(
            self._find,
            needs=self._policies.needs,
            once_per=self._policies.once_per,
            tools=each(self._tool),
            handoffs=each(self._handoff),
            target=self._later,
            members=each(self._an_agent),
            judge=self._an_agent,
            summarize=self._an_agent,
            until=self._until,
        )

    def definitions(self) -> dict[str, Definition]:
        with self._policies.blaming_sources():
            made = {name: self._definition(name, use) for name, (_, use) in self._declared.items()}
            for name, value in self._named_tools.items():
                self._tool(value, name)
            for name, definition in made.items():  # The API checks these late, for cycles' sake.
                with blame(self._declared[name][1]):
                    _ = definition.compiled, definition.parts()
                    _ = isinstance(definition, Agent) and definition.plan.team
            with blame(self._root):  # A source may name a tool of any agent in the file.
                Catalog(*made.values()).require_sources()
        return made

    def rules(self, name: str) -> tuple[Rule, ...]:
        stated = self._declared[name][1].fields.get("rules")
        return tuple(self._rule(one, self._made[name]) for one in stated.data) if stated else ()

    def _declare(self, name: str, section: str, value: Value) -> None:
        if name in self._declared:
            line = self._declared[name][1].line
            raise value.error(f"{name!r} is already defined on line {line}. Rename one.")
        if len(self._declared) == MAX_DEFINITIONS:
            raise value.error(f"A file has at most {MAX_DEFINITIONS} definitions.")
        self._declared[name] = section, value

    def _definition(self, name: str, use: Value) -> Definition:
        if name not in self._made:
            section, value = self._declared[name]
            build = {"agents": self._agent, "graphs": self._graph, "swarms": self._swarm}[section]
            with self._inside(name, use):
                self._made[name] = build(name, value)
        return self._made[name]

    @contextmanager
    def _inside(self, name: str | None, use: Value) -> Iterator[None]:
        if name is not None and name in self._open:
            cycle = " -> ".join(filter(None, [*self._open[self._open.index(name) :], name]))
            raise use.error(f"{name!r} would contain itself: {cycle}. Only handoffs may cycle.")
        if len(self._open) == MAX_DEPTH:
            raise use.error(f"Definitions and nodes nest more than {MAX_DEPTH} deep.")
        self._open.append(name)
        yield
        self._open.pop()

    def _runnable(self, value: Value) -> Any:
        """A definition of this file, or else a Python object."""
        if value.data in self._declared:
            return self._definition(value.data, value)
        return self._find(value, self._declared)

    def _an_agent(self, value: Value) -> Agent[Any]:
        found = self._runnable(value)
        if not isinstance(found, Agent):
            raise value.error(f"{value.data!r} is of type {type(found).__name__}, not an agent.")
        return found

    def _is_agent(self, name: str) -> bool:
        return name in self._declared and self._declared[name][0] == "agents"

    # Agents.

    def _agent(self, name: str, value: Value) -> Agent[Any]:
        places = _start_first(value, "states")
        rows = self._table(value, places, handoffs=True)
        states = [self._make(State, state, key) for key, state in places.items()]
        try:
            return self._make(Agent, value, name, states=states, table=rows)
        except SpecError as error:
            raise _with_event_hint(error, rows) from error.__cause__

    def _tool(self, value: Value, name: str | None = None) -> Any:
        """An alias, or a name under `tools`, gives the same tool each time."""
        if name is None and isinstance(value.data, str) and value.data in self._named_tools:
            name, value = value.data, self._named_tools[value.data]
        key = (id(value.data), name)
        if key not in self._shared:
            self._shared[key] = self._new_tool(value, name)
        return self._shared[key]

    def _new_tool(self, value: Value, name: str | None) -> Any:
        settings = self._make.arguments(FunctionTool, value)
        settings = {"name": name, **settings} if name is not None else settings
        if "agent" in value.fields:
            agent = self._an_agent(value.data["agent"])
            return self._make(Agent.as_tool, value, agent, **settings)
        source = value.fields.get("function", value)
        if self._is_agent(source.data) or isinstance(
            found := self._find(source, self._named_tools), Agent
        ):
            raise source.error(f"To use an agent as a tool, write {{agent: {source.data}}}.")
        with blame(value):
            if isinstance(found, FunctionTool):
                return _with_options(found, **settings) if settings else found
            if settings:
                return FunctionTool(found, **settings)
            # However often a function is listed, it is one tool.
            if not (tool := next((each for each in self._plain if each.fn == found), None)):
                self._plain.append(tool := FunctionTool(found))
            return tool

    def _handoff(self, value: Value) -> Any:
        if not value.fields:
            return self._later(value)
        if (id(value.data), None) not in self._shared:
            self._shared[id(value.data), None] = self._make(Handoff, value)
        return self._shared[id(value.data), None]

    def _later(self, value: Value) -> Any:
        if not self._is_agent(value.data):
            return self._an_agent(value)
        return self._shared.setdefault((0, value.data), _AgentByName(value.data, self._made))

    def _table(self, owner: Value, places: Mapping[str, Value], *, handoffs: bool) -> list[Row]:
        if DONE.name in places:
            raise places[DONE.name].error("DONE is where a row ends the run. Rename this.")

        def destination(to: Value) -> Any:
            name = to.data if isinstance(to.data, str) else None
            if handoffs and name not in places and (name is None or self._is_agent(name)):
                return self._handoff(to)
            if name is None:
                raise to.error("A graph's row goes to a node's name or DONE.")
            if name in places or name == DONE.name:
                return name if name in places else DONE
            agents = filter(self._is_agent, self._declared) if handoffs else ()
            hint = "Did you mean DONE?"
            if name.upper() != DONE.name:
                hint = suggest(name, [*places, *agents])
            raise to.error(f"{name!r} is not a {'state' if handoffs else 'node'}. {hint}")

        rows = []
        for line in owner.data["table"].data if "table" in owner.fields else ():
            if isinstance(line.data, list):
                line = replace(line, data=dict(zip(("source", "on", "to"), line.data, strict=True)))
            on, to = _event(line.data["on"].data), destination(line.data["to"])
            rows.append(self._make(Row, line, on=on, to=to))
        return rows

    # Graphs and swarms.

    def _graph(self, name: str, value: Value) -> Graph:
        places = _start_first(value, "nodes")
        rows = self._table(value, places, handoffs=False)
        return self._make(Graph, value, name, nodes=self._nodes(places), table=rows)

    def _nodes(self, given: Mapping[str, Value]) -> dict[str, Node]:
        return {name: self._node(node) for name, node in given.items()}

    def _node(self, value: Value) -> Node:
        if not value.fields:
            found = self._runnable(value)
            return found if isinstance(found, Node) else self._make(Node, value, found)
        with self._inside(None, value):
            return self._make(Node, value, self._node_target(value))

    def _node_target(self, value: Value) -> Any:
        match value.fields:
            case {"parallel": branches}:
                return self._make(Parallel, value, self._nodes(branches.fields))
            case {"map": node}:
                return self._make(Map, value, self._node(node))
            case {"ask": question}:
                return self._make(HumanInput, value, self._make.text(question))
        return self._runnable(value.data["run"])

    def _swarm(self, name: str, value: Value) -> Swarm:
        return self._make(Swarm, value, name)

    def _until(self, value: Value) -> until.Until:
        ((kind, given),) = value.fields.items()
        if kind in ("any", "all"):
            join = operator.or_ if kind == "any" else operator.and_
            return reduce(join, map(self._until, given.data))
        if kind == "predicate":
            return self._make(until.Predicate, given, self._find.function(given))
        return self._make(_CONDITIONS[kind], given, given.data)

    def _rule(self, value: Value, target: Definition) -> Rule:
        rule = self._policies.rule(value)
        with blame(value):
            rules.bind(target, [rule])
        return rule


def _start_first(owner: Value, key: str) -> dict[str, Value]:
    """Order cannot say where a run starts: a tool that sorts keys would move it past a check."""
    places = owner.fields[key].fields if key in owner.fields else {}
    start = owner.fields.get("start")
    if start is None and len(places) > 1:
        example = f"start: {next(iter(places))}"
        raise owner.fields[key].error(f"Say where a run starts: add `{example}` beside {key!r}.")
    if start and start.data not in places:
        raise start.error(f"{start.data!r} is none of the {key}. {suggest(start.data, places)}")
    return {start.data: places[start.data], **places} if start else places


def _event(name: str) -> ToolEvent | Signal | str:
    if found := re.fullmatch(r"(failed|rejected|denied)\s*\(\s*(.*?)\s*\)", name):
        return ToolEvent(found[1], found[2])
    return Signal.__members__.get(name, name)


def _with_event_hint(error: SpecError, rows: list[Row]) -> SpecError:
    """In a file, `reply` is taken for a tool's name, and only `REPLY` for the event."""
    match getattr(error.__cause__, "place", ()):
        case ("table", int(number), str(name)) if name == rows[number].on:
            if name.upper() in Signal.__members__:
                problem = f"{error.problem} For the event, write {name.upper()}."
                return SpecError(problem, error.path, error.line, error.column)
    return error


def _with_options(tool: Tool, **settings: Any) -> Tool:
    """A file adds to what guards a tool in Python, and so cannot drop any of that unnoticed."""
    for key in settings.keys() & ("needs", "max_total"):
        settings[key] = {**(getattr(tool, key) or {}), **settings[key]}
    for side in ("input", "output"):
        key, own = f"{side}_guardrails", getattr(tool.guardrails, side)
        listed = settings.get(key, ())
        settings[key] = [*(g for g in own if all(g.fn != each.fn for each in listed)), *listed]
    return replace(tool, parameters=tool.shape, **settings)  # They may not come from its function.
