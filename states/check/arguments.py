"""The arguments of tools: their parts, where those can come from, and examples of them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from haltwise.states.check.index import Index
from haltwise.states.check.report import Argument
from haltwise.states.policy.catalog import Member
from haltwise.states.policy.policy import ONE, Need
from haltwise.states.policy.sources import ANYTHING
from haltwise.states.policy.values import Path
from haltwise.states.schema.unwrap import Place
from haltwise.states.tool import parameters_of

Schema = dict[str, Any]


def is_under(path: Path, above: Path) -> bool:
    """Whether `path` is `above` or a part of it."""
    return path[: len(above)] == above


def takes(use: Member, path: Path) -> bool:
    return use.tool is not None and path[0] in parameters_of(use.tool)


def needs_on(use: Member, path: Path) -> list[Need]:
    """The needs that cover all of `path`."""
    return [need for need in use.needs if is_under(path, need.path)]


def parts_of(use: Member) -> list[Path]:
    """A tool's arguments. One that has a need on a field is split into its fields."""
    root, paths = _schema(use), [need.path for need in use.needs]

    def split(schemas: list[Schema], at: Path) -> Iterator[Path]:
        deeper = [path for path in paths if path != at and is_under(path, at)]
        if at and not deeper:
            yield at
            return
        kinds = [kind for schema in schemas for kind in _kinds(root, schema)]
        fields: dict[str, list[Schema]] = {path[len(at)]: [] for path in deeper}
        for kind in kinds:
            for name, schema in kind.get("properties", {}).items():
                fields.setdefault(name, []).append(schema)
        if at and not (kinds and all("properties" in kind for kind in kinds)):
            yield at  # It has other parts, which have no names.
        elif any(
            each.get("additionalProperties") or each.get("patternProperties") for each in kinds
        ):
            yield at or ("*",)
        for name, inner in fields.items():
            yield from split(inner, (*at, name))

    order = [*root.get("properties", ()), "*"]
    return sorted(
        split([root], ()), key=lambda path: order.index(path[0]) if path[0] in order else 0
    )


def arguments_in(index: Index) -> dict[str, Argument]:
    """Tools that have one name are taken together."""
    found: dict[str, Argument] = {}
    for use in index.uses:
        for path in parts_of(use) if use.tool else ():
            name = ".".join(path)
            needs = [e for e in needs_on(use, path) if ANYTHING not in e.source.alternatives]
            sources = needs[-1].source.alternatives if needs else (ANYTHING,)
            other = found.get(f"{use.name}.{name}")
            every = {repr(each): each for each in (*(other.sources if other else ()), *sources)}
            found[f"{use.name}.{name}"] = Argument(use.name, name, (*every.values(),))
    return found


def example(
    use: Member,
    paths: Iterable[Path],
    number: int = 1,
    same: Collection[Path] = (),
    amounts: Mapping[Path, Decimal] = {},
) -> dict[str, Any]:
    """JSON values for the arguments that `paths` and the tool's claims are about.

    Examples with different numbers differ in every part that is not under one of `same`. They take
    little of any total, but for `amounts`.
    """
    root = _schema(use)

    def number_at(at: Path) -> int:
        return 1 if any(is_under(at, each) for each in same) else number

    little = {each.path: min(ONE, each.limit / 10) * number_at(each.path) for each in use.totals}
    amounts = {**little, **amounts}
    wanted = [*paths, *amounts, *(path for key in use.keys for path in key.paths)]

    def make(schema: Schema, at: Path, depth: int) -> Any:
        schema = _branches(root, schema)[0]
        deeper = [path[len(at)] for path in wanted if path != at and is_under(path, at)]
        if schema.get("type") == "array" and depth < _MAX_DEPTH:
            return [make(schema.get("items", {}), at, depth + 1)]
        if deeper or schema.get("type") == "object":
            required = schema.get("required", ()) if at and depth < _MAX_DEPTH else ()
            fields, names = schema.get("properties", {}), dict.fromkeys((*deeper, *required))
            return {name: make(fields.get(name, {}), (*at, name), depth + 1) for name in names}
        if at in amounts:
            return int(amounts[at]) if amounts[at] == int(amounts[at]) else float(amounts[at])
        return _leaf(schema, at[-1], number_at(at))

    made = make(root, (), 0) if wanted else {}
    return {name: made[name] for name in root.get("properties", ()) if name in made}


_MAX_DEPTH = 12
"""A type may contain itself."""

_FORMATS = {
    "date": "2001-01-{:02}",
    "date-time": "2001-01-{:02}T00:00:00Z",
    "uuid": "00000000-0000-4000-8000-{:012}",
    "email": "someone{}@example.com",
}


def _leaf(schema: Schema, name: str, number: int) -> Any:
    choices = schema.get("enum") or ([True, False] if schema.get("type") == "boolean" else None)
    if choices:
        return choices[(number - 1) % len(choices)]
    if schema.get("type") in ("integer", "number"):
        return number
    form = _FORMATS.get(schema.get("format", ""))
    return form.format(number) if form else f"{name}-{number}"


def _schema(use: Member) -> Schema:
    return use.tool.shape.schema.schema if use.tool else {}


def _branches(root: Schema, schema: Any) -> list[Schema]:
    """What a schema allows other than null, with its references followed."""
    return [each for each in Place([schema], root).options if each.get("type") != "null"] or [{}]


def _kinds(root: Schema, schema: Schema, depth: int = 0) -> Iterator[Schema]:
    """Its branches, with a list as its elements."""
    for each in _branches(root, schema):
        if each.get("type") == "array" and depth < _MAX_DEPTH:
            yield from _kinds(root, each.get("items", {}), depth + 1)
        else:
            yield each
