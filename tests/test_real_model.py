"""End-to-end jobs on a real model. It is very small, so the tests assert structure, not wording."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from agentloop import AgentLoop, ModelSettings, NodeInput, NodeSpec, TextDelta, tool
from agentloop.providers import connect
from tests.bench.harness import serve_scripted_model
from tests.bench.spec import Script

PROJECT_ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("vendor", "anyio_backend"),
    [("llamacpp", "asyncio"), ("llamacpp", "trio"), ("openai", "asyncio"), ("anthropic", "trio")],
)
async def test_job_output_uses_tool_result(local_model, vendor, anyio_backend):
    requested_files, events = [], []

    @tool(read_only=True)
    def read_file(filename: str) -> str:
        """Read a file."""
        requested_files.append(filename)
        return "The meeting is in Lisbon on Tuesday."

    spec = NodeSpec("reader", tools=[read_file], settings=ModelSettings(max_tokens=80))
    url = local_model.base_url.removesuffix("/v1" if vendor == "anthropic" else "")
    async with connect(f"{vendor}:{local_model.name}", base_url=url) as provider:
        loop = AgentLoop(provider, on_event=events.append)
        result = await loop.run_node(NodeInput(spec, 'Read the file "meeting.txt".'))

    assert result.termination.kind == "completed", result.termination
    assert requested_files == ["meeting.txt"]
    assert [(receipt.tool, receipt.status) for receipt in result.receipts] == [("read_file", "ok")]
    assert "Lisbon" in result.output
    assert "".join(e.text for e in events if isinstance(e, TextDelta)).endswith(result.output)
    assert result.usage.tool_calls == 1
    assert result.usage.total_tokens > result.usage.estimated_tokens
    assert result.usage.cache_read_tokens > 0


def invoke_make_run(*settings, **environment):
    """Invoke `make run` in the tests' virtual environment, without reinstalling it."""
    venv_arguments = (f"BIN={Path(sys.executable).parent}", "--old-file=.venv/.for-run")
    return subprocess.run(
        ["make", "run", *venv_arguments, *settings],
        cwd=PROJECT_ROOT,
        env={"PATH": os.environ["PATH"], **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.usefixtures("local_model")  # only to ensure that the model is installed
def test_make_run_serves_local_model_and_ignores_environment_variables():
    process = invoke_make_run(MODEL="stale:value", BASE_URL="stale value", PROMPT="stale value")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "stale value" not in process.stdout
    assert "read_file {'filename': 'meeting.txt'}: ok" in process.stdout
    assert "Lisbon" in process.stdout
    assert "termination  completed" in process.stdout


def test_make_run_passes_prompt_verbatim_to_custom_model():
    prompt = """It's "$5" or $$6, $(error make), `echo shell` & $HOME; #1 \\ 100% é\nnext line"""
    with serve_scripted_model() as url:
        model = f"openai-chat:{Script(turn_count=1).model}"
        process = invoke_make_run(f"MODEL={model}", f"BASE_URL={url}", f"PROMPT={prompt}")
    assert process.returncode == 0, process.stdout + process.stderr
    assert f"{model} is asked: {prompt}\n" in process.stdout


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("MODEL=gpt-5", '"vendor:model"'),
        ("MODEL=anthropic:claude-sonnet-4-5", "ANTHROPIC_API_KEY"),
        ("BASE_URL=http://127.0.0.1/v1", "Name the model"),
    ],
)
def test_make_run_explains_invalid_setting(setting, expected_message):
    process = invoke_make_run(setting)
    assert process.returncode != 0
    assert expected_message in process.stderr
    assert "Traceback" not in process.stderr
