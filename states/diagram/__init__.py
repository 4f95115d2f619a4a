"""Diagrams of the executed tables. An outline becomes one `Figure`, which each format writes."""

from __future__ import annotations

from importlib import import_module
from typing import Literal, get_args

from haltwise.budgets.errors import UsageError
from haltwise.states.definition import Definition
from haltwise.states.names import suggest
from haltwise.states.outline import outline

Format = Literal["mermaid", "dot", "svg"]
FORMATS: tuple[Format, ...] = get_args(Format)


def draw(target: Definition, format: Format = "mermaid", *, phases: bool = False) -> str:
    """The source of a diagram of an agent, graph or swarm, and of all that it leads to.

    It shows your own states. With `phases`, each opens into the phases of the run machine.
    """
    from haltwise.states.diagram.sketch import sketch  # Late, as the CLI wants only `FORMATS`.

    if not isinstance(target, Definition):
        raise UsageError(f"draw takes an agent, graph or swarm, not {type(target).__name__}.")
    if format not in FORMATS:
        raise UsageError(f"{format!r} is not a diagram format. {suggest(format, FORMATS)}")
    writer = import_module(f"{__name__}.{format}")
    text: str = writer.write(sketch(outline(target), phases=phases))
    return text
