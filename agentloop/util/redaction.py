"""Redaction of secrets from text, before a model, a store or an observer receives it."""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, quote_plus, unquote

MIN_SECRET_LENGTH = 12
"""A shorter value may be an ordinary word."""
MARKER_PATTERN = re.compile(r"\[REDACTED:[^\]\s]{1,128}\]")

_URL_MARKER = "[REDACTED:credential]"
_SECRET_NAME = re.compile(
    r"(KEYS?|TOKEN|CREDENTIALS?|_HEADERS|_PAT|_PASS|_PWD|_DSN|_AUTH|AUTHORIZATION|WEBHOOK(_URL)?)$"
    r"|(?<!GIT_CONFIG_)KEY_(\d+|V\d+|LIVE|TEST|DEV|STAGING|PROD(UCTION)?|OLD|NEW|BACKUP|B(ASE)?64)$"
    r"|API_?KEY|ACCESS_KEY|_TOKEN_|SECRET|PASSW|PASSPHRASE|BEARER",
    re.IGNORECASE,
)
# A key id, for example, is part of every signed link.
_PUBLIC_NAME = re.compile(
    r"PUBLIC|PUBLISHABLE|(CACHE|SORT|PARTITION|PRIMARY|ROUTING|PROJECT|GPG)_KEY$"
    r"|_(ID|FILE|PATH|DIR|NAME|ARN|ENDPOINT|REGION|PREFIX|TYPE|ALGORITHM|BACKEND|PROVIDER|HOST|(?<!WEBHOOK_)UR[LI])$",
    re.IGNORECASE,
)
_FILE_PATH = re.compile(r"(~|\.\.?)/\S*|\S+\.(json|pem|key|crt|p8|p12|ya?ml|txt)")
_HEADER_VALUE = re.compile(r"[=:]\s*(?:(?:Bearer|Basic)(?: |%20))?([^\s,]+)", re.IGNORECASE)
_CONNECTION_NAME = re.compile(r"(UR[LI]|DSN|PROXY|CONN\w*_?STR(ING)?)$", re.IGNORECASE)
# Each pattern starts with fixed characters, for a fast search, and has no nested repetition.
_URL_USERINFO = re.compile(r"""://([^/\s"'\\]{1,1024})@""")
_CREDENTIAL_PARAMETER = re.compile(
    r"([?&;](?:(?:x-)?api[_-]?(?:key|token)|key|app_?(?:id|key)|subscription-key|access_?key"
    r"|(?:access_?|auth_?|id_|refresh_|private_)?token|(?:client_|app_?)?secret"
    r"""|auth|password|passwd|pwd)=)([^\s&#"'\\<>)]+)""",
    re.IGNORECASE,
)
# Searching for these is several times faster than for the pattern, whose matches all contain one.
_CREDENTIAL_SUFFIXES = ("key=", "token=", "secret=", "auth=", "password=", "wd=", "id=")
_MIN_URL_TOKEN_LENGTH = 20  # a shorter userinfo without a password is a user name
_CONNECTION_PASSWORD = re.compile(
    r"://[^/\s:@]*:([^/\s]+)@|\b(?:password|pwd|AccountKey)\s*=\s*([^\s;&]+)", re.IGNORECASE
)

type SecretSource = Callable[[], Iterable[str]]


def is_secret_name(variable: str) -> bool:
    """Return whether the name of an environment variable indicates a secret."""
    return _SECRET_NAME.search(variable) is not None


def read_environment_secrets() -> dict[str, str]:
    """Return each secret value in the environment, with the name of its variable."""
    secrets: dict[str, str] = {}
    for name in _select_variables(tuple(os.environ)):
        secrets |= _extract_secrets(name, os.environ.get(name, ""))
    return secrets


@lru_cache(4)
def _select_variables(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if is_secret_name(name) or _CONNECTION_NAME.search(name)]


@lru_cache(256)
def _extract_secrets(name: str, value: str) -> dict[str, str]:
    passwords = [match[1] or match[2] for match in _CONNECTION_PASSWORD.finditer(value)]
    values = [*passwords, *map(unquote, passwords)]
    is_path = _FILE_PATH.fullmatch(value) or (value.startswith("/") and os.path.exists(value))
    if name.upper().endswith("_HEADERS"):
        values += _HEADER_VALUE.findall(value)
    elif is_secret_name(name) and not (_PUBLIC_NAME.search(name) or is_path):
        values += _split_secret(value)
    return dict.fromkeys(map(str.strip, values), re.sub(r"\W", "_", name)[:128])


def _split_secret(value: str) -> list[str]:
    """Return `value`, and each part of it that a tool may show separately."""
    if value.lstrip().startswith("{"):  # a credentials file, whose other members are ordinary text
        with suppress(ValueError):
            members = [v for k, v in json.loads(value).items() if is_secret_name(k)]
            return [value, *(part for v in members for part in _split_secret(str(v)))]
    items = [item for item in re.split(r"[,\n]", value) if " " not in item.strip()]
    tokens = re.findall(r"(?i)\b(?:Bearer|Basic) (\S+)", value)
    url_paths = re.findall(r"^https?://[^/]+(/\S+)$", value)
    return [value, *items, *tokens, *url_paths]


@lru_cache(64)
def _build_replacements(secrets: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
    """Return each encoding of each secret with its marker, longest first."""
    replacements: dict[str, str] = {}
    for secret, label in secrets:
        if len(secret) >= MIN_SECRET_LENGTH:
            data = secret.encode(errors="surrogateescape")
            forms = [
                secret,
                repr(secret)[1:-1],
                quote(data),
                quote(data, safe=""),
                quote_plus(data),
            ]
            forms += [json.dumps(secret, ensure_ascii=flag)[1:-1] for flag in (True, False)]
            replacements |= dict.fromkeys(forms, f"[REDACTED:{label}]")
    return sorted(replacements.items(), key=lambda pair: len(pair[0]), reverse=True)


class Redactor:
    """Replaces the environment's secrets at the time of its creation, and those of its sources."""

    def __init__(self) -> None:
        self._environment_secrets = tuple(read_environment_secrets().items())
        self._sources: dict[SecretSource, None] = {}

    def add_source(self, get_secrets: SecretSource) -> None:
        """`get_secrets` is called for each text, because a provider's token can change."""
        self._sources[get_secrets] = None

    def redact_text(self, text: str) -> str:
        keys = [(key, "api_key") for get_secrets in self._sources for key in get_secrets()]
        for secret, marker in _build_replacements((*keys, *self._environment_secrets)):
            if secret in text:
                text = text.replace(secret, marker)
        return text

    def redact_error(self, text: str) -> str:
        """Also redact credentials in URLs: an error often quotes the failed request."""
        text = self.redact_text(text)
        if "@" in text:
            text = _URL_USERINFO.sub(_redact_userinfo, text)
        if "?" in text and any(map(text.lower().__contains__, _CREDENTIAL_SUFFIXES)):
            text = _CREDENTIAL_PARAMETER.sub(_redact_parameter, text)
        return text


def _redact_userinfo(match: re.Match[str]) -> str:
    user, colon, password = match[1].partition(":")
    if MARKER_PATTERN.fullmatch(match[1]):
        return match[0]
    if colon:
        return f"://{user}:{_mask_credential(password)}@" if password else match[0]
    return f"://{_URL_MARKER}@" if len(user) >= _MIN_URL_TOKEN_LENGTH else match[0]


def _redact_parameter(match: re.Match[str]) -> str:
    return match[1] + _mask_credential(match[2])


def _mask_credential(credential: str) -> str:
    return credential if MARKER_PATTERN.fullmatch(credential) else _URL_MARKER
