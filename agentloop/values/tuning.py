"""The kernel's numeric settings."""

from dataclasses import dataclass, fields

from agentloop.errors import MisuseError
from agentloop.util.validation import is_finite_number

_MAY_BE_ZERO = (
    "retries",
    "corrections",
    "cap_doublings",
    "overflow_retries",
    "max_depth",
    "stop_grace",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    """The defaults suit unattended runs. Times are in seconds."""

    retries: int = 4
    backoff: float = 0.5
    """The delay before the first retry. It doubles, and jitter subtracts up to half."""
    rate_limit_wait: float = 300.0
    """The maximum total time that one model call waits on rate limits."""
    corrections: int = 3
    output_cap: int = 16_384
    cap_doublings: int = 2
    useful_cap: int = 1024
    """The lowest output token limit that a budget sets, unless the input is smaller."""
    warn_at: float = 0.8
    context_window: int = 100_000
    """For a model whose context window is unknown."""
    overflow_retries: int = 3
    result_bytes: int = 64 << 10
    parallel_calls: int = 16
    max_depth: int = 3
    max_children: int = 64
    """In a whole tree of runs."""
    stop_grace: float = 5.0
    """How long a started write that is not idempotent may continue after a stop."""
    save_timeout: float = 5.0
    """How long an interrupted run tries to save its last entries."""

    def __post_init__(self) -> None:
        for f in fields(self):
            value, may_be_zero = getattr(self, f.name), f.name in _MAY_BE_ZERO
            is_number = type(value) is int if f.type is int else is_finite_number(value)
            if not is_number or value < 0 or not (value or may_be_zero):
                expected = "an integer" if f.type is int else "a number"
                bound = "of at least 0" if may_be_zero else "above 0"
                raise MisuseError(f"Tuning({f.name}=) must be {expected} {bound}, not {value!r}.")
