"""Execute every Python block in the README and the manual."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from agentloop.providers.presets import PRESETS
from tests import run_page

ROOT = Path(__file__).parents[1]
RELEASE_COMMIT = "b1951eb"
PAGES_WITH_CODE = [
    page for page in sorted(ROOT.glob("docs/*.md")) if run_page.extract_python_blocks(page)
]
DUMMY_API_KEYS = {name: "dummy" for preset in PRESETS.values() for name in preset.key_variables}

# Patch the HTTP transport, so that the README runs unmodified with the vendor's URL and prices.
REROUTE_SOURCE = """
import httpx
send = httpx.AsyncHTTPTransport.handle_async_request

async def send_locally(transport, request, send=send, local_url=httpx.URL({url!r})):
    request.url = local_url.copy_with(raw_path=request.url.raw_path)
    return await send(transport, request)

httpx.AsyncHTTPTransport.handle_async_request = send_locally
"""
TOOL_ASSERTIONS_SOURCE = """
assert result.termination.kind == "completed", result.termination
assert "ok" in [receipt.status for receipt in result.receipts], result
"""


def run_in_subprocess(working_directory, *pages):
    """Run `pages` with dummy API keys, isolated from the user's environment and home directory."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    return subprocess.run(
        [sys.executable, "-P", "-W", "error", run_page.__file__, *pages],
        cwd=working_directory,
        env={"PATH": path, "HOME": str(working_directory), **DUMMY_API_KEYS},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=180,
    )


def write_page(page, *blocks):
    page.write_text("".join(f"Prose.\n\n```python\n{block}\n```\n" for block in blocks))
    return page


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_manual_page_runs_without_error(page, tmp_path):
    process = run_in_subprocess(tmp_path, page)
    assert process.returncode == 0, process.stderr


@pytest.fixture(scope="module")
def released_manual(tmp_path_factory):
    """A directory with the README and the manual of the last release."""
    git_archive = ["git", "archive", RELEASE_COMMIT, "README.md", "docs"]
    process = shutil.which("git") and subprocess.run(git_archive, cwd=ROOT, capture_output=True)
    if not process or process.returncode:
        pytest.skip(f"The checkout does not contain the release commit {RELEASE_COMMIT}")
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
        archive.extractall(directory)
    return directory


def test_released_manual_runs_unchanged(released_manual, tmp_path):
    pages = [
        p for p in sorted(released_manual.glob("docs/*.md")) if run_page.extract_python_blocks(p)
    ]
    assert len(pages) == 13
    for page in pages:
        (working_directory := tmp_path / page.stem).mkdir()
        process = run_in_subprocess(working_directory, page)
        assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("is_released", [False, True])
def test_readme_runs_when_rerouted_to_local_model(is_released, local_model, tmp_path, request):
    root = request.getfixturevalue("released_manual") if is_released else ROOT
    setup_page = write_page(tmp_path / "setup.md", REROUTE_SOURCE.format(url=local_model.base_url))
    assertions_page = write_page(tmp_path / "assertions.md", TOOL_ASSERTIONS_SOURCE)
    process = run_in_subprocess(tmp_path, setup_page, root / "README.md", assertions_page)
    assert process.returncode == 0, process.stderr


def test_blocks_share_globals_and_traceback_has_page_line_number(tmp_path):
    page = write_page(
        tmp_path / "page.md", "import asyncio", "n = await asyncio.sleep(0, 7)", "assert not n, n"
    )
    process = run_in_subprocess(tmp_path, page)
    assert process.returncode == 1
    assert 'page.md", line 14' in process.stderr
    assert "AssertionError: 7" in process.stderr


def test_page_that_accesses_non_loopback_host_fails(tmp_path):
    audit_source = "import sys; sys.audit('socket.getaddrinfo', 'model.invalid', 443, 0, 0, 0)"
    process = run_in_subprocess(tmp_path, write_page(tmp_path / "page.md", audit_source))
    assert process.returncode == 1
    assert "accessed non-loopback host 'model.invalid'" in process.stderr
