"""Validation of job settings, with error messages that name the key."""

from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from agentloop import MisuseError
from agentloop.cli.config.schema import (
    AgentConfig,
    BudgetConfig,
    ConfigTable,
    FallbackConfig,
    JobConfig,
    McpServerConfig,
    PriceConfig,
    SessionConfig,
)

_SCHEMA_BY_TABLE: dict[str, type[ConfigTable]] = {
    "budget": BudgetConfig,
    "session": SessionConfig,
    "price": PriceConfig,
    "mcp": McpServerConfig,
    "fallbacks": FallbackConfig,
}


def validate_job(settings: dict[str, Any], error_prefix: str = "") -> JobConfig:
    try:
        return JobConfig.model_validate(settings)
    except ValidationError as error:
        lines = (f"{error_prefix}{_format_error_details(details)}." for details in error.errors())
        raise MisuseError("\n".join(lines)) from None


def _format_error_details(error: ErrorDetails) -> str:
    key_path = ".".join(map(str, error["loc"]))
    match error["type"]:
        case "extra_forbidden":
            return f"{key_path} is not a setting{_suggest_key(error['loc'])}"
        case "missing":
            return f"{key_path} is missing"
        case "value_error":
            return f"{key_path} {error['ctx']['error']}".strip()
        case "literal_error":
            return f"{key_path} must be {error['ctx']['expected']}, not {error['input']!r}"
        case "model_type" | "dict_type":
            return f"{key_path} must be a table"
    return key_path + error["msg"].replace("Input should", " must").replace("a valid", "a")


def _suggest_key(location: tuple[str | int, ...]) -> str:
    """Return the end of the error message for the unknown key at `location`."""
    *tables, key = [part for part in location if isinstance(part, str)]
    is_in_agent = len(tables) == 2 and tables[0] == "agents"
    schema = AgentConfig if is_in_agent else _SCHEMA_BY_TABLE[tables[-1]] if tables else JobConfig
    valid_keys = list(schema.model_fields)
    if key in JobConfig.model_fields:
        return " here. Top-level keys must precede the first [table]"
    if key in BudgetConfig.model_fields:
        return " here. It belongs in a budget table"
    if close_matches := get_close_matches(key.lower(), valid_keys, 1):
        return f". The closest match is {close_matches[0]}"
    return f". Use one of: {', '.join(valid_keys)}"
