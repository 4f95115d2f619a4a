"""The one error of loading a spec file."""

from __future__ import annotations

from haltwise.budgets.errors import UsageError


class SpecError(UsageError):
    """A mistake in a spec file, at `path`, `line` and `column`, which count from 1."""

    def __init__(self, problem: str, path: str, line: int = 1, column: int = 1) -> None:
        super().__init__(f"{path}:{line}:{column}: {problem}")
        self.problem, self.path, self.line, self.column = problem, path, line, column
