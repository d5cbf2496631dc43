"""A model call before its reservation."""

from dataclasses import dataclass

from agentloop.context import Size
from agentloop.events import Purpose
from agentloop.kernel.requests.model_limits import ModelLimits
from agentloop.provider import Request


@dataclass(slots=True, eq=False, repr=False)
class PlannedRequest:
    """A budget may lower `request.max_tokens`, down to `min_output_tokens`."""

    purpose: Purpose
    model: ModelLimits
    request: Request
    size: Size
    min_output_tokens: int
    uncalibrated_size: Size
    prefix_id: str = ""
    has_exact_count: bool = False
    """`size` comes from `Provider.count_tokens`."""
    count_failed: bool = False
    """`Provider.count_tokens` was called and returned no count."""
    best_case_input_tokens: int = 0
    """For a sample: the input of the sample and the next turn together, in the best case."""
    is_optional: bool = False
    """The run can continue without it, so it is not retried."""
