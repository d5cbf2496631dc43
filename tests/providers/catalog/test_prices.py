"""Catalog prices, surcharges and price overrides."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from agentloop.provider import ModelSettings
from agentloop.providers import Price
from agentloop.providers.catalog import prices
from agentloop.providers.presets import PRESETS
from tests.providers.support import describe_model


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("anthropic:claude-sonnet-4-5-my-tune", {}),
        ("openai:claude-sonnet-4-5", {}),
        ("openai:gpt-4o", {"base_url": "http://box.test/v1"}),
        ("ollama:gpt-oss-20b", {}),
    ],
)
async def test_inexact_name_or_other_host_has_no_price(model, options):
    assert (await describe_model(model, **options)).price is None


def test_every_catalog_id_resolves_to_its_entry():
    for vendor in {preset.catalog_id for preset in PRESETS.values()} - {None}:
        [catalog_provider] = [provider for provider in prices.providers if provider.id == vendor]
        for entry in catalog_provider.models:
            assert prices.find_entry(vendor, entry.id).id.lower() == entry.id.lower()
            price = prices.build_price_function(entry, {}, is_regional=False)
            assert price is None or price(0).output >= 0


async def test_price_has_input_tiers_and_cache_rates():
    price = (await describe_model("gemini:gemini-2.5-pro")).price
    assert (price(200_000).output, price(200_001).output) == (10, 15)
    claude = (await describe_model("anthropic:claude-sonnet-4-5")).price(9)
    assert (claude.cache_read, claude.cache_write) == (Decimal("0.3"), Decimal("3.75"))


async def test_premium_service_tier_has_its_own_price_or_none(monkeypatch):
    monkeypatch.setattr(prices, "time", datetime(2027, 1, 2, tzinfo=UTC).timestamp)
    standard, priority, unlisted = [
        (
            await describe_model(
                "openai:gpt-5", settings=ModelSettings(extra_body={"service_tier": tier})
            )
        ).price
        for tier in ("auto", "priority", "ultrafast")
    ]
    assert (standard(9).output, priority(9).output, unlisted) == (10, 20, None)


async def test_existing_provider_applies_dated_price_change(monkeypatch):
    price = (await describe_model("gemini:gemini-2.5-pro")).price
    before = price(9).output
    monkeypatch.setattr(prices, "time", datetime(2027, 1, 2, tzinfo=UTC).timestamp)
    assert (before, price(9).output) == (10, Decimal("7.5"))


async def test_connect_arguments_override_catalog():
    price = Price(1, 2)
    info = await describe_model(
        "openai:gpt-4o", price=price, context_window=900, max_output_tokens=70
    )
    assert (info.price(5), info.context_window, info.max_output_tokens) == (price, 900, 70)


@pytest.mark.parametrize(
    ("model", "custom_price", "cache_write_rate"),
    [
        ("anthropic:claude-sonnet-4-5", Price(4, 20), 5),
        ("openrouter:anthropic/claude-opus-5.6", Price(4, 20, cache_read=1), 5),
        ("openai:gpt-5.6-sol", Price(4, 20), 5),
        ("azure:our-deployment", Price(4, 20), 5),
        ("anthropic:claude-sonnet-4-5", Price(4, 20, cache_write=4), 4),
        ("openai:gpt-5.5", Price(4, 20), None),
    ],
)
async def test_custom_price_gets_default_cache_write_rate(
    model, custom_price, cache_write_rate, cloud_environment
):
    assert (await describe_model(model, price=custom_price)).price(
        9
    ).cache_write == cache_write_rate


@pytest.mark.parametrize(
    ("model", "extra_body", "rates"),
    [
        ("anthropic:claude-opus-5-6", {"inference_geo": "global"}, "4 5 20"),
        ("anthropic:claude-opus-5-6", {"inference_geo": "us"}, "4.4 5.5 22"),
        ("anthropic:claude-opus-5-6", {"cache_control": {"ttl": "1h"}}, "4 8 20"),
        ("openai:gpt-6.2-sol", {"prompt_cache_options": {"ttl": "12h"}}, "2 4 10"),
        ("gemini:gemini-4-argon", {"serviceTier": "priority"}, "7.2 0 36"),
        ("openrouter:openai/gpt-5", {"models": ["openai/gpt-5-pro"]}, None),
    ],
)
async def test_extra_body_surcharges_are_included_in_price(model, extra_body, rates, monkeypatch):
    monkeypatch.setattr(prices, "time", datetime(2027, 1, 2, tzinfo=UTC).timestamp)
    price = (await describe_model(model, settings=ModelSettings(extra_body=extra_body))).price
    actual_rates = price and [price(9).input, price(9).cache_write or 0, price(9).output]
    assert actual_rates == (rates and [Decimal(rate) for rate in rates.split()])


@pytest.mark.parametrize(
    ("model", "host", "multiplier"),
    [
        ("openai:gpt-5.5", "eu.api.openai.com", "1.1"),
        ("openai:gpt-5.2", "eu.api.openai.com", "1"),
        ("vertex:claude-opus-4-6", "aiplatform.eu.rep.googleapis.com", "1.1"),
        ("vertex:gemini-3.5-flash", "us-east5-aiplatform.googleapis.com", "1.1"),
        ("vertex:gemini-2.5-flash", "us-east5-aiplatform.googleapis.com", "1"),
    ],
)
async def test_regional_surcharge_applies_to_newer_models(model, host, multiplier):
    global_host = "api.openai.com" if "openai" in host else "aiplatform.googleapis.com"
    standard, regional = [
        (await describe_model(model, base_url=f"https://{api_host}/v1")).price(9)
        for api_host in (global_host, host)
    ]
    assert (
        regional.output / standard.output == regional.input / standard.input == Decimal(multiplier)
    )
