"""Worker subprocesses, and JSON messages over their standard streams."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio

ROOT = Path(__file__).parents[2]


@contextmanager
def spawn_python(*arguments, **options):
    """Start a Python process with `arguments`, and kill it when the block exits."""
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen(command, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def send_message(process, message):
    print(json.dumps(message), file=process.stdin, flush=True)


def receive_message(process):
    return json.loads(process.stdout.readline())


def print_message(message):
    print(json.dumps(message), flush=True)


async def wait_until(probe):
    """Poll the async function `probe`, and return its first truthy result."""
    with anyio.fail_after(60):
        while not (value := await probe()):
            await anyio.sleep(0.02)
        return value
