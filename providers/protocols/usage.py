"""Parsing of the token counts and costs that servers report."""

from decimal import Decimal
from typing import Any

from agentloop.providers.protocols.json_values import JsonObject
from agentloop.values.usage import Usage, to_decimal


def get_token_count(counts: JsonObject, *names: str) -> int:
    """Return the first valid value in `counts` under one of `names`, or 0."""
    for name in names:
        if (count := counts.get(name)) and _is_valid_amount(count):
            return int(count)
    return 0


def _is_valid_amount(value: Any) -> bool:
    return type(value) in (int, float) and bool(0 < value < 10**15)


def parse_openai_usage(usage: JsonObject, input_field: str, output_field: str) -> Usage:
    """Parse the usage of either OpenAI protocol, given its input and output field names."""
    flattened = (
        usage
        | (usage.get(f"{input_field}_details") or {})
        | (usage.get(f"{output_field}_details") or {})
    )
    flattened |= {name: count for name, count in usage.items() if count}
    input_tokens = get_token_count(usage, input_field)
    cached_tokens = get_token_count(flattened, "cached_tokens", "prompt_cache_hit_tokens")
    reasoning_tokens = get_token_count(flattened, "reasoning_tokens")
    return Usage(
        # Some hosts exclude cached tokens from the input count.
        input_tokens + cached_tokens if cached_tokens > input_tokens else input_tokens,
        # Some hosts include reasoning tokens in `total_tokens` but not in the output count.
        max(
            get_token_count(usage, output_field),
            get_token_count(usage, "total_tokens") - input_tokens,
            reasoning_tokens,
        ),
        cached_tokens,
        get_token_count(flattened, "cache_write_tokens", "cache_creation_input_tokens"),
        reasoning_tokens,
        cost_usd=_parse_reported_cost(usage),
    )


def _parse_reported_cost(usage: JsonObject) -> Decimal | None:
    """Return the reported cost in USD. Ignore 0, which resellers send as a placeholder."""
    if usage.keys().isdisjoint(("cost", "is_byok", "cost_in_usd_ticks")):
        return None
    cost = usage.get("cost")
    amounts: list[Any] = [cost.get("total_cost") if isinstance(cost, dict) else cost]
    if usage.get("is_byok"):  # `cost` is only the gateway's fee; add the upstream cost.
        amounts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    cost_usd = sum(map(to_decimal, filter(_is_valid_amount, amounts)), Decimal(0))
    return cost_usd or Decimal(get_token_count(usage, "cost_in_usd_ticks")).scaleb(-10) or None
