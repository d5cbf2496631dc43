"""`connect`: base URLs, API keys, argument validation and lazy imports."""

import subprocess
import sys

import httpx
import httpx2
import pytest

from agentloop.errors import MisuseError
from agentloop.providers import connect
from tests.providers.support import build_request, capture_request, encode_sse, run_attempt
from tests.tracebacks import format_traceback_with_locals

VERTEX_PREFIX = "us-east5-aiplatform.googleapis.com/v1/projects/p/locations/us-east5/publishers"
BEDROCK_HOST = "bedrock-mantle.eu-west-1.api.aws"
GEMINI_ENDPOINT = "generativelanguage.googleapis.com/v1beta/models/m:streamGenerateContent?alt=sse"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(
    ("model", "variable", "header", "expected_url"),
    [
        ("openai:m", "OPENAI_API_KEY", None, "api.openai.com/v1/responses"),
        ("openai-chat:m", "OPENAI_API_KEY", None, "api.openai.com/v1/chat/completions"),
        ("anthropic:m", "ANTHROPIC_API_KEY", "x-api-key", "api.anthropic.com/v1/messages"),
        ("anthropic:m", "ANTHROPIC_AUTH_TOKEN", None, "api.anthropic.com/v1/messages"),
        ("gemini:m", "GEMINI_API_KEY", "x-goog-api-key", GEMINI_ENDPOINT),
        ("azure:m", "AZURE_OPENAI_API_KEY", "api-key", "mine.openai.azure.com/openai/v1/responses"),
        ("bedrock:m", "AWS_BEARER_TOKEN_BEDROCK", None, f"{BEDROCK_HOST}/openai/v1/responses"),
        (
            "bedrock:claude",
            "AWS_BEARER_TOKEN_BEDROCK",
            None,
            f"{BEDROCK_HOST}/anthropic/v1/messages",
        ),
        ("deepseek:m", "DEEPSEEK_API_KEY", None, "api.deepseek.com/chat/completions"),
        ("groq:m", "GROQ_API_KEY", None, "api.groq.com/openai/v1/chat/completions"),
        ("mistral:m", "MISTRAL_API_KEY", None, "api.mistral.ai/v1/chat/completions"),
        ("openrouter:a/m", "OPENROUTER_API_KEY", None, "openrouter.ai/api/v1/chat/completions"),
        ("together:m", "TOGETHER_API_KEY", None, "api.together.xyz/v1/chat/completions"),
        ("xai:m", "XAI_API_KEY", None, "api.x.ai/v1/chat/completions"),
    ],
)
async def test_environment_key_is_sent_only_to_its_vendor(
    model, variable, header, expected_url, monkeypatch, cloud_environment
):
    with pytest.raises(MisuseError, match=variable):
        connect(model, http_client=httpx.AsyncClient(transport=httpx.MockTransport(print)))
    monkeypatch.setenv(variable, " the-key\n")
    request = await capture_request(model, build_request(), api_key=None)
    assert str(request.url) == f"https://{expected_url}"
    assert request.headers[header or "authorization"] == ("the-key" if header else "Bearer the-key")
    for other in (f"https://{request.url.host}.example.test/v1", "http://localhost:9/v1"):
        request = await capture_request(model, build_request(), api_key=None, base_url=other)
        assert "the-key" not in str(request.headers.raw)


async def test_environment_key_is_sent_to_url_in_vendor_variable(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-key")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://gateway.test/team/v1/")
    for base_url in (None, "http://gateway.test/team/v1"):
        request = await capture_request(
            "anthropic:m", build_request(), api_key=None, base_url=base_url
        )
        assert str(request.url) == "http://gateway.test/team/v1/messages"
        assert request.headers["x-api-key"] == "the-key"
        assert request.headers["anthropic-version"] == "2023-06-01"
    other = await capture_request(
        "anthropic:m", build_request(), api_key=None, base_url="http://gateway.test/other-team"
    )
    assert "x-api-key" not in other.headers


@pytest.mark.parametrize(
    ("model", "path"),
    [
        ("gemini-3-flash", "google/models/gemini-3-flash:streamGenerateContent?alt=sse"),
        ("claude-opus-4-5@20251101", "anthropic/models/claude-opus-4-5@20251101:streamRawPredict"),
    ],
)
async def test_vertex_accepts_token_function(model, path, cloud_environment):
    request = await capture_request(f"vertex:{model}", build_request(), api_key=lambda: "token")
    assert str(request.url) == f"https://{VERTEX_PREFIX}/{path}"
    assert request.headers["authorization"] == "Bearer token"
    assert b'"model"' not in request.content


@pytest.mark.parametrize(
    ("model", "base_url", "expected_url"),
    [
        ("ollama:qwen3:8b", None, "http://localhost:11434/v1/chat/completions"),
        ("vllm:m", "http://box.test:8000", "http://box.test:8000/v1/chat/completions"),
        ("openai-chat:m", "http://box.test/x/?v=1", "http://box.test/x/chat/completions?v=1"),
    ],
)
async def test_self_hosted_server_requires_no_key(model, base_url, expected_url):
    request = await capture_request(model, build_request(), api_key=None, base_url=base_url)
    assert (str(request.url), request.headers.get("authorization")) == (expected_url, None)


@pytest.mark.parametrize(
    ("model", "options", "expected_message"),
    [
        ("gpt-4o", {}, "vendor:model"),
        ("opnai:gpt-4o", {}, "openai-chat"),
        ("openai: ", {}, "vendor:model"),
        (None, {}, "must be a str"),
        ("azure:m", {}, "AZURE_OPENAI_ENDPOINT"),
        ("vertex:m", {}, "GOOGLE_CLOUD_PROJECT"),
        ("bedrock:m", {}, "AWS_REGION"),
        ("vllm:m", {"base_url": "localhost:8000"}, "base_url must be"),
        ("vllm:m", {"base_url": "http://localhost:port"}, "base_url must be"),
        ("vllm:m", {"api_key": "sec\nret"}, "one line"),
        ("vllm:m", {"api_key": b"secret"}, "api_key must be"),
        ("vllm:m", {"headers": {"x-key": "sec\r\nret"}}, "x-key"),
        ("vllm:m", {"context_window": "8k"}, "context_window"),
        ("vllm:m", {"max_output_tokens": 0}, "max_output_tokens"),
        ("vllm:m", {"stall_timeout": float("nan")}, "stall_timeout"),
        ("vllm:m", {"price": 3}, "Price"),
        ("vllm:m", {"transport": "curl"}, "aiohttp"),
        ("vllm:m", {"http_client": object()}, "httpx.AsyncClient"),
    ],
)
def test_misuse_error_is_one_sentence_without_secrets(model, options, expected_message):
    with pytest.raises(MisuseError, match=expected_message) as caught:
        connect(model, **options)
    assert ". " not in str(caught.value)
    assert "sec" not in str(caught.value).replace("seconds", "")


def test_unused_modules_are_not_imported():
    script = """
import asyncio, sys
from agentloop.provider import Preamble
from agentloop.providers import Price, connect
for provider in (
    connect("openai-chat:gpt-4o", base_url="http://box.test/v1"),
    connect("openai-chat:gpt-4o", api_key="k", price=Price(1, 2), context_window=9000),
):
    asyncio.run(provider.describe(Preamble()))
lazy_modules = ("genai_prices", "aiohttp", "httpx2", "agentloop.providers.protocols.gemini")
print([name for name in lazy_modules if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("opnai:m", {"api_key": "hunter2"}),
        ("openai:m", {"api_key": "hunter2\nhunter2"}),
        ("openai:m", {"headers": {"x-key": "hunter2", "bad name": ""}}),
        ("openai:m", {"base_url": "ftp://me:hunter2@box.test"}),
        ("openai:m", {"api_key": "hunter2", "no_such_option": 1}),
    ],
)
def test_traceback_with_locals_contains_no_key(model, options, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    with pytest.raises((MisuseError, TypeError)) as caught:
        connect(model, **options)
    assert "hunter2" not in format_traceback_with_locals(caught.value)


async def test_httpx2_client_is_accepted_with_its_own_credentials():
    def handle_request(request):
        choice = {"delta": {"content": request.headers["x-api-key"]}, "finish_reason": "stop"}
        return httpx2.Response(200, content=encode_sse({"choices": [choice]}))

    transport = httpx2.MockTransport(handle_request)
    async with httpx2.AsyncClient(transport=transport, headers={"x-api-key": "own"}) as client:
        outcome = await run_attempt(connect("groq:m", http_client=client))
    assert (outcome.message.text, outcome.finish) == ("own", "stop")


@pytest.mark.parametrize(
    ("model", "key", "base_url", "expected_header"),
    [
        ("gemini-3-flash", "AIzaExample", None, "x-goog-api-key"),
        ("gemini-3-flash", "other-key", None, "x-goog-api-key"),
        ("gemini-3-flash", "ya29.example", None, "authorization"),
        ("gemini-3-flash", "AQ.example", "https://gateway.test/v1", "x-goog-api-key"),
        ("gemini-3-flash", "other-key", "https://gateway.test/v1", "authorization"),
        ("claude-opus-5", "other-key", None, "authorization"),
    ],
)
async def test_vertex_header_depends_on_credential_type(
    model, key, base_url, expected_header, cloud_environment
):
    request = await capture_request(
        f"vertex:{model}", build_request(), api_key=key, base_url=base_url
    )
    assert [name for name, value in request.headers.items() if key in value] == [expected_header]


@pytest.mark.parametrize(
    ("vendor", "base_url", "receives_key"),
    [
        ("bedrock", "https://bedrock-runtime.us-gov-west-1.amazonaws.com/openai/v1", True),
        ("bedrock", "http://bedrock-runtime.eu-west-1.amazonaws.com/openai/v1", False),
        ("bedrock", "https://bedrock-runtime.s3-us-west-2.amazonaws.com/openai/v1", False),
        ("together", "https://api.together.ai/v1", True),
        ("together", "https://api.together.ai.example.test/v1", False),
    ],
)
async def test_environment_key_is_sent_to_alternate_vendor_host(
    vendor, base_url, receives_key, monkeypatch
):
    for variable in ("AWS_BEARER_TOKEN_BEDROCK", "TOGETHER_API_KEY"):
        monkeypatch.setenv(variable, "the-key")
    request = await capture_request(f"{vendor}:m", build_request(), api_key=None, base_url=base_url)
    assert ("authorization" in request.headers) == receives_key
