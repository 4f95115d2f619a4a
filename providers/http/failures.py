"""Turning a provider's error in any of its shapes, or a failed connection, into an `LLMError`."""

from __future__ import annotations

import math
import re
import time
from codecs import BOM_UTF8
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from haltwise.budgets.usage import TokenUsage
from haltwise.providers.errors import ErrorKind, LLMError

_MAX_ERROR_LENGTH = 1000
_STATUS = "[45][0-9][0-9]"

_BY_STATUS: dict[int, ErrorKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "not_found",
    408: "timeout",
    409: "server",
    429: "rate_limit",
    503: "overloaded",
    504: "timeout",
    529: "overloaded",
}

_BY_CODE: dict[str, ErrorKind] = {
    "model_not_found": "not_found",
    "context_length_exceeded": "context_overflow",
    "exceed_context_size_error": "context_overflow",
}

# Groq answers 400 where the model wrote a call, or JSON, that it cannot take. Gateways quote that.
_BAD_REPLY = "tool_use_failed|output_parse_failed|json_validate_failed|failed_generation"

# These come as a 429, but waiting does not help.
_OUT_OF_FUNDS = "insufficient_quota|billing_|credit_balance|spend_limit|usage_limit"

# These come as a 400 that only its words tell from one that blames the request's content.
_BY_WORDS: dict[str, ErrorKind] = {
    _BAD_REPLY: "bad_request",  # First, since the error holds the model's own words.
    "credit balance is too low|reached your specified .{0,20}usage limits": "quota",
    "API key not valid|pass a valid API key": "auth",
    "prompt is too long|maximum context length|exceeds? (the )?(available )?context"
    "|input token count .{0,20}exceeds|reduce the length of the messages"
    "|exceeded max context length": "context_overflow",
}

# The status that an error inside a 200 would have had.
_STATUS_OF = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "api_error": 500,
    "server_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
    "server_is_overloaded": 529,
}


def rejection(status: int, headers: Mapping[str, str], body: bytes) -> LLMError:
    """The error for a reply whose status is not a success."""
    if status < 400:
        problem = f"HTTP {status}: redirects are not followed. Set base_url to the final address."
        return LLMError(problem, kind="bad_request", status=status)
    try:
        message, codes = _details(from_json(body.removeprefix(BOM_UTF8)))
    except ValueError:
        message, codes = body.decode(errors="replace"), []
    kind = _kind(status, codes, message)
    error = LLMError(
        f"HTTP {status}: {message}",
        kind=kind,
        status=status,
        retryable={"true": True, "false": False}.get(headers.get("x-should-retry", "")),
        retry_after=_retry_after(headers),
        billed=status >= 500 and kind in ("server", "timeout"),
    )
    return _blamed(error, codes)


def interruption(body: Any, usage: TokenUsage | None = None) -> LLMError:
    """The error for a failure inside a 200. The model may have been at work, so it is billed."""
    message, codes = _details(body)
    statuses = (
        int(code) if re.fullmatch(_STATUS, code) else _STATUS_OF.get(code) for code in codes
    )
    status = next(filter(None, statuses), None)
    kind = _kind(status, codes, message)
    return _blamed(LLMError(message, kind=kind, status=status, billed=True, usage=usage), codes)


def _blamed(error: LLMError, codes: list[str]) -> LLMError:
    return error.on_reply() if re.search(_BAD_REPLY, f"{codes} {error}") else error


def unreachable(cause: BaseException) -> LLMError:
    while not str(cause) and (deeper := cause.__cause__ or cause.__context__):
        cause = deeper
    # A certificate that is not trusted now will not be trusted on a second try.
    permanent = "CERTIFICATE_VERIFY_FAILED" in str(cause)
    problem = f"could not connect: {str(cause) or type(cause).__name__}"
    return LLMError(problem, kind="connection", billed=False, retryable=not permanent)


def dropped(cause: Exception) -> LLMError:
    return LLMError(f"the connection was lost ({type(cause).__name__}).", kind="connection")


def silent(seconds: float) -> LLMError:
    return LLMError(f"the server sent nothing for {seconds:g} seconds.", kind="timeout")


def in_one_line(said: str) -> str:
    """A server's words, which may be very long or hold codes that a terminal would obey."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", said[:_MAX_ERROR_LENGTH])


def _details(body: Any) -> tuple[str, list[str]]:
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    if not isinstance(body, dict):
        return str(body), []
    codes = [body.get(name) for name in ("status_code", "code", "type")]
    if isinstance(details := body.get("details"), dict):
        codes.append(details.get("error_code"))
    message = str(body.get("message") or body.get("detail") or body)
    # OpenRouter's own message says only that the provider behind it failed.
    if isinstance(metadata := body.get("metadata"), dict) and metadata.get("raw"):
        message += f": {metadata['raw']}"
    return message, [str(code) for code in codes if isinstance(code, str | int)]


def _kind(status: int | None, codes: list[str], message: str) -> ErrorKind:
    for code in codes:
        if code in _BY_CODE:
            return _BY_CODE[code]
        if re.search(_OUT_OF_FUNDS, code):
            return "quota"
    if status in (None, 400, 413):
        for words, kind in _BY_WORDS.items():
            if re.search(words, message, re.IGNORECASE):
                return kind
    if status is None:
        return "unknown"
    return _BY_STATUS.get(status, "server" if status >= 500 else "bad_request")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(headers.get(name, "")) / per_second) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None
