"""Helpers for the JSON objects in requests and responses."""

from typing import Any

type JsonObject = dict[str, Any]


def drop_none_values(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def require_string(value: object) -> str:
    if type(value) is not str:
        raise TypeError(value)
    return value
