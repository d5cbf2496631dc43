"""An exported run replays in a test without a model server."""

import re
import subprocess
import sys
from pathlib import Path

import anyio

from agentloop import Budget, NodeInput, NodeSpec
from agentloop.testing import ReplayLoop, Transcript
from agentloop.tools import file_tools
from tests.cli.model_server import build_call_reply


def test_real_model_run_stops_resumes_and_replays(cli, local_model):
    Path("notes.txt").write_text("The launch is on Friday.")
    prompt, model = 'Call read_file with path "notes.txt".', f"llamacpp:{local_model.name}"
    flags = f"-m {model} --base-url {local_model.base_url} --tools read --max-tokens 80"
    cli(f"run --run-id a {flags} --model-calls 1 --expect budget_exhausted", prompt)
    answer = cli("resume a --model-calls 5").stdout
    cli("export a -o a.json")

    async def replay_transcript():
        spec = NodeSpec("main", tools=file_tools("."))
        with ReplayLoop(Transcript.load("a.json")) as loop:
            for call_limit in (1, 5):
                node_input = NodeInput(
                    spec, prompt, run_id="a", budget=Budget(model_calls=call_limit)
                )
                result = await loop.run_node(node_input)
        return result

    result = anyio.run(replay_transcript)
    assert result.unwrap().strip() == answer.strip()
    assert "Friday" in result.receipts[0].result


def test_documented_replay_test_passes_on_the_documented_run(cli, model):
    manual = (Path(__file__).parents[3] / "docs/cli.md").read_text()
    flags = "--tools read --usd 0.05 --run-id tour --price 1,200"
    model.script = [build_call_reply("list_files"), "Nothing yet."]
    cli(f"run 'What does this project do?' {flags}", *model.flags, status=1)
    cli("resume tour --usd 0.20")
    cli("export tour -o tour.json")
    Path("test_tour.py").write_text(re.search("```python\n(.*?)```", manual, re.DOTALL)[1])
    pytest_command = [sys.executable, "-m", "pytest", "-q", "test_tour.py", "-k", "asyncio"]
    process = subprocess.run(pytest_command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
