"""`read_file`: pagination, encodings, media and large files."""

import os
import re

import anyio
import pytest

from agentloop.messages import Media
from agentloop.nodes.tool_context import ToolError
from tests.tools.support import PNG, call_tool, create_files


async def test_page_has_line_numbers_and_continuation_note(files):
    assert await call_tool(files.read_file, path="a.txt") == "1\tone\n2\ttwo\n3\tthree"
    page = await call_tool(files.read_file, path="a.txt", line=2, count=1)
    assert page == "2\ttwo\n[There is more: go on with line=3.]"
    with pytest.raises(ToolError, match="has 3 lines"):
        await call_tool(files.read_file, path="a.txt", line=4)


@pytest.mark.parametrize(
    "content", ["é\r\ntwo\r\n", "\ufeffé\ntwo", "é\rtwo\r", "\ufeffé\r\ntwo\n"], ids=ascii
)
async def test_line_endings_and_bom_do_not_affect_read_or_search(root, files, content):
    create_files(root, {"b": content})
    assert await call_tool(files.read_file, path="b") == "1\té\n2\ttwo"
    assert await call_tool(files.search_files, pattern="^(é|two)$", path="b") == "b:1:é\nb:2:two"


async def test_pagination_covers_file_with_very_long_lines(root, files):
    lines = ["short", "字x" * 70_000, "", "y" * 48_000, *map(str, range(3000))]
    create_files(root, {"long": "\n".join(lines)})
    actual_lines, position = [""] * len(lines), {}
    while position is not None:
        page = await call_tool(files.read_file, path="long", **position)
        assert len(page.encode()) < 50_000
        text, _, continuation = page.partition("\n[There is more")
        position = {key: int(n) for key, n in re.findall(r"(\w+)=(\d+)", continuation)} or None
        for number, chunk in (line.split("\t") for line in text.split("\n")):
            actual_lines[int(number) - 1] += chunk
    assert actual_lines == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x7fELF\0\0", "binary"),
        ("text".encode("utf-16"), "UTF-16"),
        ("a\ncafé\n".encode("latin-1"), "line 2 has the byte 0xe9"),
    ],
)
async def test_non_utf8_file_is_rejected_and_unchanged(root, files, content, message):
    create_files(root, {"b": content})
    for tool, arguments in [
        (files.read_file, {}),
        (files.edit_file, {"old": "a", "new": "b"}),
        (files.write_file, {"content": "b"}),
    ]:
        with pytest.raises(ToolError, match=message):
            await call_tool(tool, path="b", **arguments)
    assert (root / "b").read_bytes() == content


async def test_image_is_detected_by_signature_and_limited_in_size(root, files):
    create_files(root, {"a.jpg": PNG, "pointer.png": "version 1", "big.png": PNG + bytes(4 << 20)})
    assert await call_tool(files.read_file, path="a.jpg") == Media.from_bytes(PNG, "image/png")
    assert await call_tool(files.read_file, path="pointer.png") == "1\tversion 1"
    with pytest.raises(ToolError, match="over the 3,932,160 bytes"):
        await call_tool(files.read_file, path="big.png")


async def test_huge_file_is_not_loaded_into_memory(root, files):
    with open(root / "huge.log", "wb") as file:
        file.write(b"line\n" * 10_000)
        file.truncate(1 << 36)
    assert (await call_tool(files.read_file, path="huge.log", count=1)).startswith("1\tline\n")
    with pytest.raises(ToolError, match="too large"):
        await call_tool(files.edit_file, path="huge.log", old="line", new="x")


async def test_cancellation_stops_reader_thread(root, files):
    with open(root / "huge", "wb") as file:
        file.truncate(1 << 38)
    descriptor_count = len(os.listdir("/dev/fd"))
    with anyio.move_on_after(0.1) as scope:
        await call_tool(files.read_file, path="huge", line=2)
    assert scope.cancelled_caught
    with anyio.fail_after(5):
        while len(os.listdir("/dev/fd")) > descriptor_count:
            await anyio.sleep(0.01)


async def test_invalid_path_error_names_cause(files):
    for path, message in [("nope", "No such file"), (".", "a directory"), ("a.txt/b", "Not a dir")]:
        with pytest.raises(ToolError, match=message):
            await call_tool(files.read_file, path=path)
    with pytest.raises(ToolError, match="No such file"):
        await call_tool(files.search_files, pattern="x", path="nope")
