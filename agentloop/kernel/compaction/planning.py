"""Planning of a compaction: which steps are removed, and which results are stubbed or truncated."""

from collections.abc import Callable, Sequence

from agentloop.context import OldStep
from agentloop.kernel.compaction.media import select_media_to_omit
from agentloop.kernel.component_errors import CONTEXT_BOUNDARY
from agentloop.kernel.requests.builder import RequestBuilder
from agentloop.kernel.state.history import stub_results, truncate_result
from agentloop.kernel.state.window import WindowItem, get_unread_results
from agentloop.kernel.steps import CompactionPlan
from agentloop.messages import ToolResult

# Fractions of the input that remains after the instructions and the task. Small fractions leave
# space to grow, which makes compactions rare.
_UNREAD_RESULTS_FRACTION = 0.5
_OLD_STEPS_FRACTION = 0.4
_UNREAD_RESULTS_FRACTION_WITHOUT_OLD_STEPS = 0.75
_MAX_UNREAD_FRACTION = 0.98
_MARKER_TOKENS = 64


def plan_compaction(builder: RequestBuilder, max_input_tokens: int) -> CompactionPlan:
    size, window = builder.estimate_request(), builder.state.conversation.window
    calibration_scale = size.likely / max(builder.uncalibrated_size.likely, 1)
    spans = _get_old_step_spans(window)
    steps = [_build_old_step(builder, span, calibration_scale) for span in spans]
    unread_results = get_unread_results(window)

    text_tokens = sum(map(builder.estimate_result_tokens, unread_results))
    fixed_tokens = size.likely - sum(step.tokens for step in steps)
    if unread_results:
        fixed_tokens -= round(builder.estimate_last_batch().likely * calibration_scale)
    # Even if the task alone reaches max_input_tokens, the model must be able to read its results.
    min_available = max_input_tokens // 4
    if (window_remainder := builder.model.context_window - fixed_tokens) > 0:
        min_available = min(min_available, window_remainder // 2)
    available = max(max_input_tokens - fixed_tokens, min_available)
    fraction = _UNREAD_RESULTS_FRACTION if steps else _UNREAD_RESULTS_FRACTION_WITHOUT_OLD_STEPS
    result_allowance = int(available * fraction)
    # Media cannot be read again in parts, so it has priority over the text.
    omitted_media, media_tokens = select_media_to_omit(
        unread_results,
        int(available * _MAX_UNREAD_FRACTION)
        - min(text_tokens, 2 * _MARKER_TOKENS * len(unread_results)),
        lambda media: builder.estimate_media(media).likely,
    )
    result_allowance = min(result_allowance, int(available * _MAX_UNREAD_FRACTION) - media_tokens)
    unread_tokens = min(text_tokens, result_allowance) + media_tokens
    target = int((available - unread_tokens) * _OLD_STEPS_FRACTION)
    with CONTEXT_BOUNDARY:
        counts = builder.strategy.plan(steps, target)
        summarized_count, stubbed_count = (min(max(n, 0), len(spans)) for n in counts)
    stubs_save_tokens = any(
        step.stubbed_tokens < step.tokens for step in steps[summarized_count:stubbed_count]
    )
    removes_only_summary = summarized_count == 1 and window[spans[0].start].kind == "summary"
    if removes_only_summary and steps[0].tokens <= _MARKER_TOKENS:
        summarized_count = 0
    return CompactionPlan(
        dropped=spans[summarized_count - 1].stop if summarized_count else 0,
        stubbed=spans[stubbed_count - 1].stop if stubs_save_tokens else 0,
        clipped=allocate_result_lengths(
            unread_results, result_allowance, builder.estimate_result_tokens
        ),
        omitted_media=omitted_media,
        max_summary_tokens=target * 2 // 3,
        max_input_tokens=max_input_tokens,
    )


def _find_first_unread_index(window: list[WindowItem]) -> int:
    """Return the index of the first step that the model has not received completely."""
    last_task = max(index for index, item in enumerate(window) if item.kind == "task")
    replies = [index for index, item in enumerate(window) if item.message.role == "assistant"]
    if not replies:
        return last_task
    is_unanswered = window[replies[-1]].message.calls or replies[-1] == len(window) - 1
    return replies[-1] if is_unanswered else max(replies[-1] + 1, last_task)


def _get_old_step_spans(window: list[WindowItem]) -> list[range]:
    spans: list[range] = []
    for index, item in enumerate(window[: _find_first_unread_index(window)]):
        if item.message.role == "tool":
            spans[-1] = range(spans[-1].start, index + 1)
        elif not item.is_pinned:
            spans.append(range(index, index + 1))
    return spans


def _build_old_step(builder: RequestBuilder, span: range, scale: float) -> OldStep:
    messages = tuple(builder.state.conversation.window[index].message for index in span)
    tokens = stubbed_tokens = sum(builder.item_sizes[index].likely for index in span)
    if (stub := stub_results(messages[-1])) is not messages[-1]:
        stubbed_tokens += (
            builder.estimate_message(stub).likely - builder.item_sizes[span[-1]].likely
        )
    return OldStep(messages, round(tokens * scale), round(stubbed_tokens * scale))


def allocate_result_lengths(
    results: Sequence[ToolResult], allowance: int, count_tokens: Callable[[ToolResult], int]
) -> tuple[tuple[str, int], ...]:
    """Truncate the largest results to equal sizes, so that all together take `allowance` tokens.

    Return the call id and the kept length of each truncated result. Media is not affected.
    """
    lengths = []
    by_size = sorted([(count_tokens(result), index) for index, result in enumerate(results)])
    for rank, (tokens, index) in enumerate(by_size):
        share = allowance // (len(by_size) - rank)
        allowance -= min(tokens, share)
        if tokens > share:
            result = results[index]
            length = find_fitting_length(result, share, count_tokens, len(result.text))
            length = max(length, bool(result.media))  # a length of 0 would remove the media
            if count_tokens(truncate_result(result, length)) < tokens:  # the marker has a size too
                lengths.append((result.call_id, length))
    return tuple(lengths)


def find_fitting_length(
    result: ToolResult, limit: int, measure: Callable[[ToolResult], int], max_length: int
) -> int:
    """Return a length up to `max_length` at which `result` measures at most `limit`."""
    length = min(len(result.text), max_length)
    while length and (size := measure(truncate_result(result, length))) > limit:
        length = int(length * min(limit / size, 0.98))
    return length
