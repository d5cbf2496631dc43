"""`python run_page.py PAGE ...`: run Markdown pages' Python blocks in order, as one program.

A block may use top-level `await`. The process exits immediately if it accesses a non-loopback host.
"""

import ast
import asyncio
import inspect
import os
import sys
import types
from pathlib import Path

from markdown_it import MarkdownIt

LOOPBACK_HOSTS = {"127.0.0.1", "::1", "localhost", b"127.0.0.1", b"localhost", None}


def extract_python_blocks(page):
    """Return each block's source, padded so that tracebacks show the line numbers of `page`."""
    return [
        "\n" * (token.map[0] + 1) + token.content
        for token in MarkdownIt().parse(page.read_text(encoding="utf-8"))
        if token.type == "fence" and token.info.split()[:1] == ["python"]
    ]


def exit_on_remote_access(event, arguments):
    match event, arguments:
        case ("socket.getaddrinfo", (host, *_)) | ("socket.connect", (_, (host, *_))):
            if host not in LOOPBACK_HOSTS:
                message = f"The page accessed non-loopback host {host!r}."
                print(message, file=sys.stderr, flush=True)
                os._exit(1)  # the kernel would convert an exception to a result and hide it


def run_pages(pages):
    main_module = sys.modules["__main__"] = types.ModuleType("__main__")
    with asyncio.Runner() as runner:
        for page in pages:
            for source in extract_python_blocks(page):
                code = compile(source, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if inspect.iscoroutine(outcome := eval(code, vars(main_module))):
                    runner.run(outcome)


if __name__ == "__main__":
    sys.addaudithook(exit_on_remote_access)
    pages, sys.argv[1:] = sys.argv[1:], []
    run_pages(map(Path, pages))
