"""Large results: truncated in the conversation, stored in full, and read with `read_result`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from agentloop.events import CallFinished
from agentloop.kernel.compaction.planning import find_fitting_length
from agentloop.kernel.component_errors import STORE_BOUNDARY
from agentloop.kernel.requests.builder import RequestBuilder
from agentloop.kernel.requests.preamble import READ_RESULT_SCHEMA
from agentloop.kernel.runtime.journal import NodeJournal
from agentloop.kernel.state.history import truncate_result
from agentloop.messages import ToolResult
from agentloop.nodes.spec import READ_RESULT, Tool
from agentloop.nodes.tool_context import ToolError
from agentloop.util.serialization import parse_arguments

_FOOTER_BYTES = 200
_MIN_RESULT_TOKENS = 128  # below this, the truncation marker would be most of the result


def truncate_large_result(
    journal: NodeJournal, builder: RequestBuilder, finished: CallFinished
) -> CallFinished:
    """If `finished.result` exceeds the maximum length, truncate it and store its full text."""
    original = finished.result
    truncated = truncate_result(original, _compute_max_length(builder, original))
    if truncated is original:
        return finished
    key = f"result:{journal.state.started.nonce}:{original.call_id}"
    journal.defer_write(partial(journal.store.put_text, journal.tree.root_id, key, original.text))
    return replace(finished, result=truncated, text_key=key)


def _compute_max_length(builder: RequestBuilder, result: ToolResult, footer_bytes: int = 0) -> int:
    model, length = builder.model, len(result.text)
    max_bytes = model.tuning.result_bytes - footer_bytes
    max_tokens = max(model.max_input_tokens // 4, _MIN_RESULT_TOKENS) - footer_bytes // 4
    if length * 4 <= min(max_tokens, max_bytes):  # a character is at most 4 bytes or tokens
        return length
    length = find_fitting_length(result, max_bytes, lambda r: len(r.text.encode()), max_bytes)
    return max(find_fitting_length(result, max_tokens, builder.estimate_result_tokens, length), 1)


def build_read_result_tool(
    journal: NodeJournal, builder: RequestBuilder, tools: Mapping[str, Tool]
) -> Tool:
    async def read_result(call_id: str, offset: int = 0, length: int | None = None) -> str:
        result = journal.state.tool_calls.results.get(call_id)
        if result is None:
            raise ToolError(f"No call has the id {call_id!r}; take it from the result's marker.")
        total = result.full_length or len(result.text)
        if offset >= total:
            raise ToolError(f"The result has only {total} characters.")
        length = min(length or total, builder.model.tuning.result_bytes)
        text: str | None = result.text[offset : offset + length]
        if result.full_length is not None:
            text = await _load_stored_text(journal, call_id, offset, length)
        if text is None:
            tool = tools.get(result.tool)
            can_repeat = tool is not None and tool.read_only
            advice = (
                "call its tool again" if can_repeat else "do not repeat the call, which may write"
            )
            raise ToolError(f"That result is gone with an earlier run; {advice}.")
        page = ToolResult(call_id, READ_RESULT, text)
        text = text[: _compute_max_length(builder, page, _FOOTER_BYTES)]
        if (end := offset + len(text)) == total:
            return text
        return f"{text}\n[{total - end} characters follow from offset {end}.]"

    name, schema = READ_RESULT, READ_RESULT_SCHEMA
    return Tool(
        name,
        schema.description,
        schema.parameters,
        read_result,
        parse=_parse_range,
        read_only=True,
        redact=False,
    )


async def _load_stored_text(
    journal: NodeJournal, call_id: str, offset: int, length: int
) -> str | None:
    call = journal.state.tool_calls.calls.get(call_id)
    if not (call and call.finished and (key := call.finished.text_key)):
        return None
    with STORE_BOUNDARY:
        return await journal.store.get_text(journal.tree.root_id, key, offset, length)


def _parse_range(text: str) -> dict[str, object]:
    arguments = {key: value for key, value in parse_arguments(text).items() if value is not None}
    numbers = [value for key, value in arguments.items() if key != "call_id"]
    has_known_keys = arguments.keys() <= READ_RESULT_SCHEMA.parameters["properties"].keys()
    has_valid_numbers = all(type(number) is int and number >= 0 for number in numbers)
    if not (has_known_keys and has_valid_numbers and isinstance(arguments.get("call_id"), str)):
        raise ValueError("give call_id as a string, and offset and length as integers from 0")
    return arguments
