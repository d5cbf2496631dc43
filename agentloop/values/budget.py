"""Limits on what runs may spend."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Any

from agentloop.errors import MisuseError
from agentloop.util.globs import matches_any_glob
from agentloop.util.validation import is_finite_number, is_valid_name
from agentloop.values.usage import Usage, to_decimal

Amount = int | Decimal
Spend = Mapping[str, Amount]
"""Amounts under `Budget`'s keys. The calls of each tool are under `calls_per_tool:<name>`."""
Limits = Mapping[str, Amount]
"""Limits under `Budget`'s keys. A limit on a pattern is under `calls_per_tool:<pattern>`."""

PER_TOOL_PREFIX = "calls_per_tool:"


INHERIT = sentinel("INHERIT")
"""The value of an omitted key."""


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Budget:
    """Maximum billed usage. An omitted key inherits; `None` is no limit.

    `turns` counts one node. Every other key covers its descendants too.
    """

    tokens: int | INHERIT | None = INHERIT
    input_tokens: int | INHERIT | None = INHERIT
    output_tokens: int | INHERIT | None = INHERIT
    usd: float | Decimal | INHERIT | None = INHERIT
    seconds: float | INHERIT | None = INHERIT
    turns: int | INHERIT | None = INHERIT
    model_calls: int | INHERIT | None = INHERIT
    tool_calls: int | INHERIT | None = INHERIT
    calls_per_tool: Mapping[str, int | None] | INHERIT | None = INHERIT
    """Calls of all the tools that match a glob, such as `{"search_*": 5}`."""
    limits: Mapping[str, Amount | None] = field(init=False, compare=False)
    """The keys that were set, flattened and with exact numbers."""

    def __post_init__(self) -> None:
        limits = self.to_dict()
        patterns = limits.pop("calls_per_tool", None)
        if not isinstance(patterns, Mapping | None):
            raise MisuseError("Budget(calls_per_tool=) takes a mapping, such as {'search_*': 5}.")
        limits |= {f"{PER_TOOL_PREFIX}{pattern}": n for pattern, n in (patterns or {}).items()}
        object.__setattr__(
            self, "limits", {key: _validate_limit(key, n) for key, n in limits.items()}
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that were set, so that `Budget(**budget.to_dict()) == budget`."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.init}
        return {key: value for key, value in values.items() if value is not INHERIT}

    def __repr__(self) -> str:
        return f"Budget({', '.join(f'{key}={n!r}' for key, n in self.to_dict().items())})"


def _validate_limit(key: str, limit: Any) -> Amount | None:
    if limit is None:
        return None
    is_integer = key not in ("usd", "seconds")
    if not is_finite_number(limit) or limit <= 0 or (is_integer and limit != int(limit)):
        expected = "an integer" if is_integer else "a number"
        raise MisuseError(f"The limit {key} must be {expected} above 0 or None, not {limit!r}.")
    return int(limit) if is_integer else to_decimal(limit)


@dataclass(frozen=True, slots=True)
class SharedBudget:
    """One budget for all runs that name it. The store keeps its spend; the caller sets limits."""

    name: str
    budget: Budget

    def __post_init__(self) -> None:
        if not is_valid_name(self.name):
            raise MisuseError(f"A SharedBudget needs a printable name, not {self.name!r}.")
        if not isinstance(self.budget, Budget):
            raise MisuseError(f"SharedBudget({self.name!r}) needs a Budget, not {self.budget!r}.")
        for key in ("turns", "seconds"):
            if self.budget.limits.get(key) is not None:
                raise MisuseError(f"{key} cannot be shared; set it in the run's own Budget.")

    @property
    def limits(self) -> Limits:
        return {key: n for key, n in self.budget.limits.items() if n is not None}


def get_usage_spend(usage: Usage) -> dict[str, Amount]:
    """Return the amounts that the model calls in `usage` are charged to a budget."""
    return {
        "usd": usage.cost_usd or 0,
        "tokens": usage.total_tokens,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "model_calls": usage.model_calls,
    }


def get_tool_call_spend(tool: str) -> dict[str, Amount]:
    """Return the amounts that one call of `tool` is charged to a budget."""
    return {"tool_calls": 1, PER_TOOL_PREFIX + tool: 1}


def add_spend(total: dict[str, Amount], spend: Spend, sign: int = 1) -> None:
    for key, amount in spend.items():
        total[key] = total.get(key, 0) + sign * amount


def get_used_amount(spend: Spend, key: str) -> Amount:
    """Return the amount of `spend` that counts against the limit under `key`."""
    if key.startswith(PER_TOOL_PREFIX):
        return sum(n for name, n in spend.items() if matches_any_glob(name, (key,)))
    return spend.get(key, 0)
