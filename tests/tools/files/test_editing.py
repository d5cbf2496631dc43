"""`write_file` and `edit_file`."""

import os
import stat

import anyio
import pytest

from agentloop.nodes.tool_context import ToolError
from agentloop.tools import file_tools
from tests.tools.support import call_tool, create_files, index_by_name


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        ("a\r\nb\r\nc\r\n", "a\nb", "a\nx\nb", "a\r\nx\r\nb\r\nc\r\n"),
        ("a\r\nb\r\n", "a\r\nb", "x\r\ny", "x\r\ny\r\n"),
        ("a\r\nb", "b", "b\nc", "a\r\nb\r\nc"),
        ("a\r\nb\r\n", "\nb", "", "a\r\n"),
        ("\ufeffa\nb\n", "a", "x", "\ufeffx\nb\n"),
        ("a\nb\r\nc\nd\r\n", "a\nb\nc\n", "a\nb\nx\nc\n", "a\nb\r\nx\r\nc\nd\r\n"),
        ("a\nb\r\nc\n", "b", "x\ny", "a\nx\r\ny\r\nc\n"),
        ("a\rb\r", "a\nb", "b\na", "b\ra\r"),
        ("a\x0cb\u2028c\r\n", "c", r"\1", "a\x0cb\u2028\\1\r\n"),
    ],
    ids=ascii,
)
async def test_edit_preserves_line_endings_and_bom(root, files, before, old, new, after):
    create_files(root, {"b": before})
    await call_tool(files.edit_file, path="b", old=old, new=new)
    assert (root / "b").read_bytes() == after.encode()


async def test_edit_requires_unique_match_unless_every_is_set(root, files):
    create_files(root, {"b": "aaa\r\nx\nx\r\n"})
    for old, message in [("x", "lines 2 and 3"), ("aa", "more than once"), ("z", "not in the")]:
        with pytest.raises(ToolError, match=message):
            await call_tool(files.edit_file, path="b", old=old, new="y")
    with pytest.raises(ToolError, match="empty"):
        await call_tool(files.edit_file, path="b", old="", new="y", every=True)
    assert "2 places" in await call_tool(files.edit_file, path="b", old="x", new="y", every=True)
    assert (root / "b").read_bytes() == b"aaa\r\ny\ny\r\n"


async def test_overwrite_preserves_mode_symlink_and_line_endings(root, files):
    create_files(root, {"run.sh": "\ufeffold\r\n"})
    (root / "run.sh").chmod(0o750)
    (root / "link").symlink_to("run.sh")
    await call_tool(files.write_file, path="link", content="new\nlines\n")
    assert (root / "link").is_symlink()
    assert (root / "run.sh").read_bytes() == "\ufeffnew\r\nlines\r\n".encode()
    assert stat.S_IMODE((root / "run.sh").stat().st_mode) == 0o750


async def test_new_file_gets_parent_directories_and_default_mode(root, files):
    await call_tool(files.write_file, path="x/y/" + "n" * 255, content="é\n")
    (created,) = (root / "x/y").iterdir()
    assert created.read_bytes() == "é\n".encode()
    assert created.stat().st_mode == (root / "a.txt").stat().st_mode


async def test_read_only_file_is_rejected(root, files):
    (root / "a.txt").chmod(0o444)
    with pytest.raises(ToolError, match="read-only"):
        await call_tool(files.write_file, path="a.txt", content="x")


async def test_failed_write_keeps_original_and_removes_temporary_file(root, files, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(ToolError, match="No space left"):
        await call_tool(files.edit_file, path="a.txt", old="one", new="x")
    assert {p.name: p.read_text() for p in root.iterdir()} == {"a.txt": "one\ntwo\nthree\n"}


async def test_concurrent_edits_are_not_lost(root):
    create_files(root, {"b": "".join(f"<{n}>" for n in range(20))})

    async def edit_marker(n):
        tool = index_by_name(file_tools(root, write=True)).edit_file
        await call_tool(tool, path="b", old=f"<{n}>", new=f"[{n}]")

    async with anyio.create_task_group() as tasks:
        for n in range(20):
            tasks.start_soon(edit_marker, n)
    assert (root / "b").read_text() == "".join(f"[{n}]" for n in range(20))


async def test_edit_preserves_extended_attributes_and_updates_mtime(root, files):
    path = root / "a.txt"
    try:
        os.setxattr(path, "user.label", b"kept")
    except AttributeError, OSError:
        pytest.skip("this file system has no extended attributes")
    os.utime(path, (0, 0))
    await call_tool(files.edit_file, path="a.txt", old="one", new="1")
    assert os.getxattr(path, "user.label") == b"kept"
    assert path.stat().st_mtime > 0
