"""A replay ignores the text that agentloop writes, and compares the text that the user writes."""

from dataclasses import replace

import pytest

from agentloop import Compacted, NodeInput, NodeSpec, ToolError
from agentloop.testing import (
    RecordingLoop,
    ReplayLoop,
    Reply,
    ScriptedProvider,
    ScriptError,
    Transcript,
    call,
    fake_tool,
)
from agentloop.tools import fetch_tool
from tests.testing.transcripts.replay.builtin_tools_run import (
    TRANSCRIPT_PATH,
    create_first_job,
    create_spec,
    deny_publish,
    run_chat,
)

EXPECTED_STATUSES = [
    *("ok", "ok", "ok", "ok", "error", "invalid", "invalid"),
    *("ok", "ok", "error", "ok", "error", "denied", "error"),
]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param  # the file tools and the shell need the real clock


async def replay_edited_release_run(edit_step, root, real_tools):
    """Omit the second run, whose history digest covers the unedited text."""
    nodes = Transcript.load(TRANSCRIPT_PATH).nodes
    transcript = Transcript({key: list(map(edit_step, nodes[key])) for key in ("1", "1/14")})
    job = create_first_job(create_spec(root))
    return await replay_run(transcript, job, policy=deny_publish, real_tools=real_tools)


async def record_run(script, job):
    loop = RecordingLoop(ScriptedProvider(script))
    await loop.run_node(job)
    return loop.transcript


async def replay_run(transcript, job, **options):
    with ReplayLoop(transcript, **options) as loop:
        return await loop.run_node(job)


def create_job(*tools, **spec_options):
    return NodeInput(NodeSpec("agent", tools=tools, **spec_options), "Go.")


@pytest.mark.parametrize("real_tools", [False, True])
async def test_release_transcript_replays(tmp_path, real_tools):
    transcript = Transcript.load(TRANSCRIPT_PATH)
    with ReplayLoop(transcript, policy=deny_publish, real_tools=real_tools) as loop:
        first, second = await run_chat(loop, create_spec(tmp_path))
    assert [receipt.status for receipt in first.receipts] == EXPECTED_STATUSES
    assert (first.output, second.output) == ("Done.", "You are welcome.")
    assert (tmp_path / "src/a.txt").exists() == real_tools


@pytest.mark.parametrize("real_tools", [False, True])
async def test_reworded_descriptions_notices_and_errors_are_ignored(tmp_path, real_tools):
    def reword_schema(schema):
        if schema.name in ("publish", "reviewer", "lookup"):
            return schema
        return replace(schema, description="Other text.", parameters={"type": "object"})

    def reword_step(step):
        if step.type == "offer":
            return replace(step, tools=tuple(map(reword_schema, step.tools)))
        is_ignored = step.type == "result" and (step.status != "ok" or step.tool == "read_result")
        if is_ignored or step.type in ("notice", "correction"):
            return replace(step, text="Other text.")
        return step

    result = await replay_edited_release_run(reword_step, tmp_path, real_tools)
    assert [receipt.status for receipt in result.receipts] == EXPECTED_STATUSES


@pytest.mark.parametrize(
    ("step_type", "selector", "changes"),
    [
        ("result", {"status": "invalid"}, {"status": "denied"}),
        ("result", {"status": "error", "tool": "shell"}, {"status": "unknown"}),
        ("result", {"status": "ok", "tool": "read_file"}, {"text": "Other content."}),
        ("result", {"tool": "lookup"}, {"text": "Other content."}),
        ("notice", {}, {"type": "correction"}),
        ("correction", {}, {"type": "steering"}),
    ],
)
async def test_changed_status_type_or_successful_result_fails(
    tmp_path, step_type, selector, changes
):
    def edit_step(step):
        is_selected = step.type == step_type and all(
            getattr(step, name) == value for name, value in selector.items()
        )
        return replace(step, **changes) if is_selected else step

    with pytest.raises(ScriptError, match="differs from the transcript"):
        await replay_edited_release_run(edit_step, tmp_path, real_tools=True)


@pytest.mark.parametrize("tool_name", ["publish", "reviewer"])
async def test_changed_description_of_user_tool_or_delegation_fails(tmp_path, tool_name):
    def edit_step(step):
        if step.type != "offer":
            return step
        tools = [replace(t, description="Other.") if t.name == tool_name else t for t in step.tools]
        return replace(step, tools=tuple(tools))

    with pytest.raises(ScriptError, match="Other"):
        await replay_edited_release_run(edit_step, tmp_path, real_tools=False)


def test_fetch_tool_is_builtin():
    assert fetch_tool().builtin


@pytest.mark.parametrize("unknown", [False, True])
async def test_changed_error_of_user_tool_fails(unknown):
    def create_failing_job(message):
        return create_job(fake_tool("send", ToolError(message, unknown=unknown)))

    transcript = await record_run([call("send"), "Done."], create_failing_job("Old."))
    with pytest.raises(ScriptError, match="New"):
        await replay_run(transcript, create_failing_job("New."), real_tools=True)


@pytest.mark.parametrize(("read_only", "status"), [(True, "timeout"), (False, "unknown")])
async def test_timeout_text_of_real_tool_is_ignored(read_only, status):
    def create_slow_job(timeout):
        return create_job(fake_tool("slow", delay=60, timeout=timeout, read_only=read_only))

    transcript = await record_run([call("slow"), "Done."], create_slow_job(0.01))
    result = await replay_run(transcript, create_slow_job(0.02), real_tools=True)
    assert result.receipts[0].status == status


async def test_typed_output_request_is_ignored_but_instructions_and_schema_are_compared():
    job = create_job(instructions="Count.", output=int)
    transcript = await record_run(["3"], job)
    [setup] = [step for step in transcript.nodes["1"] if step.type == "setup"]
    setup.instructions = f"Count.\n\nOther text:\n{setup.instructions.splitlines()[-1]}"
    assert (await replay_run(transcript, job)).output == 3
    for instructions, output in [("Add.", int), ("Count.", float)]:
        with pytest.raises(ScriptError, match="Request 1 of node 1 differs"):
            await replay_run(transcript, create_job(instructions=instructions, output=output))


async def test_reworded_text_in_history_is_ignored():
    async def run_two_turns(loop, message, history_end=None):
        def validate_answer(answer):
            if answer == "Bad":
                raise ValueError(message)

        job = create_job(
            fake_tool("read", ToolError(message), builtin=True), validator=validate_answer
        )
        history = (await loop.run_node(job)).messages[:history_end]
        return await loop.run_node(replace(job, history=history))

    recorder = RecordingLoop(ScriptedProvider([call("read"), "Bad", "Good", "Again"]))
    await run_two_turns(recorder, "old text")
    with ReplayLoop(recorder.transcript, real_tools=True) as loop:
        assert (await run_two_turns(loop, "new text")).output == "Again"
    with pytest.raises(ScriptError, match="history"):
        await run_two_turns(ReplayLoop(recorder.transcript, real_tools=True), "new text", -1)


async def test_longer_builtin_description_does_not_change_estimates_or_compactions():
    page = fake_tool("page", "Some words here. " * 100, builtin=True)
    turns = [Reply(calls=[call("page", {"n": n})], usage=None) for n in range(8)]
    recorded_events, replayed_events = [], []
    provider = ScriptedProvider([*turns, "Done."], context_window=3000)
    recorder = RecordingLoop(provider, on_event=recorded_events.append)
    recorded = await recorder.run_node(create_job(page))

    job = create_job(replace(page, description="A much longer description. " * 100))
    replayed = await replay_run(recorder.transcript, job, on_event=replayed_events.append)
    recorded_sizes, replayed_sizes = (
        [(event.before, event.after) for event in events if isinstance(event, Compacted)]
        for events in (recorded_events, replayed_events)
    )
    assert recorded_sizes and replayed_sizes == recorded_sizes
    assert replayed.usage == recorded.usage
