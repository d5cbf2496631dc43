"""Error and termination messages whose advice names flags instead of Python parameters."""

from collections.abc import Collection
from decimal import Decimal

from agentloop import MisuseError, Termination
from agentloop.termination import LimitDetail, OutputDetail
from agentloop.values.budget import PER_TOOL_PREFIX, Amount

_ADVICE_BY_PARAMETER = {
    "price": "pass --price INPUT,OUTPUT, or limit tokens instead",
    "api_key": "--api-key-env NAME selects the variable that contains the key",
    "base_url": "set the variable, or pass --base-url URL",
    "run_id": "pass the original value to resume the run, or use a new --run-id",
}


def format_flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def format_limit_flag(detail: LimitDetail) -> str:
    """Return the flag that sets the session limit or the root run's limit in `detail`."""
    return format_flag(
        f"session_{detail.key}" if detail.scope.startswith("shared:") else detail.key
    )


def format_error(error: Exception) -> str:
    if isinstance(error, MisuseError) and error.parameter in _ADVICE_BY_PARAMETER:
        return f"{error.problem}; {_ADVICE_BY_PARAMETER[error.parameter]}."
    return str(error)


def format_termination(
    termination: Termination, root_run_id: str, clamped_keys: Collection[str] = ()
) -> str:
    """Return a message built from `termination.detail` if a flag applies, else the stored one.

    `clamped_keys` is the root node's `RunOpened.clamped`: the limits set by the loop's `ceiling`.
    """
    match termination.kind, termination.detail:
        case _, LimitDetail() as detail:
            return _format_exhausted_limit(detail, root_run_id, clamped_keys)
        case "output_truncated", OutputDetail(problem=problem):
            advice = "raise --max-tokens or request a shorter answer"
            return f"The answer is incomplete: {problem}; {advice}."
    return termination.message


def _format_exhausted_limit(
    detail: LimitDetail, root_run_id: str, clamped_keys: Collection[str]
) -> str:
    scope_kind, _, name = detail.scope.partition(":")
    is_session = scope_kind == "shared"
    owner = f"Session {name!r}" if is_session else f"Run {name!r}"
    key = detail.key if detail.pattern is None else f"{detail.key}[{detail.pattern!r}]"
    if detail.key in ("turns", "seconds"):
        reason = "is not complete"
    elif detail.used > detail.limit:
        reason = "exceeded the limit"
    else:
        reason = "has insufficient budget for the next step"
    flat_key = detail.key if detail.pattern is None else f"{PER_TOOL_PREFIX}{detail.pattern}"
    if is_session or (name == root_run_id and flat_key not in clamped_keys):
        setting = format_limit_flag(detail)
    elif name == root_run_id:
        setting = f"the {detail.key} limit in the loop's ceiling"
    else:
        setting = f"the child agent's {detail.key} limit"
    return (
        f"{owner} used {_format_decimal(detail.used)} of {_format_decimal(detail.limit)} {key} "
        f"and {reason}; raise {setting} to continue."
    )


def _format_decimal(amount: Amount) -> str:
    return f"{Decimal(amount).normalize():,f}"
