"""Removes secrets from the environment that a command inherits."""

import re
from collections.abc import Mapping

from agentloop.util.redaction import is_secret_name

_SECRET_VALUE = re.compile(
    r"://[^/\s:]*:[^/\s]+@|(password|AccountKey)\s*=|PRIVATE KEY-", re.IGNORECASE
)


def remove_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in variables.items()
        if not (is_secret_name(name) or _SECRET_VALUE.search(value))
    }
