"""A YAML 1.2 or JSON file as a tree of values that know where they stand."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from haltwise.budgets.errors import UsageError
from haltwise.spec.errors import SpecError
from haltwise.spec.slips import lookalike
from haltwise.states.walk import walk

MAX_BYTES = 256_000
MAX_NESTING = 40
MAX_VALUES = 50_000
"""With each alias written out."""
MAX_TEXT = 4_000_000
"""Characters, with each alias written out."""

# The core schema of YAML 1.2. Every other plain scalar is text: `on`, `no`, `1:30`, `2024-01-02`.
_CORE: dict[str, Any] = {
    r"|~|null|Null|NULL": lambda _: None,
    r"true|True|TRUE|false|False|FALSE": lambda text: text[0] in "tT",
    r"[-+]?[0-9]+": int,
    r"0o[0-7]+|0x[0-9a-fA-F]+": lambda text: int(text, 0),
    r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?": float,
    r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)": lambda text: float(text.replace(".", "")),
}
_LONGEST_NUMBER = 100


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A scalar, a list of values or a dict of them. One in a dict stands where its key does.

    Attributes:
        size: How many values and characters it has, with each alias written out.
    """

    data: Any = field(repr=False)
    path: str
    line: int
    column: int
    size: tuple[int, int] = (1, 0)
    height: int = 0

    def error(self, problem: str) -> SpecError:
        """If it quotes this text, and that is not what it looks like, it says so."""
        quoted = isinstance(self.data, str) and repr(self.data.partition(":")[0])[1:-1] in problem
        if advice := quoted and lookalike(self.data):
            problem = f"{problem} {advice}"
        return SpecError(problem, self.path, self.line, self.column)

    @property
    def fields(self) -> dict[str, Value]:
        return self.data if isinstance(self.data, dict) else {}

    def plain(self) -> Any:
        if isinstance(self.data, dict):
            return {key: each.plain() for key, each in self.data.items()}
        return [each.plain() for each in self.data] if isinstance(self.data, list) else self.data

    @property
    def children(self) -> dict[Any, Value]:
        """By key, or by index."""
        return dict(enumerate(self.data)) if isinstance(self.data, list) else self.fields

    def nearest(self, keys: Sequence[str | int]) -> Value:
        """The value that these keys and indexes lead to, as far as there is one."""
        child = self.children.get(keys[0]) if keys else None
        return child.nearest(keys[1:]) if child else self

    def find(self, place: Sequence[str | int]) -> Value:
        """As `nearest`, but the last step may be a name that is written anywhere inside."""
        found = self.nearest(place)
        if not place or found is not self.nearest(place[:-1]):
            return found
        inside = list(walk([found], lambda each: each.children.values()))
        declarations = [each.data["name"] for each in inside if "name" in each.fields]
        matches = (each for each in (*declarations, *reversed(inside)) if each.data == place[-1])
        return next(matches, found)


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(f"{str(path)!r} cannot be read: {reason}.") from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path.name} has more than {MAX_BYTES:,} bytes, which is the limit.")
    return content


def parse(content: bytes, path: str) -> Value:
    tree = _TreeBuilder(path)
    try:
        return tree.build(YAML(typ="safe", pure=True).parse(content))
    except MarkedYAMLError as error:
        raise _syntax_error(error, content, path) from None
    except ReaderError as error:
        if error.encoding == "unicode":
            before = content.decode(errors="replace")[: error.position].encode()
            problem = f"YAML does not allow the character U+{error.character:04X}. Remove it."
        else:
            before, problem = content[: error.position], "This is not UTF-8. Save it as UTF-8."
        raise SpecError(problem, path, before.count(b"\n") + 1) from None
    except SpecError:
        raise
    except (AssertionError, ValueError, OverflowError) as error:  # A bad directive or escape.
        raise SpecError(f"This is not valid YAML 1.2: {error}.", path, tree.line) from None


def _syntax_error(error: MarkedYAMLError, content: bytes, path: str) -> SpecError:
    mark, began = error.problem_mark or error.context_mark, error.context_mark
    problem = f"This is not valid YAML: {error.problem}"
    if began and "simple key" in str(error.context):  # The parser notices only on the next line.
        mark = began
    elif error.context and began and began.line != mark.line:
        problem += f", {error.context} that begins on line {began.line + 1}"
    line = (content.splitlines()[mark.line :] or [b""])[0].decode(errors="replace")
    mid_line = bool(line[: mark.column].strip())
    if "'\\t'" in problem:
        problem += ". Indent with spaces"
    elif "escape" in problem:
        problem += ". Put text that has backslashes in single quotes"
    elif "mapping values" in problem:
        problem += '. Check the indentation, and put text that has ": " in quotes'
    elif "cannot start any token" in problem or ("block end" in problem and mid_line):
        problem += ". Text that begins with a quote, a bracket or a sign must all be in quotes"
    elif "block end" in problem:
        problem += ". Check the indentation"
    return SpecError(f"{problem}.", path, mark.line + 1, mark.column + 1)


class _TreeBuilder:
    """A builder of values from the parser's events, which checks each limit before the work."""

    line = 1
    _values = _characters = 0

    def __init__(self, path: str) -> None:
        self._path = path
        self._anchors: dict[str, Value] = {}

    def build(self, stream: Iterator[Any]) -> Value:
        self._stream, root = stream, None
        for event in stream:
            if isinstance(event, events.DocumentStartEvent):
                found = self._value(next(stream), 0)
                if root and found.data is not None:
                    raise self._at(event).error("A second document begins here. Use one to a file.")
                root = root or found
        return root or Value(None, self._path, 1, 1)

    def _at(self, event: Any, data: Any = None) -> Value:
        self.line = event.start_mark.line + 1
        return Value(data, self._path, self.line, event.start_mark.column + 1)

    def _value(self, event: Any, depth: int) -> Value:
        here, before = self._at(event), (self._values, self._characters)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(
                    f"No value that ends before *{event.anchor} has that anchor. If this is text "
                    "that begins with *, quote it."
                )
            value = self._anchors[event.anchor]
            self._count(here, *value.size, depth + value.height)
            return value
        self._anchors.pop(event.anchor, None)
        is_scalar = isinstance(event, events.ScalarEvent)
        if event.tag and not (is_scalar and event.tag == "tag:yaml.org,2002:str"):
            raise here.error("Tags are not read. If this is text that begins with !, quote it.")
        self._count(here, 1, len(event.value) if is_scalar else 0, depth)
        inside: Any = ()
        if is_scalar:
            data = _scalar(here, event)
        elif isinstance(event, events.SequenceStartEvent):
            data = inside = [self._value(each, depth + 1) for each in self._entries()]
        else:
            data = self._mapping(depth + 1)
            inside = data.values()
        size = (self._values - before[0], self._characters - before[1])
        height = max((each.height + 1 for each in inside), default=0)
        value = replace(here, data=data, size=size, height=height)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _entries(self) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        lines: dict[str, int] = {}
        for event in self._entries():
            here = self._at(event)
            if not isinstance(event, events.ScalarEvent) or event.tag or event.anchor:
                raise here.error("A key must be plain text.")
            key = _text(here, event.value)
            if key != key.strip() and not event.style:  # Indented with what is no space to YAML.
                raise here.error(f"The key {key!r} begins or ends with an unusual space.")
            if key in lines:
                raise here.error(f"{key!r} is already on line {lines[key]}. Remove or rename one.")
            lines[key] = here.line
            self._count(here, 0, len(key), depth)
            value = self._value(next(self._stream), depth)
            if key != "<<" or event.style:
                own[key] = replace(value, line=here.line, column=here.column)
                continue
            for each in value.data if isinstance(value.data, list) else [value]:
                if not isinstance(each.data, dict):
                    raise here.error("<< takes a mapping, or a list of them.")
                merged |= {key: inner for key, inner in each.data.items() if key not in merged}
        return merged | own

    def _count(self, here: Value, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        if depth > MAX_NESTING:
            raise here.error(f"This nests more than {MAX_NESTING} deep, which is the limit.")
        if self._values > MAX_VALUES or self._characters > MAX_TEXT:
            raise here.error(
                f"With its aliases written out, the file passes the limit of {MAX_VALUES:,} values "
                f"or {MAX_TEXT:,} characters."
            )


def _scalar(here: Value, event: Any) -> Any:
    if not (event.style or event.tag) and len(event.value) <= _LONGEST_NUMBER:
        for pattern, convert in _CORE.items():
            if re.fullmatch(pattern, event.value):
                return convert(event.value)
    return _text(here, event.value)


def _text(here: Value, text: str) -> str:
    """JSON writes a character past U+FFFF as two escapes, which the parser leaves apart."""
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise here.error("This has an escape for half of a character. Remove it.") from None
