"""A figure as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from haltwise.states.diagram.figure import Box, Figure

_SHAPES = {
    "start": '(("start"))',
    "end": '((("done")))',
    "state": '("{}")',
    "gate": '{{{{"{}"}}}}',
    "any": '(["{}"])',
}
_STROKES = {"row": "==>", "default": "-->", "uses": "-.->"}

# Labels are read as Markdown, HTML, maths and icons, so only what is inert in all of them stays:
# words, a few signs, an underscore inside a word, and a colon before a space.
_ACTIVE = re.compile(r"[^\w ,=():·]|:(?! )|(?<![^\W_])_|_(?![^\W_])|(?<=\d)\)")


def write(figure: Figure) -> str:
    return "\n".join(["flowchart TB", *_box(figure.root, "  "), ""])


def _box(box: Box, indent: str) -> Iterator[str]:
    if not box.boxes:
        title = [f"<b>{_text(box.title)}</b>"]
        label = "<br>".join([*title, _text(box.notes)] if box.notes else title)
        yield f"{indent}{box.id}{_SHAPES[box.shape].format(label)}"
        return
    # Mermaid leaves room for one line above a cluster.
    yield f'{indent}subgraph {box.id}["{_text([" · ".join([*box.title, *box.notes])])}"]'
    yield f"{indent}  direction TB"
    for each in box.boxes:
        yield from _box(each, f"{indent}  ")
    for arrow in box.arrows:
        label = f'|"{_text(arrow.label)}"|' if arrow.label else ""
        yield f"{indent}  {arrow.source} {_STROKES[arrow.stroke]}{label} {arrow.target}"
    yield f"{indent}end"


def _text(lines: Iterable[str]) -> str:
    return "<br>".join(_ACTIVE.sub(lambda found: f"#{ord(found[0])};", line) for line in lines)
