"""An invalid script raises an error that names the cause."""

import pytest

from agentloop import AgentLoop, MisuseError, NodeInput, NodeSpec
from agentloop.testing import ScriptedProvider, ScriptError, call, fake_tool

JOB = NodeInput(NodeSpec("agent", tools=[fake_tool("search")]), "Go.")


def test_arguments_of_wrong_type_are_rejected():
    with pytest.raises(MisuseError, match=r"write \['Hello'\]"):
        ScriptedProvider("Hello")
    with pytest.raises(MisuseError, match="name must be a str"):
        call(fake_tool("search"))


@pytest.mark.parametrize("step", [{"name": "search"}, ["two", "chunks"], None])
async def test_step_of_wrong_type_is_rejected(step):
    with pytest.raises(ScriptError, match="Step 1 must be"):
        await AgentLoop(ScriptedProvider([step])).run_node(JOB)


@pytest.mark.parametrize("call_id", ["", "same"])
async def test_calls_that_resemble_a_restatement_are_all_delivered(call_id):
    arguments = ["{}", '{"n":1}', '{"n":1}', '{"n":', "2}"]
    calls = [*(call("search", text, id=call_id) for text in arguments), call("", '{"n":1}')]
    result = await AgentLoop(ScriptedProvider([calls, "Done."])).run_node(JOB)
    assert [(receipt.tool, receipt.arguments) for receipt in result.receipts] == [
        *[("search", value) for value in ({}, {"n": 1}, {"n": 1}, '{"n":', "2}")],
        (result.receipts[-1].tool, {"n": 1}),
    ]
    assert [receipt.status for receipt in result.receipts] == ["ok"] * 3 + ["invalid"] * 3
