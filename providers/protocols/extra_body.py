"""Validation, merging and inspection of `ModelSettings.extra_body`."""

from collections.abc import Mapping
from typing import Any

from agentloop.errors import MisuseError
from agentloop.providers.protocols.json_values import JsonObject, drop_none_values
from agentloop.util.validation import check_items, check_type

# Field names are compared in lowercase without underscores, because Gemini accepts both snake_case
# and camelCase.
_MAX_TOKENS_FIELDS = {
    "maxtokens",
    "maxcompletiontokens",
    "maxoutputtokens",
    "maxnewtokens",
    "npredict",
}
_CHOICE_COUNT_FIELDS = {"n", "ncmpl", "bestof", "candidatecount"}
_RESERVED_FIELDS = {"model", "messages", "input", "contents", "stream"}
_CONTEXT_EDITING_FIELDS = ("context_management", "transforms", "truncate_prompt_tokens")
_HOSTED_TOOL_FIELDS = {
    "websearchoptions",
    "searchparameters",
    "enablesearch",
    "mcpservers",
    "plugins",
}


def _normalize_field_name(name: str) -> str:
    return str(name).replace("_", "").lower()


def filter_extra_body(extra_body: Mapping[str, Any]) -> JsonObject:
    """Validate `extra_body`, and return it without fields that set the output token limit."""
    filtered = {}
    for name, value in extra_body.items():
        normalized_name = _normalize_field_name(name)
        if normalized_name in _RESERVED_FIELDS or (
            normalized_name in _CHOICE_COUNT_FIELDS and value != 1
        ):
            raise MisuseError(
                f"Remove {name!r} from extra_body: the field is reserved for the loop."
            )
        if name == "tools":
            check_items("extra_body['tools']", value, Mapping, "objects")
        if normalized_name == "generationconfig":
            check_type(f"extra_body[{name!r}]", value, Mapping)
            filtered["generationConfig"] = filter_extra_body(value)
        elif normalized_name not in _MAX_TOKENS_FIELDS:
            filtered[name] = value
    return filtered


def merge_fields(fields: JsonObject, extra_body: Mapping[str, Any]) -> JsonObject:
    """Return `fields` merged with `extra_body`.

    Objects merge recursively, `tools` is appended, `None` removes a field, and any other value
    replaces it.
    """
    merged = dict(fields)
    for name, value in extra_body.items():
        base_value = merged.get(name)
        if isinstance(base_value, dict) and isinstance(value, Mapping) and "type" not in value:
            value = merge_fields(base_value, value)
        elif name == "tools":
            value = [*(base_value or ()), *value] or None
        merged[name] = value
    return drop_none_values(merged)


def _find_value(fields: object, *normalized_path: str) -> Any:
    """Return the value at `normalized_path`, or `None` if there is none."""
    for key in normalized_path:
        items = fields.items() if isinstance(fields, Mapping) else ()
        fields = next((value for name, value in items if _normalize_field_name(name) == key), None)
    return fields


def get_thinking_config(extra_body: Mapping[str, Any]) -> Any:
    return _find_value(extra_body, "generationconfig", "thinkingconfig")


def enables_reasoning(extra_body: Mapping[str, Any]) -> bool:
    thinking_config = get_thinking_config(extra_body)
    values = [
        *(extra_body.get(name) for name in ("thinking", "reasoning", "reasoning_effort")),
        *(_find_value(thinking_config, name) for name in ("thinkingbudget", "thinkinglevel")),
    ]
    disabled_values = ("none", {"effort": "none"}, {"type": "disabled"}, {"enabled": False})
    return any(value and value not in disabled_values for value in values)


def excludes_reasoning(extra_body: Mapping[str, Any]) -> bool:
    """Return whether `extra_body` asks the server not to stream the model's reasoning."""
    return (
        extra_body.get("include_reasoning") is False
        or extra_body.get("reasoning_format") == "hidden"
        or _find_value(extra_body, "reasoning", "exclude") is True
        or _find_value(extra_body, "thinking", "display") == "omitted"
    )


def enables_context_editing(extra_body: Mapping[str, Any]) -> bool:
    """Return whether `extra_body` lets the server remove a part of the input."""
    plugins = extra_body.get("plugins")
    return (
        any(extra_body.get(name) for name in _CONTEXT_EDITING_FIELDS)
        or extra_body.get("truncation") == "auto"
        or any(
            _find_value(plugin, "id") == "context-compression" and plugin.get("enabled", True)
            for plugin in (plugins if isinstance(plugins, list | tuple) else ())
        )
    )


def enables_hosted_tools(extra_body: Mapping[str, Any]) -> bool:
    def is_client_tool(tool: Mapping[str, Any]) -> bool:
        keys = {_normalize_field_name(name) for name in tool}
        declares_functions = keys == {"functiondeclarations"}
        return declares_functions or tool.get("type") == "function" or "input_schema" in tool

    fields = {
        _normalize_field_name(name)
        for name, value in extra_body.items()
        if value not in (None, False, [])
    }
    tools = extra_body.get("tools") or ()
    return bool(fields & _HOSTED_TOOL_FIELDS) or not all(map(is_client_tool, tools))
