"""The other agent loops, and the virtual environments in which the drivers run.

Each peer has its own environment because their pins conflict. agentloop has one too, with only its
runtime dependencies: httpcore imports trio if it is installed, and pydantic scans every package.
"""

import subprocess
import sys
import tomllib
import venv

from tests.bench.harness import CACHE_DIRECTORY, PROJECT_ROOT

PEERS = {
    "agno": ["agno==3.3.11", "openai[aiohttp]==3.80.0"],
    "strands": ["strands-agents[openai]==1.72.0", "openai==3.80.0"],
    "openai_agents": ["openai-agents==0.30.0", "openai==3.80.0"],
    "langchain": ["langchain==1.7.2", "langchain-openai==1.8.11", "openai==3.80.0"],
    "pydantic_ai": ["pydantic-ai-slim[openai]==2.85.0", "openai==3.80.0"],
}


def prepare_interpreter(driver):
    """Return the path of the interpreter for `driver`, creating its environment on first use."""
    name = driver.partition(":")[0]
    if name in PEERS:
        return _prepare_environment(name, PEERS[name], cache_key=" ".join(PEERS[name]))
    # agentloop itself is imported from the checkout. The baselines also run here, and need orjson.
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    aiohttp_extra = project["optional-dependencies"]["aiohttp"]
    requirements = [*project["dependencies"], *aiohttp_extra, "orjson"]
    constraints_path = PROJECT_ROOT / "tests" / "constraints.txt"
    cache_key = " ".join(requirements) + constraints_path.read_text()
    return _prepare_environment("ours", [*requirements, "-c", constraints_path], cache_key)


def _prepare_environment(name, pip_arguments, cache_key):
    directory = CACHE_DIRECTORY / name
    interpreter, cache_key_path = directory / "bin" / "python", directory / "installed.txt"
    if not cache_key_path.exists() or cache_key_path.read_text() != cache_key:
        print(f"Installing into {directory}", file=sys.stderr)
        venv.create(directory, clear=True, symlinks=True, with_pip=True)
        pip_command = [interpreter, "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip_command, *pip_arguments], check=True)
        cache_key_path.write_text(cache_key)
    return interpreter
