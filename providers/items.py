"""Provider-neutral input items. Wire formats are private to the adapters."""

from __future__ import annotations

import base64
import re
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from haltwise.budgets.errors import UsageError
from haltwise.budgets.frozen import quick_init
from haltwise.providers.errors import unsendable


@dataclass(frozen=True, slots=True)
class Text:
    """A part of a message that is text."""

    text: str


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class _Media:
    """What an image and a document have in common."""

    url: str | None = None
    data: str | None = field(default=None, repr=False)
    """The content, in base64."""
    media_type: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        kind = type(self).__name__
        if (self.url is None) == (self.data is None):
            raise UsageError(f"{kind} takes a url or data. For a file, use {kind}.from_file(path).")
        if self.data is not None and not (isinstance(self.data, str) and self.media_type):
            raise UsageError(
                f"{kind} data is base64 text and needs a media_type. "
                f"For bytes, use {kind}.from_bytes(content, media_type)."
            )

    @classmethod
    def from_bytes(cls, content: bytes, media_type: str, name: str | None = None) -> Self:
        return cls(data=base64.b64encode(content).decode(), media_type=media_type, name=name)

    @classmethod
    def from_file(cls, path: str | PathLike[str], media_type: str | None = None) -> Self:
        import mimetypes

        file = Path(path)
        media_type = media_type or mimetypes.guess_type(file.name)[0]
        if media_type is None:
            raise UsageError(f"The name {file.name!r} does not tell its type. Pass media_type.")
        return cls.from_bytes(file.read_bytes(), media_type, file.name)


@dataclass(frozen=True, slots=True)
class Image(_Media):
    """An image, by `url` or inline."""

    part: Literal["image"] = field(default="image", kw_only=True, repr=False)
    """What tells it from a `Document` in JSON."""


@dataclass(frozen=True, slots=True)
class Document(_Media):
    """A PDF or a text file, by `url` or inline."""

    part: Literal["document"] = field(default="document", kw_only=True, repr=False)


Media = Image | Document
Part = Text | Image | Document


@dataclass(frozen=True, slots=True)
class UserMessage:
    """A message from the user."""

    content: str | tuple[Part, ...]

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Text(self.content),) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content if isinstance(part, Text))


@quick_init
@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call as the model wrote it: `arguments` is JSON text, and may be broken."""

    id: str
    name: str
    arguments: str = "{}"


@dataclass(frozen=True, slots=True)
class Native:
    """A reply's reasoning and signatures, as JSON values. They go back only to their `origin`."""

    origin: str
    data: Any = field(repr=False)


class _Billed:
    """A message on which the engine can note a history's bill. No copy or JSON form has it."""

    __slots__ = ("_bill",)

    def _keep_bill(self, bill: object) -> None:
        object.__setattr__(self, "_bill", bill)


@quick_init
@dataclass(frozen=True, slots=True)
class AssistantMessage(_Billed):
    """One reply. Its calls and reasoning are one item, so nothing can separate them.

    The engine replaces empty and repeated call ids, so an adapter takes ids from `calls`, by
    position, and never from `native`.
    """

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    native: Native | None = None


@quick_init
@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a model is told of one of its calls."""

    call_id: str
    content: str
    is_error: bool = False
    media: tuple[Media, ...] = ()

    @property
    def text(self) -> str:
        return self.content


Message = UserMessage | AssistantMessage | ToolResult
LLMInputContentItem = Part | Message


def plain_text(part: Part) -> str | None:
    """The text of a `Text` or of an inline text document, which few services take as a file."""
    if isinstance(part, Text):
        return part.text
    if part.data is None or not re.match(
        r"text/|application/(json|xml)(;|$)", part.media_type or ""
    ):
        return None
    try:
        return base64.b64decode(part.data).decode(errors="replace")
    except ValueError:
        raise unsendable("a Document's data is not base64. Use Document.from_bytes.") from None


def as_sent(part: Part) -> str | Media:
    """Text as a string, and a data URL, which Anthropic rejects, inline."""
    if isinstance(part, Text):
        return part.text
    if part.url and (held := re.match(r"data:([^;,]+);base64,", part.url)):
        part = replace(part, url=None, media_type=held[1], data=part.url[held.end() :])
    return part if (text := plain_text(part)) is None else text
