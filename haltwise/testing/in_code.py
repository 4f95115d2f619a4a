"""The data that the user's code names: a guard's constants, or a tool's dict of customers.

Generated values are drawn from it, so that rows are taken and a model can log in. A transcript may
quote them, so what looks like a key is left out.
"""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from decimal import Decimal
from itertools import islice
from types import CodeType
from typing import Any

from pydantic import BaseModel

from haltwise.states.hints import layers
from haltwise.testing.memory import Fields, records_in

_ENTRIES, _DEPTH = 12, 4
"""How much of a container is read, and how far down."""

_LONGEST_CONSTANT, _LONGEST_FIELD, _SHORTEST_SECRET = 60, 40, 12
_SECRET_NAME = re.compile("key|token|secret|password|auth|credential", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile("://[^/]*:.*@")


def constants(fn: Any) -> Iterator[Any]:
    """The short strings and numbers that a guard may compare a value with."""
    todo = list(_named_by(fn))
    for name, each in todo:
        if isinstance(each, tuple | frozenset | set):
            todo += [(name, part) for part in sorted(each, key=repr)[:_LONGEST_CONSTANT]]
        elif type(each) in (int, float, str) and _is_quotable(name, each, _LONGEST_CONSTANT):
            yield each


def records_of(fn: Any) -> list[Fields]:
    """The records that a tool's code can reach, and its literal words as one more."""
    found: list[Fields] = []
    for name, value in _named_by(fn):
        data = _plain(value if name else [e for e in value if " " not in str(e)], _DEPTH)
        if isinstance(data, dict) and not any(isinstance(e, dict | list) for e in data.values()):
            found += [((name, key), (f"{name} {key}", each)) for key, each in data.items()]
        elif not isinstance(value, str):
            found += records_in(data, name)
    safe = (tuple(e for e in record if _is_quotable(*e, _LONGEST_FIELD)) for record in found)
    return list(dict.fromkeys(filter(None, safe)))


def _is_quotable(name: str, value: Any, longest: int) -> bool:
    if not isinstance(value, str) or len(value) < _SHORTEST_SECRET:
        return value is not None
    is_secret = _SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value)
    return not (len(value) > longest or is_secret or value in os.environ.values())


def _named_by(fn: Any) -> Iterator[tuple[str, Any]]:
    """The data of a function, and of those of its module that it calls. Literals have no name."""
    todo = list(layers(fn))
    for each in todo:
        owner, each = getattr(each, "__self__", None), getattr(each, "__func__", each)
        if not inspect.isfunction(each):
            continue
        codes = [each.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        literals = [c for code in codes for c in code.co_consts if c != each.__doc__]
        yield "", tuple(literals)
        scope = {**each.__globals__, **getattr(owner, "__dict__", {})}
        named = {name: scope[name] for code in codes for name in code.co_names if name in scope}
        parameters = each.__code__.co_varnames[: each.__code__.co_argcount]
        named.update(zip(parameters[::-1], (each.__defaults__ or ())[::-1], strict=False))
        for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has not been assigned yet.
                named[name] = cell.cell_contents
        for name, value in named.items():
            if not callable(value):
                yield name, value
            elif getattr(value, "__module__", None) == each.__module__:
                todo += [layer for layer in layers(value) if layer not in todo]


def _plain(value: Any, depth: int) -> Any:
    """As JSON values, and only the start of each container. Other objects become None."""
    if type(value) in (str, int, float, Decimal):
        return str(value) if isinstance(value, Decimal) else value
    if isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        names = getattr(value, "__dataclass_fields__", None) or vars(value)
        value = {name: getattr(value, name, None) for name in names}
    if depth and isinstance(value, dict):
        first = islice(value.items(), _ENTRIES)
        return {key: _plain(each, depth - 1) for key, each in first if type(key) in (str, int)}
    if depth and isinstance(value, list | tuple | set | frozenset):
        parts = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return [_plain(each, depth - 1) for each in parts[:_ENTRIES]]
    return None
