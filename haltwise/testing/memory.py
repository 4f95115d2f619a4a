"""What a generated model has seen, and the arguments that it makes of that.

Fresh values rarely get past a login or a policy, and never repeat. So a model also passes what
stood in its prompts and results, what stood in other threads, and near misses of both.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

from haltwise.providers.items import AssistantMessage, Message, ToolCall, ToolResult
from haltwise.providers.llm import Schema
from haltwise.states.schema.unwrap import referred
from haltwise.testing.dice import Dice, T

Json = Mapping[str, Any]
Fields = tuple[tuple[str, Any], ...]
"""Values that belong together, such as one order's, each with the name of its field."""

_WORD = re.compile(r"\w(?:[\w@.+-]*\w)?")
_MOST = 200
"""Records in a memory, and words of a text."""


def records_in(value: Any, name: str = "") -> Iterator[Fields]:
    """The records in a JSON value. The key of a dict may be a value too, as an order's id is."""
    if isinstance(value, list):
        if own := tuple((name, each) for each in value if _is_scalar(each)):
            yield own
        for each in value:
            yield from () if _is_scalar(each) else records_in(each, name)
    elif isinstance(value, dict):
        if own := tuple((f"{name} {k}", each) for k, each in value.items() if _is_scalar(each)):
            yield own
        for key, each in value.items():
            if not _is_scalar(each):
                yield from (((name, key), *rest) for rest in records_in(each, f"{name} {key}"))
    elif _is_scalar(value):
        yield ((name, value),)


def _is_scalar(value: Any) -> bool:
    return type(value) in (str, int) or (type(value) is float and math.isfinite(value))


def is_useful(result: Message) -> bool:
    """Whether a tool gave something, as a failed login does not."""
    return result.text.lower() not in ("", "null", "none", "false", "[]", "{}")


@lru_cache(maxsize=1024)
def _records_in_text(text: str) -> tuple[Fields, ...]:
    try:
        return tuple(records_in(json.loads(text)))
    except (ValueError, RecursionError):
        words = _WORD.findall(text)[:_MOST]
        # Ids, amounts and addresses are what a call is made of.
        telling = [word for word in words if not word.isalpha()]
        return (tuple(("", word) for word in telling or dict.fromkeys([text[:_MOST], *words])),)


class ModelMemory:
    """One model's memory of one thread.

    Args:
        elsewhere: What other threads were shown, which this one adds to.
    """

    def __init__(self, dice: Dice, elsewhere: list[Fields]) -> None:
        self._dice, self._elsewhere = dice, elsewhere
        self._others = elsewhere[:]
        self._seen: list[Fields] = []
        self._calls: dict[str, list[str]] = {}
        self._asked: dict[str, ToolCall] = {}
        self._messages: dict[int, Message] = {}

    def read(self, messages: Sequence[Message]) -> None:
        at = len(messages)
        while at and id(messages[at - 1]) not in self._messages:
            at -= 1
        for message in messages[at:]:
            self._messages[id(message)] = message
            if isinstance(message, AssistantMessage):
                self._asked = {call.id: call for call in message.calls}
            elif not (isinstance(message, ToolResult) and message.is_error):
                found = list(_records_in_text(message.text))
                call = self._asked.get(getattr(message, "call_id", ""))
                if call and is_useful(message):  # Its arguments got it through.
                    found += _records_in_text(call.arguments)
                    self.made(call.name, call.arguments)
                self._seen += found
                self._elsewhere += found
        del self._seen[:-_MOST], self._elsewhere[:-_MOST]

    def made(self, tool: str, arguments: str) -> None:
        self._calls.setdefault(tool, []).append(arguments)

    def _repeat(self, tool: str) -> Any:
        """The arguments of an earlier call, now and then spelt another way, or None."""
        dice, earlier = self._dice, self._calls.get(tool)
        if not (earlier and dice.chance(25)):
            return None
        try:
            given = json.loads(dice.one_of(earlier).strip() or "{}")
        except ValueError:  # A handoff goes through whatever its arguments are.
            return None
        if isinstance(given, dict) and given and dice.chance(25):
            name = dice.one_of(list(given))
            given[name] = self._near(given[name])
        return given

    def arguments(self, fresh: Any, tool: Schema, known: Sequence[Fields], wants: Json) -> Any:
        """`fresh`, with values that it knows in place of some.

        Args:
            known: The records that the tool's own code has.
            wants: For each argument, the names of the fields that its policy takes values from.
        """
        dice, schema = self._dice, tool.schema
        if (again := self._repeat(tool.name)) is not None:
            return again
        # Its own values get a call past a need, and others' show that there is none.
        own = [self._seen] * (8 if wants else 2)
        piles = [each for each in (*own, known, known, self._others, self._others) if each]
        if not piles or not dice.chance(75):
            return fresh
        pile = dice.one_of(piles)
        names = _words(*schema.get("properties", ()), *chain(*wants.values()))
        scores = [len(names & _labels(each)) for each in pile]
        least = dice.one_of((max(scores), max(scores), min(1, max(scores)), 0))
        record = dice.one_of(_at_least(least, pile, scores))
        unused = list(record)

        def fill(fresh: Any, part: Any, name: str) -> Any:
            if not isinstance(part, Mapping):
                return fresh
            if ref := part.get("$ref"):
                return fill(fresh, referred(ref, schema), name)
            if options := [each for each in part.get("anyOf", ()) if not _is_null(each)]:
                return fill(fresh, options[0], name)
            if isinstance(fresh, dict):
                fields = part.get("properties", {})
                return {key: fill(each, fields.get(key), key) for key, each in fresh.items()}
            if isinstance(fresh, list):
                return [fill(each, part.get("items"), name) for each in fresh[:2]] + fresh[2:]
            value = self._choose(unused, _words(name, *wants.get(name, ())), part)
            return fresh if value is None else value

        return fill(fresh, schema, "")

    def echo(self, result: Any, wants: Json) -> Any:
        """A generated result, in which the fields that `wants` names often have values it saw."""
        if isinstance(result, list):
            return [self.echo(each, wants) for each in result]
        if not isinstance(result, dict):
            return result
        made = {name: self.echo(each, wants) for name, each in result.items()}
        for name, value in result.items():
            if name in wants and type(value) in (str, int) and self._dice.chance(60):
                kind = {"type": "string" if isinstance(value, str) else "integer"}
                seen = self._choose([], _words(name, *wants[name]), kind)
                made[name] = value if seen is None else seen
        return made

    def _choose(self, record: list[tuple[str, Any]], names: frozenset[str], schema: Json) -> Any:
        """A value that fits, from the record if it has one, or None. The record gives each once."""
        dice = self._dice
        anywhere = [field for each in self._seen for field in each]
        # Now and then it mixes records up, as with one order's id and another's total.
        for fields in (anywhere, record) if dice.chance(25) else (record, anywhere):
            fitting = [each for each in fields if _fitted(each[1], schema) is not None]
            if fitting:
                scores = [len(names & _labels((each,))) for each in fitting]
                apt = _at_least(max(scores), fitting, scores)
                # A record's values are often in the order of a tool's arguments.
                field = dice.one_of(dice.one_of((apt[:1], apt[:1], apt, apt, fitting)))
                fields.remove(field)
                value = _fitted(field[1], schema)
                near = _fitted(self._near(value), schema) if dice.chance(12) else None
                return value if near is None else near
        return None

    def _near(self, value: Any) -> Any:
        if isinstance(value, str):
            misses = (value.swapcase(), f" {value}", f"{value}0", value[:-1], value[1:])
            return self._dice.one_of(misses)
        if type(value) in (int, float):
            return self._dice.one_of((value + 1, value - 1, -value, value * 10))
        return value


def _is_null(schema: Any) -> bool:
    return isinstance(schema, Mapping) and schema.get("type") == "null"


def _at_least(least: int, options: Sequence[T], scores: Sequence[int]) -> list[T]:
    return [each for each, score in zip(options, scores, strict=True) if score >= least]


@lru_cache(maxsize=1024)
def _labels(record: Fields) -> frozenset[str]:
    """Words that an argument which takes one of these fields may have in its name."""
    return _words(*(f"{name} email" if "@" in str(value) else name for name, value in record))


@lru_cache(maxsize=1024)
def _words(*names: str) -> frozenset[str]:
    text = " ".join(names).lower()
    return frozenset(word.removesuffix("s") for word in re.findall("[a-z]+", text))


def _fitted(value: Any, schema: Json) -> Any:
    """`value` as the schema's type, or None if it is plain that it does not fit."""
    kind = schema.get("type", "string")
    if "enum" in schema or "const" in schema:
        return value if value in schema.get("enum", ()) else None
    if kind == "string":
        text = str(value)
        fits = schema.get("minLength", 0) <= len(text) <= schema.get("maxLength", math.inf)
        with suppress(re.error):
            return text if fits and re.search(schema.get("pattern", ""), text) else None
    elif kind in ("integer", "number"):
        with suppress(ValueError):
            number = json.loads(value) if isinstance(value, str) else value
            low, high = schema.get("minimum", -math.inf), schema.get("maximum", math.inf)
            types = (int,) if kind == "integer" else (int, float)
            if type(number) in types and _is_scalar(number) and low <= number <= high:
                return number
    return None
