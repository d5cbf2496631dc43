"""A redaction marker is never written where a secret belongs."""

from dataclasses import replace

import pytest

from agentloop import AgentLoop, NodeInput, NodeSpec, ToolError
from agentloop.testing import ScriptedProvider, call
from tests.tools.support import call_tool

SECRET, MARKER = "zq8-Kd72-Lm41-Xw90", "[REDACTED:DEPLOY_TOKEN]"


@pytest.fixture(autouse=True)
def set_secret(monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", SECRET)


async def test_model_recovers_by_editing_around_the_secret(files, root):
    (root / "app.ini").write_text(f"token = {SECRET}\nport = 80\n")
    edit = {"path": "app.ini", "old": "port = 80", "new": "port = 443"}
    script = [
        call("read_file", {"path": "app.ini"}),
        call("write_file", {"path": "app.ini", "content": f"token = {MARKER}\nport = 443\n"}),
        call("edit_file", edit | {"old": f"{MARKER}\nport = 80"}),
        call("edit_file", edit),
        "Done.",
    ]
    spec = NodeSpec("editor", tools=list(vars(files).values()))
    result = await AgentLoop(ScriptedProvider(script)).run_node(NodeInput(spec, "Edit."))
    assert [receipt.status for receipt in result.receipts] == ["ok", "error", "error", "ok"]
    assert all(MARKER in receipt.result for receipt in result.receipts[:3])
    assert all("Use edit_file on the text" in receipt.result for receipt in result.receipts[1:3])
    assert (root / "app.ini").read_text() == f"token = {SECRET}\nport = 443\n"


@pytest.mark.parametrize(
    ("old_text", "content"),
    [
        (f"token={SECRET}\r\n", f'{{"token": "{MARKER}"}}'),
        (f"# see {MARKER}\ntoken={SECRET}\n", f"renamed: {MARKER}\n"),
        (f"token={MARKER}\ntoken={SECRET}\n", f"token={MARKER}\n" * 2),
        ("key=a-provider-key-1\n", "KEY: [REDACTED:api_key]\n"),
        ("# [REDACTED:api_key]\nkey=a-provider-key-1\n", "  key=[REDACTED:api_key]\n"),
        ("key='of-an-unset-variable'\n", "key='[REDACTED:UNSET_KEY]'\n"),
        ("db://me:short@host\n", "db://me:[REDACTED:credential]@other\n"),
    ],
)
async def test_marker_does_not_replace_a_value(files, root, old_text, content):
    (root / "a.txt").write_bytes(old_text.encode())
    with pytest.raises(ToolError, match=r"Nothing was written.*marker \[REDACTED:"):
        await call_tool(files.write_file, path="a.txt", content=content)
    assert (root / "a.txt").read_bytes() == old_text.encode()


async def test_marker_is_not_copied_in_place_of_the_secret(files, root):
    with pytest.raises(ToolError, match="Nothing was written"):
        await call_tool(files.write_file, path="new/copy.ini", content=f"token = {MARKER}")
    with pytest.raises(ToolError, match="Nothing was written"):
        await call_tool(files.edit_file, path="a.txt", old="two", new=MARKER)
    assert [path.name for path in root.iterdir()] == ["a.txt"]
    assert (root / "a.txt").read_text() == "one\ntwo\nthree\n"


async def test_literal_markers_stay_editable(files, root):
    (root / "a.txt").write_text(f"Logs show {MARKER} here.\ntoken={SECRET}\n")
    await call_tool(files.edit_file, path="a.txt", old=f"{MARKER} here", new=f"{MARKER} there")
    assert (root / "a.txt").read_text() == f"Logs show {MARKER} there.\ntoken={SECRET}\n"

    (root / "a.txt").write_text(f"Logs show {MARKER} and [REDACTED:api_key].\n")
    content = f"Logs show [REDACTED:api_key].\nAlso {MARKER},\n{MARKER} or [REDACTED:NAME].\n"
    await call_tool(files.write_file, path="a.txt", content=content)
    await call_tool(files.write_file, path="b.txt", content="The form is [REDACTED:NAME].")
    assert (root / "a.txt").read_text() == content
    assert (root / "b.txt").read_text() == "The form is [REDACTED:NAME]."


async def test_tool_that_opts_out_returns_the_real_value(files, root):
    (root / "a.txt").write_text(SECRET)
    spec = NodeSpec("reader", tools=[replace(files.read_file, redact=False)])
    provider = ScriptedProvider([call("read_file", {"path": "a.txt", "column": 5}), "Done."])
    result = await AgentLoop(provider).run_node(NodeInput(spec, "Read."))
    assert result.receipts[0].result == f"1\t{SECRET}"
