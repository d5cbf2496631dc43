"""Validation of arguments, and formatting of validation errors."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from math import isfinite
from typing import Any, get_args

from pydantic_core import ValidationError

from agentloop.errors import MisuseError
from agentloop.util.sanitization import sanitize_text

_MAX_REPORTED_ERRORS = 8


def check_type(parameter: str, value: object, expected_type: Any) -> None:
    """Raise `MisuseError` unless `value` is an instance of `expected_type`."""
    if not isinstance(value, expected_type):
        type_name = (get_args(expected_type) or (expected_type,))[0].__name__
        raise MisuseError(f"{parameter} must be a {type_name}, not a {type(value).__name__}.")


def check_items(parameter: str, values: object, item_type: Any, expected: str) -> tuple[Any, ...]:
    """Return `values` as a tuple. A bare string, or an item of another type, is a `MisuseError`."""
    if isinstance(values, Iterable) and not isinstance(values, str | Mapping):
        items = tuple(values)
        if all(isinstance(item, item_type) for item in items):
            return items
    raise MisuseError(f"{parameter} must be a list of {expected}.")


def check_strings(parameter: str, values: Iterable[str]) -> tuple[str, ...]:
    return check_items(parameter, values, str, "strings")


def is_blank(text: str) -> bool:
    return not text or text.isspace()


def is_valid_name(value: object) -> bool:
    """Return whether `value` is a non-empty printable string, which every store accepts as key."""
    return isinstance(value, str) and value != "" and value.isprintable()


def is_finite_number(value: object) -> bool:
    is_finite = isinstance(value, int | float | Decimal) and isfinite(value)
    return is_finite and not isinstance(value, bool)


def format_validation_error(error: ValueError) -> str:
    """Describe `error` for a model: each invalid field with its message, without the input."""
    if not isinstance(error, ValidationError):
        return sanitize_text(str(error))
    problems = [
        f"{'.'.join(map(str, e['loc'])) or 'the value'}: {e['msg']}"
        for e in error.errors(include_url=False, include_input=False)[:_MAX_REPORTED_ERRORS]
    ]
    return sanitize_text("; ".join(problems))


def get_first_sentence(error: Exception) -> str:
    """Return the first sentence of a multi-line pydantic error message."""
    return str(error).splitlines()[0].split(". ")[0].removesuffix(".")
