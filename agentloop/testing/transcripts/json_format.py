"""The JSON format of a transcript: no default values, no secrets, and short lines for diffs."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields
from decimal import Decimal
from functools import cache
from typing import Any

from agentloop.messages import ToolCall
from agentloop.testing.transcripts.redaction import TranscriptRedactor

_LINE_WIDTH = 100
_LINES_KEY = "$lines"

_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def render_json(value: object) -> str:
    return _format_value(_split_lines(convert_to_json_value(value, TranscriptRedactor())), "", 0)


def parse_json(text: str) -> Any:
    return json.loads(text, object_hook=_join_lines)


def _join_lines(value: dict[str, Any]) -> Any:
    return "\n".join(map(str, value[_LINES_KEY])) if value.keys() == {_LINES_KEY} else value


def _split_lines(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _split_lines(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_split_lines, value))
    return {_LINES_KEY: value.split("\n")} if isinstance(value, str) and "\n" in value else value


def convert_to_json_value(value: Any, redactor: TranscriptRedactor) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return redactor.redact_text(value)
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    if isinstance(value, Mapping):
        return {
            redactor.redact_text(str(key)): convert_to_json_value(item, redactor)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [convert_to_json_value(item, redactor) for item in value]
    return {
        name: redactor.redact_arguments(item)
        if isinstance(value, ToolCall) and name == "arguments"
        else convert_to_json_value(item, redactor)
        for name, default in _get_field_defaults(value.__class__).items()
        if (item := getattr(value, name)) != default
    }


@cache
def _get_field_defaults(dataclass_type: Any) -> dict[str, object]:
    """Return the default of each field. `type` comes first with none, so it is always written."""
    defaults = {
        f.name: f.default if f.default_factory is MISSING else f.default_factory()
        for f in fields(dataclass_type)
    }
    return {"type": MISSING, **defaults} if defaults.pop("type", None) else defaults


def _format_value(value: Any, indent: str, key_width: int) -> str:
    """Format `value` on one line if that is under `_LINE_WIDTH`, else with one line per item."""
    text = _encode_json(value)
    if not isinstance(value, dict | list) or len(indent) + key_width + len(text) < _LINE_WIDTH:
        return text
    item_indent = f"{indent}  "
    keys = (
        [f"{_encode_json(key)}: " for key in value]
        if isinstance(value, dict)
        else [""] * len(value)
    )
    items = zip(keys, value.values() if isinstance(value, dict) else value, strict=True)
    lines = ",\n".join(
        item_indent + key + _format_value(item, item_indent, len(key)) for key, item in items
    )
    return f"{text[0]}\n{lines}\n{indent}{text[-1]}"
