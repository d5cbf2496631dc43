"""Estimates of reasoning parts, and the use of estimates to detect truncated input."""

import pytest

from agentloop import DefaultContext, InputDropped, Message, Usage
from agentloop.kernel.tokens.estimator import estimate_message
from agentloop.messages import Opaque, Reasoning, Text
from agentloop.testing import Reply
from tests.budgets.texts import generate_text
from tests.kernel.support import Harness, run_script
from tests.kernel.tokens.support import DIGITS


async def test_reasoning_omitted_from_request_adds_no_tokens():
    with_reasoning = Message("assistant", (Reasoning(generate_text("prose", 3_200)), Text("Yes.")))
    sizes = [
        DefaultContext().estimate(message, "a:model")
        for message in (with_reasoning, Message.assistant("Yes."))
    ]
    assert sizes[0] == sizes[1]
    paused_reply = Reply(state=Opaque("other", {}), finish="pause")
    assert len((await run_script([paused_reply, "Done."])).requests[1].messages) == 1


def test_reply_with_hidden_reasoning_is_not_counted_twice():
    parts = (Reasoning("", Opaque("a:b", {})), Text(generate_text("prose", 8_000)))
    visible_size = estimate_message(Message("assistant", parts), "a:b")
    billed_size = estimate_message(
        Message("assistant", parts, output_tokens=visible_size.likely + 3_000), "a:b"
    )
    assert 3_000 <= billed_size.high - visible_size.high < 3_000 + visible_size.likely / 4


@pytest.mark.parametrize(
    ("reported_tokens", "is_dropped"), [(5_010, False), (4_096, True), (3_000, True)]
)
async def test_low_token_count_for_digits_is_not_reported_as_dropped_input(
    reported_tokens, is_dropped
):
    harness = Harness(
        lambda request: Reply("Done.", usage=Usage(reported_tokens, 1)), prompt=DIGITS
    )
    await harness.run()
    assert bool(harness.get_events(InputDropped)) == is_dropped
