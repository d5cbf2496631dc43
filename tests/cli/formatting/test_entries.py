"""How `show` and the report describe adapted requests, blocks, omitted media and artifacts."""

import anyio

from agentloop import Budget, Media, NodeSpec, ToolContext, tool
from agentloop.cli.report.steps import Timeline
from agentloop.cli.storage import StoreLocation
from agentloop.cli.terminal.run_history import print_stored_run
from agentloop.testing import Fault, ScriptedProvider, call, fake_tool
from tests.cli.sample_runs import record_journal, run_in_virtual_time
from tests.tools.support import PNG


def show_run(capsys, script, tools=(), budget=None):
    """Return the output of `show`, and the report's steps."""
    spec = NodeSpec("main", tools=tools)
    entries = run_in_virtual_time(record_journal, ScriptedProvider(script), spec, "Go.", budget)
    capsys.readouterr()
    print_stored_run(entries, StoreLocation(None), as_json=False)
    return capsys.readouterr().out, Timeline(entries).steps


def test_adapted_request_is_not_shown_as_a_failure(capsys):
    script = [Fault("request_adapted", "Unknown field: seed", 400), "<think>Hm.</think>Yes."]
    output, steps = show_run(capsys, script)
    assert "· scripted:model: Unknown field: seed\n· adapted: " in output
    assert "\nYes.\n" in output
    assert "Hm." not in output
    assert {step.severity for step in steps} == {"info", "success"}
    assert ("Reasoning", "Hm.") in steps[-2].blocks


def test_blocked_run_has_no_resume_command(capsys):
    output, _ = show_run(capsys, [Fault("refused", "Policy violation", 403)])
    assert "✗ refused" in output
    assert "agentloop resume" not in output


def test_compaction_counts_the_omitted_media(capsys):
    camera = fake_tool("camera", [Media.from_bytes(PNG, "image/png")] * 4)
    script = [call("camera"), Fault("request_too_large", "Too large", 413), "Done."]
    output, _ = show_run(capsys, script, [camera])
    assert "2 media items omitted" in output


def test_report_has_the_artifacts_of_an_unfinished_call(capsys):
    @tool(read_only=True)
    async def crawl(context: ToolContext[None]) -> None:
        """Crawl."""
        context.emit("page", "first page")
        await anyio.sleep_forever()

    _, steps = show_run(capsys, [call("crawl")], [crawl], Budget(seconds=5))
    assert [block for step in steps for block in step.blocks if "Artifact" in block[0]] == [
        ("Artifact page", "first page")
    ]
