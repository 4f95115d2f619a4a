"""Finding the values at a path, and the forms in which a policy compares them."""

from __future__ import annotations

import re
import unicodedata
from collections import deque
from collections.abc import Callable, Hashable, Iterable, KeysView, Mapping, Sequence, ValuesView
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import UTC, date, datetime, time
from decimal import Context, Decimal
from enum import Enum
from functools import lru_cache
from itertools import product
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from haltwise.budgets.errors import UsageError

Path = tuple[str, ...]
EXACT = Context(prec=1000)
"""For sums. No amount that a policy takes has enough digits to be rounded."""

_SCALARS = frozenset({str, int, float, bool, Decimal, type(None)})
_LISTS = (list, tuple, set, frozenset, range, deque, KeysView, ValuesView)
_NUMERAL = re.compile(r"-?\d+(\.\d+)?(E[+-]\d{1,4})?", re.ASCII)
_INSTANT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)
_SECRETS = (SecretStr, SecretBytes, Secret)


def parse_path(what: str, text: object) -> Path:
    steps = tuple(text.split(".")) if isinstance(text, str) else ("",)
    if not all(steps):
        raise UsageError(f'{what} takes a name, or a path such as "flights.number", not {text!r}.')
    return steps


def is_list(value: object) -> bool:
    return _shape(type(value)) is list


def _shape_of(kind: type) -> type:
    """`list`, `dict` or `object`. A named tuple is a record, and no list."""
    if issubclass(kind, _LISTS) and not hasattr(kind, "_fields"):
        return list
    return dict if issubclass(kind, Mapping) else object


# A test against an abstract class is slow.
_shape: Callable[[type], type] = lru_cache(maxsize=512)(_shape_of)


def values_at(value: Any, path: Path = ()) -> list[Any]:
    """Lists on the way are flattened. A missing field and an empty list each give None."""
    if type(value) is dict and len(path) == 1 and path != ("*",):  # The usual case.
        value = value.get(path[0])
        return [value] if type(value) in _SCALARS else values_at(value)
    if type(value) in _SCALARS:
        return [None if path else value]
    if is_list(value):
        return [found for each in value for found in values_at(each, path)] or [None]
    return values_at(_field(value, path[0]), path[1:]) if path else [value]


def _field(record: Any, name: str) -> Any:
    if _shape(type(record)) is dict:
        return list(record.values()) if name == "*" else record.get(name)
    return getattr(record, name, None)


def rows_at(value: Any, paths: Sequence[Path]) -> list[tuple[Any, ...]]:
    """Each combination of one value from each path. Paths into one list go through it together."""
    each_alone = [values_at(value, path) for path in paths]
    if len(paths) < 2 or sum(map(len, each_alone)) == len(paths):
        return list(product(*each_alone))
    return [tuple(row[path] for path in paths) for row in _rows(value, set(paths))]


def _rows(value: Any, paths: set[Path]) -> list[dict[Path, Any]]:
    if len(paths) == 1:
        [path] = paths
        return [{path: each} for each in values_at(value, path)]
    if is_list(value):
        return [row for each in value or [None] for row in _rows(each, paths)]
    parts: list[list[dict[Path, Any]]] = [[{(): value}]] if () in paths else []
    for name in {path[0] for path in paths if path}:
        below = _rows(_field(value, name), {path[1:] for path in paths if path[:1] == (name,)})
        parts.append([{(name, *path): each for path, each in row.items()} for row in below])
    return [{path: each for part in row for path, each in part.items()} for row in product(*parts)]


def canonical(value: Any) -> Any:
    """A value whose JSON is the same as that of any equal value, and of no other.

    It does not look inside `value`. It reveals a secret, so it is only for comparing.
    """
    value = _in_utc(_revealed(value))
    return _text(value) if isinstance(value, Decimal) and value.is_finite() else value


def _revealed(value: Any) -> Any:
    while isinstance(value, _SECRETS):
        value = value.get_secret_value()
    return value


def _in_utc(value: Any) -> Any:
    if isinstance(value, datetime) and value.utcoffset() is not None:
        with suppress(OverflowError):
            return value.astimezone(UTC)
    if isinstance(value, time) and value.utcoffset() is not None:
        return datetime.combine(date(2000, 1, 1), value).astimezone(UTC).timetz()
    return value


def form(value: Any) -> Hashable:
    """Equal for equal values, and for a value and its JSON. 5 is 5.0, and neither is True."""
    kind = type(value)
    if kind is str or kind is int or value is None:
        same: Hashable = value
        return same
    if kind is dict:
        return frozenset(
            [(k if type(k) is str else _name(k), form(each)) for k, each in value.items()]
        )
    if kind is bool:
        return (bool, value)
    if isinstance(value, Enum):
        return form(value.value)
    if isinstance(value, float | Decimal):
        number = as_number(value)
        return object() if number is None else number
    if kind is list:
        return tuple(map(form, value))
    return form(_simpler(value))


def _name(key: Any) -> str:
    return found if isinstance(found := form(key), str) else _text(found)


def _simpler(value: Any) -> Any:
    """One step nearer to JSON. A record gives its fields, which its own JSON may mask or omit."""
    if (revealed := _revealed(value)) is not value:
        return revealed
    if isinstance(value, BaseModel):  # Importing `RootModel` would build a model.
        return vars(value)["root"] if value.__pydantic_root_model__ else _fields_of(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=lambda each: (key_text(each), repr(each)))
    if isinstance(value, list | tuple | deque):
        return list(value)
    return to_jsonable_python(_in_utc(value), bytes_mode="base64", fallback=repr)


def _fields_of(model: BaseModel) -> dict[str, Any]:
    found = dict(model.model_extra or {})
    for name, field in type(model).model_fields.items():
        if field.exclude and field.default_factory and name not in model.model_fields_set:
            continue  # No two would be the same.
        alias, value = field.serialization_alias or name, getattr(model, name, None)
        try:
            to_jsonable_python(value, bytes_mode="base64")
        except ValueError:  # Only its model knows how to write it.
            value = model.model_dump(mode="json", include={name}, fallback=repr)
        found[alias] = value
    return found


def _parsed(value: Any) -> Any:
    """With the numbers and instants that JSON holds as text read back."""
    if type(value) is dict:
        return {name: _parsed(each) for name, each in value.items()}
    if type(value) is list:
        return [*map(_parsed, value)]
    if type(value) is not str:
        return value
    return Decimal(value) if _NUMERAL.fullmatch(value) else _as_instant(value)


def _as_instant(text: str) -> Any:
    """The form of the instant that it spells, if it spells one."""
    if _INSTANT.fullmatch(text):
        with suppress(ValueError):
            return form(datetime.fromisoformat(text))
    return text


def forms(values: Iterable[Any]) -> set[Hashable]:
    """The forms of the arguments that a source's values permit. JSON holds a Decimal as text."""
    found: set[Hashable] = set()
    for value in values:
        if type(value) is str:
            found.add(value)
            if _NUMERAL.fullmatch(value):
                found.add(Decimal(value))
            elif ":" in value:
                found.add(_as_instant(value))
        elif value is not None:
            found.add(form(value))
            if type(value) is Decimal:
                found.add(str(value))
            elif type(value) is dict:
                found.add(form(_parsed(value)))
            elif type(value) in (datetime, time):
                found.add(as_spelled(value))
    return found


def as_spelled(value: Any) -> Hashable:
    """Its form, except that a time keeps its own offset."""
    return form(to_jsonable_python(value) if type(value) in (datetime, time) else value)


def is_numeral(value: object) -> bool:
    return type(value) is str and _NUMERAL.fullmatch(value) is not None


def as_number(value: Any) -> Decimal | None:
    """A finite number as it was written, so that 0.1 and 0.2 make 0.3."""
    if isinstance(value, bool) or not isinstance(value, (int, float, Decimal)):
        return None
    number = Decimal(float.__repr__(value)) if isinstance(value, float) else Decimal(value)
    return number if number.is_finite() else None


def folded(text: str) -> str:
    return (text if text.isascii() else unicodedata.normalize("NFKC", text)).strip().casefold()


def key_text(value: Any) -> str:
    """What `once_per` compares. Here 17 is "17" too, for tools that share a key."""
    if type(value) is str:
        return folded(_as_instant(value) if ":" in value else value)
    return _text(form(value))


def _text(found: Any) -> str:
    if isinstance(found, str):
        return folded(_as_instant(found))
    if isinstance(found, frozenset):
        return repr(sorted((name, _text(each)) for name, each in found))
    if isinstance(found, tuple):
        return repr([*map(_text, found)])
    if isinstance(found, Decimal) and abs(found.adjusted()) < EXACT.prec:
        return f"{found.normalize(EXACT):f}" if found else "0"
    return str(found)
