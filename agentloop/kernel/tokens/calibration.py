"""Calibration: start from the provider's last reported count and estimate only what is new."""

from dataclasses import dataclass
from math import ceil

from agentloop.context import Size
from agentloop.events import AUXILIARY_PURPOSES, AttemptEnded, AttemptStarted, Sampled

_PRIOR_TOKENS = 200  # the weight of the estimator, so that one small step cannot skew the scale
_MAX_HIDDEN_OVERHEAD = 1000
_SAFETY_MARGIN = 1.25  # the framing allowance lowers an observed ratio below that of the text


@dataclass(slots=True, eq=False, repr=False)
class TokenBaseline:
    """A request whose input tokens the provider reported."""

    prefix_id: str
    uncalibrated_size: Size
    reported_tokens: int
    reported_growth: int = 0
    estimated_growth: int = 0
    """The total growth between counted requests, as reported and as estimated."""

    @property
    def is_calibrated(self) -> bool:
        """Whether the reported counts have grown in proportion to the estimates."""
        return 500 < self.estimated_growth / 2 < self.reported_growth < 2 * self.estimated_growth

    def calibrate_size(self, prefix_id: str, size: Size, correction_factor: float) -> Size:
        """Correct the uncalibrated `size` of a request whose prefix id is `prefix_id`."""
        counted_size, reported = self.uncalibrated_size, self.reported_tokens
        if prefix_id != self.prefix_id:
            unexplained = max(reported - counted_size.high * correction_factor, 0)
            bound = ceil(size.high * correction_factor + unexplained)
            estimate = size.likely * (reported + _PRIOR_TOKENS)
            estimate //= counted_size.likely + _PRIOR_TOKENS
            return Size(min(estimate, bound), bound)
        bound = reported + ceil((size.high - counted_size.high) * correction_factor)
        scale = (self.reported_growth + _PRIOR_TOKENS) / (self.estimated_growth + _PRIOR_TOKENS)
        estimate = reported + round((size.likely - counted_size.likely) * scale)
        return Size(min(estimate, bound), bound)


_NO_BASELINE = TokenBaseline("", Size(0, 0), 0)


class TokenCalibration:
    """What reported usage has shown about each model of one node. All keys are model names."""

    def __init__(self) -> None:
        self.baselines: dict[str, TokenBaseline] = {}
        self.sample_baselines: dict[str, TokenBaseline] = {}
        """Bounds from sample calls since the last count or edit of the context window."""
        self.covers_last_batch = False
        """A reported count includes the newest tool results."""
        self._correction_factors: dict[str, float] = {}

    def get_correction_factor(self, model: str) -> float:
        """Return the multiplier for upper bounds: above 1 if a count has exceeded one."""
        return self._correction_factors.get(model, 1)

    def apply_attempt(self, started: AttemptStarted, ended: AttemptEnded) -> None:
        if ended.purpose in AUXILIARY_PURPOSES:
            if (count := ended.usage.input_tokens) > started.hold.input_tokens:
                self._update_correction_factor(ended.model, count, started.measured.high)
        elif ended.reported_input:
            self._update_baseline(ended.model, started, ended.reported_input)
            self.sample_baselines.pop(ended.model, None)
            self.covers_last_batch = True

    def apply_sample(self, entry: Sampled) -> None:
        self.sample_baselines[entry.model] = TokenBaseline(entry.basis, entry.measured, entry.high)

    def discard_samples(self) -> None:
        self.sample_baselines.clear()

    def mark_batch_uncounted(self) -> None:
        self.covers_last_batch = False

    def _update_baseline(self, model: str, started: AttemptStarted, reported: int) -> None:
        previous, size = self.baselines.get(model, _NO_BASELINE), started.measured
        # The count of a whole request can include a fixed vendor overhead, which does not scale.
        actual, estimate, bound = reported - _MAX_HIDDEN_OVERHEAD, 0, size.high
        if started.basis == previous.prefix_id:
            actual = max(reported - previous.reported_tokens, 0)
            estimate = size.likely - previous.uncalibrated_size.likely
            bound -= previous.uncalibrated_size.high
        self.baselines[model] = TokenBaseline(
            started.basis,
            size,
            reported,
            previous.reported_growth + (actual if estimate else 0),
            previous.estimated_growth + estimate,
        )
        self._update_correction_factor(model, actual, bound)

    def _update_correction_factor(self, model: str, actual_tokens: int, bound: int) -> None:
        ratio = actual_tokens / max(bound, _PRIOR_TOKENS // 2)
        if ratio > self.get_correction_factor(model):
            self._correction_factors[model] = _SAFETY_MARGIN * ratio
