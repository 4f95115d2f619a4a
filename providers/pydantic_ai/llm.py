"""The `LLM` that sends each request through a pydantic-ai model."""

from __future__ import annotations

import threading
from collections.abc import AsyncGenerator, Iterable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any

from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model, parse_model_id
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from haltwise.budgets.config import require_type
from haltwise.budgets.errors import UsageError
from haltwise.budgets.price import Price
from haltwise.providers.config import LLMConfig
from haltwise.providers.deltas import OnDelta
from haltwise.providers.errors import LLMError
from haltwise.providers.families import family_of
from haltwise.providers.http.transport import running_loop
from haltwise.providers.llm import Ceiling, LLMRequest, LLMResponse
from haltwise.providers.pydantic_ai import bill
from haltwise.providers.pydantic_ai.boto import no_boto_retries
from haltwise.providers.pydantic_ai.failures import classified
from haltwise.providers.pydantic_ai.reply import ModelReply
from haltwise.providers.pydantic_ai.request import extra_body, translate
from haltwise.providers.wire.billing import CACHE_WRITE, BilledAdapter, Option
from haltwise.providers.wire.extra_body import output_cap


class PydanticAILLM(BilledAdapter):
    """A model that is reached through pydantic-ai, with one request for each call.

    Args:
        model: A pydantic-ai `Model`, or its name for one, such as "google:gemini-3-pro-preview".
            A name is looked up at first use, so it needs no key until then.
        price: By default the one that genai-prices lists for this model and host.
    """

    def __init__(self, model: Model | str, *, price: Price | None = None) -> None:
        if isinstance(model, str):
            if not all(parse_model_id(model)):
                raise UsageError(f"pydantic-ai names a model as 'provider:model', not {model!r}.")
        elif not isinstance(model, Model):
            given = type(model).__name__
            raise UsageError(f"PydanticAILLM takes a pydantic-ai Model or its name, not {given}.")
        elif isinstance(_innermost(model), FallbackModel):
            raise UsageError(
                "A FallbackModel sends requests that no budget would cover. Wrap each of its "
                "models in a PydanticAILLM, and give those to FallbackLLM."
            )
        require_type("price", price, Price)
        self._given, self._price = model, price
        self._thread = threading.local()
        self._held_open: dict[object, AsyncGenerator[None, None]] = {}

    def __repr__(self) -> str:
        return f"PydanticAILLM({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), price=self._price), (self._given,)

    @property
    def name(self) -> str:
        given = self._given
        return parse_model_id(given)[1] if isinstance(given, str) else given.model_name

    @property
    def provider(self) -> str:
        given = self._given
        return given.partition(":")[0] if isinstance(given, str) else given.system

    @property
    def url(self) -> str | None:
        model = self._available()
        return model.base_url if model else None

    @property
    def _settings(self) -> Mapping[str, Any]:
        model = self._available()
        return (model and model.settings) or {}

    def _cache_writes(self) -> Decimal | None:
        unasked = CACHE_WRITE if family_of(self.name).writes_cache else None
        return bill.cache_writes(self._settings) or unasked

    def _extra_body(self, config: LLMConfig) -> Mapping[str, Any]:
        return extra_body(self._settings, config)

    def _options(self, config: LLMConfig) -> Iterable[Option]:
        return [*super()._options(config), *bill.options_in(self._settings)]

    def output_limit(self, request: LLMRequest) -> int:
        own = self._settings.get("max_tokens")
        limits = (own, output_cap(request), family_of(self.name).max_output)
        return min(filter(None, limits), default=super().output_limit(request))

    def why_unbounded(self, config: LLMConfig, ceiling: Ceiling) -> str | None:
        model = self._available()
        if model and "max_tokens" in model.unsupported_settings:
            return "it takes no output cap."
        return super().why_unbounded(config, ceiling)

    def _model(self) -> Model:
        """A name gives each thread a model of its own, because event loops cannot share one."""
        if not hasattr(self._thread, "model"):
            try:
                self._thread.model = infer_model(self._given)
            except (UserError, ImportError) as error:
                raise LLMError(f"{self.name}: {error}", kind="bad_request") from None
        model: Model = self._thread.model
        return model

    def _available(self) -> Model | None:
        """None where its key is not set, so that a definition can be checked there."""
        try:
            return _innermost(self._model())
        except LLMError:
            return None

    async def _ask(self, request: LLMRequest, on_delta: OnDelta | None) -> LLMResponse:
        model = self._model()
        inner = _innermost(model)
        reply = ModelReply(request, on_delta is not None, over_network=inner.base_url is not None)
        await self._hold_open(model)
        with classified(self.name), no_boto_retries(inner):
            sent, origin, output_tool = translate(request, inner)
            async with model:
                if on_delta is None:
                    reply.take_whole(await model_request(model, **sent))
                else:
                    async with model_request_stream(model, **sent) as stream:
                        async for event in stream:
                            reply.take_event(event)
                            await on_delta.take_all(reply.news(output_tool))
                    reply.take_whole(stream.get())
        response = self._with_cost(reply.response(origin, output_tool), reply.tier, request.config)
        if on_delta:
            await on_delta.take_all(reply.last_news(response))
        return response

    async def _hold_open(self, model: Model) -> None:
        """Keep the model's connections until this event loop finalizes its generators.

        A model closes them when its last `async with` ends, and opens new ones at the next.
        """
        loop = running_loop()

        async def lifetime() -> AsyncGenerator[None, None]:
            try:
                async with model:
                    yield
            finally:
                del self._held_open[loop]

        if loop not in self._held_open:
            self._held_open[loop] = lifetime()
            await anext(self._held_open[loop])


def _innermost(model: Model) -> Model:
    while isinstance(model, WrapperModel):
        model = model.wrapped
    return model
