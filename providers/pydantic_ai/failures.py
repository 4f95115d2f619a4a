"""Turning pydantic-ai's exceptions into `LLMError`s."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic_ai import exceptions

from haltwise.budgets.redaction import scrubbed
from haltwise.providers.errors import ErrorKind, LLMError, ModelRefusal, unsendable
from haltwise.providers.http import failures
from haltwise.providers.wire.values import dump

# What pydantic-ai knows of a service's own codes and wording, which a status does not tell.
_KINDS: dict[type[Exception], ErrorKind] = {
    exceptions.ModelAuthenticationError: "auth",
    exceptions.ModelContextWindowExceededError: "context_overflow",
    exceptions.ModelNotFoundError: "not_found",
    exceptions.ModelQuotaExceededError: "quota",
    exceptions.ModelRateLimitError: "rate_limit",
    exceptions.ModelUnavailableError: "overloaded",
    exceptions.ModelServerError: "server",
    exceptions.ModelTimeoutError: "timeout",
    exceptions.ModelRequestTimeout: "timeout",
}

# pydantic-ai lets these of boto's through. Each is raised before anything is sent.
_BOTO_KINDS: dict[str, ErrorKind] = {
    "NoCredentialsError": "auth",
    "PartialCredentialsError": "auth",
    "TokenRetrievalError": "auth",
    "UnauthorizedSSOTokenError": "auth",
    "ParamValidationError": "bad_request",
}


@contextmanager
def classified(model_name: str) -> Iterator[None]:
    """Raise each known failure of the block as a `ModelError`, unchained: causes hold keys."""
    try:
        yield
    except exceptions.ContentFilterError:
        raise ModelRefusal(f"{model_name} declined to answer.") from None
    except Exception as raised:
        if (error := _llm_error(raised)) is None:
            raise
        error.reword(f"{model_name}: {failures.in_one_line(scrubbed(str(error)))}")
        raise error from None


def _llm_error(raised: Exception) -> LLMError | None:
    if isinstance(raised, LLMError):
        return raised
    if isinstance(raised, exceptions.UserError | NotImplementedError):
        return unsendable(str(raised))
    if isinstance(raised, exceptions.ModelAPIError):
        return _api_error(raised)
    if isinstance(raised, exceptions.UnexpectedModelBehavior):
        return LLMError(raised.message, kind="protocol")
    kind = _BOTO_KINDS.get(type(raised).__name__)
    return LLMError(str(raised), kind=kind) if kind else None


def _api_error(raised: exceptions.ModelAPIError) -> LLMError:
    if isinstance(raised, exceptions.ModelHTTPError):
        error = failures.rejection(raised.status_code, raised.headers or {}, dump(_body(raised)))
    elif isinstance(raised, exceptions.ModelConnectionError):
        if raised.phase in ("pool", "connect"):
            return failures.unreachable(raised)
        error = failures.dropped(raised)
    elif raised.in_stream:
        error = failures.interruption(_body(raised))
    else:
        error = LLMError(raised.message, kind="protocol")
    kind = next((kind for each, kind in _KINDS.items() if isinstance(raised, each)), error.kind)
    if kind != error.kind:
        said = str(error) if error.status else raised.message
        error = LLMError(said, kind=kind, status=error.status, retry_after=error.retry_after)
    if raised.retry_after is not None:  # Gemini states it in the body.
        error.note_retry_after(raised.retry_after)
    if raised.in_stream:
        error.note_in_stream()
    return error


def _body(raised: exceptions.ModelAPIError) -> Any:
    body = raised.body
    if isinstance(body, dict) and isinstance(body.get("Error"), dict):  # boto's form.
        return {"message": f"{body['Error'].get('Code')}: {body['Error'].get('Message')}"}
    return body or raised.message
