"""Validation of the arguments that create the built-in tools."""

import os
from collections.abc import Mapping
from pathlib import Path

from agentloop.errors import MisuseError
from agentloop.util.validation import is_finite_number


def resolve_directory(parameter: str, path: str | Path) -> Path:
    real_path = Path(os.path.realpath(path))
    if not real_path.is_dir():
        raise MisuseError(f"{parameter} must be a directory, and {str(path)!r} is not one.")
    return real_path


def check_string_values(parameter: str, mapping: Mapping[str, str] | None) -> dict[str, str]:
    """Return a copy of `mapping`. The error names only the key, since a value may be a secret."""
    for name, value in (mapping or {}).items():
        if not isinstance(value, str):
            raise MisuseError(f"{parameter}[{name!r}] must be a str, not {type(value).__name__}.")
    return dict(mapping or {})


def check_timeout(parameter: str, value: float | None) -> None:
    if value is not None and not (is_finite_number(value) and value > 0):
        raise MisuseError(f"{parameter} must be above 0 seconds, or None, not {value!r}.")


def check_byte_count(parameter: str, value: int) -> None:
    if not (type(value) is int and value > 0):
        raise MisuseError(f"{parameter} must be an integer number of bytes above 0, not {value!r}.")
