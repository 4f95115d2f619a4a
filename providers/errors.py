"""The ways in which a model fails."""

from __future__ import annotations

from typing import Literal, Self

from haltwise.budgets.errors import RunError
from haltwise.budgets.usage import TokenUsage

ErrorKind = Literal[
    "auth",
    "bad_request",
    "bad_tool_call",
    "connection",
    "context_overflow",
    "not_found",
    "overloaded",
    "protocol",
    "quota",
    "rate_limit",
    "server",
    "timeout",
    "unknown",
]

_TRANSIENT = {"bad_tool_call", "connection", "overloaded", "rate_limit", "server", "timeout"}
_UNBILLED = {
    "auth",
    "bad_request",
    "context_overflow",
    "not_found",
    "overloaded",
    "quota",
    "rate_limit",
}


class ModelError(RunError):
    """The model failed."""


class LLMError(ModelError):
    """A request failed.

    Attributes:
        retryable: Whether sending it again may succeed. By default the kind decides.
        retry_after: Seconds that the provider asked to wait.
        billed: False if the request was plainly rejected. Otherwise it is charged: at `usage` if
            that is known, or else at its reservation. By default the kind decides.
        setting: The field of `extra_body` that is at fault, if one is.
        about_reply: The provider took the request, and rejected what the model wrote.
        account: No provider is at fault, but the account of this name, or with "" its store.
        renewal: When that account renews.
    """

    setting: str | None = None
    about_reply: bool = False
    account: str | None = None
    renewal: str | None = None

    def __init__(
        self,
        message: str,
        *,
        kind: ErrorKind = "unknown",
        retryable: bool | None = None,
        status: int | None = None,
        retry_after: float | None = None,
        billed: bool | None = None,
        usage: TokenUsage | None = None,
        setting: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retryable = kind in _TRANSIENT if retryable is None else retryable
        self.status = status
        self.retry_after = retry_after
        self.billed = kind not in _UNBILLED if billed is None else billed
        self.usage = usage
        if setting:  # Otherwise a journal would store a null with every error.
            self.setting = setting

    def on_reply(self) -> Self:
        self.about_reply = self.billed = True
        return self

    def blame_setting(self, field: str) -> None:
        self.setting = field

    def note_in_stream(self) -> None:
        """It came after the reply had begun."""
        self.billed = True

    def note_usage(self, usage: TokenUsage | None) -> None:
        self.usage = usage

    def note_retry_after(self, seconds: float) -> None:
        self.retry_after = seconds

    def reword(self, message: str) -> None:
        self.args = (message,)

    def on_account(self, name: str, renewal: str | None = None) -> Self:
        self.account, self.renewal = name, renewal
        return self


class ModelRefusal(ModelError):
    """The model, or its provider's filter, declined to answer."""


class OutputTruncated(ModelError):
    """The reply stopped at its output cap. Nothing in it ran or counts as an answer."""


def unsendable(problem: str) -> LLMError:
    """The error for a request that cannot be written, and so is never sent."""
    return LLMError(problem, kind="bad_request")
