"""What the user wrote for the model: docstrings, and notes on parameters and fields."""

from __future__ import annotations

import ast
import inspect
import re
import typing
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import is_dataclass
from functools import lru_cache, partial
from itertools import pairwise
from tokenize import TokenError
from types import MethodType
from typing import Annotated, Any

from typing_extensions import Doc

from haltwise.states.hints import is_alias, layers, names_around, resolved

_HEADING = r"(?i)(?:(?:keyword|other) )?(?:args|arguments|params|parameters|kwargs):?"
_NAMES = r"(?:[-*] )?[`*]*(?P<names>\w+(?:, ?\w+)*)[`*]*"
_GOOGLE = _NAMES + r"\s*(?:\(.*?\))?\s*(?::|--? )(?P<note>.*)"
_NUMPY = _NAMES + r"(?:\s*:.+)?"
_SPHINX = (
    r"[:@](?:(?P<type>type)|param|parameter|arg|argument|key|keyword) "
    r"(?:[^:]* )?(?P<names>\w+) ?:(?P<note>.*)"
)


def joined(notes: Iterable[str | None]) -> str:
    return "\n".join(dict.fromkeys(note for note in notes if note))


def docstring_of(fn: Callable[..., Any]) -> str:
    """An object's is that of its class, followed by that of its `__call__`."""
    texts = []
    for layer in layers(fn):
        text = _inherited_docstring(layer) if isinstance(layer, MethodType) else layer.__doc__
        made_up = is_dataclass(layer) and (text or "").startswith(f"{type(layer).__name__}(")
        if text and not made_up and text != partial.__doc__:
            texts.append(inspect.cleandoc(text))
            if inspect.isroutine(layer) or isinstance(layer, partial):
                break
    return "\n\n".join(dict.fromkeys(texts))


def _inherited_docstring(method: MethodType) -> str | None:
    owner = method.__self__
    bases = (owner if isinstance(owner, type) else type(owner)).__mro__
    name = getattr(method, "__name__", "")
    versions = (vars(base)[name] for base in bases if name in vars(base))
    return next((each.__doc__ for each in (method, *versions) if each.__doc__), None)


def split_docstring(text: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """The text less its notes on the parameters in `names`, and those notes.

    It reads the Google, NumPy and Sphinx styles. Whatever else there is stays, word for word.
    """
    lines = text.splitlines()
    kept: list[str] = []
    notes: dict[str, str] = {}
    heading: list[str] = []  # It stays only if something under it does.
    style, margin, at = _SPHINX, 0, 0
    while at < len(lines):
        line, end = lines[at], _end_of_block(lines, at)
        underlined = _is_rule(lines, at + 1)
        if re.fullmatch(_HEADING, line.strip()):
            heading = lines[at : at + 1 + underlined]
            style, margin, at = _NUMPY if underlined else _GOOGLE, _indent(line), at + len(heading)
            continue
        entry = None if underlined else re.fullmatch(style, line.strip())
        entry = entry or re.fullmatch(_SPHINX, line.strip())
        named = re.split(", ?", entry["names"]) if entry else []
        if entry and all(name in names for name in named):
            note = _note(entry, lines[at + 1 : end])
            notes.update((name, joined([notes.get(name), note])) for name in named)
        elif style is not _SPHINX and line.strip() and (named or _indent(line) > margin):
            if _indent(line) <= margin and style is _GOOGLE:  # The next section.
                style, heading = _SPHINX, []
            kept += [*heading, *lines[at:end]]
            heading = []
        else:
            if line.strip():
                style, heading = _SPHINX, []
            if line.strip() or (kept and kept[-1].strip()):
                kept.append(line)
            end = at + 1
        at = end
    return ("\n".join(kept).strip(), notes) if notes else (text, {})


def _note(entry: re.Match[str], rest: list[str]) -> str:
    """The type that an entry gives is in the schema already."""
    if entry.groupdict().get("type"):
        return ""
    first = entry.groupdict().get("note", "")
    return inspect.cleandoc("\n".join([first, *rest])).strip()


def _end_of_block(lines: list[str], start: int) -> int:
    """Where the lines that are indented under this one end."""
    end = start + 1
    for at in range(end, len(lines)):
        if lines[at].strip():
            if _indent(lines[at]) <= _indent(lines[start]):
                break
            end = at + 1
    return end


def _is_rule(lines: list[str], at: int) -> bool:
    return at < len(lines) and re.fullmatch(r"\s*-{3,}\s*", lines[at]) is not None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def notes_in(hint: Any) -> Iterator[str]:
    """The strings and `Doc`s in a hint's `Annotated`, which pydantic passes over."""
    if typing.get_origin(hint) is Annotated:
        for each in hint.__metadata__:
            if isinstance(each, str | Doc):
                yield inspect.cleandoc(each if isinstance(each, str) else each.documentation)
    inner = typing.get_args(hint)
    if is_alias(hint) and typing.get_origin(hint.__value__) is Annotated:
        inner = (Annotated[(Any, *hint.__value__.__metadata__)],)  # An alias may hold itself.
    for each in inner:
        yield from notes_in(each)


@lru_cache(maxsize=512)
def field_notes(kind: type) -> dict[str, str]:
    """For each attribute of a class: the notes in its annotation, and the docstring under it."""
    notes: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        if base.__module__.partition(".")[0] in ("builtins", "enum", "pydantic", "typing"):
            continue
        hints = inspect.get_annotations(base)
        names = names_around(base)
        own = {name: joined(notes_in(resolved(hint, names))) for name, hint in hints.items()}
        for name, text in _attribute_docstrings(base):
            own[name] = joined([own.get(name), text])
        notes.update((name, note) for name, note in own.items() if note)
    return notes


def _attribute_docstrings(kind: type) -> Iterator[tuple[str, str]]:
    try:
        source = _source_of(kind)
        tree = ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)
    except (OSError, TypeError, SyntaxError, TokenError):  # It has no source to read.
        return
    body = next((each.body for each in ast.walk(tree) if isinstance(each, ast.ClassDef)), [])
    for pair in pairwise(body):
        match pair:
            case (
                ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]),
                ast.Expr(value=ast.Constant(value=str(text))),
            ):
                yield name, inspect.cleandoc(text)


def _source_of(kind: type) -> str:
    """`inspect.getsource` parses the whole module, so it is asked only where a name repeats."""
    lines, _ = inspect.findsource(inspect.getmodule(kind) or kind)
    opening = re.compile(rf"\s*class {re.escape(kind.__name__)}\s*[(\[:]")
    starts = [at for at, line in enumerate(lines) if "class " in line and opening.match(line)]
    if len(starts) > 1:
        return inspect.getsource(kind)
    return "".join(inspect.getblock(lines[starts[0] :])) if starts else ""
