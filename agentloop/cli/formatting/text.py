"""Escaping and shortening of untrusted text."""

import json
import re

# Terminals interpret control characters; bidirectional overrides and tag characters can spoof text.
_CONTROL_CHARACTER = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\U000e0000-\U000e007f]"
)


def escape_controls(text: str) -> str:
    """Replace each control or invisible character with its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def escape_json_controls(text: str) -> str:
    """Escape the same characters in JSON `text`, without changing its decoded value."""
    return _CONTROL_CHARACTER.sub(lambda match: json.dumps(match[0])[1:-1], text)


def format_line(text: str, width: int = 200) -> str:
    """Escape `text`, collapse its whitespace and truncate it to `width` characters."""
    line = " ".join(escape_controls(text[: 4 * width]).split())
    return line if len(line) <= width and len(text) <= 4 * width else f"{line[: width - 1]}…"


def format_value(value: object) -> str:
    """Return a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
