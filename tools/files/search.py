"""Lists files by glob, and searches their lines by regular expression."""

import io
import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from anyio.from_thread import check_cancelled

from agentloop.nodes.tool_context import ToolError
from agentloop.tools.files.patterns import Matcher, compile_matcher, estimate_expansion
from agentloop.tools.files.reading import PAGE_BYTES, open_bytes
from agentloop.tools.files.tree import FileTree
from agentloop.tools.secret_boundaries import SECRET_MARGIN, SecretBoundaries

MAX_ENTRIES = 1000
MAX_MATCHES = 200

# A single regex match cannot be interrupted. The next three limits bound its duration.
_MAX_EXPANSION = 1000
_BLOCK_BYTES = 1 << 16
_MAX_LINE_BYTES = 1 << 20  # a longer line is searched in chunks
_OVERLAP_BYTES = 1 << 14  # between those chunks, to find a match that spans a boundary
_EXCERPT_CHARS = 300  # of a matching line
_ENTRY_SUFFIXES = {
    "file": "",
    "directory": "/",
    "link": " (link)",
    "special": " (not a regular file)",
}


def list_files(tree: FileTree, path: str, glob: str | None, ignored: bool) -> str:
    entries = tree.iter_entries(path, glob=glob, include_ignored=ignored, recursive=bool(glob))
    names = (
        tree.format_path(entry_path) + _ENTRY_SUFFIXES[entry_type]
        for entry_path, entry_type in entries
    )
    return _format_results(tree, names, MAX_ENTRIES, ignored)


def search_files(tree: FileTree, pattern: str, path: str, glob: str | None, ignored: bool) -> str:
    try:
        line_matcher = compile_matcher(pattern)
    except ValueError as error:
        raise ToolError(f"The pattern is invalid: {error}.") from None
    if estimate_expansion(pattern) > _MAX_EXPANSION:
        raise ToolError(f"The pattern's counted repetitions exceed {_MAX_EXPANSION}. Use + or *.")
    # Most blocks contain no match, and matching a whole block is much faster than matching lines.
    # Only \A, \z and disabled flags have a different meaning in a block.
    is_anchored = re.search(r"\\[Az]|\(\?[a-zA-Z]*-", pattern)
    block_matcher = compile_matcher("" if is_anchored else f"(?m){pattern}")

    def iter_matches() -> Iterator[str]:
        for entry_path, entry_type in tree.iter_entries(path, glob=glob, include_ignored=ignored):
            if entry_type != "file" or tree.exclude_if_secret(entry_path):
                continue
            try:
                for line_number, line in _iter_matching_lines(
                    entry_path, block_matcher, line_matcher
                ):
                    excerpt = _extract_excerpt(line, line_matcher)
                    yield f"{tree.format_path(entry_path)}:{line_number}:{excerpt}"
            except OSError, ToolError:
                tree.unreadable_paths.append(entry_path)

    return _format_results(tree, iter_matches(), MAX_MATCHES, ignored)


def _iter_matching_lines(
    path: str, block_matcher: Matcher, line_matcher: Matcher
) -> Iterator[tuple[int, str]]:
    first_line = 1
    with open_bytes(path) as file:
        while data := file.read(_BLOCK_BYTES):
            check_cancelled()
            if b"\0" in data:
                raise ToolError("This file is binary.")
            has_more = len(data) == _BLOCK_BYTES
            if has_more:
                data += file.readline(_MAX_LINE_BYTES)
                if not data.endswith(b"\n") and (has_more := bool(file.peek(1))):
                    data = _split_long_line(file, data)
            text = data.decode(errors="replace").removeprefix("\ufeff")
            if "\r" in text:
                text = text.replace("\r\n", "\n").replace("\r", "\n")
            if block_matcher(text):
                lines = enumerate(text.removesuffix("\n").split("\n"), first_line)
                yield from (
                    (line_number, line) for line_number, line in lines if line_matcher(line)
                )
            if not has_more:
                return
            first_line += text.count("\n")


def _split_long_line(file: io.BufferedReader, data: bytes) -> bytes:
    """Return the chunk to search, and seek back to the next one. Neither splits a secret."""
    boundaries = SecretBoundaries()
    overlap = data[-_OVERLAP_BYTES - SECRET_MARGIN :].rpartition(b"\r")[2]
    next_start = boundaries.find_start(data, len(data) - len(overlap))
    file.seek(next_start - len(data), os.SEEK_CUR)
    return data[: max(next_start, boundaries.find_start(data, len(data) - SECRET_MARGIN))]


def _extract_excerpt(line: str, line_matcher: Matcher) -> str:
    """Return `line`, or for a long line the part in which the first match ends."""
    if len(line) <= _EXCERPT_CHARS:
        return line

    def has_match_in_prefix(length: int) -> bool:
        check_cancelled()
        return line_matcher(line[:length])

    end = bisect_left(range(len(line)), True, key=has_match_in_prefix)
    start = max(0, end - _EXCERPT_CHARS * 2 // 3)
    boundaries = SecretBoundaries()
    end = boundaries.find_end(line, start + _EXCERPT_CHARS)
    start = boundaries.find_start(line, start)
    return f"[from column {start + 1} of {len(line)}] {line[start:end]}"


def _format_results(tree: FileTree, lines: Iterable[str], limit: int, ignored: bool) -> str:
    output_lines: list[str] = []
    size = 0
    for line in lines:
        size += len(line.encode()) + 1
        if len(output_lines) == limit or size > PAGE_BYTES:
            output_lines.append("[There is more: narrow the request.]")
            break
        output_lines.append(line)
    if not output_lines:
        output_lines.append(
            "[Nothing found.]" if ignored else "[Nothing found outside ignored files.]"
        )
    if tree.is_restricted:
        output_lines.append("[This covers only the agent's permitted paths.]")
    if tree.has_excluded_secrets:
        output_lines.append("[Files that usually hold secrets, such as .env, were not searched.]")
    if tree.unreadable_paths:
        examples = ", ".join(map(tree.format_path, tree.unreadable_paths[:3]))
        output_lines.append(
            f"[Skipped {len(tree.unreadable_paths)} binary or unreadable, such as {examples}.]"
        )
    return "\n".join(output_lines)
