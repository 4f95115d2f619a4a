"""Generated values, from JSON schemas and types. They are JSON, so a script can quote them."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import hypothesis
from hypothesis import strategies as st
from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import to_json, to_jsonable_python

from haltwise.budgets.errors import UsageError
from haltwise.engine.journal.codec import adapter, plain_copy
from haltwise.states.schema.unwrap import referred

Strategy = st.SearchStrategy[Any]
Json = Mapping[str, Any]

_FORMATS: dict[str, Strategy] = {
    "date": st.dates().map(to_jsonable_python),
    "date-time": st.datetimes().map(lambda at: at.isoformat()),
    "time": st.times().map(to_jsonable_python),
    "duration": st.integers(0, 10**6).map("PT{}S".format),
    "email": st.integers(0, 99).map("user{}@example.com".format),
    "uri": st.integers(0, 99).map("https://example.com/{}".format),
    "ipv4": st.ip_addresses(v=4).map(str),
    "ipv6": st.ip_addresses(v=6).map(str),
    **dict.fromkeys(("uuid", "uuid4"), st.uuids(version=4).map(str)),
}
_FORMATS["date-time"] |= _FORMATS["date-time"].map("{}Z".format)
_CHARACTERS = st.characters(exclude_categories=["Cs"])
"""The same as the default, which takes a second to work out wherever Hypothesis has no cache."""
_ITEMS = 4
_BATCH = 8
"""Values for each Hypothesis example, which costs more than the values do."""


class Values:
    """A maker of strategies. They often give one of `wanted`, which the user's guards look for."""

    def __init__(self, wanted: Iterable[Any] = ()) -> None:
        self.wanted = wanted = list(dict.fromkeys(wanted))
        words = [each for each in wanted if isinstance(each, str)]
        numbers = [n for n in wanted if type(n) in (int, float) and math.isfinite(n)]
        self._numbers = [n + by for n in numbers for by in (0, 1, -1)]
        self._words = st.sampled_from(words or ["a"])
        within = st.tuples(st.text(_CHARACTERS, max_size=4), self._words).map(" ".join)
        self.text: Strategy = st.one_of(st.text(_CHARACTERS, max_size=12), self._words, within)
        scalars = self.text | st.booleans() | self._number({}, True) | st.none()
        fields = st.dictionaries(self._words, scalars, max_size=_ITEMS)
        # Every pool has the simplest value, so with lists first there is always one for a Map.
        self.anything: Strategy = st.one_of(st.lists(scalars, max_size=_ITEMS), scalars, fields)

    def of_type(self, kind: Any, what: str) -> Strategy:
        """JSON that `typed` turns into a valid `kind`."""
        try:
            schema = TypeAdapter(kind).json_schema()
        except (PydanticUserError, NameError):
            # Building an arbitrary class from random arguments could do anything.
            raise UsageError(
                f"{what} is a {inspect.formatannotation(kind)}, which has no JSON schema to "
                "generate from. Give examples in results= (or prompts=)."
            ) from None
        return self.of_schema(schema).filter(partial(is_a, kind))

    def with_fields(self, paths: Sequence[Sequence[str]], kind: Any) -> Strategy | None:
        """Records that have these paths, or lists of them, if `kind` takes any such."""

        def build(below: Sequence[Sequence[str]]) -> Strategy:
            names = dict.fromkeys(path[0] for path in below if path)
            if not names:
                return mostly(self.text, self._number({}, True))
            inner = {n: build([path[1:] for path in below if path and path[0] == n]) for n in names}
            return st.fixed_dictionaries(inner)

        if not any(paths) or "properties" in repr(schema := TypeAdapter(kind).json_schema()):
            return None
        record, is_list = build(paths), schema.get("type") == "array"
        return (st.lists(record, min_size=1, max_size=2) if is_list else record).filter(
            partial(is_a, kind)
        )

    def of_schema(self, root: Json) -> Strategy:
        known: dict[str, Strategy] = {}

        def build(schema: Any) -> Strategy:
            if not isinstance(schema, Mapping):
                return self.anything
            if ref := schema.get("$ref"):
                return known.setdefault(ref, st.deferred(lambda: build(referred(ref, root))))
            if "const" in schema or "enum" in schema:
                return st.sampled_from(schema.get("enum") or [schema.get("const")])
            if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
                return st.one_of([build(option) for option in options])
            kinds = schema.get("type")
            kinds = kinds if isinstance(kinds, list) else [kinds]
            return st.one_of([self._of_kind(kind, schema, build) for kind in kinds])

        return build(root)

    def _of_kind(self, kind: Any, schema: Json, build: Callable[[Any], Strategy]) -> Strategy:
        match kind:
            case "null":
                return st.none()
            case "boolean":
                return st.booleans()
            case "integer" | "number":
                return self._number(schema, kind == "integer")
            case "string":
                return self._string(schema)
            case "array" if "prefixItems" in schema:
                return st.tuples(*map(build, schema["prefixItems"])).map(list)
            case "array":
                least = schema.get("minItems", 0)
                most = min(schema.get("maxItems", math.inf), least + _ITEMS)
                return st.lists(
                    build(schema.get("items")),
                    min_size=least,
                    max_size=max(least, most),
                    unique_by=repr if schema.get("uniqueItems") else None,
                )
            case "object" if "properties" in schema:
                fields = {name: build(part) for name, part in schema["properties"].items()}
                needed = {n: fields.pop(n, self.anything) for n in schema.get("required", ())}
                return st.fixed_dictionaries(needed, optional=fields)
            case "object":
                names = schema.get("propertyNames")
                keys = build({"type": "string", **names}) if names else self.text
                parts = build(schema.get("additionalProperties"))
                return st.dictionaries(keys, parts, max_size=_ITEMS)
        return self.anything

    def _string(self, schema: Json) -> Strategy:
        if schema.get("format") in _FORMATS:
            return _FORMATS[schema["format"]]
        if "pattern" in schema:
            with suppress(re.error):  # JSON Schema and pydantic have syntax that Python lacks.
                return st.from_regex(re.compile(schema["pattern"]), fullmatch=True)
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        return self.text.map(lambda text: text.ljust(least, "a")[:most])

    def _number(self, schema: Json, whole: bool) -> Strategy:
        low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
        high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
        low, high = max(low, min(high, 0) - 10**9), min(high, max(low, 0) + 10**9)
        if unit := schema.get("multipleOf", int(whole)):
            least, most = math.ceil(low / unit), math.floor(high / unit)
            free: Strategy = st.integers(least, max(least, most)).map(lambda count: count * unit)
        else:
            free = st.floats(float(low), float(max(low, high)))
        near = [int(n) if whole else n for n in (0, 1, *self._numbers) if low <= n <= high]
        barred = (schema.get("exclusiveMinimum"), schema.get("exclusiveMaximum"))
        return (st.sampled_from(near) | free if near else free).filter(lambda n: n not in barred)


def mostly(usual: Strategy, other: Strategy) -> Strategy:
    return st.sampled_from([usual] * 4 + [other]).flatmap(lambda chosen: chosen)


def is_a(kind: Any, value: Any) -> bool:
    """Whether the JSON value is a valid `kind`."""
    try:
        adapter(kind).validate_json(to_json(value))
    except ValueError:
        return False
    return True


def typed(value: Any, kind: Any) -> Any:
    """A script's JSON as a new `kind`. Any other value, and JSON that does not fit, is as it is."""
    copy = plain_copy(value)
    if copy is None:
        return value
    try:
        return adapter(kind).validate_json(to_json(copy))
    except ValueError:
        return copy


def quotable(value: Any, kind: Any) -> Any:
    """The inverse of `typed`, where it has one."""
    if type(value) is str:
        return value
    with suppress(ValueError, TypeError):
        data = to_jsonable_python(value, by_alias=True)
        if type(back := typed(data, kind)) is type(value) and back == value:
            return data
    return value


def examples(strategy: Strategy, count: int, seed: int) -> list[Any]:
    """About `count` values, and none if the strategy cannot be satisfied."""
    found: list[Any] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count // _BATCH + 1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def collect(data: st.DataObject) -> None:
        for _ in range(_BATCH):
            found.append(data.draw(strategy))

    with suppress(hypothesis.errors.Unsatisfiable):
        collect()
    return found[_BATCH - 1 :] or found  # The first batch is the simplest value, over and over.
