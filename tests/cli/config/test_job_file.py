import json
from pathlib import Path

import pytest

from agentloop.cli.config.layers import merge_layers, read_job_file
from tests.cli.model_server import build_call_reply

JOB_FILE = '''\
name = "lead"
model = "openai-chat:large"
base_url = "URL"
prompt = "Résumé du café"
instructions = """
Soyez bref.
Déléguez."""
root = "données"
children = ["reader"]

[budget]
tokens = 90_000
turns = "none"

[session]
name = "équipe"
model_calls = 50

[agents.reader]
description = "Lit les fichiers."
model = "openai-chat:small"
base_url = "URL"
tools = ["read"]
budget = { tool_calls = 3 }
'''


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_job_file_defines_an_agent_tree(cli, model, encoding, newline):
    Path("jobs/données").mkdir(parents=True)
    Path("jobs/données/menu").write_text("crème", "utf-8")
    Path("jobs/job.toml").write_text(JOB_FILE.replace("URL", model.url), encoding, newline=newline)
    model.script = [
        build_call_reply("reader", task="Lis"),
        build_call_reply("read_file", path="menu"),
        "Lu.",
        "Fini.",
    ]

    invocation = cli("run -c jobs/job.toml")

    assert [request["model"] for request in model.requests] == ["large", "small", "small", "large"]
    contents = [message["content"] for message in model.requests[0]["messages"]]
    assert contents == ["Soyez bref.\nDéléguez.", "Résumé du café"]
    assert "Lit les fichiers." in str(model.requests[0]["tools"])
    assert "crème" in model.requests[2]["messages"][-1]["content"]
    assert "→ reader: Lis" in invocation.stderr
    assert "tokens: 440/90000" in invocation.stderr
    assert "session équipe: 4 of 50 model_calls" in invocation.stderr


def test_flags_override_the_job_file_and_resume_does_not_read_it(cli, model):
    Path("job.toml").write_text(JOB_FILE.replace("URL", model.url).replace('"données"', '"."'))
    model.script = [build_call_reply("reader", task="Lis"), "Lu.", "Fini."]
    cli("run Other -c job.toml --run-id a --tokens 5", status=1)
    Path("job.toml").unlink()
    result = json.loads(cli("resume a --tokens none --json").stdout)
    assert [child["output"] for child in result["children"]] == ["Lu."]
    assert model.requests[0]["messages"][-1]["content"] == "Other"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle = 'x'", "modle is not a setting. The closest match is model."),
        ("[budget]\ntoken = 5", "budget.token is not a setting. The closest match is tokens."),
        ("tokens = 5", "tokens is not a setting here. It belongs in a budget table."),
        ("[budget]\ntools = []", "budget.tools is not a setting here. Top-level keys must precede"),
        ("[session]\nname = 's'\nturns = 5", "session.turns is not a setting here."),
        ("[budget]\nusd = -1", 'budget.usd must be a number above 0, or "none", not -1.'),
        ("[budget]\ntokens = true", "budget.tokens must be an integer above 0"),
        ("[budget]\ntokens = '5'", "budget.tokens must be an integer above 0"),
        ("[budget]\nseconds = inf", "budget.seconds must be a number above 0"),
        ("budget.calls_per_tool = { a = 0 }", "budget.calls_per_tool.a must be an integer"),
        ("budget = 5", "budget must be a table."),
        ("tools = ['reed']", "tools.0 must be 'read', 'write', 'shell' or 'fetch', not 'reed'."),
        ("mcp = [{ server = 'x', env = { API_KEY = 'k' } }]", "has a value for API_KEY"),
        ("tools = 'read'", "tools must be a list."),
        ("[agents.a.budget]\nturns = -2", "agents.a.budget.turns must be an integer above 0"),
        (
            "[agents.budget]\ntool = []",
            "agents.budget.tool is not a setting. The closest match is tools.",
        ),
        ("[agents.a]\nbase_url = 'x'", "agents.a has base_url, so it needs a model too."),
        ("[agents.a]", "agents.a is never used"),
        ("children = ['b']", "children: there is no [agents.b]."),
        ("children = ['a']\n[agents.a]\nchildren = ['a']", "children form a cycle: a, a."),
        ("[[mcp]]\nserver = 'x'\nenv = { API_KEY = 'k' }", "mcp.0.env has a value for API_KEY"),
        ("[[mcp]]\nsever = 'x'", "mcp.0.sever is not a setting. The closest match is server."),
        ("price = { input = 1 }", "price.output is missing."),
        ("model = 'a'\nmodel = 'b'\n", "line 2"),
        ("name =\xc2\xa0'a'", "no-break space"),
        ("prompt = 'caf\xe9'", "Save it as UTF-8."),
        pytest.param("#" * (1 << 21), "over 1 MiB", id="huge"),
    ],
)
def test_invalid_job_file_error_names_the_problem(cli, model, text, message):
    Path("job.toml").write_text(text, "latin-1")
    invocation = cli("run Hi -c job.toml", *model.flags, status=2)
    assert invocation.stderr.startswith("Error: job.toml")
    assert message in invocation.stderr
    assert not model.requests


def test_documented_job_file_is_valid():
    manual = (Path(__file__).parents[3] / "docs/cli.md").read_text()
    Path("job.toml").write_text(manual.split("```toml\n")[1].split("```")[0])
    assert merge_layers(read_job_file(Path("job.toml")), {"prompt": "Hi"}).children


@pytest.mark.parametrize(
    ("base_url", "override", "expected_variable"),
    [
        ("", {"model": "anthropic:other"}, "KEY"),
        ("", {"model": "openai:other"}, ""),
        ("", {"base_url": "http://gateway.test"}, ""),
        ("http://gateway.test", {"model": "openai:other"}, "KEY"),
        ("http://gateway.test", {"base_url": ""}, ""),
    ],
)
def test_api_key_env_is_dropped_when_the_endpoint_changes(base_url, override, expected_variable):
    base = {"prompt": "Hi", "model": "anthropic:one", "base_url": base_url, "api_key_env": "KEY"}
    assert merge_layers(base, override).api_key_env == expected_variable


def test_mcp_headers_accept_a_variable_reference(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "long-enough-to-be-a-secret")
    headers = {"Authorization": "Bearer ${SERVICE_TOKEN}", "X-Team": "reviews"}
    server = {"server": "https://tools.test/mcp", "headers": headers}
    assert merge_layers({"model": "a:b", "prompt": "Hi", "mcp": [server]}).mcp[0].headers == headers
