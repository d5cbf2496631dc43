"""Requests that are adapted after a server rejects a field."""

import json
from dataclasses import replace

import anyio
import httpx
import pytest

from agentloop import AgentLoop, ModelSettings, NodeInput, NodeSpec, Tuning, tool
from agentloop.messages import Message, Opaque, Reasoning, Text, ToolCall, ToolResult
from agentloop.provider import Preamble
from tests.providers.protocols.sample_schemas import TOOLS, Trip
from tests.providers.strict_server import Reply, StrictServer
from tests.providers.support import build_request, connect_mock, run_attempt

GATEWAY = {"base_url": "http://gateway.test/v1"}
CHAT_HISTORY = (
    Message.user("Go."),
    Message("assistant", (Reasoning("Hm.", Opaque("", {"field": "reasoning"})), Text("Gone."))),
    Message.user("Again."),
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class RejectingServer:
    """Rejects a request that contains a key of `errors`. Any other gets an empty 200."""

    def __init__(self, errors, status=400):
        self.errors, self.status, self.bodies = errors, status, []

    async def handle_request(self, request):
        self.bodies.append(body := request.content.decode())
        await anyio.lowlevel.checkpoint()
        for text, error in self.errors.items():
            if text in body:
                return httpx.Response(self.status, json={"error": error})
        return httpx.Response(200)

    def connect(self, model, **options):
        return connect_mock(model, self.handle_request, **options)


async def run_until_not_adapted(provider, request):
    """Return the number of adaptations and the kind of the last fault."""
    for count in range(8):
        if (fault := (await run_attempt(provider, request)).fault) is None:
            return count, "accepted"
        if fault.kind != "request_adapted":
            return count, fault.kind
        assert not fault.billable
    pytest.fail("The request was adapted 8 times.")


def build_full_request(state=None):
    parts = [Reasoning("Hm.", Opaque("", state))] if state else []
    call = ToolCall("call_1", "plan", "{}")
    return build_request(
        Message.user("Go."),
        Message("assistant", (*parts, call)),
        Message("tool", (ToolResult("call_1", "plan", "Planned."),)),
        instructions="Be brief.",
        tools=TOOLS,
        output_schema=Trip.model_json_schema(),
        allow_tools=False,
    )


@pytest.mark.parametrize("status", [400, 422])
@pytest.mark.parametrize(
    ("model", "field", "error"),
    [
        ("groq:m", "stream_options", "Unknown field: include_usage"),
        ("groq:m", "stream_options", [{"loc": ["body", "stream_options"], "msg": "Forbidden"}]),
        ("groq:m", "tool_choice", {"message": "Bad value.", "param": "tool_choice"}),
        ("openai-chat:gpt-4o", "response_format", "This model does not support JSON schema."),
        ("deepseek:m", "reasoning_content", "messages[2].reasoning_content: extra field"),
        ("openrouter:anthropic/claude-opus-5", "cache_control", "Unrecognized key cache_control"),
        ("openai:gpt-5", "summary", "You must be verified to generate reasoning summaries."),
        ("openai:gpt-5", "reasoning", "Unknown parameter: 'reasoning'."),
        ("openai:gpt-5", "include", "Encrypted content is not supported with this model."),
        ("openai:gpt-5", "format", "Invalid parameter: 'text.format' of type 'json_schema'."),
        ("anthropic:claude-opus-5", "display", "thinking.adaptive.display: Extra inputs"),
        ("anthropic:claude-opus-5", "thinking", "adaptive thinking is not supported here"),
        ("anthropic:claude-opus-5", "eager_input_streaming", "tools.0.eager_input_streaming: no"),
        ("anthropic:claude-opus-5", "cache_control", "content.0.image.cache_control: unknown"),
        ("anthropic:claude-opus-5", "output_config", "output_config: Extra inputs"),
        ("gemini:gemini-3-pro", "thinkingConfig", "thinking_config.include_thoughts is invalid"),
        ("gemini:gemini-3-pro", "responseMimeType", 'Unknown name "responseJsonSchema"'),
        ("gemini:gemini-3-pro", "thoughtSignature", 'Unknown name "thoughtSignature"'),
        ("gemini:gemini-3-pro", "id", "Unknown name \"id\" at 'parts[0].function_call'"),
    ],
)
async def test_rejected_optional_field_is_omitted_and_remembered(model, field, error, status):
    server = RejectingServer({f'"{field}":': error}, status)
    provider = server.connect(model)
    assert await run_until_not_adapted(provider, build_full_request()) == (1, "accepted")
    assert await run_until_not_adapted(provider, build_full_request()) == (0, "accepted")
    assert server.bodies[1] == server.bodies[2]
    assert all(text in server.bodies[1] for text in ("Be brief.", "Planned.", 'okens":100'))


@pytest.mark.parametrize(
    ("vendor", "state", "rejected_text", "error"),
    [
        ("openai-chat", {"field": "reasoning"}, "Hm.", "'messages.2': 'reasoning' is invalid"),
        ("openai-chat", {"details": [{"text": "Hm."}]}, "Hm.", "reasoning_details is invalid"),
        ("openai-chat", {"field": "content"}, "Hm.", "Unknown part type: thinking"),
        ("openai", {"type": "reasoning", "id": "rs_1"}, "rs_1", "Unsupported item: reasoning"),
        ("anthropic", {"type": "thinking"}, "Hm.", "Input tag 'thinking' does not match"),
        ("gemini", {"thoughtSignature": "AA=="}, "Hm.", 'Unknown name "thought"'),
    ],
)
async def test_rejected_reasoning_replay_is_omitted(vendor, state, rejected_text, error):
    server = RejectingServer({rejected_text: error})
    provider = server.connect(f"{vendor}:m", **GATEWAY)
    assert await run_until_not_adapted(provider, build_full_request(state)) == (1, "accepted")
    assert "call_1" in server.bodies[-1]


async def test_field_name_in_text_and_tool_schema_is_kept():
    parameters = {"type": "object", "properties": {"cache_control": {"type": "string"}}}
    request = build_request(
        Message.user('{"cache_control": 1}'), tools=(replace(TOOLS[0], parameters=parameters),)
    )
    server = RejectingServer({"ephemeral": "cache_control is not permitted"})
    assert await run_until_not_adapted(server.connect("anthropic:m"), request) == (1, "accepted")
    body = json.loads(server.bodies[-1])
    assert body["tools"][0]["input_schema"]["properties"] == parameters["properties"]
    assert body["messages"][0]["content"] == [{"type": "text", "text": '{"cache_control": 1}'}]


@pytest.mark.parametrize(
    ("model", "field", "settings"),
    [
        ("openai:m", "store", {}),
        ("openai:m", "max_output_tokens", {}),
        ("anthropic:m", "max_tokens", {}),
        ("gemini:m", "maxOutputTokens", {}),
        ("openrouter:a/m", "plugins", {}),
        ("groq:m", "seed", {"seed": 1}),
        ("groq:m", "reasoning_effort", {"reasoning_effort": "low"}),
        ("anthropic:claude-opus-5", "thinking", {"reasoning_effort": "low"}),
        ("groq:m", "stream_options", {"extra_body": {"stream_options": {"other": True}}}),
        ("openai:gpt-5", "summary", {"extra_body": {"reasoning": {"summary": "concise"}}}),
    ],
)
async def test_required_or_user_field_is_never_omitted(model, field, settings):
    server = RejectingServer({f'"{field}":': f"Unsupported parameter: {field}"})
    request = build_request(settings=ModelSettings(**settings))
    assert await run_until_not_adapted(server.connect(model), request) == (0, "bad_request")


async def test_learned_omission_does_not_remove_setting_of_another_spec():
    server = RejectingServer({'"thinking":': "thinking is not supported"})
    provider = server.connect("anthropic:claude-opus-5")
    assert await run_until_not_adapted(provider, build_request()) == (1, "accepted")
    request = build_request(settings=ModelSettings(reasoning_effort="high"))
    assert await run_until_not_adapted(provider, request) == (0, "bad_request")


@pytest.mark.parametrize(("status", "kind"), [(403, "auth"), (500, "server"), (429, "rate_limit")])
async def test_other_status_does_not_adapt_request(status, kind):
    server = RejectingServer({"stream_options": "stream_options is not supported"}, status)
    assert await run_until_not_adapted(server.connect("groq:m"), build_request()) == (0, kind)


async def test_omission_is_reverted_if_error_persists():
    server = RejectingServer({"Again.": "The reasoning of a message must be passed back."})
    provider = server.connect("groq:m")
    assert await run_until_not_adapted(provider, build_request(*CHAT_HISTORY)) == (1, "bad_request")
    await run_attempt(provider, build_request(*CHAT_HISTORY[:2], Message.user("Stop.")))
    assert ["Hm." in body for body in server.bodies] == [True, False, True]


OLD, NEW = "max_tokens", "max_completion_tokens"


@pytest.mark.parametrize(
    ("vendor", "errors", "expected_fields", "expected_kind"),
    [
        ("openai-chat", {OLD: f"Use {NEW} instead of {OLD}."}, [[OLD, NEW], [NEW]], "accepted"),
        ("openai-chat", {NEW: f"unknown {NEW}, expected {OLD}"}, [[OLD, NEW], [OLD]], "accepted"),
        ("openai-chat", {OLD: f"{OLD} is too large."}, [[OLD, NEW]], "bad_request"),
        ("openai-chat", {NEW: f"Bad argument {NEW}"}, [[OLD, NEW], [OLD]], "accepted"),
        ("openai-chat", {OLD: f"Set only one of {OLD}, {NEW}"}, [[OLD, NEW], [NEW]], "accepted"),
        ("groq", {NEW: f"{NEW} is too small."}, [[NEW]], "bad_request"),
        ("vllm", {OLD: f"{OLD} is deprecated."}, [[OLD], [NEW]], "accepted"),
        (
            "groq",
            {NEW: f"Unknown {NEW}", OLD: f"Unknown {OLD}"},
            [[NEW], [OLD], [NEW]],
            "bad_request",
        ),
    ],
)
async def test_every_request_has_output_token_limit(vendor, errors, expected_fields, expected_kind):
    server = RejectingServer(errors)
    provider = server.connect(f"{vendor}:m", **GATEWAY)
    _, kind = await run_until_not_adapted(provider, build_request())
    fields = [[name for name in json.loads(body) if name in (OLD, NEW)] for body in server.bodies]
    assert (fields, kind) == (expected_fields, expected_kind)


async def test_concurrent_requests_with_own_memos_are_all_adapted():
    async def record_outcome():
        request = replace(build_request(*CHAT_HISTORY), preamble=preamble)
        outcomes.append(await run_until_not_adapted(provider, request))

    server = RejectingServer(
        {"Hm.": "No reasoning here", "include_usage": "No stream_options here"}
    )
    provider, preamble, outcomes = server.connect("groq:m"), Preamble(), []
    async with anyio.create_task_group() as group:
        for _ in range(10):
            group.start_soon(record_outcome)
    assert outcomes == [(2, "accepted")] * 10


async def test_adapted_attempts_cost_no_retry_tokens_or_repeated_call():
    @tool
    async def send_invoice() -> str:
        """Send the invoice."""
        return "Sent."

    def select_reply(recorded):
        for field in ("stream_options", "max_completion_tokens"):
            if f'"{field}"' in json.dumps(recorded.body):
                return httpx.Response(400, json={"error": f"{field} is not allowed"})
        return "Done." if recorded.results else Reply(calls=[("send_invoice", {})])

    server = StrictServer("openai-chat", select_reply)
    spec = NodeSpec("node", tools=[send_invoice])
    loop = AgentLoop(server.connect(), tuning=Tuning(retries=0))
    result = await loop.run_node(NodeInput(spec, "Go."))
    assert (result.output, len(result.receipts), len(server.requests)) == ("Done.", 1, 4)
    assert result.usage.total_tokens == server.billed_usage.total_tokens
