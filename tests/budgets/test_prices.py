import random
from datetime import UTC, datetime

import pytest
from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot

from haltwise.budgets.money import to_atto
from haltwise.budgets.price import Price
from haltwise.budgets.prices import find_price, listed_price
from haltwise.budgets.usage import TokenUsage

NOON = datetime(2026, 6, 1, 12, tzinfo=UTC)
PROVIDERS = {provider.id: provider for provider in get_snapshot().providers}


def their_charge(sheet, used):
    usage = Usage(
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        cache_read_tokens=used.cached_input_tokens,
        cache_write_tokens=used.cache_write_tokens,
    )
    return to_atto(sheet.calc_price(usage)["total_price"])


@pytest.mark.parametrize(
    "name", ["openai", "azure", "anthropic", "google", "groq", "mistral", "deepseek", "openrouter"]
)
def test_a_charge_is_what_genai_prices_gives_at_the_dearest_hour(name):
    chance, compared = random.Random(name), 0
    for model in PROVIDERS[name].models:
        if (price := listed_price(model, NOON.date())) is None:
            continue
        hours = [model.get_prices(NOON.replace(hour=hour)) for hour in range(24)]
        sheets = {id(sheet): sheet for sheet in hours}.values()
        edges = [start + step for start, _ in price.tiers for step in (0, 1)]
        for sent in (chance.randrange(1, 9999), 900_000, *edges):
            read, written = chance.randrange(sent // 2 + 1), chance.randrange(sent // 2 + 1)
            used = TokenUsage(sent, chance.randrange(9999), read, written)
            theirs = max(their_charge(sheet, used) for sheet in sheets)
            if any(sheet.input_image_mtok or sheet.output_reasoning_mtok for sheet in sheets):
                assert price.charge(used) >= theirs, model.id
            else:
                # A rate that is finer than an attodollar a token is rounded up.
                assert 0 <= price.charge(used) - theirs <= sent + used.output_tokens, model.id
            compared += 1
    assert compared >= 10


def test_a_model_is_found_by_its_alias_at_a_host_that_lists_it():
    price = find_price("GPT-4o-2024-08-06", "https://api.openai.com/v1")
    assert price == Price(2.5, 10, cached_input=1.25, cache_write=2.5)
    assert find_price("gpt-4o", "https://mine.openai.azure.com/openai/v1") == price


@pytest.mark.parametrize(
    ("model", "url"),
    [
        ("gpt-4o", "https://example.net/v1"),
        ("gpt-4o", "https://api.openai.com.example.net/v1"),
        ("gpt-4o", "http://127.0.0.1:9/v1"),
        ("no-such-model", "https://api.openai.com/v1"),
        ("tts-1", "https://api.openai.com/v1"),
        ("openrouter/auto", "https://openrouter.ai/api/v1"),
    ],
)
def test_what_is_not_listed_by_the_token_has_no_price_rather_than_zero(model, url):
    assert find_price(model, url) is None
