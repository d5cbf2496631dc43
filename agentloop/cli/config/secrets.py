"""Settings are stored with a run, so they refer to a secret by environment variable only."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from agentloop import MisuseError
from agentloop.testing.transcripts.redaction import TranscriptRedactor
from agentloop.util.redaction import is_secret_name

_VARIABLE_REFERENCE = re.compile(r"\$\{(\w+)\}")
_LITERAL_START = r"""["']?[^\s$"'&-]"""
_SECRET_IN_TEXT = re.compile(
    r"://[^/\s@:]*:(?!\$\{\w+\}@)[^/\s]+@"  # a password in a URL
    r"|https?://[^/\s@:$]+@"  # a token as a URL's username
    rf"|bearer\s+{_LITERAL_START}",
    re.IGNORECASE,
)
# The name in `name=value` or `--name value`.
_NAME_OF_LITERAL = re.compile(
    rf"(?<![\w-])(?:[\w-]+(?=={_LITERAL_START})|--[\w-]+(?=\s+{_LITERAL_START}))"
)
_HTTP_SECRET_NAME = re.compile(r"(cookie|\bsig)$", re.IGNORECASE)
# Options such as `--auth oauth`, `--max-keys 5` and `--dsn URL` usually have public values.
_OPTION_WORDS = ("auth", "bearer", "dsn", "headers", "keys", "secrets", "webhook")
_ADVICE = (
    "which would be stored with the run. "
    "Set an environment variable to it, and write ${NAME} instead, within single quotes"
)


def reject_secret(text: str) -> str:
    """Return `text`, or raise `ValueError` if it appears to contain a literal secret."""
    literal = _VARIABLE_REFERENCE.sub("", text)
    if (
        _SECRET_IN_TEXT.search(text)
        or any(map(_is_secret_setting, _NAME_OF_LITERAL.findall(text)))
        or TranscriptRedactor().redact_text(literal) != literal
    ):
        raise ValueError(f"appears to contain a key or a password, {_ADVICE}")
    return text


def reject_table_secrets(table: dict[str, str]) -> dict[str, str]:
    for name, value in table.items():
        if _is_secret_setting(name) and not _VARIABLE_REFERENCE.search(value):
            raise ValueError(f"has a value for {name}, {_ADVICE}")
        reject_secret(value)
    return table


def _is_secret_setting(name: str) -> bool:
    """The last word of a flag, header or parameter decides, so `--api-key-file` is not secret."""
    variable = name.lstrip("-").replace("-", "_").lower()
    _, separator, last_word = variable.rpartition("_")
    is_secret = last_word not in _OPTION_WORDS and is_secret_name(separator + last_word)
    return is_secret or _HTTP_SECRET_NAME.search(name) is not None


@contextmanager
def protect_key_variables(names: Iterable[str]) -> Iterator[None]:
    """Rename each variable that does not have the name of a secret, until the context exits.

    No subprocess then inherits it, and the kernel and the built-in tools treat it as a secret.
    """
    renamed = {name for name in names if name in os.environ and not is_secret_name(name)}
    for name in renamed:
        os.environ[_build_protected_name(name)] = os.environ.pop(name)
    try:
        yield
    finally:
        for name in renamed:
            os.environ[name] = os.environ.pop(_build_protected_name(name))


def _build_protected_name(name: str) -> str:
    return f"AGENTLOOP_{name}_API_KEY"


def read_variable(name: str) -> str:
    value = os.environ.get(name) or os.environ.get(_build_protected_name(name), "")
    if not (value := value.strip()):
        raise MisuseError(f"The environment variable {name} is not set.")
    return value


def expand_variables(text: str) -> str:
    return _VARIABLE_REFERENCE.sub(lambda match: read_variable(match[1]), text)
