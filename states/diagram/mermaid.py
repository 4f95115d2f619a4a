"""A figure as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from haltwise.states.diagram.figure import Arrow, Box, Figure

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
    for arrow in _merge_loops(box.arrows):
        label = f'|"{_text(arrow.label)}"|' if arrow.label else ""
        yield f"{indent}  {arrow.source} {_STROKES[arrow.stroke]}{label} {arrow.target}"
    yield f"{indent}end"


def _merge_loops(arrows: Iterable[Arrow]) -> Iterable[Arrow]:
    """Mermaid 11 shows only the last of a box's arrows to itself, so one takes all the labels."""
    merged: dict[str, Arrow] = {}
    for arrow in arrows:
        key = arrow.source if arrow.source == arrow.target else arrow.id
        if key in merged:
            arrow = replace(arrow, label=[*merged[key].label, "or", *arrow.label])
        merged[key] = arrow
    return merged.values()


def _text(lines: Iterable[str]) -> str:
    return "<br>".join(_ACTIVE.sub(lambda found: f"#{ord(found[0])};", line) for line in lines)
