"""Redaction of a transcript's text, and comparison of text that was redacted differently."""

import os
import re

from agentloop.util.redaction import (
    MARKER_PATTERN,
    MIN_SECRET_LENGTH,
    Redactor,
    is_secret_name,
    read_environment_secrets,
)

_MASK = "***"
_VENDOR_KEY = r"\b(?:sk-|xai-|gsk_|AIza)(?=[\w-]{0,64}\d)[\w-]{30,}"
_URL_PASSWORD = r"""(?P<user>://[^/\s:@"'\[]*:)[^/\s@"'\\]+(?=@)"""
_SECRET_FORMAT = re.compile(f"{_VENDOR_KEY}|{_URL_PASSWORD}")
_MARKER_GROUP = re.compile(f"({MARKER_PATTERN.pattern})")


class TranscriptRedactor:
    """Replaces environment secrets, API keys and URL passwords by `***`."""

    def __init__(self) -> None:
        self._redactor = Redactor()
        self._markers = {f"[REDACTED:{name}]" for name in read_environment_secrets().values()}

    def redact_text(self, text: str) -> str:
        """The marker of an environment secret also becomes `***`, like the secret itself."""
        text = MARKER_PATTERN.sub(self._mask_marker, self._redactor.redact_text(text))
        return _SECRET_FORMAT.sub(rf"\g<user>{_MASK}", text)

    def redact_arguments(self, arguments: str) -> str:
        """Keep the markers that a model wrote, so that a real tool receives them in a replay."""
        parts = _MARKER_GROUP.split(arguments)
        parts[::2] = map(self.redact_text, parts[::2])
        return "".join(parts)

    def _mask_marker(self, match: re.Match[str]) -> str:
        return _MASK if match[0] in self._markers else match[0]

    def is_same_text(self, recorded: str, actual: str) -> bool:
        """Return whether the two texts differ only in which secrets are redacted, and how."""
        if recorded == actual:
            return True
        recorded, actual = (
            self._mask_possible_secrets(recorded),
            self._mask_possible_secrets(actual),
        )
        if _matches_recorded_text(recorded, MARKER_PATTERN.sub(_MASK, actual)):
            return True
        # The recording may have a credential in a URL that the kernel redacts from an error.
        return MARKER_PATTERN.search(actual) is not None and (
            self._redactor.redact_error(recorded) == self._redactor.redact_error(actual)
        )

    def _mask_possible_secrets(self, text: str) -> str:
        """A transcript may also have `***` for a value that is public, such as a `CACHE_KEY`."""
        text = self.redact_text(text)
        for value in [value.strip() for name, value in os.environ.items() if is_secret_name(name)]:
            if len(value) >= MIN_SECRET_LENGTH:
                text = text.replace(value, _MASK)
        return text


def _matches_recorded_text(recorded: str, actual: str) -> bool:
    """A marker matches any token, because a replay does not know a provider's key."""
    if not MARKER_PATTERN.search(recorded):
        return recorded == actual
    first, *inner_parts, last = map(re.escape, MARKER_PATTERN.split(recorded))
    # Atomic groups prevent backtracking across markers.
    groups = "".join(rf"(?>\S+?{part})" for part in inner_parts)
    return re.fullmatch(rf"{first}{groups}\S+{last}", actual) is not None
