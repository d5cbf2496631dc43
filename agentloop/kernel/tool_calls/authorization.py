"""Authorization of a tool call: check the name, the arguments, the capability and the approval."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from agentloop.events import CallFinished
from agentloop.kernel.component_errors import format_error
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.kernel.state.call_record import CallRecord
from agentloop.kernel.state.unresolved_writes import get_write_id
from agentloop.kernel.tool_calls.approvals import Approvals
from agentloop.kernel.tool_calls.authorized_call import AuthorizedCall, CallRejectedError
from agentloop.messages import ToolCall
from agentloop.nodes.spec import READ_RESULT, Tool
from agentloop.util.redaction import Redactor
from agentloop.util.validation import format_validation_error
from agentloop.values.capability import UNLIMITED, Capability


async def authorize_call(
    approvals: Approvals,
    capability: Capability,
    record: CallRecord,
    tool: Tool | None,
    is_blocked: bool,
) -> AuthorizedCall | None:
    """Return `None` if the call is now finished or must wait.

    `is_blocked` means that an earlier call awaits a decision, so this one will not run yet.
    """
    journal = approvals.journal
    try:
        if tool is None:
            assert journal.state.opened is not None
            text = _format_unknown_tool(record.request.name, journal.state.opened.tools)
            raise CallRejectedError("invalid", text)
        call = _prepare_call(journal, capability, record, tool)
        if (started := record.started) and not (started.repeatable and call.is_repeatable):
            result = record.build_interrupted_result()
            journal.record_entries(CallFinished(result=result, permission=started.permission))
            return None
        check_capability(journal, capability, tool)
        permission = "allowed" if tool.name == READ_RESULT else await approvals.get_permission(call)
    except CallRejectedError as rejection:
        # An argument that is invalid now, such as a path, may be valid after the earlier calls.
        if not (is_blocked and rejection.status == "invalid"):
            journal.record_entries(rejection.build_entry(record))
        return None
    return permission and call._replace(permission=permission)


def check_capability(journal: NodeJournal, capability: Capability, tool: Tool) -> None:
    if capability is UNLIMITED:
        return
    if capability.is_expired(journal.tree.get_timestamp()):
        raise CallRejectedError.from_denial("this agent's permissions have expired")
    if tool.name != READ_RESULT and (reason := tool.get_denial_reason(capability)):
        raise CallRejectedError.from_denial(reason)


def _prepare_call(
    journal: NodeJournal, capability: Capability, record: CallRecord, tool: Tool
) -> AuthorizedCall:
    """Validate the arguments, and choose the idempotency key."""
    arguments, read_only = (
        _validate_arguments(record, tool, journal.tree.redactor),
        tool.is_read_only_under(capability),
    )
    if started := record.started:
        key = started.idempotency_key
        return AuthorizedCall(record, tool, arguments, read_only, key, started.repeats)
    own_key = f"{journal.state.started.nonce}-{record.number}"
    unresolved_writes = () if read_only else journal.tree.state.unresolved_writes.list_writes()
    for write_id, (earlier, earlier_key, is_unknown) in unresolved_writes:
        if earlier.name == tool.name and (
            write_id == get_write_id(record) or _has_equal_arguments(tool, earlier, arguments)
        ):
            # An idempotent tool that takes no context cannot depend on its key.
            is_safe = tool.idempotent and (
                earlier_key is not None or tool.context_parameter is None
            )
            is_safe |= not is_unknown  # after an error, the same key is the only precaution
            key = earlier_key or own_key
            return AuthorizedCall(record, tool, arguments, read_only, key, write_id, not is_safe)
    return AuthorizedCall(record, tool, arguments, read_only, own_key)


def _validate_arguments(record: CallRecord, tool: Tool, redactor: Redactor) -> Mapping[str, Any]:
    problem = record.parse_error
    if problem is None:
        try:
            return tool.parse(record.request.arguments)
        except ValueError as error:
            problem = redactor.redact_error(format_validation_error(error))
        except Exception as error:
            problem = format_error(error, redactor)
    advice = "Fix them and call it again."
    raise CallRejectedError("invalid", f"The arguments are invalid: {problem[:2000]}. {advice}")


def _has_equal_arguments(tool: Tool, earlier: ToolCall, arguments: Mapping[str, Any]) -> bool:
    try:
        return tool.parse(earlier.arguments) == arguments
    except Exception:
        return False


def _format_unknown_tool(name: str, tool_names: Sequence[str]) -> str:
    name = name[:80]
    if not tool_names:
        return f"There is no tool {name!r}, nor any other. Answer without tools."
    if len(tool_names) > 30:
        tool_names = get_close_matches(name, tool_names, 10, 0)
    return f"There is no tool {name!r}. Call one of: {', '.join(tool_names)}."
