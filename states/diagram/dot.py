"""A figure in Graphviz's DOT."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape

from haltwise.states.diagram.figure import Arrow, Box, Figure
from haltwise.states.diagram.layout import rank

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
    places = {each.id: at for at, each in enumerate(box.boxes)}
    links = [(places[arrow.source], places[arrow.target]) for arrow in box.arrows]
    rows = rank(len(places), links)
    for arrow, (source, target) in zip(box.arrows, links, strict=True):
        upward = rows[target] < rows[source]
        upper, lower = (target, source) if upward else (source, target)
        yield f"{indent}  {_arrow(arrow, box.boxes[upper], box.boxes[lower], upward)}"
    yield f"{indent}}}"


def _arrow(arrow: Arrow, upper: Box, lower: Box, upward: bool) -> str:
    """DOT joins only nodes, so a cluster's arrow is one of its end or start, cut at its border."""
    options = [_STROKES[arrow.stroke], *(["dir=back"] if upward else [])]
    if arrow.label:
        options.append(f"label=< {_text(arrow.label)} >")
    for side, box in (("ltail", upper), ("lhead", lower)):
        if box.boxes and upper is not lower:
            options.append(f"{side}=cluster_{box.id}")
    tail, head = (upper.boxes or [upper])[-1], (lower.boxes or [lower])[0]
    return f"{tail.id} -> {head.id} [{', '.join(options)}]"


def _text(lines: Iterable[str]) -> str:
    # Graphviz expands \N and its like even in an HTML label.
    return "<br/>".join(escape(line).replace("\\", "\\\\") for line in lines)
