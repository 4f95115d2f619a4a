"""Keeps the diagrams in the README and docs current. To redraw them:

    python -m tests.states.diagram_docs

A marker names a definition, by a file's path from the root, and may end in `phases`:

    <!-- diagram: examples/refund_desk.py:desk -->

The line under it opens a mermaid or dot block, or is an image that links to an SVG file.
"""

import re
import runpy
from pathlib import Path

from haltwise import draw

ROOT = Path(__file__).parents[2]

MARKER = re.compile(r"^<!-- *diagram:", re.MULTILINE)
DIAGRAM = re.compile(
    r"^<!-- diagram: (?P<file>\S+\.py):(?P<name>\w+)(?P<phases> phases)? -->\n"
    r"(?:```(?P<format>mermaid|dot)\n(?P<body>(?s:.*?))^```|!\[.*\]\((?P<image>\S+\.svg)\))$",
    re.MULTILINE,
)


def pages():
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def redrawn(page):
    """The page and its images as they should be, by path."""
    files = {}

    def redraw(found):
        target = runpy.run_path(str(ROOT / found["file"]))[found["name"]]
        drawing = draw(target, found["format"] or "svg", phases=bool(found["phases"]))
        if found["image"]:
            files[page.parent / found["image"]] = drawing
            return found[0]
        return found.string[found.start() : found.start("body")] + drawing + "```"

    text, count = DIAGRAM.subn(redraw, page.read_text(encoding="utf-8"))
    if count != len(MARKER.findall(text)):
        raise ValueError(f"{page.name} has a diagram marker that is not understood.\n{__doc__}")
    return {**files, page: text}


def stale(page):
    return {
        path: text
        for path, text in redrawn(page).items()
        if not path.exists() or path.read_text(encoding="utf-8") != text
    }


def refresh(page):
    for path, text in stale(page).items():
        path.write_text(text, encoding="utf-8", newline="\n")
        print(f"Redrew {path}")


if __name__ == "__main__":
    for each in pages():
        refresh(each)
