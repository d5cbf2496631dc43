"""Selects where to truncate output. The kernel redacts only a secret that a result holds whole."""

from agentloop.util.redaction import Redactor

SECRET_MARGIN = 4096
"""The context that is examined on each side of an index, and so the longest protected secret."""


class SecretBoundaries:
    """Moves an index out of a secret. `is_error` adds the credentials in URLs."""

    def __init__(self, *, is_error: bool = False) -> None:
        redactor = Redactor()
        self._redact_text = redactor.redact_error if is_error else redactor.redact_text

    def find_start(self, data: str | bytes, index: int) -> int:
        """Return the start of the secret that `index` splits, or else `index`."""
        return self._find_boundary(data, index, -1)

    def find_end(self, data: str | bytes, index: int) -> int:
        """Return the end of the secret that `index` splits, or else `index`."""
        return self._find_boundary(data, index, 1)

    def _find_boundary(self, data: str | bytes, index: int, step: int) -> int:
        if not 0 < index < len(data):
            return index
        offset = max(index - SECRET_MARGIN, 0)
        window = data[offset : index + SECRET_MARGIN]
        expected, index = self._redact_data(window), index - offset
        while self._redact_data(window[:index]) + self._redact_data(window[index:]) != expected:
            index += step
        return offset + index

    def _redact_data(self, data: str | bytes) -> bytes:
        """Return bytes, so that two parts concatenate even if `index` is inside a character."""
        if isinstance(data, str):
            return self._redact_text(data).encode(errors="surrogatepass")
        text = self._redact_text(data.decode(errors="surrogateescape"))
        return text.encode(errors="surrogateescape")
