"""Secrets are redacted before the model, the store, a sink or a log receives them."""

import io
import json
from urllib.parse import quote

import pytest
import structlog

from agentloop import RunStarted, Tool, ToolContext, ToolError, tool
from agentloop.events import encode_entry
from agentloop.stores import MemoryStore
from agentloop.testing import Fault, call, fake_tool
from agentloop.tools import delegate
from tests.kernel.support import Harness, get_request_text, run_script
from tests.kernel.tool_calls.support import make_child_spec

SECRET = 'h1dden/"é+h1dden'
MARKER = "[REDACTED:MAIL_TOKEN]"


@pytest.fixture(autouse=True)
def secret_variable(monkeypatch):
    monkeypatch.setenv("MAIL_TOKEN", SECRET)


async def assert_no_leak(harness):
    entries = await harness.loop.store.load(harness.job.run_id)
    outputs = [*map(get_request_text, harness.requests), harness.result.to_json()]
    outputs += [repr(harness.events), *(encode_entry(entry).decode() for entry in entries)]
    assert not [text for text in outputs if "h1dden" in text]


async def get_result_text(value, **options):
    harness = await run_script([call("work"), "Done."], tools=[fake_tool("work", value, **options)])
    return harness.result.receipts[0].result


@pytest.mark.parametrize(
    "value",
    [
        f"token={SECRET}",
        {"nested": [{SECRET: SECRET}]},
        json.dumps(SECRET),
        f"https://example.test/?q={quote(SECRET, safe='')}",
        KeyError(SECRET),
        ToolError(f"Rejected {SECRET}"),
        ExceptionGroup("Two.", [OSError(SECRET), ValueError("x" * 1985 + SECRET)]),
        f"{'x' * 100_000}{SECRET}{'y' * 100_000}{SECRET}",
    ],
    ids=lambda value: str(value)[:20],
)
async def test_secret_in_a_result_or_exception_reaches_nothing(value):
    reread = call("read_result", {"call_id": "call_1", "offset": 99_990})
    harness = await run_script([call("work"), reread, "Done."], tools=[fake_tool("work", value)])
    assert MARKER in harness.result.receipts[0].result
    await assert_no_leak(harness)


async def test_secret_in_artifacts_and_evidence_is_redacted():
    @tool
    async def work(context: ToolContext[None]) -> None:
        context.emit("config", {SECRET: [SECRET, 1]})
        context.report_evidence(SECRET)

    harness = await run_script([call("work"), "Done."], tools=[work])
    assert harness.result.artifacts[0].content == {MARKER: [MARKER, 1]}
    await assert_no_leak(harness)


def raise_error(error_type):
    def raise_with_secret(*_):
        raise error_type(SECRET)

    return raise_with_secret


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ([call("work")], {"tools": [fake_tool("work")], "policy": raise_error(OSError)}),
        (["Done."] * 4, {"validator": raise_error(ValueError)}),
        (
            [call("work"), "Done."],
            {"tools": [Tool("work", "", {}, id, parse=raise_error(ValueError))]},
        ),
        ([Fault("auth", f"Bad key {SECRET}")], {}),
        (raise_error(RuntimeError), {}),
    ],
    ids=["policy", "validator", "parser", "fault", "provider"],
)
async def test_secret_in_the_error_of_another_component_is_redacted(script, options):
    harness = await run_script(script, **options)
    assert MARKER in harness.result.to_json()
    await assert_no_leak(harness)


@pytest.mark.parametrize(
    ("name", "value", "text", "expected"),
    [
        ("A_API_KEY", "0123456789ab", "0123456789ab", "[REDACTED:A_API_KEY]"),
        ("A_API_KEY", "0123456789a", "0123456789a", None),
        (
            "DB_URL",
            "postgres://u:0123456789ab@db/x",
            "postgres://u:0123456789ab@db/x",
            "postgres://u:[REDACTED:DB_URL]@db/x",
        ),
        (
            "SSH_KEY",
            "-----BEGIN KEY-----\nAAAABBBBCCCC\nDDDD",
            "2: AAAABBBBCCCC",
            "2: [REDACTED:SSH_KEY]",
        ),
        ("A_AUTH", "Bearer 0123456789ab", "0123456789ab", "[REDACTED:A_AUTH]"),
        (
            "AWS_ACCESS_KEY_ID",
            "AKIA0123456789AB",
            "https://a.test/?X-Amz-Credential=AKIA0123456789AB",
            None,
        ),
        ("OPENAI_KEY_2", "0123456789ab", "0123456789ab", "[REDACTED:OPENAI_KEY_2]"),
        ("API_KEYS", "0123456789ab,ba9876543210", "ba9876543210", "[REDACTED:API_KEYS]"),
        (
            "A_WEBHOOK_URL",
            "https://a.test/hooks/0123456789",
            "url: /hooks/0123456789",
            "url: [REDACTED:A_WEBHOOK_URL]",
        ),
        (
            "A_HEADERS",
            "x=1,authorization=Bearer 0123456789ab",
            "0123456789ab",
            "[REDACTED:A_HEADERS]",
        ),
        (
            "A_CREDENTIALS",
            '{"type": "service_account", "private_key": "AAAABBBBCCCC\\nDD"}',
            "service_account AAAABBBBCCCC",
            "service_account [REDACTED:A_CREDENTIALS]",
        ),
        ("CORS_ALLOW_HEADERS", "Content-Type", "Content-Type", None),
        ("AWS_SECRETS_REGION", "ap-southeast-2", "ap-southeast-2", None),
        ("A_CREDENTIALS", "credentials.json", "credentials.json", None),
        ("SSH_KEY", "~/.ssh/id_ed25519", "~/.ssh/id_ed25519", None),
        ("CACHE_KEY", "linux-python-3.15", "linux-python-3.15", None),
        ("APP_CREDENTIALS", __file__, __file__, None),
        ("HOME_URL", "https://example.test", "https://example.test", None),
    ],
)
async def test_only_secret_values_of_the_environment_are_redacted(
    name, value, text, expected, monkeypatch
):
    monkeypatch.setenv(name, value)
    assert await get_result_text(text) == (expected or text)


@pytest.mark.parametrize(
    ("url", "expected_in_error"),
    [
        ("https://al:p@ss@db.test/x", "https://al:[REDACTED:credential]@db.test/x"),
        ("redis://:pass@db.test", "redis://:[REDACTED:credential]@db.test"),
        (f"https://{'t' * 20}@git.test/a", "https://[REDACTED:credential]@git.test/a"),
        (
            "https://a.test/?q=1&api_key=abc&n=2",
            "https://a.test/?q=1&api_key=[REDACTED:credential]&n=2",
        ),
        *(
            (f"/a?{name}=abc", f"/a?{name}=[REDACTED:credential]")
            for name in (
                "appid",
                "access_token",
                "client_secret",
                "auth",
                "Password",
                "passwd",
                "pwd",
            )
        ),
        ("https://a.test/?key=[REDACTED:A_KEY]", None),
        ("https://[REDACTED:A_TOKEN]@a.test ssh://git@a.test ftp://anonymous:@a.test", None),
        ("https://a.test:8080/@al?pageToken=abc&next_token=d&X-Amz-Signature=ef&sig=1", None),
    ],
)
async def test_url_credentials_are_redacted_only_in_errors(url, expected_in_error):
    assert await get_result_text(f"See {url}") == f"See {url}"
    assert (
        await get_result_text(ToolError(f"See {url}")) == f"Error: See {expected_in_error or url}"
    )


async def test_tool_can_opt_out_for_its_results_but_not_for_its_errors():
    assert await get_result_text(SECRET, redact=False) == SECRET
    assert MARKER in await get_result_text(OSError(SECRET), redact=False)


async def test_environment_is_read_as_each_run_starts(monkeypatch):
    assert await get_result_text("rotated-value") == "rotated-value"
    monkeypatch.setenv("MAIL_TOKEN", "rotated-value")
    assert await get_result_text("rotated-value") == MARKER


async def test_current_key_of_a_child_provider_is_redacted():
    child, keys = make_child_spec([]), ["first-key-value"]
    child.model.get_secrets = lambda: keys

    @tool
    async def rotate_key() -> str:
        keys.append("second-key-value")
        return " ".join(keys)

    harness = await run_script([call("rotate_key"), "Done."], tools=[rotate_key, delegate(child)])
    assert harness.result.receipts[0].result == "[REDACTED:api_key] [REDACTED:api_key]"


async def test_log_of_a_failed_sink_has_no_locals_and_no_secret():
    class FailingSink:
        def __call__(self, event):
            if isinstance(event, RunStarted):
                raise OSError(SECRET)

        def enter_tool_context(self, run_id, call_id):
            raise OSError(f"{run_id}/{call_id}")

    output, prompt = io.StringIO(), "".join(["confidential", " prompt"])
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(output))
    try:
        harness = Harness(
            [call("work"), "Done."], prompt, tools=[fake_tool("work")], on_event=FailingSink()
        )
        assert (await harness.run()).output == "Done."
    finally:
        structlog.reset_defaults()
    log = output.getvalue()
    assert f"OSError: {MARKER}" in log
    assert "OSError: r/call_1" in log
    assert prompt not in log


async def test_provider_key_is_redacted_from_a_failure_to_load():
    class FailingStore(MemoryStore):
        async def load(self, run_id):
            raise OSError("provider-key-value")

    harness = Harness([], store=FailingStore())
    harness.provider.get_secrets = lambda: ["provider-key-value"]
    assert (await harness.run()).termination.detail.cause == "OSError: [REDACTED:api_key]"
