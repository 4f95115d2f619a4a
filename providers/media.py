"""What an image or a PDF can be billed, from its pixels or its pages.

The libraries that read those are imported at first use, which is only ever under a ceiling.
"""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")

MAX_READ = 64_000_000
"""Characters of base64. A larger file is not opened."""

UNREAD_PAGE = 10_000
"""The text of a page that was not read. Anthropic calls 3,000 tokens a dense page."""

# Reading text holds up the event loop. The limits count work, so every replay gets as far.
_MAX_PAGES = 3000
_MAX_CONTENT_BYTES = 400_000
_MAX_OPERATORS = 40_000

_REMEMBERED = 1024
_measured: dict[tuple[object, int, int], Any] = {}


class Vision(NamedTuple):
    """A provider's rule for images: `base` tokens, and `each` for every square that covers one.

    Attributes:
        side: Of a square, in pixels.
        most: An image of more squares is scaled down to this many, or rejected.
        page: What a PDF's page costs beside its text.
    """

    side: int
    each: float
    most: int
    page: int
    base: int = 0

    def image(self, data: str | None) -> int:
        """An image whose size is not known costs what the largest does."""
        squares = self.most
        if size := _measure(_pixels, data):
            squares = min(squares, math.prod(math.ceil(each / self.side) for each in size))
        return self.base + math.ceil(squares * self.each)

    def document(self, data: str | None) -> int | None:
        """None if its pages cannot be counted."""
        found = _measure(_pages, data)
        return None if found is None else found.pages * self.page + found.text


class _Pages(NamedTuple):
    """How many pages a PDF has, and a bound on the tokens of their text."""

    pages: int
    text: int


def _measure(read: Callable[[bytes], _T | None], data: str | None) -> _T | None:
    """A file is read once, however many requests hold it. The file itself is not kept."""
    if data is None or len(data) > MAX_READ:
        return None
    key = (read, len(data), hash(data))
    try:
        found: _T | None = _measured[key]
    except KeyError:
        try:
            found = read(base64.b64decode(data))
        except Exception:  # A parser may raise anything for a damaged file.
            found = None
        if len(_measured) >= _REMEMBERED:
            _measured.clear()
        _measured[key] = found
    return found


def _pixels(content: bytes) -> tuple[int, int] | None:
    import imagesize  # type: ignore[import-untyped]

    width, height = imagesize.get(io.BytesIO(content), exif_rotation=False)
    return (width, height) if min(width, height) > 0 else None


def _pages(content: bytes) -> _Pages | None:
    if not content.startswith(b"%PDF"):
        return None
    if b"obj" not in content:
        return _Pages(1, UNREAD_PAGE)  # It has no objects, so no repair finds more in it.
    import pypdf

    # A damaged file is not repaired, since the provider's repair might find more pages.
    pages = pypdf.PdfReader(io.BytesIO(content), strict=True).pages
    if not 0 < len(pages) <= _MAX_PAGES:
        return None
    reader = _TextReader()
    return _Pages(len(pages), sum(map(reader.bound, pages)))


class _TextReader:
    """A reader of one PDF's text, which gives up once it has done its share of work."""

    _bytes = _operators = 0

    def bound(self, page: Any) -> int:
        try:
            self._spend()
            contents = page.get_contents()
            self._bytes += 0 if contents is None else len(contents.get_data())
            self._spend()
            text = page.extract_text(visitor_operand_before=self._spend)
            self._spend()  # pypdf swallows what is raised inside a form.
        except Exception:
            return UNREAD_PAGE
        return len(text.encode(errors="replace"))

    def _spend(self, *_: object) -> None:
        self._operators += 1
        if self._operators > _MAX_OPERATORS or self._bytes > _MAX_CONTENT_BYTES:
            raise OverflowError
