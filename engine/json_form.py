"""The JSON form of the user's values: what a model is sent, and what a store keeps of them.

No library is imported for this. One whose value turns up has been imported by the user.
"""

from __future__ import annotations

import json
import math
import sys
from collections import UserString
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from dataclasses import asdict, fields, is_dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
from typing import Any

from pydantic_core import from_json, to_json, to_jsonable_python

from haltwise.providers.items import Media

JsonPath = tuple[str | int, ...]
Fallback = Callable[[Any], Any]

_PLAIN = frozenset({str, int, bool, type(None)})
_TEXT = frozenset({str})
_WRITTEN_AS_TEXT = frozenset({date, datetime, Decimal})
"""The usual ones, which need not go past every other check."""
_EXPORTS = ("_asdict", "to_dicts", "to_pylist", "tolist", "to_list", "to_dict")
"""The methods by which named tuples, rows, arrays and tables give their content."""


class NoJsonForm(ValueError):
    """The error for a value that JSON cannot hold. Its message names the type and the place."""


class JsonForm:
    """A `value` in JSON's own types. `fallback` gives a stand-in for what has no such form.

    Attributes:
        data: A copy that shares nothing with `value`.
        media: Each image or document, by its place in `data`, where a label stands for it.
        non_finite: Each NaN or infinity, by its place in `data`, where its name stands for it.
        is_simplified: Some other part was not of JSON's own types, such as a tuple or an enum.
    """

    is_simplified = False

    def __init__(self, value: Any, fallback: Fallback | None = None) -> None:
        self._fallback = fallback
        self.media: dict[JsonPath, Media] = {}
        self.non_finite: dict[JsonPath, float] = {}
        try:
            self.data = self._convert(value, ())
        except RecursionError:
            raise NoJsonForm(f"{type(value).__name__} holds itself or nests too deeply") from None

    def _convert(self, value: Any, place: JsonPath) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is dict:
            return self._object(value, place)
        if kind is tuple:
            self.is_simplified, kind = True, list
        if kind is list:
            if _PLAIN.issuperset(map(type, value)):
                return list(value)
            return [self._convert(each, (*place, at)) for at, each in enumerate(value)]
        if kind is float:
            if math.isfinite(value):
                return value
            self.non_finite[place] = value
            return json.dumps(value)
        if isinstance(value, Media):
            self.media[place] = value
            return f"[{value.part} {len(self.media)}{f': {value.name}' if value.name else ''}]"
        self.is_simplified = True
        try:
            simpler = _simpler(value)
        except RecursionError:
            raise
        except Exception as error:  # Its own code may raise anything.
            if self._fallback is None:
                raise NoJsonForm(f"{located(value, place)} has no JSON form") from error
            simpler = self._fallback(value)
        return self._convert(simpler, place)

    def _object(self, value: dict[Any, Any], place: JsonPath) -> Any:
        if not _TEXT.issuperset(map(type, value)):
            self.is_simplified = True
            keys = [_key(JsonForm(key, self._fallback).data) for key in value]
            return self._convert(_keyed(keys, value.values()), place)
        made = value.copy()
        for key, each in value.items():
            if type(each) not in _PLAIN and not (type(each) is float and math.isfinite(each)):
                made[key] = self._convert(each, (*place, key))
        return made


def located(value: Any, place: JsonPath) -> str:
    """Its type and place, such as `Lock at ['rows'][0]`."""
    keys = "".join(f"[{key!r}]" for key in place)
    return f"{type(value).__name__} at {keys}" if keys else type(value).__name__


def _key(data: Any) -> str:
    if isinstance(data, list):
        return ",".join(_key(each) for each in data if each != "")
    return str(data) if data is None or isinstance(data, str) else json.dumps(data)


def _keyed(keys: Iterable[Any], values: Iterable[Any]) -> Any:
    """A dict, or else pairs where a key repeats, as the columns of a join do."""
    pairs = list(zip(keys, values, strict=True))
    made = dict(pairs)
    return made if len(made) == len(pairs) else pairs


def _simpler(value: Any) -> Any:
    """`value` one step nearer to JSON. Raises if there is no such step."""
    if type(value) in _WRITTEN_AS_TEXT:
        return to_jsonable_python(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, BaseException):  # A model never sees an exception's text.
        return {"error": type(value).__name__}
    if isinstance(value, str | UserString):
        return str.__str__(value) if isinstance(value, str) else value.data
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode(errors="backslashreplace")
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, type):
        raise TypeError("It is a class.")
    if hasattr(type(value), "__pydantic_serializer__"):
        return _of_model(value)
    if is_dataclass(value) or hasattr(value, "__attrs_attrs__"):
        declared: Any = getattr(value, "__attrs_attrs__", None) or fields(value)
        return {each.name: getattr(value, each.name) for each in declared}
    for library, simpler in _LIBRARIES.items():
        if (module := sys.modules.get(library)) and (made := simpler(module, value)) is not value:
            return made
    return _of_collection(value)


def is_computed(value: Any) -> bool:
    """Whether its form is just its items, and reading those runs code outside Python's library."""
    kind = type(value)
    if not isinstance(value, Sequence | Mapping) or is_dataclass(kind):
        return False
    home = getattr(kind.__getitem__, "__module__", "builtins").partition(".")[0]
    has_own_form = any(hasattr(kind, name) for name in (*_EXPORTS, "__pydantic_serializer__"))
    return home not in sys.stdlib_module_names and not has_own_form


def _of_collection(value: Any) -> Any:
    for name in _EXPORTS:
        if callable(getattr(type(value), name, None)):
            return getattr(value, name)()
    # A driver's read-only row may be no Mapping. The items of an XML element are only part of it.
    is_row = hasattr(type(value), "items") and not hasattr(value, "__setitem__")
    if is_row or isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, MappingView | Sequence | Iterator):
        return list(value)  # type: ignore[arg-type]
    if isinstance(value, Set):  # Its own order differs from one process to the next.
        numbers = all(isinstance(each, int | float) for each in value)
        return sorted(value, key=float if numbers else repr)
    return vars(value) if isinstance(value, SimpleNamespace) else to_jsonable_python(value)


def _of_model(model: Any) -> Any:
    """As pydantic writes it, so that its aliases, serializers and excluded fields hold."""
    try:
        text = to_json(model, inf_nan_mode="strings", fallback=lambda each: JsonForm(each).data)
        data, has_media = from_json(text), b'"media_type"' in text
    except ValueError:  # It holds odd text or bytes, or something whose place should be named.
        data, has_media = model.__pydantic_serializer__.to_python(model, by_alias=True), True
    if not has_media:
        return data
    held = [getattr(model, name) for name in type(model).__pydantic_fields__]
    held += [getattr(model, "__pydantic_extra__", None)]
    media = JsonForm(held, lambda _: None).media.values()
    return _with_media(data, [(asdict(each), each) for each in media])


def _with_media(data: Any, media: list[tuple[dict[str, Any], Media]]) -> Any:
    """Put back the media that pydantic wrote as dicts."""
    if isinstance(data, dict):
        found = next((each for written, each in media if written == data), None)
        return found or {key: _with_media(each, media) for key, each in data.items()}
    return [_with_media(each, media) for each in data] if isinstance(data, list) else data


def _of_sqlite(sqlite3: Any, value: Any) -> Any:
    return _keyed(value.keys(), value) if isinstance(value, sqlite3.Row) else value


def _of_numpy(numpy: Any, value: Any) -> Any:
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return str(value) if isinstance(value, numpy.dtype) else value
    if names := value.dtype.names:
        return list(value) if value.ndim else {name: value[name] for name in names}
    if value.dtype.kind == "M":  # `tolist` gives times in nanoseconds as bare numbers.
        return numpy.where(numpy.isnat(value), None, value.astype(str)).tolist()
    if value.dtype.kind == "f" and value.itemsize < 8:  # 0.1, and not 0.10000000149011612.
        value = numpy.asanyarray(value).astype(str).astype(float)
    exact = {"m": "timedelta64[us]", "f": float, "c": complex}.get(value.dtype.kind)
    return (value.astype(exact) if exact else value).tolist()


def _of_pandas(pandas: Any, value: Any) -> Any:
    """A table is a list of records. Its index is kept, unless it only counts the rows."""
    if value is pandas.NaT or value is pandas.NA:
        return None
    if isinstance(value, pandas.Period | pandas.Interval | pandas.api.extensions.ExtensionDtype):
        return str(value)
    if not isinstance(value, pandas.DataFrame | pandas.Series):
        return value
    index = value.index
    counts = index.name is None and index.equals(pandas.RangeIndex(len(index)))
    if isinstance(value, pandas.DataFrame) and not counts:
        value = value.reset_index(allow_duplicates=True)
    cells = value.astype(object).where(value.notna(), None).to_numpy().tolist()
    if isinstance(value, pandas.DataFrame):
        return [_keyed(value.columns, row) for row in cells]
    return cells if counts else _keyed(index, cells)


_LIBRARIES = {"sqlite3": _of_sqlite, "numpy": _of_numpy, "pandas": _of_pandas}


def filled(data: Any, found: Iterable[tuple[Sequence[str | int], Any]]) -> Any:
    """A copy of a form's `data`, with each of these values at its place."""
    holder = [json.loads(json.dumps(data))]
    for place, value in found:
        *way, last = (0, *place)
        inner: Any = holder
        for key in way:
            inner = inner[key]
        inner[last] = value
    return holder[0]


def json_text(data: Any) -> str:
    try:
        return to_json(data).decode()
    except ValueError:  # UTF-8 has no lone surrogates.
        return json.dumps(data, ensure_ascii=False, separators=(",", ":"))
