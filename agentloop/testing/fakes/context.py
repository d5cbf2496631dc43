"""A fake context strategy."""

from collections.abc import Sequence

from agentloop.context import ContextStrategy, OldStep, Plan, Size
from agentloop.messages import Message


class FakeContext(ContextStrategy):
    """Returns the same size for every message and the same `plan` for every compaction."""

    def __init__(self, tokens_per_message: int = 100, plan: Plan | None = None) -> None:
        self._size, self._plan = Size(tokens_per_message, tokens_per_message), plan
        self.planned: list[tuple[Sequence[OldStep], int]] = []
        """The `steps` and `target` arguments of each call of `plan`."""

    def estimate(self, message: Message, model: str) -> Size:
        return self._size

    def plan(self, steps: Sequence[OldStep], target: int) -> Plan:
        self.planned.append((steps, target))
        return Plan(summarise=len(steps)) if self._plan is None else self._plan
