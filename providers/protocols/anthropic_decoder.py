"""Decoding of Anthropic Messages responses."""

import json
from collections import defaultdict
from typing import Any, ClassVar

from agentloop.provider import (
    CallChunk,
    ErrorKind,
    FinishReason,
    ReasoningChunk,
    TextChunk,
)
from agentloop.providers.faults import classify
from agentloop.providers.protocols.call_tracker import CallTracker, parse_statement
from agentloop.providers.protocols.decoder import Decoder
from agentloop.providers.protocols.json_values import JsonObject, drop_none_values, require_string
from agentloop.providers.protocols.usage import get_token_count
from agentloop.values.usage import Usage


class AnthropicDecoder(Decoder):
    FINISH_REASONS: ClassVar[dict[str, FinishReason]] = {
        **dict.fromkeys(("end_turn", "tool_use", "stop_sequence"), "stop"),
        **dict.fromkeys(("pause_turn", "compaction"), "pause"),
        "max_tokens": "length",
        "refusal": "refusal",
    }
    FAILURE_REASONS: ClassVar[dict[str, ErrorKind]] = {
        "model_context_window_exceeded": "context_overflow",
        "schema_enforcement_failed": "bad_tool_call",
        "server_timeout": "server",
    }

    def __init__(self, issuer: str, max_tokens: int) -> None:
        super().__init__(issuer, max_tokens)
        self._usage: JsonObject = {}
        self._tracker = CallTracker(self.chunks)
        self._has_final_usage = False
        self._open_blocks: dict[int, JsonObject] = {}
        """Open blocks that later requests must return intact: thinking and opaque blocks."""
        self._field_fragments: defaultdict[int, dict[str, list[str]]] = defaultdict(dict)
        """The string deltas received for each field of `_open_blocks`."""

    def decode_event(self, event: JsonObject) -> None:
        match event.get("type"):
            case "content_block_delta":
                delta = event["delta"]
                if delta["type"] == "text_delta":
                    if text := delta["text"]:
                        text = text if type(text) is str else require_string(text)
                        self.chunks.append(TextChunk(text, int(event["index"])))
                elif type(text := delta.get("partial_json")) is str and (
                    call := self._tracker.calls_by_index.get(event["index"])
                ):
                    if text:
                        call.fragments.append(text)
                        self.chunks.append(CallChunk(text, call.slot))
                else:
                    self._decode_delta(delta, int(event["index"]))
            case "content_block_start":
                self._start_block(event["content_block"], int(event["index"]))
            case "content_block_stop":
                self._stop_block(int(event["index"]))
            case "message_start":
                self._start_message(event["message"])
            case "message_delta":
                self._finish_message(event, (event.get("delta") or {}).get("stop_reason"))
            case "message_stop":
                self.is_done = True
                if self._has_final_usage:
                    self.finish_without_reason()
            case kind if kind == "error" or event.get("error"):
                self.abort_stream(classify(event))

    def decode_body(self, body: Any) -> bool:
        if not (type(body) is dict and type(body.get("content")) is list):
            return False
        self._start_message(body)
        self._finish_message(body, body.get("stop_reason"))
        self.finish_without_reason(requires_usage=False)
        return True

    def _start_message(self, message: JsonObject) -> None:
        self.record_identity(message.get("id"), message.get("model"))
        self._update_usage(message)
        for index, block in enumerate(message.get("content") or ()):
            self._start_block(block, index)
            self._stop_block(index)
        if message.get("content") and (reason := message.get("stop_reason")):
            self.record_finish_reason(reason)

    def _finish_message(self, message: JsonObject, reason: str | None) -> None:
        self._update_usage(message)
        self._has_final_usage = bool(get_token_count(message.get("usage") or {}, "output_tokens"))
        if reason:
            self.record_finish_reason(reason)

    def _start_block(self, block: JsonObject, index: int) -> None:
        if block["type"] == "text":
            self.chunks.append(TextChunk(require_string(block.get("text") or ""), index))
        elif block["type"] == "tool_use":
            statement = parse_statement(block.get("id"), block.get("name"), block.get("input"))
            self._tracker.add_delta(index, statement)
        else:
            self.is_context_edited |= block["type"] == "compaction"
            self._tracker.calls_by_index.pop(index, None)
            self._open_blocks[index] = block
            self.chunks.append(ReasoningChunk(require_string(block.pop("thinking", "")), index))

    def _decode_delta(self, delta: JsonObject, index: int) -> None:
        match delta.pop("type"):
            case "input_json_delta" if index not in self._open_blocks:
                if arguments := delta["partial_json"]:
                    self._tracker.add_delta(index, parse_statement("", "", arguments))
            case "thinking_delta":
                if text := delta["thinking"]:
                    self.chunks.append(ReasoningChunk(require_string(text), index))
            case _ if (
                index in self._open_blocks
            ):  # a signature, a hosted tool's input, or a compaction
                for field, fragment in delta.items():
                    if type(fragment) is str:
                        self._field_fragments[index].setdefault(field, []).append(fragment)

    def _stop_block(self, index: int) -> None:
        if call := self._tracker.calls_by_index.get(index):
            call.is_closed = True
        if block := self._open_blocks.pop(index, None):
            for field, fragments in self._field_fragments.pop(index, {}).items():
                block[field] = (block.get(field) or "") + "".join(fragments)
            if arguments := block.pop("partial_json", ""):
                try:
                    block["input"] = json.loads(arguments)
                except ValueError:  # `max_tokens` truncated a hosted tool call, so it never ran.
                    return
            state = self.build_state(block, bound=block["type"].endswith("thinking"))
            self.chunks.append(ReasoningChunk("", index, state))

    def _update_usage(self, message: JsonObject) -> None:
        edits = (message.get("context_management") or {}).get("applied_edits")
        self.is_context_edited |= bool(edits or message.get("input_transformations"))
        self._usage |= drop_none_values(message.get("usage") or {})
        # The usage of a server-side compaction appears only in `iterations`.
        compactions = [
            iteration
            for iteration in self._usage.get("iterations", ())
            if iteration.get("type") == "compaction"
        ]
        self.report_usage(sum(map(_parse_usage, compactions), _parse_usage(self._usage)))


def _parse_usage(counts: JsonObject) -> Usage:
    cache_read_tokens = get_token_count(counts, "cache_read_input_tokens")
    cache_write_tokens = get_token_count(counts, "cache_creation_input_tokens")
    thinking_tokens = get_token_count(counts.get("output_tokens_details") or {}, "thinking_tokens")
    uncached_tokens = get_token_count(counts, "input_tokens")
    return Usage(
        uncached_tokens + cache_read_tokens + cache_write_tokens,
        get_token_count(counts, "output_tokens"),
        cache_read_tokens,
        cache_write_tokens,
        thinking_tokens,
    )
