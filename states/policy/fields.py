"""Refusing a path that a tool's annotations or schema rule out. What they leave open passes."""

from __future__ import annotations

import dataclasses
import datetime
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from typing_extensions import is_typeddict

from haltwise.budgets.errors import UsageError
from haltwise.states.callback import name_of, return_type
from haltwise.states.hints import is_alias, names_around, resolved
from haltwise.states.names import suggest
from haltwise.states.policy.values import Path
from haltwise.states.schema.parameters import Parameters

Kind = Any
"""A type, or a JSON Schema as a dict. `Any` stands for whatever cannot be told."""

_NUMBERS = (int, float, Decimal)
_LEAVES = (str, bytes, *_NUMBERS, UUID, datetime.date, datetime.time, Enum)
_JSON_LEAVES = {"string": str, "integer": int, "number": float, "boolean": bool}


def require_argument(what: str, tool: Callable[..., Any], path: Path) -> list[Kind]:
    """Gives the types that may stand at `path`."""
    shape = getattr(tool, "shape", None)
    if shape and isinstance(getattr(tool, "parameters", None), Mapping):
        takes = shape.schema.schema["properties"]
    else:
        given = Parameters(getattr(tool, "fn", tool), "").given
        takes = {name: each.annotation for name, each in given.items()}
        if any(each.kind is each.VAR_KEYWORD for each in given.values()):
            return [Any]
    if path[0] not in takes:
        problem = f"{name_of(tool)} has no argument {path[0]!r}"
        raise UsageError(f"{what}: {problem}. {suggest(path[0], takes)}").at(".".join(path))
    return _follow(what, f"{path[0]!r} of {name_of(tool)}", takes[path[0]], path[1:])


def require_field(what: str, tool: Callable[..., Any], path: Path) -> None:
    agent = getattr(tool, "agent", None)
    plain = agent and not (agent.states or agent.handoffs)
    schema = getattr(tool, "result_schema", None)
    returns = schema or getattr(tool, "returns", None) or return_type(tool)
    kind = (agent.output_type or str) if agent and plain else returns
    _follow(what, f"the result of {name_of(tool)}", kind, path)


def require_number(what: str, tool: Callable[..., Any], path: Path) -> None:
    kinds = require_argument(what, tool, path)
    if not any(kind is Any or (kind is not bool and _is(kind, _NUMBERS)) for kind in kinds):
        raise UsageError(
            f"{what}: {'.'.join(path)!r} of {name_of(tool)} is not a number, so it has no total. "
            "Make it an int, float or Decimal. To limit how often, use once_per or max_calls."
        ).at(".".join(path))


def _follow(what: str, owner: str, kind: Kind, path: Path) -> list[Kind]:
    kinds = list(_flat(kind))
    for step in path:
        known = [_fields(each, step) for each in kinds]
        if None in known:
            return [Any]
        found = [fields[step] for fields in known if fields and step in fields]
        if not found:
            names = [name for fields in known for name in fields or ()]
            raise UsageError(f"{what}: {owner} has no field {step!r}. {suggest(step, names)}")
        kinds, owner = [each for one in found for each in _flat(one)], f"{step!r} in {owner}"
    return kinds


def _flat(kind: Kind, depth: int = 0) -> Iterator[Kind]:
    """The types that it may be, with a list as its elements, and without None."""
    origin: Any = typing.get_origin(kind)
    inner: Any = None
    parts = typing.get_args(kind)
    if isinstance(kind, dict):
        inner = _in_schema(kind)
    elif is_alias(kind):
        inner = [kind.__value__]
    elif origin is typing.Literal:
        inner = map(type, parts)
    elif origin in (typing.Annotated, typing.Required, typing.NotRequired):
        inner = parts[:1]
    elif origin and not _is(origin, Mapping):
        is_record = dataclasses.is_dataclass(origin) or is_typeddict(origin) or is_alias(origin)
        inner = [Any] if is_record else [each for each in parts if each is not ...]
    if inner is not None and depth < 20:
        for each in inner:
            yield from _flat(each, depth + 1)
    elif kind not in (None, type(None)):
        known = isinstance(kind, dict) or origin or _is(kind, _LEAVES) or _declared(kind)
        yield kind if known and inner is None else Any


def _in_schema(schema: dict[str, Any]) -> list[Kind] | None:
    """What a JSON Schema stands for, unless it is an object with properties."""
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return [Any] if "properties" in schema else list(branches)
    names = schema.get("type", "")
    if names == "object" and "properties" in schema and not schema.get("additionalProperties"):
        return None
    return [
        schema.get("items", Any) if name == "array" else _JSON_LEAVES.get(name, Any)
        for name in ([names] if isinstance(names, str) else names)
        if name != "null"
    ]


def _fields(kind: Kind, step: str) -> Mapping[str, Kind] | None:
    """None if it may have any."""
    if isinstance(kind, dict):
        return None if step == "*" else dict(kind["properties"])
    if typing.get_origin(kind):  # A mapping.
        return {step: [Any, *typing.get_args(kind)][-1]}
    if kind is Any or (step == "*" and is_typeddict(kind)):
        return None
    if _is(kind, _LEAVES):
        return {}
    hints = _declared(kind) or {}
    return hints if step in hints or is_typeddict(kind) or not hasattr(kind, step) else None


def _declared(kind: Kind) -> dict[str, Kind] | None:
    """The fields of a class that declares all that it has."""
    if _is(kind, BaseModel):
        closed = kind.model_config.get("extra") != "allow"
        return {name: f.annotation for name, f in kind.model_fields.items()} if closed else None
    if not isinstance(kind, type):
        return None
    if not (dataclasses.is_dataclass(kind) or is_typeddict(kind) or hasattr(kind, "_fields")):
        return None
    names = names_around(kind)
    hints = {k: v for base in kind.__mro__[::-1] for k, v in _annotations(base).items()}
    return {name: resolved(hint, names) for name, hint in hints.items()} or None


def _annotations(kind: type) -> dict[str, Any]:
    with suppress(NameError):
        return dict(getattr(kind, "__annotations__", {}))
    return {}


def _is(kind: Kind, classes: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, classes)
