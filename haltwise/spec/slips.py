"""Slips in typing or pasting, for which a parser blames something else."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator

# What word processors put in place of punctuation.
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u201e\u2018\u2019\u2013\u2014\u2022", '"""\'\'---')

_YAML_SLIPS = [
    (r"^([ -]*\w+):(?=\S)", r"\1: ", "A key's colon needs a space after it."),
    (r"^([ -]*\w+) *= *", r"\1: ", "Write `key: value`, with a colon in place of =."),
    (r"^( *)-(?=\w)", r"\1- ", "A list's dash needs a space after it."),
    (r"^\s*(```|//).*", "", "Remove the ``` or // line. A comment begins with #."),
]


def plain(character: str) -> str:
    """The ASCII that a character passes for: nothing if it is invisible, or else itself."""
    if unicodedata.category(character) == "Cf":
        return ""
    typed = unicodedata.normalize("NFKC", character).translate(_TYPOGRAPHY)
    return typed if typed.isascii() else character


def lookalike(text: str) -> str | None:
    """Advice on the first character of `text` that passes for another, if there is one."""
    for each in text:
        if (meant := plain(each)) != each:
            fix = {"": "Remove it.", " ": "Type a plain space."}.get(meant, f"Type {meant} there.")
            return f"This line has U+{ord(each):04X} ({unicodedata.name(each).lower()}). {fix}"
    return None


def repairs(line: str) -> Iterator[tuple[str, str]]:
    """Each way in which a line of YAML may have been meant, with the advice that says so."""
    if advice := lookalike(line):
        yield "".join(map(plain, line.replace("\N{FULLWIDTH COLON}", ": "))), advice
    for slip, meant, advice in _YAML_SLIPS:
        if re.match(slip, line):
            yield re.sub(slip, meant, line), advice
