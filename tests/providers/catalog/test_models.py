"""Model traits: limits, reasoning, sampling parameters and hosted tools."""

from decimal import Decimal

import pytest

from agentloop.errors import MisuseError
from agentloop.provider import ModelSettings, ToolSchema
from tests.providers.support import build_request, capture_request_body, describe_model


@pytest.mark.parametrize(
    ("model", "context_window", "max_output_tokens", "reasons", "input_rate"),
    [
        ("anthropic:claude-sonnet-4-5", 200_000, 64_000, False, "3"),
        ("anthropic:claude-sonnet-4-5-20250929", 200_000, 64_000, False, "3"),
        ("anthropic:claude-sonnet-4-20250514", 200_000, 64_000, False, "3"),
        ("anthropic:claude-3-5-haiku-20241022", 200_000, 8192, False, "0.8"),
        ("openai:gpt-4o-2024-05-13", 128_000, 4096, False, "5"),
        ("openai:gpt-4o-mini", 128_000, 16_384, False, "0.15"),
        ("openai:gpt-5", 400_000, 128_000, True, "1.25"),
        ("azure:gpt-5", 400_000, 128_000, True, "1.25"),
        ("gemini:gemini-2.5-pro", 1_048_576, 65_536, True, "1.25"),
        ("gemini:models/gemini-2.5-pro", 1_048_576, 65_536, True, "1.25"),
        ("gemini:gemini-2.0-flash-001", 1_000_000, 8192, False, "0.1"),
        ("bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0", 200_000, 64_000, False, "3.3"),
        ("vertex:claude-sonnet-4-5@20250929", 200_000, 64_000, False, "3.3"),
    ],
)
async def test_listed_model_has_limits_and_price(
    model, context_window, max_output_tokens, reasons, input_rate, cloud_environment
):
    info = await describe_model(model)
    assert (info.context_window, info.max_output_tokens, info.reasons) == (
        context_window,
        max_output_tokens,
        reasons,
    )
    assert info.price(1000).input == Decimal(input_rate)


@pytest.mark.parametrize(
    ("model", "effort", "reasons"),
    [
        ("anthropic:claude-sonnet-4-5", "low", True),
        ("anthropic:claude-opus-5", None, True),
        ("anthropic:claude-opus-5", "none", False),
        ("anthropic:claude-opus-5-6", "none", True),
        ("openai:gpt-4o", "high", False),
        ("openai:gpt-5.2", None, False),
        ("openai:o3", None, True),
        ("openai:gpt-daybreak-blue-latest", None, True),
        ("azure:our-deployment", None, True),
        ("azure:gpt-35-turbo", None, False),
        ("xai:grok-latest", None, True),
        ("xai:grok-4.3", "none", False),
        ("gemini:gemini-2.5-flash", "none", False),
    ],
)
async def test_reasoning_depends_on_model_and_effort(model, effort, reasons, cloud_environment):
    info = await describe_model(model, settings=ModelSettings(reasoning_effort=effort))
    assert (info.reasons, info.hides_reasoning) == (reasons, reasons)


@pytest.mark.parametrize(
    ("model", "extra_body", "has_hosted_tools"),
    [
        ("openai:m", {"tools": [{"type": "web_search"}]}, True),
        ("gemini:m", {"tools": [{"googleSearch": {}}]}, True),
        ("anthropic:m", {"mcp_servers": [{"url": "https://example.test"}]}, True),
        ("openai-chat:m", {"web_search_options": {}}, True),
        ("openrouter:a/m:online", {}, True),
        ("groq:groq/compound", {}, True),
        ("openrouter:a/m", {}, False),
        ("openai:m", {"tools": [{"type": "function", "name": "f"}], "user": "u"}, False),
    ],
)
async def test_hosted_tools_are_detected(model, extra_body, has_hosted_tools):
    assert (
        await describe_model(model, settings=ModelSettings(extra_body=extra_body))
    ).hosted_tools is has_hosted_tools


async def test_chat_tools_with_reasoning_error_suggests_responses_protocol():
    with pytest.raises(MisuseError, match=r'"openai:gpt-5\.6-sol"'):
        await describe_model("openai-chat:gpt-5.6-sol", (ToolSchema("f", "", {}),))


@pytest.mark.parametrize(
    ("model", "requested_effort", "expected_effort"),
    [
        ("xai:grok-4.7", "max", "xhigh"),
        ("xai:grok-4.5", "max", "high"),
        ("openai-chat:gpt-5.6-terra", "max", "xhigh"),
        ("openai-chat:gpt-6.2-astra", "max", "xhigh"),
        ("deepseek:deepseek-v4-pro", "max", "max"),
        ("groq:qwen/qwen3.8-27b", "xhigh", "high"),
        ("together:zai-org/GLM-5", "minimal", "low"),
        ("together:zai-org/GLM-5", "none", None),
        ("xai:grok-4.7", "none", "low"),
        ("xai:grok-4.3", "minimal", "low"),
        ("xai:grok-4.20", "high", None),
        ("mistral:mistral-small-latest", "low", "high"),
        ("mistral:mistral-large-latest", "none", "low"),
        ("mistral:magistral-medium-2509", "high", None),
    ],
)
async def test_effort_is_mapped_to_accepted_level(model, requested_effort, expected_effort):
    body = await capture_request_body(
        model, build_request(settings=ModelSettings(reasoning_effort=requested_effort))
    )
    assert body.get("reasoning_effort") == expected_effort


async def test_unknown_model_request_omits_encrypted_reasoning(cloud_environment):
    assert "include" not in await capture_request_body("azure:our-deployment", build_request())


async def test_claude_request_never_has_both_temperature_and_top_p():
    for settings, expected_field in (
        ({"top_p": 0.9}, "top_p"),
        ({"top_p": 0.9, "temperature": 0}, "temperature"),
    ):
        body = await capture_request_body(
            "anthropic:claude-haiku-4-5", build_request(settings=ModelSettings(**settings))
        )
        assert body.keys() & {"temperature", "top_p"} == {expected_field}


@pytest.mark.parametrize(
    ("model", "effort", "has_temperature"),
    [
        ("gpt-5.2", None, True),
        ("gpt-5.2", "low", False),
        ("gpt-5.5", "none", True),
        ("gpt-5.5", None, False),
    ],
)
async def test_gpt_request_has_temperature_only_without_reasoning(model, effort, has_temperature):
    request = build_request(settings=ModelSettings(temperature=0, reasoning_effort=effort))
    assert (
        "temperature" in await capture_request_body(f"openai:{model}", request)
    ) == has_temperature


@pytest.mark.parametrize(
    ("model", "settings", "hides_reasoning"),
    [
        ("anthropic:claude-next", {}, True),
        ("anthropic:claude-next", {"reasoning_effort": "none"}, False),
        ("xai:new-model", {}, True),
        ("openrouter:a/m", {}, False),
        ("openrouter:a/m", {"reasoning_effort": "high"}, True),
        ("openrouter:a/m", {"extra_body": {"reasoning": {"exclude": True}}}, True),
        ("groq:openai/gpt-oss-20b", {}, False),
        ("groq:openai/gpt-oss-20b", {"extra_body": {"include_reasoning": False}}, True),
        ("groq:qwen/qwen3-32b", {"extra_body": {"reasoning_format": "hidden"}}, True),
        ("vllm:m", {"reasoning_effort": "high"}, False),
        ("vllm:m", {"extra_body": {"include_reasoning": False}}, True),
        ("gemini:gemini-2.5-flash-lite", {}, False),
        (
            "gemini:gemini-2.5-flash-lite",
            {"extra_body": {"generation_config": {"thinking_config": {"thinking_budget": -1}}}},
            True,
        ),
    ],
)
async def test_model_that_can_reason_silently_hides_reasoning(model, settings, hides_reasoning):
    info = await describe_model(model, settings=ModelSettings(**settings))
    assert info.hides_reasoning is hides_reasoning


@pytest.mark.parametrize(
    ("extra_body", "edits_context"),
    [
        ({"context_management": [{"type": "compaction", "compact_threshold": 9000}]}, True),
        ({"truncation": "auto"}, True),
        ({"truncate_prompt_tokens": -1}, True),
        ({"plugins": [{"id": "context-compression"}]}, True),
        ({"plugins": [{"id": "context-compression", "enabled": False}, "other"]}, False),
        ({"truncation": "disabled", "context_management": None, "transforms": []}, False),
    ],
)
async def test_context_editing_is_detected(extra_body, edits_context):
    info = await describe_model("openai:m", settings=ModelSettings(extra_body=extra_body))
    assert (info.edits_context, info.server_address) == (edits_context, "api.openai.com")


@pytest.mark.parametrize(
    ("model", "options", "max_input_tokens"),
    [
        ("openai:gpt-5-mini", {}, 272_000),
        ("openai:gpt-5.6-luna", {}, 922_000),
        ("openai:gpt-5.6-luna", {"context_window": 100_000}, None),
        ("openai:gpt-4.1", {}, None),
        ("anthropic:claude-opus-5", {}, None),
    ],
)
async def test_input_limit_excludes_reserved_output(model, options, max_input_tokens):
    assert (await describe_model(model, **options)).max_input_tokens == max_input_tokens


@pytest.mark.parametrize(
    ("model", "host", "context_window", "input_rate"),
    [
        ("anthropic.claude-haiku-4-5", "bedrock-mantle.eu-west-1.api.aws", 200_000, "1.1"),
        ("global.anthropic.claude-haiku-4-5", "bedrock-mantle.eu-west-1.api.aws", 200_000, "1"),
        ("us.openai.gpt-6.2-sol", "bedrock-runtime.us-west-2.amazonaws.com", 1_050_000, "2.2"),
    ],
)
async def test_bedrock_model_has_price_on_each_host(model, host, context_window, input_rate):
    info = await describe_model(f"bedrock:{model}", base_url=f"https://{host}/v1")
    assert (info.context_window, info.price(1000).input) == (context_window, Decimal(input_rate))


@pytest.mark.parametrize(
    ("model", "has_stop"),
    [
        ("openai-chat:gpt-6.3-astra", False),
        ("openai-chat:gpt-4.1", True),
        ("xai:grok-4.6", False),
        ("xai:grok-4.20-0309-non-reasoning", True),
    ],
)
async def test_stop_is_omitted_for_model_that_rejects_it(model, has_stop):
    body = await capture_request_body(model, build_request(settings=ModelSettings(stop=["."])))
    assert ("stop" in body) == has_stop
