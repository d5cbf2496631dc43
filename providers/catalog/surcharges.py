"""Surcharges that vendors add to a model's listed rates."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from agentloop.values.usage import Price, to_decimal


def get_regional_multiplier(is_regional_host: bool, extra_body: Mapping[str, Any]) -> Decimal:
    """Return the price multiplier: 1.1 for a request restricted to one region, or else 1."""
    is_regional = is_regional_host or extra_body.get("inference_geo") not in (None, "global")
    return Decimal("1.1" if is_regional else 1)


def has_long_cache_ttl(extra_body: Mapping[str, Any]) -> bool:
    cache_options = extra_body.get("cache_control") or extra_body.get("prompt_cache_options")
    return isinstance(cache_options, Mapping) and cache_options.get("ttl") in ("1h", "12h")


def add_cache_write_rate(price: Price, extra_body: Mapping[str, Any]) -> Price:
    """Derive `cache_write` from the input rate. Anthropic and OpenAI use the same multipliers."""
    multiplier = Decimal(2 if has_long_cache_ttl(extra_body) else "1.25")
    return replace(price, cache_write=multiplier * to_decimal(price.input))
