"""The agents, tools and nodes that a definition contains."""

from __future__ import annotations

from typing import Any

from haltwise.states.agent import Agent
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph
from haltwise.states.nodes import Fan, Map, Node
from haltwise.states.plan import Plan
from haltwise.states.swarm import Swarm
from haltwise.states.tool import Tool
from haltwise.states.walk import walk


def all_agents(target: Definition) -> list[Agent[Any]]:
    """Every agent that `target` is or can lead to."""
    return [each for each in target.reach if isinstance(each, Agent)]


def all_tools(target: Definition) -> list[Tool]:
    """The tools of all those agents."""
    return [tool for agent in all_agents(target) for tool in agent.plan.tools.values()]


def own_nodes(definition: Definition) -> list[tuple[str, Node]]:
    """A graph's nodes by name, with the branches of each `Parallel` and `Map`. Others have none."""
    steps = definition.steps if isinstance(definition, Graph) else {}
    return list(walk(steps.items(), lambda named: named[1].branches.items()))


def node_in(part: object, label: str) -> Node | None:
    """The node that one label of a run's path means, in a graph or a fan."""
    if isinstance(part, Graph):
        return part.steps.get(label)
    if isinstance(part, Fan):
        return part.node if isinstance(part, Map) else part.nodes.get(label)
    return None


def plans_of(target: Definition) -> dict[str, Plan]:
    """The agents whose states a thread of `target` carries."""
    if isinstance(target, Swarm):
        own = dict(target.plans)
    else:
        own = {target.name: target.plan} if isinstance(target, Agent) else {}
    return {name: each.plan for plan in own.values() for name, each in plan.team.items()} | own
