"""The pytest plugin, which installs as the top-level module `pytest_agentloop`.

pytest imports it in every project and before coverage starts, so it loads agentloop only on use.
The imports are inside the fixture: pytest reads every attribute of a plugin module, which would
resolve a module-level `lazy import`.
"""

import os
import re
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import pytest

if TYPE_CHECKING:
    from agentloop import AgentLoop, Provider

_RECORD_FLAG = "--record-transcripts"
_FINALIZERS = pytest.StashKey[dict[Path, Callable[[], None]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("agentloop").addoption(
        _RECORD_FLAG,
        action="store_true",
        help="let the replay fixture call the model and save the run",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption(_RECORD_FLAG) and os.environ.get("CI"):
        raise pytest.UsageError(
            f"{_RECORD_FLAG} is refused where CI is set; record locally and commit."
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Save the recording, or verify that the replay is complete, only if the test passed."""
    yield
    for finalizer in item.stash.get(_FINALIZERS, {}).values():
        finalizer()


@pytest.fixture
def replay(request: pytest.FixtureRequest) -> Callable[..., AgentLoop]:
    """Return a factory for an AgentLoop that replays this test's transcript, or records it."""
    from agentloop.providers import connect
    from agentloop.testing import RecordingLoop, ReplayLoop, Transcript

    finalizers = request.node.stash[_FINALIZERS] = {}

    def make_loop(
        model: str | Callable[[], Provider] | None = None,
        *,
        path: str | Path | None = None,
        real_tools: bool | Sequence[str] = False,
        **options: Any,
    ) -> AgentLoop:
        file = request.path.parent / (path or _get_default_path(request.node))
        if file in finalizers:
            pytest.fail(f"This test already uses {file}; pass a different path= for each loop.")
        if model is not None and request.config.getoption(_RECORD_FLAG):
            recording_loop = RecordingLoop(
                connect(model) if isinstance(model, str) else model(), **options
            )
            finalizers[file] = lambda: recording_loop.transcript.save(file)
            return recording_loop
        if not file.exists():
            pytest.fail(
                f"There is no {file}; pass a model and run pytest {_RECORD_FLAG}.", pytrace=False
            )
        replay_loop = ReplayLoop(Transcript.load(file), real_tools=real_tools, **options)
        finalizers[file] = replay_loop.assert_done
        return replay_loop

    return make_loop


def _get_default_path(item: pytest.Item) -> Path:
    """Return the test's transcript path, which its asyncio and trio runs share."""
    name, _, parameters = item.nodeid.partition("::")[2].removesuffix("]").partition("[")
    parameters = re.sub(r"^(asyncio|trio)(-|$)|-(asyncio|trio)$", "", parameters)
    name = name.replace("::", ".") + (f"-{parameters}" if parameters else "")
    return Path("transcripts", item.path.stem, f"{quote(name, safe='')}.json")
