"""Matches paths against the rules of git's ignore files."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Self

from agentloop.nodes.tool_context import ToolError
from agentloop.tools.files.patterns import Matcher, compile_matcher, translate_glob
from agentloop.tools.files.reading import open_text

_MAX_FILE_CHARS = 1 << 20
_DIRECTORY_SUFFIX = "\0"  # matched by rules that end with a slash; no file name contains it


@dataclass(frozen=True, slots=True)
class IgnoreRules:
    rules: tuple[tuple[int, Matcher, bool], ...] = ()
    """`(directory_prefix_length, matcher, ignores)`, in descending order of precedence."""

    @classmethod
    def load_ancestors(cls, directory: Path, root: Path) -> Self:
        """Load the rules that `directory` inherits from its repository, or else from `root`."""
        ancestors = [directory, *directory.parents]
        top_level = next((ancestor for ancestor in ancestors if (ancestor / ".git").exists()), root)
        rules = cls().add_file(str(top_level), ".git/info/exclude")
        for ancestor in reversed(ancestors[1 : ancestors.index(top_level) + 1]):
            rules = rules.add_file(str(ancestor))
        return rules

    def add_file(self, directory: str, name: str = ".gitignore") -> Self:
        try:
            with open_text(Path(directory, name), errors="replace") as file:
                lines = file.read(_MAX_FILE_CHARS).split("\n")
        except OSError, ToolError:
            return self
        prefix_length = len(directory.rstrip("/")) + 1
        rules = (line for line in lines if line.strip() and not line.startswith("#"))
        new_rules = [
            (prefix_length, matcher, not negated)
            for negated, group in groupby(rules, lambda rule: rule.startswith("!"))
            for matcher in _compile_matchers([_translate_rule(rule[negated:]) for rule in group])
        ]
        return type(self)((*reversed(new_rules), *self.rules))

    def is_ignored(self, path: str, is_directory: bool) -> bool:
        if not path.isascii():
            path = path.encode(errors="replace").decode()
        if is_directory:
            path += _DIRECTORY_SUFFIX
        for prefix_length, matcher, ignores in self.rules:
            if matcher(path[prefix_length:]):
                return ignores
        return False


def _translate_rule(rule: str) -> str:
    rule = re.sub(r"(?<![\\ ]) +$", "", rule)
    return (
        translate_glob(rule.removesuffix("/"))
        + _DIRECTORY_SUFFIX
        + ("" if rule.endswith("/") else "?")
    )


def _compile_matchers(regexes: list[str]) -> list[Matcher]:
    """Combine `regexes` into as few matchers as compile. Skip invalid ones, as git does."""
    with suppress(ValueError):
        return [compile_matcher(f"(?s)^(?:{'|'.join(regexes)})$")]
    half = len(regexes) // 2
    return _compile_matchers(regexes[:half]) + _compile_matchers(regexes[half:]) if half else []
