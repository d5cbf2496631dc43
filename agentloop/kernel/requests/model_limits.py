"""The context window, output token limit and maximum cost of one model in one run."""

from decimal import Decimal
from math import ceil

from agentloop.context import Size
from agentloop.kernel.state.node import NodeState
from agentloop.kernel.state.turns import OutputTruncation
from agentloop.kernel.tokens.calibration import TokenBaseline
from agentloop.provider import ModelInfo, Provider
from agentloop.values.tuning import Tuning
from agentloop.values.usage import MILLION, Usage, to_decimal

REASONING_TOKENS = 2048  # the allowance for a reasoning model before its visible output
MIN_OUTPUT_TOKENS = 16  # some vendors reject a lower limit

_UNKNOWN_MODEL = ModelInfo()


class ModelLimits:
    def __init__(
        self,
        provider: Provider,
        info: ModelInfo | None,
        state: NodeState,
        tuning: Tuning,
        user_max_tokens: int | None = None,
        max_context: int | None = None,
    ) -> None:
        self.provider, self.name, self.state, self.tuning = provider, provider.name, state, tuning
        self.info, self.is_described = info or _UNKNOWN_MODEL, info is not None
        self.user_max_tokens, self.max_context = user_max_tokens, max_context

    def set_info(self, info: ModelInfo) -> None:
        self.info, self.is_described = info, True

    @property
    def context_window(self) -> int:
        learned = self.state.recovery.learned_limits.get((self.name, "context_window"))
        return learned or self.info.context_window or self.tuning.context_window

    @property
    def max_output_tokens(self) -> int:
        learned = self.state.recovery.learned_limits.get((self.name, "max_output_tokens"))
        return learned or self.info.max_output_tokens or self.context_window

    @property
    def initial_output_limit(self) -> int:
        """The output token limit of a turn's first attempt."""
        requested = self.user_max_tokens or min(self.tuning.output_cap, self.context_window // 4)
        return min(requested, self.max_output_tokens)

    @property
    def output_limit_floor(self) -> int:
        """A full context window does not lower the output token limit below this."""
        return max(min(self.initial_output_limit // 2, 256), 1)

    @property
    def max_input_tokens(self) -> int:
        """The largest input that is sent without compaction."""
        window = self.context_window
        limit = window - min(self.initial_output_limit, window // 2) - window // 20
        if self.info.max_input_tokens:
            limit = min(limit, self.info.max_input_tokens * 19 // 20)
        return min(limit, self.max_context or limit)

    @property
    def baseline(self) -> TokenBaseline | None:
        return self.state.calibration.baselines.get(self.name)

    def apply_correction_factor(self, size: Size) -> Size:
        """Raise the upper bound of `size` as far as reported counts have exceeded bounds."""
        factor = self.state.calibration.get_correction_factor(self.name)
        return Size(size.likely, ceil(size.high * factor))

    def calibrate_size(
        self, size: Size, prefix_id: str = "", sample_baseline: TokenBaseline | None = None
    ) -> Size:
        """Correct `size` by the last count. Without `prefix_id`, the requests share no prefix."""
        if (baseline := sample_baseline or self.baseline) is None:
            return self.apply_correction_factor(size)
        factor = self.state.calibration.get_correction_factor(self.name)
        return baseline.calibrate_size(prefix_id, size, factor)

    def compute_output_limit(self, size: Size, truncation: OutputTruncation) -> int:
        """Return `max_tokens` for an input of `size`, before any budget lowers it."""
        initial = requested = self.initial_output_limit
        if self.user_max_tokens is None and truncation.times:
            multiplier = 2 if truncation.times <= self.tuning.cap_doublings else 1
            requested = max(initial, truncation.max_tokens * multiplier)
            requested = min(requested, self.max_output_tokens)
        window = self.context_window
        if size.high + requested <= window:
            return requested
        # Input and output must fit the window together. An upper bound that is above the estimate
        # reduces the output limit by at most half.
        limit_by_estimate = min(initial // 2, window - size.likely)
        return min(requested, max(window - size.high, limit_by_estimate, self.output_limit_floor))

    def compute_min_output_tokens(self, input_tokens: int) -> int:
        """Return the lowest output token limit for which a call is still useful."""
        limit = max(min(input_tokens, self.tuning.useful_cap), MIN_OUTPUT_TOKENS)
        return limit + REASONING_TOKENS * self.info.reasons

    def compute_max_usage(self, input_tokens: int, output_tokens: int) -> Usage:
        """Return the usage of one call of this size, at the highest rates that can apply."""
        cost = None
        if self.info.price is not None:
            price = self.info.price(input_tokens)
            cost = input_tokens * price.get_max_input_rate()
            cost += output_tokens * to_decimal(price.output)
            cost = cost / MILLION + to_decimal(price.request)
        total = input_tokens + output_tokens
        return Usage(
            input_tokens, output_tokens, model_calls=1, cost_usd=cost, estimated_tokens=total
        )

    def get_max_token_prices(self, input_tokens: int) -> tuple[Decimal, Decimal]:
        """Return the highest price in dollars of one input token and of one output token."""
        if self.info.price is None:
            return Decimal(0), Decimal(0)
        price = self.info.price(input_tokens)
        return price.get_max_input_rate() / MILLION, to_decimal(price.output) / MILLION
