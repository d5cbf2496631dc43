"""Detecting infinite loops of tool calls."""

from itertools import cycle

import pytest

from agentloop import (
    Budget,
    ErrorStreak,
    LoopWarning,
    RepeatCycle,
    RepeatedSearchQuery,
    RepeatedToolCall,
    ToolContext,
    Tuning,
    tool,
)
from agentloop.testing import call, fake_tool
from tests.kernel.support import Harness, get_request_text, make_tool_calling_model, run_script


def make_cycling_model(*steps):
    script = cycle(steps)
    return lambda request: next(script)


def get_loop_detection(result):
    """Return the signal, tool name, repetition count and receipt count of a detected loop."""
    detail = result.termination.detail
    assert result.termination.kind == "loop_detected"
    return detail.signal, detail.tool, detail.count, len(result.receipts)


@pytest.mark.parametrize("cycle_length", [1, 2, 3, 4])
async def test_cycle_warns_after_three_repetitions_and_stops_after_five(cycle_length):
    harness = Harness(
        make_cycling_model(*(call("work", {"n": index}) for index in range(cycle_length))),
        tools=[fake_tool("work")],
    )
    assert get_loop_detection(await harness.run()) == ("repeat_cycle", "work", 5, 5 * cycle_length)
    notice_counts = [get_request_text(request).count("<notice>") for request in harness.requests]
    assert notice_counts == [0] * 3 * cycle_length + [1] * 2 * cycle_length
    assert [warning.detail.count for warning in harness.get_events(LoopWarning)] == [3]
    assert all(harness.get_extension_flags())
    assert "<notice>" not in harness.result.to_json()


async def test_cycle_detection_ignores_key_and_call_order():
    first_batch = [call("a", '{"x": 1, "y": 2}'), call("b", "{broken")]
    second_batch = [call("b", "{broken"), call("a", '{"y":2,"x":1}')]
    harness = Harness(
        make_cycling_model(second_batch, first_batch), tools=[fake_tool("a"), fake_tool("b")]
    )
    assert get_loop_detection(await harness.run()) == ("repeat_cycle", "a", 5, 10)
    assert harness.result.termination.detail.arguments == '{"x":1,"y":2}'


@pytest.mark.parametrize("exempt", [[], ["poll"]])
async def test_changing_poll_result_is_progress_even_if_the_difference_is_truncated(exempt):
    poll = fake_tool("poll", *(f"{'x' * 2000}{index}{'x' * 2000}" for index in range(10, 30)))
    script = [call("poll"), call("sleep")] * 20 + ["Done."]
    options = {"detectors": [RepeatCycle(exempt=exempt)], "tuning": Tuning(result_bytes=500)}
    harness = await run_script(script, tools=[poll, fake_tool("sleep")], **options)
    assert (harness.result.output, harness.get_events(LoopWarning)) == ("Done.", [])


@pytest.mark.parametrize(
    "detectors", [(), [RepeatCycle(exempt=["wor*"]), ErrorStreak(tools=["other"])]]
)
async def test_detectors_can_be_disabled_or_restricted_to_specific_tools(detectors):
    tools = [fake_tool("work", OSError())]
    harness = Harness(
        make_cycling_model(call("work")), tools=tools, detectors=detectors, budget=Budget(turns=12)
    )
    assert (await harness.run()).termination.kind == "max_turns"


async def test_error_streak_is_detected_regardless_of_arguments():
    harness = Harness(
        make_tool_calling_model(), tools=[fake_tool("work", *[OSError()] * 7, "ok", OSError())]
    )
    assert get_loop_detection(await harness.run()) == ("error_streak", "work", 8, 16)
    assert [warning.detail.count for warning in harness.get_events(LoopWarning)] == [6, 6]


async def test_repeated_call_is_detected_regardless_of_results():
    script = [call("work", {"n": 1}), call("work", {"n": 2}), call("work", {"n": 2})]
    harness = await run_script(
        script, tools=[fake_tool("work", 1, 2, 3)], detectors=[RepeatedToolCall(2)]
    )
    assert get_loop_detection(harness.result) == ("repeated_tool_call", "work", 2, 3)
    assert harness.result.termination.detail.arguments == '{"n":2}'
    assert harness.get_events(LoopWarning) == []


@pytest.mark.parametrize(
    "queries",
    [
        ["Oslo weather", "weather OSLO", "oslo weather today", "weather in Oslo?", "Oslo"],
        ["奥斯陆的天气", "奥斯陆天气", "奥斯陆的天气如何", "今天奥斯陆的天气", "天气奥斯陆"],
    ],
)
async def test_similar_search_queries_are_detected(queries):
    unrelated_calls = [
        call("search", {"query": "Oslo food"}),
        call("search", {"q": "", "n": 1}),
        call("search", "{"),
    ]
    script = [
        *unrelated_calls,
        *(
            step
            for query in queries
            for step in (call("work", {"q": query}), call("search", {"query": query}))
        ),
    ]
    tools = [fake_tool("search"), fake_tool("work")]
    harness = await run_script(script, tools=tools, detectors=[RepeatedSearchQuery(["search"])])
    assert get_loop_detection(harness.result) == ("repeated_search_query", "search", 5, 13)
    assert harness.result.termination.detail.query == queries[-1]
    assert len(harness.get_events(LoopWarning)) == 1


async def test_calls_without_new_evidence_are_detected():
    evidence_per_call = iter([["a"], ["a"], ["a", "b"], ["b"], [], ["a"]])

    @tool
    async def work(n: int, ctx: ToolContext[None]) -> str:
        ctx.report_evidence(*next(evidence_per_call))
        return f"page {n}"

    assert get_loop_detection(await Harness(make_tool_calling_model(), tools=[work]).run()) == (
        "no_new_evidence",
        "work",
        3,
        6,
    )


async def test_resumed_run_stops_again_until_it_is_steered():
    harness = Harness([call("work")] * 5 + ["Done."], tools=[fake_tool("work")])
    assert get_loop_detection(await harness.run()) == get_loop_detection(await harness.run())
    async with harness.loop.stream(harness.job) as run:
        run.steer("That is enough; answer.")
        async for _ in run:
            pass
    assert run.result.output == "Done."
