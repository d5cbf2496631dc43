"""Request bodies, including validation against the request types of the vendors' SDKs."""

import json
from dataclasses import replace

import httpx
import pytest

from agentloop.errors import MisuseError
from agentloop.messages import Media, Message, Text, ToolCall, ToolResult
from agentloop.provider import ModelSettings, Preamble, Request
from tests.providers.protocols.sample_schemas import TOOLS, Trip
from tests.providers.protocols.sdk_types import check_against_sdk
from tests.providers.strict_server import Reply, StrictServer
from tests.providers.support import build_request, capture_request_body, connect_mock, run_attempt

PNG = Media.from_bytes(b"\x89PNG", "image/png")
PDF = Media.from_bytes(b"%PDF", "application/pdf")
SUMMARIZED_THINKING = {"type": "adaptive", "display": "summarized"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def build_tool_turn(call_id="call_1", *, media=()):
    return (
        Message.user("Go."),
        Message("assistant", (ToolCall(call_id, "plan", "{}"),)),
        Message("tool", (ToolResult(call_id, "plan", "Planned.", media=media),)),
    )


@pytest.mark.parametrize(
    ("protocol", "model", "output_field"),
    [
        ("openai-chat", "gpt-4o", "response_format"),
        ("openai-chat", "gpt-5", "response_format"),
        ("openai-responses", "gpt-4.1", "json_schema"),
        ("openai-responses", "gpt-5.5", "json_schema"),
        ("anthropic", "claude-sonnet-4-5", "json_schema"),
        ("anthropic", "claude-opus-5", "json_schema"),
        ("gemini", "gemini-3-flash-preview", "responseJsonSchema"),
    ],
)
async def test_request_with_all_features_matches_sdk_type(protocol, model, output_field):
    # OpenAI's Chat Completions has no reasoning field.
    thinking = "" if protocol == "openai-chat" else "Hm."
    server = StrictServer(protocol, lambda _: Reply("On it.", [("plan", {})] * 2, thinking))
    provider = server.connect(model, base_url=None)
    settings = ModelSettings(temperature=0.5, seed=7, stop=["END"], reasoning_effort="medium")
    preamble = Preamble("Be brief.", TOOLS, Trip.model_json_schema(), settings)
    history = (Message.user("Hi."), Message.assistant("Hello."), Message.user("Look.", PNG, PDF))
    reply = (await run_attempt(provider, Request(preamble, history, 4000))).message
    first, second = (ToolResult(call.id, call.name, "Done.") for call in reply.calls)
    results = Message("tool", (replace(first, media=(PNG,)), replace(second, status="error")))
    history += (reply, results, Message.user("Finish."))
    await run_attempt(provider, Request(preamble, history, 4000, allow_tools=False))

    recorded = server.requests[1]
    check_against_sdk(protocol, recorded.body)
    body_json = json.dumps(recorded.body)
    assert (body_json.count(PNG.data), body_json.count(PDF.data), recorded.allows_tools) == (
        2,
        1,
        False,
    )
    assert output_field in body_json


@pytest.mark.parametrize("invalid_fields", [{"max_token": 5}, {"messages": [{"role": "robot"}]}])
@pytest.mark.parametrize(("protocol", "vendor"), [("openai-chat",) * 2, ("anthropic",) * 2])
async def test_sdk_types_reject_invalid_fields(protocol, vendor, invalid_fields):
    body = await capture_request_body(f"{vendor}:m", build_request())
    with pytest.raises((AssertionError, ValueError)):
        check_against_sdk(protocol, body | invalid_fields)


async def test_extra_body_is_merged_without_overriding_max_tokens():
    extra_body = {
        "generation_config": {"max_output_tokens": 9999, "topK": 3},
        "tools": [{"googleSearch": {}}],
    }
    settings = ModelSettings(temperature=0, extra_body=extra_body)
    body = await capture_request_body("gemini:m", build_request(tools=TOOLS, settings=settings))
    assert body["generationConfig"] == {"temperature": 0, "topK": 3, "maxOutputTokens": 100}
    assert [next(iter(tool)) for tool in body["tools"]] == ["functionDeclarations", "googleSearch"]

    settings = ModelSettings(extra_body={"n_predict": 9999, "stream_options": None})
    body = await capture_request_body("llamacpp:m", build_request(settings=settings))
    assert set(body) == {"model", "stream", "max_tokens", "messages"}


@pytest.mark.parametrize(
    "extra_body",
    [{"n": 3}, {"stream": False}, {"model": "other-model"}, {"tools": "web"}, {"user": object()}],
)
async def test_reserved_or_invalid_extra_body_field_raises_misuse_error(extra_body):
    with pytest.raises(MisuseError, match="extra_body"):
        await connect_mock("openai:m", None).describe(
            Preamble(settings=ModelSettings(extra_body=extra_body))
        )


@pytest.mark.parametrize(
    ("model", "effort", "max_tokens", "thinking", "level"),
    [
        ("claude-sonnet-4-5", "low", 9000, {"type": "enabled", "budget_tokens": 2048}, None),
        ("claude-sonnet-4-5", "high", 4000, {"type": "enabled", "budget_tokens": 3000}, None),
        ("claude-sonnet-4-5", "high", 1024, None, None),
        ("claude-opus-4-7", "minimal", 9000, SUMMARIZED_THINKING, "low"),
        ("claude-opus-4-7", None, 9000, None, None),
        ("claude-sonnet-5-6", None, 9000, SUMMARIZED_THINKING, None),
        ("deepseek-v4-pro", None, 9000, None, None),
        ("deepseek-v4-pro", "high", 9000, {"type": "adaptive"}, "high"),
        ("claude-opus-5", "none", 9000, {"type": "disabled"}, None),
        ("claude-opus-5-6", "none", 9000, SUMMARIZED_THINKING, "low"),
        ("claude-3-5-haiku-latest", "high", 9000, None, None),
    ],
)
async def test_thinking_config_matches_claude_model(model, effort, max_tokens, thinking, level):
    request = build_request(max_tokens=max_tokens, settings=ModelSettings(reasoning_effort=effort))
    body = await capture_request_body(f"anthropic:{model}", request)
    assert (body.get("thinking"), body.get("output_config", {}).get("effort")) == (thinking, level)


@pytest.mark.parametrize(
    ("model", "expected"),
    [("anthropic:claude-haiku-4-5", 0), ("anthropic:claude-opus-4-7", None), ("openai:o3", None)],
)
async def test_temperature_is_omitted_for_model_that_rejects_it(model, expected):
    body = await capture_request_body(model, build_request(settings=ModelSettings(temperature=0)))
    assert body.get("temperature") == expected


@pytest.mark.parametrize("media", [(), (PNG,)])
async def test_mistral_request_has_valid_ids_and_no_user_message_after_result(media):
    request = build_request(*build_tool_turn("toolu_01A", media=media), Message.user("Hurry."))
    body = await capture_request_body("mistral:m", request)
    roles = [message["role"] for message in body["messages"]]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]
    call_id = body["messages"][1]["tool_calls"][0]["id"]
    assert (len(call_id), call_id.isalnum()) == (9, True)
    assert body["messages"][2]["tool_call_id"] == call_id
    assert "stream_options" not in body


async def test_deepseek_request_has_empty_reasoning_for_calls_of_other_models():
    body = await capture_request_body("deepseek:m", build_request(*build_tool_turn()))
    assert body["messages"][1]["reasoning_content"] == ""


async def test_cache_markers_are_enabled_by_default_and_can_be_disabled():
    request = build_request(*build_tool_turn(), instructions="Be brief.")
    assert (
        json.dumps(await capture_request_body("anthropic:m", request)).count("cache_control") == 3
    )
    assert "cache_control" in await capture_request_body(
        "openrouter:anthropic/claude-haiku-4.5", request
    )
    uncached_request = build_request(
        *build_tool_turn(), settings=ModelSettings(extra_body={"cache_control": None})
    )
    assert "cache_control" not in json.dumps(
        await capture_request_body("anthropic:m", uncached_request)
    )


@pytest.mark.parametrize("vendor", ["openai", "openai-chat", "anthropic", "gemini"])
async def test_message_is_encoded_only_once(vendor):
    class AccessRecordingText(Text):
        def __getattribute__(self, name):
            accessed_attributes.append(name)
            return super().__getattribute__(name)

    accessed_attributes = []
    provider = connect_mock(f"{vendor}:m", lambda _: httpx.Response(200))
    first = build_request(Message("user", (AccessRecordingText("Go."),)))
    await run_attempt(provider, first)
    assert accessed_attributes
    accessed_attributes.clear()
    await run_attempt(provider, replace(first, messages=(*first.messages, *build_tool_turn()[1:])))
    assert not accessed_attributes


@pytest.mark.parametrize("vendor", ["openai", "anthropic", "gemini"])
@pytest.mark.parametrize("status", [200, 404, 500])
async def test_failed_token_count_request_returns_none(vendor, status):
    provider = connect_mock(f"{vendor}:m", lambda _: httpx.Response(status, text="Nothing here."))
    assert await provider.count_tokens(build_request()) is None


@pytest.mark.parametrize(
    ("model", "effort", "expected"),
    [
        ("gpt-5.6-luna", "max", {"effort": "max", "summary": "auto"}),
        ("gpt-5.5", "max", {"effort": "xhigh", "summary": "auto"}),
        ("gpt-5.5", None, {"summary": "auto"}),
        ("gpt-5.5", "none", {"effort": "none"}),
        ("gpt-5.2", None, None),
        ("unlisted", None, None),
        ("unlisted", "low", {"effort": "low", "summary": "auto"}),
    ],
)
async def test_reasoning_summary_is_requested_if_model_reasons(model, effort, expected):
    request = build_request(settings=ModelSettings(reasoning_effort=effort))
    assert (await capture_request_body(f"openai:{model}", request)).get("reasoning") == expected


@pytest.mark.parametrize(
    ("model", "user_config", "expected"),
    [
        ("gemini-2.5-pro", {}, {"includeThoughts": True}),
        ("gemini-2.5-flash-lite", {}, None),
        ("gemini-2.5-flash", {"thinking_config": {"thinking_budget": 0}}, None),
    ],
)
async def test_thoughts_are_requested_without_effort(model, user_config, expected):
    request = build_request(settings=ModelSettings(extra_body={"generationConfig": user_config}))
    body = await capture_request_body(f"gemini:{model}", request)
    assert body["generationConfig"].get("thinkingConfig") == expected


@pytest.mark.parametrize(("model", "expected"), [("claude-opus-5", True), ("qwen3", None)])
async def test_claude_streams_tool_arguments_eagerly(model, expected):
    body = await capture_request_body(
        f"anthropic:{model}", build_request(tools=TOOLS), base_url="http://gateway.test"
    )
    assert {tool.get("eager_input_streaming") for tool in body["tools"]} == {expected}


async def test_claude_on_vertex_counts_tokens(cloud_environment):
    def handle_request(request):
        requests.append(request)
        return httpx.Response(200, json={"input_tokens": 12})

    requests, provider = [], connect_mock("vertex:claude-haiku-4-5", handle_request)
    assert await provider.count_tokens(build_request()) == 12
    assert requests[0].url.path.endswith("/publishers/anthropic/models/count-tokens:rawPredict")
    body = json.loads(requests[0].content)
    assert body.keys() == {"model", "anthropic_version", "messages"}
    assert body["model"] == "claude-haiku-4-5"


@pytest.mark.parametrize("vendor", ["vertex", "bedrock"])
async def test_claude_on_cloud_enforces_output_schema(vendor, cloud_environment):
    request = build_request(output_schema=Trip.model_json_schema())
    body = await capture_request_body(f"{vendor}:claude-haiku-4-5", request)
    assert body["output_config"]["format"]["type"] == "json_schema"
