"""Resending opaque provider state in later requests."""

from agentloop.messages import Opaque
from agentloop.testing import Fault, Reply, call, fake_tool
from tests.kernel.support import run_script


def get_state_numbers(request):
    return [
        part.state.data["n"]
        for message in request.messages
        for part in message.parts
        if getattr(part, "state", None)
    ]


def make_reasoning_reply(number, issuer="scripted:model", bound=True):
    state = Opaque(issuer, {"n": number}, bound)
    return Reply(calls=[call("work", {"n": number})], reasoning="Hmm.", state=state)


async def test_bound_state_is_resent_only_while_its_prefix_is_unchanged():
    tools = [fake_tool("work")]
    script = [
        make_reasoning_reply(1),
        make_reasoning_reply(2, bound=False),
        make_reasoning_reply(3, "other", False),
        make_reasoning_reply(4),
        "Done.",
    ]
    original = await run_script(script, tools=tools)
    assert get_state_numbers(original.requests[-1]) == [1, 2, 4]
    same_prefix = await run_script(["Done."], tools=tools, history=original.result.messages)
    assert get_state_numbers(same_prefix.requests[0]) == [1, 2, 4]
    changed_prefix = await run_script(
        ["Done."], tools=tools, instructions="New.", history=original.result.messages
    )
    assert get_state_numbers(changed_prefix.requests[0]) == [2]
    other_issuer = await run_script(
        ["Done."], tools=tools, history=original.result.messages, issuer="other"
    )
    assert get_state_numbers(other_issuer.requests[0]) == [3]


async def test_rejected_state_is_dropped_and_retried_once():
    rejection = Fault("state_rejected", "Bad signature.", 400)
    harness = await run_script(
        [make_reasoning_reply(1), rejection, rejection], tools=[fake_tool("work")]
    )
    assert [get_state_numbers(request) for request in harness.requests] == [[], [1], []]
    assert harness.result.termination.kind == "provider_error"
