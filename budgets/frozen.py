"""Quicker ways to make the frozen dataclasses that each turn makes."""

from __future__ import annotations

from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

T = TypeVar("T", bound=type)
V = TypeVar("V")


def quick_init(kind: T) -> T:
    """For a slotted class with no `kw_only` or factories: set each field by its own slot.

    `dataclasses` goes through `object.__setattr__`, which takes twice as long.
    """
    stock: Any = vars(kind)["__init__"]
    names = list(stock.__code__.co_varnames[1 : stock.__code__.co_argcount])
    lines = [f"def __init__(self, {', '.join(names)}):"]
    lines += [f"    _set_{name}(self, {name})" for name in names]
    lines += ["    self.__post_init__()"] if hasattr(kind, "__post_init__") else []
    scope = {f"_set_{name}": getattr(kind, name).__set__ for name in names}
    exec("\n".join(lines), scope)
    quick = scope["__init__"]
    for name in ("__defaults__", "__annotations__", "__qualname__", "__module__"):
        setattr(quick, name, getattr(stock, name))
    kind.__init__ = quick  # type: ignore[misc]
    return kind


def with_field(value: V, name: str, to: object) -> V:
    """`dataclasses.replace` for one field of such a class, in a fraction of the time."""
    kind: Any = type(value)
    fields = [*_reader(kind)(value)]
    fields[kind.__match_args__.index(name)] = to
    made: V = kind(*fields)
    return made


@cache
def _reader(kind: Any) -> attrgetter[Any]:
    return attrgetter(*kind.__match_args__)
