"""The `Compact` step: request a summary if the plan needs one, and record the compaction."""

from dataclasses import replace
from typing import Any, Literal

from agentloop.events import AttemptEnded, Compacted
from agentloop.kernel.compaction.summary import get_summary_settings, plan_summary_request
from agentloop.kernel.model_calls.attempts import ModelCaller
from agentloop.kernel.node_run import NodeRun
from agentloop.kernel.requests.builder import RequestBuilder
from agentloop.kernel.requests.model_limits import ModelLimits
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.kernel.runtime.model_info import describe_model
from agentloop.kernel.state.window import compact_window
from agentloop.kernel.steps import Compact, CompactionPlan
from agentloop.messages import Message
from agentloop.nodes.spec import NodeSpec
from agentloop.provider import ModelSettings, Preamble
from agentloop.termination import Termination

_MIN_SUMMARY_TOKENS = 64


async def compact_context(run: NodeRun, step: Compact) -> None:
    plan, builder, summary = step.plan, run.models.current, None
    if plan.dropped and plan.max_summary_tokens >= _MIN_SUMMARY_TOKENS:
        summary = await _request_summary(run.model_caller, builder, run.config.spec, plan)
    if isinstance(summary, Termination):
        run.controller.terminate_run(summary)
    else:
        record_compaction(run.journal, builder, plan, step.trigger, summary)


async def _request_summary(
    caller: ModelCaller, builder: RequestBuilder, spec: NodeSpec[Any], plan: CompactionPlan
) -> str | Termination | None:
    """Return a valid summary of the removed steps, or `None` to replace them by a marker."""
    settings = ModelSettings() if spec.summary_model else get_summary_settings(spec.settings)
    preamble = Preamble(spec.instructions, settings=settings)
    described = await describe_model(spec.summary_model or builder.model.provider, preamble)
    max_context = spec.max_context if spec.summary_model else plan.max_input_tokens
    model = ModelLimits(*described, builder.state, builder.model.tuning, None, max_context)
    planned = plan_summary_request(model, preamble, builder.strategy, plan)
    outcome = planned and await caller.call_model(lambda: planned)
    if not isinstance(outcome, AttemptEnded):
        return outcome if isinstance(outcome, Termination) else None
    text = outcome.message.text.strip()
    if outcome.fault or outcome.finish != "stop" or not text:
        return None
    removed_items = builder.state.conversation.window[: plan.dropped]
    removed = zip(removed_items, builder.item_sizes, strict=False)
    removed_tokens = sum(size.likely for item, size in removed if not item.is_pinned)
    tokens = builder.estimate_message(Message.user(text)).likely
    return text if tokens < removed_tokens and tokens <= plan.max_summary_tokens else None


def record_compaction(
    journal: NodeJournal,
    builder: RequestBuilder,
    plan: CompactionPlan,
    trigger: Literal["proactive", "reactive", "budget"],
    summary: str | None = None,
) -> None:
    if not plan:
        return
    window, tokens_before = journal.state.conversation.window, builder.estimate_request().likely
    pairs = zip(window, builder.item_sizes, strict=True)
    previous_summary_tokens = sum(size.likely for item, size in pairs if item.kind == "summary")
    entry = Compacted(
        trigger=trigger,
        before=tokens_before,
        after=tokens_before,
        dropped=plan.dropped,
        summary=summary,
        keeps_summary=summary is None and 0 < previous_summary_tokens <= plan.max_summary_tokens,
        stubbed=plan.stubbed,
        clipped=plan.clipped,
        omitted_media=plan.omitted_media,
    )
    tokens_after = builder.estimate_window_tokens(compact_window(window, entry))
    journal.record_entries(replace(entry, after=tokens_after))
