"""Models that take the place of a run's own, and a block on the real ones."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from haltwise.budgets.errors import UsageError
from haltwise.budgets.price import Price
from haltwise.providers.config import LLMConfig
from haltwise.providers.errors import LLMError
from haltwise.providers.llm import LLM, Ceiling, LLMRequest, LLMResponse, OnText

Respond = Callable[[LLM, LLMRequest, OnText | None], Awaitable[LLMResponse]]


class NoStandIn(LLMError):
    """The error for a request that a test has no reply to. It is not retried or fallen back on."""

    def __init__(self, message: str) -> None:
        super().__init__(message, kind="bad_request")


class StandIn(LLM):
    """A model with the name, price and fallbacks of `own`, whose requests go to `respond`."""

    def __init__(self, own: LLM | None, respond: Respond) -> None:
        if own is None:
            raise UsageError('An agent has no model. Give it one, as in llm="local".')
        self._own, self._respond = own, respond

    @property
    def name(self) -> str:
        return self._own.name

    @property
    def price(self) -> Price | None:
        return self._own.price

    @property
    def highest_price(self) -> Price | None:
        return self._own.highest_price

    def output_limit(self, request: LLMRequest) -> int:
        return self._own.output_limit(request)

    def count_tokens(self, request: LLMRequest) -> int | None:
        return self._own.count_tokens(request)

    def why_unbounded(self, config: LLMConfig, ceiling: Ceiling) -> str | None:
        return self._own.why_unbounded(config, ceiling)

    @cached_property
    def candidates(self) -> tuple[LLM, ...]:
        return tuple(type(self)(each, self._respond) for each in self._own.candidates)

    def falls_back_on(self, error: LLMError) -> bool:
        return not isinstance(error, NoStandIn) and self._own.falls_back_on(error)

    async def acomplete(self, request: LLMRequest) -> LLMResponse:
        return await self._respond(self._own, request, None)

    async def astream(self, request: LLMRequest, on_text: OnText) -> LLMResponse:
        return await self._respond(self._own, request, on_text)


@contextmanager
def block_real_models() -> Iterator[None]:
    """Refuse every request to haltwise's own adapters, in every thread, before it is sent.

    A run may handle that failure, so leaving the block raises `AssertionError` if any was tried.
    """
    from unittest.mock import patch

    from haltwise.providers.llm import Adapter
    from haltwise.providers.local import LocalLLM
    from haltwise.providers.wire.adapter import HTTPAdapter

    tried: dict[str, None] = {}
    advice = "Pass llm=ScriptedLLM(...) or llm=Replayer(path) to the run."

    async def refuse(llm: LLM, *_: Any, **__: Any) -> Any:
        tried[llm.name] = None
        raise NoStandIn(f"Real models are blocked here, and {llm.name} was called. {advice}")

    with ExitStack() as patches:
        patches.enter_context(patch.multiple(Adapter, acomplete=refuse, astream=refuse))
        patches.enter_context(patch.object(HTTPAdapter, "acount_tokens", refuse))
        patches.enter_context(patch.object(LocalLLM, "astart", refuse))
        yield
    if tried:
        raise AssertionError(f"The test tried to call {', '.join(tried)}. {advice}")
