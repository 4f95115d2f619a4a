"""Models by name, such as "openai:gpt-5-mini"."""

from __future__ import annotations

import re
import unicodedata
from importlib import import_module

from haltwise.budgets.errors import UsageError
from haltwise.providers.families import family_of
from haltwise.providers.http.vendors import VENDORS, vendor_named
from haltwise.providers.llm import LLM

_RESPONSES = {"openai-responses": None, "azure-responses": "azure"}
_OTHERS = ("local", "pydantic-ai", *_RESPONSES)
_FAMILIES = {"claude": "anthropic", "gemini": "gemini", "deepseek": "deepseek"}


def resolve_llm(name: str) -> LLM:
    """The model that "provider:model", "local" or "local:<file or hub id>" names.

    It needs no key and makes no request. An OpenAI model gets the API on which it can use tools.
    """
    provider, colon, model = name.partition(":")
    if provider == "local":
        local: LLM = import_module("haltwise.providers.local").LocalLLM(model or None)
        return local
    if provider == "pydantic-ai":
        wrapped: LLM = import_module("haltwise.providers.pydantic_ai").PydanticAILLM(model)
        return wrapped
    if not colon or not model or not (name.isprintable() and model == model.strip()):
        raise UsageError(
            f"Name a model as 'local' or 'provider:model', such as {_meant(name)!r}, not {name!r}."
        )
    if provider in ("openai", "azure") and not family_of(model).takes_tools_on_chat(None):
        provider += "-responses"
    if provider in _RESPONSES:
        from haltwise.providers.wire.responses import OpenAIResponses

        return OpenAIResponses(model, vendor=_RESPONSES[provider])
    vendor = vendor_named(provider, _OTHERS)
    if vendor.name == "anthropic":
        from haltwise.providers.wire.messages import AnthropicMessages

        return AnthropicMessages(model)
    from haltwise.providers.wire.chat import OpenAIChat

    # OPENAI_BASE_URL may point at any compatible server, so there the host tells the vendor.
    return OpenAIChat(model, vendor=None if vendor.name == "openai" else vendor.name)


def _meant(name: str) -> str:
    """The likeliest name that works, for one that does not."""
    from difflib import get_close_matches

    typed = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name))).strip()
    first, *rest = re.split(r"\s*[:/\s]\s*", typed, maxsplit=1)
    provider, model = first.lower(), "".join(rest)
    if get_close_matches(provider, ["local"], cutoff=0.75):
        return f"local:{model}" if model else "local"
    if provider in VENDORS or provider in _OTHERS:
        return f"{provider}:{model or '<model>'}"
    if "/" in typed or typed.lower().endswith(".gguf"):
        return f"local:{typed}"
    if typed.endswith(":"):
        return f"{typed}<model>"
    return f"{_FAMILIES.get(provider.partition('-')[0], 'openai')}:{typed or '<model>'}"
