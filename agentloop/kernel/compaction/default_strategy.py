"""The default context strategy."""

from collections.abc import Sequence

from agentloop.context import ContextStrategy, OldStep, Plan, Size
from agentloop.kernel.tokens.estimator import estimate_message
from agentloop.messages import Message


class DefaultContext(ContextStrategy):
    """Stubs old tool results, and summarizes only if that is not enough."""

    def estimate(self, message: Message, model: str) -> Size:
        return estimate_message(message, model)

    def plan(self, steps: Sequence[OldStep], target: int) -> Plan:
        if sum(step.tokens for step in steps) <= target:
            return Plan()
        old_count, recent_tokens = len(steps), 0
        while recent_tokens + steps[old_count - 1].tokens <= target // 3:
            old_count -= 1
            recent_tokens += steps[old_count].tokens
        if sum(step.stubbed_tokens for step in steps[:old_count]) + recent_tokens <= target:
            return Plan(stub=old_count)
        return Plan(summarise=old_count)
