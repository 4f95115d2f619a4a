"""Which visit to a machine or node each path of a run stands for."""

from __future__ import annotations

from typing import Any

from haltwise.engine.events import MachineStartEvent
from haltwise.states.agent import Agent
from haltwise.states.contents import node_in
from haltwise.states.graph import Graph
from haltwise.states.swarm import Swarm
from haltwise.testing.subject import Subject
from haltwise.testing.watch import Coverage, Watch


class Visits(dict[tuple[str, ...], Watch]):
    """The latest visit at each path of one prompt. Runs that real code starts have none.

    Attributes:
        remembered: The thread's last visit to each node that remembers.
    """

    def __init__(self, subject: Subject, coverage: Coverage, last: Visits | None) -> None:
        self._subject, self._coverage = subject, coverage
        self.root: Watch = self._add((subject.target.name,), None, subject.target)
        self.root.limit(0, subject.max_turns, subject.budget, None)
        self.remembered: dict[tuple[str, ...], Watch] = last.remembered if last else {}
        if last:
            self.root.go_on_from(last.root)

    def _add(self, path: tuple[str, ...], host: Watch | None, part: Any, **kinds: bool) -> Watch:
        self[path] = Watch(path, host, part, **kinds)
        return self[path]

    def node_started(self, host: Watch, name: str, now: float) -> None:
        if isinstance(host.part, Graph):
            self._coverage.reach(host, name)
            host.spend("steps", 1, alone=True)
        node = node_in(host.part, name)
        assert node
        watch = self._add((*host.path, name), host, node.target, remembers=node.remember)
        watch.limit(now, node.max_turns, node.budget, node.timeout)

    def machine_started(self, event: MachineStartEvent, now: float) -> None:
        path, host = event.path, self.get(event.path[:-1])
        if aside := self._subject.aside_at(path):
            if around := self.get(path[:-2]):
                self._add(path, around, aside, is_aside=True)
        elif host and isinstance(swarm := host.part, Swarm):
            self._coverage.reach(host, event.name)
            member = self._add(path, host, swarm.plans[event.name].agent)
            member.join(host.team, swarm.members[0] if swarm.policy == "handoff" else member.part)
        elif host and isinstance(host.part, Agent):
            tool: Any = host.part.plan.tools[path[-1].rpartition("[")[0]]
            self._add(path, host, tool.agent).limit(now, tool.max_turns, tool.budget, tool.timeout)
        elif watch := self.get(path):
            self._begin(watch)

    def _begin(self, watch: Watch) -> None:
        """The root or a node has begun its machine."""
        if watch.remembers:
            if last := self.remembered.get(watch.path):
                watch.go_on_from(last)
            self.remembered[watch.path] = watch
            if isinstance(watch.part, Agent):
                watch.team.state(watch.part)
        if isinstance(watch.part, Graph):
            watch.cap("steps", watch.part.max_steps, "max_steps")
        elif isinstance(watch.part, Swarm):
            watch.cap("turns", watch.part.config.max_turns, "max_turns")
            watch.cap("handoffs", watch.part.config.max_handoffs, "max_handoffs")
