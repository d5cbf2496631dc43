"""Removal of characters that vendors and databases reject."""

import re

# The first two alternatives consume valid escapes, so the group matches only an invalid one.
_JSON_ESCAPES = re.compile(
    r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2}|\\u0000)"
)


def sanitize_text(text: str) -> str:
    """Replace lone surrogates and NUL characters with U+FFFD."""
    if not text.isascii():
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\0", "\ufffd")


def sanitize_json(text: str) -> str:
    """Apply `sanitize_text` to JSON text, including characters written as `\\u` escapes."""
    if "\\u" in text:
        text = _JSON_ESCAPES.sub(lambda match: r"\ufffd" if match[1] else match[0], text)
    return sanitize_text(text)
