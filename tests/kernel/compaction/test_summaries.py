"""Summary requests: their model, settings and budget, and the validation of their replies."""

import pytest

from agentloop import AttemptDiscarded, Budget, Compacted, ModelSettings, NodeSpec, RetryStorm
from agentloop.context import Plan
from agentloop.testing import Fault, Reply, ScriptedProvider, fake_tool
from agentloop.testing.fakes.provider import count_input_tokens
from tests.kernel.compaction.support import (
    LOW_OUTPUT_LIMIT,
    REMOVAL_MARKER,
    SENTENCE,
    CharacterCountContext,
    build_history,
    build_overflow_fault,
    build_prose_history,
    build_text,
    create_long_run,
    is_summary_request,
    run_with_strategy,
)
from tests.kernel.support import Harness, get_request_text, make_tool_calling_model, run_script

SERVER_FAULT = Fault("server", "Oops.", 500)


@pytest.mark.parametrize(
    "summary",
    [
        "",
        SENTENCE * 400,
        Reply("Half", finish="length"),
        Reply("No.", finish="refusal"),
        SERVER_FAULT,
    ],
    ids=["empty", "oversized", "truncated", "refused", "failing"],
)
async def test_invalid_summary_is_replaced_by_removal_marker(summary):
    harness = create_long_run(make_tool_calling_model(summary=summary), detectors=())
    assert (await harness.run()).termination.kind == "max_turns"
    assert {entry.summary for entry in harness.get_events(Compacted)} == {None}
    assert get_request_text(harness.requests[-1]).count(REMOVAL_MARKER) == 1


async def test_valid_summary_is_retained_after_later_invalid_summary():
    summaries, reply_to_turn = iter(["The first summary."]), make_tool_calling_model()
    harness = create_long_run(
        lambda request: reply_to_turn(request) if request.preamble.tools else next(summaries, ""),
        turns=300,
    )
    await harness.run()
    assert [entry.summary for entry in harness.get_events(Compacted) if entry.dropped][:3] == [
        "The first summary.",
        None,
        None,
    ]
    assert "The first summary." in get_request_text(harness.requests[-1])


@pytest.mark.parametrize(
    ("plan", "summary_tokens", "is_accepted"),
    [
        (Plan(summarise=1), 99, True),
        (Plan(summarise=1), 100, False),
        (None, 450, True),
        (None, 790, False),
    ],
    ids=["smaller", "not smaller", "within input limit", "no tokens remain for steps"],
)
async def test_summary_must_be_smaller_than_its_steps_and_within_input_limit(
    plan, summary_tokens, is_accepted
):
    options = {
        "summary": build_text(summary_tokens),
        "history": build_history(30),
        "max_context": 2000,
    }
    harness = await run_with_strategy(CharacterCountContext(plan=plan), **options)
    assert [entry.summary for entry in harness.get_events(Compacted)] == [
        build_text(summary_tokens) if is_accepted else None
    ]
    assert count_input_tokens(harness.requests[0]) <= 2000


async def test_summary_is_discarded_if_stream_raises_after_finish():
    class FailingProvider(ScriptedProvider):
        async def stream(self, request):
            async for chunk in super().stream(request):
                yield chunk
            raise ValueError("Damaged.")

    options = {
        "summary_model": FailingProvider(["A summary."]),
        "history": build_history(30),
        "max_context": 2000,
    }
    harness = await run_with_strategy(CharacterCountContext(), **options)
    assert harness.result.usage.model_calls == 2
    assert REMOVAL_MARKER in get_request_text(harness.requests[0])


async def test_earlier_summary_over_input_limit_is_replaced_by_removal_marker():
    options = {"history": build_history(30, 99), "max_context": 2000, "settings": LOW_OUTPUT_LIMIT}
    harness = await run_with_strategy(
        CharacterCountContext(), build_overflow_fault(), summary=build_text(450), **options
    )
    turn_texts = [
        get_request_text(request) for request in harness.requests if not is_summary_request(request)
    ]
    assert [(build_text(450) in text, REMOVAL_MARKER in text) for text in turn_texts] == [
        (True, False),
        (False, True),
    ]


async def test_repeated_summary_failures_trigger_retry_storm():
    harness = create_long_run(
        make_tool_calling_model(summary=SERVER_FAULT),
        detectors=[RetryStorm(2, seconds=1)],
        context_window=2000,
    )
    harness.job.spec.tools[0].function._delay = 5
    assert (await harness.run()).termination.kind == "retry_storm"


async def test_unaffordable_summary_is_skipped():
    harness = await run_script(
        ["Done."], history=build_prose_history(), context_window=8000, budget=Budget(tokens=3000)
    )
    assert [(entry.summary, bool(entry.dropped)) for entry in harness.get_events(Compacted)] == [
        (None, True)
    ]
    assert (harness.result.output, len(harness.result.messages)) == ("Done.", 82)


async def test_summary_is_skipped_if_its_output_limit_is_too_low():
    harness = await run_with_strategy(
        CharacterCountContext(), summary="Short.", history=build_history(4), max_context=200
    )
    assert [REMOVAL_MARKER in get_request_text(request) for request in harness.requests] == [True]


async def test_first_summary_is_skipped_if_it_would_consume_wrap_up_headroom():
    options = {"history": build_history(30), "max_context": 2000, "tools": [fake_tool("work")]}
    harness = await run_with_strategy(
        CharacterCountContext(), budget=Budget(model_calls=1), wrap_up=True, **options
    )
    assert (harness.result.output, len(harness.requests)) == ("Done.", 1)


@pytest.mark.parametrize(("window", "expected_calls"), [(4000, 1), (1000, 1), (100, 0)])
async def test_summary_request_stays_within_summary_model_window(window, expected_calls):
    summary_model = ScriptedProvider(["A summary."], name="cheap:model", context_window=window)
    harness = await run_script(
        ["Done."], history=build_prose_history(), context_window=8000, summary_model=summary_model
    )
    assert len(summary_model.requests) == expected_calls == harness.result.usage.model_calls - 1
    assert all(
        count_input_tokens(request) + request.max_tokens <= window
        for request in summary_model.requests
    )
    assert ("A summary." in get_request_text(harness.requests[0])) == bool(expected_calls)


async def test_headers_and_routing_are_forwarded_only_to_summaries_by_same_model():
    headers, other_model = {"x-tenant": "7"}, ScriptedProvider(["A summary."], name="other:model")
    routing = {"provider": {"zdr": True}, "inference_geo": "us"}
    settings = ModelSettings(extra_headers=headers, extra_body=routing | {"tool_choice": "any"})
    options = {"history": build_history(30), "max_context": 2000, "settings": settings}
    same_model_run = await run_with_strategy(CharacterCountContext(), **options)
    await run_with_strategy(CharacterCountContext(), summary_model=other_model, **options)
    summary_requests = (same_model_run.requests[0], other_model.requests[0])
    assert [request.preamble.settings.extra_headers for request in summary_requests] == [
        headers,
        {},
    ]
    assert [request.preamble.settings.extra_body for request in summary_requests] == [routing, {}]


async def test_partial_text_is_discarded_only_after_compaction():
    harness = Harness(
        [Reply(["Half", "way"], delay=1), "A summary.", "Done."], history=build_prose_history()
    )
    assert (await harness.run(budget=Budget(seconds=1.5))).text == "Half"
    await harness.run(budget=None, spec=NodeSpec("main", max_context=4000))
    event_types = [event.type for event in harness.get_events(Compacted | AttemptDiscarded)]
    assert event_types == ["compacted", "attempt_discarded"]
