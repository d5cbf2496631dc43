"""The package works when it is installed outside the checkout, without extras."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.bench.harness import serve_scripted_model
from tests.bench.spec import TEXT_DELTA, Script

PROJECT_ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PYTEST_PLUGIN = "pytest_agentloop"
INSTALL_PATHS = {  # the first matching source directory applies
    f"agentloop/testing/{PYTEST_PLUGIN}": PYTEST_PLUGIN,
    "agentloop": "agentloop",
    "providers": "agentloop/providers",
    "tools": "agentloop/tools",
}

JOB_SCRIPT = '''
import asyncio, importlib, importlib.util, sys
import agentloop
from agentloop import AgentLoop, NodeInput, NodeSpec, tool
from agentloop.providers import connect

model, base_url, *packages = sys.argv[1:]
assert agentloop.__file__.startswith(sys.prefix), agentloop.__file__
for name in ("providers", "tools", "tests"):
    assert importlib.util.find_spec(name) is None, f"{name} is importable at the top level"
for name in packages:
    importlib.import_module(name)

@tool
def tool_0(query: str, limit: int) -> str:
    """Search the index."""
    return query

async def main():
    async with connect(f"openai-chat:{model}", base_url=base_url) as provider:
        result = await AgentLoop(provider).run_node(NodeInput(NodeSpec("a", tools=[tool_0]), "Go."))
    print(*(receipt.status for receipt in result.receipts), result.unwrap())

asyncio.run(main())
'''


def run_command(*command, cwd):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=180)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def list_source_files(repository):
    """Return the files that git tracks, and the untracked files that it does not ignore."""
    output = run_command("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=repository)
    return [Path(name) for name in output.split("\0") if name and (repository / name).exists()]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The current working tree without build artifacts, committed to a new repository."""
    if not (shutil.which("git") and (PROJECT_ROOT / ".git").exists()):
        pytest.skip("Packaging is tested from a git checkout")
    snapshot = tmp_path_factory.mktemp("repository")
    for file in list_source_files(PROJECT_ROOT):
        (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PROJECT_ROOT / file, snapshot / file, follow_symlinks=False)
    options = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0")
    run_command("git", "init", cwd=snapshot)
    run_command("git", "add", ".", cwd=snapshot)
    run_command("git", *options, "commit", "--no-verify", "-m", "Snapshot", cwd=snapshot)
    return snapshot


@pytest.fixture(scope="module")
def wheel(repository):
    """A wheel built from a source distribution, which tests the source distribution too."""
    run_command(sys.executable, "-m", "build", "--no-isolation", cwd=repository)
    return next(repository.glob("dist/*.whl"))


def link_distributions(requirements, site_packages, extras=()):
    """Symlink only the required distributions into `site_packages`, which avoids downloads."""
    for requirement in map(Requirement, requirements):
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            continue
        distribution = metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(distribution.locate_file(name))
        link_distributions(distribution.requires or (), site_packages, requirement.extras)


def install_package(source, directory):
    venv.create(directory, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    link_distributions(
        PYPROJECT["project"]["dependencies"] + PYPROJECT["build-system"]["requires"], site_packages
    )
    pip_command = (sys.executable, "-m", "pip", "--python", directory / "bin" / "python")
    run_command(
        *pip_command, "install", "--no-index", "--no-build-isolation", source, cwd=directory
    )


def get_installed_path(file):
    for directory, package in INSTALL_PATHS.items():
        if file.is_relative_to(directory):
            return package / file.relative_to(directory)
    return None


def test_wheel_contains_exactly_the_source_files(repository, wheel):
    expected = {
        path
        for file in list_source_files(repository)
        if (path := get_installed_path(file)) and not (repository / file).is_symlink()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {Path(name) for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source_kind", ["wheel", "git"])
def test_installed_package_runs_job_with_tool(source_kind, repository, wheel, tmp_path):
    install_package(wheel if source_kind == "wheel" else f"git+{repository.as_uri()}", tmp_path)
    script = Script(turn_count=3)
    packages = [
        name for name in PYPROJECT["tool"]["setuptools"]["packages"] if name != PYTEST_PLUGIN
    ]
    with serve_scripted_model() as base_url:
        python_command = (tmp_path / "bin" / "python", "-I", "-c", JOB_SCRIPT)
        output = run_command(*python_command, script.model, base_url, *packages, cwd=tmp_path)
    assert output.split() == ["ok", "ok", *(TEXT_DELTA * script.text_chunks).split()]
    assert "Usage" in run_command(tmp_path / "bin" / "agentloop", "--help", cwd=tmp_path)
