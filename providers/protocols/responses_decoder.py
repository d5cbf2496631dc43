"""Decoding of the Responses protocol."""

from collections.abc import Callable
from typing import Any, ClassVar

from agentloop.messages import Opaque
from agentloop.provider import (
    CallChunk,
    ErrorKind,
    FinishReason,
    ReasoningChunk,
    TextChunk,
)
from agentloop.providers.faults import classify
from agentloop.providers.protocols.call_tracker import (
    CallTracker,
    Statement,
    TrackedCall,
    parse_statement,
)
from agentloop.providers.protocols.decoder import Decoder, is_filter_reason
from agentloop.providers.protocols.json_values import JsonObject, drop_none_values, require_string
from agentloop.providers.protocols.usage import parse_openai_usage

_CHUNK_TYPES_BY_EVENT: dict[str, type[TextChunk | ReasoningChunk]] = {
    "response.output_text.delta": TextChunk,
    "response.reasoning_summary_text.delta": ReasoningChunk,
    "response.reasoning_text.delta": ReasoningChunk,
    "response.reasoning.delta": ReasoningChunk,
}
_FINAL_EVENT_TYPES = (
    "response.completed",
    "response.incomplete",
    "response.failed",
    "response.done",
)


class ResponsesDecoder(Decoder):
    FINISH_REASONS: ClassVar[dict[str, FinishReason]] = {
        "completed": "stop",
        "max_output_tokens": "length",
        "max_tokens": "length",
        "content_filter": "content_filter",
    }
    FAILURE_REASONS: ClassVar[dict[str, ErrorKind]] = dict.fromkeys(
        ("failed", "cancelled", "incomplete", "reasoning_deadline_exceeded"), "server"
    )

    def __init__(self, issuer: str, max_tokens: int) -> None:
        super().__init__(issuer, max_tokens)
        self._streamed_types: dict[object, type] = {}
        """The chunk type of each slot that has received text or reasoning."""
        self._tracker = CallTracker(self.chunks)
        self._calls_by_address: dict[tuple[object, object], TrackedCall] = {}
        """By output index and item id. Either can be `None`, which matches any value."""
        self._has_items = False
        self._keeps_item_ids = True

    def decode_event(self, event: JsonObject) -> None:
        event_type = event.get("type") or ""
        if event_type == "response.function_call_arguments.delta":
            if delta := event["delta"]:
                address = (event.get("output_index"), event.get("item_id"))
                call = self._calls_by_address.get(address) or self._select_call(*address)
                call.fragments.append(delta if type(delta) is str else require_string(delta))
                self.chunks.append(CallChunk(delta, call.slot))
        elif chunk_type := _CHUNK_TYPES_BY_EVENT.get(event_type):
            if delta := event["delta"]:
                slot = event["output_index"] if "output_index" in event else event.get("item_id")
                self._streamed_types[slot] = chunk_type
                text = delta if type(delta) is str else require_string(delta)
                self.chunks.append(chunk_type(text, slot))
        else:
            self._decode_uncommon_event(event, event_type)

    def _decode_uncommon_event(self, event: JsonObject, event_type: str) -> None:
        index = event.get("output_index")
        if event_type in ("response.output_item.added", "response.output_item.done"):
            item, is_complete_item = event["item"], event_type.endswith("done")
            self._has_items = True
            if item["type"] == "function_call":
                self._decode_call_item(item, index, is_complete_item)
            else:
                self._decode_item(
                    item, item.get("id") if index is None else index, is_complete_item
                )
        elif event_type == "response.function_call_arguments.done":
            if any(statement := _parse_call(event)):
                call = self._select_call(index, event.get("item_id"))
                self._tracker.add_statement(call, statement, is_snapshot=True)
        elif event_type in ("response.refusal.delta", "response.refusal.done"):
            self.decode_event(
                event | {"type": "response.output_text.delta", "delta": event.get("delta")}
            )
            self.record_refusal()
        elif event_type == "response.created":
            response = event.get("response") or {}
            self.record_identity(response.get("id"), response.get("model"))
        elif event_type in _FINAL_EVENT_TYPES:
            self._decode_final_response(event["response"], event_type.removeprefix("response."))
        elif event_type in ("error", "response.error") or event.get("error"):
            self.abort_stream(classify(event))

    def decode_body(self, body: Any) -> bool:
        if type(body) is not dict or not (
            type(body.get("output")) is list or body.get("object") == "response"
        ):
            return False
        self._decode_final_response(body, "done")
        return True

    def _find_call(self, index: object, item_id: object) -> TrackedCall | None:
        """Some servers use one index for all items, and others change the item id in each event."""
        calls = self._calls_by_address
        call = calls.get((index, item_id))
        return (
            call or (item_id is not None and calls.get((None, item_id))) or calls.get((index, None))
        )

    def _select_call(self, index: object, item_id: object) -> TrackedCall:
        if (call := self._find_call(index, item_id)) is None:
            self._register_call(call := self._tracker.open_call(), index, item_id)
        return call

    def _register_call(self, call: TrackedCall, index: object, item_id: object) -> None:
        addresses = ((index, item_id), (index, None), (None, item_id), (None, None))
        self._calls_by_address |= dict.fromkeys(addresses, call)

    def _decode_call_item(self, item: JsonObject, index: object, is_complete_item: bool) -> None:
        tracker, statement = self._tracker, _parse_call(item)
        item_id = item.get("id") or item.get("call_id") or None
        is_new_index = index is not None and (index, None) not in self._calls_by_address
        call = None if is_new_index and not is_complete_item else self._find_call(index, item_id)
        if call and statement.id and call.id not in ("", statement.id):
            is_renamed = is_complete_item and not call.is_closed and call.is_completed_by(statement)
            call = tracker.calls_by_id.get(statement.id) or (call if is_renamed else None)
        if call is None:
            call = tracker.open_call()
        elif call.is_closed or (
            not is_complete_item and call.name and call.has_complete_arguments()
        ):
            earlier, call = call, tracker.open_call()
            tracker.share_id(earlier, call)
        self._register_call(call, index, item_id)
        call.is_closed = is_complete_item
        state = self._build_item_state(item) if is_complete_item else None
        tracker.add_statement(call, statement, state, is_snapshot=is_complete_item)

    def _decode_item(self, item: JsonObject, slot: object, is_complete_item: bool) -> None:
        """Decode any item but a call. A complete item adds its state, and any unstreamed text."""
        chunk_type: type[TextChunk | ReasoningChunk] = ReasoningChunk
        build_state: Callable[[JsonObject], Opaque | None] = self._build_reasoning_state
        parts: list[JsonObject] | tuple[()] = ()
        if item["type"] == "message":
            chunk_type, build_state = TextChunk, self._build_item_state
            parts = item.get("content") or ()
        elif item["type"] == "reasoning":
            parts = item.get("summary") or item.get("content") or ()
        else:  # a hosted tool call, or a compaction
            self.is_context_edited |= item["type"] == "compaction"
            build_state = self.build_state
        is_streamed = self._streamed_types.get(slot) is chunk_type
        if text := _join_text(parts) if is_complete_item and not is_streamed else "":
            self._streamed_types[slot] = chunk_type
        self.chunks.append(chunk_type(text, slot, build_state(item) if is_complete_item else None))
        if _is_refusal(item):
            self.record_refusal()

    def _build_reasoning_state(self, item: JsonObject) -> Opaque | None:
        if item.get("encrypted_content") or item.get("content"):
            state_keys = ("type", "id", "summary", "content", "encrypted_content")
            return self.build_state(
                {"summary": []} | {key: item[key] for key in state_keys if item.get(key)}
            )
        # The item has only an id, which cannot be resolved with `store=False`. Drop the ids of
        # later items too, because the server would then require this item.
        self._keeps_item_ids = False
        return None

    def _build_item_state(self, item: JsonObject) -> Opaque | None:
        metadata = drop_none_values(
            {"id": item.get("id") if self._keeps_item_ids else None, "phase": item.get("phase")}
        )
        return self.build_state(metadata) if metadata else None

    def _decode_final_response(self, response: JsonObject, event_status: str) -> None:
        self.is_done = True
        self.record_identity(response.get("id"), response.get("model"))
        self._decode_final_items(response.get("output") or [])
        usage = parse_openai_usage(response.get("usage") or {}, "input_tokens", "output_tokens")
        self.report_usage(usage)
        status = response.get("status") if event_status in ("completed", "done") else event_status
        reason = (response.get("incomplete_details") or {}).get("reason")
        reason = reason or status or "completed"
        if reason == "completed" and usage.output_tokens == self.max_tokens:
            reason = "max_output_tokens"  # llama.cpp reports a truncated reply as completed.
        error = response.get("error")
        if not error or is_filter_reason(reason):
            self.record_finish_reason(reason)
        if error:
            self.abort_stream(classify(error))

    def _decode_final_items(self, items: list[JsonObject]) -> None:
        """Decode the complete output, whose indexes need not match those of the stream."""
        tracker = self._tracker
        is_streamed = bool(self._has_items or self._streamed_types or tracker.calls)
        has_text = TextChunk in self._streamed_types.values()
        statements = [_parse_call(item) for item in items if item["type"] == "function_call"]
        calls = zip(statements, tracker.match_calls(statements), strict=True)
        for index, item in enumerate(items):
            if item["type"] == "function_call":
                statement, match = next(calls)
                # An item id would require its reasoning item, which the stream may have omitted.
                state = None if is_streamed else self._build_item_state(item)
                call = match or tracker.open_call()
                tracker.add_statement(call, statement, state, is_snapshot=bool(match))
            elif not is_streamed or (item["type"] == "message" and not has_text):
                self._decode_item(item, index, is_complete_item=True)
            elif _is_refusal(item):
                self.record_refusal()


def _parse_call(item: JsonObject) -> Statement:
    return parse_statement(item.get("call_id"), item.get("name"), item.get("arguments"))


def _is_refusal(item: JsonObject) -> bool:
    parts = (item.get("content") or ()) if item["type"] == "message" else ()
    return any(part.get("type") == "refusal" for part in parts)


def _join_text(parts: list[JsonObject] | tuple[()]) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts)
