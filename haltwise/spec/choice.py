"""Which of a file's definitions is meant."""

from __future__ import annotations

from collections.abc import Mapping

from haltwise.budgets.errors import UsageError
from haltwise.states.definition import Definition
from haltwise.states.names import suggest


def choose(found: Mapping[str, Definition], name: str | None, file: str) -> Definition:
    """The one under that key or with that name. With None, the one that no other leads to."""
    keys = {each: key for key, each in reversed(list(found.items()))}
    everything = list(dict.fromkeys(found.values()))
    if not everything:
        raise UsageError(f"{file} has no agent, graph or swarm at its top level.")
    if name is None:
        # Agents that hand off in a cycle lead to one another, so none of them is inside the rest.
        reach = {each: set(each.reach) for each in everything}
        fitting = [
            each
            for each in everything
            if all(other in reach[each] for other in everything if each in reach[other])
        ]
    else:
        fitting = [found[name]] if name in found else [e for e in everything if e.name == name]
    if not fitting:
        raise UsageError(f"{file} has no agent, graph or swarm {name!r}. {suggest(name, found)}")
    if len(fitting) > 1:
        choices = "".join(f"\n  {file}:{keys[each]}" for each in fitting)
        raise UsageError(f"{file} has several definitions that could be meant. Name one:{choices}")
    return fitting[0]
