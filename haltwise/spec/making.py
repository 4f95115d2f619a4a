"""Calling the Python API with a file's values, and finding the line that it refuses."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from haltwise.budgets.errors import UsageError
from haltwise.spec.code import attribute, explain, identifier, import_code, public_names
from haltwise.spec.document import Value
from haltwise.spec.errors import SpecError
from haltwise.states.names import suggest
from haltwise.states.row import Row, Signal

T = TypeVar("T")
Reader = Callable[[Value], Any]

_MAX_NAMES = 8
_BUILT_IN = {kind.__name__: kind for kind in (str, int, float, bool, list, dict)}


def options(value: Value, *skipped: str, **readers: Reader) -> dict[str, Any]:
    """A mapping as keyword arguments. A key with no reader is passed as it is written."""
    wanted = ((key, each) for key, each in value.fields.items() if key not in skipped)
    return {key: readers.get(key, Value.plain)(each) for key, each in wanted}


def make(value: Value, factory: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    with blame(value):
        return factory(*args, **kwargs)


def record(factory: Callable[..., Any], **readers: Reader) -> Reader:
    return lambda value: make(value, factory, **options(value, **readers))


def each(read: Reader = Value.plain) -> Reader:
    return lambda value: tuple(map(read, value.data))


@contextmanager
def blame(value: Value, rows: Sequence[tuple[Row, Value]] = ()) -> Iterator[None]:
    """Report what the block raises at the part of `value` that the message speaks of."""
    try:
        yield
    except SpecError:
        raise
    except Exception as error:  # A reference can hand the API any object at all.
        message = str(error) if isinstance(error, UsageError) else explain(error)
        for row, place in rows:
            if f"{row!r}: " in message:
                value, event = place, place.data["on"].data.upper()
                if f"{row.on!r} is not a tool" in message and event in Signal.__members__:
                    message += f" For the event, write {event}."
                break
        raise _named(value, message).error(message) from error


def _named(value: Value, message: str) -> Value:
    """Where the last of the names that it quotes stands, inside the one before if it can be."""
    problem, best = re.split(r" Did you mean | Known: |\n", message)[0], value
    for name in re.findall(r"'([^']*)'", problem)[:_MAX_NAMES]:
        best = _find(best, name) or _find(value, name) or best
    words = set(re.findall(r"\w+", problem)) if best is value else set()
    return next((found for key, found in value.fields.items() if key in words), best)


def _find(value: Value, name: str) -> Value | None:
    inside = list(value.walk())
    declared = [found for key, found in inside if key == name]
    used = [found for _, found in reversed(inside) if found.data == name]
    return next(iter(declared or used), None)


class References:
    """Finds the Python objects that a file names. Nothing is evaluated."""

    def __init__(self, folder: Path, code: Value | None) -> None:
        self.folder = folder
        sources = [] if code is None else code.data if isinstance(code.data, list) else [code]
        self._code = {s.data: make(s, import_code, s.data, folder) for s in sources}
        self._imported = dict(self._code)

    def __call__(self, value: Value, own: Mapping[str, object] | None = None) -> Any:
        """`own` are the file's own names that could have been meant."""
        source, _, name = value.data.rpartition(":")
        with blame(value):
            if not all(part.isidentifier() for part in name.split(".")) and not own:
                raise UsageError(
                    f"{value.data!r} is not a reference, such as tools.py:name. Nothing in a spec "
                    "file is evaluated: write it in Python, and name it here."
                )
            if not source:
                return self._bare(name, own or {})
            if source not in self._imported:
                self._imported[source] = import_code(source, self.folder)
            return attribute(self._imported[source], name)

    def _bare(self, name: str, own: Mapping[str, object]) -> Any:
        first = identifier(name).partition(".")[0]
        having = {s: module for s, module in self._code.items() if hasattr(module, first)}
        found = [attribute(module, name) for module in having.values()]
        if any(other is not found[0] and other != found[0] for other in found[1:]):
            sources = " and ".join(having)
            raise UsageError(f"{sources} each have {name!r}. Write it as FILE.py:{name}.")
        if found or name in _BUILT_IN:
            return found[0] if found else _BUILT_IN[name]
        known = [*own, *(n for module in self._code.values() for n in public_names(module))]
        hint = suggest(name, known)
        if not self._code and not hint.startswith("Did"):
            hint = f"For Python code, write FILE.py:{name}, or name the file under `code`."
        places = " or ".join([*(["this file"] if own or not self._code else []), *self._code])
        raise UsageError(f"There is no {name!r} in {places}. {hint}")
