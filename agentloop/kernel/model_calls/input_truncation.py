"""Detection, from reported counts, of a server that truncates the input without an error."""

from typing import NamedTuple

from agentloop.events import AttemptStarted
from agentloop.kernel.requests.builder import RequestBuilder
from agentloop.kernel.tokens.estimator import get_billed_text
from agentloop.kernel.tokens.text import estimate_min_tokens

_MIN_CONTEXT_WINDOW = 2048


class CountAssessment(NamedTuple):
    is_reliable: bool = True
    """The count may become the baseline of later estimates."""
    is_truncated: bool = False
    context_window: int | None = None
    """The actual window, if it can be inferred from the count."""


def assess_input_count(
    builder: RequestBuilder, started: AttemptStarted, count: int
) -> CountAssessment:
    """Truncated input shows as a `count` far below the estimate, or as one that does not grow."""
    growth = _compute_uncounted_growth(builder, started, count)
    power_of_two = 1 << (count * 99 // 100).bit_length()
    is_power_of_two = count >= 0.99 * power_of_two
    is_far_below = started.estimate - count > 1000 and count < started.estimate / 3
    # On digits, the counts of two tokenizers can differ by a factor of 4.
    if is_far_below and not is_power_of_two and count > started.estimate / 5:
        texts = map(get_billed_text, builder.messages)
        is_far_below = count < sum(estimate_min_tokens(text, started.model) for text in texts)
    if not (is_far_below or growth > 200):
        return CountAssessment(is_reliable=not growth)  # so that small uncounted steps accumulate
    # Some servers report arbitrary counts. A window is a power of two, or the last reliable count.
    baseline, window = builder.model.baseline, 0
    if is_power_of_two:
        window = power_of_two
    elif baseline and growth and baseline.is_calibrated and count > baseline.reported_tokens / 2:
        window = baseline.reported_tokens
    return CountAssessment(False, True, window if window >= _MIN_CONTEXT_WINDOW else None)


def _compute_uncounted_growth(builder: RequestBuilder, started: AttemptStarted, count: int) -> int:
    """Return the estimated growth of the request since a count that was at least `count`."""
    baseline = builder.model.baseline
    if baseline is None or baseline.prefix_id != started.basis or count > baseline.reported_tokens:
        return 0
    if builder.has_opaque_state and builder.messages[-1].role == "user":
        return 0  # after a user message, vendors exclude earlier reasoning from the count
    return started.measured.likely - baseline.uncalibrated_size.likely
