"""The output after a run: its answer, its termination, and the commands that continue it."""

import sys
from collections.abc import Collection, Iterator
from typing import Any

from rich.text import Text

from agentloop import NodeResult, PendingCall, SharedBudget, Termination
from agentloop.cli.formatting.advice import format_limit_flag, format_termination
from agentloop.cli.formatting.quantities import format_amount, format_count, format_usage
from agentloop.cli.formatting.severity import get_severity
from agentloop.cli.formatting.text import escape_controls, escape_json_controls
from agentloop.cli.storage import StoreLocation
from agentloop.cli.terminal.approval_prompt import format_pending_call
from agentloop.cli.terminal.console import format_title
from agentloop.termination import LimitDetail, LoopDetail
from agentloop.util.serialization import compute_digest
from agentloop.values.budget import Amount, get_used_amount


def compute_call_handle(call: PendingCall) -> str:
    """Return a short identifier for `call`. `call_id` alone is not unique across sibling nodes."""
    return compute_digest(f"{call.node_id} {call.call_id}")[:8]


def print_json(result: NodeResult[Any]) -> None:
    print(escape_json_controls(result.to_json(indent=2)), flush=True)


def print_answer(text: str) -> None:
    """Print `text`, with control characters escaped only if standard output is a terminal."""
    if text:
        output = escape_controls(text) if sys.stdout.isatty() else text
        print(output, end="" if text.endswith("\n") else "\n", flush=True)


def format_summary(
    result: NodeResult[Any],
    status: str,
    limits: dict[str, Amount],
    clamped_keys: Collection[str] = (),
) -> Iterator[Text]:
    usage = result.usage
    totals = [format_usage(usage, limits), format_count(usage.model_calls, "model call")]
    if usage.tool_calls:
        totals.append(format_count(usage.tool_calls, "tool call"))
    if usage.estimated_tokens:
        totals.append(f"{usage.estimated_tokens} tokens are estimated")
    title = format_title(get_severity(status), status)
    yield Text.assemble(title, (f"  {' · '.join(totals)}", "dim"))
    if status != "completed":
        message = format_termination(result.termination, result.run_id, clamped_keys)
        yield Text(f"  {escape_controls(message)}")


def format_session_usage(session: SharedBudget, spent: dict[str, Any]) -> Iterator[Text]:
    for key, limit in session.limits.items():
        used = format_amount(key, get_used_amount(spent, key))
        yield Text(f"  session {session.name}: {used} of {format_amount(key, limit)} {key}", "dim")


def format_next_commands(
    result: NodeResult[Any], status: str, location: StoreLocation | None
) -> Iterator[Text]:
    """Yield the pending calls and, if `location` is set, the commands that continue the run."""
    run_id = result.run_id
    for call in result.pending:
        yield from format_pending_call(call)
        if location:
            handle = compute_call_handle(call)
            for label, subcommand in (("To approve", "approve"), ("To deny   ", "deny")):
                command = location.format_command(subcommand, run_id, call_handle=handle)
                yield _format_suggestion(label, command)
    if not location or result.pending:
        return
    if (flags := _build_resume_flags(result.termination)) is not None:
        label = "If its process crashed" if status == "running" else "To continue"
        yield _format_suggestion(label, location.format_command("resume", run_id, *flags))


def _build_resume_flags(termination: Termination) -> tuple[str, ...] | None:
    """Return the flags with which `resume` can make progress, or `None` if it cannot."""
    match termination.kind, termination.detail:
        case _, LimitDetail() as detail:
            return _build_doubled_limit_flag(detail)
        case _, LoopDetail(signal="repeated_tool_call", count=count):
            return "--max-repeats", str(2 * count)
        case "output_truncated", _:
            return "--max-tokens", "N"
        case (("completed" | "loop_detected" | "refused"), _):
            return None
    return ()


def _format_suggestion(label: str, command: str) -> Text:
    return Text.assemble((f"  {label}  ", "dim"), (command, "bold"))


def _build_doubled_limit_flag(detail: LimitDetail) -> tuple[str, str]:
    new_limit = 2 * (detail.limit if detail.key == "seconds" else max(detail.limit, detail.used))
    value = f"{detail.pattern}={new_limit}" if detail.pattern else str(new_limit)
    return format_limit_flag(detail), value
