"""Rejects a write that would put a redaction marker where a secret belongs."""

from collections import Counter
from collections.abc import Iterable

from agentloop.nodes.tool_context import ToolError
from agentloop.util.redaction import (
    MARKER_PATTERN,
    MIN_SECRET_LENGTH,
    Redactor,
    read_environment_secrets,
)

MARKER_ADVICE = (
    "Results show such a marker in place of a secret, whose real value is intact. "
    "Use edit_file on the text before or after the secret, with no marker in `old` or `new`. "
    "To copy, change or remove the secret itself, ask the user."
)

_RUN_LABELS = ("api_key", "credential")  # of a provider's key, and of a credential in a URL


def check_markers(old_text: str, new_text: str) -> None:
    """Raise `ToolError` if a marker in a changed line of `new_text` stands for a secret."""
    if not MARKER_PATTERN.search(new_text):
        return
    old_lines, new_lines = Counter(old_text.splitlines()), Counter(new_text.splitlines())
    removed_lines, added_lines = old_lines - new_lines, new_lines - old_lines
    labels = (*_RUN_LABELS, *read_environment_secrets().values())
    # A file that already has a marker as literal text may get more of it.
    rejected = {m for label in labels if (m := f"[REDACTED:{label}]") not in old_text}
    rejected.update(_count_secrets(old_text) - _count_secrets(new_text))
    for line in added_lines:
        markers = MARKER_PATTERN.findall(line)
        culprits = [marker for marker in markers if marker in rejected]
        if culprits or (markers and _replaces_value(line, removed_lines)):
            raise ToolError(
                "Nothing was written: the new text has the redaction marker "
                f"{(culprits or markers)[0]}. {MARKER_ADVICE}"
            )


def _count_secrets(text: str) -> Counter[str]:
    """Count the secrets in `text`, by their marker."""
    redacted_markers = Counter(MARKER_PATTERN.findall(Redactor().redact_error(text)))
    return redacted_markers - Counter(MARKER_PATTERN.findall(text))


def _replaces_value(line: str, removed_lines: Iterable[str]) -> bool:
    """Return whether `line` is a removed line with a marker in place of a value.

    This covers the secrets that the environment lacks, such as a key that was passed to a provider.
    """
    prefix, *inner_parts, suffix = MARKER_PATTERN.split(line.strip())
    min_length = len(prefix) + MIN_SECRET_LENGTH + len(suffix)
    return any(
        len(removed) >= min_length
        and removed.startswith(prefix)
        and removed.endswith(suffix)
        and len(MARKER_PATTERN.findall(removed)) <= len(inner_parts)
        for removed in map(str.strip, removed_lines)
    )
