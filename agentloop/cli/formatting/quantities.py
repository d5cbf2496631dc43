"""Formatting of counts, costs, durations and timestamps."""

from datetime import datetime
from decimal import Decimal

from agentloop import Usage
from agentloop.values.budget import Amount


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_usd(cost: Amount | float) -> str:
    """Round to cents, or to three significant digits below $1, so that only 0 is $0.00."""
    cost = Decimal(str(cost))
    precision = max(2, 2 - cost.adjusted()) if cost else 2
    integer_part, _, fraction = f"{cost:,.{precision}f}".partition(".")
    return f"${integer_part}.{fraction.rstrip('0'):0<2}"


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, remainder = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {remainder} s"
    return f"{minutes // 60} h {minutes % 60} min"


def format_amount(key: str, value: Amount | float) -> str:
    """Format a spend or a limit in the unit of the `Budget` field `key`."""
    if key == "usd":
        return format_usd(value)
    return format_duration(float(value)) if key == "seconds" else f"{value:,.0f}"


def format_timestamp(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).isoformat(" ", "seconds")


def format_usage(usage: Usage, limits: dict[str, Amount]) -> str:
    """Return `tokens: spent/limit`, followed by the cost if it is known."""
    text = f"tokens: {usage.total_tokens}"
    if "tokens" in limits:
        text += f"/{limits['tokens']}"
    if usage.cost_usd is not None:
        text += f" · cost: {format_usd(usage.cost_usd)}"
        if "usd" in limits:
            text += f"/{format_usd(limits['usd'])}"
    return text
