"""Invariant 4: each call has one receipt, and every request is a valid history."""

import json
import re
from collections import Counter
from zlib import crc32

from agentloop import CallFinished
from agentloop.messages import Media, Reasoning, Text, ToolCall, ToolResult
from tests.simulation.checks import iter_node_results
from tests.simulation.world import Invariant

_INVALID_CHARACTER = re.compile("[\x00\ud800-\udfff]")
_PART_TYPES_BY_ROLE = {
    "user": (Text, Media),
    "assistant": (Text, Reasoning, ToolCall),
    "tool": (ToolResult,),
}


def hash_prefix(request, message_count):
    """Hash the preamble and the first `message_count` messages, which bound reasoning signs."""
    part_texts = [
        part.arguments if isinstance(part, ToolCall) else getattr(part, "text", "media")
        for message in request.messages[:message_count]
        for part in message.parts
    ]
    tool_names = [tool.name for tool in request.preamble.tools]
    prefix = "|".join([request.preamble.instructions, *tool_names, *part_texts])
    return crc32(prefix.encode(errors="replace"))


def check_request(worker, node, request, issuer):
    # Messages cached in `request.memo` are only compared for equality, not validated again.
    checked_messages = request.memo.get("checked", ())
    request.memo["checked"] = messages = request.messages
    start = len(checked_messages)
    errors = [*_iter_history_errors(messages, start), *_iter_state_errors(request, issuer, start)]
    if messages[:start] != checked_messages:
        errors.append("shares a memo with a request that it does not extend")
    if request.is_sample:
        if request.preamble.tools or len(messages) > 1:
            errors.append("is a sample, but has tools or more than one message")
    elif not any(node.prompt in message.text for message in messages if message.role == "user"):
        errors.append("does not contain the node's prompt")
    if request.max_tokens < 1:
        errors.append(f"has max_tokens={request.max_tokens}")
    for error in errors:
        worker.world.add_violation(Invariant.HISTORY, f"A request {error} ({node.run_id}).")


def _iter_history_errors(messages, start=0):
    if not messages or messages[0].role != "user":
        yield "does not start with a user message"
    call_ids, pending_ids = [], []
    for message in messages:
        if [result.call_id for result in message.results] != pending_ids:
            yield "has mismatched calls and results"
        pending_ids = [call.id for call in message.calls]
        call_ids += pending_ids
    if pending_ids:
        yield "ends with calls that have no results"
    if len(set(call_ids)) < len(call_ids) or not all(call_ids):
        yield "has a missing or duplicate call id"
    for message in messages[start:]:
        allowed_types = _PART_TYPES_BY_ROLE[message.role]
        if not message.parts or not all(isinstance(part, allowed_types) for part in message.parts):
            yield "has an empty message, or a part type that its role does not allow"
        yield from filter(None, map(_find_part_error, message.parts))


def _find_part_error(part):
    if isinstance(part, Media):
        return None
    text = part.arguments if isinstance(part, ToolCall) else part.text
    if _INVALID_CHARACTER.search(text):
        return "has a NUL or a lone surrogate"
    if isinstance(part, ToolCall):
        return None if part.name and _is_json_object(text) else "has a malformed call"
    return None if text.strip() or getattr(part, "state", None) else "has a blank part"


def _is_json_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _iter_state_errors(request, issuer, start):
    for index, message in enumerate(request.messages[start:], start):
        for state in filter(None, (getattr(part, "state", None) for part in message.parts)):
            if state.issuer != issuer:
                yield "contains opaque state from a different issuer"
            elif state.bound and state.data["prefix"] != hash_prefix(request, index):
                yield "contains reasoning that is bound to a different prefix"


def check_result(world, job, root_result):
    for node, result in iter_node_results(job, root_result):
        errors = list(_iter_history_errors(result.messages))
        new_messages = result.messages[len(job.history) if node is job.root else 0 :]
        statuses = [(r.call_id, r.status) for message in new_messages for r in message.results]
        if statuses != [(receipt.call_id, receipt.status) for receipt in result.receipts]:
            errors.append("has mismatched calls and receipts")
        if any("<notice>" in message.text for message in result.messages):
            errors.append("contains a notice")
        for error in errors:
            world.add_violation(Invariant.HISTORY, f"A result {error} ({result.run_id}).")


def check_journal(world, entries):
    finish_counts = Counter(
        (entry.run_id, entry.result.call_id) for entry in entries if isinstance(entry, CallFinished)
    )
    if duplicates := [call_key for call_key, count in finish_counts.items() if count > 1]:
        world.add_violation(Invariant.HISTORY, f"A call was finished twice: {duplicates}.")
