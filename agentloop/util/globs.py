"""Matching of tool names against glob patterns."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches_any_glob(name: str, patterns: Iterable[str]) -> bool:
    """Return whether `name` matches any of the case-sensitive `patterns`."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)
