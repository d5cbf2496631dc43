"""The definitions of the file tools."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from anyio import to_thread
lazy from pydantic import PositiveInt

from agentloop.messages import Media
from agentloop.nodes.spec import Tool
from agentloop.nodes.tool_context import ToolContext, ToolError
from agentloop.nodes.tool_decorator import tool
from agentloop.tools.files import editing, reading, search
from agentloop.tools.files.tree import FileTree
from agentloop.tools.validation import resolve_directory
from agentloop.values.capability import Capability

type _TreeFactory = Callable[[Capability], FileTree]


def file_tools(root: str | Path, *, write: bool = False, secrets: bool = False) -> list[Tool]:
    """Return `read_file`, `list_files` and `search_files`; `write` adds the two writing tools.

    They are confined to `root` and the run's permitted paths, after resolving symlinks. Files that
    usually contain secrets, such as `.env`, are opened only with `secrets`.
    """
    create_tree = partial(FileTree, resolve_directory("root", root), allow_secrets=secrets)
    return _create_read_tools(create_tree) + (_create_write_tools(create_tree) if write else [])


def _create_read_tools(create_tree: _TreeFactory) -> list[Tool]:
    @tool(read_only=True, confined=True, builtin=True)
    async def read_file(
        ctx: ToolContext[Any],
        path: str,
        line: PositiveInt = 1,
        count: PositiveInt = 2000,
        column: PositiveInt = 1,
    ) -> str | Media:
        """Read a text file, an image or a PDF. Each line starts with its number and a tab.

        Args:
            path: Relative to the root directory.
            line: The first line to read.
            count: The number of lines.
            column: The start column in the first line, for very long lines.
        """
        tree = create_tree(ctx.capability)
        return await _run_in_thread(
            path, lambda: reading.read_file(tree.resolve_file(path), line, count, column)
        )

    @tool(read_only=True, confined=True, builtin=True)
    async def list_files(
        ctx: ToolContext[Any], path: str = ".", glob: str | None = None, ignored: bool = False
    ) -> str:
        """List a directory, or with a glob find files at any depth under it.

        Args:
            path: Relative to the root directory.
            glob: Such as `*`, `*.{c,h}` or `src/**/test_*.py`.
            ignored: Include git-ignored files.
        """
        tree = create_tree(ctx.capability)
        return await _run_in_thread(path, lambda: search.list_files(tree, path, glob, ignored))

    @tool(read_only=True, confined=True, builtin=True)
    async def search_files(
        ctx: ToolContext[Any],
        pattern: str,
        path: str = ".",
        glob: str | None = None,
        ignored: bool = False,
    ) -> str:
        """Find the lines that match a regular expression, as path:line:text.

        Args:
            pattern: As for ripgrep: no look-around or backreferences. `(?i)` ignores case.
            path: A directory or a file, relative to the root directory.
            glob: Only files such as `*.py`.
            ignored: Include git-ignored files.
        """
        tree = create_tree(ctx.capability)
        return await _run_in_thread(
            path, lambda: search.search_files(tree, pattern, path, glob, ignored)
        )

    return [read_file, list_files, search_files]


def _create_write_tools(create_tree: _TreeFactory) -> list[Tool]:
    # These are sync, so that the kernel tracks a thread that may still write after a timeout.

    @tool(idempotent=True, confined=True, builtin=True)
    def write_file(ctx: ToolContext[Any], path: str, content: str) -> str:
        """Create a text file and its parent directories, or overwrite a file.

        Args:
            path: Relative to the root directory.
        """
        with _convert_os_errors(path):
            return editing.write_file(create_tree(ctx.capability).resolve_file(path), content)

    @tool(confined=True, builtin=True)
    def edit_file(ctx: ToolContext[Any], path: str, old: str, new: str, every: bool = False) -> str:
        """Replace a substring in a file.

        Args:
            path: Relative to the root directory.
            old: The exact text, without line numbers. It must occur once.
            every: Replace every occurrence instead.
        """
        with _convert_os_errors(path):
            return editing.edit_file(
                create_tree(ctx.capability).resolve_file(path), old, new, every
            )

    return [write_file, edit_file]


async def _run_in_thread[T](path: str, operation: Callable[[], T]) -> T:
    """Run `operation`, which polls for cancellation, so that an abandoned thread exits soon."""
    with _convert_os_errors(path):
        return await to_thread.run_sync(operation, abandon_on_cancel=True)


@contextmanager
def _convert_os_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"{error.strerror}: {path!r}.") from None
