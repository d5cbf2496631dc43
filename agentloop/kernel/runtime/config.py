"""The immutable settings of a loop, and of one call of `run_node`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentloop.context import ContextStrategy
from agentloop.events import EventSink
from agentloop.nodes.spec import NodeSpec
from agentloop.provider import Provider
from agentloop.store import Store
from agentloop.util.clock import Clock
from agentloop.util.redaction import Redactor
from agentloop.values.approval import Policy
from agentloop.values.budget import Budget, Limits, SharedBudget
from agentloop.values.capability import Capability
from agentloop.values.tuning import Tuning


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class LoopDependencies:
    """The arguments of `AgentLoop`, which all its runs share."""

    provider: Provider
    store: Store
    is_store_private: bool
    """The loop created `store` itself, so nothing else can read it."""
    sinks: tuple[EventSink, ...]
    policy: Policy | None
    defaults: Budget | None
    ceiling: Budget | None
    capability: Capability
    context_strategy: ContextStrategy
    tuning: Tuning
    clock: Clock


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class RunConfig:
    """The effective settings of one call of `run_node`."""

    spec: NodeSpec[Any]
    limits: Limits
    clamped_keys: tuple[str, ...]
    """The keys of `limits` that the loop's `ceiling` lowered."""
    has_default_turn_limit: bool
    """The user set no turn limit, so there is no warning about it."""
    shared_budgets: Sequence[SharedBudget]
    capability: Capability
    wrap_up: bool
    tuning: Tuning
    redactor: Redactor

    def should_wrap_up(self, turn_count: int) -> bool:
        """A wrap-up takes the last turn, unless that would be the only turn."""
        return self.wrap_up and turn_count > 0
