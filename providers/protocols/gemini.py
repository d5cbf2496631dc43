"""Google's Gemini API, including its Vertex variant."""

import json
import re
from base64 import b64encode

import httpx
from pydantic_core import to_json

from agentloop.messages import Media, Message, Part, Reasoning, Text, ToolCall, ToolResult
from agentloop.provider import (
    Preamble,
    Request,
)
from agentloop.providers.catalog.models import THINKING_BUDGET_TOKENS
from agentloop.providers.protocols import schemas
from agentloop.providers.protocols.adaptation import (
    OUTPUT_SCHEMA_PATTERN,
    Adaptation,
    define_optional_field,
)
from agentloop.providers.protocols.adapter import Adapter
from agentloop.providers.protocols.encoding import build_attachment_message, to_wire_name
from agentloop.providers.protocols.extra_body import get_thinking_config
from agentloop.providers.protocols.gemini_decoder import GeminiDecoder
from agentloop.providers.protocols.history import CONTINUE_MESSAGE
from agentloop.providers.protocols.json_values import JsonObject, drop_none_values

# Google's placeholder signature for a call that another model generated.
_PLACEHOLDER_SIGNATURE = b64encode(b"skip_thought_signature_validator").decode()
_TOKEN_COUNT_FIELDS = ("systemInstruction", "tools", "generationConfig")
_TOOL_CHOICE = define_optional_field("toolConfig", alias="function.?calling.?config")


class GeminiAdapter(Adapter):
    HISTORY = "contents"
    DECODER = GeminiDecoder
    OPTIONAL_FIELDS = (
        _TOOL_CHOICE,
        define_optional_field(
            "generationConfig.thinkingConfig.includeThoughts",
            alias=r"thinking.?config(?!\.thinking)|thinking(?! (level|budget))",
        ),
        define_optional_field(
            "generationConfig.responseJsonSchema",
            "generationConfig.responseMimeType",
            alias=OUTPUT_SCHEMA_PATTERN,
        ),
        define_optional_field("contents.parts.thoughtSignature", is_ambiguous=True),
        define_optional_field(
            "contents.parts.functionCall.id",
            "contents.parts.functionResponse.id",
            is_ambiguous=True,
        ),
    )
    TOOL_NAME = r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}"

    @property
    def _is_vertex(self) -> bool:
        return self._target.preset.dialect == "vertex"

    @property
    def _model_path(self) -> str:
        model = self._target.model
        return model if "/" in model else f"models/{model}"

    @property
    def _predates_gemini_3(self) -> bool:
        return re.search(r"gemini-[12]\.", self._target.model) is not None

    def _build_method_url(self, name: str, **query: str) -> httpx.URL:
        api_root = self._base_path if "/v1" in self._base_path else f"{self._base_path}/v1beta"
        publisher = "/publishers/google" if self._is_vertex else ""
        return self._http.build_url(f"{api_root}{publisher}/{self._model_path}:{name}", **query)

    async def count_tokens(self, request: Request) -> int | None:
        body = self._encode_count_body(request, _TOKEN_COUNT_FIELDS)
        if not self._is_vertex:
            body = b'{"generateContentRequest":{"model":%b,%b}' % (
                to_json(self._model_path),
                body[1:],
            )
        return await self._fetch_token_count(
            self._build_method_url("countTokens"), body, request, "totalTokens"
        )

    def _build_stream_url(self) -> httpx.URL:
        return self._build_method_url("streamGenerateContent", alt="sse")

    def _build_preamble_fields(self, preamble: Preamble) -> JsonObject:
        settings, text = preamble.settings, preamble.instructions
        declarations = [
            {
                "name": tool.name,
                "description": tool.description,
                "parametersJsonSchema": self._build_tool_parameters(tool, schemas.to_gemini_schema),
            }
            for tool in preamble.tools
        ]
        has_tools = declarations or settings.extra_body.get("tools")
        schema = (
            None if has_tools and self._predates_gemini_3 else self._build_output_schema(preamble)
        )
        config = {
            "temperature": settings.temperature,
            "topP": settings.top_p,
            "seed": settings.seed,
            "stopSequences": list(settings.stop) or None,
            "thinkingConfig": self._build_thinking_config(preamble),
            "responseMimeType": schema and "application/json",
            "responseJsonSchema": schema,
        }
        return {
            "systemInstruction": {"parts": [{"text": text}]} if text else None,
            "tools": [{"functionDeclarations": declarations}] if declarations else None,
            "generationConfig": drop_none_values(config),
        }

    def _build_thinking_config(self, preamble: Preamble) -> JsonObject | None:
        traits = self._target.traits
        if (effort := traits.resolve_effort(preamble.settings.reasoning_effort)) is None:
            is_default = get_thinking_config(preamble.settings.extra_body) is None
            return {"includeThoughts": True} if traits.reasons and is_default else None
        if traits.uses_thinking_budget or effort == "none":
            return {
                "thinkingBudget": THINKING_BUDGET_TOKENS[effort],
                "includeThoughts": effort != "none",
            }
        return {"thinkingLevel": effort.upper(), "includeThoughts": True}

    def _build_request_fields(
        self, request: Request, fields: JsonObject, adaptations: frozenset[Adaptation]
    ) -> JsonObject:
        config = fields.get("generationConfig", {}) | {"maxOutputTokens": request.max_tokens}
        overrides: JsonObject = {"generationConfig": config}
        if "tools" in fields and not request.allow_tools and _TOOL_CHOICE not in adaptations:
            overrides["toolConfig"] = {"functionCallingConfig": {"mode": "NONE"}}
        return overrides

    def _encode_message(self, message: Message, previous: Message | None) -> list[JsonObject]:
        parts = [encoded for part in message.parts if (encoded := self._encode_part(part))]
        if not parts:
            return []
        if message.role != "assistant":
            turn = [{"role": "user", "parts": parts}]
            return (
                turn + self._encode_message(media, None)
                if (media := build_attachment_message(message.results))
                else turn
            )
        calls = [part for part in parts if "functionCall" in part]
        if calls and not self._predates_gemini_3:
            calls[0].setdefault("thoughtSignature", _PLACEHOLDER_SIGNATURE)
        turn = [{"role": "model", "parts": parts}]
        # A function call turn must follow a user turn.
        if calls and (previous is None or previous.role == "assistant"):
            return self._encode_message(CONTINUE_MESSAGE, None) + turn
        return turn

    def _get_item_role(self, item: JsonObject) -> str:
        if item["role"] == "model":
            return "assistant"
        return "tool" if "functionResponse" in item["parts"][0] else "user"

    def _encode_part(self, part: Part) -> JsonObject | None:
        match part:
            case Text(text=text, state=state):
                return {"text": text, **(state.data if state else {})}
            case Reasoning(text=text, state=state) if state:
                return state.data.get("part") or {"text": text, "thought": True, **state.data}
            case ToolCall(state=state):
                call = self._build_call_identifiers(part.id, part.name) | {
                    "args": json.loads(part.arguments)
                }
                return {"functionCall": call, **(state.data if state else {})}
            case ToolResult():
                # Sent as a string, because Gemini would resolve a `$ref` key inside an object.
                response = {"output" if part.status == "ok" else "error": part.text}
                identifiers = self._build_call_identifiers(part.call_id, part.tool)
                return {"functionResponse": identifiers | {"response": response}}
            case Media():
                return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
        return None

    def _build_call_identifiers(self, call_id: str, name: str) -> JsonObject:
        """Omit the id on Vertex, which matches results by order; some of its models reject ids."""
        return drop_none_values(
            {"id": None if self._is_vertex else call_id, "name": to_wire_name(name)}
        )
