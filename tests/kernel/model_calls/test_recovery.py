"""Recovery from rejected `max_tokens`, rejected media and malformed tool calls."""

import pytest

from agentloop import Media, Message
from agentloop.testing import Fault, call, fake_tool
from tests.kernel.support import Harness, get_request_text, run_script

PNG = Media("image/png", "AAAA")


@pytest.mark.parametrize(("limit", "expected_max_tokens"), [(4096, 4096), (None, 8192)])
async def test_rejected_max_tokens_is_lowered_for_later_requests(limit, expected_max_tokens):
    script = [Fault("cap_too_large", "Too many.", 400, limit=limit), call("work"), "Done."]
    harness = await run_script(script, tools=[fake_tool("work")])
    assert [request.max_tokens for request in harness.requests] == [
        16_384,
        expected_max_tokens,
        expected_max_tokens,
    ]


async def test_repeated_rejection_of_max_tokens_is_a_provider_error():
    harness = Harness(lambda _: Fault("cap_too_large", "Too many.", 400))
    assert ((await harness.run()).termination.kind, len(harness.requests)) == ("provider_error", 11)


async def test_rejected_media_is_permanently_replaced_by_a_placeholder():
    script = [call("screenshot"), Fault("media_rejected", "Too big.", 400), "Done."]
    history = [Message.user("Before:", PNG), Message.assistant("Seen.")]
    harness = await run_script(script, history=history, tools=[fake_tool("screenshot", PNG)])
    assert get_request_text(harness.requests[-1]).count("was left out") == 2
    assert "AAAA" not in harness.result.to_json()


async def test_rejected_prompt_media_is_never_removed():
    rejection = Fault("media_rejected", "Too big.", 400)
    script = [call("screenshot"), rejection, rejection]
    harness = await run_script(
        script, prompt=["Add up:", PNG], tools=[fake_tool("screenshot", PNG)]
    )
    assert PNG in harness.requests[-1].messages[0].parts
    assert harness.result.termination.kind == "provider_error"
    assert harness.result.messages[0].parts[1] == PNG


async def test_bad_tool_call_fault_is_sent_as_a_correction_up_to_the_limit():
    harness = await run_script([Fault("bad_tool_call", "Missing city.", 400)] * 4)
    assert "Missing city." in harness.requests[1].messages[-1].text
    assert harness.result.termination.kind == "invalid_output"


@pytest.mark.parametrize("limit", [16_384, 20_000])
async def test_rejected_max_tokens_is_halved_if_the_reported_limit_is_not_lower(limit):
    harness = await run_script([Fault("cap_too_large", "Too many.", 400, limit=limit), "Done."])
    assert [request.max_tokens for request in harness.requests] == [16_384, 8192]
