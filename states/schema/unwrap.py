"""A model's JSON read beside its schema: harmless wrappings to undo, and keys that get ignored.

Nothing here validates, and broken JSON is never repaired.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

Json = dict[str, Any]

_FENCE = r"(?is)(`{3,}|~{3,})[ \t]*(?:json\w*)?(.*)\1"
_BRANCHES = ("anyOf", "oneOf", "allOf")
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def referred(ref: str, root: Mapping[str, Any]) -> Any:
    """The schema that a `$ref` points to. If that cannot be found, one that takes anything."""
    document, _, pointer = unquote(ref).partition("#")
    found: Any = root
    try:
        for step in pointer.split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
    except (LookupError, TypeError, ValueError):
        return {}
    is_anchor = pointer[:1] not in ("", "/")
    return {} if document or is_anchor else found


class Place:
    """One place in a JSON value, as the alternatives that its schema allows there, in order."""

    def __init__(self, schemas: Iterable[Any], root: Json) -> None:
        self._root = root
        self.options: list[Json] = []
        seen: set[int] = set()
        waiting = list(schemas)[::-1]
        while waiting:
            schema = waiting.pop()
            if not isinstance(schema, dict) or id(schema) in seen:
                self.options += [{}] if schema is True else []
                continue
            seen.add(id(schema))
            inner = [each for key in _BRANCHES for each in schema.get(key, ())]
            inner += [referred(schema["$ref"], root)] if "$ref" in schema else []
            waiting += reversed(inner)
            if not inner or "type" in schema or "properties" in schema:
                self.options.append(schema)

    def takes(self, value: Any) -> bool:
        """Whether a value of this JSON type may stand here."""
        name = _TYPES[type(value)]
        fitting = {name, "number"} if name == "integer" else {name}
        return not self.options or any(fitting & _types(option) for option in self.options)

    def declares(self, key: str) -> bool:
        return bool(self._of_key(key))

    def may_omit(self, key: str) -> bool:
        return any(
            key in option.get("properties", ()) and key not in option.get("required", ())
            for option in self.options
        )

    def key(self, key: str) -> Place:
        return Place(self._of_key(key), self._root)

    def _of_key(self, key: str) -> list[Any]:
        found = (
            option.get("properties", {}).get(key, option.get("additionalProperties", False))
            for option in self.options
        )
        return [each for each in found if each is not False]

    def item(self, at: int) -> Place:
        found = []
        for option in self.options:
            first = option.get("prefixItems", ())
            found.append(first[at] if at < len(first) else option.get("items"))
        return Place(found, self._root)


def _types(schema: Json) -> set[str]:
    if "type" in schema:
        return {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
    if "const" in schema or "enum" in schema:
        return {_TYPES[type(each)] for each in schema.get("enum", [schema.get("const")])}
    return set(_TYPES.values())


def unwrapped(text: str, schema: Json) -> str | None:
    """The JSON in `text` without its well-known wrappings. None if it has none, or is broken."""
    fence = re.fullmatch(_FENCE, text.strip())
    try:
        given = from_json(fence[2] if fence else text, allow_inf_nan=False)
        bare = _bare(given, Place([schema], schema))
        return json.dumps(bare, allow_nan=False) if fence or bare != given else None
    except (ValueError, TypeError, RecursionError):  # TypeError is for a lone surrogate.
        return None


def _bare(value: Any, place: Place) -> Any:
    if isinstance(value, str) and not place.takes(value):
        try:
            inner = from_json(value, allow_inf_nan=False)
        except ValueError:
            return value
        value = inner if inner is not None and place.takes(inner) else value
    if isinstance(value, list):
        return [_bare(each, place.item(at)) for at, each in enumerate(value)]
    if isinstance(value, dict):
        return {
            key: _bare(each, place.key(key))
            for key, each in value.items()
            if each is not None or place.key(key).takes(None) or not place.may_omit(key)
        }
    return value


def can_mistake(schema: Json, closed: bool) -> bool:
    """Whether ignoring unknown keys could let a malformed object pass as some other object.

    If `closed`, the outermost object ignores none.
    """
    for each in _parts(schema):
        if "properties" in each and not each.get("required") and not (closed and each is schema):
            return True
        if isinstance(each.get("anyOf"), list):
            options = Place([each], schema).options
            if sum("properties" in option for option in options) > 1:
                return True
    return False


def _parts(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _parts(each)


def without_stray_keys(text: str, schema: Json) -> str:
    """Drop the keys that no alternative declares, except from an object that has no others."""

    def trim(value: Any, place: Place) -> Any:
        if isinstance(value, list):
            return [trim(each, place.item(at)) for at, each in enumerate(value)]
        if not isinstance(value, dict):
            return value
        named = [option for option in place.options if "properties" in option]
        if any(option.get("additionalProperties") for option in named):  # It keeps unknown keys.
            kept = [key for key in value if any(key in option["properties"] for option in named)]
        else:
            kept = [*filter(place.declares, value)] or [*value]
        return {key: trim(value[key], place.key(key)) for key in kept}

    return json.dumps(trim(from_json(text), Place([schema], schema)))
