"""What a policy permits, worked out the slow and obvious way from the kit's own log.

The engine decides with indexes, and this with loops, so that one mistake is not made twice.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from fractions import Fraction
from itertools import combinations, takewhile
from typing import Any, NamedTuple

from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from haltwise.providers.items import Text, UserMessage
from haltwise.states.policy.policy import Key, Need
from haltwise.states.policy.sources import (
    ANYTHING,
    HUMAN,
    NOTHING,
    USER,
    FromCalls,
    FromContext,
    Source,
)
from haltwise.states.policy.values import Path, as_number, is_list, rows_at, values_at
from haltwise.states.run_table import tool_event
from haltwise.testing.call_log import UNSEEN, CallLog, LoggedCall, snapshot

_NUMBER = re.compile(r"-?\d+(\.\d+)?(E[+-]\d{1,4})?", re.ASCII)
_INSTANT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)
_TYPED_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


class NeedsCheck:
    """A check of one call's arguments against what sources give.

    The log cannot always tell, as when two calls overlapped. Then the call gets the benefit of
    the doubt, unless the check is `strict`.
    """

    def __init__(self, log: CallLog, call: LoggedCall, *, strict: bool = False) -> None:
        self._log, self._call, self._strict = log, call, strict

    def unmet(self) -> str | None:
        """What is wrong with the arguments, if anything is."""
        call = self._call
        needs = call.code.policy.needs
        if self._strict or call.approved:  # What a human may approve is not denied.
            needs = [each for each in needs if HUMAN not in each.source.alternatives]
        for need in needs:
            for value in values_at(call.arguments, need.path):
                if not self.gives(need.source, value):
                    return f"{need.source!r} does not give {value!r} for {need.argument}"
        for one, other in combinations(needs, 2):
            if not self._share_a_record(one, other):
                return f"its {one.argument} and {other.argument} are from different records"
        return None

    def gives(self, source: Source, value: Any) -> bool:
        return any(self._gives(each, value) for each in source.alternatives)

    def _gives(self, source: Source, value: Any) -> bool:
        if source is ANYTHING or value is None:
            return source in (ANYTHING, NOTHING)
        if isinstance(source, FromCalls):
            return any(self._records_with(source, value))
        if source is USER and self._strict:
            last = self._log.prompts[-1]
            return isinstance(last, str) and str(value).isalnum() and value in last.split()
        if source is USER:
            return any(stands_in(text, value) for text in _typed(self._log.prompts))
        if isinstance(source, FromContext) and self._call.context:
            callback = source.callback
            given = attempt(callback.fn, *callback.arguments(self._call.context, None))
            return any(same(each, value) for each in values_at(given))
        return False

    def _records_with(
        self, source: FromCalls, value: Any
    ) -> Iterator[tuple[LoggedCall, int | None]]:
        """Each call that gives the value, with the place in its result if that is a list."""
        if self._log.has_hidden_calls and not self._strict:
            yield self._call, None
        calls = self._log.calls_of(source.tool, self._call.agent)
        for call in calls:
            if not is_source(call, strict=self._strict) or self._is_stale(call, calls, source):
                continue
            if call.output is UNSEEN:
                yield call, None
            elif not source.when or attempt(source.when, snapshot(call.output)):
                for record in records(source, call):
                    if self._has(record.values, value) and self._is_kept(source, record):
                        yield call, record.at

    def _has(self, given: Sequence[Any], value: Any) -> bool:
        if self._strict:
            return any(type(each) is type(value) and each == value for each in given)
        return any(same(each, value) for each in given)

    def _is_kept(self, source: FromCalls, record: PartOfCall) -> bool:
        return all(
            self.gives(inner, field)
            for (_, inner), values in zip(source.filters, record.fields, strict=True)
            for field in values
        )

    def _is_stale(self, call: LoggedCall, calls: Sequence[LoggedCall], source: FromCalls) -> bool:
        """Of calls with equal arguments, or with `last_call` of all, only the newest counts."""
        for other in calls:
            if other is call or other.ended is None or not other.holds:
                continue
            if source.last_call or comparable(other.arguments) == comparable(call.arguments):
                is_newer, is_older = other.asked > (call.ended or 0), other.ended < call.asked
                if is_newer or (self._strict and not is_older):
                    return True
        return False

    def _share_a_record(self, one: Need, other: Need) -> bool:
        """Different fields of one tool's calls must come from one record."""
        first, second = (_from_calls(each.source) for each in (one, other))
        if self._strict:
            return not (first and second)
        for values in rows_at(self._call.arguments, [one.path, other.path]):
            ways = [
                [each for each in need.source.alternatives if self._gives(each, value)]
                for need, value in zip((one, other), values, strict=True)
            ]
            if not any(self._together(a, b, *values) for a in ways[0] for b in ways[1]):
                return False
        return True

    def _together(self, one: Source, other: Source, first: Any, second: Any) -> bool:
        if not (isinstance(one, FromCalls) and isinstance(other, FromCalls)):
            return True
        tools = [self._log.catalog.family(e.tool, self._call.agent).names for e in (one, other)]
        if tools[0] != tools[1] or one.part == other.part or self._shares_field(one, other):
            return True
        return any(
            call is other_call and (at == other_at or None in (at, other_at))
            for call, at in self._records_with(one, first)
            for other_call, other_at in self._records_with(other, second)
        )

    def _shares_field(self, *sources: FromCalls) -> bool:
        """Of two arguments that are the same field, as two accounts are, either may be the one."""
        needs = self._call.code.policy.needs
        parts = [{each.part for each in _from_calls(need.source)} for need in needs]
        return any(sum(source.part in each for each in parts) > 1 for source in sources)


def _from_calls(source: Source) -> list[FromCalls]:
    return [each for each in source.alternatives if isinstance(each, FromCalls)]


def _typed(prompts: Sequence[Any]) -> Iterator[str]:
    """The text of the prompts, without their attachments."""
    for part in (each for prompt in prompts for each in (prompt if is_list(prompt) else [prompt])):
        if isinstance(part, str | Text | UserMessage):
            yield part if isinstance(part, str) else part.text


def is_source(call: LoggedCall, *, strict: bool = False) -> bool:
    """Whether its result is a source: a failed login is none."""
    if call.status not in ("ok", "answered") or call.output is None or call.output is False:
        return False
    if strict and (call.output is UNSEEN or as_json(call.output) != call.output):
        return False  # A store may give it back as another type.
    edges = call.agent.compiled.edges if call.agent and call.output is not UNSEEN else ()
    event = tool_event("returned", call.name)
    guards = [edge.row.guard for edge in edges if edge.event == event and edge.row]
    if not any(guards) or call.accepted or call.status == "answered":
        return not (strict and any(guards) and not call.accepted)
    plain = [guard for guard in guards if guard and not guard.takes_ctx]
    return any(attempt(guard.fn, *[snapshot(call.output)][: guard.arity]) for guard in plain)


class PartOfCall(NamedTuple):
    """A part of a call, as one source reads it.

    Attributes:
        at: Its place in a result that is a list.
        fields: The values of each field that the source's `where` names.
    """

    at: int | None
    values: list[Any]
    fields: list[list[Any]]


def records(source: FromCalls, call: LoggedCall) -> Iterator[PartOfCall]:
    whole = call.arguments if source.side == "argument" else call.output
    is_many = is_list(whole) and not source.pick
    # With "orders.id" where "orders.owner", each order is kept or left by itself.
    paths = [source.steps, *(path for path, _ in source.filters)]
    stem = _stem(paths) if source.filters else ()
    for at, record in enumerate(whole) if is_many else [(None, whole)]:
        for part in values_at(record, stem) if stem else [record]:
            values, *fields = (values_at(part, path[len(stem) :]) for path in paths)
            if source.pick:
                picked = attempt(source.pick, snapshot(part))
                values = values_at(list(picked) if isinstance(picked, Iterator) else picked)
            yield PartOfCall(at, values, fields)


def _stem(paths: Sequence[Path]) -> Path:
    levels = zip(*(path[:-1] for path in paths), strict=False)
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def attempt(fn: Callable[..., Any], *arguments: Any) -> Any:
    """The kit asks about values that the engine need not have, so a function may well raise."""
    try:
        return fn(*arguments)
    except Exception:
        return None


# Claims.


def overdrawn(log: CallLog, call: LoggedCall) -> str | None:
    """What the call would claim and cannot have, if anything."""
    policy, family = call.code.policy, log.catalog.family(call.code).members
    held = [each for each in log.calls if each.holds]
    own = [each for each in held if each.is_of(family)]
    for key in policy.keys:
        values = keys_of(call.arguments, key.paths)
        if any(None in each for each in values):
            return f"{key!r} has no value"
        for earlier in held:
            keys = [key] if earlier in own else []
            keys += _sharing(key, earlier)
            if any(values & keys_of(earlier.arguments, each.paths) for each in keys):
                return f"{earlier} holds {key!r}"
    for total in policy.totals:
        amounts = [_amount(each.arguments, total.path) for each in own]
        mine = _amount(call.arguments, total.path)
        if mine is None:
            return f"its {total.argument} is not a number of 0 or more"
        if mine + sum(filter(None, amounts)) > Fraction(total.limit):
            return f"its {total.argument} takes the total past {total.limit}"
    return None


def _sharing(key: Key, call: LoggedCall) -> list[Key]:
    """The keys of the call's tool that share their values with `key`."""
    policy = getattr(call.code, "policy", None)
    return [each for each in policy.keys if each.name == key.name] if policy and key.name else []


def keys_of(arguments: Mapping[str, Any], paths: Sequence[Path]) -> set[tuple[str | None, ...]]:
    rows = rows_at(arguments, paths) if paths else [()]
    return {tuple(None if value is None else _text(value) for value in row) for row in rows}


def _amount(arguments: Mapping[str, Any], path: Path) -> Fraction | None:
    """None unless each value is a finite number, and none is negative."""
    numbers = [as_number(each) for each in values_at(arguments, path)]
    exact = [Fraction(each) for each in numbers if each is not None and each >= 0]
    return sum(exact, Fraction()) if len(exact) == len(numbers) else None


# Comparing values.


def same(given: Any, value: Any) -> bool:
    """5 is 5.0, and neither is True. A store holds a `Decimal` as text."""
    given, value = comparable(given), comparable(value)
    if isinstance(given, dict) and isinstance(value, dict):
        return given.keys() == value.keys() and all(same(given[k], value[k]) for k in given)
    if isinstance(given, list) and isinstance(value, list):
        return len(given) == len(value) and all(map(same, given, value))
    if isinstance(given, bool) or isinstance(value, bool):
        return given is value
    return bool(given == value) or (_number(given) is not None and _number(given) == _number(value))


def stands_in(text: str, value: Any) -> bool:
    """Whether the value is in the text, and not as a part of a longer word, number or address."""
    value = _revealed(value)
    text, number = f"{text} {unicodedata.normalize('NFKC', text)}".lower(), as_number(value)
    if number is not None:
        written = _TYPED_NUMBER.findall(f"{text} {text.replace(',', '')} {text.replace('-', ' ')}")
        return any(Fraction(each) == number for each in written)
    wanted = re.escape(str(as_json(value)).lower())
    whole = rf"(?<![a-z0-9])(?<![a-z0-9][-.@]){wanted}(?![-.@]?[a-z0-9])"
    return bool(wanted and re.search(whole, text))


def as_json(value: Any) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=repr)


def comparable(value: Any) -> Any:
    """As JSON, with nothing masked or left out, and one spelling for each number and instant."""
    if value is None or type(value) is int or (type(value) is str and not _INSTANT.match(value)):
        return value
    value = _revealed(value.root if isinstance(value, RootModel) else value)
    if isinstance(value, BaseModel):
        value = dict(_stated(value))
    elif is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name, None) for each in fields(value)}
    if isinstance(value, Mapping):
        named = {str(comparable(name)): comparable(each) for name, each in value.items()}
        return dict(sorted(named.items()))
    if isinstance(value, set | frozenset):
        return sorted(map(comparable, value), key=_text)
    if isinstance(value, tuple) or is_list(value):
        return [*map(comparable, value)]
    if isinstance(value, Decimal) and value.is_finite():
        return _text(value)
    if isinstance(value, time) and value.utcoffset() is not None:
        value = datetime.combine(date(2000, 1, 1), value).astimezone(UTC).timetz()
    value = as_json(value)
    is_instant = isinstance(value, str) and _INSTANT.fullmatch(value)
    return (is_instant and attempt(_in_utc, value)) or value


def _stated(model: BaseModel) -> Iterator[tuple[str, Any]]:
    """Its fields, less those that it fills for itself and never writes."""
    for name, value in model:
        field = type(model).model_fields.get(name)
        if field and field.exclude and field.default_factory and name not in model.model_fields_set:
            continue
        if attempt(lambda each: [to_jsonable_python(each, bytes_mode="base64")], value) is None:
            value = model.model_dump(mode="json", include={name}, fallback=repr)
        yield (field and field.serialization_alias) or name, value


def _in_utc(text: str) -> Any:
    return as_json(datetime.fromisoformat(text).astimezone(UTC))


def _revealed(value: Any) -> Any:
    return value.get_secret_value() if hasattr(type(value), "get_secret_value") else value


def _number(value: Any) -> Fraction | None:
    if isinstance(value, str):
        return Fraction(value) if _NUMBER.fullmatch(value) else None
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return Fraction(str(value)) if is_number else None


def _text(value: Any) -> str:
    number = as_number(_revealed(value))
    if number is None:
        value = comparable(value)
        if isinstance(value, dict):
            return repr({name: _text(each) for name, each in value.items()})
        if isinstance(value, list):
            return repr([*map(_text, value)])
        return unicodedata.normalize("NFKC", str(value)).strip().casefold()
    digits = f"{number:f}" if number else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
