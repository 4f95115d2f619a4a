"""What agents, graphs and swarms have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

from haltwise.states.guardrail import GuardrailSides
from haltwise.states.pickling import Rebuilt
from haltwise.states.table import Table
from haltwise.states.walk import walk


class Definition(Rebuilt, ABC):
    """An agent, graph or swarm: what compiles to a table, and what `Runner` can run."""

    name: str
    guardrails: GuardrailSides

    @property
    @abstractmethod
    def compiled(self) -> Table:
        """The table that the engine executes."""

    @abstractmethod
    def parts(self) -> list[Definition]:
        """The definitions that this one runs or hands off to."""

    def asides(self) -> list[Definition]:
        """The agents that the engine itself asks for this one: judges and summarisers."""
        return self.guardrails.judges

    @property
    def input_type(self) -> Any:
        """The type that its input is stored as, where that is not text or input items."""
        return Any

    @cached_property
    def reach(self) -> tuple[Definition, ...]:
        """This definition and, once each, all that it can lead to."""
        start: Definition = self
        return tuple(walk([start], lambda each: [*each.parts(), *each.asides()]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"
