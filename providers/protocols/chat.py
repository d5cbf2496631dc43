"""OpenAI's Chat Completions API, and compatible servers."""

import re
from collections.abc import Sequence

import httpx

from agentloop.errors import MisuseError
from agentloop.messages import Media, Message, Reasoning, Text, ToolCall
from agentloop.provider import (
    Preamble,
    Request,
)
from agentloop.providers.protocols.adaptation import (
    ALTERNATE_ROLES,
    OUTPUT_SCHEMA_PATTERN,
    Adaptation,
    define_optional_field,
)
from agentloop.providers.protocols.adapter import Adapter
from agentloop.providers.protocols.chat_decoder import ChatDecoder
from agentloop.providers.protocols.encoding import (
    build_attachment_message,
    build_data_url,
    to_wire_id,
    to_wire_name,
)
from agentloop.providers.protocols.json_values import JsonObject
from agentloop.providers.protocols.target import Target
from agentloop.providers.transport.http import HttpClient

_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens")
# Beside `max_tokens`, which no server ignores, any error about the other field removes it.
_SECOND_LIMIT_FIELD = Adaptation(
    r"(?s)^(?!.*max_tokens).*max_completion_tokens", (("max_completion_tokens",),)
)
_TOOL_CHOICE = define_optional_field("tool_choice")


class ChatAdapter(Adapter):
    HISTORY = "messages"
    DECODER = ChatDecoder
    OPTIONAL_FIELDS = (
        # An error about a limit's value must not select a field that the server may ignore.
        *(define_optional_field(name, is_ambiguous=True) for name in _MAX_TOKENS_FIELDS),
        _TOOL_CHOICE,
        define_optional_field("stream_options", alias="include_usage"),
        define_optional_field("response_format", alias=f"{OUTPUT_SCHEMA_PATTERN}|strict"),
        define_optional_field("cache_control"),
        define_optional_field("messages.reasoning"),
        define_optional_field("messages.reasoning_content"),
        define_optional_field("messages.reasoning_details"),
        define_optional_field("messages.tool_calls.extra_content"),
    )

    def __init__(self, target: Target, http: HttpClient) -> None:
        super().__init__(target, http)
        self._dialect = target.preset.dialect
        model = target.model.lower()
        if len(target.preset.max_tokens_fields) > 1 and model.startswith("deepseek-"):
            self._dialect = "deepseek"
        # These constraints depend on the model, not on the host.
        is_mistral = self._dialect == "mistral" or bool(re.search("[sx]tral", model))
        if is_mistral:
            self._required_adaptations = frozenset({ALTERNATE_ROLES})
        default_id_pattern = "[a-zA-Z0-9_-]{1,40}" if "claude" in model else "[ -~]{1,40}"
        self._call_id_pattern = re.compile("[a-zA-Z0-9]{9}" if is_mistral else default_id_pattern)

    def _build_stream_url(self) -> httpx.URL:
        return self._http.build_url(f"{self._base_path}/chat/completions")

    def _build_preamble_fields(self, preamble: Preamble) -> JsonObject:
        self._check_tools_with_reasoning(preamble)
        settings, model = preamble.settings, self._target.model
        effort = self._target.traits.resolve_effort(settings.reasoning_effort)
        tools = [
            {
                "name": tool.name,
                "description": tool.description,
                "parameters": self._build_tool_parameters(tool),
            }
            for tool in preamble.tools
        ]
        fields: JsonObject = {
            "model": model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "tools": [{"type": "function", "function": tool} for tool in tools] or None,
            "stop": (list(settings.stop) or None) if self._target.traits.accepts_stop else None,
            "seed": settings.seed,
            "reasoning_effort": effort,
            **self._build_sampling_fields(preamble),
        }
        if schema := self._build_output_schema(preamble):
            json_schema = {"name": "output", "strict": True, "schema": schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        if self._dialect == "mistral":
            fields |= {"stream_options": None, "seed": None, "random_seed": settings.seed}
        elif self._dialect == "deepseek" and effort == "none":
            fields |= {"reasoning_effort": None, "thinking": {"type": "disabled"}}
        elif self._dialect == "together" and effort == "none":
            fields |= {"reasoning_effort": None, "reasoning": {"enabled": False}}
        elif self._dialect == "openrouter":
            fields |= {"reasoning_effort": None, "reasoning": effort and {"effort": effort}}
            fields["cache_control"] = {"type": "ephemeral"} if "claude" in model else None
        return fields

    def _check_tools_with_reasoning(self, preamble: Preamble) -> None:
        target = self._target
        if (
            target.is_vendor_host
            and target.preset.catalog_id == "openai"
            and preamble.tools
            and re.match(r"gpt-(5\.[46]|6)", target.model)
            and target.traits.is_reasoning_enabled(preamble.settings.reasoning_effort)
        ):
            raise MisuseError(
                f"Chat Completions rejects tools when reasoning is enabled for {target.model}: "
                f'connect to "openai:{target.model}".'
            )

    def _build_request_fields(
        self, request: Request, fields: JsonObject, adaptations: frozenset[Adaptation]
    ) -> JsonObject:
        overrides: JsonObject = dict.fromkeys(
            self._select_max_tokens_fields(adaptations), request.max_tokens
        )
        if "tools" in fields and not request.allow_tools and _TOOL_CHOICE not in adaptations:
            overrides["tool_choice"] = "none"
        return overrides

    def _list_optional_fields(self, preamble: Preamble) -> tuple[Adaptation, ...]:
        if len(self._target.preset.max_tokens_fields) > 1:
            return (*self.OPTIONAL_FIELDS, _SECOND_LIMIT_FIELD)
        return self.OPTIONAL_FIELDS

    def _select_max_tokens_fields(self, adaptations: frozenset[Adaptation]) -> Sequence[str]:
        """Return the output token limit fields to send. There is always at least one."""
        preset_fields = self._target.preset.max_tokens_fields
        omitted_paths = {path for adaptation in adaptations for path in adaptation.paths}
        accepted = [name for name in _MAX_TOKENS_FIELDS if (name,) not in omitted_paths]
        return [name for name in preset_fields if name in accepted] or accepted or preset_fields

    def _get_item_role(self, item: JsonObject) -> str:
        return str(item["role"])

    def _build_history_prefix(self, preamble: Preamble) -> list[JsonObject]:
        text = preamble.instructions
        return [{"role": "system", "content": text}] if text else []

    def _encode_message(self, message: Message, previous: Message | None) -> list[JsonObject]:
        if message.role == "assistant":
            return self._encode_assistant_message(message)
        if message.role == "user":
            return [_encode_user_message(message)]
        results = message.results
        items: list[JsonObject] = [
            {
                "role": "tool",
                "tool_call_id": to_wire_id(result.call_id, self._call_id_pattern),
                "content": result.text,
            }
            for result in results
        ]
        media = build_attachment_message(results)
        return [*items, _encode_user_message(media)] if media else items

    def _encode_assistant_message(self, message: Message) -> list[JsonObject]:
        text, calls = message.text, message.calls
        if not (text or calls):
            return []
        item: JsonObject = {"role": "assistant", "content": text or None}
        if calls:
            item["tool_calls"] = [self._encode_call(call) for call in calls]
            if self._dialect == "deepseek":
                item["reasoning_content"] = ""
        for part in message.parts:
            if isinstance(part, Reasoning) and part.state:
                item |= self._encode_reasoning(part.text, part.state.data, message)
        return [item]

    def _encode_reasoning(
        self, reasoning_text: str, state: JsonObject, message: Message
    ) -> JsonObject:
        """Encode reasoning in the same field and format in which the server sent it."""
        if "details" in state:
            wire_ids = {
                call.id: {"id": to_wire_id(call.id, self._call_id_pattern)}
                for call in message.calls
            }
            return {
                "reasoning_details": [
                    detail | wire_ids.get(detail.get("id"), {}) for detail in state["details"]
                ]
            }
        if state["field"] != "content":
            return {state["field"]: reasoning_text}
        thinking = {"type": "thinking", "thinking": [_encode_content_part(Text(reasoning_text))]}
        return {
            "content": [thinking, _encode_content_part(Text(message.text))]
            if message.text
            else [thinking]
        }

    def _encode_call(self, call: ToolCall) -> JsonObject:
        return {
            "id": to_wire_id(call.id, self._call_id_pattern),
            "type": "function",
            "function": {"name": to_wire_name(call.name), "arguments": call.arguments},
            **(call.state.data if call.state else {}),
        }


def _encode_user_message(message: Message) -> JsonObject:
    parts = [part for part in message.parts if isinstance(part, Text | Media)]
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(texts) == len(parts):
        return {"role": "user", "content": "\n\n".join(texts)}
    return {"role": "user", "content": [*map(_encode_content_part, parts)]}


def _encode_content_part(part: Text | Media) -> JsonObject:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.media_type == "application/pdf":
        return {
            "type": "file",
            "file": {"filename": "document.pdf", "file_data": build_data_url(part)},
        }
    return {"type": "image_url", "image_url": {"url": build_data_url(part)}}
