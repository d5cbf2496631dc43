"""Resolves and traverses the paths under the root directory that one call may access."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Literal

from anyio.from_thread import check_cancelled

from agentloop.nodes.tool_context import ToolError
from agentloop.tools.files.gitignore import IgnoreRules
from agentloop.tools.files.patterns import Matcher, compile_matcher, escape_regex, translate_glob
from agentloop.values.capability import Capability

type EntryType = Literal["file", "directory", "link", "special"]

_SECRET_FILE = re.compile(
    r"/(\.env(\.(?!(example|sample|template|dist)$)[^/]+|rc)?|\.(netrc|pgpass|pypirc|git-credentials)"
    r"|id_(rsa|ecdsa|ed25519)|\.aws/credentials)$",
    re.IGNORECASE,
)


@dataclass(slots=True)
class FileTree:
    root: Path
    capability: Capability
    allow_secrets: bool
    """Whether files that usually contain secrets may be opened."""
    unreadable_paths: list[str] = field(default_factory=list)
    """The paths that could not be read, which the result reports as skipped."""
    is_restricted: bool = False
    """Whether the capability excluded part of a traversal."""
    has_excluded_secrets: bool = False

    def resolve_path(self, path: str) -> Path:
        """Return the real path of `path`. Raise `ToolError` unless it is under `root`."""
        real_path = Path(os.path.realpath(self.root / path))
        # `realpath` stops at a symlink loop, and leaves any symlink after it unresolved.
        if any(part.is_symlink() for part in (real_path, *real_path.parents)):
            raise ToolError(f"{path!r} contains a loop of symbolic links.")
        if not real_path.is_relative_to(self.root):
            raise ToolError(f"{path!r} is outside the root directory. Use a relative path.")
        # .git can contain credentials, and its config and hooks name programs that git executes.
        if any(part.lower() == ".git" for part in real_path.relative_to(self.root).parts):
            raise ToolError(f"{path!r} is part of .git, which the file tools do not access.")
        return real_path

    def resolve_file(self, path: str) -> Path:
        if not self.capability.allows_path(real_path := self.resolve_path(path)):
            raise ToolError(f"{path!r} is outside this agent's permitted paths.")
        if self.exclude_if_secret(str(real_path)):
            raise ToolError(f"{path!r} usually contains secrets, so access is denied.")
        return real_path

    def exclude_if_secret(self, path: str) -> bool:
        """Return whether `path` is excluded as a secret, and record that for the result."""
        is_excluded = not self.allow_secrets and _SECRET_FILE.search(path) is not None
        self.has_excluded_secrets |= is_excluded
        return is_excluded

    def format_path(self, path: str) -> str:
        """Return the real `path` relative to `root`, escaped if it is not printable."""
        name = path[len(str(self.root).rstrip("/")) + 1 :]
        return name if name.isprintable() else ascii(name)

    def iter_entries(
        self, path: str, *, glob: str | None, include_ignored: bool, recursive: bool = True
    ) -> Iterator[tuple[str, EntryType]]:
        """Yield the permitted entries under `path`, sorted by name. Symlinks are not followed."""
        start = self.resolve_path(path)
        if not start.is_dir():
            is_file = stat.S_ISREG(self.resolve_file(path).stat().st_mode)
            yield str(start), "file" if is_file else "special"
            return
        glob_matcher = _compile_glob(glob, start, self.root) if glob else None
        rules = None if include_ignored else IgnoreRules.load_ancestors(start, self.root)
        is_permitted = self.capability.allows_path(start)
        self.is_restricted = not is_permitted
        for entry_path, entry_type in self._iter_directory(
            str(start), rules, is_permitted, recursive
        ):
            if glob_matcher is None or glob_matcher(entry_path.encode(errors="replace").decode()):
                yield entry_path, entry_type

    def _iter_directory(
        self, directory: str, rules: IgnoreRules | None, is_permitted: bool, recursive: bool
    ) -> Iterator[tuple[str, EntryType]]:
        check_cancelled()
        try:
            entries = sorted(os.scandir(directory), key=attrgetter("name"))
        except OSError:
            if is_permitted:
                self.unreadable_paths.append(directory)
            return
        if rules and any(entry.name == ".gitignore" for entry in entries):
            rules = rules.add_file(directory)
        for entry in entries:
            entry_type = _get_entry_type(entry)
            if entry.name == ".git" or (
                rules and rules.is_ignored(entry.path, entry_type == "directory")
            ):
                continue
            # A permitted directory permits all descendants. Any other may have a permitted one.
            if is_entry_permitted := is_permitted or self.capability.allows_path(entry.path):
                yield entry.path, entry_type
            if entry_type == "directory" and (recursive or not is_entry_permitted):
                yield from self._iter_directory(entry.path, rules, is_entry_permitted, recursive)


def _get_entry_type(entry: os.DirEntry[str]) -> EntryType:
    if entry.is_symlink():
        return "link"
    return "file" if entry.is_file() else "directory" if entry.is_dir() else "special"


def _compile_glob(glob: str, start: Path, root: Path) -> Matcher:
    """Match `glob` relative to either `start` or `root`, since a model may intend either."""
    bases = "|".join(escape_regex(str(base).rstrip("/")) for base in (start, root))
    regex = translate_glob(glob.removeprefix("./").removesuffix("/"), braces=True)
    try:
        return compile_matcher(f"(?s)^(?:{bases})/{regex}$")
    except ValueError as error:
        raise ToolError(f"The glob {glob!r} is invalid: {error}.") from None
