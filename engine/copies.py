"""Copies of the user's values, so that a run goes the same way with a store and without.

A store keeps a value as it was when it was returned. So the engine takes a copy at that moment,
and gives each function a copy of its own. Only data is copied: the standard containers,
dataclasses and pydantic models. Anything else, such as a connection, is passed on as it is.

`pickle` does the walking, many times faster than `copy.deepcopy`. Its bytes never leave here.
"""

from __future__ import annotations

import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

from pydantic import BaseModel

from haltwise.engine.json_form import is_computed

MAX_LAZY_ITEMS = 1_000_000

UNCHANGING = frozenset({str, int, float, bool, bytes, type(None)})
_CONTAINERS = (Counter, OrderedDict, defaultdict, deque)


class IsLazy(Exception):
    """The sign that a value holds an iterator, which runs the user's code as it is read."""


class TooLong(ValueError):
    """The error for a result that has no end. Its code has returned, and so has had its effect."""


def copied(value: Any, lazy: str = "keep", *, for_model: bool = False) -> Any:
    """`lazy` says what to do with an iterator: "keep" it, "read" it to a list, or "refuse" it.

    A value `for_model` will be read whole. So in it, a `Sequence` or `Mapping` whose items come
    from the user's own code counts as lazy too.
    """
    if type(value) is dict and UNCHANGING.issuperset(map(type, value.values())):
        return value.copy()
    if type(value) in UNCHANGING or isinstance(value, str):  # Such as a `Prompt`.
        return value
    buffer = io.BytesIO()
    packer = _CopyDumper(buffer, lazy, for_model)
    try:
        packer.dump(value)
    except RecursionError:  # Nor could it be stored.
        return value
    buffer.seek(0)
    return _CopyLoader(buffer, packer.kept).load()


def listed(items: Iterator[Any]) -> list[Any]:
    found = list(islice(items, MAX_LAZY_ITEMS + 1))
    if len(found) > MAX_LAZY_ITEMS:
        raise TooLong(f"its result yields more than {MAX_LAZY_ITEMS:,} items")
    return found


class Copies(Mapping[str, Any]):
    """A view of a mapping that gives a copy of each value that is read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> Any:
        return copied(self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def _is_data(value: Any) -> bool:
    """A record that holds more than its fields, as an ORM's row does, is no mere data."""
    kind = type(value)
    if kind in _CONTAINERS or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return True
    if isinstance(value, BaseModel):
        return vars(value).keys() <= type(value).model_fields.keys()
    if not is_dataclass(kind) or kind.__module__.startswith("haltwise."):
        return False
    return getattr(value, "__dict__", {}).keys() <= {field.name for field in fields(kind)}


def _kept(number: int) -> Any:
    """Stands in the pickle for an object that is not copied."""


class _CopyDumper(pickle.Pickler):
    """A pickler that copies data, and sets every other object aside in `kept`."""

    def __init__(self, buffer: io.BytesIO, lazy: str, for_model: bool) -> None:
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self.kept: list[Any] = []
        self._lazy, self._for_model = lazy, for_model

    def reducer_override(self, value: Any) -> Any:
        if value is _kept or _is_data(value):
            return NotImplemented
        is_lazy = isinstance(value, Iterator) or (self._for_model and is_computed(value))
        if is_lazy and self._lazy != "keep":
            if self._lazy == "refuse":
                raise IsLazy
            if isinstance(value, Mapping):
                return dict, (listed(iter(value.items())),)
            return list, (listed(iter(value)),)
        self.kept.append(value)
        return _kept, (len(self.kept) - 1,)


class _CopyLoader(pickle.Unpickler):
    """An unpickler that puts back the objects that `_CopyDumper` set aside."""

    def __init__(self, buffer: io.BytesIO, kept: list[Any]) -> None:
        super().__init__(buffer)
        self._kept = kept

    def find_class(self, module: str, name: str) -> Any:
        return self._kept.__getitem__  # `_kept` is the one thing that is pickled by name.
