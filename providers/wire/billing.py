"""Where a model's plain price and output cap do not tell the whole bill."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

from haltwise.budgets.money import to_dollars
from haltwise.budgets.price import Price
from haltwise.budgets.prices import find_price
from haltwise.budgets.usage import TokenUsage
from haltwise.providers.config import LLMConfig
from haltwise.providers.families import family_of
from haltwise.providers.llm import Adapter, Ceiling, LLMRequest, LLMResponse
from haltwise.providers.tokens import request_bound
from haltwise.providers.wire.extra_body import reasoning_is_on
from haltwise.providers.wire.values import nested

CACHE_WRITE = Decimal("1.25")
"""What OpenAI and Anthropic bill for a cache write, as a multiple of the input rate."""

HOUR_CACHE_WRITE = Decimal(2)
"""The same for Anthropic's cache of one hour."""

_PRO_MODE_READS = 4
"""How many times the input's upper bound is reserved in pro mode, which reads it several times."""

# OpenRouter serves pro mode under names of its own. Older "-pro" models are models apart.
_PRO_MODE_NAME = r"gpt-[\d.]+-[a-z]+-pro\b"

# With these, one request has the server read or write tokens that it neither holds nor caps.
_UNSEEN_WORK = (
    *("compaction", "fallbacks", "mcp_servers", "native_tools", "preset"),
    *("web_search_options", "search_parameters", "enable_search"),
    *("previous_response_id", "conversation", "thread", "cached_content"),
)
_UNSEEN_WORK_NAME = r":online\b|@preset/|-search-api|(o\d|sonar).*-deep-research|groq/compound"

# These models search too, but only for a fee on each request.
_SEARCH_FEE_NAME = r"-search-preview|(^|perplexity/)sonar\b"

# OpenRouter's plugins, and its engines for PDFs, that have no fee and fetch nothing.
_FREE_PLUGINS = ("response-healing", "context-compression", "native", "cloudflare-ai", "pdf-text")

# Fields that leave the listed price behind, each with the values that do not.
_USUAL_RATES: dict[str, tuple[object, ...]] = {
    "service_tier": (
        *("auto", "default", "standard", "standard_only", "on_demand", "flex", "flex_only"),
        *("reserved", "pt_only", "pt_then_on_demand", "pt_then_flex"),  # Paid for in advance.
    ),
    "speed": ("standard",),
    "inference_geo": ("global",),
    "modalities": (["text"], ("text",)),
    "models": (),
}


class Option(NamedTuple):
    """A body field that the user asked for. `source` says where, as an error should name it."""

    field: str
    value: Any
    source: str


class BilledAdapter(Adapter):
    """A hosted model, whose bill depends on its name and on the options of a request."""

    _price: Price | None
    """The one that the user gave."""

    @abstractmethod
    def _cache_writes(self) -> Decimal | None:
        """The multiple of the input rate for cache writes, if any `LLMConfig` leads to them."""

    def _extra_body(self, config: LLMConfig) -> Mapping[str, Any]:
        return config.extra_body

    def _options(self, config: LLMConfig) -> Iterable[Option]:
        extra = self._extra_body(config)
        return [Option(name, value, f"{name!r} in extra_body") for name, value in extra.items()]

    @property
    def price(self) -> Price | None:
        return self._price_at(self._cache_writes())

    def count_tokens(self, request: LLMRequest) -> int | None:
        pro = re.search(_PRO_MODE_NAME, self.name) or any(
            nested({field: value}, "reasoning", "mode") == "pro"
            for field, value, _ in self._options(request.config)
        )
        return _PRO_MODE_READS * request_bound(request, family_of(self.name)) if pro else None

    def why_unbounded(self, config: LLMConfig, ceiling: Ceiling) -> str | None:
        reason = self._why_tokens_are_unbounded(config)
        return reason or (self._why_the_price_fails(config) if ceiling == "cost_budget" else None)

    def _why_tokens_are_unbounded(self, config: LLMConfig) -> str | None:
        family = family_of(self.name)
        if not family.caps_reasoning and reasoning_is_on(family, self._extra_body(config)):
            return (
                "its output cap does not cover its reasoning. Use a model that does not reason, or "
                'extra_body={"reasoning_effort": "none"} where the model takes that.'
            )
        unseen = "the provider bills for work that is neither in the request nor under its cap"
        if found := re.search(_UNSEEN_WORK_NAME, self.name):
            return f"with {found[0]!r} in its name, {unseen}. Use another model, or no ceiling."
        for option in filter(_asks_for_unseen_work, self._options(config)):
            return f"with {option.source}, {unseen}. Leave that out, or the ceiling."
        return None

    def _why_the_price_fails(self, config: LLMConfig) -> str | None:
        price = self.price
        if self._extra_body(config).get("cache_control") and self._price_under(config) != price:
            return (
                "with 'cache_control' in extra_body, cache writes cost more than its price says. "
                "Give the model price=Price(..., cache_write=...)."
            )
        if self._price:
            return None
        if re.search(_SEARCH_FEE_NAME, self.name) and not (price and price.per_request):
            return (
                "its searches have a fee that is not listed. "
                "Give the model price=Price(..., per_request=...)."
            )
        for option in filter(_asks_for_other_rates, self._options(config)):
            return (
                f"with {option.source}, its listed price does not apply. "
                "Give it the right price=Price(...)."
            )
        return None

    def _with_cost(
        self, answer: LLMResponse, tier: tuple[str, str] | None, config: LLMConfig
    ) -> LLMResponse:
        if answer.usage and (answer.usage.cache_write_tokens or tier):
            return replace(answer, usage=self._costed(answer.usage, tier, config))
        return answer

    def _costed(
        self, used: TokenUsage, tier: tuple[str, str] | None, config: LLMConfig
    ) -> TokenUsage:
        """`used`, with its cost if `tier` or the cache's life makes `price` wrong for it."""
        if tier:
            self._note_tier(self._price_at(self._cache_writes(), tier))
        applied, usual = self._price_under(config, tier), self.price
        if used.cost is None and applied and usual and applied.charge(used) != usual.charge(used):
            return replace(used, cost=float(to_dollars(applied.charge(used))))
        return used

    def _price_under(self, config: LLMConfig, tier: tuple[str, str] | None = None) -> Price | None:
        """The price of a request that writes the cache as `config` says."""
        if nested(self._extra_body(config), "cache_control", "ttl") == "1h":
            return self._price_at(HOUR_CACHE_WRITE, tier)
        return self._price_at(self._cache_writes() or CACHE_WRITE, tier)

    def _price_at(
        self, writes: Decimal | None, tier: tuple[str, str] | None = None
    ) -> Price | None:
        """The user's price, or else the one listed for `tier`. `writes` is as `_cache_writes`."""
        if self._price:
            return _with_cache_writes(self._price, writes, keep=True) if writes else self._price
        listed = find_price(self.name, self.url or "", tier)
        if listed and writes == HOUR_CACHE_WRITE:
            return _with_cache_writes(listed, HOUR_CACHE_WRITE, keep=False)
        return listed


def _with_cache_writes(price: Price, multiple: Decimal, keep: bool) -> Price:
    """`price`, with writes at `multiple` times the input rate. With `keep`, a stated rate stays."""
    stated = price.cache_write if keep else None
    return replace(
        price,
        cache_write=Decimal(str(price.input)) * multiple if stated is None else stated,
        tiers=tuple((at, _with_cache_writes(tier, multiple, keep)) for at, tier in price.tiers),
    )


def _asks_for_unseen_work(option: Option) -> bool:
    field, value, _ = option
    if value is None or value is False:
        return False
    if field == "context_management":
        return "compact" in str(value)
    if field == "plugins":
        return not (isinstance(value, list | tuple) and all(map(_is_free_plugin, value)))
    return field in _UNSEEN_WORK


def _is_free_plugin(plugin: Any) -> bool:
    name = nested(plugin, "id")
    if name == "file-parser":
        name = nested(plugin, "pdf", "engine")
    return name in _FREE_PLUGINS or nested(plugin, "enabled") is False


def _asks_for_other_rates(option: Option) -> bool:
    field, value, _ = option
    if field == "prompt_cache_options":
        return nested(value, "ttl") not in (None, "30m")
    return field in _USUAL_RATES and value not in (None, *_USUAL_RATES[field])
