"""Token usage and prices."""

from dataclasses import dataclass, fields
from decimal import Decimal

from agentloop.errors import MisuseError
from agentloop.util.validation import is_finite_number

MILLION = 1_000_000


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    """Cache reads and writes included."""
    output_tokens: int = 0
    """Reasoning included."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    cost_usd: Decimal | None = None
    """`None` unless every model call had a price."""
    estimated_tokens: int = 0
    """The part of `total_tokens` that no provider reported."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        if self.cost_usd is not None and other.cost_usd is not None:
            cost: Decimal | None = self.cost_usd + other.cost_usd
        elif self.cost_usd is None:
            cost = None if self.model_calls else other.cost_usd
        else:
            cost = None if other.model_calls else self.cost_usd
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.model_calls + other.model_calls,
            self.tool_calls + other.tool_calls,
            cost,
            self.estimated_tokens + other.estimated_tokens,
        )


@dataclass(frozen=True, slots=True)
class Price:
    """US dollars per million tokens. A cache rate that is omitted is the input rate."""

    input: float | Decimal
    output: float | Decimal
    cache_read: float | Decimal | None = None
    cache_write: float | Decimal | None = None
    request: float | Decimal = 0
    """Dollars for each request, on top of its tokens."""

    def __post_init__(self) -> None:
        for key in (f.name for f in fields(self)):
            rate = getattr(self, key)
            if rate is None and key.startswith("cache"):
                continue
            if not (is_finite_number(rate) and rate >= 0):
                raise MisuseError(f"Price({key}=) must be a number of at least 0, not {rate!r}.")
            object.__setattr__(self, key, to_decimal(rate))

    def compute_cost(self, usage: Usage) -> Decimal:
        read, written = usage.cache_read_tokens, usage.cache_write_tokens
        tokens = (
            max(usage.input_tokens - read - written, 0) * to_decimal(self.input)
            + read * to_decimal(self.input if self.cache_read is None else self.cache_read)
            + written * to_decimal(self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * to_decimal(self.output)
        )
        return tokens / MILLION + to_decimal(self.request)

    def get_max_input_rate(self) -> Decimal:
        """Return the highest rate that an input token can have, cached or not."""
        return max(
            to_decimal(rate or 0) for rate in (self.input, self.cache_read, self.cache_write)
        )


def to_decimal(number: float | Decimal) -> Decimal:
    """Convert by the shortest representation: 0.1 gives exactly 0.1."""
    return number if isinstance(number, Decimal) else Decimal(str(number))
