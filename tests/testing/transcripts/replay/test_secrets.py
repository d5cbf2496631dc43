"""A replay ignores how a secret was redacted, and nothing else."""

import pytest

from agentloop import NodeInput, NodeSpec, ToolError
from agentloop.testing import (
    RecordingLoop,
    ReplayLoop,
    ScriptedProvider,
    Transcript,
    call,
    fake_tool,
)
from tests.testing.transcripts.replay.support import get_mismatch_message

SECRET = "zq8-Kd72-Lm41-Xw90"


class KeyedProvider(ScriptedProvider):
    def get_secrets(self):
        return [SECRET]


def create_job(result, **options):
    return NodeInput(NodeSpec("a", tools=[fake_tool("show", result)], **options), "Go.")


async def run_conversation(loop, job):
    """The second run's history, which a transcript stores as a digest, has the tool's result."""
    first = await loop.run_node(job)
    return await loop.run_node(NodeInput(job.spec, "Again.", history=first.messages))


@pytest.mark.parametrize("real_tools", [False, True])
@pytest.mark.parametrize(
    ("variable", "actual", "recorded"),
    [
        ("DEPLOY_TOKEN", f"a {SECRET}\nb", "a ***\nb"),
        ("CACHE_KEY", f"a {SECRET}", "a ***"),
        ("DATABASE_URL", f"db://me:{SECRET}@host", "db://me:***@host"),
        ("OTHER", ToolError("db://me:pw@host"), ToolError("db://me:***@host")),
        ("OTHER", ToolError("http://host/?appid=abc"), ToolError("http://host/?appid=XYZ")),
    ],
)
async def test_transcript_without_markers_replays(
    tmp_path, monkeypatch, variable, actual, recorded, real_tools
):
    # The kernel would redact an error's URL, so record a placeholder and replace it in the file.
    is_error = isinstance(recorded, ToolError)
    recorder = RecordingLoop(ScriptedProvider([call("show"), "Done.", "Done again."]))
    if is_error:
        await recorder.run_node(create_job(ToolError("PLACEHOLDER")))
    else:
        await run_conversation(recorder, create_job(recorded))
    path = tmp_path / "run.json"
    path.write_text(recorder.transcript.dumps().replace("PLACEHOLDER", str(recorded)))
    monkeypatch.setenv(variable, actual if variable == "DATABASE_URL" else SECRET)
    with ReplayLoop(Transcript.load(path), real_tools=real_tools) as loop:
        job = create_job(actual)
        result = await (loop.run_node(job) if is_error else run_conversation(loop, job))
    assert result.output == ("Done." if is_error else "Done again.")


async def test_provider_key_is_redacted_and_real_tools_replay_without_it(record):
    job = create_job(f"keys {SECRET} and {SECRET}.")
    result, transcript = await record(
        KeyedProvider([call("show"), "Done."]), lambda loop: loop.run_node(job)
    )
    assert result.receipts[0].result == "keys [REDACTED:api_key] and [REDACTED:api_key]."
    assert SECRET not in transcript.dumps()
    with ReplayLoop(transcript, real_tools=True) as loop:
        assert (await loop.run_node(job)).output == "Done."
    for text in (f"keys {SECRET} or {SECRET}.", f"keys {SECRET} and two words."):
        assert text in await get_mismatch_message(transcript, create_job(text), real_tools=True)


async def test_key_of_a_provider_in_the_spec_is_redacted_in_a_replay(record):
    job = create_job(SECRET, model=KeyedProvider([call("show"), "Done."]))
    _, transcript = await record(ScriptedProvider([]), lambda loop: loop.run_node(job))
    with ReplayLoop(transcript, real_tools=True) as loop:
        assert (await loop.run_node(job)).receipts[0].result == "[REDACTED:api_key]"


async def test_asterisks_are_not_a_wildcard(record):
    provider = ScriptedProvider([call("show"), "Done."])
    _, transcript = await record(provider, lambda loop: loop.run_node(create_job("a *** b")))
    message = await get_mismatch_message(transcript, create_job("a c b"), real_tools=True)
    assert "a c b" in message


async def test_marker_in_arguments_is_replayed_unchanged(record, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", SECRET)
    arguments = {"text": "[REDACTED:DEPLOY_TOKEN]"}
    provider = ScriptedProvider([call("show", arguments), "Done."])
    _, transcript = await record(provider, lambda loop: loop.run_node(create_job("ok")))
    with ReplayLoop(transcript, real_tools=True) as loop:
        await loop.run_node(job := create_job("ok"))
    assert job.spec.tools[0].function.calls == [arguments]
