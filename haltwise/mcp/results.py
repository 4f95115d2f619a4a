"""Turning a call's result into a tool's output."""

from __future__ import annotations

import json
from typing import Any

from mcp import types

from haltwise.providers.items import Document, Image, Part, Text
from haltwise.states.schema.unwrap import Json, Place

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT, _VALUE = "_text", "_value"


def error_text(result: types.CallToolResult) -> str:
    text = "\n".join(block.text for block in result.content if block.type == "text")
    return text or (_json(result.structured_content) if result.structured_content else "It failed.")


def output_of(result: types.CallToolResult, tool: types.Tool) -> Any:
    """All that the model is told, which output guardrails therefore get."""
    parts = [_part(block) for block in result.content]
    texts = [part.text for part in parts if isinstance(part, Text)]
    has_media = len(texts) < len(parts)
    if result.structured_content is None:
        return parts if has_media else "\n".join(texts)
    value = structured = result.structured_content
    # Servers box a plain value. Left in its box, a False would satisfy `when=bool`.
    if _is_boxed(tool) and isinstance(value, dict):
        value = value.get("result")
    # Servers also repeat the value as text, and a list with a text for each element.
    forms = [structured, value, *(value if isinstance(value, list) else ())]
    copies = {_json(each) for each in forms} | {each for each in forms if isinstance(each, str)}
    more = [text for text in texts if text.strip() and copies.isdisjoint((text, _rewritten(text)))]
    if has_media:
        return [Text(_json(structured)), *parts] if len(more) == len(texts) else parts
    if not more and not (isinstance(value, dict) and _TEXT in value):
        return value
    fits = isinstance(value, dict) and not {_TEXT, _VALUE} & value.keys()
    return {**(value if fits else {_VALUE: value}), _TEXT: "\n".join(more)}


def without_text(output: Any) -> Any:
    """The structured value alone, where `output_of` has put text beside it."""
    if not isinstance(output, dict) or _TEXT not in output:
        return output
    return output.get(_VALUE, {name: each for name, each in output.items() if name != _TEXT})


def value_schema(tool: types.Tool) -> Json | None:
    """The fields of the value that rows get, as a schema whose references are followed."""
    root, made = tool.output_schema or {}, dict[int, Json]()

    def followed(schema: Any) -> Json:
        return {"anyOf": [kept(each) if each else {} for each in Place([schema], root).options]}

    def kept(schema: Json) -> Json:
        if id(schema) not in made:
            is_open = bool(schema.get("additionalProperties") or schema.get("patternProperties"))
            made[id(schema)] = own = {
                "type": schema.get("type", ""),
                "additionalProperties": is_open,
            }
            own["items"] = followed(None if "prefixItems" in schema else schema.get("items"))
            if fields := schema.get("properties"):
                own["properties"] = {name: followed(each) for name, each in fields.items()}
        return made[id(schema)]

    try:
        return followed(root["properties"]["result"] if _is_boxed(tool) else root) if root else None
    except (AttributeError, TypeError, RecursionError):
        return None  # A broken schema fails the tool's calls, and not the listing of its server.


def _is_boxed(tool: types.Tool) -> bool:
    return list((tool.output_schema or {}).get("properties", ())) == ["result"]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def _rewritten(text: str) -> str:
    try:
        return _json(json.loads(text))
    except (ValueError, RecursionError):
        return text


def _part(block: Any) -> Part:
    block = getattr(block, "resource", block)
    if hasattr(block, "text"):
        return Text(block.text)
    data = getattr(block, "data", None) or getattr(block, "blob", None)
    media_type = (block.mime_type or "").partition(";")[0].strip().lower()
    if data and media_type in _IMAGES:
        return Image(data=data, media_type=media_type)
    if data and media_type.startswith(("text/", "application/json", "application/pdf")):
        return Document(data=data, media_type=media_type)
    # A link, or bytes that no model takes, such as audio: only what the server says about it.
    return Text(block.model_dump_json(by_alias=True, exclude_none=True, exclude={"data", "blob"}))
