"""A definition's tables as JSON values: what diagrams are drawn from, and what a thread stores."""

from __future__ import annotations

from typing import Any

from haltwise.states.definition import Definition


def outline(target: Definition) -> dict[str, Any]:
    return {"name": target.name, "kind": type(target).__name__.lower()}
