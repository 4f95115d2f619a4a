"""Agents, graphs and swarms in YAML or JSON files. Loading one imports the code that it names."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from haltwise.budgets.errors import UsageError
from haltwise.spec.choice import choose
from haltwise.spec.errors import SpecError
from haltwise.states.check.rules import Rule
from haltwise.states.definition import Definition

__all__ = ["Spec", "SpecError", "json_schema", "load", "load_all"]


@dataclass(frozen=True, slots=True)
class Spec:
    """What a spec file defines. `definitions` and `rules` are by the definition's name."""

    path: str
    definitions: Mapping[str, Definition]
    rules: Mapping[str, Sequence[Rule]]
    main: str | None = None

    def get(self, name: str | None = None) -> Any:
        """That definition, or else `main`, or else the one that no other leads to."""
        return choose(self.definitions, self.main if name is None else name, self.path)


def load(path: str | os.PathLike[str], name: str | None = None) -> Any:
    """The file's `Agent`, `Graph` or `Swarm`, chosen as `Spec.get` does.

    Raises `SpecError` for a mistake in the file, and `UsageError` if `name` does not settle which.
    """
    return load_all(path).get(name)


def load_all(path: str | os.PathLike[str]) -> Spec:
    """Raises `SpecError`."""
    from haltwise.spec.build import Builder
    from haltwise.spec.document import read_bytes
    from haltwise.spec.validation import validated

    try:
        content = read_bytes(Path(path))
    except UsageError as error:
        raise SpecError(str(error), os.fspath(path)) from None
    root = validated(content, os.fspath(path))
    builder = Builder(root, Path(path).absolute().parent)
    definitions = builder.definitions()
    rules = {name: builder.rules(name) for name in definitions}
    main = root.fields.get("main")
    return Spec(root.path, definitions, rules, main.data if main else None)


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a spec file, for editors."""
    from haltwise.spec.validation import generate_schema

    return generate_schema()
