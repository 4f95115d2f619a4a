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
# Maths, icons and \n are looked for after entities are decoded, so a space of no width parts them.
_TRIGGERS = re.compile(r"(?<=\$)(?=\$)|(?<=:)(?=fa-)|(?<=\\)(?=n)")


def write(figure: Figure) -> str:
    # Mermaid lays the top level out best, so the root's heading is its start and not a cluster.
    root = figure.root
    start, *boxes = root.boxes
    heading = f'  {start.id}[["{_label(root)}"]]'
    return "\n".join(["flowchart TB", heading, *_inside(boxes, root.arrows, "  "), ""])


def _inside(boxes: Iterable[Box], arrows: Iterable[Arrow], indent: str) -> Iterator[str]:
    for box in boxes:
        if box.boxes:
            # There is room for one line above a cluster.
            yield f'{indent}subgraph {box.id}["{_text([" · ".join([*box.title, *box.notes])])}"]'
            yield f"{indent}  direction TB"
            yield from _inside(box.boxes, box.arrows, f"{indent}  ")
            yield f"{indent}end"
        else:
            yield indent + box.id + _SHAPES[box.shape].format(_label(box))
    for arrow in _merge_loops(arrows):
        label = f'|"{_text(arrow.label)}"|' if arrow.label else ""
        yield f"{indent}{arrow.source} {_STROKES[arrow.stroke]}{label} {arrow.target}"


def _merge_loops(arrows: Iterable[Arrow]) -> Iterator[Arrow]:
    """Mermaid 11 shows only the last of a box's arrows to itself, so one takes all the labels."""
    loops: dict[str, list[Arrow]] = {}
    for arrow in arrows:
        if arrow.source == arrow.target:
            loops.setdefault(arrow.source, []).append(arrow)
        else:
            yield arrow
    for same in loops.values():
        yield replace(same[0], label=[", ".join(each.label) for each in same if each.label])


def _label(box: Box) -> str:
    return f"<b>{_text(box.title)}</b>" + (f"<br>{_text(box.notes)}" if box.notes else "")


def _text(lines: Iterable[str]) -> str:
    parted = (_TRIGGERS.sub("\u200b", line) for line in lines)
    return "<br>".join(_ACTIVE.sub(lambda found: f"#{ord(found[0])};", line) for line in parted)
