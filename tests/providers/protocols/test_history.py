"""Role order in requests, for servers whose chat templates restrict it."""

import json
import random
import re
from dataclasses import replace
from itertools import pairwise

import httpx
import pytest

from agentloop import AgentLoop, NodeInput, NodeSpec
from agentloop.messages import Media, Message, ToolCall, ToolResult
from tests.providers.strict_server import PROTOCOLS, StrictServer
from tests.providers.support import (
    VENDORS,
    build_request,
    capture_request_body,
    connect_mock,
    run_attempt,
)

PNG = Media.from_bytes(b"\x89PNG", "image/png")
GATEWAY = {"base_url": "http://gateway.test/v1"}
ALTERNATION_ERROR = {"error": {"message": "Conversation roles must alternate user/assistant/..."}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def get_items(body):
    return body.get("messages") or body.get("input") or body["contents"]


def format_roles(body):
    """Return a letter for each item: system, user, assistant, call or result."""

    def get_letter(item):
        text = json.dumps(item)
        if re.search(r"tool_call_id|function_call_output|tool_result|functionResponse", text):
            return "r"
        if re.search(r"tool_calls|function_call|tool_use|functionCall", text):
            return "c"
        return item["role"].replace("model", "assistant")[0]

    return "".join(map(get_letter, get_items(body)))


def is_alternating(body):
    return re.fullmatch(r"s?u((cr)*au)*(cr)*", format_roles(body)) is not None


def generate_history(generator):
    messages = []
    for index in range(8):
        text, media = f"text{index}", [PNG] * generator.randrange(2)
        messages += generator.choice(
            [
                [Message.user(text, *media)],
                [Message.assistant(text)],
                [
                    Message("assistant", (ToolCall(f"id{index}", "plan", "{}"),)),
                    Message("tool", (ToolResult(f"id{index}", "plan", text, media=tuple(media)),)),
                ],
            ]
        )
        yield tuple(messages)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_any_history_alternates_and_extends_previous_request(protocol, seed):
    def handle_request(request):
        if not is_alternating(body := json.loads(request.content)):
            return httpx.Response(400, json=ALTERNATION_ERROR)
        bodies.append(body)
        return server.handle_request(request)

    bodies, server = [], StrictServer(protocol, lambda _: "Ok.")
    provider = connect_mock(f"{VENDORS[protocol]}:m", handle_request, **GATEWAY)
    first = build_request(Message.assistant("Hello."), instructions="Be brief.")
    assert (await run_attempt(provider, first)).fault.kind == "request_adapted"
    for messages in generate_history(random.Random(seed)):
        request = replace(first, messages=(*first.messages, *messages))
        assert (await run_attempt(provider, request)).finish == "stop"
    assert re.findall(r"text(\d)", json.dumps(bodies[-1])) == list("01234567")
    # A final "Continue." is not a part of the history, so a user message can replace it.
    for earlier, later in pairwise(server.requests):
        assert later.text.startswith(earlier.text.removesuffix("Continue."))

    await run_attempt(provider, replace(request, memo={}))
    assert bodies[-1] == bodies[-2]
    await run_attempt(provider, first)
    assert "text0" not in json.dumps(bodies[-1])


@pytest.mark.parametrize(
    ("model", "options", "expected_roles"),
    [
        ("ollama:m", {}, "u"),
        ("groq:m", {}, "u"),
        ("openai-chat:m", GATEWAY, "u"),
        ("openai:m", GATEWAY, "u"),
        ("anthropic:m", GATEWAY, "u"),
        ("openai-chat:m", {}, "uu"),
        ("anthropic:m", {}, "uu"),
    ],
)
async def test_user_messages_are_merged_except_for_model_vendors(model, options, expected_roles):
    request = build_request(Message.user("A"), Message.user("B"))
    assert format_roles(await capture_request_body(model, request, **options)) == expected_roles


async def test_merged_text_stays_a_string_unless_there_is_media():
    messages = (Message.user("A"), Message.user("B"), Message.user(PNG))
    [text_item] = get_items(await capture_request_body("vllm:m", build_request(*messages[:2])))
    [media_item] = get_items(await capture_request_body("vllm:m", build_request(*messages)))
    assert text_item["content"] == "A\n\nB"
    assert [part.get("text") for part in media_item["content"]] == ["A\n\nB", None]


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, "System role not supported"),
        (400, "Developer instruction is not enabled for this model"),
        (500, "Conversation roles must alternate user/assistant/..."),
    ],
)
@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_instructions_move_to_user_message_without_system_role(protocol, status, error):
    def select_reply(recorded):
        return httpx.Response(status, json={"error": error}) if recorded.system else "Ok."

    server = StrictServer(protocol, select_reply)
    spec = NodeSpec("node", instructions="Be brief.")
    result = await AgentLoop(server.connect()).run_node(NodeInput(spec, "Go."))
    assert (result.output, len(server.requests)) == ("Ok.", 2)
    last = server.requests[-1]
    assert (format_roles(last.body), last.text.split()) == ("u", ["Be", "brief.", "Go."])


async def test_persistent_template_error_is_not_retried():
    server = StrictServer("openai-chat", lambda _: httpx.Response(500, json=ALTERNATION_ERROR))
    spec = NodeSpec("node", instructions="Be brief.")
    result = await AgentLoop(server.connect()).run_node(NodeInput(spec, "Go."))
    assert (result.termination.detail.kind, len(server.requests)) == ("server", 2)
