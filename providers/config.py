"""Settings for model requests."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from haltwise.budgets.config import require_amount, require_count, require_type
from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import checks_keywords
from haltwise.providers.errors import ErrorKind, LLMError
from haltwise.providers.window import HistoryWindow


@dataclass(frozen=True, slots=True)
class LLMRetryPolicy:
    """A rule for when to send a failed request again, and how long to wait first.

    Attributes:
        max_retries: Further attempts for one step.
        initial_delay: Seconds before the first retry. Each later one waits `multiplier` times
            longer, up to `max_delay`, less a random share of at most `jitter`.
        kinds: The error kinds to retry. By default, any error that is `retryable`.
        delays: An `initial_delay` of its own for an error kind.
        max_retry_after: Give up if the provider asks for a longer wait than this.
    """

    max_retries: int = 2
    initial_delay: float = 0.5
    multiplier: float = 2
    max_delay: float = 8
    jitter: float = 0.25
    kinds: tuple[ErrorKind, ...] | None = None
    delays: Mapping[ErrorKind, float] = field(default_factory=dict)
    max_retry_after: float = 120

    def __post_init__(self) -> None:
        require_count("max_retries", self.max_retries, 0, optional=False)
        for name in ("initial_delay", "multiplier", "max_delay", "jitter", "max_retry_after"):
            require_amount(name, getattr(self, name), zero=True)
        if self.jitter > 1:
            raise UsageError(f"jitter is a share from 0 to 1, not {self.jitter}.")
        for kind in (*(self.kinds or ()), *self.delays):
            if kind not in get_args(ErrorKind):
                raise UsageError(f"{kind!r} is none of {', '.join(get_args(ErrorKind))}.")
            require_amount(f"delays[{kind!r}]", self.delays.get(kind), zero=True)

    @property
    def longest_delay(self) -> float:
        return max(self.max_retry_after, self.max_delay, self.initial_delay, *self.delays.values())

    def delay(self, error: LLMError, retries: int, chance: float) -> float | None:
        """Seconds to wait after `retries` retries, or None to give up. `chance` is in [0, 1)."""
        wanted = error.retryable if self.kinds is None else error.kind in self.kinds
        if not wanted or retries >= self.max_retries:
            return None
        if error.retry_after is not None:
            return error.retry_after if error.retry_after <= self.max_retry_after else None
        first = self.delays.get(error.kind, self.initial_delay)
        backoff = min(first * self.multiplier ** min(retries, 64), max(first, self.max_delay))
        return backoff * (1 - self.jitter * chance)


@checks_keywords
@dataclass(frozen=True, slots=True)
class LLMConfig:
    """The settings with which an agent or a state calls its model. What is None is not sent.

    Attributes:
        timeout: Seconds for one whole request.
        extra_body: Further fields for the request body, in the provider's own terms.
        num_retries: Quick retries of transient failures, by the official SDKs' rules.
        retry_policy: Backoff by kind of error, once the quick retries are spent or do not apply.
            Each of its retries has `num_retries` quick ones again.
        history_window: Send only the recent part of a long history.
    """

    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] | None = None
    max_output_tokens: int | None = None
    parallel_tool_calls: bool | None = None
    timeout: float | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    num_retries: int = 0
    retry_policy: LLMRetryPolicy | None = None
    history_window: HistoryWindow | None = None

    def __post_init__(self) -> None:
        require_count("max_output_tokens", self.max_output_tokens)
        require_count("num_retries", self.num_retries, 0, optional=False)
        require_amount("timeout", self.timeout)
        require_amount("temperature", self.temperature, zero=True)
        require_amount("top_p", self.top_p, zero=True)
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        if not isinstance(self.extra_body, Mapping):  # It may hold a key, so it is not shown.
            raise UsageError(f"extra_body takes a dict, not a {type(self.extra_body).__name__}.")
        require_type("retry_policy", self.retry_policy, LLMRetryPolicy)

    @property
    def max_attempts(self) -> int:
        """The most requests that one step sends to one model."""
        return (self.num_retries + 1) * (self._policy.max_retries + 1)

    @property
    def max_retry_wait(self) -> float:
        """The most seconds that one step waits between its requests to one model."""
        slow = self._policy.max_retries
        quick = self.num_retries * (slow + 1)
        return quick * self._quick.longest_delay + slow * self._policy.longest_delay

    def next_retry(self, error: LLMError, retries: int, chance: float) -> tuple[int, float] | None:
        """The next retry's number and the seconds to wait for it, or None to give up.

        `retries` is the failed request's number, from 0. Numbers skip the quick retries that an
        error did not take, so one number tells how much of each layer is spent.
        """
        slow, quick = divmod(retries, self.num_retries + 1)
        if (delay := self._quick.delay(error, quick, chance)) is not None:
            return retries + 1, delay
        if (delay := self._policy.delay(error, slow, chance)) is not None:
            return (slow + 1) * (self.num_retries + 1), delay
        return None

    @property
    def _quick(self) -> LLMRetryPolicy:
        return LLMRetryPolicy(self.num_retries)

    @property
    def _policy(self) -> LLMRetryPolicy:
        return self.retry_policy or _NO_POLICY


_NO_POLICY = LLMRetryPolicy(0)
DEFAULT_CONFIG = LLMConfig()
