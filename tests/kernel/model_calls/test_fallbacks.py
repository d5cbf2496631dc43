"""Switching to a fallback model after a fault."""

import pytest

from agentloop import AttemptDiscarded, AttemptStarted, MisuseError
from agentloop.testing import Fault, Reply, ScriptedProvider, call, fake_tool
from tests.kernel.model_calls.support import SERVER_FAULT, ChunkProvider
from tests.kernel.support import run_script


@pytest.mark.parametrize(
    "faults",
    [[SERVER_FAULT] * 5, [Fault("rate_limit", "Slow.", 429)], [Fault("quota", "Empty.", 402)]],
)
async def test_fallback_remains_active_for_later_turns(faults):
    with ScriptedProvider([call("work"), "Done."], name="other:model") as fallback:
        harness = await run_script(faults, fallbacks=[fallback], tools=[fake_tool("work")])
    assert harness.result.output == "Done."
    assert harness.get_events(AttemptDiscarded)[-1].fallback == 1


async def test_each_model_is_tried_once_per_reply():
    not_found_fault = Fault("not_found", "Not found.", 404)
    with ScriptedProvider([call("work"), not_found_fault], name="other:model") as fallback:
        harness = await run_script(
            [not_found_fault, not_found_fault], fallbacks=[fallback], tools=[fake_tool("work")]
        )
    assert harness.result.termination.detail.model == "scripted:model"


async def test_truncated_reply_does_not_affect_the_fallback():
    fallback = ScriptedProvider(["Done."], name="other:model", max_output_tokens=4096)
    script = [Reply("Hal", finish="length"), Fault("quota", "Empty.", 402)]
    assert (await run_script(script, fallbacks=[fallback])).result.output == "Done."


async def test_fallback_describe_error_is_ignored_unless_it_is_a_misuse_error():
    class FailingDescribeProvider(ChunkProvider):
        async def describe(self, preamble):
            raise self.chunks[0]

    assert (
        await run_script(["Done."], fallbacks=[FailingDescribeProvider(OSError())])
    ).result.output == "Done."
    with pytest.raises(MisuseError, match="schema"):
        await run_script([], fallbacks=[FailingDescribeProvider(MisuseError("A bad schema."))])


@pytest.mark.parametrize(
    ("kind", "attempt_count"),
    [
        *((kind, 5) for kind in ("connection", "cut", "stall", "overloaded", "server")),
        *((kind, 1) for kind in ("auth", "quota", "not_found", "bad_response", "media_rejected")),
    ],
)
async def test_attempt_count_before_fallback_depends_on_the_fault_kind(kind, attempt_count):
    fallback = ScriptedProvider(["Done."], name="other:model")
    harness = await run_script([Fault(kind, "No.")] * attempt_count, fallbacks=[fallback])
    assert harness.result.output == "Done."


async def test_bad_request_does_not_use_a_fallback():
    fallback = ScriptedProvider(["Done."], name="other:model")
    harness = await run_script([Fault("bad_request", "No.", 400)], fallbacks=[fallback])
    assert (harness.result.termination.kind, fallback.requests) == ("provider_error", [])


async def test_fallbacks_are_tried_in_order():
    not_found_fault = Fault("not_found", "Not found.", 404)
    fallbacks = [ScriptedProvider([not_found_fault], name=f"{vendor}:model") for vendor in "ab"]
    harness = await run_script([not_found_fault], fallbacks=fallbacks)
    assert [event.model for event in harness.get_events(AttemptStarted)] == [
        "scripted:model",
        "a:model",
        "b:model",
    ]
