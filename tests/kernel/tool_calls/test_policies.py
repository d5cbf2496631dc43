"""Policy verdicts and policy failures."""

import anyio
import pytest

from agentloop import Tool
from agentloop.testing import call
from tests.kernel.support import get_statuses, run_script
from tests.kernel.tool_calls.support import make_approval_harness, make_publish_call


def modify_arguments_and_approve(call):
    call.arguments["n"] = 2
    return call.approve()


async def test_policy_verdicts_apply_and_allow_does_not_bypass_required_approval():
    verdicts = {"read": "allow", "write": "deny", "peek": "allow", "publish": "ask"}
    harness, _ = make_approval_harness(
        [call(name) for name in verdicts], policy=lambda call: verdicts[call.tool]
    )
    assert get_statuses(await harness.run()) == ["ok", "denied", "pending", "pending"]


async def test_policy_denial_on_resume_overrides_approval():
    verdicts = iter(["ask", "deny"])
    harness, _ = make_approval_harness(call("write"), policy=lambda call: next(verdicts))
    (pending,) = (await harness.run()).pending
    assert pending.reason == "The policy asks for approval."
    assert get_statuses(await harness.run(decisions=[pending.approve()])) == ["denied"]


async def test_async_policy_returns_decisions_without_pausing_the_run():
    prompted_values = []

    async def prompt_user(call):
        if call.reason is None:
            return "allow"
        prompted_values.append(call.arguments["n"])
        await anyio.sleep(600)
        return call.approve(remember=True) if call.arguments["n"] == 1 else call.deny("No.")

    harness, published = make_approval_harness(
        [make_publish_call(1), make_publish_call(2)], make_publish_call(1), policy=prompt_user
    )
    assert get_statuses(await harness.run()) == ["ok", "denied", "ok"]
    assert (prompted_values, published) == ([1, 2], [{"n": 1}] * 2)


@pytest.mark.parametrize(
    "faulty_policy", [lambda call: 1 / 0, lambda call: True, modify_arguments_and_approve]
)
async def test_policy_exception_or_invalid_verdict_fails_the_run_before_any_call(faulty_policy):
    policy = lambda call: faulty_policy(call) if call.tool == "peek" else "allow"  # noqa: E731
    harness, _ = make_approval_harness([call("read"), call("peek", {"n": 1})], policy=policy)
    result = await harness.run()
    assert (result.termination.kind, result.termination.detail.stage) == ("failed", "policy")
    assert (get_statuses(result), result.usage.tool_calls) == (["skipped"] * 2, 0)


async def test_policy_does_not_receive_a_null_that_stands_for_an_absent_value():
    schema, arguments = {"type": "object", "properties": {"n": {"type": "integer"}}}, []
    await run_script(
        [call("work", {"n": None}), "Done."],
        tools=[Tool("work", "", schema, lambda **values: arguments.append(values))],
        policy=lambda pending: arguments.append(pending.arguments) or "deny",
    )
    assert arguments == [{}]
