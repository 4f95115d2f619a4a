"""A pydantic-ai model's settings, as the body fields that decide its bill."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from haltwise.providers.wire.billing import CACHE_WRITE, HOUR_CACHE_WRITE, Option


def cache_writes(settings: Mapping[str, Any]) -> Decimal | None:
    """The multiple of the input rate for the cache writes that `settings` ask for, if any."""
    caching = [value for name, value in settings.items() if _asks_for_caching(name, value)]
    if not caching:
        return None
    return HOUR_CACHE_WRITE if "'1h'" in str(caching) else CACHE_WRITE


def _asks_for_caching(name: str, value: object) -> bool:
    return "cache" in name.split("_") and value not in (None, False)


def options_in(settings: Mapping[str, Any]) -> Iterator[Option]:
    for name, value in settings.items():
        if value:
            for field, sent in _fields(name, value).items():
                yield Option(field, sent, f"the setting {name!r}")


def _fields(name: str, value: Any) -> Mapping[str, Any]:
    """Most settings are a field's name after their service's, as `anthropic_speed` is."""
    match name, value:
        case "openai_reasoning_mode", _:
            return {"reasoning": {"mode": value}}
        case "openai_conversation_id", _:
            return {"conversation": value}
        case "bedrock_service_tier", {"type": tier}:
            return {"service_tier": tier}
        case "service_tier" | "google_cloud_service_tier", _:
            return {"service_tier": value}
        case "bedrock_performance_configuration", {"latency": speed}:
            return {"speed": speed}
        case "bedrock_additional_model_requests_fields", dict(fields):
            return fields
        case "cache", "12h" | {"retention": "12h"}:
            return {"prompt_cache_options": {"ttl": "12h"}}
    return {name.partition("_")[2]: value}
