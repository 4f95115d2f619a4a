"""Swarms: tables whose states are members."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal

from haltwise.budgets.config import require_count, require_type
from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import checks_keywords
from haltwise.states.agent import Agent, Handoff
from haltwise.states.callback import Callback
from haltwise.states.definition import Definition
from haltwise.states.guardrail import Guardrails, GuardrailSides
from haltwise.states.names import as_tuple, require_distinct, require_name, suggest
from haltwise.states.plan import Plan
from haltwise.states.run_table import RESERVED, swarm_table
from haltwise.states.table import Table
from haltwise.states.until import MemberReplied, ToolSucceeded, Until
from haltwise.states.walk import walk


@dataclass(frozen=True, slots=True)
class SwarmConfig:
    """A swarm's limits: `max_handoffs` counts changes of member, and `max_turns` model steps."""

    max_handoffs: int = 20
    max_turns: int = 100

    def __post_init__(self) -> None:
        require_count("max_handoffs", self.max_handoffs, 0, optional=False)
        require_count("max_turns", self.max_turns, optional=False)


@checks_keywords
@dataclass(frozen=True, eq=False, repr=False)
class Swarm(Definition):
    """A team of agents that take turns at one task. The first member starts.

    Attributes:
        policy: "handoff": members pass the turn on themselves. If none declares a handoff to
            another, each can hand off to all the others. "round_robin": in order. Or a plain
            function from the `SwarmTurn`s so far to the next member or its name.
        until: When to stop. With none, a reply ends the swarm.
        history: "shared": a member sees the others' replies as labelled user messages.
            "own": it sees the prompt, its own turns, and what a handoff to it passed.
    """

    name: str
    _: KW_ONLY
    members: Sequence[Agent[Any]]
    policy: Literal["handoff", "round_robin"] | Callable[..., Agent[Any] | str] = "handoff"
    until: Until | None = None
    config: SwarmConfig = field(default_factory=SwarmConfig)
    history: Literal["shared", "own"] = "shared"
    input_guardrails: Guardrails = ()
    output_guardrails: Guardrails = ()

    selector: Callback | None = field(init=False)

    def __post_init__(self) -> None:
        require_name("A swarm", self.name)
        require_type("config", self.config, SwarmConfig, optional=False)
        where, policy = f"Swarm {self.name!r}", self.policy
        members = as_tuple("members", self.members, Agent)
        names = [member.name for member in members]
        require_distinct(where, "members", names)
        if not members:
            raise UsageError(f"{where} needs at least one member.")
        if clash := set(names).intersection(RESERVED):
            raise UsageError(f"{where}: {min(clash)!r} is one of the machine's states. Rename it.")
        if isinstance(policy, str) and policy not in ("handoff", "round_robin"):
            raise UsageError(f'{where}: policy is "handoff", "round_robin" or a function.')
        if self.history not in ("shared", "own"):
            raise UsageError(f'{where}: history is "shared" or "own", not {self.history!r}.')
        if not isinstance(self.until, Until | None):
            raise UsageError(f"{where}: until takes a condition. Wrap a function in Predicate().")
        for leaf in self.until.leaves() if self.until else ():
            if isinstance(leaf, MemberReplied) and leaf.member not in names:
                raise UsageError(
                    f"{where}: {leaf!r} names no member. {suggest(leaf.member, names)}"
                ).at("until", str(leaf.member))
        vars(self).update(
            members=members,
            guardrails=GuardrailSides.of(self),
            selector=None if isinstance(policy, str) else Callback.of(policy, "policy", pure=True),
        )

    @cached_property
    def plans(self) -> Mapping[str, Plan]:
        """Each member as it runs here. Late, because handoff targets may be functions."""
        wired = any(h.agent in self.members for m in self.members for h in m.plan.handoffs)
        plans = {member.name: member.plan for member in self.members}
        if self.policy == "handoff" and not wired:
            ways = [Handoff(member) for member in self.members]
            for member in self.members:
                plans[member.name] = Plan(member, [w for w in ways if w.target is not member])
        agents = {agent: None for plan in plans.values() for agent in plan.team.values()}
        require_distinct(f"Swarm {self.name!r}", "agents", (agent.name for agent in agents))
        tools = {name for agent in agents for name in agent.plan.tools}
        for leaf in self.until.leaves() if self.until else ():
            if isinstance(leaf, ToolSucceeded) and leaf.tool not in tools:
                raise UsageError(
                    f"Swarm {self.name!r}: no member has {leaf.tool!r}. {suggest(leaf.tool, tools)}"
                ).at("until", str(leaf.tool))
        return plans

    @cached_property
    def compiled(self) -> Table:
        return swarm_table(self.name, list(self.plans), self._successors, self.config.max_handoffs)

    def parts(self) -> list[Definition]:
        return [plan.agent for plan in self.plans.values()]

    def after(self, name: str) -> str:
        """Who follows a reply by `name`, unless a selector decides."""
        names = list(self.plans)
        return names[(names.index(name) + 1) % len(names)] if self.policy != "handoff" else name

    def _successors(self, name: str) -> list[str]:

        def onward(plan: Plan) -> list[Plan]:
            """An agent outside the swarm, in a member's turn, may hand off to a member."""
            return [way.agent.plan for way in plan.handoffs if way.agent.name not in self.plans]

        plans = walk([self.plans[name]], onward)
        reached = {way.agent.name for plan in plans for way in plan.handoffs}
        if self.until is not None:
            reached.update(self.plans if self.selector else [self.after(name)])
        return [member for member in self.plans if member in reached]
