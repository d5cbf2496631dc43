"""The part of a node's state that tracks usage and reservations."""

from agentloop.events import AttemptStarted
from agentloop.termination import LimitDetail
from agentloop.values.budget import Amount, Spend, add_spend, get_tool_call_spend, get_usage_spend
from agentloop.values.usage import Usage

_NO_USAGE = Usage()
_ONE_TOOL_CALL = Usage(tool_calls=1)


class SpendState:
    def __init__(self, parent: SpendState | None) -> None:
        self._ancestors: tuple[SpendState, ...] = (parent, *parent._ancestors) if parent else ()
        self.usage = _NO_USAGE
        """Of this node only."""
        self.spent: dict[str, Amount] = {}
        self.reserved: dict[str, Amount] = {}
        """Both include the node's descendants."""
        self.in_flight: AttemptStarted | None = None
        self.overspent: list[LimitDetail] = []

    def reserve_attempt(self, entry: AttemptStarted) -> None:
        self.in_flight = entry
        reservation = get_usage_spend(entry.hold)
        for owner in (self, *self._ancestors):
            add_spend(owner.reserved, reservation)

    def settle_attempt(self, usage: Usage) -> AttemptStarted:
        """Replace the reservation of the attempt in flight by `usage`, and return that attempt."""
        started, self.in_flight = self.in_flight, None
        assert started is not None
        reservation = get_usage_spend(started.hold)
        for owner in (self, *self._ancestors):
            add_spend(owner.reserved, reservation, -1)
        self._add_charge(usage, get_usage_spend(usage))
        return started

    def charge_tool_call(self, tool_name: str) -> None:
        self._add_charge(_ONE_TOOL_CALL, get_tool_call_spend(tool_name))

    def add_overspent_limit(self, detail: LimitDetail) -> None:
        self.overspent.append(detail)

    def _add_charge(self, usage: Usage, spend: Spend) -> None:
        self.usage += usage
        for owner in (self, *self._ancestors):
            add_spend(owner.spent, spend)
