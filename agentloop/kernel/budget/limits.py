"""Resolution of a run's effective limits."""

from collections.abc import Sequence
from typing import NamedTuple

from agentloop.values.budget import PER_TOOL_PREFIX, Amount, Budget

DEFAULT_TURNS = 100
MODEL_KEYS = ("usd", "tokens", "input_tokens", "output_tokens", "model_calls")
"""The limits on model calls, in the order in which simultaneous causes are reported."""
METERED_KEYS = MODEL_KEYS[:4]
INPUT_KEYS = MODEL_KEYS[:3]


class EffectiveLimits(NamedTuple):
    limits: dict[str, Amount]
    clamped_keys: tuple[str, ...]
    has_default_turn_limit: bool


def resolve_limits(layers: Sequence[Budget | None], ceiling: Budget | None) -> EffectiveLimits:
    """For each key, take the last of `layers` that sets it, and clamp it to `ceiling`."""
    merged: dict[str, Amount | None] = {}
    for layer in filter(None, layers):
        if layer.calls_per_tool is None:
            merged = {key: n for key, n in merged.items() if not key.startswith(PER_TOOL_PREFIX)}
        merged |= layer.limits
    has_default_turn_limit = "turns" not in merged
    clamped_keys = []
    for key, maximum in ceiling.limits.items() if ceiling else ():
        requested = merged.get(key, DEFAULT_TURNS if key == "turns" else None)
        if maximum is not None and (requested is None or requested > maximum):
            clamped_keys.append(key)
            has_default_turn_limit &= key != "turns"
            merged[key] = maximum
    merged.setdefault("turns", DEFAULT_TURNS)
    limits = {key: n for key, n in merged.items() if n is not None}
    return EffectiveLimits(limits, tuple(clamped_keys), has_default_turn_limit)
