"""Secrets are not stored with a run or printed."""

import os
import shlex
from pathlib import Path

import pytest

from agentloop.cli.config.secrets import reject_secret, reject_table_secrets
from tests.cli.model_server import MockReply, build_call_reply
from tests.tools.support import STDIO_SERVER


def test_api_key_is_not_stored_and_is_sent_to_one_endpoint(cli, model, monkeypatch, tmp_path):
    monkeypatch.setenv("GATEWAY", "hush-hush")
    model.script = lambda body: build_call_reply("list_files", path=str(len(body["messages"])))
    cli("run Hi --run-id a --store s.db --api-key-env GATEWAY --turns 1", *model.flags, status=1)
    cli("resume a --store s.db --turns 2", status=1)
    cli("resume a --store s.db --turns 3 --base-url", f"{model.url}/other", status=1)
    with_password = model.url.replace("//", "//me:${GATEWAY}@")
    cli("resume a --store s.db --turns 4 --base-url", with_password, status=1)
    assert model.authorization_headers == [
        "Bearer hush-hush",
        "Bearer hush-hush",
        None,
        "Basic bWU6aHVzaC1odXNo",
    ]
    assert not any(b"hush" in file.read_bytes() for file in tmp_path.glob("s.db*"))


@pytest.mark.parametrize(
    "flags",
    [
        "--base-url http://me:hush@{host}/v1",
        "--base-url http://hush@{host}/v1",
        "--base-url http://{host}/v1?api-version=1&key=hush",
        "--api-key-env sk-hush",
        "--api-key-env gsk_hush",
        "--mcp 'server --api-key hush'",
        "--mcp 'env GITHUB_TOKEN=hush server'",
        "--mcp 'server hush-from-the-shell'",
        f"--mcp 'server sk-hush{'a1' * 20}'",
        "--mcp 'server postgresql://me:hush@{host}/db'",
    ],
)
def test_literal_secret_is_rejected_and_not_printed(cli, model, flags, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "hush-from-the-shell")
    flags = flags.format(host=f"127.0.0.1:{model.server_port}")
    invocation = cli(f"run Hi {' '.join(model.flags)} {flags}", status=2)
    assert "variable" in invocation.stderr
    assert "hush" not in invocation.output


@pytest.mark.parametrize("name", ["DB_PASS", "X-Api-Key", "Cookie", "sig", "ssh_passphrase"])
def test_literal_under_secret_name_is_rejected_in_each_syntax(name):
    for text in (f"server --{name} hush", f"http://host/?a=1&{name}=hush"):
        with pytest.raises(ValueError, match="appears to contain a key"):
            reject_secret(text)
    with pytest.raises(ValueError, match=f"has a value for {name}"):
        reject_table_secrets({name: "hush"})


@pytest.mark.parametrize(
    "options",
    ["--auth oauth", "--api-key-file key.txt", "--max-keys 5", "--dsn db://me:${PASSWORD}@host"],
)
def test_option_with_public_value_is_accepted(options):
    assert reject_secret(f"server {options}") == f"server {options}"


def test_key_variables_of_all_agents_do_not_reach_subprocesses(cli, model, monkeypatch):
    names = ["GATEWAY", "LOGNAME", "SPARE"]  # an MCP server inherits LOGNAME by default
    for name in names:
        monkeypatch.setenv(name, f"hush-{name}")  # too short to be redacted, except for LOGNAME
    endpoint = f'model = "openai-chat:fake"\nbase_url = "{model.url}"'
    Path("job.toml").write_text(f"""
        tools = ["shell"]
        allow = ["*"]
        children = ["scout"]
        [[mcp]]
        server = {shlex.join(map(str, STDIO_SERVER))!r}
        env = {{ FORWARDED = "${{SPARE}}" }}
        [agents.scout]
        {endpoint}
        api_key_env = "LOGNAME"
        [[agents.scout.fallbacks]]
        {endpoint}
        api_key_env = "SPARE"
    """)
    calls = [("shell", {"command": "env > variables"}), ("environment", {})]
    model.script = [MockReply(calls=calls), "Done."]
    environment = dict(os.environ)
    cli("run Hi -c job.toml --api-key-env GATEWAY", *model.flags)
    assert "PATH=" in Path("variables").read_text()
    assert "hush" not in Path("variables").read_text()
    assert not [name for name in names if f'"{name}"' in model.last_message]
    assert '"FORWARDED": "hush-SPARE"' in model.last_message
    assert model.authorization_headers == ["Bearer hush-GATEWAY"] * 2
    assert os.environ == environment


def test_key_in_a_file_is_redacted_and_not_overwritten(cli, model, monkeypatch):
    monkeypatch.setenv("GATEWAY", key := "hush-0123456789")
    Path("settings").write_text(f"key={key}\n")

    def build_reply(body):
        if len(body["messages"]) == 1:
            return build_call_reply("read_file", path="settings")
        if len(body["messages"]) == 3:
            return build_call_reply("write_file", path="settings", content=model.last_message[2:])
        return "Done."

    model.script = build_reply
    cli("run Hi --tools write --api-key-env GATEWAY", *model.flags)
    assert "hush" not in str(model.requests)
    assert "Nothing was written" in model.last_message
    assert Path("settings").read_text() == f"key={key}\n"


@pytest.mark.parametrize("command", ["report", "export"])
def test_output_file_is_readable_only_by_its_owner(cli, model, command):
    model.script = ["Done."]
    cli("run Hi --run-id a", *model.flags)
    new_path, existing_path = Path("new/output"), Path("existing")
    existing_path.write_text("old " * 100_000)
    existing_path.chmod(0o664)
    for path in (new_path, existing_path):
        cli(f"{command} a -o {path}")
        assert path.stat().st_mode & 0o777 == 0o600
    assert existing_path.read_text() == new_path.read_text()
