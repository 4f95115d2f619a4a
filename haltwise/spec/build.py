"""From a valid spec file to the objects of the Python API."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

from haltwise.budgets.config import BudgetConfig
from haltwise.providers.phrases import Phrases
from haltwise.spec import models
from haltwise.spec.document import Value, read_bytes
from haltwise.spec.format import MAX_DEFINITIONS, NodeOptions
from haltwise.spec.making import Reader, References, blame, each, make, options, record
from haltwise.states import until
from haltwise.states.agent import Agent, Handoff, HandoffConfig, State
from haltwise.states.check.rules import (
    Rule,
    at_most,
    before,
    bind,
    never_after,
    only_after,
    only_in,
)
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph
from haltwise.states.guardrail import Guardrail
from haltwise.states.names import suggest
from haltwise.states.nodes import MAX_DEPTH, HumanInput, Map, Node, Parallel
from haltwise.states.row import DONE, Row, Signal, ToolEvent
from haltwise.states.swarm import Swarm, SwarmConfig
from haltwise.states.tool import FunctionTool, Tool

_SECTIONS = ("agents", "graphs", "swarms")
_CONDITIONS: dict[str, Callable[[Any], until.Until]] = {
    "member_replied": until.MemberReplied,
    "text_mentioned": until.TextMentioned,
    "tool_succeeded": until.ToolSucceeded,
    "member_turns": until.MemberTurns,
}
_RULES: dict[str, Callable[..., Rule]] = {
    rule.__name__: rule for rule in (before, at_most, never_after, only_in, only_after)
}


class _Later:
    """An agent of the file as a handoff's target, which is how a cycle can be built."""

    def __init__(self, name: str, made: Mapping[str, Any]) -> None:
        self.__name__, self._made = name, made

    def __call__(self) -> Any:
        return self._made[self.__name__]

    def __repr__(self) -> str:
        return self.__name__


class Builder:
    """Each mistake is a `SpecError`."""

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
        self._find = find = References(folder, root.fields.get("code"))
        self._named_tools = root.fields["tools"].fields if "tools" in root.fields else {}
        self._made: dict[str, Definition] = {}
        self._shared: dict[tuple[int, str | None], Any] = {}
        self._plain: list[Tool] = []
        self._open: list[str | None] = []
        guards = each(self._guardrail)
        self._guards: dict[str, Reader] = {"input_guardrails": guards, "output_guardrails": guards}
        self._stage: dict[str, Reader] = {
            "instructions": self._text,
            "tools": each(self._tool),
            "handoffs": each(self._handoff),
            "llm": partial(models.llm, find=find),
            "llm_config": models.llm_config,
            "output_type": self._type,
        }

    def definitions(self) -> dict[str, Definition]:
        made = {name: self._definition(name, value) for name, (_, value) in self._declared.items()}
        for name, value in self._named_tools.items():
            self._tool(value, name)
        for name, definition in made.items():  # The API checks these late, for cycles' sake.
            with blame(self._declared[name][1]):
                _ = definition.compiled, definition.parts()
                _ = isinstance(definition, Agent) and definition.plan.team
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

    def _function(self, value: Value) -> Any:
        found = self._find(value)
        if not callable(found):
            raise value.error(f"{value.data!r} is of type {type(found).__name__}, not a function.")
        return found

    def _or_function(self, value: Value) -> Any:
        """`{function: ...}`, or else the value as it is written."""
        return self._function(value.data["function"]) if value.fields else value.data

    def _type(self, value: Value) -> Any:
        found = self._find(value)
        is_alias = type(found).__module__ in ("types", "typing", "typing_extensions")
        if not (is_alias or isinstance(found, type)):
            raise value.error(f"{value.data!r} is of type {type(found).__name__}, not a type.")
        return found

    def _text(self, value: Value) -> Any:
        if file := value.fields.get("file"):
            with blame(file):
                content = read_bytes(self._find.folder / file.data)
                return "\n".join(content.decode("utf-8-sig").splitlines()).strip()
        return self._or_function(value)

    def _guardrail(self, value: Value) -> Any:
        found = self._find(value.fields.get("function", value))
        settings = options(value, "function")
        if isinstance(found, Guardrail):
            return make(value, replace, found, **settings)
        return make(value, Guardrail, found, **settings)

    # Agents.

    def _agent(self, name: str, value: Value) -> Agent[Any]:
        states = _start_first(value, "states")
        rows = self._table(value, states, handoffs=True)
        readers = {"phrases": record(Phrases), **self._stage, **self._guards}
        settings = options(value, "start", "states", "table", "rules", **readers)
        settings["states"] = [
            make(state, State, key, **options(state, **self._stage))
            for key, state in states.items()
        ]
        with blame(value, rows):
            return Agent(name, table=[row for row, _ in rows], **settings)

    def _tool(self, value: Value, name: str | None = None) -> Any:
        """An alias, or a name under `tools`, gives the same tool each time."""
        if name is None and isinstance(value.data, str) and value.data in self._named_tools:
            name, value = value.data, self._named_tools[value.data]
        key = (id(value.data), name)
        if key not in self._shared:
            self._shared[key] = self._new_tool(value, name)
        return self._shared[key]

    def _new_tool(self, value: Value, name: str | None) -> Any:
        readers = {"requires_approval": self._or_function, "budget": record(BudgetConfig)}
        settings = options(value, "function", "agent", **readers, **self._guards)
        settings = {"name": name, **settings} if name is not None else settings
        if "agent" in value.fields:
            return make(value, self._an_agent(value.data["agent"]).as_tool, **settings)
        source = value.fields.get("function", value)
        if self._is_agent(source.data) or isinstance(
            found := self._find(source, self._named_tools), Agent
        ):
            raise source.error(f"To use an agent as a tool, write {{agent: {source.data}}}.")
        if isinstance(found, FunctionTool):
            return make(value, _with_options, found, **settings) if settings else found
        if settings:
            return make(value, FunctionTool, found, **settings)
        # However often a function is listed, it is one tool.
        if not (tool := next((each for each in self._plain if each.fn == found), None)):
            self._plain.append(tool := make(value, FunctionTool, found))
        return tool

    def _handoff(self, value: Value) -> Any:
        if not value.fields:
            return self._later(value)
        if (id(value.data), None) not in self._shared:
            settings = options(
                value,
                target=self._later,
                input_type=self._type,
                input_filter=self._function,
                on_handoff=self._function,
                config=record(HandoffConfig),
            )
            self._shared[id(value.data), None] = make(value, Handoff, **settings)
        return self._shared[id(value.data), None]

    def _later(self, value: Value) -> Any:
        if not self._is_agent(value.data):
            return self._an_agent(value)
        return self._shared.setdefault((0, value.data), _Later(value.data, self._made))

    def _table(
        self, owner: Value, places: Mapping[str, Value], *, handoffs: bool
    ) -> list[tuple[Row, Value]]:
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
            hint = (
                "Did you mean DONE?"
                if name.upper() == DONE.name
                else suggest(name, [*places, *agents])
            )
            raise to.error(f"{name!r} is not a {'state' if handoffs else 'node'}. {hint}")

        rows = []
        for line in owner.data["table"].data if "table" in owner.fields else ():
            if isinstance(line.data, list):
                line = replace(line, data=dict(zip(("source", "on", "to"), line.data, strict=True)))
            settings = options(line, on=_event, to=destination, when=self._function)
            rows.append((make(line, Row, **settings), line))
        return rows

    # Graphs and swarms.

    def _graph(self, name: str, value: Value) -> Graph:
        places = _start_first(value, "nodes")
        rows, nodes = self._table(value, places, handoffs=False), self._nodes(places)
        settings = options(value, "start", "nodes", "table", "rules", **self._guards)
        with blame(value, rows):
            return Graph(name, nodes=nodes, table=[row for row, _ in rows], **settings)

    def _nodes(self, given: Mapping[str, Value]) -> dict[str, Node]:
        return {name: self._node(node) for name, node in given.items()}

    def _node(self, value: Value) -> Node:
        if not value.fields:
            found = self._runnable(value)
            return found if isinstance(found, Node) else make(value, Node, found)
        with self._inside(None, value):
            given = options(
                value,
                run=self._runnable,
                parallel=lambda branches: self._nodes(branches.fields),
                map=self._node,
                ask=self._text,
                output_type=self._type,
                input=self._function,
                budget=record(BudgetConfig),
            )
        own = {key: given.pop(key) for key in NodeOptions.model_fields if key in given}
        kinds: dict[str, Any] = {"parallel": Parallel, "map": Map, "ask": HumanInput}
        kind = next((key for key in kinds if key in given), None)
        target = make(value, kinds[kind], given.pop(kind), **given) if kind else given["run"]
        return make(value, Node, target, **own)

    def _swarm(self, name: str, value: Value) -> Swarm:
        settings = options(
            value,
            "rules",
            members=each(self._an_agent),
            policy=self._or_function,
            until=self._until,
            config=record(SwarmConfig),
            **self._guards,
        )
        return make(value, Swarm, name, **settings)

    def _until(self, value: Value) -> until.Until:
        ((kind, given),) = value.fields.items()
        if kind in ("any", "all"):
            join = operator.or_ if kind == "any" else operator.and_
            return reduce(join, map(self._until, given.data))
        if kind == "predicate":
            return make(given, until.Predicate, self._function(given))
        return make(given, _CONDITIONS[kind], given.data)

    def _rule(self, value: Value, target: Definition) -> Rule:
        kind = next(key for key in value.data if key != "when")
        settings = options(value, kind, when=self._function)
        rule = make(value, _RULES[kind], *value.data[kind].plain(), **settings)
        make(value, bind, target, [rule])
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


def _event(value: Value) -> ToolEvent | Signal | str:
    if found := re.fullmatch(r"(failed|rejected)\s*\(\s*(.*?)\s*\)", value.data):
        return ToolEvent(found[1], found[2])
    name: str = value.data
    return Signal.__members__.get(name, name)


def _with_options(tool: Tool, **settings: Any) -> Tool:
    """It keeps its parameters, which may not come from its function."""
    words = {key: settings[key] for key in ("name", "description") if key in settings}
    shape = replace(tool.shape, schema=replace(tool.shape.schema, **words))
    return replace(tool, parameters=shape, **settings)
