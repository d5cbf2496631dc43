"""Decoding of Chat Completions responses."""

from itertools import groupby
from typing import Any, ClassVar

from agentloop.messages import Opaque
from agentloop.provider import (
    CallChunk,
    ErrorKind,
    Fault,
    FinishReason,
    ProviderError,
    ReasoningChunk,
    TextChunk,
)
from agentloop.providers.faults import classify
from agentloop.providers.protocols.call_tracker import CallTracker, Statement, parse_statement
from agentloop.providers.protocols.decoder import Decoder, is_filter_reason
from agentloop.providers.protocols.json_values import JsonObject, drop_none_values, require_string
from agentloop.providers.protocols.usage import parse_openai_usage
from agentloop.reply.accumulator import MAX_REPLY_CHUNKS

_STOP_REASONS = (
    *("stop", "tool_calls", "function_call", "tool_call", "tool_use", "end_turn"),
    *("eos", "eos_token", "stop_sequence", "end", "complete", "completed"),
)


class ChatDecoder(Decoder):
    FINISH_REASONS: ClassVar[dict[str, FinishReason]] = {
        **dict.fromkeys(_STOP_REASONS, "stop"),
        **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
        "content_filter": "content_filter",
        "refusal": "refusal",
    }
    FAILURE_REASONS: ClassVar[dict[str, ErrorKind]] = {
        **dict.fromkeys(("error", "network_error", "abort", "timeout"), "server"),
        "insufficient_system_resource": "overloaded",
        "malformed_function_call": "bad_tool_call",
        "model_context_window_exceeded": "context_overflow",
    }

    def __init__(self, issuer: str, max_tokens: int) -> None:
        super().__init__(issuer, max_tokens)
        self._usage: JsonObject | None = None
        self._has_text = False
        self._reasoning_state: Opaque | None = None
        self._reasoning_details: list[JsonObject] = []
        self._tracker = CallTracker(self.chunks)

    def decode_event(self, event: JsonObject) -> None:
        if choices := event.get("choices"):
            for choice in choices:
                if delta := choice.get("delta"):
                    # Fast path: most deltas contain only text or only arguments.
                    has_one_field = len(delta) == 1
                    if has_one_field and type(text := delta.get("content")) is str:
                        if text:
                            self._has_text = True
                            self.chunks.append(TextChunk(text))
                    elif has_one_field and (calls := delta.get("tool_calls")):
                        self._decode_call_deltas(calls)
                    else:
                        if not self.response_id:
                            self.record_identity(event.get("id"), event.get("model"))
                        self._decode_delta(delta)
                if choice.get("finish_reason"):
                    self._decode_final_choice(choice, event)
        elif event.get("object") == "error":
            self.abort_stream(classify(event))
        if usage := event.get("usage") or ("x_groq" in event and event["x_groq"].get("usage")):
            self._usage = usage  # Some servers repeat the usage in every event.
            if not self.response_id:
                self.record_identity(event.get("id"), event.get("model"))
        if self.finish_reason:
            self._report_pending_usage()
        if "error" in event and event["error"]:  # noqa: RUF019 (faster than `get`)
            self.abort_stream(classify(event))

    def decode_body(self, body: Any) -> bool:
        choices = body.get("choices") if type(body) is dict else None
        if not (choices and "message" in choices[0]):
            return False
        if not choices[0].get("finish_reason"):
            self._decode_final_choice(choices[0], body)
        self.decode_event(body | {"choices": [choices[0] | {"delta": None}]})
        self._report_pending_usage()
        self.finish_without_reason(requires_usage=False)
        return True

    def _decode_final_choice(self, choice: JsonObject, event: JsonObject) -> None:
        self.record_identity(event.get("id"), event.get("model"))
        if message := choice.get("message"):
            self._decode_message(message)
        if is_filter_reason(choice.get("native_finish_reason")):  # OpenRouter
            self.record_finish_reason("content_filter")
        elif reason := choice.get("finish_reason"):
            self.record_finish_reason(reason.lower())
        self._usage = choice.get("usage") or self._usage
        if error := choice.get("error"):
            self.abort_stream(classify(error))

    def _decode_message(self, message: JsonObject) -> None:
        """Decode the whole message, of which any part may have been streamed already."""
        if not self._has_text:
            fields = {"content": message.get("content"), "refusal": message.get("refusal")}
            if not self._reasoning_state:
                fields = message | {"tool_calls": None, "function_call": None}
            self._decode_delta(fields)
        calls = _list_calls(message)
        statements = [_parse_call(call) for call in calls]
        matches = self._tracker.match_calls(statements)
        for call, statement, match in zip(calls, statements, matches, strict=True):
            if any(statement):
                state = self._build_call_state(call)
                self._tracker.add_statement(
                    match or self._tracker.open_call(), statement, state, is_snapshot=bool(match)
                )

    def _decode_delta(self, delta: JsonObject) -> None:
        if reasoning_text := delta.get("reasoning_content"):
            self._append_reasoning(reasoning_text, "reasoning_content")
        elif reasoning_text := delta.get("reasoning"):
            self._append_reasoning(reasoning_text, "reasoning")
        for detail in delta.get("reasoning_details") or ():
            self._reasoning_details.append(detail)
            if len(self._reasoning_details) > MAX_REPLY_CHUNKS:
                message = f"reasoning_details exceeded the limit of {MAX_REPLY_CHUNKS:,} parts."
                raise ProviderError(Fault("bad_response", message))
            text = "" if reasoning_text else detail.get("text") or detail.get("summary") or ""
            if text or not self._reasoning_state:
                self._append_reasoning(text, "reasoning")
        if isinstance(content := delta.get("content"), list):
            self._decode_content_blocks(content)
        elif content:
            self._has_text = True
            self.chunks.append(TextChunk(require_string(content)))
        if refusal := delta.get("refusal"):
            self._append_text(refusal)
            self.record_refusal()
        if delta.get("tool_calls") or ("function_call" in delta):
            self._decode_call_deltas(_list_calls(delta))

    def _append_text(self, text: object) -> None:
        self._has_text = True
        self.chunks.append(TextChunk(require_string(text)))

    def _append_reasoning(self, text: str, field: str) -> None:
        self._reasoning_state = self._reasoning_state or Opaque(self.issuer, {"field": field})
        self.chunks.append(ReasoningChunk(require_string(text), 0, self._reasoning_state))

    def _decode_content_blocks(self, blocks: list[JsonObject]) -> None:
        for block in blocks:
            for fragment in block.get("thinking") or ():
                self._append_reasoning(fragment.get("text") or "", "content")
            if text := block.get("text"):
                self._append_text(text)
            elif refusal := block.get("refusal"):
                self._append_text(refusal)
                self.record_refusal()

    def _decode_call_deltas(self, deltas: list[JsonObject]) -> None:
        position = 0
        for delta in deltas:
            function, index = delta.get("function") or {}, delta.get("index")
            arguments = function.get("arguments")
            if (  # Fast path: a fragment of the arguments of a known call.
                type(arguments) is str
                and not (delta.get("id") or function.get("name") or "extra_content" in delta)
                and (call := self._tracker.calls_by_index.get(index))
            ):
                if arguments:
                    call.fragments.append(arguments)
                    self.chunks.append(CallChunk(arguments, call.slot))
                continue
            statement, state = _parse_call(delta), self._build_call_state(delta)
            if index is None and len(deltas) > 1 and statement.name and not statement.id:
                index = position  # Identical calls in one event are distinct.
                position += 1
            if state or any(statement):
                self._tracker.add_delta(index, statement, state)

    def _build_call_state(self, call: JsonObject) -> Opaque | None:
        extra_content = call.get("extra_content")
        return self.build_state({"extra_content": extra_content}) if extra_content else None

    def _report_pending_usage(self) -> None:
        if usage := self._usage:
            self._usage = None
            self.report_usage(parse_openai_usage(usage, "prompt_tokens", "completion_tokens"))

    def flush_pending(self) -> None:
        self._report_pending_usage()
        if self.is_done:
            self.finish_without_reason()
        if details := _merge_reasoning_details(self._reasoning_details):
            bound = any(str(detail.get("format")).startswith("anthropic") for detail in details)
            self.chunks.append(ReasoningChunk("", 0, self.build_state({"details": details}, bound)))


def _list_calls(message: JsonObject) -> list[JsonObject]:
    """Return `tool_calls`, or else the legacy `function_call`, which some servers also send."""
    function = message.get("function_call")
    return message.get("tool_calls") or ([{"index": 0, "function": function}] if function else [])


def _parse_call(call: JsonObject) -> Statement:
    function = call.get("function") or {}
    return parse_statement(call.get("id"), function.get("name"), function.get("arguments"))


def _merge_reasoning_details(fragments: list[JsonObject]) -> list[JsonObject]:
    """Merge the fragments of each reasoning block: gateways require complete blocks in requests."""
    details = []
    for (kind, _), group in groupby(
        fragments, lambda fragment: (fragment.get("type"), fragment.get("index"))
    ):
        block_fragments = list(group)
        if key := {"reasoning.text": "text", "reasoning.summary": "summary"}.get(kind or ""):
            merged = {
                name: value
                for fragment in block_fragments
                for name, value in drop_none_values(fragment).items()
            }
            merged |= {
                name: value
                for fragment in block_fragments
                for name, value in fragment.items()
                if value
            }
            block_fragments = [
                merged | {key: "".join(fragment.get(key) or "" for fragment in block_fragments)}
            ]
        details += block_fragments
    return details
