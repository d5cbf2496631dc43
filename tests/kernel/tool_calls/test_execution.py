"""Exceptions and timeouts during tool execution."""

import asyncio

import pytest

from agentloop import ToolError
from agentloop.testing import call, fake_tool
from tests.kernel.support import Harness, get_statuses, run_script


@pytest.mark.parametrize(
    "error", [RuntimeError("boom"), SystemExit("boom"), ExceptionGroup("", [OSError("boom")])]
)
async def test_tool_exception_does_not_cancel_siblings_or_send_a_traceback_to_the_model(error):
    tools = [fake_tool("bad", error, read_only=True), fake_tool("ok", delay=5, read_only=True)]
    result = (await run_script([[call("bad"), call("ok")], "Done."], tools=tools)).result
    failed_receipt = result.receipts[0]
    assert get_statuses(result) == ["error", "ok"]
    assert failed_receipt.result.endswith(": boom")
    assert "Traceback" in failed_receipt.traceback
    assert "Traceback" not in failed_receipt.result


async def test_tool_error_has_a_message_and_no_traceback():
    error = ToolError("The server crashed.", unknown=True)
    tools = [fake_tool("read", error, read_only=True), fake_tool("write", error)]
    result = (await run_script([[call("read"), call("write")], "Done."], tools=tools)).result
    assert get_statuses(result) == ["error", "unknown"]
    assert result.receipts[0].result == "Error: The server crashed."
    assert result.receipts[0].traceback is None


async def test_unrequested_cancellation_in_a_tool_fails_only_that_call(anyio_backend_name):
    if anyio_backend_name == "trio":
        pytest.skip("only asyncio allows raising an unrequested cancellation")
    tools = [fake_tool("bad", asyncio.CancelledError(), read_only=True), fake_tool("ok")]
    result = (await run_script([[call("bad"), call("ok")], "Done."], tools=tools)).result
    assert (get_statuses(result), result.output) == (["error", "ok"], "Done.")


async def test_timeout_status_is_timeout_for_a_read_and_unknown_for_a_write():
    tools = [fake_tool("read", delay=500, read_only=True), fake_tool("write", delay=9, timeout=2)]
    result = (await run_script([[call("read"), call("write")], "Done."], tools=tools)).result
    assert [(receipt.status, round(receipt.duration)) for receipt in result.receipts] == [
        ("timeout", 120),
        ("unknown", 2),
    ]
    assert "may or may not have taken effect" in result.receipts[1].result


@pytest.mark.parametrize(
    ("errors", "expected_status"),
    [
        ([ToolError("Lost.", unknown=True), OSError("boom")], "unknown"),
        ([SystemExit(2), ToolError("No.")], "error"),
    ],
)
async def test_exception_group_gets_the_status_of_its_most_severe_error(errors, expected_status):
    tools = [fake_tool("work", BaseExceptionGroup("", errors))]
    (receipt,) = (await run_script([call("work"), "Done."], tools=tools)).result.receipts
    assert receipt.status == expected_status
    assert all(str(error) in receipt.result for error in errors)


async def test_base_exception_propagates_from_a_tool():
    class AbortSignal(BaseException): ...

    with pytest.raises(AbortSignal):
        await Harness([call("work")], tools=[fake_tool("work", AbortSignal())]).run()
