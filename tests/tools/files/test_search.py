"""`list_files` and `search_files`: globs, patterns and output limits."""

import os
import re

import pytest

from agentloop.nodes.tool_context import ToolError
from tests.tools.support import call_tool, create_files


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "a.txt src/"),
        ({"path": "src"}, "src/b.py src/deep/"),
        ({"glob": "*.py"}, "src/b.py src/deep/c.py"),
        ({"glob": "src/*.py"}, "src/b.py"),
        ({"glob": "./**/*.{txt,h}"}, "a.txt src/deep/d.h"),
        ({"path": "src", "glob": "deep/*.h"}, "src/deep/d.h"),
        ({"path": "src", "glob": "src/deep/**"}, "src/deep/c.py src/deep/d.h"),
    ],
)
async def test_list_files_filters_by_path_and_glob(root, files, arguments, expected):
    create_files(root, dict.fromkeys(["src/b.py", "src/deep/c.py", "src/deep/d.h"], ""))
    assert (await call_tool(files.list_files, **arguments)).split() == expected.split()


async def test_backtracking_patterns_terminate(root, files):
    create_files(root, {"a" * 200: "a" * 100_000 + "!", ".gitignore": "*a" * 30 + "b"})
    assert "Nothing found" in await call_tool(files.search_files, pattern="^(a+)+$")
    assert "Nothing found" in await call_tool(files.list_files, glob="*a" * 30 + "b")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("f(", "unclosed group"),
        ("a(?=b)", "look-around"),
        ("(?:[ab]{40}c){1,40}", "counted repetitions"),
    ],
)
async def test_invalid_pattern_error_names_cause(files, pattern, message):
    with pytest.raises(ToolError, match=message):
        await call_tool(files.search_files, pattern=pattern)


async def test_small_counted_repetitions_are_accepted(root, files):
    create_files(root, {"b": "2027-01-04 " + "f" * 64})
    assert "b:1:" in await call_tool(
        files.search_files, pattern=r"\d{4}(-\d{2}){2} [a-f(]{40,64}|.{500}"
    )


async def test_line_numbers_are_correct_across_blocks(root, files):
    create_files(root, {"big": "".join(f"row {n}\r\n" for n in range(1, 100_001))})
    for pattern in ("^row (7|99999)$", r"\Arow (7|99999)\z"):
        actual = await call_tool(files.search_files, pattern=pattern)
        assert actual == "big:7:row 7\nbig:99999:row 99999"


async def test_search_output_is_limited_and_reports_omissions(root, files):
    create_files(root, {"b.bin": b"hit\0", "min.js": "x" * 9000 + "hit" + "y" * 9000})
    match, skipped = (await call_tool(files.search_files, pattern="hit")).split("\n")
    assert re.fullmatch(r"min.js:1:\[from column 8804 of 18003\] x+hity+", match)
    assert skipped == "[Skipped 1 binary or unreadable, such as b.bin.]"
    create_files(root, {"a.txt": "hit\n" * 5000})
    lines = (await call_tool(files.search_files, pattern="hit")).split("\n")
    assert (len(lines), lines[-1]) == (201, "[There is more: narrow the request.]")


async def test_unprintable_file_names_are_escaped(root, files):
    create_files(root, {"x\nfake.py": "", os.fsdecode(b"caf\xe9"): "", ".gitignore": ".*"})
    listing = await call_tool(files.list_files, glob="*")
    assert listing.split("\n") == ["a.txt", r"'caf\udce9'", r"'x\nfake.py'"]


async def test_match_across_chunk_boundary_is_found(root, files):
    boundary = (1 << 16) + (1 << 20)
    create_files(root, {"big": "x" * (boundary - 3) + "needle" + "x" * 20_000 + "\nlast"})
    assert "needle" in await call_tool(files.search_files, pattern="needle")
    assert await call_tool(files.search_files, pattern="last") == "big:2:last"
