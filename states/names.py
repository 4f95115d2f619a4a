"""Checks on the names in definitions."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence
from typing import TypeVar

from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import suggest as suggest

T = TypeVar("T")


def require_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"{what} needs a name, as a string that is not empty, not {name!r}.")


def require_distinct(where: str, what: str, names: Iterable[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise UsageError(f"{where} has two {what} named {name!r}. Rename one.").at(name)
        seen.add(name)


def composed(text: str) -> str:
    """An accent is the same whether it is one character with its letter or follows it."""
    return unicodedata.normalize("NFC", text)


def as_tuple(what: str, given: Sequence[T], kind: type = object) -> tuple[T, ...]:
    """A list that the user gave, frozen, with each entry checked to be a `kind`."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise UsageError(f"{what} takes a list, not {type(given).__name__}. Put it in [ ].")
    entries = tuple(given)
    for entry in entries:
        if not isinstance(entry, kind):
            raise UsageError(f"{what} takes {kind.__name__} objects, not {entry!r}.")
    return entries
