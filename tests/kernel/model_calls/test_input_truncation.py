"""Detecting a server that truncates the input without an error."""

import pytest

from agentloop import AttemptDiscarded, Budget, InputDropped, Usage
from agentloop.messages import Opaque
from agentloop.testing import Reply, call, fake_tool
from agentloop.testing.fakes.provider import count_input_tokens
from tests.kernel.support import Harness, make_tool_calling_model, run_script


@pytest.mark.parametrize("context_window", [4096, 5000])
async def test_silently_truncated_input_is_compacted_and_retried(context_window):
    generate_turn = make_tool_calling_model()

    def reply_to(request):
        turn, token_count = generate_turn(request), min(count_input_tokens(request), context_window)
        return Reply(calls=[turn], usage=Usage(token_count, 9)) if request.preamble.tools else turn

    harness = Harness(
        reply_to, tools=[fake_tool("work", "Some words here. " * 90)], budget=Budget(turns=40)
    )
    await harness.run()
    assert [event.reported for event in harness.get_events(InputDropped)] == [context_window]
    assert [event.reason for event in harness.get_events(AttemptDiscarded)] == ["context_overflow"]
    assert max(map(count_input_tokens, harness.requests[-20:])) < context_window


async def test_lower_token_count_after_reasoning_is_dropped_is_accepted():
    state = Opaque("scripted:model", {"n": 1})
    first_reply = Reply("", state=state, calls=[call("work")], usage=Usage(900, 500))
    script = [first_reply, Reply("", usage=Usage(1500, 1)), Reply("Done.", usage=Usage(1000, 2))]
    harness = await run_script(script, tools=[fake_tool("work")])
    assert harness.events[-2].reported_input == 1000


@pytest.mark.parametrize(("word_count", "reported_tokens"), [(3000, [500, 500]), (400, [50, 50])])
async def test_silent_input_truncation_is_detected_and_its_token_count_is_ignored(
    word_count, reported_tokens
):
    script = [
        Reply(calls=[call("work")], usage=Usage(reported_tokens[0], 5)),
        Reply("Done.", usage=Usage(reported_tokens[1], 5)),
    ]
    harness = await run_script(script, tools=[fake_tool("work", "word " * word_count)])
    (dropped_event,) = harness.get_events(InputDropped)
    assert dropped_event.reported == reported_tokens[1] < dropped_event.estimated / 3
    assert harness.events[-3].reported_input is None
