"""Reported usage above the estimate's upper bound corrects later reservations and charges."""

import pytest

from agentloop import AttemptEnded, AttemptStarted, Budget, Usage
from agentloop.testing import Reply, ScriptedProvider, call, fake_tool
from agentloop.testing.fakes.provider import count_input_tokens
from tests.budgets.texts import generate_text
from tests.kernel.budget.support import create_work_tools
from tests.kernel.support import Harness, get_request_text
from tests.kernel.tokens.support import DIGITS, get_purposes

PROSE = generate_text("prose", 20_000)
READ_TOOLS = [fake_tool("read", *(f"Page {page}." for page in range(40)))]


def build_per_character_reply(request, text="OK", calls=()):
    """Return a reply billed at one token per character, about 3 times the upper bound for prose."""
    return Reply(text, calls, usage=Usage(len(get_request_text(request)), len(text)))


def reply_with_read_call(request):
    if not request.preamble.tools:
        return build_per_character_reply(request, PROSE[: request.max_tokens])
    return build_per_character_reply(
        request, PROSE[:2_000], [call("read", {"at": len(get_request_text(request))})]
    )


def get_reserved_and_reported_input(harness, purpose):
    attempts = zip(
        harness.get_events(AttemptStarted), harness.get_events(AttemptEnded), strict=True
    )
    return [
        (started.hold.input_tokens, ended.usage.input_tokens)
        for started, ended in attempts
        if started.purpose == purpose
    ]


async def test_underestimate_is_corrected_by_reported_usage():
    def reply_to(request):
        return Reply(
            calls=[call("work", {"n": len(request.messages)})],
            usage=Usage(3 * count_input_tokens(request), 5),
        )

    harness = Harness(reply_to, tools=create_work_tools(), budget=Budget(turns=6))
    await harness.run()
    attempts = list(
        zip(harness.get_events(AttemptStarted), harness.get_events(AttemptEnded), strict=True)
    )
    assert all(
        started.hold.input_tokens >= ended.usage.input_tokens for started, ended in attempts[2:]
    )
    assert attempts[-1][0].estimate == pytest.approx(attempts[-1][1].usage.input_tokens, rel=0.05)


async def test_summary_reservation_is_calibrated_by_turn_usage():
    harness = Harness(
        reply_with_read_call, tools=READ_TOOLS, max_context=20_000, budget=Budget(turns=30)
    )
    await harness.run()
    summaries = get_reserved_and_reported_input(harness, "summary")
    assert summaries
    assert all(reserved >= reported for reserved, reported in summaries)


async def test_summary_model_reservation_is_calibrated_by_first_summary():
    summary_model = ScriptedProvider(build_per_character_reply, name="writer:model")
    harness = Harness(
        reply_with_read_call,
        tools=READ_TOOLS,
        summary_model=summary_model,
        max_context=20_000,
        budget=Budget(turns=30),
    )
    await harness.run()
    _, *later_summaries = get_reserved_and_reported_input(harness, "summary")
    assert later_summaries
    assert all(reserved >= reported for reserved, reported in later_summaries)


@pytest.mark.parametrize("limit", range(100_000, 140_000, 4_000))
async def test_summaries_do_not_exceed_token_limit(limit):
    harness = Harness(
        reply_with_read_call, tools=READ_TOOLS, max_context=20_000, budget=Budget(tokens=limit)
    )
    result = await harness.run()
    assert (result.termination.kind, result.overspent) == ("budget_exhausted", ())


async def test_incomplete_stream_charge_is_calibrated_by_turn_usage():
    incomplete_reply = Reply(PROSE[:3_000], finish=None)
    harness = Harness(
        [reply_with_read_call, reply_with_read_call, incomplete_reply, build_per_character_reply],
        tools=READ_TOOLS,
    )
    await harness.run()
    assert harness.get_events(AttemptEnded)[2].usage.output_tokens >= len(incomplete_reply.text)


@pytest.mark.parametrize("limit", [30_000, 36_000])
async def test_turn_reservation_is_calibrated_by_sample_usage(limit):
    def reply_to(request):
        return Reply("OK", usage=Usage(2 * len(get_request_text(request)), 1))

    harness = Harness(reply_to, prompt=generate_text("digits", 20_000), budget=Budget(tokens=limit))
    result = await harness.run()
    assert (len(get_reserved_and_reported_input(harness, "sample")), result.overspent) == (1, ())


@pytest.mark.parametrize("wrap_up", [False, True])
async def test_notice_reservation_is_calibrated_by_turn_usage(wrap_up):
    def reply_to(request):
        calls = [call("read", {"n": len(request.messages)})] if request.allow_tools else []
        return Reply("OK", calls, usage=Usage(10 * len(get_request_text(request)), 1))

    reserved_tokens, billed_tokens = [], []
    for turns in 3, 30:
        harness = Harness(
            reply_to, prompt=PROSE, tools=READ_TOOLS, wrap_up=wrap_up, budget=Budget(turns=turns)
        )
        await harness.run()
        reserved_tokens.append(harness.get_events(AttemptStarted)[2].hold.input_tokens)
        billed_tokens.append(10 * len(get_request_text(harness.requests[2])))
    assert reserved_tokens[0] - reserved_tokens[1] >= billed_tokens[0] - billed_tokens[1] > 0


@pytest.mark.parametrize("limit", [15_000, 30_000, 40_000])
async def test_results_are_truncated_to_budget_when_usage_exceeds_estimate(limit):
    def reply_to(request):
        calls = [call("read", {"n": len(request.messages)})] if request.allow_tools else []
        return Reply("So far.", calls, usage=Usage(2 * len(get_request_text(request)), 10))

    tools = [fake_tool("read", DIGITS[:2_000], DIGITS)]
    harness = Harness(reply_to, tools=tools, budget=Budget(tokens=limit), wrap_up=True)
    result = await harness.run()
    assert (get_purposes(harness)[-1], result.overspent) == ("wrap_up", ())
