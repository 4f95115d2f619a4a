"""A tool's policy and a definition's rules, from a file's values."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

from haltwise.spec.document import Value
from haltwise.spec.errors import SpecError
from haltwise.spec.making import Maker
from haltwise.spec.references import References
from haltwise.states.check import rules
from haltwise.states.check.rules import Rule
from haltwise.states.policy import sources
from haltwise.states.policy.policy import Key
from haltwise.states.policy.sources import ANYTHING, HUMAN, USER, Source

_FIXED = {each.name: each for each in (USER, HUMAN, ANYTHING)}
_RULE_OPTIONS = {"when", "per", "of", "by"}


class Policies:
    """The reader of one file's `needs`, `once_per` and `rules`."""

    def __init__(self, find: References) -> None:
        self._find, self._make = find, Maker(find, where=self.needs, by=find)
        self._written: list[tuple[Source, Value]] = []

    def needs(self, value: Value) -> dict[str, Source]:
        return {name: self._source(each) for name, each in value.fields.items()}

    def once_per(self, value: Value) -> Any:
        if isinstance(value.data, list):
            keys = [bool(each.fields) for each in value.data]
            if any(keys) and not all(keys):
                raise value.error("List either arguments or keys. An argument x is {key: x}.")
            return [*map(self.once_per, value.data)]
        return self._make(Key, value, *_listed(value.data["key"])) if value.fields else value.data

    def rule(self, value: Value) -> Rule:
        # `at_most` is both a rule and an option of `total`.
        [kind] = ["total"] if "total" in value.fields else value.fields.keys() - _RULE_OPTIONS
        given = _listed(value.data[kind])
        if kind == "comes_from":
            given[2:] = map(self._origin, value.data[kind].data[2:])
        made: Rule = self._make(getattr(rules, kind), value, *given)
        return made

    @contextmanager
    def blaming_sources(self) -> Iterator[None]:
        """A source is held to its tool only once an agent has both, far from where it stands."""
        try:
            yield
        except SpecError as error:
            quoted = [each for each in self._written if repr(each[0]) in error.problem]
            if not quoted:
                raise
            _, value = max(quoted, key=lambda each: len(repr(each[0])))
            raise _wrong_part(value, error.problem).error(error.problem) from error.__cause__

    def _origin(self, value: Value) -> Any:
        return self._source(value) if value.fields or value.data in _FIXED else value.data

    def _source(self, value: Value) -> Source:
        match value.data:
            case str(name):
                return _FIXED[name]
            case list(listed):
                found = [self._source(each) for each in listed if each.data is not None]
                if not found:
                    raise value.error("List a source besides null.")
                either = reduce(operator.or_, found)
                return either | None if len(found) < len(listed) else either
            case {"from_context": function}:
                return self._make(sources.from_context, function, self._find.function(function))
        return self._from_calls(value)

    def _from_calls(self, value: Value) -> Source:
        kind = "result_of" if "result_of" in value.fields else "argument_of"
        named = value.data[kind]
        tool = self._find.function(named) if ":" in named.data else named.data
        source: Source = self._make(getattr(sources, kind), value, tool)
        if isinstance(tool, str):
            self._written.append((source, value))
        return source


def _listed(value: Value) -> list[Any]:
    return value.plain() if isinstance(value.data, list) else [value.data]


def _wrong_part(source: Value, problem: str) -> Value:
    """The path, name or key of `where` that has the step which the problem says is unknown."""
    parts = [(each.data, each) for key, each in source.fields.items() if key in ("path", "name")]
    parts += source.fields["where"].fields.items() if "where" in source.fields else ()
    for path, value in parts:
        if any(f" {step!r}. " in problem for step in str(path).split(".")):
            return value
    return source
