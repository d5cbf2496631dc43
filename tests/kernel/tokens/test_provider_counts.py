"""When the kernel calls `Provider.count_tokens`, and how it uses the count."""

from math import inf

import anyio
import pytest

from agentloop import AttemptStarted, Budget, CallFinished
from agentloop.testing import FakeContext, call, fake_tool
from tests.kernel.budget.support import build_fixed_usage_reply
from tests.kernel.support import Harness, run_script
from tests.kernel.tokens.support import DIGITS


@pytest.mark.parametrize("counts_tokens", [True, False])
async def test_provider_count_is_used_near_limit(counts_tokens):
    harness = Harness(
        ["Done."], prompt="1 2 3 " * 900, budget=Budget(tokens=2600), counts_tokens=counts_tokens
    )
    assert ((await harness.run()).termination.kind == "completed") is counts_tokens


async def test_provider_count_is_not_requested_far_from_limit():
    harness = Harness(["Done."], budget=Budget(tokens=100_000))
    count_requests = []
    harness.provider.count_tokens = count_requests.append
    await harness.run()
    assert count_requests == []


@pytest.mark.parametrize(
    ("budget", "expected_counted"),
    [
        (Budget(output_tokens=2000), [False, False]),
        (Budget(tokens=10_000), [True, False]),
        (Budget(input_tokens=2800, tokens=900_000), [True, True]),
    ],
    ids=["input unlimited", "until usage calibrates the estimate", "one limit remains near"],
)
async def test_provider_count_is_requested_while_estimate_error_could_exceed_limit(
    budget, expected_counted
):
    options = {"tools": [fake_tool("work")], "context_strategy": FakeContext()}
    harness = await run_script(
        [build_fixed_usage_reply(call("work")), "Done."],
        budget=budget,
        counts_tokens=True,
        **options,
    )
    assert [
        event.counted is not None for event in harness.get_events(AttemptStarted)
    ] == expected_counted


async def test_one_count_serves_window_check_and_budget_and_bounds_reservation():
    options = {"context_strategy": FakeContext(9000), "context_window": 8000}
    harness, unused_counts = Harness(["Done."], budget=Budget(tokens=6000), **options), [2000, 2000]

    async def count_tokens(request):
        return unused_counts.pop()

    harness.provider.count_tokens = count_tokens
    await harness.run()
    (started,) = harness.get_events(AttemptStarted)
    assert (unused_counts, started.counted) == ([2000], 2000)
    assert 2000 <= started.hold.input_tokens < 2100


async def test_tool_result_is_stored_before_count_tokens_is_called():
    script = [build_fixed_usage_reply(call("work")), "Done."]
    harness = Harness(script, tools=[fake_tool("work")], budget=Budget(input_tokens=2000))
    stored_result_counts = []

    async def count_tokens(request):
        entries = await harness.loop.store.load("r")
        stored_result_counts.append(sum(isinstance(entry, CallFinished) for entry in entries))
        return 100

    harness.provider.count_tokens = count_tokens
    await harness.run()
    assert stored_result_counts == [0, 1]


@pytest.mark.parametrize(("stall_timeout", "expected_timeout"), [(5, 5), (300, 60)])
async def test_count_tokens_times_out(stall_timeout, expected_timeout):
    harness = Harness(["Done."], budget=Budget(tokens=4000), stall_timeout=stall_timeout)
    harness.provider.count_tokens = lambda request: anyio.sleep(inf)
    with anyio.fail_after(expected_timeout + 1):
        assert (await harness.run()).output == "Done."


async def test_failing_count_tokens_is_called_once_per_turn():
    count_requests = []

    async def count_tokens(request):
        count_requests.append(request)
        raise OSError

    harness = Harness(["Done."], prompt=DIGITS, budget=Budget(tokens=23_000, model_calls=1))
    harness.provider.count_tokens = count_tokens
    assert ((await harness.run()).output, len(count_requests)) == ("Done.", 1)
