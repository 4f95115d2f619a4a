"""JSON values: writing them, and reading those whose shape is not ours to choose."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from haltwise.providers.errors import unsendable

Json = dict[str, Any]


def dump(value: object) -> bytes:
    try:
        return to_json(value, inf_nan_mode="null")
    except PydanticSerializationError:
        pass
    try:
        # UTF-8 has no lone surrogates and providers reject their escapes, so each becomes "?".
        return json.dumps(value, ensure_ascii=False).encode(errors="replace")
    except (TypeError, ValueError) as error:
        raise unsendable(f"the request is not JSON: {error}.") from None


def nested(value: Any, *path: str) -> Any:
    """What `value` holds at `path`, or None if there is nothing."""
    for name in path:
        if not value or not isinstance(value, (dict, Mapping)):  # The first is the quicker test.
            return None
        value = value.get(name)
    return value


def string(value: object) -> str:
    """A reply's field as text, where null is empty."""
    if isinstance(value, str):
        return value
    if value is not None:
        raise TypeError("expected a string")
    return ""


def tokens(value: Any) -> int:
    """A reply's field as a count, where null is 0."""
    if value is None:
        return 0
    if not 0 <= value < 2**53:  # What is no number raises here.
        raise ValueError("expected a count of tokens")
    return int(value)
