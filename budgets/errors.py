"""The roots of haltwise's errors, and the errors of spent limits."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Self

from haltwise.budgets.redaction import scrubbed as scrubbed


class HaltwiseError(Exception):
    """The base of every error that haltwise raises."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take keyword arguments, which the default would drop. A result holds live
        # definitions, so it stays behind when an error crosses to another process.
        fields = {name: value for name, value in vars(self).items() if name != "result"}
        return type(self).__new__, (type(self), *self.args), fields


class UsageError(HaltwiseError, ValueError):
    """A definition or a call is wrong. The message says what to change."""

    place: tuple[str | int, ...] = ()
    """Where in the arguments: keywords, keys and indexes, then perhaps the name that is wrong."""

    def at(self, *place: str | int) -> Self:
        """Put `place` before what is known of it. A spec file finds its line by this."""
        self.place = (*place, *self.place)
        return self


class RunError(HaltwiseError):
    """A cause that ends a run. When a run raises it, `result` is that run's `RunResult`."""

    result: Any = None

    def caused_by(self, cause: BaseException | None) -> Self:
        self.__cause__ = cause
        return self

    def with_result(self, result: Any) -> Self:
        self.result = result
        return self


class LimitError(RunError):
    """The next step would pass a limit, so it was not taken."""


class BudgetExceeded(LimitError):
    """A budget cannot pay for the next step.

    Attributes:
        budget: The field of `BudgetConfig`.
        account: For "accounts": the name of the one that is spent.
    """

    account: str | None = None
    renewal: str | None = None

    @property
    def renews(self) -> datetime | None:
        """When that account does, if it ever will."""
        return datetime.fromisoformat(self.renewal) if self.renewal else None

    def on_account(self, name: str, renewal: str | None) -> Self:
        self.account, self.renewal = name, renewal
        return self

    def __init__(self, message: str, *, budget: str) -> None:
        super().__init__(message)
        self.budget = budget


class MaxHandoffsExceeded(LimitError):
    """A swarm has changed member `max_handoffs` times and wants to again."""


class MaxTurnsExceeded(LimitError):
    """A run, node or state has taken `max_turns` model steps and needs another."""


def describe(error: BaseException) -> str:
    """An exception in a line. One that came from the store keeps the name of its type."""
    kind = getattr(error, "stored_type", type(error).__name__)
    return f"{kind}: {scrubbed(str(error))}" if str(error) else kind
