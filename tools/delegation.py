"""`delegate`: run a child agent as a tool."""

from dataclasses import replace
from typing import Any

from agentloop import NodeResult, NodeSpec, Tool, ToolContext, ToolError, tool

_MAX_REPORTED_RECEIPTS = 10
_MAX_EXCERPT_CHARS = 200


def delegate(
    spec: NodeSpec[Any],
    *,
    description: str | None = None,
    parallel: bool = False,
    approval: bool = False,
    stream_text: bool = False,
) -> Tool:
    """Return a tool that runs `spec` as a child, under the caller's budget and capability.

    The tool has the name of `spec`.
    Read-only children run concurrently; with `parallel`, so do children that write. With
    `stream_text`, the child's text deltas reach the parent's observers.
    """

    # Replay compares the default description and that of `task`, so their text must not change.
    async def run_child(task: str, context: ToolContext[Any]) -> str:
        """Run the child.

        Args:
            task: Everything that the agent needs to know. It sees none of this conversation.
        """
        result = await context.run_child(spec, task, stream_text=stream_text)
        if result.termination.kind != "completed":
            raise ToolError(_format_incomplete_result(result), unknown=False)
        is_plain_text = (
            isinstance(result.output, str) and result.output.strip() == result.text.strip()
        )
        return result.text if is_plain_text else result.output_json or result.text

    delegation_tool = tool(
        run_child,
        name=spec.name,
        description=description or f"Hand a task to the agent {spec.name}, and get its answer.",
        idempotent=True,  # executing the call again resumes the same child
        confined=True,
        parallel=parallel,
        approval=approval,
        timeout=None,
    )
    return replace(delegation_tool, child=spec)


def _format_incomplete_result(result: NodeResult[Any]) -> str:
    # Omit `termination.message`: it contains run ids and limit values, and is meant for the user.
    lines = [f"{result.name} stopped before it had finished ({result.termination.kind})."]
    if result.text:
        lines += "Partial answer:", result.text
    if result.receipts:
        lines.append(f"Last tool calls, of {len(result.receipts)}:")
    for receipt in result.receipts[-_MAX_REPORTED_RECEIPTS:]:
        arguments = str(receipt.arguments)[:_MAX_EXCERPT_CHARS]
        result_text = receipt.result[:_MAX_EXCERPT_CHARS]
        lines.append(f"{receipt.tool}({arguments}) {receipt.status}: {result_text}")
    return "\n".join(lines)
