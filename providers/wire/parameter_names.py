"""Stand-ins for the parameter names that Anthropic rejects, such as "$filter" or "城市"."""

from __future__ import annotations

import re

from pydantic_core import from_json

from haltwise.providers.llm import Schema
from haltwise.providers.wire import sendable
from haltwise.providers.wire.values import Json, dump

_ACCEPTED = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def stand_ins(schema: Schema) -> dict[str, str]:
    """The stand-in for each of the schema's top-level names that needs one."""
    if "stand-ins" not in schema.memo:
        schema.memo["stand-ins"] = {
            name: f"{sendable.name(name)[:50]}_{sendable.identifier(name, _ACCEPTED)}"
            for name in schema.schema["properties"]
            if not _ACCEPTED.fullmatch(name)
        }
    found: dict[str, str] = schema.memo["stand-ins"]
    return found


def with_stand_ins(schema: Schema) -> Json:
    """The JSON Schema to send. A parameter that is renamed keeps its own name as its title."""
    written, names = schema.schema, stand_ins(schema)
    if not names:
        return written
    properties = {
        names.get(name, name): {"title": name, **each}
        if name in names and isinstance(each, dict)
        else each
        for name, each in written["properties"].items()
    }
    required = [names.get(name, name) for name in written.get("required", ())]
    return written | {"properties": properties, "required": required}


def with_own_names(arguments: str, schema: Schema) -> str:
    """A call's `arguments`, under the names that `schema` has. Broken JSON stays as it is."""
    own = {stand_in: name for name, stand_in in stand_ins(schema).items()}
    try:
        given = from_json(arguments) if own else None
    except ValueError:
        return arguments
    if not isinstance(given, dict):
        return arguments
    return dump({own.get(name, name): value for name, value in given.items()}).decode()
