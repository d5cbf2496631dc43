"""A provider's API key and secret headers, and their removal from messages and tracebacks."""

import re
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterator, Mapping
from inspect import isawaitable
from traceback import clear_frames

import httpx

from agentloop.errors import MisuseError
from agentloop.provider import ErrorKind, Fault, ProviderError

type ApiKey = str | Callable[[], str | Awaitable[str]]

_MAX_RECENT_KEYS = 16
# Matched by class name, because the identity libraries are not dependencies.
_TRANSIENT_ERROR_PATTERN = (
    r"Timeout|TooSlow|Connect|Transport|Network|Service(Request|Response)|gaierror|URLError"
)


class SecretHeaders(dict[str, str]):
    """Headers whose values are omitted from a traceback that prints locals."""

    def __repr__(self) -> str:
        return f"<headers: {', '.join(map(str, self))}>"


class Credentials:
    def __init__(
        self, base_url: httpx.URL, key: ApiKey | None, key_header: str, headers: Mapping[str, str]
    ) -> None:
        self._key = key
        self._key_header = key_header
        self.has_token_function = callable(key)
        query_secrets = [value for name, value in base_url.params.items() if is_secret_name(name)]
        self._static_secrets = dict.fromkeys([base_url.password, *query_secrets])
        self._recent_keys: list[str] = []
        self.secrets: list[str] = []
        """Longest first. The list is replaced, never modified, so any thread can read it."""
        self.headers = self.register_headers("headers", headers)
        """The headers of every request, except for a token from the `api_key` function."""
        if base_url.userinfo:
            encoded = b64encode(f"{base_url.username}:{base_url.password}".encode()).decode()
            self.headers |= self.register_headers("base_url", {"authorization": f"Basic {encoded}"})
        if isinstance(key, str):
            self.headers = SecretHeaders(self._build_auth_header(key) | self.headers)

    def register_headers(self, parameter: str, headers: Mapping[str, str]) -> SecretHeaders:
        """Validate and normalize `headers`, and record their secret values for redaction."""
        for name in headers:
            is_valid_name = re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)
            if not (is_valid_name and _is_valid_header_value(headers[name])):
                raise MisuseError(f"Header {name!r} in {parameter} must be one line of ASCII text.")
        self.record_secrets(headers)
        return SecretHeaders({name.lower(): value.strip() for name, value in headers.items()})

    def record_secrets(self, values: Mapping[str, str]) -> None:
        """Record each of `values` that has a secret's name, without a scheme such as `Bearer`."""
        for name in filter(is_secret_name, values):
            self._static_secrets |= dict.fromkeys(values[name].split()[-1:])
        self._update_secrets()

    def _update_secrets(self) -> None:
        secrets = None
        # Repeat if another thread has recorded a secret, whose update this one may have replaced.
        while secrets != (secrets := [*self._static_secrets, *self._recent_keys]):
            self.secrets = sorted(filter(None, secrets), key=len, reverse=True)

    def _build_auth_header(self, key: object) -> SecretHeaders:
        key = key.strip() if isinstance(key, str) else None
        if not key or not _is_valid_header_value(key):
            raise MisuseError("The API key must be one line of ASCII text; check how it was read.")
        if key not in self._recent_keys:
            self._recent_keys.append(key)
            del self._recent_keys[:-_MAX_RECENT_KEYS]
            self._update_secrets()
        value = f"Bearer {key}" if self._key_header == "authorization" else key
        return SecretHeaders({self._key_header: value})

    async def fetch_auth_header(self) -> SecretHeaders:
        assert callable(self._key)
        try:
            token = self._key()
            return self._build_auth_header(await token if isawaitable(token) else token)
        except Exception as error:
            token = ""
            # Report only the exception type: its message may contain an unregistered secret.
            message = f"The api_key function returned no token: it raised {type(error).__name__}."
            kind: ErrorKind = "connection" if _is_transient(error) else "auth"
        raise ProviderError(Fault(kind, message, billable=False))

    def redact_text(self, text: str) -> str:
        for secret in self.secrets:
            # A dummy key such as "x" is a substring of many words.
            whole_word = rf"\b{re.escape(secret)}\b"
            text = re.sub(whole_word if len(secret) < 8 else re.escape(secret), "***", text)
        return text


def is_secret_name(name: str) -> bool:
    return any(word in name.lower() for word in ("auth", "key", "token", "secret", "cookie"))


def clear_chain_locals(error: BaseException, outer_error: BaseException | None) -> None:
    """Clear the locals of the finished frames of `error` and its causes, up to `outer_error`."""
    for cause in _iter_causes(error, outer_error):
        clear_frames(cause.__traceback__)


def _iter_causes(
    error: BaseException, outer_error: BaseException | None = None
) -> Iterator[BaseException]:
    pending: list[BaseException | None] = [error]
    visited = {id(None), id(outer_error)}
    while pending:
        if (cause := pending.pop()) is not None and id(cause) not in visited:
            visited.add(id(cause))
            yield cause
            pending += [cause.__context__, cause.__cause__]
            if isinstance(cause, BaseExceptionGroup):
                pending += cause.exceptions


def _is_transient(error: BaseException) -> bool:
    """Return whether a cause is a timeout, a network error, or a status of 408, 429 or 5xx."""
    for cause in _iter_causes(error):
        for holder in (cause, getattr(cause, "response", None)):
            status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
            if isinstance(status, int):
                return status in (408, 429) or status >= 500
        class_names = " ".join(cls.__name__ for cls in type(cause).__mro__)
        is_marked_retryable = getattr(cause, "retryable", None) is True  # by google-auth
        if is_marked_retryable or re.search(_TRANSIENT_ERROR_PATTERN, class_names):
            return True
    return False


def _is_valid_header_value(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isprintable()
