"""Decoding of Gemini responses."""

from typing import Any, ClassVar

from agentloop.provider import (
    ErrorKind,
    FinishReason,
    ReasoningChunk,
    TextChunk,
)
from agentloop.providers.faults import classify
from agentloop.providers.protocols.decoder import Decoder
from agentloop.providers.protocols.gemini_calls import GeminiCallDecoder
from agentloop.providers.protocols.json_values import JsonObject, require_string
from agentloop.providers.protocols.usage import get_token_count
from agentloop.values.usage import Usage

_CONTENT_FILTER_REASONS = (
    *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "LANGUAGE", "ESCALATION"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION", "IMAGE_OTHER", "NO_IMAGE"),
    "MODEL_ARMOR",
)
_UNSPECIFIED_BLOCK_REASONS = (None, "", "BLOCK_REASON_UNSPECIFIED", "BLOCKED_REASON_UNSPECIFIED")
_BAD_TOOL_CALL_REASONS = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS")


class GeminiDecoder(Decoder):
    FINISH_REASONS: ClassVar[dict[str, FinishReason]] = {
        "STOP": "stop",
        **dict.fromkeys(("MAX_TOKENS", "CONTINUATION"), "length"),
        **dict.fromkeys(_CONTENT_FILTER_REASONS, "content_filter"),
    }
    FAILURE_REASONS: ClassVar[dict[str, ErrorKind]] = {
        **dict.fromkeys(_BAD_TOOL_CALL_REASONS, "bad_tool_call"),
        **dict.fromkeys(("MALFORMED_RESPONSE", "OTHER"), "server"),
        "MISSING_THOUGHT_SIGNATURE": "state_rejected",
        "PUP_LIMITED_DISABLED": "auth",
    }

    def __init__(self, issuer: str, max_tokens: int) -> None:
        super().__init__(issuer, max_tokens)
        self._usage: JsonObject = {}
        self._call_decoder = GeminiCallDecoder(self.chunks)
        self._slot = 0
        """Parts have no index, so a signature or a non-text part increments the slot."""

    def decode_event(self, event: JsonObject) -> None:
        if usage := event.get("usageMetadata"):
            self._usage |= usage  # Later events may omit some counts.
        for candidate in event.get("candidates") or ():
            if content := candidate.get("content"):
                for part in content.get("parts") or ():
                    if len(part) == 1 and type(text := part.get("text")) is str:
                        if text:
                            self.chunks.append(TextChunk(text, self._slot))
                    else:
                        self._decode_part(part, event)
            if "finishReason" in candidate:
                self._record_reason(candidate["finishReason"], event)
        if "promptFeedback" in event and (feedback := event["promptFeedback"]):
            is_blocked = feedback.get("blockReason") not in _UNSPECIFIED_BLOCK_REASONS
            self._record_reason("SAFETY" if is_blocked else None, event)
        if "error" in event:
            self.abort_stream(classify(event))
        if self.finish_reason:
            self.flush_pending()

    def decode_body(self, body: Any) -> bool:
        events = body if type(body) is list else [body]
        keys = ("candidates", "promptFeedback")
        if not any(type(event) is dict and key in event for event in events for key in keys):
            return False
        for event in events:
            if not self.is_done:
                self.decode_event(event)
        return True

    def _record_reason(self, reason: str | None, event: JsonObject) -> None:
        if reason and reason != "FINISH_REASON_UNSPECIFIED":
            self.record_identity(event.get("responseId"), event.get("modelVersion"))
            self.record_finish_reason(reason)

    def _decode_part(self, part: JsonObject, event: JsonObject) -> None:
        signature = part.get("thoughtSignature")
        state = self.build_state({"thoughtSignature": signature}) if signature else None
        if (call := part.get("functionCall")) is not None:
            self._call_decoder.decode_call(call, state, event)
        elif "text" in part or part.keys() <= {"thought", "thoughtSignature"}:
            chunk_type = ReasoningChunk if part.get("thought") else TextChunk
            if (text := part.get("text")) or state:
                self.chunks.append(chunk_type(require_string(text or ""), self._slot, state))
            if not signature:
                return
        else:  # a hosted tool's call or result
            self._slot += 1
            self.chunks.append(ReasoningChunk("", self._slot, self.build_state({"part": part})))
        self._slot += 1

    def flush_pending(self) -> None:
        counts = self._usage
        input_tokens = get_token_count(counts, "promptTokenCount")
        input_tokens += get_token_count(counts, "toolUsePromptTokenCount")
        reasoning_tokens = get_token_count(counts, "thoughtsTokenCount")
        output_tokens = get_token_count(counts, "candidatesTokenCount") + reasoning_tokens
        cached_tokens = get_token_count(counts, "cachedContentTokenCount")
        self.report_usage(Usage(input_tokens, output_tokens, cached_tokens, 0, reasoning_tokens))
