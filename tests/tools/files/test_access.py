"""Which tools `file_tools` creates, and which paths they can access."""

import os

import pytest

from agentloop.errors import MisuseError
from agentloop.nodes.tool_context import ToolError
from agentloop.tools import file_tools
from agentloop.values.capability import Capability
from tests.tools.support import call_tool, create_files, index_by_name, run_git


def test_only_read_tools_are_created_by_default(root):
    assert [(t.name, t.read_only, t.confined) for t in file_tools(root)] == [
        (name, True, True) for name in ("read_file", "list_files", "search_files")
    ]
    with pytest.raises(MisuseError, match="must be a directory"):
        file_tools(root / "a.txt")


async def test_fifo_does_not_block(root, files):
    os.mkfifo(root / "pipe")
    os.mkfifo(root / ".gitignore")
    for tool, arguments in [(files.read_file, {}), (files.write_file, {"content": "x"})]:
        with pytest.raises(ToolError, match="a pipe"):
            await call_tool(tool, path="pipe", **arguments)
    assert await call_tool(files.search_files, pattern="one") == "a.txt:1:one"
    assert "pipe (not a regular file)" in await call_tool(files.list_files)


@pytest.mark.parametrize(
    "path",
    [
        "../project-2/secret.txt",
        "{outside}/secret.txt",
        "directory/secret.txt",
        "directory/../project-2/secret.txt",
        "file",
        "dangling",
        "missing/../directory/new.txt",
        "loop/../directory/secret.txt",
    ],
)
async def test_paths_outside_root_are_rejected(root, files, path):
    outside = root.with_name("project-2")
    (root / "directory").symlink_to(outside)
    (root / "file").symlink_to(outside / "secret.txt")
    (root / "dangling").symlink_to(outside / "new.txt")
    (root / "loop").symlink_to("loop")
    for tool, arguments in [
        (files.read_file, {}),
        (files.list_files, {}),
        (files.search_files, {"pattern": "secret"}),
        (files.write_file, {"content": "x"}),
        (files.edit_file, {"old": "secret", "new": "x"}),
    ]:
        with pytest.raises(ToolError, match=r"outside the root|symbolic links"):
            await call_tool(tool, path=path.format(outside=outside), **arguments)
    assert "Nothing found" in await call_tool(files.search_files, pattern="secret")
    assert {p.name: p.read_text() for p in outside.iterdir()} == {"secret.txt": "secret"}


async def test_git_directory_is_inaccessible(root, files):
    run_git(root, "init")
    for path in (".git/config", ".git/hooks/pre-commit", "sub/.GIT/config"):
        with pytest.raises(ToolError, match=r"part of \.git"):
            await call_tool(files.write_file, path=path, content="x")
    assert await call_tool(files.list_files, glob="*", ignored=True) == "a.txt"


async def test_capability_paths_restrict_every_tool(root, files):
    create_files(root, {"src/app/b.txt": "one", "src/apple/c.txt": "one"})
    (root / "src/app/link").symlink_to(root / "a.txt")
    capability = Capability(paths=[root / "src/app"])
    note = "\n[This covers only the agent's permitted paths.]"
    assert (
        await call_tool(files.search_files, capability, pattern="one")
        == "src/app/b.txt:1:one" + note
    )
    assert await call_tool(files.list_files, capability) == "src/app/" + note
    for path in ("a.txt", "src/app/link", "src/apple/c.txt"):
        for tool, arguments in [
            (files.read_file, {}),
            (files.search_files, {"pattern": "one"}),
            (files.write_file, {"content": "x"}),
            (files.edit_file, {"old": "one", "new": "x"}),
        ]:
            with pytest.raises(ToolError, match="permitted paths"):
                await call_tool(tool, capability, path=path, **arguments)


@pytest.mark.parametrize("name", [".env", "app/.env.production", ".ssh/id_ed25519", ".netrc"])
async def test_secret_file_requires_secrets_option(root, files, name):
    create_files(root, {name: "KEY=hunter2", ".env.example": "KEY="})
    (root / "link").symlink_to(name)
    for tool, arguments in [
        (files.read_file, {"path": name}),
        (files.read_file, {"path": "link"}),
        (files.search_files, {"path": name, "pattern": "KEY"}),
        (files.edit_file, {"path": name, "old": "KEY=h", "new": ""}),
        (files.write_file, {"path": name, "content": ""}),
    ]:
        with pytest.raises(ToolError, match="usually contains secrets"):
            await call_tool(tool, **arguments)
    actual, note = (await call_tool(files.search_files, pattern="KEY", ignored=True)).split("\n")
    assert (actual, "not searched" in note) == (".env.example:1:KEY=", True)
    assert "hunter2" in await call_tool(
        index_by_name(file_tools(root, secrets=True)).read_file, path=name
    )
