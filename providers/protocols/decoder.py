"""The base class of the decoders, which convert the events of one response to chunks."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

from pydantic_core import from_json

from agentloop.messages import Opaque
from agentloop.provider import (
    CallChunk,
    Chunk,
    ErrorKind,
    Fault,
    Finish,
    FinishReason,
    KeepAlive,
    TextChunk,
    UsageChunk,
)
from agentloop.providers.faults import classify, parse_body
from agentloop.providers.protocols.json_values import JsonObject
from agentloop.providers.transport.sse import EventReader
from agentloop.reply.call_assembly import is_placeholder
from agentloop.util.sanitization import sanitize_json
from agentloop.values.usage import Usage

_MALFORMED_EVENT_ERRORS = (
    *(ArithmeticError, AttributeError, LookupError),
    *(RecursionError, TypeError, ValueError),
)
_TYPE_KEYS = ("type", "object")
_REFUSAL_REASONS = ("refusal", "content_filter")
# Patterns are compiled on first use. Gateways forward the finish reasons of other protocols.
_FILTER_REASON_PATTERN = (
    r"(?i)content.?filter|safety|guardrail|prohibited|blocklist|refus|recitation|sensitive"
    r"|moderation|policy|spii|model_armor"
)
_CONTENT_FIELD_PATTERN = (
    rb'"(?:content|text|arguments|partial_json)":\s*"[^"]'
    rb'|"(?:tool_calls|function_call|functionCall|content_block)":[\s\[]*\{'
)
_JSON_BODY_PATTERN = rb"\{|\[\s*(?:\{|$)"


class Decoder(ABC):
    FINISH_REASONS: ClassVar[Mapping[str, FinishReason]]
    FAILURE_REASONS: ClassVar[Mapping[str, ErrorKind]]
    """Finish reasons that fail the attempt. A reason in neither table is a `bad_response`."""

    def __init__(self, issuer: str, max_tokens: int) -> None:
        self.issuer = issuer
        self.max_tokens = max_tokens
        self.chunks: list[Chunk] = []
        """Decoded chunks that the adapter has not yielded yet."""
        self.finish_reason: FinishReason | None = None
        self.fault: Fault | None = None
        self.response_id = self.response_model = ""
        self.is_context_edited = False
        self.is_done = False
        """Whether the adapter can stop reading the response."""
        self._reader = EventReader()
        self._has_events = False
        self._output_tokens = 0
        self._late_chunk: TextChunk | CallChunk | None = None
        """The last text or call that followed the last `Finish`."""
        self._has_late_usage = False
        """Whether usage followed `_late_chunk`."""
        self._high_surrogates: dict[tuple[Any, Hashable], str] | None = None

    @abstractmethod
    def decode_event(self, event: JsonObject) -> None:
        """Append the chunks of `event` to `chunks`."""

    @abstractmethod
    def decode_body(self, body: Any) -> bool:
        """Decode a non-streamed completion. Return `False` if the JSON `body` is not one."""

    def flush_pending(self) -> None:  # noqa: B027
        """Append to `chunks` any data that was buffered until the end of the stream."""

    def feed_block(self, block: bytes) -> None:
        reader = self._reader
        for data in reader.feed_block(block):
            try:
                event = from_json(data, cache_strings="keys")  # Values rarely repeat.
            except ValueError:
                event = self._parse_event_leniently(data)
            try:
                if event:
                    self._has_events = True
                    self.decode_event(event)
            except _MALFORMED_EVENT_ERRORS:
                self._abort_for_violation(data)
            if self.is_done:
                break
        if not self.chunks:  # a ping, a comment, or an event without content
            self.chunks.append(KeepAlive())
        elif self.finish_reason:
            self._track_late_content()
        if self._high_surrogates is not None:
            self._join_surrogate_pairs(self._high_surrogates)
        if reader.has_failed and not self.is_done:
            self.abort_stream(self._build_non_event_fault())

    def _abort_for_violation(self, data: bytes) -> None:
        message = f"The response violates the protocol: {_format_preview(data)}"
        self.abort_stream(Fault("bad_response", message))

    def _track_late_content(self) -> None:
        for chunk in self.chunks:
            match chunk:
                case Finish():
                    self._late_chunk = None
                case UsageChunk():
                    self._has_late_usage = True
                case TextChunk() | CallChunk() if chunk.text.strip() or getattr(chunk, "name", ""):
                    self._late_chunk, self._has_late_usage = chunk, False

    def _parse_event_leniently(self, data: bytes) -> Any:
        if (data := data.strip()) == b"[DONE]":
            self.is_done = True
        elif data:
            self._high_surrogates = self._high_surrogates or {}
            try:  # Unlike `from_json`, `json.loads` accepts a lone surrogate.
                return json.loads(data.decode(errors="replace"))
            except ValueError, RecursionError:
                message = f"An event is truncated or is not JSON: {_format_preview(data)}"
                if not self.finish_reason:
                    self.abort_stream(Fault("cut", message))
                elif re.search(_CONTENT_FIELD_PATTERN, data):
                    # The kernel ignores a `cut` that follows `Finish`.
                    self.abort_stream(Fault("server", message))
        return None

    def _join_surrogate_pairs(self, high_surrogates: dict[tuple[Any, Hashable], str]) -> None:
        """Move a trailing high surrogate from each chunk to the next chunk of the same part."""
        for chunk in self.chunks:
            if not isinstance(chunk, UsageChunk | Finish | KeepAlive):
                part_key = (type(chunk), chunk.slot)
                chunk.text = high_surrogates.pop(part_key, "") + chunk.text
                if "\ud800" <= chunk.text[-1:] <= "\udbff":
                    chunk.text, high_surrogates[part_key] = chunk.text[:-1], chunk.text[-1]

    def close_stream(self) -> None:
        """Decode any buffered data once the body has ended or is no longer needed."""
        if not self.is_done:
            self.feed_block(b"\n\n")
        self.chunks += [
            chunk_type(surrogate, slot)
            for (chunk_type, slot), surrogate in (self._high_surrogates or {}).items()
        ]
        if self._reader.non_event_bytes and not (self.is_done and self.fault):
            self._decode_non_event_bytes(bytes(self._reader.non_event_bytes))
        try:
            self.flush_pending()
        except _MALFORMED_EVENT_ERRORS:
            self.abort_stream(
                Fault("bad_response", "The stream's usage or state violates the protocol.")
            )
        if self.is_done and self.finish_reason in ("stop", "pause"):
            self._restore_finish()

    def _decode_non_event_bytes(self, data: bytes) -> None:
        content = parse_body(data)
        if not self._has_events:
            try:
                if self.decode_body(content):
                    self.is_done = True
                    return
            except _MALFORMED_EVENT_ERRORS:
                self._abort_for_violation(data)
                return
            if type(content) is str and re.match(_JSON_BODY_PATTERN, data):
                message = f"The response body is truncated or is not JSON: {_format_preview(data)}"
                self.abort_stream(Fault("cut", message))
                return
        if _is_error(content) or not (self.finish_reason or self.fault):
            self.abort_stream(self._build_non_event_fault())

    def _restore_finish(self) -> None:
        """Finish the content that followed an early finish reason, at the stream's terminator.

        A gateway also sends the terminator after its upstream connection fails, so a call without
        arguments also requires the usage.
        """
        self._track_late_content()
        if (chunk := self._late_chunk) is None:
            return
        if self._has_late_usage or type(chunk) is TextChunk or not is_placeholder(chunk.text):
            self._emit_finish(self._infer_finish_reason())

    def _build_non_event_fault(self) -> Fault:
        non_event_bytes = bytes(self._reader.non_event_bytes)
        content = parse_body(non_event_bytes)
        if self._has_events or self._reader.is_error or _is_error(content):
            return classify(content)
        preview = content if isinstance(content, str) else _format_preview(non_event_bytes)
        return Fault(
            "bad_response", f"The response is not an event stream; check base_url: {preview}"
        )

    def record_identity(self, response_id: object, model: object) -> None:
        if response_id and type(response_id) is str:
            self.response_id = response_id[:256]
        if model and type(model) is str:
            self.response_model = model[:256]

    def record_finish_reason(self, reason: str) -> None:
        """Record the vendor's finish reason. Reading continues, because usage may follow."""
        if mapped_reason := self.FINISH_REASONS.get(reason):
            self._emit_finish(mapped_reason)
        elif is_filter_reason(reason):
            self._emit_finish("content_filter")
        elif not self.fault:
            kind = self.FAILURE_REASONS.get(reason, "bad_response")
            self.fault = Fault(kind, f"The reply ended abnormally, with finish reason {reason!r}.")

    def record_refusal(self) -> None:
        """Emit the finish reason at once, so that no later failure can cause a retry."""
        if self.finish_reason != "refusal":
            self._emit_finish("refusal")

    def finish_without_reason(self, requires_usage: bool = True) -> None:
        """Infer the finish reason at the end of a response that reported none.

        A stream requires usage, because a gateway also closes it cleanly, but without usage, after
        its upstream connection fails.
        """
        if not self.finish_reason and (self._output_tokens or not requires_usage):
            self._emit_finish(self._infer_finish_reason())

    def _infer_finish_reason(self) -> FinishReason:
        return "length" if self._output_tokens >= self.max_tokens else self.finish_reason or "stop"

    def _emit_finish(self, reason: FinishReason) -> None:
        """A refusal overrides any reason or fault, and a later "stop" overrides nothing."""
        if self.finish_reason in _REFUSAL_REASONS:
            reason = self.finish_reason
        elif reason not in _REFUSAL_REASONS:
            if self.fault:
                return
            if self.finish_reason == "length" or (self.finish_reason and reason == "stop"):
                reason = self.finish_reason
        self.finish_reason = reason
        self.chunks.append(Finish(reason, self.response_id, self.response_model))

    def abort_stream(self, fault: Fault) -> None:
        self.is_done = True
        if not (self.fault and self.fault.kind == "refused"):
            self.fault = fault

    def report_usage(self, usage: Usage) -> None:
        self._output_tokens = usage.output_tokens
        if usage.input_tokens:  # Servers that do not count tokens report zeros.
            self.chunks.append(UsageChunk(usage, self.is_context_edited))

    def build_state(self, data: JsonObject, bound: bool = False) -> Opaque:
        return Opaque(self.issuer, from_json(sanitize_json(json.dumps(data))), bound)


def is_filter_reason(reason: object) -> bool:
    return type(reason) is str and re.search(_FILTER_REASON_PATTERN, reason) is not None


def _is_error(content: Any) -> bool:
    if type(content) is list and content:
        content = content[0]
    return type(content) is dict and ("error" in content or "error" in map(content.get, _TYPE_KEYS))


def _format_preview(data: bytes) -> str:
    return data[:4000].decode(errors="replace")
