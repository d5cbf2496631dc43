"""Repeating a write call whose status is `unknown`."""

import anyio
import pytest

from agentloop import Message, ToolContext, ToolError, tool
from agentloop.testing import call, fake_tool
from tests.kernel.support import Harness, get_statuses, run_script


@pytest.mark.parametrize(
    ("idempotent", "expected_repeat_status"), [(False, "pending"), (True, "ok")]
)
async def test_repeating_an_unknown_call_requires_approval_unless_idempotent(
    idempotent, expected_repeat_status
):
    def make_pay_tool():
        return fake_tool("pay", ToolError("Lost.", unknown=True), "Paid.", idempotent=idempotent)

    repeated_call, other_call = call("pay", {"n": 1}), call("pay", {"n": 2})
    harness = Harness(
        [[repeated_call, other_call, repeated_call], "Done."],
        tools=[make_pay_tool()],
        policy=lambda call: "allow",
    )
    assert get_statuses(await harness.run()) == ["unknown", "ok", expected_repeat_status]


async def test_unknown_call_in_history_requires_approval_until_a_repeat_succeeds():
    pay = fake_tool("pay", ToolError("Lost.", unknown=True), "Paid.")
    first_harness = await run_script([call("pay"), "Unsure."], tools=[pay])
    harness = Harness(
        [call("pay"), call("pay"), "Done."], tools=[pay], history=first_harness.result.messages
    )
    (pending,) = (await harness.run()).pending
    assert "may already have taken effect" in pending.reason
    assert get_statuses(await harness.run(decisions=[pending.approve()])) == ["ok", "ok"]
    later_harness = await run_script(
        [call("pay"), "Done."], tools=[pay], history=harness.result.messages
    )
    assert get_statuses(later_harness.result) == ["ok"]


async def test_idempotent_repeat_reuses_its_key_for_equivalent_arguments():
    idempotency_keys = []

    @tool(idempotent=True, timeout=1)
    async def charge(amount: float, ctx: ToolContext[None], note: str | None = None) -> None:
        idempotency_keys.append(ctx.idempotency_key)
        await anyio.sleep(5 if len(idempotency_keys) < 3 else 0)

    equivalent_arguments = [
        {"amount": 5},
        {"amount": 5.0},
        {"amount": "5", "note": None},
        {"amount": 5},
    ]
    harness = await run_script(
        [*(call("charge", arguments) for arguments in equivalent_arguments), "Done."],
        tools=[charge],
    )
    assert get_statuses(harness.result) == ["unknown", "unknown", "ok", "ok"]
    assert idempotency_keys[0] == idempotency_keys[1] == idempotency_keys[2]

    for arguments, expected_status in [({"amount": 5.0}, "pending"), ({"amount": 6}, "ok")]:
        history = [
            Message.user("Pay."),
            Message("assistant", (call("charge", id="a"), call("charge", {"amount": 5}, id="b"))),
        ]
        later_harness = Harness(
            [call("charge", arguments), "Done."], tools=[charge], history=history
        )
        assert get_statuses(await later_harness.run()) == [expected_status]
