"""Tool calls with an unknown tool name or invalid arguments."""

import pytest

from agentloop import Tool, tool
from agentloop.testing import call, fake_tool
from tests.kernel.support import run_script


@pytest.mark.parametrize(
    ("tool_call", "arguments", "expected_message"),
    [
        (call("wether", {"city": "Oslo"}), {"city": "Oslo"}, "Call one of: read_result, weather."),
        (call("", "{}"), {}, "no tool 'unnamed'"),
        (call("weather", {"city": []}), {"city": []}, "city: Input should be a valid string"),
        (call("weather", ""), {}, "city: Field required"),
        (call("weather", {"city": "a", "x": 1}), {"city": "a", "x": 1}, "x: Extra inputs"),
        (call("weather", '{"city": "Os'), '{"city": "Os', "not a valid JSON object"),
        (call("weather", '["Oslo"]'), '["Oslo"]', "not a JSON object"),
        (call("weather", '{"city": NaN}'), '{"city": NaN}', "not a valid JSON object"),
    ],
)
async def test_invalid_call_is_not_executed_and_its_result_describes_the_error(
    tool_call, arguments, expected_message
):
    @tool
    async def weather(city: str) -> str:
        pytest.fail("the tool was executed with invalid arguments")

    harness = await run_script([tool_call, "Done."], tools=[weather])
    (receipt,) = harness.result.receipts
    assert (receipt.status, receipt.arguments, receipt.permission) == ("invalid", arguments, None)
    assert expected_message in harness.requests[1].messages[-1].results[0].text
    assert harness.result.usage.tool_calls == 0


async def test_unknown_tool_error_lists_the_ten_most_similar_names():
    tools = [fake_tool(f"tool_{index}") for index in range(40)] + [fake_tool("weather")]
    (receipt,) = (await run_script([call("wether"), "Done."], tools=tools)).result.receipts
    assert "one of: weather, " in receipt.result
    assert receipt.result.count(",") == 9


async def test_parser_exception_marks_the_call_invalid():
    broken_tool = Tool("broken", "", {"type": "object"}, print, parse=lambda text: {}["key"])
    (receipt,) = (await run_script([call("broken"), "Done."], tools=[broken_tool])).result.receipts
    assert (receipt.status, "KeyError" in receipt.result) == ("invalid", True)
