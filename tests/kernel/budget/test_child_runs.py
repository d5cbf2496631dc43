"""Division of a parent's budget among concurrent child runs."""

import anyio
import pytest

from agentloop import AttemptStarted, Budget, CallFinished, ModelSettings, ToolContext, Usage, tool
from agentloop.testing import FakeContext, Fault, Reply, SeededClock, call, fake_tool
from agentloop.tools import delegate
from tests.kernel.budget.support import (
    DELEGATE_CALL,
    LONG_TEXT,
    REPLY_TOKENS,
    build_fixed_usage_reply,
    create_child_spec,
)
from tests.kernel.support import make_tool_calling_model, run_script

RATE_LIMIT_FAULT = Fault("rate_limit", "Slow.", 429, retry_after=5)


def compute_headroom(result_count, request_tokens=1100, max_tokens=1024):
    """Return the tokens that are set aside for a parent's next call or for a wrap-up."""
    return request_tokens + 320 * result_count + max_tokens


CHILD_BUDGET = 20_000 - REPLY_TOKENS - compute_headroom(1)


def get_child_attempts(harness, child_name):
    return [event for event in harness.get_events(AttemptStarted) if event.path == (child_name,)]


async def run_staggered_siblings(script, late_reply="Found.", root_options=(), **options):
    """Run two children, started one second apart, and return the first attempt of each."""
    first_spec = create_child_spec(script, "first", tools=[fake_tool("work", delay=5)], **options)

    @tool(timeout=None)
    async def run_both(ctx: ToolContext[None]) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(ctx.run_child, first_spec, "Look.")
            await anyio.sleep(1)
            await ctx.run_child(create_child_spec([late_reply], "late"), "Look.")

    options = {"budget": Budget(tokens=20_000), "context_strategy": FakeContext()}
    options.update(root_options)
    harness = await run_script(
        [build_fixed_usage_reply(call("run_both")), "Done."], tools=[run_both], **options
    )
    return get_child_attempts(harness, "first")[0], get_child_attempts(harness, "late")[0]


@pytest.mark.parametrize(
    ("batch", "max_tokens", "options"),
    [
        ([DELEGATE_CALL], None, {}),
        ([DELEGATE_CALL], 200, {}),
        ([DELEGATE_CALL, call("work")], None, {}),
        ([DELEGATE_CALL, DELEGATE_CALL], None, {}),
        (
            [DELEGATE_CALL, DELEGATE_CALL],
            None,
            {"tools": [fake_tool("work", read_only=True)], "wrap_up": False},
        ),
    ],
)
async def test_children_share_remaining_budget_minus_parent_headroom(batch, max_tokens, options):
    spec = create_child_spec(lambda _: Reply("Found.", delay=1), **options)
    harness = await run_script(
        [build_fixed_usage_reply(*batch), "Done."],
        tools=[delegate(spec), fake_tool("work")],
        budget=Budget(tokens=15_000),
        settings=ModelSettings(max_tokens=max_tokens),
        context_strategy=FakeContext(),
    )
    available = 15_000 - REPLY_TOKENS - compute_headroom(len(batch), max_tokens=max_tokens or 1024)
    child_count = batch.count(DELEGATE_CALL)
    reserved = [event.hold.total_tokens for event in get_child_attempts(harness, "child")]
    assert reserved == [available // child_count] * child_count


async def test_small_share_is_raised_to_minimum_output_tokens():
    harness = await run_script(
        [build_fixed_usage_reply(*[DELEGATE_CALL] * 8), "Done."],
        tools=[delegate(create_child_spec(lambda _: Reply("Found.", delay=1)))],
        budget=Budget(tokens=9000),
        context_strategy=FakeContext(),
    )
    meets_minimum = [
        event.hold.output_tokens >= event.estimate for event in get_child_attempts(harness, "child")
    ]
    assert meets_minimum == [True] * 8


@pytest.mark.parametrize(
    ("script", "options", "unavailable_tokens"),
    [
        ([RATE_LIMIT_FAULT], {}, 0),
        ([build_fixed_usage_reply(call("work"))], {}, REPLY_TOKENS + compute_headroom(1)),
        ([build_fixed_usage_reply(call("work"))], {"wrap_up": False}, REPLY_TOKENS),
        (
            [build_fixed_usage_reply(call("no"), call("no")), RATE_LIMIT_FAULT],
            {},
            REPLY_TOKENS + compute_headroom(2),
        ),
        ([build_fixed_usage_reply(), RATE_LIMIT_FAULT], {}, REPLY_TOKENS + compute_headroom(1)),
        (
            [build_fixed_usage_reply(call("no")), Reply("So far.", delay=5)],
            {"budget": Budget(turns=2)},
            REPLY_TOKENS,
        ),
    ],
    ids=[
        "no reply yet",
        "tool running",
        "wrap-up disabled",
        "has tool results",
        "no tool results",
        "wrap-up in progress",
    ],
)
async def test_reservation_excludes_headroom_for_sibling_wrap_up(
    script, options, unavailable_tokens
):
    settings = ModelSettings(max_tokens=5000)
    _, late_attempt = await run_staggered_siblings(
        [*script, "Found."], settings=settings, **options
    )
    assert late_attempt.hold.total_tokens == (CHILD_BUDGET - unavailable_tokens) // 2


@pytest.mark.parametrize("max_tokens", [1000, 5000])
async def test_reservation_excludes_sibling_call_in_flight_and_its_wrap_up_headroom(max_tokens):
    settings = ModelSettings(max_tokens=max_tokens)
    first_attempt, late_attempt = await run_staggered_siblings(
        [Reply("Found.", delay=5)], settings=settings
    )
    reserved = first_attempt.hold.total_tokens
    assert late_attempt.hold.total_tokens == min(
        CHILD_BUDGET // 2, CHILD_BUDGET - reserved - compute_headroom(1, request_tokens=reserved)
    )


async def test_blocked_call_starts_when_sibling_reservation_is_settled():
    first_attempt, late_attempt = await run_staggered_siblings(
        [build_fixed_usage_reply(call("work"), delay=3), "Found."], wrap_up=False
    )
    assert late_attempt.at - first_attempt.at == 3


async def test_tool_result_is_stored_before_waiting_for_sibling():
    write_delays = []

    def record_write_delay(event):
        if isinstance(event, CallFinished):
            write_delays.append(SeededClock().now() - event.at)

    # The next call needs over half of the remaining budget. A limit on `output_tokens` does not
    # trigger `count_tokens`.
    script = [Reply(calls=[call("work")], usage=Usage(1000, 1500)), "Found."]
    root_options = {"budget": Budget(output_tokens=4000), "on_event": record_write_delay}
    await run_staggered_siblings(script, Reply("Found.", delay=60), root_options, wrap_up=False)
    assert write_delays == [0, 0]


async def test_wrap_up_with_large_result_reserves_at_most_its_share():
    spec = create_child_spec(
        make_tool_calling_model(), tools=[fake_tool("work", LONG_TEXT * 7, read_only=True, delay=1)]
    )
    budget = Budget(tokens=14_000, output_tokens=900_000)
    harness = await run_script(
        [[DELEGATE_CALL] * 2, "Done."], tools=[delegate(spec)], budget=budget
    )
    first_wrap_up, _ = [
        event for event in get_child_attempts(harness, "child") if event.purpose == "wrap_up"
    ]
    assert 2000 < first_wrap_up.hold.total_tokens < 7000
