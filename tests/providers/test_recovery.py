"""Provider faults and the loop's recovery from them, tested through `AgentLoop`."""

import itertools
import json
import logging
from dataclasses import replace

import anyio
import httpx
import pytest
import structlog
from structlog.testing import capture_logs

from agentloop import (
    AgentLoop,
    AttemptDiscarded,
    Budget,
    InputDropped,
    Media,
    Message,
    MisuseError,
    ModelSettings,
    NodeInput,
    NodeSpec,
    TextDelta,
    tool,
)
from agentloop.events import encode_entry
from agentloop.testing import virtual_time
from agentloop.values.usage import Usage
from tests.providers.strict_protocols import DIALECTS
from tests.providers.strict_server import PROTOCOLS, Reply, StrictServer
from tests.providers.support import (
    ERROR_EVENTS,
    VENDORS,
    build_stream_handler,
    connect_mock,
    drop_final_events,
    encode_sse,
)

for_each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
SELF_HOSTED_OPTIONS = {"base_url": "http://model.test/v1"}


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return virtual_time(request.param)


@tool(read_only=True)
async def add(a: int = 0, b: int = 0) -> int:
    """Add two numbers."""
    return a + b


PARALLEL_CALLS = Reply(
    "Adding.", [("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})], "Two sums."
)


def script_replies(*replies):
    return lambda recorded: replies[min(recorded.number, len(replies) - 1)]


def encode_frames(protocol, reply, *extra_events, is_complete=True):
    dialect = DIALECTS[protocol]()
    dialect.next_binding = ("", None)
    events = dialect.iter_events(reply, Usage(50, 10), "x")
    return [
        *map(
            dialect.encode_event,
            [*(events if is_complete else drop_final_events(protocol, events)), *extra_events],
        )
    ]


def build_truncated_response(protocol, *extra_events):
    return build_stream_handler(
        *encode_frames(protocol, Reply("Half of"), *extra_events, is_complete=False)
    )(None)


async def run_agent(provider, prompt="Add.", *, budget=None, history=(), tools=(add,), **spec):
    events = []
    node_input = NodeInput(NodeSpec("node", tools=tools, **spec), prompt, history=history)
    node_input = replace(node_input, budget=budget) if budget else node_input
    return await AgentLoop(provider, on_event=events.append).run_node(node_input), events


def get_discard_reasons(events):
    return [event.reason for event in events if isinstance(event, AttemptDiscarded)]


@pytest.mark.parametrize(("first", "second"), list(itertools.product(PROTOCOLS, repeat=2)))
async def test_run_falls_back_between_any_two_protocols_after_parallel_calls(first, second):
    out_of_credit = httpx.Response(402, json={"error": {"message": "No credit."}})
    second_calls = replace(PARALLEL_CALLS, calls=[("add", {"a": 5}), ("add", {"b": 6})])
    primary = StrictServer(
        first, script_replies(PARALLEL_CALLS, second_calls, out_of_credit, "Back.")
    )
    fallback = StrictServer(second, script_replies(PARALLEL_CALLS, "Done."))
    provider = primary.connect("one")
    result, _ = await run_agent(
        provider, fallbacks=[fallback.connect("two")], instructions="Be exact."
    )
    assert result.output == "Done."
    assert fallback.requests[-1].results == ["3", "7", "5", "6", "3", "7"]
    assert fallback.requests[-1].extends_previous

    continuation, _ = await run_agent(
        provider, "More.", history=result.messages, instructions="Be exact."
    )
    assert continuation.output == "Back."
    assert primary.rejections == fallback.rejections == []


@for_each_protocol
async def test_reasoning_state_is_returned_and_usage_equals_billed_usage(protocol):
    server = StrictServer(
        protocol, script_replies(PARALLEL_CALLS, replace(PARALLEL_CALLS, text=""), "Done.")
    )
    result, _ = await run_agent(server.connect(), instructions="word " * 2000)
    assert (result.output, server.rejections) == ("Done.", [])
    assert replace(result.usage, model_calls=0, tool_calls=0) == server.billed_usage
    last = server.requests[-1]
    assert len(last.get_texts("thinking")) == (0 if protocol == "gemini" else 2)
    assert all(recorded.extends_previous for recorded in server.requests[1:])


@pytest.mark.parametrize(
    ("starts_on_claude", "expected_thinking"), [(True, [True, True]), (False, [False])]
)
async def test_thinking_budget_is_not_enabled_inside_tool_loop(starts_on_claude, expected_thinking):
    other = StrictServer("gemini", script_replies(PARALLEL_CALLS, httpx.Response(402))).connect()
    server = StrictServer(
        "anthropic",
        script_replies(PARALLEL_CALLS, "Done.") if starts_on_claude else script_replies("Done."),
    )
    claude = server.connect("claude-sonnet-4-5")
    settings = ModelSettings(reasoning_effort="low")
    result, _ = await run_agent(
        claude if starts_on_claude else other, fallbacks=[claude], settings=settings
    )
    assert (result.output, server.rejections) == ("Done.", [])
    assert ["thinking" in recorded.body for recorded in server.requests] == expected_thinking


async def test_bound_thinking_is_dropped_once_its_prefix_changes():
    server = StrictServer("anthropic", script_replies(PARALLEL_CALLS, "Done."))
    provider = server.connect()
    first, _ = await run_agent(provider, instructions="Be brief.")
    second, _ = await run_agent(provider, "More.", history=first.messages, instructions="Be long.")
    assert (second.output, server.rejections) == ("Done.", [])
    assert [len(recorded.get_texts("thinking")) for recorded in server.requests] == [0, 1, 0]


@for_each_protocol
async def test_reasoning_only_turn_keeps_history_valid(protocol):
    server = StrictServer(
        protocol, script_replies(Reply(thinking="Hm."), Reply(" \n", PARALLEL_CALLS.calls), "4")
    )
    result, _ = await run_agent(server.connect())
    assert (result.output, server.rejections) == ("4", [])


@for_each_protocol
async def test_call_with_invalid_tool_name_keeps_history_valid(protocol):
    server = StrictServer(protocol, script_replies(Reply(calls=[("multi tool.use", {})]), "Sorry."))
    result, _ = await run_agent(server.connect())
    assert (result.output, result.receipts[0].status) == ("Sorry.", "invalid")


@for_each_protocol
async def test_truncated_stream_is_discarded_and_retried(protocol):
    server = StrictServer(protocol, script_replies(build_truncated_response(protocol), "Complete."))
    result, events = await run_agent(server.connect())
    assert (result.output, get_discard_reasons(events)) == ("Complete.", ["cut"])
    assert result.usage.estimated_tokens > 0


@for_each_protocol
async def test_no_stream_prefix_produces_partial_output(protocol):
    body = b"".join(encode_frames(protocol, Reply("The whole answer.")))
    outputs = set()
    for length in range(0, len(body), 11):
        result, _ = await run_agent(
            connect_mock(
                f"{VENDORS[protocol]}:m", build_stream_handler(body[:length]), **SELF_HOSTED_OPTIONS
            )
        )
        outputs.add(result.output or result.termination.detail.kind)
    assert {"cut"} <= outputs <= {"cut", "The whole answer."}


@for_each_protocol
async def test_error_event_in_200_response_is_retried(protocol):
    server = StrictServer(
        protocol,
        script_replies(build_truncated_response(protocol, ERROR_EVENTS[protocol]), "Complete."),
    )
    result, events = await run_agent(server.connect())
    assert (result.output, get_discard_reasons(events)) == ("Complete.", ["overloaded"])


@for_each_protocol
async def test_keep_alives_do_not_reset_stall_timeout(protocol):
    async def iter_pings():
        for frame in encode_frames(protocol, Reply("Half of"), is_complete=False):
            yield frame
        while True:
            await anyio.sleep(5)
            yield b': ping\n\nevent: ping\ndata: {"type": "ping", "choices": []}\n\n'

    server = StrictServer(
        protocol, script_replies(httpx.Response(200, content=iter_pings()), "Complete.")
    )
    start = anyio.current_time()
    result, events = await run_agent(server.connect(stall_timeout=60))
    assert (result.output, get_discard_reasons(events)) == ("Complete.", ["stall"])
    assert 60 <= anyio.current_time() - start < 63


@for_each_protocol
async def test_rate_limit_is_retried_after_delay_and_not_billed(protocol):
    rate_limit_response = httpx.Response(
        429, headers={"retry-after": "40"}, json={"error": "Slow down."}
    )
    server = StrictServer(protocol, script_replies(rate_limit_response, "Done."))
    start = anyio.current_time()
    result, _ = await run_agent(server.connect())
    assert (result.output, result.usage.total_tokens) == ("Done.", server.billed_usage.total_tokens)
    assert anyio.current_time() - start == pytest.approx(40)


@pytest.mark.parametrize(
    ("code", "retry_after", "kind"),
    [("insufficient_quota", "1", "quota"), (None, "259200", "rate_limit")],
)
async def test_exhausted_quota_or_long_retry_after_is_not_retried(code, retry_after, kind):
    error = {"error": {"message": "No.", "code": code}}
    server = StrictServer(
        "openai-chat",
        lambda _: httpx.Response(429, headers={"retry-after": retry_after}, json=error),
    )
    result, _ = await run_agent(server.connect())
    assert (result.termination.detail.kind, len(server.requests)) == (kind, 1)


@for_each_protocol
async def test_refusal_terminates_run_without_output(protocol):
    result, _ = await run_agent(
        StrictServer(protocol, script_replies(Reply("No", finish="refusal"))).connect()
    )
    assert (result.termination.kind, result.output) == ("refused", None)


@for_each_protocol
async def test_unknown_finish_reason_is_provider_error(protocol):
    server = StrictServer(
        protocol, script_replies(replace(PARALLEL_CALLS, finish="unknown_reason"))
    )
    result, _ = await run_agent(server.connect())
    assert (result.termination.kind, result.receipts) == ("provider_error", ())
    assert "unknown_reason" in result.termination.message
    assert result.usage.total_tokens >= server.billed_usage.total_tokens


@pytest.mark.parametrize(
    ("protocol", "failure"),
    [
        ("anthropic", replace(PARALLEL_CALLS, finish="schema_enforcement_failed")),
        ("gemini", Reply(finish="MALFORMED_FUNCTION_CALL")),
        ("openai-chat", httpx.Response(400, json={"error": {"code": "tool_use_failed"}})),
    ],
)
async def test_tool_call_rejected_by_vendor_is_reported_to_model(protocol, failure):
    server = StrictServer(protocol, script_replies(failure, "Corrected."))
    result, _ = await run_agent(server.connect())
    assert (result.output, result.receipts) == ("Corrected.", ())
    assert "malformed" in server.requests[1].text
    assert result.usage.total_tokens == server.billed_usage.total_tokens


async def test_paused_turn_is_continued():
    replies = iter([Reply("Searching.", finish="pause_turn"), Reply("Found.")])
    provider = connect_mock(
        "anthropic:m",
        lambda request: build_stream_handler(*encode_frames("anthropic", next(replies)))(request),
    )
    assert (await run_agent(provider))[0].output == "Found."


@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses", "anthropic"])
@pytest.mark.parametrize("arguments", ["", '{"a": 1'])
async def test_call_truncated_by_max_tokens_is_not_executed(protocol, arguments):
    server = StrictServer(
        protocol, script_replies(Reply("", [("add", arguments)], finish="length"), "No.")
    )
    result, _ = await run_agent(server.connect(), settings=ModelSettings(max_tokens=50))
    assert [receipt.status for receipt in result.receipts] == ["invalid"]
    assert (result.output, server.rejections) == ("No.", [])


@for_each_protocol
async def test_reasoning_that_exhausts_max_tokens_is_output_truncation(protocol):
    server = StrictServer(protocol, script_replies(Reply("Too late.", thinking="hm " * 999)))
    result, _ = await run_agent(server.connect(), settings=ModelSettings(max_tokens=50))
    assert result.termination.kind == "output_truncated"


@for_each_protocol
async def test_rejected_media_is_replaced_by_placeholder(protocol):
    @tool(read_only=True)
    async def take_screenshot() -> Media:
        """Take a screenshot."""
        return Media.from_bytes(b"\x89PNG", "image/png")

    def select_reply(recorded):
        if "iVBORw==" in json.dumps(recorded.body):
            return httpx.Response(400, json={"error": {"message": "Could not process image"}})
        return "No image." if recorded.results else Reply(calls=[("take_screenshot", {})])

    server = StrictServer(protocol, select_reply)
    result, _ = await run_agent(server.connect(), tools=[take_screenshot])
    assert (result.output, len(server.requests), server.rejections) == ("No image.", 3, [])


async def test_rejected_reasoning_state_is_dropped():
    first, _ = await run_agent(
        StrictServer("anthropic", script_replies(PARALLEL_CALLS, "Done.")).connect()
    )
    new_server = StrictServer("anthropic", script_replies("Fine."))
    result, _ = await run_agent(new_server.connect(), "More.", history=first.messages)
    assert (result.output, len(new_server.rejections)) == ("Fine.", 1)


async def test_max_tokens_is_lowered_to_model_limit():
    def select_reply(recorded):
        error = (
            f"max_tokens: {recorded.max_tokens} > 4096, "
            "which is the maximum allowed number of tokens"
        )
        return (
            httpx.Response(400, json={"error": {"message": error}})
            if recorded.max_tokens > 4096
            else "Ok."
        )

    server = StrictServer("anthropic", select_reply)
    assert (await run_agent(server.connect()))[0].output == "Ok."
    assert [recorded.max_tokens for recorded in server.requests] == [16_384, 4096]


async def test_max_tokens_exceeding_context_window_is_lowered_without_compaction():
    server = StrictServer("openai-chat", script_replies("Ok."), window=8000)
    result, _ = await run_agent(server.connect(), "word " * 2000)
    assert (result.output, server.overflow_count) == ("Ok.", 1)
    assert server.requests[0].text.count("word") == 2000


@pytest.mark.parametrize(
    ("error_message", "accepted_field"),
    [
        (
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.",
            "max_completion_tokens",
        ),
        ("Extra inputs are not permitted: max_completion_tokens", "max_tokens"),
    ],
)
async def test_unknown_server_receives_both_limit_fields_until_it_rejects_one(
    error_message, accepted_field
):
    rejection = httpx.Response(400, json={"error": {"message": error_message}})
    server = StrictServer("openai-chat", script_replies(rejection, "Ok."))
    assert (await run_agent(server.connect()))[0].output == "Ok."
    limit_fields = [
        [key for key in recorded.body if key.startswith("max_")] for recorded in server.requests
    ]
    assert limit_fields == [["max_tokens", "max_completion_tokens"], [accepted_field]]


async def test_silent_input_truncation_is_detected():
    provider = connect_mock(
        "openai-chat:m",
        build_stream_handler(*encode_frames("openai-chat", Reply("Hi."))),
        **SELF_HOSTED_OPTIONS,
    )
    _, events = await run_agent(provider, "word " * 5000)
    assert [event.reported for event in events if isinstance(event, InputDropped)] == [50]


@for_each_protocol
async def test_surrogate_pair_split_across_deltas_is_joined(protocol):
    reply = Reply("a\ud83d\ude42b\ud83dc")  # sent two characters at a time
    result, events = await run_agent(
        connect_mock(
            f"{VENDORS[protocol]}:m", build_stream_handler(*encode_frames(protocol, reply))
        )
    )
    assert result.output == "a🙂b\ufffdc"
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == result.output
    assert all(encode_entry(event) for event in events if not isinstance(event, TextDelta))


async def repeat_block(block):
    while True:
        await anyio.lowlevel.checkpoint()
        yield block


@pytest.mark.parametrize(
    ("build_body", "cause"),
    [
        (lambda: b"<html><style>p{}</style><h1>Sign in to the proxy</h1>", "Sign in to the proxy"),
        (lambda: b'{"object": "list", "data": []}', "not an event stream"),
        (lambda: repeat_block(b"<p>More</p>\n" * 999), "not an event stream"),
        (lambda: repeat_block(b"x" * 65_536), "line or event of the stream exceeded 16 MiB"),
        (lambda: repeat_block(b"data: " + b"x" * 65_536 + b"\n"), "exceeded 16 MiB"),
        (
            lambda: repeat_block(encode_sse({"choices": [{"delta": {"content": "x" * 65_536}}]})),
            "characters",
        ),
        (
            lambda: repeat_block(encode_sse({"padding": "x" * 999_999})),
            "The stream exceeded 256 MiB",
        ),
        (lambda: encode_sse({"choices": [{"delta": {"content": 5}}]}), "violates the protocol"),
    ],
)
async def test_invalid_200_response_fails_without_retry_and_reports_cause(build_body, cause):
    server = StrictServer("openai-chat", lambda _: httpx.Response(200, content=build_body()))
    result, _ = await run_agent(server.connect())
    assert (result.termination.detail.kind, len(server.requests)) == ("bad_response", 1)
    assert cause in result.termination.message


async def test_infinite_error_body_is_truncated():
    def serve_error_page(request):
        return httpx.Response(403, content=repeat_block(b"<p>Blocked by policy</p>" * 99))

    detail = (await run_agent(connect_mock("anthropic:m", serve_error_page)))[0].termination.detail
    assert (detail.kind, detail.status, len(detail.message)) == ("auth", 403, 1000)
    assert detail.message.startswith("Blocked by policy")


@for_each_protocol
@pytest.mark.parametrize("status", [200, 401, 500])
async def test_secrets_are_redacted_from_result_logs_and_journal(protocol, status, caplog):
    secrets = ["sk-key-3f9a1c77", "gateway-8d2b5e10", "extra-6c4e9a32"]

    def echo_headers(request):
        error = json.dumps({"error": {"message": f"Bad request: {dict(request.headers)}"}})
        return httpx.Response(status, text=f"data: {error}\n\n" if status == 200 else error)

    provider = connect_mock(
        f"{VENDORS[protocol]}:m",
        echo_headers,
        api_key=secrets[0],
        headers={"X-Auth": f"Id {secrets[1]}"},
    )
    settings = ModelSettings(extra_headers={"X-Token": secrets[2]})
    structlog.configure()
    try:
        with capture_logs() as logs, caplog.at_level(logging.DEBUG):
            result, events = await run_agent(provider, settings=settings)
    finally:
        structlog.reset_defaults()
    all_output = (
        f"{provider!r} {settings!r} {result!r} {logs} {caplog.text} {[*map(encode_entry, events)]}"
    )
    assert logs
    assert result.termination.message.count("***") == 3
    assert not [secret for secret in secrets if secret in all_output]


async def test_hosted_tools_are_rejected_under_token_limit():
    server = StrictServer("anthropic", script_replies("Hi."))
    settings = ModelSettings(extra_body={"tools": [{"type": "web_search_20250305", "name": "w"}]})
    with pytest.raises(MisuseError, match="hosted tools"):
        await run_agent(server.connect(), budget=Budget(tokens=9000), settings=settings)
    assert not server.requests


@for_each_protocol
async def test_history_starting_with_assistant_message_is_accepted(protocol):
    first, _ = await run_agent(
        StrictServer("openai-chat", script_replies(PARALLEL_CALLS, "Done.")).connect("other")
    )
    server = StrictServer(protocol, script_replies("Fine."))
    history = [Message.assistant("Hello."), *first.messages[1:]]
    result, _ = await run_agent(server.connect(), history=history)
    assert (result.output, server.rejections) == ("Fine.", [])


@for_each_protocol
@pytest.mark.parametrize("is_in_stream", [False, True])
async def test_safety_block_has_no_retry_or_fallback(protocol, is_in_stream):
    event = {"type": "error", "error": {"code": "cyber_policy", "message": "Blocked."}}
    response = (
        build_truncated_response(protocol, event)
        if is_in_stream
        else httpx.Response(403, json=event)
    )
    primary, fallback = (StrictServer(protocol, script_replies(r)) for r in (response, "Done."))
    result, _ = await run_agent(primary.connect(), fallbacks=[fallback.connect("other")])
    assert (result.termination.kind, len(primary.requests), fallback.requests) == ("refused", 1, [])


async def test_forbidden_retry_goes_to_fallback():
    response = httpx.Response(529, headers={"x-should-retry": "false"})
    primary, fallback = (StrictServer("anthropic", script_replies(r)) for r in (response, "Done."))
    result, _ = await run_agent(primary.connect(), fallbacks=[fallback.connect("other")])
    assert (result.output, len(primary.requests)) == ("Done.", 1)


def connect_with_tokens(protocol, is_accepted, get_token=None):
    """Return a provider whose tokens are consecutive numbers, and the list of those it sent."""

    async def handle_request(request):
        if request.method == "GET":
            return httpx.Response(404)
        sent_tokens.append(token := int(request.headers["authorization"].split()[1]))
        await anyio.sleep(1)
        if not is_accepted(token):
            return httpx.Response(401, json={"error": {"message": "The token has expired."}})
        return build_stream_handler(*encode_frames(protocol, Reply("Done.")))(request)

    sent_tokens, numbers = [], map(str, itertools.count())
    api_key = get_token or (lambda: next(numbers))
    model = f"{VENDORS[protocol]}:m"
    return connect_mock(model, handle_request, api_key=api_key, **SELF_HOSTED_OPTIONS), sent_tokens


@for_each_protocol
async def test_each_expired_token_is_replaced(protocol):
    provider, sent_tokens = connect_with_tokens(protocol, lambda token: token % 2)
    for _ in range(2):
        result, events = await run_agent(provider)
        assert (result.output, get_discard_reasons(events)) == ("Done.", ["request_adapted"])
    assert sent_tokens == [0, 1, 2, 3]


@pytest.mark.parametrize(("first_valid_token", "kind"), [(20, "completed"), (99, "provider_error")])
async def test_each_concurrent_run_retries_401_once(first_valid_token, kind):
    async def record_run():
        result, events = await run_agent(provider)
        outcomes.append((result.termination.kind, get_discard_reasons(events)))

    provider, sent_tokens = connect_with_tokens("openai-chat", lambda t: t >= first_valid_token)
    outcomes = []
    async with anyio.create_task_group() as task_group:
        for _ in range(20):
            task_group.start_soon(record_run)
    assert (outcomes, len(sent_tokens)) == ([(kind, ["request_adapted"])] * 20, 40)


def build_status_error(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


@pytest.mark.parametrize(
    ("cause", "is_transient"),
    [
        (TimeoutError(), True),
        (ConnectionResetError(), True),
        (ExceptionGroup("", [httpx.ReadError("")]), True),
        (type("RefreshError", (Exception,), {"retryable": True})(), True),
        (build_status_error(503), True),
        (build_status_error(400), False),
        (FileNotFoundError(), False),
    ],
)
async def test_token_function_is_retried_only_after_transient_error(cause, is_transient):
    def get_token():
        if causes:
            raise RuntimeError("No token.") from causes.pop()
        return "1"

    causes = [cause]
    provider, _ = connect_with_tokens("openai-chat", bool, get_token)
    result, _ = await run_agent(provider)
    assert (result.output or result.termination.detail.kind) == (
        "Done." if is_transient else "auth"
    )
