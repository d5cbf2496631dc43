"""The context strategy: it estimates sizes, and plans a compaction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from agentloop.messages import Message


class Size(NamedTuple):
    """Input tokens."""

    likely: int
    """The central estimate, which decides when to compact."""
    high: int
    """The upper bound, which is reserved against budgets."""


@dataclass(frozen=True, slots=True)
class OldStep:
    """Messages that the model has received and that are kept or removed together."""

    messages: tuple[Message, ...]
    tokens: int
    stubbed_tokens: int
    """Its size with each tool result replaced by a one-line stub."""


class Plan(NamedTuple):
    """Both numbers count steps from the oldest."""

    summarise: int = 0
    """The number of steps that a summary replaces."""
    stub: int = 0
    """The number of steps up to which tool results are stubbed."""


class ContextStrategy(Protocol):
    """Both methods are pure. The kernel calibrates estimates by usage, and applies plans."""

    def estimate(self, message: Message, model: str) -> Size:
        """Estimate the size of `message` for the model `vendor:model`."""

    def plan(self, steps: Sequence[OldStep], target: int) -> Plan:
        """Return a plan that reduces `steps`, oldest first, to `target` tokens."""
