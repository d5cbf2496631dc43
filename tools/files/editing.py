"""Atomic file writes and edits that preserve the BOM, line endings and metadata."""

import os
import re
import secrets
import shutil
import threading
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path

from agentloop.nodes.tool_context import ToolError
from agentloop.tools.files.markers import MARKER_ADVICE, check_markers
from agentloop.tools.files.reading import check_utf8_text, open_bytes
from agentloop.util.redaction import MARKER_PATTERN

MAX_BYTES = 16 << 20

_BOM = "\ufeff"
_LINE_ENDING = re.compile(r"\r\n|\r|\n")

# The kernel serializes one node's writes. These locks prevent lost updates between nodes and runs.
_LOCKS = [threading.Lock() for _ in range(64)]


def write_file(path: Path, content: str) -> str:
    with _get_lock(path):
        try:
            bom, old_text = _load_text(path)
        except FileNotFoundError:
            check_markers("", content)
            path.parent.mkdir(parents=True, exist_ok=True)
            _save_atomically(path, content, None)
            return "Created the file."
        check_markers(old_text, content.removeprefix(bom))
        if "\r" not in content:
            content = _apply_line_endings(content, reference=old_text, default="\n")
        _save_atomically(path, bom + content.removeprefix(bom), path.stat())
        return "Replaced the file."


def edit_file(path: Path, old: str, new: str, every: bool) -> str:
    old, new = _normalize_newlines(old), _normalize_newlines(new)
    if not old:
        raise ToolError("`old` is empty. Pass the text to replace, or use write_file.")
    if old == new:
        raise ToolError("`old` and `new` are the same, so there is nothing to change.")
    with _get_lock(path):
        bom, old_text = _load_text(path)
        normalized = _normalize_newlines(old_text)
        _check_match(normalized, old, every)
        new_text = _replace_text(old_text, old, new)
        check_markers(old_text, new_text)
        _save_atomically(path, bom + new_text, path.stat())
    line = normalized.count("\n", 0, normalized.find(old)) + 1
    count = normalized.count(old)
    return f"Replaced {count} places, from line {line}." if count > 1 else f"Edited line {line}."


def _check_match(text: str, old: str, every: bool) -> None:
    if (first := text.find(old)) < 0:
        if marker := MARKER_PATTERN.search(old):
            raise ToolError(
                f"`old` is not in the file, and has the redaction marker {marker[0]}. "
                + MARKER_ADVICE
            )
        raise ToolError(
            "`old` is not in the file. Read it again and copy the text exactly, "
            "with its indentation and without the line numbers."
        )
    if not every and (second := text.find(old, first + 1)) >= 0:
        first_line, second_line = (text.count("\n", 0, offset) + 1 for offset in (first, second))
        raise ToolError(
            f"`old` occurs more than once, first at lines {first_line} and {second_line}. "
            "Include more surrounding text, or set `every`."
        )


def _replace_text(text: str, old: str, new: str) -> str:
    """Replace `old`, whose newlines match any line ending, and preserve existing line endings."""
    if "\r" not in text:
        return text.replace(old, new)
    segments = _normalize_newlines(text).split(old)
    line_endings = _LINE_ENDING.findall(text)
    ending_index = 0

    def restore_line_endings(segment: str) -> str:
        nonlocal ending_index
        first, *rest = segment.split("\n")
        segment_endings = line_endings[ending_index : ending_index + len(rest)]
        ending_index += len(rest)
        return first + "".join(
            line_ending + line for line_ending, line in zip(segment_endings, rest, strict=True)
        )

    parts = [restore_line_endings(segments[0])]
    for segment in segments[1:]:
        nearest_ending = line_endings[min(ending_index, len(line_endings) - 1)]
        parts += (
            _apply_line_endings(new, reference=restore_line_endings(old), default=nearest_ending),
            restore_line_endings(segment),
        )
    return "".join(parts)


def _apply_line_endings(text: str, *, reference: str, default: str) -> str:
    """Give each line its ending in `reference`, or else the previous line's, or else `default`."""
    line_endings = _LINE_ENDING.findall(reference)
    endings_by_line: defaultdict[str, deque[str]] = defaultdict(deque)
    for line, line_ending in zip(_LINE_ENDING.split(reference), line_endings, strict=False):
        endings_by_line[line].append(line_ending)
    line_ending = line_endings[0] if line_endings else default
    *lines, last = text.split("\n")
    for index, line in enumerate(lines):
        if endings_by_line.get(line):
            line_ending = endings_by_line[line].popleft()
        lines[index] += line_ending
    return "".join(lines) + last


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _get_lock(path: Path) -> threading.Lock:
    return _LOCKS[hash(path) % len(_LOCKS)]


def _load_text(path: Path) -> tuple[str, str]:
    """Return the byte-order mark (or an empty string) and the text."""
    with open_bytes(path) as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ToolError(f"This file is over {MAX_BYTES >> 20} MiB, too large to modify.")
    text = data.decode(errors="surrogateescape")
    check_utf8_text(text)
    return _BOM * text.startswith(_BOM), text.removeprefix(_BOM)


def _save_atomically(path: Path, text: str, old_stat: os.stat_result | None) -> None:
    # A rename requires only write permission on the directory, so check the file's too.
    if old_stat and not (old_stat.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise ToolError("This file is read-only.")
    temporary_path = path.with_name(f".agentloop-{secrets.token_hex(8)}.tmp")
    descriptor = os.open(
        temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old_stat else 0o666
    )
    try:
        with open(descriptor, "wb") as file:
            file.write(text.encode())
            file.flush()
            if old_stat:
                with suppress(PermissionError):  # only root may change a file's owner
                    os.fchown(descriptor, -1, old_stat.st_gid)
                    os.fchown(descriptor, old_stat.st_uid, -1)
                # Copies the mode, and on Linux the access control list.
                shutil.copystat(path, temporary_path)
                os.utime(descriptor)
            os.fsync(descriptor)
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink()
        raise
