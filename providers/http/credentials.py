"""An adapter's API key and headers, and keeping them out of errors."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping

import anyio.to_thread

from haltwise.budgets.errors import UsageError
from haltwise.providers.errors import LLMError

ApiKey = str | Callable[[], str] | Callable[[], Awaitable[str]]

_HEADER_NAME = r"[A-Za-z0-9!#$%&'*+.^_`|~-]+"
_FRAMING = ("content-length", "transfer-encoding")
_PUBLIC = ("content-type", "user-agent", "anthropic-version", "anthropic-beta")
_SHORTEST_SECRET = 4


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """`headers` with their names in lower case. No error shows a value, which may be a secret."""
    if headers is not None and not isinstance(headers, Mapping):
        raise UsageError(f"headers takes a dict, not a {type(headers).__name__}.")
    for name, value in (headers or {}).items():
        if not isinstance(name, str) or not re.fullmatch(_HEADER_NAME, name):
            raise UsageError("A name in headers has a character that no header's name can have.")
        if name.lower() in _FRAMING:
            raise UsageError(f"headers may not set {name!r}, which depends on the body.")
        if not isinstance(value, str) or not _fits_a_header(value):
            raise UsageError(f"The header {name!r} takes one line of ASCII text.")
    return {name.lower(): value.strip() for name, value in (headers or {}).items()}


def checked_key(key: str) -> str:
    key = key.strip()
    if not _fits_a_header(key):
        raise LLMError("the API key has a character that no header can carry.", kind="auth")
    return key


def key_in_environment(variables: Iterable[str]) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")


async def key_from(function: Callable[[], object]) -> str:
    try:
        # Renewing a token may be a blocking request, which must not hold up the other runs. The
        # list is there because trio refuses a coroutine as a thread's result.
        [key] = await anyio.to_thread.run_sync(lambda: [function()], abandon_on_cancel=True)
        if inspect.isawaitable(key):
            key = await key
    except LLMError:
        raise
    except Exception as error:
        # Its text may quote a secret.
        problem = f"the api_key function raised {type(error).__name__}."
        raise LLMError(problem, kind="auth") from error
    if not isinstance(key, str):
        problem = f"the api_key function returned a {type(key).__name__}, not a str."
        raise LLMError(problem, kind="auth")
    return key


def _fits_a_header(value: str) -> bool:
    return value.isascii() and value.isprintable()


def without_secrets(text: str, headers: Mapping[str, str]) -> str:
    """A server's words, less what they echo of the request's `headers`."""
    values = (value for name, value in headers.items() if name not in _PUBLIC)
    secrets = {re.sub(r"(?i)^(bearer|basic) ", "", value) for value in values}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[key]")
    return text
