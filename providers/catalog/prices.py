"""Prices and context windows from genai-prices, imported on first use and used offline."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, lru_cache
from time import time
from typing import Any

from genai_prices.data import providers
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices

from agentloop.providers.catalog import surcharges
from agentloop.values.usage import Price

_SNAPSHOT_SUFFIX = re.compile(r"([-@]20\d\d-?\d\d-?\d\d)?(-v\d+:\d+|-00\d|-latest)?$")
_VARIANT_KEYS_BY_FIELD = {
    "service_tier": "service_tier",
    "serviceTier": "service_tier",
    "speed": "speed",
}
_VARIANTS_WITHOUT_SURCHARGE = ("auto", "default", "standard", "standard_only", "on_demand", "flex")
_PRICE_PERIOD_SECONDS = 1800  # Off-peak rates begin and end on the half hour.


@cache
def find_entry(vendor: str, model: str) -> ModelInfo | None:
    """Find the entry for an id, alias or dated snapshot. genai-prices matches too broadly."""
    providers_by_id = {provider.id: provider for provider in providers}
    provider_ids = [vendor, *(providers_by_id[vendor].fallback_model_providers or ())]
    entries = [
        entry for provider_id in provider_ids for entry in providers_by_id[provider_id].models
    ]
    name = model.lower().removeprefix("models/")
    base_name = _SNAPSHOT_SUFFIX.sub("", name)
    matchers: list[Callable[[ModelInfo], bool]] = [
        lambda entry: entry.id.lower() == name,
        lambda entry: _is_alias(entry.match, name),
        lambda entry: entry.id.lower() == base_name or _is_alias(entry.match, base_name),
        lambda entry: any(
            name.startswith(alias) for alias in _list_snapshot_aliases(entry.match, base_name)
        ),
        # Bedrock serves undated ids that the catalog lists only with their date.
        lambda entry: vendor == "aws" and bool(_list_snapshot_aliases(entry.match, name)),
    ]
    return next((entry for matcher in matchers for entry in entries if matcher(entry)), None)


def _iter_aliases(clause: Any) -> Iterator[str]:
    for subclause in getattr(clause, "or_", ()):
        yield from _iter_aliases(subclause)
    for kind in ("equals", "starts_with", "ends_with", "contains"):
        if alias := getattr(clause, kind, None):
            yield alias.lower()


def _is_alias(clause: Any, name: str) -> bool:
    if pattern := getattr(clause, "regex", None):
        return re.fullmatch(pattern, name) is not None
    if subclauses := getattr(clause, "or_", None):
        return any(_is_alias(subclause, name) for subclause in subclauses)
    return name in _iter_aliases(clause)


def _list_snapshot_aliases(clause: Any, base_name: str) -> list[str]:
    return [
        alias for alias in _iter_aliases(clause) if _SNAPSHOT_SUFFIX.sub("", alias) == base_name
    ]


def build_price_function(
    entry: ModelInfo, extra_body: Mapping[str, Any], is_regional: bool
) -> Callable[[int], Price] | None:
    """Return a function from input tokens to `Price`, or `None` if `extra_body` has no price."""
    variant = {
        key: str(extra_body[name]).lower()
        for name, key in _VARIANT_KEYS_BY_FIELD.items()
        if extra_body.get(name)
    }
    listed_variants = [
        pair for price_variant in entry.price_variants or () for pair in price_variant.when.items()
    ]
    if any(
        pair not in listed_variants and pair[1] not in _VARIANTS_WITHOUT_SURCHARGE
        for pair in variant.items()
    ):
        return None
    if extra_body.get("models"):  # OpenRouter may route the request to any model in this list.
        return None

    @lru_cache(maxsize=1)
    def get_tiers(period: int) -> list[tuple[int, Price]]:
        rates = entry.get_prices(
            datetime.fromtimestamp(period * _PRICE_PERIOD_SECONDS, UTC), variant
        )
        return _build_tiers(
            rates, extra_body, surcharges.get_regional_multiplier(is_regional, extra_body)
        )

    def get_price(input_tokens: int) -> Price:
        tiers = get_tiers(int(time()) // _PRICE_PERIOD_SECONDS)
        return next(rates for threshold, rates in tiers if input_tokens > threshold)

    return get_price if get_tiers(int(time()) // _PRICE_PERIOD_SECONDS) else None


def _build_tiers(
    rates: ModelPrice, extra_body: Mapping[str, Any], multiplier: Decimal
) -> list[tuple[int, Price]]:
    """Return (input token threshold, price) pairs, largest first, or [] without token rates."""
    if rates.input_mtok is None or rates.output_mtok is None:
        return []
    request_rate = (_get_tier_rate(0, rates.requests_kcount) or Decimal(0)) / 1000
    token_rates = (
        rates.input_mtok,
        rates.output_mtok,
        rates.cache_read_mtok,
        rates.cache_write_mtok,
    )
    has_long_ttl = surcharges.has_long_cache_ttl(extra_body)

    def build_tier_price(threshold: int) -> Price:
        base_rates = (_get_tier_rate(threshold, token_rate) for token_rate in token_rates)
        input_rate, output_rate, cache_read_rate, cache_write_rate = (
            rate and rate * multiplier for rate in base_rates
        )
        price = Price(input_rate, output_rate, cache_read_rate, cache_write_rate, request_rate)
        return surcharges.add_cache_write_rate(price, extra_body) if has_long_ttl else price

    thresholds = {
        tier.start for rate in token_rates if isinstance(rate, TieredPrices) for tier in rate.tiers
    }
    return [
        (threshold, build_tier_price(threshold))
        for threshold in sorted({-1, *thresholds}, reverse=True)
    ]


def _get_tier_rate(threshold: int, rate: Decimal | TieredPrices | None) -> Any:
    if not isinstance(rate, TieredPrices):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if tier.start <= threshold), rate.base)
