"""Terminations that several features produce."""

from decimal import Decimal

from agentloop.provider import Fault
from agentloop.termination import LimitDetail, OverflowDetail, Termination, TerminationKind
from agentloop.values.budget import Amount

COMPLETED = Termination(TerminationKind.COMPLETED, "The run completed.")
CANCELLED = Termination(TerminationKind.CANCELLED, "The run was stopped by its caller.")


def build_limit_termination(detail: LimitDetail, is_clamped: bool = False) -> Termination:
    """Report an exhausted limit. `is_clamped` means that it came from the loop's `ceiling`."""
    scope_type, _, name = detail.scope.partition(":")
    owner = f"The shared budget {name!r}" if scope_type == "shared" else f"Run {name!r}"
    key = detail.key if detail.pattern is None else f"{detail.key}[{detail.pattern!r}]"
    reason = "the next step does not fit"
    if detail.key in ("turns", "seconds"):
        reason = "the work is unfinished"
    elif detail.used > detail.limit:
        reason = "that is over the limit"
    setting = f"Budget({detail.key}=)"
    if is_clamped or scope_type == "shared":
        setting += " in the loop's ceiling" if is_clamped else " in its SharedBudget"
    return Termination(
        TerminationKind.MAX_TURNS if detail.key == "turns" else TerminationKind.BUDGET_EXHAUSTED,
        f"{owner} has used {_format_amount(detail.used)} of {_format_amount(detail.limit)} {key} "
        f"and {reason}; raise {setting} to continue.",
        detail,
    )


def _format_amount(amount: Amount) -> str:
    return f"{Decimal(amount).normalize():,f}"


def build_overflow_termination(input_tokens: int, context_window: int) -> Termination:
    message = (
        f"The request has {input_tokens:,} tokens and cannot be compacted to fit a context window "
        f"of {context_window:,} with a reply; shorten the input or use a larger window."
    )
    detail = OverflowDetail(input_tokens, context_window)
    return Termination(TerminationKind.CONTEXT_OVERFLOW, message, detail)


def build_block_termination(model: str, fault: Fault) -> Termination:
    return Termination(TerminationKind.REFUSED, f"{model} blocked the request: {fault.message}")
