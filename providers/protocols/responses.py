"""OpenAI's Responses API with `store=False`: each request contains the full history."""

import re

import httpx

from agentloop.messages import Media, Message, Part, Reasoning, Text, ToolCall, ToolResult
from agentloop.provider import (
    Preamble,
    Request,
)
from agentloop.providers.protocols.adaptation import (
    OUTPUT_SCHEMA_PATTERN,
    REASONING_PATTERN,
    Adaptation,
    define_optional_field,
)
from agentloop.providers.protocols.adapter import Adapter
from agentloop.providers.protocols.encoding import build_data_url, to_wire_id, to_wire_name
from agentloop.providers.protocols.json_values import JsonObject, drop_none_values
from agentloop.providers.protocols.responses_decoder import ResponsesDecoder

_CALL_ID_PATTERN = re.compile(r"[ -~]{1,64}")
_TOKEN_COUNT_FIELDS = ("model", "tools", "tool_choice", "text", "reasoning")
_TOOL_CHOICE = define_optional_field("tool_choice")


class ResponsesAdapter(Adapter):
    HISTORY = "input"
    DECODER = ResponsesDecoder
    OPTIONAL_FIELDS = (
        _TOOL_CHOICE,
        define_optional_field("include", alias="encrypted.content"),
        define_optional_field("reasoning.summary", alias="summaries"),
        define_optional_field("reasoning.summary", alias=REASONING_PATTERN, is_ambiguous=True),
        define_optional_field("text.format", alias=f"{OUTPUT_SCHEMA_PATTERN}|response_format"),
        define_optional_field("tools.strict"),
        define_optional_field("input.phase"),
        define_optional_field("input.content.annotations"),
        define_optional_field("input.id", is_ambiguous=True),
        define_optional_field("input.status", is_ambiguous=True),
        define_optional_field("input.content.detail", "input.output.detail", is_ambiguous=True),
    )

    async def count_tokens(self, request: Request) -> int | None:
        url = self._http.build_url(f"{self._base_path}/responses/input_tokens")
        return await self._fetch_token_count(
            url, self._encode_count_body(request, _TOKEN_COUNT_FIELDS), request, "input_tokens"
        )

    def _build_stream_url(self) -> httpx.URL:
        return self._http.build_url(f"{self._base_path}/responses")

    def _build_preamble_fields(self, preamble: Preamble) -> JsonObject:
        traits = self._target.traits
        effort = traits.resolve_effort(preamble.settings.reasoning_effort)
        has_state = traits.hides_reasoning and not traits.is_presumed
        # An unknown model may not reason at all, unless the caller has set an effort.
        has_summary = (has_state or (effort and traits.is_presumed)) and (
            traits.is_reasoning_enabled(effort)
        )
        reasoning = {"effort": effort, "summary": "auto" if has_summary else None}
        schema = self._build_output_schema(preamble)
        output_format = {"type": "json_schema", "name": "output", "strict": True, "schema": schema}
        tools = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": self._build_tool_parameters(tool),
                "strict": False,
            }
            for tool in preamble.tools
        ]
        return {
            "model": self._target.model,
            "stream": True,
            "store": False,
            # Newer models include it by default, and models without reasoning reject the option.
            "include": ["reasoning.encrypted_content"] if has_state else None,
            "tools": tools or None,
            "text": schema and {"format": output_format},
            "reasoning": drop_none_values(reasoning) or None,
            **self._build_sampling_fields(preamble),
        }

    def _build_request_fields(
        self, request: Request, fields: JsonObject, adaptations: frozenset[Adaptation]
    ) -> JsonObject:
        overrides: JsonObject = {"max_output_tokens": request.max_tokens}
        if "tools" in fields and not request.allow_tools and _TOOL_CHOICE not in adaptations:
            overrides["tool_choice"] = "none"
        return overrides

    def _build_history_prefix(self, preamble: Preamble) -> list[JsonObject]:
        # Some models put the `instructions` field after the input, where it is never cached.
        text = preamble.instructions
        return [{"role": "system", "content": text}] if text else []

    def _get_item_role(self, item: JsonObject) -> str:
        if item.get("type") == "function_call_output":
            return "tool"
        return str(item.get("role", "assistant"))

    def _encode_message(self, message: Message, previous: Message | None) -> list[JsonObject]:
        if message.role == "tool":
            return [_encode_result(result) for result in message.results]
        if message.role == "user":
            parts = [part for part in message.parts if isinstance(part, Text | Media)]
            return [{"role": "user", "content": [_encode_content_part(part) for part in parts]}]
        items = [item for part in message.parts if (item := _encode_assistant_part(part))]
        # A reasoning item requires a following item.
        while items and items[-1]["type"] == "reasoning":
            items.pop()
        return items


def _encode_assistant_part(part: Part) -> JsonObject | None:
    match part:
        case Reasoning(state=state) if state:
            return state.data
        case ToolCall(state=state):
            return {
                "type": "function_call",
                **(state.data if state else {}),
                "call_id": to_wire_id(part.id, _CALL_ID_PATTERN),
                "name": to_wire_name(part.name),
                "arguments": part.arguments,
            }
        case Text(text=text, state=state) if text or (state and "id" in state.data):
            item = {"type": "message", "role": "assistant", **(state.data if state else {})}
            if "id" not in item:
                return item | {"content": text}
            content = [{"type": "output_text", "text": text, "annotations": []}]
            return item | {"status": "completed", "content": content}
    return None


def _encode_result(result: ToolResult) -> JsonObject:
    parts: list[Text | Media] = [Text(result.text), *result.media]
    return {
        "type": "function_call_output",
        "call_id": to_wire_id(result.call_id, _CALL_ID_PATTERN),
        "output": [_encode_content_part(part) for part in parts] if result.media else result.text,
    }


def _encode_content_part(part: Text | Media) -> JsonObject:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.media_type == "application/pdf":
        return {"type": "input_file", "filename": "document.pdf", "file_data": build_data_url(part)}
    return {"type": "input_image", "image_url": build_data_url(part), "detail": "auto"}
