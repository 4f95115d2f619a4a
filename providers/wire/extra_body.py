"""The user's own body fields, which may add anything but a way past a budget or a table."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from haltwise.providers.errors import LLMError
from haltwise.providers.families import ModelFamily
from haltwise.providers.llm import LLMRequest
from haltwise.providers.wire.values import Json, dump, nested

_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict")
_COPIES = ("n", "best_of", "n_cmpl")
_OWNED = ("model", "messages", "input", "tools", "stream")

_BAD_FIELD = (
    "unknown|unrecognized|unsupported|not (supported|permitted)|invalid (value|type)|input should"
)


def extend(fields: Json, extra: Mapping[str, Any]) -> None:
    """Add all but the caps in `extra` to `fields`. An object adds to one that is already there."""
    for name, value in extra.items():
        if name in _OWNED or (name in _COPIES and value not in (1, None)):
            raise _mistake(name, f"extra_body may not set {name!r}: budgets and tables rely on it.")
        if name in _CAPS:
            continue
        if isinstance(value, Mapping):
            own = fields.get(name)
            value = {**own, **value} if isinstance(own, dict) else dict(value)
        try:
            dump(value)
        except LLMError as error:
            raise _mistake(name, f"with {name!r} in extra_body, {error}") from None
        fields[name] = value


def _mistake(name: str, problem: str) -> LLMError:
    return LLMError(problem, kind="bad_request", setting=name)


def rejected_field(error: LLMError, extra: Mapping[str, Any]) -> str | None:
    """The field of `extra` that a provider's `error` calls unknown or wrong, if there is one."""
    message = str(error)
    if error.kind != "bad_request" or not re.search(_BAD_FIELD, message, re.IGNORECASE):
        return None
    # Quoted, in a path, or ending a clause: as a bare word, "user" or "text" may be mere prose.
    named = (n for n in extra if re.search(rf"\b{re.escape(n)}(['\"`.:,]|$)", message))
    return next(named, None)


def reasoning_effort(extra: Mapping[str, Any]) -> Any:
    if not extra:
        return None
    return extra.get("reasoning_effort") or nested(extra, "reasoning", "effort")


def reasoning_is_on(family: ModelFamily, extra: Mapping[str, Any]) -> bool:
    asked = reasoning_effort(extra) or nested(extra, "thinking", "type")
    return asked not in ("none", "disabled") if asked else family.reasons


def output_cap(request: LLMRequest) -> int | None:
    """The cap to send, which `extra_body` can lower but never raise."""
    cap = request.max_output_tokens or request.config.max_output_tokens
    for name, value in request.config.extra_body.items():
        if name in _CAPS and isinstance(value, int) and value > 0:
            cap = min(value, cap or value)
    return cap
