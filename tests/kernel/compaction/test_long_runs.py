"""Invariants that hold across repeated compactions."""

import random
from itertools import count

import anyio
from hypothesis import given, settings
from hypothesis import strategies as st

from agentloop import AttemptStarted, Budget, Compacted, DefaultContext, Tuning
from agentloop.context import Plan
from agentloop.messages import Opaque
from agentloop.testing import FakeContext, Reply, call, fake_tool, virtual_time
from agentloop.testing.fakes.provider import count_input_tokens
from tests.kernel.compaction.support import (
    SENTENCE,
    build_prose_history,
    create_long_run,
    run_with_strategy,
)
from tests.kernel.support import Harness, get_request_text


def get_turn_requests(harness):
    return [request for request in harness.requests if request.preamble.tools]


async def test_long_run_stubs_then_summarizes_and_retains_task():
    harness = create_long_run()
    result = await harness.run()
    compactions = harness.get_events(Compacted)
    assert compactions[0].stubbed
    assert compactions[0].dropped == 0
    assert "A summary." in {entry.summary for entry in compactions}
    assert all(entry.after < 0.5 * entry.before for entry in compactions)
    assert sum(harness.get_extension_flags()) > 0.85 * len(harness.requests)
    for request in harness.requests:
        assert count_input_tokens(request) + request.max_tokens <= 8000
        assert request.preamble.instructions == "Be brief."
        assert "A file.Do the task." in get_request_text(request)
    assert all(
        request.messages[-1].results[0].text == SENTENCE * 12
        for request in get_turn_requests(harness)[1:-31]
    )
    assert len(result.messages) == 301
    assert {receipt.result for receipt in result.receipts} == {SENTENCE * 12}
    assert result.usage.model_calls == len(harness.requests) > 150


async def test_steering_and_one_warning_are_retained_outside_summary():
    harness = create_long_run(turns=400)
    async with harness.loop.stream(harness.job) as run:
        async for _ in run:
            if len(harness.requests) == 3 and isinstance(harness.events[-1], AttemptStarted):
                run.steer("Use metric.")
    last_request_text = get_request_text(harness.requests[-1])
    assert ("Use metric." in last_request_text, last_request_text.count("running low")) == (True, 1)
    assert harness.get_events(Compacted)[-1].at >= next(
        event.at for event in harness.events if getattr(event, "type", "") == "noticed"
    )
    assert all(
        "running low" not in get_request_text(request)
        for request in harness.requests
        if not request.preamble.tools
    )


async def test_compaction_deduplicates_identical_notices():
    harness = await run_with_strategy(
        FakeContext(),
        *(Reply(calls=[call("work", {"n": n})], usage=None) for n in range(10)),
        tools=[fake_tool("work", delay=1)],
        budget=Budget(turns=20, seconds=40),
        tuning=Tuning(warn_at=0.1),
        max_context=2000,
    )
    notice_counts = [get_request_text(request).count("running low") for request in harness.requests]
    assert (max(notice_counts), notice_counts[-1]) == (2, 1)


async def test_history_rewrite_permanently_drops_bound_reasoning():
    request_numbers, prefixes = count(), {}

    def reply_to(request):
        for index, message in enumerate(request.messages):
            if message.role == "assistant" and message.parts[0].state:
                assert prefixes[message.parts[0].state.data["n"]] == request.messages[:index]
        prefixes[number := next(request_numbers)] = request.messages
        state = Opaque("scripted:model", {"n": number}, bound=True)
        return (
            Reply(calls=[call("work", {"n": number})], state=state)
            if request.preamble.tools
            else "A summary."
        )

    harness = create_long_run(reply_to, turns=60)
    await harness.run()
    assert len(harness.get_events(Compacted)) > 1
    assert harness.requests[-1].messages[-2].parts[0].state is not None


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 1 << 32))
def test_any_plan_produces_valid_history(seed):
    rng, call_numbers = random.Random(seed), count()

    class RandomPlanContext(DefaultContext):
        def plan(self, steps, target):
            return Plan(*(rng.randint(-1, len(steps) + 1) for _ in range(2)))

    def reply_to(request):
        if not request.preamble.tools:
            return rng.choice(["", "A summary."])
        for result in request.messages[-1].results:
            assert "characters hidden" not in result.text
        calls = [call("work", {"n": next(call_numbers)}) for _ in range(rng.randint(0, 4))]
        return Reply(SENTENCE * rng.randint(0, 3) if calls else "", calls)

    async def run_scenario():
        tools = [fake_tool("work", *(SENTENCE * rng.randint(0, 30) for _ in range(100)))]
        options = {
            "context_strategy": RandomPlanContext(),
            "max_context": 2000,
            "tuning": Tuning(corrections=99),
        }
        harness = Harness(
            reply_to,
            history=build_prose_history(rng.randint(0, 4)),
            tools=tools,
            budget=Budget(turns=25),
            **options,
        )
        await harness.run()  # the harness validates the history of each request
        assert harness.get_events(Compacted)
        assert all("Do the task." in get_request_text(request) for request in harness.requests)

    backend, options = virtual_time("asyncio")
    anyio.run(run_scenario, backend=backend, backend_options=options)
