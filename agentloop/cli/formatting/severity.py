"""The severity that selects an item's color. The report uses its values as CSS classes."""

from typing import Literal

from agentloop.provider import Fault

type Severity = Literal["info", "success", "warning", "error"]

TERMINAL_COLORS: dict[Severity, str] = {
    "info": "cyan",
    "success": "green",
    "warning": "yellow",
    "error": "red",
}
_WARNING_RUN_STATUSES = "awaiting_approval", "budget_exhausted", "max_turns", "cancelled", "running"
_WARNING_STATUSES = (*_WARNING_RUN_STATUSES, "denied", "skipped", "pending")


def get_fault_severity(fault: Fault) -> Severity:
    return "info" if fault.kind == "request_adapted" else "error"


def get_severity(status: str) -> Severity:
    """Return the severity of a run status or a tool call status."""
    if status in ("ok", "completed"):
        return "success"
    return "warning" if status in _WARNING_STATUSES else "error"
