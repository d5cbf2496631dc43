"""Exact input counts from `Provider.count_tokens`."""

from contextlib import suppress
from dataclasses import replace

import anyio

from agentloop.context import Size
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.kernel.runtime.journal import NodeJournal

_MAX_COUNT_SECONDS = 30


async def count_request_tokens(journal: NodeJournal, planned: PlannedRequest) -> PlannedRequest:
    """Return `planned` with the provider's count of its input, if the provider can count."""
    if planned.count_failed:
        return planned
    await journal.commit_entries()
    model, count = planned.model, None
    with (
        anyio.move_on_after(min(model.info.stall_timeout, _MAX_COUNT_SECONDS)),
        suppress(Exception),
    ):
        count = await model.provider.count_tokens(planned.request)
    if not count:
        return replace(planned, count_failed=True)
    min_tokens = max(
        model.compute_min_output_tokens(count), journal.state.turns.truncation.min_tokens
    )
    return replace(
        planned,
        size=Size(count, count + count // 100),  # vendors document a small tolerance
        min_output_tokens=min(planned.min_output_tokens, min_tokens),
        has_exact_count=True,
    )
