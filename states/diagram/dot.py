"""A figure in Graphviz's DOT."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape

from haltwise.states.diagram.figure import Arrow, Box, Figure

_HEAD = """digraph {
  graph [compound=true, newrank=true]
  graph [fontname="Helvetica", style=rounded, color="#b6bfcc", labeljust=l]
  node [fontname="Helvetica", fontsize=12, shape=box, style=rounded, color="#64748b"]
  edge [fontname="Helvetica", fontsize=10]"""
_SHAPES = {
    "start": 'shape=point, width=0.18, color="#1e293b"',
    "end": 'shape=point, width=0.14, peripheries=2, color="#1e293b"',
    "state": "label={}",
    "gate": "shape=hexagon, style=solid, label={}",
    "any": 'style="rounded,dashed", label={}',
}
_STROKES = {"row": "penwidth=1.4", "default": 'color="#8794a7"', "uses": "style=dashed"}


def write(figure: Figure) -> str:
    return "\n".join([_HEAD, *_box(figure.root, "  "), "}", ""])


def _box(box: Box, indent: str) -> Iterator[str]:
    notes = f'<br/><font point-size="10">{_text(box.notes)}</font>' if box.notes else ""
    label = f"<<b>{_text(box.title)}</b>{notes}>"
    if not box.boxes:
        yield f"{indent}{box.id} [{_SHAPES[box.shape].format(label)}]"
        return
    yield f"{indent}subgraph cluster_{box.id} {{"
    yield f"{indent}  label={label}"
    for each in box.boxes:
        yield from _box(each, f"{indent}  ")
    boxes = {each.id: each for each in box.boxes}
    for arrow in box.arrows:
        yield f"{indent}  {_arrow(arrow, boxes[arrow.source], boxes[arrow.target])}"
    yield f"{indent}}}"


def _arrow(arrow: Arrow, source: Box, target: Box) -> str:
    """DOT joins only nodes, so a cluster's arrow is one of its end or start, cut at its border."""
    options = [_STROKES[arrow.stroke]]
    if arrow.label:
        options.append(f"label=< {_text(arrow.label)} >")
    for side, box in (("ltail", source), ("lhead", target)):
        if box.boxes and source is not target:
            options.append(f"{side}=cluster_{box.id}")
    tail, head = (source.boxes or [source])[-1], (target.boxes or [target])[0]
    return f"{tail.id} -> {head.id} [{', '.join(options)}]"


def _text(lines: Iterable[str]) -> str:
    # Graphviz expands \N and its like even in an HTML label.
    return "<br/>".join(escape(line).replace("\\", "\\\\") for line in lines)
