"""Construction of the summary request, within the limits of the model that writes it."""

from agentloop.context import ContextStrategy, Size
from agentloop.kernel.component_errors import CONTEXT_BOUNDARY
from agentloop.kernel.requests.model_limits import REASONING_TOKENS, ModelLimits
from agentloop.kernel.requests.planned_request import PlannedRequest
from agentloop.kernel.state.window import WindowItem
from agentloop.kernel.steps import CompactionPlan
from agentloop.kernel.tokens.estimator import estimate_request_overhead, sum_sizes
from agentloop.messages import Message
from agentloop.provider import ModelSettings, Preamble, Request

_MAX_SUMMARY_TOKENS = 2048
_MIN_LINE_LENGTH = 40
_MIN_INPUT_ALLOWANCE = 8000  # tokens
_ROUTING_FIELDS = {
    *("provider", "inference_geo", "store", "prompt_cache_retention"),
    *("user", "safety_identifier", "metadata", "labels", "service_tier"),
}
_INSTRUCTION = (
    "Do not continue the task now. The steps above are about to be removed from your memory. "
    "Summarise them in at most {words} words. The summary takes their place, so use these "
    "headings: Goal, Done, In progress, Decisions, Constraints, Artifacts, Next step. "
    "Keep names, numbers and paths exact."
)


def get_summary_settings(settings: ModelSettings) -> ModelSettings:
    """Keep only the settings for routing, retention and billing."""
    body = {name: value for name, value in settings.extra_body.items() if name in _ROUTING_FIELDS}
    return ModelSettings(extra_headers=settings.extra_headers, extra_body=body)


def plan_summary_request(
    model: ModelLimits, preamble: Preamble, strategy: ContextStrategy, plan: CompactionPlan
) -> PlannedRequest | None:
    """Return `None` if the task leaves no space for the steps."""
    window = model.state.conversation.window
    summary_tokens = min(plan.max_summary_tokens, _MAX_SUMMARY_TOKENS)
    max_tokens = summary_tokens + REASONING_TOKENS * model.info.reasons
    max_tokens = min(max_tokens, model.initial_output_limit)
    instruction = _INSTRUCTION.format(words=min(summary_tokens, max_tokens) // 2)
    task = "\n\n".join(item.message.text for item in window if item.kind == "task")
    removed = [item for item in window[: plan.dropped] if not item.is_pinned]
    summaries = [item.message.text for item in removed if item.kind == "summary"]
    lines = [line for item in removed if item.kind != "summary" for line in _format_lines(item)]
    line_length = max(map(len, lines), default=0)
    # No part of this request is cached, so it may use only a fraction of a large window.
    allowance = max(model.max_input_tokens // 8, _MIN_INPUT_ALLOWANCE)
    max_input_tokens = min(model.max_input_tokens, allowance + len(task + preamble.instructions))
    while True:
        steps = "\n".join([*summaries, *(_truncate_line(line, line_length) for line in lines)])
        text = f"<task>\n{task}\n</task>\n<steps>\n{steps}\n</steps>\n{instruction}"
        message = Message.user(text)
        with CONTEXT_BOUNDARY:
            messages = (Message.user(preamble.instructions), message)
            sizes = [Size(*strategy.estimate(m, model.name)) for m in messages]
        uncalibrated = sum_sizes([*sizes, estimate_request_overhead((), model.name)])
        size = Size(uncalibrated.likely, model.calibrate_size(uncalibrated).high)
        if size.likely <= max_input_tokens and size.high + max_tokens <= model.context_window:
            request = Request(preamble, (message,), max_tokens)
            return PlannedRequest("summary", model, request, size, max_tokens, uncalibrated)
        if line_length > _MIN_LINE_LENGTH:
            line_length = line_length * 2 // 3
        elif len(lines) > 1:
            lines = lines[max(len(lines) // 4, 1) :]
        else:
            return None


def _format_lines(item: WindowItem) -> list[str]:
    message = item.message
    return [
        *([f"{message.role}: {message.text}"] if message.text else []),
        *(f"call {call.id}: {call.name}({call.arguments})" for call in message.calls),
        *(f"result of {r.call_id} ({r.status}): {r.text}" for r in message.results),
    ]


def _truncate_line(line: str, length: int) -> str:
    if len(line) <= length:
        return line
    return f"{line[: length * 2 // 3]} … {line[len(line) - length // 3 :]}"
