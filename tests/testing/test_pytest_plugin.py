"""The `replay` fixture, tested in a temporary project."""

import os
import subprocess
import sys

import pytest

from agentloop import NodeInput, NodeSpec
from agentloop.testing import RecordingLoop, ScriptedProvider

TEST_MODULE = """
import os
import pytest
from agentloop import NodeInput, NodeSpec
from agentloop.testing import ScriptedProvider

def create_provider():
    return ScriptedProvider([os.environ["ANSWER"]])

@pytest.mark.anyio
@pytest.mark.parametrize("city", ["Oslo/1"])
async def test_forecast(replay, city):
    loop = replay(create_provider)
    if prompt := os.environ.get("PROMPT", city):
        assert (await loop.run_node(NodeInput(NodeSpec("a"), prompt))).output == "Sunny"
"""


@pytest.fixture
def run_pytest(tmp_path):
    (tmp_path / "test_agent.py").write_text(TEST_MODULE)

    def run_pytest(*arguments, **environment):
        process = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-p", "anyio", "-p", "agentloop", *arguments],
            cwd=tmp_path,
            env={"PATH": os.defpath, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **environment},
            capture_output=True,
            text=True,
            timeout=120,
        )
        return process.returncode, process.stdout + process.stderr

    return run_pytest


def test_fixture_records_only_with_flag_and_then_replays(run_pytest, tmp_path):
    directory = tmp_path / "transcripts"
    exit_code, output = run_pytest(ANSWER="Sunny")
    assert exit_code == 1 and "run pytest --record-transcripts" in output
    exit_code, output = run_pytest("--record-transcripts", ANSWER="Sunny", CI="true")
    assert exit_code == 4 and "refused where CI is set" in output
    assert not directory.exists()

    assert run_pytest("--record-transcripts", ANSWER="Sunny")[0] == 0
    [file] = (directory / "test_agent").iterdir()
    assert file.name == "test_forecast-Oslo%2F1.json"
    assert run_pytest("--record-transcripts", ANSWER="Rain")[0] == 1
    assert "Rain" not in file.read_text()

    exit_code, output = run_pytest(CI="true")  # without ANSWER, creating the provider would raise
    assert exit_code == 0 and "2 passed" in output
    exit_code, output = run_pytest(PROMPT="Rome")
    assert exit_code == 1 and "2 failed" in output and '"prompt": "Rome"' in output
    exit_code, output = run_pytest(PROMPT="")
    assert exit_code == 1 and "2 failed" in output and "never started" in output


@pytest.mark.parametrize(
    ("imported", "absent"), [("pytest_agentloop", "agentloop"), ("agentloop.testing", "pytest")]
)
def test_plugin_and_package_do_not_import_each_other(imported, absent):
    code = f"import sys, {imported}; sys.exit({absent!r} in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_two_loops_in_one_test_cannot_share_a_file(replay, tmp_path):
    job = NodeInput(NodeSpec("a"), "Weather?")
    recorder = RecordingLoop(ScriptedProvider(["Sunny"]))
    await recorder.run_node(job)
    recorder.transcript.save(path := tmp_path / "run.json")
    assert (await replay(path=path).run_node(job)).output == "Sunny"
    with pytest.raises(pytest.fail.Exception, match="already uses"):
        replay(path=path)
    with pytest.raises(pytest.fail.Exception, match=r"test_two_loops_in_one_test.*json"):
        replay()
