"""All that the commands print or ask. Results go to standard output, and the rest to its error."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from haltwise.budgets.escapes import visible
from haltwise.engine.content import readable

if TYPE_CHECKING:
    from rich.console import Console

Span = str | tuple[str, str]
"""Text, or text and its style. Neither is ever read as markup."""


class Channel:
    """One output stream. A character that a terminal would act on is written as its escape."""

    def __init__(self, stream: TextIO) -> None:
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
        self.stream = stream
        wanted = stream.isatty() or os.environ.get("FORCE_COLOR")
        self._styled = bool(wanted and not os.environ.get("NO_COLOR"))

    @cached_property
    def console(self) -> Console:
        from rich.console import Console

        return Console(file=self.stream, color_system="auto" if self._styled else None)

    def say(self, *spans: Span, end: str = "\n") -> None:
        for span in (*spans, end):
            text, style = (span, "") if isinstance(span, str) else span
            text = visible(text.replace("\r\n", "\n"))
            if style and self._styled:
                self.console.out(text, style=style, end="", highlight=False)
            else:
                self.stream.write(text)
        self.stream.flush()

    def table(self, heading: Sequence[str], rows: Iterable[Sequence[Span]]) -> None:
        """Columns that are never cut or wrapped, so that ids can be copied and lines searched."""
        from rich.cells import cell_len, set_cell_size

        cells = [[(text, "bold") for text in heading]]
        cells += [[(each, "") if isinstance(each, str) else each for each in row] for row in rows]
        widths = [max(cell_len(text) for text, _ in each) for each in zip(*cells, strict=True)]
        for *first, last in cells:
            sized = zip(first, widths, strict=False)
            self.say(*((set_cell_size(text, w + 2), style) for (text, style), w in sized), last)


class Terminal:
    """A command's two output streams, and the person who can be asked questions."""

    def __init__(self) -> None:
        self.out, self.err = Channel(sys.stdout), Channel(sys.stderr)

    @property
    def interactive(self) -> bool:
        return bool(sys.stdin and sys.stdin.isatty() and self.err.stream.isatty())

    @property
    def merged(self) -> bool:
        """Both streams lead to one place, so what was shown as it happened need not be again."""
        try:
            return os.path.sameopenfile(self.out.stream.fileno(), self.err.stream.fileno())
        except OSError:
            return False

    def json(self, value: Any) -> None:
        """One line of ASCII, so that no value steers a terminal either."""
        self.out.say(json.dumps(readable(value)))

    def save(self, path: str, text: str) -> None:
        Path(path).write_text(text, encoding="utf-8", newline="\n")
        self.err.say(f"Wrote {path}")

    def ask(self, prompt: str) -> str:
        """Raises `EOFError` at Ctrl-D."""
        with suppress(ImportError):  # It gives `input` line editing, where the platform has it.
            import readline  # noqa: F401
        try:
            return input(prompt)
        except EOFError:
            self.err.say()
            raise

    def choose(self, question: str, *choices: str) -> str | None:
        """None at Ctrl-D. There is no default, so a stray Enter decides nothing."""
        prompt = f"{question} {', '.join(f'[{each[0]}]{each[1:]}' for each in choices)}: "
        meanings = {said: choice for choice in choices for said in (choice, choice[0])}
        with suppress(EOFError):
            while (said := self.ask(prompt).strip().lower()) not in meanings:
                pass
            return meanings[said]
        return None
