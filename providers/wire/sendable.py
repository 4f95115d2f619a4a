"""Calls and media in the forms that providers take, whichever model or user they came from."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from pydantic_core import from_json

from haltwise.providers.items import Document, Media, Part, ToolCall, as_sent
from haltwise.providers.wire.values import Json


def parsed_arguments(call: ToolCall) -> Json:
    """Servers reject a history with broken arguments, so those go back as an empty object."""
    try:
        value = from_json(call.arguments.encode(errors="replace"), allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def arguments(call: ToolCall) -> str:
    return call.arguments if parsed_arguments(call) else "{}"


def function(call: ToolCall) -> Json:
    """A call as both of OpenAI's protocols hold it."""
    return {"name": name(call.name), "arguments": arguments(call)}


@lru_cache(maxsize=1024)
def name(given: str) -> str:
    """A name that every provider takes. A model may call a tool by any name, such as "a.b"."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", given)[:64] or "_"


def identifier(given: str, accepted: re.Pattern[str]) -> str:
    """`given` if it matches `accepted`, or else a stand-in that every provider takes."""
    if accepted.fullmatch(given):
        return given
    digest = hashlib.sha256(given.encode(errors="replace")).digest()
    return base64.b32encode(digest)[:9].decode()


def contents(parts: Iterable[Part]) -> Iterator[str | Media]:
    return map(as_sent, parts)


def link(media: Media) -> str:
    return media.url or f"data:{media.media_type};base64,{media.data}"


def file(document: Document) -> Json:
    """OpenAI demands a name, so a document that has none is named for its media type."""
    filename = document.name or (document.media_type or "").replace("/", ".")
    return {"filename": filename, "file_data": link(document)}
