"""Anthropic's Messages API, including its Bedrock and Vertex variants."""

import json
import re
from typing import ClassVar

import httpx
from pydantic_core import to_json

from agentloop.messages import Media, Message, Part, Reasoning, Text, ToolCall, ToolResult
from agentloop.provider import (
    Effort,
    Preamble,
    Request,
)
from agentloop.providers.catalog.models import THINKING_BUDGET_TOKENS
from agentloop.providers.protocols.adaptation import (
    OUTPUT_SCHEMA_PATTERN,
    Adaptation,
    define_optional_field,
)
from agentloop.providers.protocols.adapter import Adapter
from agentloop.providers.protocols.anthropic_decoder import AnthropicDecoder
from agentloop.providers.protocols.encoding import to_wire_id, to_wire_name
from agentloop.providers.protocols.json_values import JsonObject, drop_none_values

MIN_THINKING_TOKENS = 1024

_CALL_ID_PATTERN = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_TOKEN_COUNT_FIELDS = (
    "model",
    "anthropic_version",
    "system",
    "tools",
    "tool_choice",
    "thinking",
    "output_config",
)
_CACHE_MARKER_SUFFIX = b',"cache_control":{"type":"ephemeral"}}]}'
_CACHE_MARKERS = define_optional_field(
    "system.cache_control", "tools.cache_control", alias="prompt caching"
)
_DEFAULT_THINKING = define_optional_field("thinking", alias="adaptive", is_ambiguous=True)
_TOOL_CHOICE = define_optional_field("tool_choice")


class AnthropicAdapter(Adapter):
    HISTORY = "messages"
    DECODER = AnthropicDecoder
    OPTIONAL_FIELDS = (
        _CACHE_MARKERS,
        _TOOL_CHOICE,
        define_optional_field("thinking.display"),
        define_optional_field("tools.eager_input_streaming"),
        define_optional_field(
            "output_config.format", alias=rf"{OUTPUT_SCHEMA_PATTERN}|output_config(?!\.effort)"
        ),
        define_optional_field("messages.content.is_error"),
    )
    HEADERS: ClassVar[dict[str, str]] = {"anthropic-version": "2023-06-01"}
    TOOL_NAME = r"[a-zA-Z0-9_-]{1,128}"

    @property
    def _is_vertex(self) -> bool:
        return self._target.preset.dialect == "vertex"

    @property
    def _is_claude(self) -> bool:
        return "claude" in self._target.model

    async def count_tokens(self, request: Request) -> int | None:
        path = f"{self._url.path}/count_tokens"
        body = self._encode_count_body(request, _TOKEN_COUNT_FIELDS)
        if self._is_vertex:  # The path has no model, so the body names it.
            path = f"{self._base_path}/publishers/anthropic/models/count-tokens:rawPredict"
            body = b'{"model":%b,%b' % (to_json(self._target.model), body[1:])
        url = self._http.build_url(path)
        return await self._fetch_token_count(url, body, request, "input_tokens")

    def _list_optional_fields(self, preamble: Preamble) -> tuple[Adaptation, ...]:
        if preamble.settings.reasoning_effort is None:
            return (*self.OPTIONAL_FIELDS, _DEFAULT_THINKING)
        return self.OPTIONAL_FIELDS

    def _build_stream_url(self) -> httpx.URL:
        if self._is_vertex:
            model = f"publishers/anthropic/models/{self._target.model}"
            return self._http.build_url(f"{self._base_path}/{model}:streamRawPredict")
        return self._http.build_url(f"{self._base_path.removesuffix('/v1')}/v1/messages")

    def _build_preamble_fields(self, preamble: Preamble) -> JsonObject:
        settings, traits = preamble.settings, self._target.traits
        text, schema = preamble.instructions, self._build_output_schema(preamble)
        system: list[JsonObject] = [{"type": "text", "text": text}] if text.strip() else []
        # By default, Claude is silent until it has generated a whole argument.
        streams_arguments = self._is_claude or self._target.is_vendor_host
        tools = [
            {
                "name": tool.name,
                "description": tool.description,
                "input_schema": self._build_tool_parameters(tool),
                **({"eager_input_streaming": True} if streams_arguments else {}),
            }
            for tool in preamble.tools
        ]
        if (cached_prefix := system or tools) and _uses_cache_markers(preamble):
            cached_prefix[-1]["cache_control"] = {"type": "ephemeral"}
        effort = traits.resolve_effort(settings.reasoning_effort)
        is_thinking = effort not in (None, "none")
        level = "low" if effort == "minimal" else effort
        output_config = {
            "format": schema and {"type": "json_schema", "schema": schema},
            "effort": level if is_thinking and not traits.uses_thinking_budget else None,
        }
        sampling = {} if is_thinking else drop_none_values(self._build_sampling_fields(preamble))
        if "temperature" in sampling and self._is_claude:
            sampling.pop("top_p", None)  # Claude rejects `temperature` together with `top_p`.
        return {
            "model": None if self._is_vertex else self._target.model,
            "anthropic_version": "vertex-2023-10-16" if self._is_vertex else None,
            "stream": True,
            "system": system or None,
            "tools": tools or None,
            "stop_sequences": list(settings.stop) or None,
            "thinking": self._build_thinking(effort),
            "output_config": drop_none_values(output_config) or None,
            **sampling,
        }

    def _build_thinking(self, effort: Effort | None) -> JsonObject | None:
        traits = self._target.traits
        if effort == "none":
            return {"type": "disabled"}
        if effort and traits.uses_thinking_budget:
            return {"type": "enabled", "budget_tokens": THINKING_BUDGET_TOKENS[effort]}
        if self._is_claude and traits.is_reasoning_enabled(effort):
            return {"type": "adaptive", "display": "summarized"}  # From 4.7, it is "omitted".
        return effort and {"type": "adaptive"}

    def _build_request_fields(
        self, request: Request, fields: JsonObject, adaptations: frozenset[Adaptation]
    ) -> JsonObject:
        max_tokens = request.max_tokens
        overrides: JsonObject = {"max_tokens": max_tokens}
        if "tools" in fields and not request.allow_tools and _TOOL_CHOICE not in adaptations:
            overrides["tool_choice"] = {"type": "none"}
        thinking = fields.get("thinking", {})
        if budget_tokens := thinking.get("budget_tokens"):
            if max_tokens <= MIN_THINKING_TOKENS or _is_tool_loop_without_thinking(
                request.messages
            ):
                overrides["thinking"] = None
            elif budget_tokens >= max_tokens:
                reduced_budget = max(max_tokens * 3 // 4, MIN_THINKING_TOKENS)
                overrides["thinking"] = thinking | {"budget_tokens": reduced_budget}
        return overrides

    def _encode_message(self, message: Message, previous: Message | None) -> list[JsonObject]:
        blocks = [block for part in message.parts if (block := _encode_part(part))]
        role = "assistant" if message.role == "assistant" else "user"
        return [{"role": role, "content": blocks}] if blocks else []

    def _get_item_role(self, item: JsonObject) -> str:
        return "tool" if item["content"][0]["type"] == "tool_result" else str(item["role"])

    def _add_cache_markers(
        self, history: list[bytes], request: Request, adaptations: frozenset[Adaptation]
    ) -> list[bytes]:
        """Mark the end of this request and of the previous one: cache lookback is 20 blocks."""
        if _CACHE_MARKERS in adaptations or not _uses_cache_markers(request.preamble):
            return history
        remaining_markers, is_request_end = 2, True
        for index in reversed(range(len(history))):
            if not remaining_markers:
                break
            if request.messages[index].role == "assistant":
                is_request_end = True
            elif is_request_end and history[index]:
                history[index] = history[index].removesuffix(b"}]}") + _CACHE_MARKER_SUFFIX
                remaining_markers, is_request_end = remaining_markers - 1, False
        return history


def _is_tool_loop_without_thinking(messages: tuple[Message, ...]) -> bool:
    """Return whether the current tool loop started without a thinking block.

    This happens after a model switch or a compaction. Thinking with `budget_tokens` cannot be
    enabled in the middle of such a loop.
    """
    in_loop = False
    for message in reversed(messages):
        if message.role == "tool":
            in_loop = True
        elif message.role == "assistant":
            if not message.calls:
                break
            if isinstance(message.parts[0], Reasoning):
                return False
    return in_loop


def _uses_cache_markers(preamble: Preamble) -> bool:
    return "cache_control" not in preamble.settings.extra_body


def _encode_part(part: Part) -> JsonObject | None:
    match part:
        case Text(text=text) if text.strip():
            return {"type": "text", "text": text}
        case Reasoning(text=text, state=state) if state:
            return (
                state.data | {"thinking": text} if state.data["type"] == "thinking" else state.data
            )
        case ToolCall():
            return {
                "type": "tool_use",
                "id": to_wire_id(part.id, _CALL_ID_PATTERN),
                "name": to_wire_name(part.name),
                "input": json.loads(part.arguments),
            }
        case ToolResult():
            return {
                "type": "tool_result",
                "tool_use_id": to_wire_id(part.call_id, _CALL_ID_PATTERN),
                "is_error": part.status != "ok",
                "content": [{"type": "text", "text": part.text}, *map(_encode_part, part.media)],
            }
        case Media():
            return {
                "type": "document" if part.media_type == "application/pdf" else "image",
                "source": {"type": "base64", "media_type": part.media_type, "data": part.data},
            }
    return None
