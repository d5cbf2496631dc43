"""Reads a UTF-8 file of any size and with any line endings, one page at a time."""

import io
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from anyio.from_thread import check_cancelled

from agentloop.messages import Media
from agentloop.nodes.tool_context import ToolError
from agentloop.tools import media
from agentloop.tools.secret_boundaries import SECRET_MARGIN, SecretBoundaries

PAGE_BYTES = 48_000
"""The maximum size of a file tool's result, so that the kernel need not truncate it."""

_CHUNK_CHARS = 8_000  # a longer line is read in chunks of about this length
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def open_bytes(path: str | Path) -> io.BufferedReader:
    """Open a regular file. A pipe or a device could block, and a symlink could leave the root."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        file_type = "a directory" if stat.S_ISDIR(mode) else "a pipe or a device"
        raise ToolError(f"This is {file_type}, not a file.")
    return io.BufferedReader(io.FileIO(descriptor))


def open_text(path: str | Path, *, errors: str) -> TextIO:
    return io.TextIOWrapper(open_bytes(path), "utf-8-sig", errors)


def check_utf8_text(text: str, first_line: int = 1) -> None:
    """Raise `ToolError` unless `text`, decoded with `surrogateescape`, was UTF-8 without NULs."""
    if "\0" in text:
        raise ToolError("This file has NUL bytes: it is binary, or UTF-16 or UTF-32, not UTF-8.")
    if not text.isascii() and (invalid := _NOT_TEXT.search(text)):
        line = first_line + text.count("\n", 0, invalid.start())
        raise ToolError(
            f"This file is not UTF-8 text: line {line} has the byte {ord(invalid[0]) & 0xFF:#x}."
        )


def read_file(path: Path, line: int, count: int, column: int) -> str | Media:
    with open_bytes(path) as file:
        if media_type := media.detect_media_type(file.peek()):
            return media.create_media(file.read(media.get_max_bytes(media_type) + 1), media_type)
        with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text:
            return _read_page(text, line, count, column)


def _read_page(file: TextIO, line: int, count: int, column: int) -> str:
    chunks: list[str] = []
    size = line_number = 0
    boundaries = SecretBoundaries()
    for line_number, chunk_column, chunk in _iter_chunks(file, boundaries):
        if line_number < line:
            continue
        if line_number == line and column > chunk_column:
            chunk = chunk[boundaries.find_start(chunk, column - chunk_column) :]
            if not chunk:
                continue
        check_utf8_text(chunk, line_number)
        if chunk_column == 1 or not chunks:
            chunk = f"{line_number}\t{chunk}"
        size += len(chunk.encode())
        if line_number >= line + count or size > PAGE_BYTES:
            position = f"line={line_number}" + (
                f", column={chunk_column}" if chunk_column > 1 else ""
            )
            return "".join(chunks).removesuffix("\n") + f"\n[There is more: go on with {position}.]"
        chunks.append(chunk)
    if not line_number:
        return "[The file is empty.]"
    if not chunks:
        raise ToolError(f"`line` or `column` is out of range. The file has {line_number:,} lines.")
    return "".join(chunks).removesuffix("\n")


def _iter_chunks(file: TextIO, boundaries: SecretBoundaries) -> Iterator[tuple[int, int, str]]:
    """Yield `(line_number, column, chunk)`. A long line yields chunks that split no secret."""
    line_number = column = 1
    rest, read_size = "", _CHUNK_CHARS + SECRET_MARGIN
    while chunk := rest if rest[-1:] == "\n" else rest + file.readline(read_size - len(rest)):
        rest = ""
        if len(chunk) > _CHUNK_CHARS:
            end = boundaries.find_end(chunk, _CHUNK_CHARS)
            chunk, rest = chunk[:end], chunk[end:]
        yield line_number, column, chunk
        if chunk[-1] == "\n":
            line_number, column = line_number + 1, 1
        else:
            column += len(chunk)
        if column > 1 or line_number % 4096 == 0:
            check_cancelled()
