"""Warnings near a limit: an event with the amounts, and a notice to the model without them."""

from collections.abc import Iterable, Iterator

from agentloop.events import BudgetWarning, Noticed
from agentloop.kernel.component_errors import STORE_BOUNDARY
from agentloop.kernel.runtime.config import RunConfig
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.kernel.state.node import NodeState
from agentloop.messages import Message
from agentloop.termination import LimitDetail
from agentloop.values.usage import to_decimal

LOW_BUDGET_NOTICE = Message.user(
    "<notice>The budget is running low. Economise, and finish soon.</notice>"
)


def iter_low_time_and_turn_limits(
    state: NodeState, config: RunConfig, time_limits: list[LimitDetail]
) -> Iterator[LimitDetail]:
    threshold, turn_count = config.tuning.warn_at, state.turns.count
    for detail in time_limits:
        if detail.used >= to_decimal(threshold) * detail.limit:
            yield detail
    limit = None if config.has_default_turn_limit else config.limits.get("turns")
    if limit and (turn_count >= threshold * int(limit) or turn_count + 1 + config.wrap_up >= limit):
        yield LimitDetail("turns", limit, turn_count, state.scope)


def filter_unnoticed_limits(state: NodeState, details: Iterable[LimitDetail]) -> list[LimitDetail]:
    """Return the limits that this node's model has had no notice about."""
    return [d for d in details if _get_cause(d) not in state.conversation.noticed_causes]


async def record_warnings(journal: NodeJournal, details: list[LimitDetail]) -> None:
    """Record one notice, and a `BudgetWarning` for each limit that no run has warned about."""
    for detail in details:
        is_first = not journal.tree.state.has_warned_about(detail)
        if is_first and detail.scope.startswith("shared:"):
            with STORE_BOUNDARY:
                is_first = await journal.store.remember(f"warned:{_get_cause(detail)}")
        if is_first:
            journal.record_entries(BudgetWarning(detail=detail))
    causes = tuple(map(_get_cause, details))
    journal.record_entries(Noticed(text=LOW_BUDGET_NOTICE.text, causes=causes))


def _get_cause(detail: LimitDetail) -> str:
    return f"{detail.key}={detail.limit}@{detail.scope}"
