"""The kit's own account of a run. It is kept from the user's definitions, the events and the
effects, and never from the engine's counters, which are what is being tested."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from haltwise.budgets.config import BudgetConfig
from haltwise.budgets.money import to_atto
from haltwise.engine.interrupts import Approve, Decision, Interrupt
from haltwise.providers.llm import LLMRequest
from haltwise.states.agent import Agent, State
from haltwise.states.definition import Definition
from haltwise.states.guardrail import Guardrail
from haltwise.states.policy.sources import USER
from haltwise.states.row import PROMPT
from haltwise.states.tool import tool_name

HALTS = "It halts"
CEILINGS = "Ceilings hold"
AUTHORITY = "The table is the authority"
GUARDRAILS = "Guardrails gate effects"
RESOLVER = "One resolver picks the outcome"
FULL_RESULT = "Every ending has a full result"
STREAMING = "Streaming changes nothing"
RESUMING = "Resuming equals never having stopped"
NO_HIDDEN_TOKENS = "No hidden tokens"
POLICIES = "Policies hold for the whole thread"
REMEMBERS = "A conversation keeps its past"
DOUBT = "An effect in doubt is never repeated unasked"

Waypoint = tuple[Definition, str | None]
"""An agent and its state, a graph and its node, or a swarm and its member."""


class Broken(AssertionError):
    """A run's failure to keep the promise, rule or invariant that `check` names."""

    def __init__(self, check: str, message: str) -> None:
        super().__init__(message)
        self.check = check


@dataclass(slots=True)
class Coverage:
    """A record of where one thread has been.

    Attributes:
        reached: Each waypoint, with how many steps it took to get there.
        escaped: The waypoints whose machine went on to complete.
        stuck: The waypoints whose machine ran into a limit on its steps.
        trail: The waypoints in the order of their turns and visits.
        started: The names of the tools that began.
        gave: Each tool that gave a useful result, with how many steps it took to get that.
    """

    steps: list[Any]
    rows: set[tuple[Definition, int]] = field(default_factory=set)
    reached: dict[Waypoint, int] = field(default_factory=dict)
    escaped: set[Waypoint] = field(default_factory=set)
    stuck: set[Waypoint] = field(default_factory=set)
    trail: list[Waypoint] = field(default_factory=list)
    started: set[str] = field(default_factory=set)
    gave: dict[str, int] = field(default_factory=dict)

    def reach(self, watch: Watch, state: str | None) -> None:
        waypoint = (watch.definition, state)
        watch.waypoints.add(waypoint)
        self.reached.setdefault(waypoint, len(self.steps))
        self.trail.append(waypoint)

    def note_escape(self, waypoints: set[Waypoint]) -> None:
        self.escaped |= waypoints

    def note_stuck(self, waypoints: set[Waypoint]) -> None:
        self.stuck |= waypoints


@dataclass(slots=True)
class Team:
    """The account that agents share if they hand off to one another.

    Attributes:
        carried: The states that the thread's last prompt ended in.
        admitted: The names of the guardrails that have allowed something.
        prompted: The agents that are past the moment for a `PROMPT` row.
    """

    carried: Mapping[str, str | None] = field(default_factory=dict)
    states: dict[str, str | None] = field(default_factory=dict)
    firings: Counter[Hashable] = field(default_factory=Counter)
    admitted: set[str] = field(default_factory=set)
    prompted: set[str] = field(default_factory=set)

    def state(self, agent: Agent[Any]) -> State[Any] | None:
        named = {state.name: state for state in agent.states}
        if agent.name not in self.states:
            left = named.get(self.carried.get(agent.name) or "")
            first = (left.next_prompt or left.name) if left else next(iter(named), None)
            self.states[agent.name] = first
        return named.get(self.states[agent.name] or "")


class Watch:
    """The account of one visit to a machine or node.

    Attributes:
        part: The active agent, or the graph, swarm, fan, question or function.
        entry: The definition whose guardrails apply besides the active agent's.
        limits: The most of each measure that may be spent under it.
        spent: Turns, tool calls, tokens and cost, and the worst case of requests in flight.
        credits: Verdicts and approvals that no call has used yet.
        has_replied: Its output guardrails have an answer that its model gave.
        is_aside: It is a judge or a summariser, whose requests are no turns of the run.
        was_kept: It gave an answer, which its node's next visit must be sent.
        has_past: Its node's last visit was kept.
        corrections: The arguments that an approver has given, by the call's id.
        _offered: The tools of the state that the model was last asked in.
    """

    turn = 0
    handed_over = has_replied = was_kept = has_past = False
    deadline: float | None = None
    _offered: frozenset[str] = frozenset()

    def __init__(
        self,
        path: tuple[str, ...],
        parent: Watch | None,
        part: Any,
        is_aside: bool = False,
        remembers: bool = False,
    ) -> None:
        self.path, self.parent, self.part, self.entry = path, parent, part, part
        self.is_aside, self.remembers = is_aside, remembers
        self.team = Team()
        self.limits: dict[str, tuple[int, str]] = {}
        self.spent: Counter[str] = Counter()
        self.credits: Counter[Hashable] = Counter()
        self.waypoints: set[Waypoint] = set()
        self.corrections: dict[str | None, Mapping[str, Any]] = {}

    def go_on_from(self, last: Watch) -> None:
        self.part = last.part
        self.team.carried = {**last.team.carried, **last.team.states}
        self.has_past = self.remembers and last.was_kept

    def join(self, team: Team, entry: Any) -> None:
        """It is a swarm's member, which has a state from now on, even if it is never asked."""
        self.team, self.entry = team, entry
        team.state(self.agent)

    def hand_off(self, target: str) -> None:
        self.part = self.agent.plan.team[target]
        self.team.state(self.part)

    def begin_turn(self, turn: int) -> None:
        self.turn = turn
        self.spend("turns", 1, alone=self.is_aside)

    def moved(self, event: str) -> None:
        self.handed_over |= event == "leave"
        self.has_replied = event == "reply" and isinstance(self.part, Agent)
        self.was_kept |= self.has_replied
        if event == "denied":  # The next answer must pass every guardrail for itself.
            for rail in self.guardrails("output"):
                del self.credits[rail.name]

    def forget_answer(self) -> None:
        self.was_kept = False

    def __str__(self) -> str:
        return "/".join(self.path)

    @property
    def agent(self) -> Agent[Any]:
        assert isinstance(self.part, Agent)
        return self.part

    @property
    def definition(self) -> Definition:
        assert isinstance(self.part, Definition)
        return self.part

    @property
    def host(self) -> Watch:
        """The visit that an aside works for. Any other is its own."""
        return self.parent if self.is_aside and self.parent else self

    def chain(self) -> Iterator[Watch]:
        watch: Watch | None = self
        while watch:
            yield watch
            watch = watch.parent

    def guardrails(self, side: str) -> Iterator[Guardrail]:
        for part in (self.part,) if self.part is self.entry else (self.entry, self.part):
            if isinstance(part, Definition):
                yield from getattr(part.guardrails, side)

    # Limits.

    def limit(
        self, now: float, max_turns: int | None, budget: BudgetConfig | None, timeout: float | None
    ) -> None:
        self.cap("turns", max_turns, "max_turns")
        if budget:
            self.cap("turns", budget.turn_budget, "turn_budget")
            self.cap("tool calls", budget.tool_call_budget, "tool_call_budget")
            self.cap("tokens", budget.token_budget, "token_budget")
            if budget.cost_budget is not None:
                self.limits["cost"] = (
                    to_atto(budget.cost_budget),
                    f"cost_budget={budget.cost_budget}",
                )
        if lengths := [each for each in (timeout, budget and budget.time_budget) if each]:
            self.deadline = now + min(lengths)

    def cap(self, measure: str, most: int | None, option: str) -> None:
        if most is not None and most < self.limits.get(measure, (most + 1, ""))[0]:
            self.limits[measure] = most, f"{option}={most}"

    def spend(self, measure: str, amount: int, *, alone: bool = False) -> None:
        """Count it here and, unless `alone`, in every visit around this one."""
        for watch in (self,) if alone else self.chain():
            watch.spent[measure] += amount
            most, option = watch.limits.get(measure, (math.inf, ""))
            if amount > 0 and watch.spent[measure] > most:
                check = CEILINGS if "budget" in option else HALTS
                raise Broken(check, f"{watch} went on past {option}.")

    # Guardrails and approvals.

    def use(self, credit: Hashable) -> bool:
        had = self.credits[credit] > 0
        self.credits[credit] -= had
        return had

    def require_admitted(self, what: str, *, overlaps: bool = False) -> None:
        """What `overlaps` may run beside this machine's guardrails that are `run_in_parallel`."""
        for each in self.chain():
            for rail in each.guardrails("input"):
                beside = overlaps and each is self and rail.run_in_parallel
                if not beside and rail.name not in each.team.admitted:
                    raise Broken(GUARDRAILS, f"{what} got ahead of the guardrail {rail.name}.")

    def require_may_stream(self) -> None:
        self.require_admitted("Streamed text")
        for each in self.chain():
            for rail in each.guardrails("output"):
                if rail.hold_text and not each.credits[rail.name]:
                    raise Broken(GUARDRAILS, f"Streamed text got ahead of {rail.name}.")

    def answered(self, ask: Interrupt, decision: Decision, *, by_message: bool) -> None:
        if by_message:  # Nothing may go on until that message has passed too.
            rails = self.guardrails("input") if isinstance(self.part, Agent) else ()
            self.team.admitted -= {rail.name for rail in rails}
        if isinstance(decision, Approve):
            self.credits["message" if by_message else ask.kind, ask.tool] += 1
        if isinstance(decision, Approve) and decision.arguments is not None:
            self.corrections[ask.call_id] = decision.arguments
            for rail in self.agent.plan.tools[str(ask.tool)].guardrails.input:
                self.use(rail.name)  # It has passed only the model's arguments.

    def start_tool(self, name: str) -> None:
        self.require_listed(name)
        self.require_admitted(name)
        tool = self.agent.plan.tools[name]
        for rail in tool.guardrails.input:
            if not self.use(rail.name):
                raise Broken(GUARDRAILS, f"{name} got ahead of its guardrail {rail.name}.")
        accepted = ["approval", "message"] if tool.requires_approval is USER else ["approval"]
        always = tool.requires_approval is True or tool.requires_approval is USER
        if always and not any(self.use((way, name)) for way in accepted):
            raise Broken(GUARDRAILS, f"{name} began with no approval.")
        self.spend("tool calls", 1)
        self.team.firings[tool] += 1
        if tool.max_calls and self.team.firings[tool] > tool.max_calls:
            raise Broken(CEILINGS, f"{name} began more often than max_calls={tool.max_calls}.")

    # The table.

    def take_row(self, number: int) -> None:
        part, team = self.part, self.team
        row = part.table[number]
        team.firings[part, number] += 1
        if row.limit and team.firings[part, number] > row.limit:
            raise Broken(HALTS, f"{row!r} was taken more often than its limit.")
        for at, earlier in enumerate(part.table[:number]):
            alike = earlier.source == row.source and earlier.on == row.on and not earlier.when
            if alike and team.firings[part, at] != earlier.limit:
                raise Broken(AUTHORITY, f"{row!r} was taken, and {earlier!r} comes first.")
        if row.on is PROMPT:
            self.require_admitted(repr(row))
            if part.name in team.prompted:
                raise Broken(AUTHORITY, f"{row!r} was taken, and the prompt was no longer new.")
            team.prompted.add(part.name)
        if isinstance(part, Agent):
            if (state := team.state(part)) is None or state.name != row.source:
                raise Broken(AUTHORITY, f"{row!r} was taken in the state {state and state.name!r}.")
            team.states[part.name] = row.to if isinstance(row.to, str) else row.source

    def ask(self, request: LLMRequest) -> None:
        agent = self.agent
        state = self.team.state(agent)
        name = state.name if state else None
        if (request.agent, request.state) != (agent.name, name):
            asked = f"{request.agent} was asked in {request.state!r}"
            raise Broken(AUTHORITY, f"{asked}, where the table has {agent.name} in {name!r}.")
        self._offered = self._listed()
        for schema in request.tools:
            if schema.name in agent.plan.tools and schema.name not in self._offered:
                raise Broken(AUTHORITY, f"{schema.name} was offered in {name!r}.")
        for at, row in () if agent.name in self.team.prompted else enumerate(agent.table):
            is_due = (row.source, row.on, row.when) == (name, PROMPT, None)
            if is_due and self.team.firings[agent, at] != row.limit:
                raise Broken(AUTHORITY, f"{agent.name} was asked, and {row!r} comes first.")
        self.team.prompted.add(agent.name)

    def require_listed(self, tool: str) -> None:
        if tool not in self._offered or tool not in self._listed():
            raise Broken(AUTHORITY, f"{tool} was dispatched in a state that does not list it.")

    def _listed(self) -> frozenset[str]:
        """The tools that the active agent's state lists."""
        state = self.team.state(self.agent)
        return frozenset(map(tool_name, (*self.agent.tools, *(state.tools if state else ()))))
