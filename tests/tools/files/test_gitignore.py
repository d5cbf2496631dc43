"""The ignore rules of `list_files` and `search_files`."""

import random

import pytest

from agentloop.tools import file_tools
from tests.tools.support import call_tool, create_files, index_by_name, run_git


async def test_ignored_files_are_excluded_unless_requested(root, files):
    create_files(
        root, {".gitignore": "\ufeffbuild/\r\n*.log\r\n", "build/b": "hit", "c.log": "hit"}
    )
    assert (
        await call_tool(files.search_files, pattern="hit")
        == "[Nothing found outside ignored files.]"
    )
    assert await call_tool(files.search_files, pattern="hit", path="build") == "build/b:1:hit"
    assert (await call_tool(files.search_files, pattern="hit", ignored=True)).count("hit") == 2


async def test_repository_ignore_rules_apply_to_nested_root(root, files):
    run_git(root.parent, "init")
    create_files(root.parent, {".gitignore": "/project/b", ".git/info/exclude": "c"})
    create_files(root, {"b": "", "c": ""})
    assert await call_tool(files.list_files) == "a.txt"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_ignore_rules_match_git(tmp_path, anyio_backend):
    rng = random.Random(6)
    directories = ["", "a/", "b/", "a/b/", "a/b/a/", "b/c.d/"]
    file_names = ["x.py", "y.c", "#z", "a b", "[x]", "ab", "{a,b}", "!x"]
    create_files(
        tmp_path,
        {directory + file_name: "" for directory in directories for file_name in file_names},
    )
    run_git(tmp_path, "init")
    segments = [
        *file_names,
        "a",
        "b",
        "*",
        "**",
        "*.*",
        "?",
        "??",
        "[a-b]",
        "[!a]*",
        "[[:alpha:]].c",
    ]
    segments += [r"\#z", r"\[x]", r"a\ b", "a*", "x.py  ", "[z-a]", "[", r"\!x", "[]x[]*", "*b"]

    def generate_rule():
        path = "/".join(rng.choices(segments, k=rng.choice([1, 1, 2, 3])))
        return rng.choice(["", "", "!", "/", "!/"]) + path + rng.choice(["", "", "/"])

    list_files = index_by_name(file_tools(tmp_path)).list_files
    for _ in range(200):
        rules = {
            f"{prefix}.gitignore": "\n".join(generate_rule() for _ in range(6))
            for prefix in ("", "a/")
        }
        create_files(tmp_path, rules)
        listing = (await call_tool(list_files, glob="*")).split("\n")
        expected = run_git(tmp_path, "ls-files", "-oz", "--exclude-standard").split("\0")[:-1]
        actual = {name for name in listing if not name.endswith(("/", "files.]"))}
        assert actual == set(expected), rules
