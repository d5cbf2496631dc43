"""Sample calls: small billed requests that measure the token count of new text.

A sample is required if the estimate's upper bound would terminate the run. It is optional if it
could only raise `max_tokens`.
"""

from dataclasses import replace

import pytest

from agentloop import (
    AttemptStarted,
    Budget,
    DefaultContext,
    ModelSettings,
    NodeSpec,
    RetryStorm,
    Sampled,
    SharedBudget,
    TextDelta,
    Usage,
)
from agentloop.context import Size
from agentloop.kernel.tokens.estimator import get_billed_text
from agentloop.testing import Fault, Reply, ScriptedProvider, call, fake_tool
from agentloop.testing.fakes.provider import count_input_tokens
from agentloop.tools import delegate
from tests.budgets.texts import generate_text
from tests.kernel.support import Harness, get_request_text, run_script
from tests.kernel.tokens.support import DIGITS, get_purposes

SMALL_BUDGET = Budget(tokens=15_000)


def create_digit_reading_run(sample_reply="OK", **options):
    """Return a harness whose model reads `DIGITS` with a tool and then completes."""

    def reply_to(request):
        if request.is_sample:
            return sample_reply(request) if callable(sample_reply) else sample_reply
        return call("read") if len(request.messages) == 1 else "Done."

    return Harness(
        reply_to, **{"tools": [fake_tool("read", DIGITS)], "budget": SMALL_BUDGET} | options
    )


def reply_with_token_per_character(request):
    return Reply("OK", usage=Usage(len(get_request_text(request)), 1))


@pytest.mark.parametrize("is_shared", [False, True])
async def test_result_is_sent_untruncated_if_sample_lowers_upper_bound(is_shared):
    shared_options = {"budget": None, "shared_budgets": [SharedBudget("pool", SMALL_BUDGET)]}
    harness = create_digit_reading_run(**shared_options if is_shared else {})
    result = await harness.run()
    first, sample, last = harness.requests
    assert (result.output, get_purposes(harness)) == ("Done.", ["turn", "sample", "turn"])
    assert DIGITS in get_request_text(last)
    assert last.messages[: len(first.messages)] == first.messages
    assert count_input_tokens(sample) < count_input_tokens(last) / 8
    assert (
        count_input_tokens(last)
        <= harness.get_events(Sampled)[0].high
        < 1.3 * count_input_tokens(last)
    )
    assert result.usage.input_tokens == sum(map(count_input_tokens, harness.requests))


@pytest.mark.parametrize("parameter_name", ["prompt", "instructions"])
async def test_first_request_is_sampled(parameter_name):
    harness = await run_script(["Done."], budget=SMALL_BUDGET, **{parameter_name: DIGITS})
    assert (harness.result.output, get_purposes(harness)) == ("Done.", ["sample", "turn"])


async def test_sample_reply_is_excluded_from_run():
    reply = Reply("Never shown.", [call("read")])
    harness = create_digit_reading_run(reply)
    result = await harness.run()
    assert len(result.receipts) == 1
    assert [delta.text for delta in harness.get_events(TextDelta)] == ["Done."]
    assert not any(
        reply.text in get_request_text(source) for source in (result, harness.requests[-1])
    )


async def test_sample_request_keeps_settings_and_has_no_tools():
    settings = ModelSettings(extra_body={"provider": {"zdr": True}})
    harness = create_digit_reading_run(settings=settings)
    await harness.run()
    sample = harness.requests[1]
    assert (sample.preamble.settings, sample.preamble.tools) == (settings, ())
    assert sample.max_tokens == 16


@pytest.mark.parametrize(
    "sample_reply",
    [reply_with_token_per_character, Reply("OK", usage=None), Reply("OK", usage=Usage(10, 1))],
    ids=["high count", "no usage", "implausible count"],
)
async def test_unhelpful_sample_terminates_run_and_is_not_repeated(sample_reply):
    harness = create_digit_reading_run(sample_reply)
    result = await harness.run()
    assert (result.termination.kind, result.text) == ("budget_exhausted", "")
    assert result.termination.detail.used == result.usage.total_tokens
    assert replace(await harness.run(), revision=result.revision) == result
    assert get_purposes(harness) == ["turn", "sample"]
    assert (await harness.run(budget=Budget(tokens=50_000))).output == "Done."


async def test_incomplete_sample_is_retried_while_turn_remains_affordable():
    replies = iter([Reply("O", finish=None), "OK"])
    assert (await create_digit_reading_run(lambda request: next(replies)).run()).output == "Done."
    harness = create_digit_reading_run(Reply("O", finish=None))
    result = await harness.run()
    assert result.termination.kind == "budget_exhausted"
    assert result.termination.detail.used == result.usage.total_tokens < 15_000 - 5_000


@pytest.mark.parametrize(
    ("limit", "last_purpose", "termination_kind"),
    [(15_000, "sample", "budget_exhausted"), (30_000, "turn", "completed")],
)
async def test_sample_is_retried_only_if_required_and_below_retry_storm_threshold(
    limit, last_purpose, termination_kind
):
    server_fault = Fault("server", "Oops.", 500)
    harness = create_digit_reading_run(
        server_fault, detectors=[RetryStorm(2)], budget=Budget(tokens=limit)
    )
    assert (await harness.run()).termination.kind == termination_kind
    assert get_purposes(harness) == ["turn", "sample", last_purpose]


@pytest.mark.parametrize(
    ("options", "expected_calls"),
    [
        ({"budget": Budget(tokens=5_000)}, 1),
        ({"budget": Budget(tokens=15_000, model_calls=2)}, 1),
        ({"budget": Budget(tokens=100_000)}, 2),
        ({"budget": Budget(output_tokens=2_000)}, 2),
        ({"budget": None}, 2),
        ({"counts_tokens": True}, 2),
        ({"counts_tokens": True, "budget": Budget(tokens=30_000)}, 2),
    ],
)
async def test_sample_is_skipped_if_it_cannot_affect_outcome(options, expected_calls):
    harness = create_digit_reading_run(**options)
    await harness.run()
    assert get_purposes(harness) == ["turn"] * expected_calls


async def test_sample_is_skipped_if_provider_omits_usage():
    script = [Reply(calls=[call("read")], usage=None)]
    harness = await run_script(script, tools=[fake_tool("read", DIGITS)], budget=SMALL_BUDGET)
    assert get_purposes(harness) == ["turn"]


@pytest.mark.parametrize("counts_tokens", [False, True])
async def test_uncertain_estimate_does_not_lower_max_tokens(counts_tokens):
    harness = create_digit_reading_run(budget=Budget(tokens=30_000), counts_tokens=counts_tokens)
    await harness.run()
    assert harness.requests[-1].max_tokens == 16_384


async def test_optional_sample_is_skipped_if_turn_would_become_unaffordable():
    harness = create_digit_reading_run(reply_with_token_per_character, budget=Budget(tokens=24_500))
    assert ((await harness.run()).output, get_purposes(harness)) == ("Done.", ["turn", "turn"])


async def test_lowered_max_tokens_alone_does_not_trigger_sample():
    harness = await run_script(
        ["Done."], prompt=generate_text("prose", 20_000), budget=SMALL_BUDGET
    )
    assert [
        (attempt.purpose, attempt.lowered) for attempt in harness.get_events(AttemptStarted)
    ] == [("turn", True)]


async def test_wrap_up_remains_affordable_after_unhelpful_sample():
    harness = create_digit_reading_run(
        reply_with_token_per_character, wrap_up=True, budget=Budget(tokens=22_000)
    )
    result = await harness.run()
    assert get_purposes(harness) == ["turn", "sample", "wrap_up"]
    assert (result.termination.kind, result.text) == ("budget_exhausted", "Done.")
    assert result.usage.total_tokens <= 22_000


async def test_sample_measurement_persists_across_resume():
    auth_fault = Fault("auth", "No.", 401)
    harness = Harness([auth_fault, "Done."], prompt=DIGITS, budget=SMALL_BUDGET)
    assert (await harness.run()).termination.kind == "provider_error"
    assert (await harness.run()).output == "Done."
    assert get_purposes(harness) == ["sample", "turn", "turn"]


async def test_sample_measurement_is_invalidated_by_changed_instructions():
    harness = Harness([Fault("auth", "No.", 401)], prompt=DIGITS, budget=Budget(tokens=9_000))
    await harness.run()
    result = await harness.run(spec=replace(harness.job.spec, instructions=DIGITS))
    assert result.termination.kind == "budget_exhausted"
    assert get_purposes(harness) == ["sample", "turn"]


async def test_failed_sample_is_retried_on_resume():
    replies = iter([Fault("auth", "No.", 401), "OK"])
    harness = create_digit_reading_run(lambda request: next(replies))
    assert (await harness.run()).termination.kind == "budget_exhausted"
    assert (await harness.run()).output == "Done."


async def test_optional_sample_does_not_delay_fallback():
    rate_limit_fault = Fault("rate_limit", "Slow down.", 429, retry_after=60)
    fallback = ScriptedProvider(["Done."], name="spare:model")
    budget = Budget(tokens=30_000, seconds=3)
    harness = Harness(
        lambda request: rate_limit_fault, prompt=DIGITS, fallbacks=[fallback], budget=budget
    )
    assert (await harness.run()).output == "Done."


async def test_optional_sample_does_not_consume_limited_model_calls():
    script = [call("read"), call("read"), "Done."]
    tools = [fake_tool("read", DIGITS, "No more.")]
    harness = await run_script(script, tools=tools, budget=Budget(tokens=30_000, model_calls=3))
    assert harness.result.output == "Done."


async def test_sample_without_usage_does_not_lower_calibrated_reservation():
    def reply_to(request):
        usage = Usage(2 * len(get_request_text(request)), 10)
        if request.is_sample:
            return Reply("OK", usage=None)
        return Reply(calls=[call("read", {"n": len(request.messages)})], usage=usage)

    tools = [fake_tool("read", DIGITS[:2_000], DIGITS)]
    harness = Harness(reply_to, tools=tools, budget=Budget(tokens=42_000))
    result = await harness.run()
    assert (get_purposes(harness), result.overspent) == (["turn", "turn", "sample"], ())
    reserved_tokens = harness.get_events(AttemptStarted)[-1].hold.input_tokens
    assert reserved_tokens > 2 * len(get_request_text(harness.requests[-1]))


async def test_sample_is_skipped_if_strategy_estimates_exactly():
    class ExactContext(DefaultContext):
        def estimate(self, message, model):
            return Size(*[len(get_billed_text(message))] * 2)

    harness = create_digit_reading_run(context_strategy=ExactContext())
    assert (await harness.run()).termination.kind == "budget_exhausted"
    assert get_purposes(harness) == ["turn"]


def create_verbose_model(tool_name, call_count, answer):
    """Return a model that makes one batch of calls, then writes `answer` up to `max_tokens`."""

    def reply_to(request):
        if request.is_sample or not request.allow_tools:
            return "In short."
        if not any(message.results for message in request.messages):
            return [call(tool_name, {"task": f"Part {n}"}) for n in range(call_count)]
        output = answer[: 4 * request.max_tokens]
        return Reply(output, finish="stop" if output == answer else "length")

    return reply_to


@pytest.mark.parametrize("kind", ["digits", "chinese"])
@pytest.mark.parametrize("size", [8_000, 30_000])
async def test_children_with_sampled_results_stay_within_limit_and_wrap_up(kind, size):
    tools = [fake_tool("read", generate_text(kind, size), read_only=True)]
    for limit in range(15_000, 90_000, 3_000):
        model = ScriptedProvider(
            create_verbose_model("read", 1, generate_text("prose", 36_000)), name="child:model"
        )
        delegate_tools = [delegate(NodeSpec("child", model=model, tools=tools))]
        harness = Harness(
            create_verbose_model("child", 4, "Done."),
            tools=delegate_tools,
            budget=Budget(tokens=limit),
        )
        result = await harness.run()
        assert result.usage.total_tokens <= limit
        assert result.output == "Done."
        assert all(child.text for child in result.children)
