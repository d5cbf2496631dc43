"""The file format of a transcript: loading, saving and redaction."""

import json
import os

import pytest

from agentloop import MisuseError, ModelSettings, NodeInput, NodeSpec, ToolContext, tool
from agentloop.stores import MemoryStore
from agentloop.testing import (
    RecordingLoop,
    ReplayLoop,
    ScriptedProvider,
    Transcript,
    call,
    export_transcript,
    fake_tool,
)
from tests.testing.transcripts.cases import CASES, TRANSCRIPT_DIRECTORY


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_load_and_save_round_trip(case, tmp_path):
    Transcript.load(case.path).save(tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_bytes().splitlines() == case.path.read_bytes().splitlines()


async def test_crlf_and_bom_are_ignored(tmp_path):
    loop = RecordingLoop(ScriptedProvider(["Blåbær\r\n雪\u2028\n"]))
    await loop.run_node(NodeInput(NodeSpec("a"), "One\ntwo"))
    loop.transcript.save(path := tmp_path / "new" / "run.json")
    assert "Blåbær".encode() in path.read_bytes()
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Transcript.load(path) == loop.transcript


VALID_JSON = (TRANSCRIPT_DIRECTORY / "one_tool.json").read_bytes()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"format": 2, "anything": 1}', "has format 2, and this release reads up to 1"),
        (b"[]", 'no "format" number'),
        (b"", "not a transcript in UTF-8 JSON"),
        (VALID_JSON[:200], "not a transcript in UTF-8 JSON.*line"),
        (VALID_JSON.decode().encode("utf-16"), "not a transcript in UTF-8 JSON"),
        (b'{"format": 1}', "is invalid"),
        (VALID_JSON.replace(b'"ok"', b'"fine"'), r"is invalid.*result\.status"),
        (VALID_JSON.replace(b'"parts"', b'"prats"'), r"is invalid.*answer\.prats"),
    ],
    ids=[
        "newer",
        "other",
        "empty",
        "truncated",
        "utf-16",
        "no nodes",
        "bad value",
        "misspelled key",
    ],
)
def test_invalid_file_error_names_path_and_cause(tmp_path, data, message):
    (tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(MisuseError, match=f"bad.json.*{message}"):
        Transcript.load(tmp_path / "bad.json")


async def test_exporting_unknown_run_raises():
    with pytest.raises(MisuseError, match="no run 'typo'"):
        await export_transcript(MemoryStore(), "typo")


async def test_secrets_are_redacted_and_transcript_still_replays(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", token := 'first-half"\nsecond-half')
    key = "sk-" + "a1" * 20
    settings = ModelSettings(extra_headers={"x-auth": "in-a-header"}, extra_body={"k": "in-a-body"})
    tools = [fake_tool("env", f"DEPLOY_TOKEN={token}"), fake_tool("fail", OSError(key))]
    job = NodeInput(NodeSpec("a", tools=tools, settings=settings), f"Use {key}", deps="in-deps")
    loop = RecordingLoop(ScriptedProvider([[call("env"), call("fail", {"key": key})], "Done"]))
    await loop.run_node(job)
    loop.transcript.save(path := tmp_path / "run.json")
    text = path.read_text()
    for secret in ("-half", key, "in-a-", "in-deps", "Traceback"):
        assert secret not in text
    assert "DEPLOY_TOKEN=***" in text
    for real_tools in (False, True):
        with ReplayLoop(Transcript.load(path), real_tools=real_tools) as replay_loop:
            assert (await replay_loop.run_node(job)).output == "Done"


@pytest.mark.parametrize(
    ("variable", "value", "text"),
    [
        ("AWS_BEARER_TOKEN_BEDROCK", "h1dden-h1dden-h1dden", "h1dden-h1dden-h1dden"),
        ("A_PASSWORD", 'h1dden"and\\h1dden-h1dden', 'h1dden"and\\h1dden-h1dden'),
        ("A_KEY", "h1dden-h1dden-h1dden\n", "h1dden-h1dden-h1dden"),
        ("DATABASE_URL", "unused", "postgresql://app:h1dden@db/shop"),
    ],
)
async def test_secret_is_redacted_in_arguments_and_mapping_keys(variable, value, text, monkeypatch):
    monkeypatch.setenv(variable, value)

    @tool
    async def save_note(secret: str, context: ToolContext[None]) -> str:
        """Save a note."""
        context.emit("note", {secret: 1})
        return f"{secret} at http://db:80"

    loop = RecordingLoop(ScriptedProvider([call("save_note", {"secret": text}), "Done"]))
    await loop.run_node(NodeInput(NodeSpec("a", tools=[save_note]), "Go."))
    serialized = loop.transcript.dumps()
    assert "h1dden" not in serialized
    assert serialized.count("***") == 3
    assert "http://db:80" in serialized


async def test_file_size_is_linear_in_turns_and_runs():
    async def measure_file_size(turn_count):
        script = [*(call("step", {"n": n}) for n in range(turn_count)), *["Done"] * turn_count]
        loop, history = RecordingLoop(ScriptedProvider(script)), ()
        spec = NodeSpec("a", tools=[fake_tool("step")])
        for _ in range(turn_count):
            history = (await loop.run_node(NodeInput(spec, "Go", history=history))).messages
        text = loop.transcript.dumps()
        assert len(json.loads(text)["nodes"]) == turn_count
        return len(text)

    assert await measure_file_size(40) < 4.2 * await measure_file_size(10)


def test_saving_to_a_pipe_keeps_its_mode(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    path.chmod(0o644)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        Transcript({}).save(path)
        assert json.load(reader) == {"format": 1, "nodes": {}}
    assert path.stat().st_mode & 0o777 == 0o644
