"""JSON parsing, serialization and digests."""

import json
from collections.abc import Collection, Mapping
from hashlib import sha256
from typing import Any

from pydantic_core import from_json, to_json, to_jsonable_python

from agentloop.util.sanitization import sanitize_json

MAX_JSON_DEPTH = 64

_NOT_FINITE = sentinel("_NOT_FINITE")


def parse_json(text: str) -> Any:
    """Parse strict JSON nested at most `MAX_JSON_DEPTH` levels, or raise `ValueError`."""
    value = from_json(text, allow_inf_nan=False)
    level = [value] if text.count("{") + text.count("[") > MAX_JSON_DEPTH else []
    for _ in range(MAX_JSON_DEPTH + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return value
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(f"the JSON nests deeper than {MAX_JSON_DEPTH} levels")


def parse_arguments(text: str) -> dict[str, Any]:
    """Parse a tool call's arguments, or raise `ValueError`."""
    if not isinstance(value := parse_json(text), dict):
        raise ValueError("the arguments are not a JSON object")
    return value


def dump_canonical_json(value: Any) -> str:
    """Serialize `value` so that equal JSON values give equal text."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def dump_json(value: object) -> str:
    """Serialize a JSON-compatible value or pydantic model, or raise `ValueError`."""
    try:
        return sanitize_json(to_json(value, inf_nan_mode="strings", fallback=_to_builtin).decode())
    except ValueError as error:
        if "surrogates" not in str(error):
            raise
    return sanitize_json(json.dumps(value, default=_to_builtin, ensure_ascii=False))


def _to_builtin(value: object) -> object:
    if hasattr(value, "tolist"):  # a NumPy array or scalar
        return value.tolist()
    if isinstance(value, Collection) and not isinstance(value, bytes):
        return dict(value) if hasattr(value, "keys") else list(value)
    return to_jsonable_python(value)


def normalize_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return `schema` as valid JSON data: sanitized text, and no infinite default or bound."""
    normalized: dict[str, Any] = json.loads(
        sanitize_json(json.dumps(dict(schema))),
        parse_constant=lambda _: _NOT_FINITE,
        object_hook=lambda members: {k: v for k, v in members.items() if not _is_infinite(v)},
    )
    return normalized


def _is_infinite(value: object) -> bool:
    return any(map(_is_infinite, value)) if isinstance(value, list) else value is _NOT_FINITE


def compute_digest(text: str) -> str:
    """Return the first 128 bits of the SHA-256 of `text`, in hexadecimal."""
    return sha256(text.encode()).hexdigest()[:32]
