"""The agent loop: turns, tool results and the turn limit."""

from dataclasses import dataclass
from datetime import date

import anyio
import pytest

from agentloop import (
    AgentLoop,
    Budget,
    IncompleteError,
    Message,
    NodeInput,
    NodeSpec,
    ToolContext,
    Usage,
    Workflow,
    tool,
)
from agentloop.testing import Reply, ScriptedProvider, ScriptError, call, fake_tool
from tests.kernel.support import (
    Harness,
    get_request_text,
    get_statuses,
    make_tool_calling_model,
    run_script,
)


async def test_text_reply_completes_the_run_and_reports_usage():
    result = (await run_script([Reply("Hello.", usage=Usage(12, 3, cache_read_tokens=4))])).result
    assert result.termination.kind == "completed"
    assert result.unwrap() == "Hello."
    assert result.text == "Hello."
    assert result.usage == Usage(12, 3, cache_read_tokens=4, model_calls=1)
    assert result.messages == (Message.user("Do the task."), Message.assistant("Hello."))
    assert result.revision == 5


async def test_node_without_tools_sends_no_tool_definitions():
    harness = await run_script([call("work"), "Done."])
    assert harness.requests[0].preamble.tools == ()
    assert "Answer without tools" in harness.result.receipts[0].result


async def test_tool_results_are_sent_in_the_next_request():
    tools = [fake_tool("b", "from b"), fake_tool("a", "from a")]
    harness = await run_script([[call("b"), call("a")], call("a", {"x": 1}), "Done."], tools=tools)
    assert [definition.name for definition in harness.requests[0].preamble.tools] == [
        "a",
        "b",
        "read_result",
    ]
    assert [tool_result.text for tool_result in harness.requests[1].messages[-1].results] == [
        "from b",
        "from a",
    ]
    assert [(receipt.tool, receipt.arguments) for receipt in harness.result.receipts] == [
        ("b", {}),
        ("a", {}),
        ("a", {"x": 1}),
    ]
    assert (harness.result.usage.model_calls, harness.result.usage.tool_calls) == (3, 3)
    assert all(harness.get_extension_flags())


async def test_tools_receive_deps_and_a_workflow_copy_and_emit_artifacts():
    @dataclass
    class Deps:
        rate: int

    @tool
    async def price(amount: int, ctx: ToolContext[Deps]) -> int:
        ctx.workflow.artifacts["plan"].append("tampered")
        ctx.emit("quote", {"on": date(2027, 1, 4), "for": ctx.workflow.id})
        return amount * ctx.deps.rate

    workflow = Workflow("w1", "quote", 7, {"plan": ["a"]})
    script = [call("price", {"amount": 2}), "Done."]
    result = (await run_script(script, tools=[price], deps=Deps(21), workflow=workflow)).result
    assert result.receipts[0].result == "42"
    assert [
        (artifact.name, artifact.content, artifact.call_id) for artifact in result.artifacts
    ] == [("quote", {"on": "2027-01-04", "for": "w1"}, "call_1")]
    assert workflow.artifacts == {"plan": ["a"]}


async def test_turn_limit_preserves_partial_results():
    harness = Harness(make_tool_calling_model(), tools=[fake_tool("work")], budget=Budget(turns=3))
    result = await harness.run()
    detail = result.termination.detail
    assert (result.termination.kind, detail.limit, detail.used) == ("max_turns", 3, 3)
    assert (result.output, get_statuses(result)) == (None, ["ok"] * 3)
    with pytest.raises(IncompleteError, match=r"max_turns: .*Budget\(turns=\)"):
        result.unwrap()


@pytest.mark.parametrize(("budget", "expected_turns"), [(None, 100), (Budget(turns=None), 131)])
async def test_only_the_turn_limit_has_a_default(budget, expected_turns):
    script = [*(call("work", {"n": index}) for index in range(130)), "Done."]
    harness = Harness(script, tools=[fake_tool("work")], budget=budget)
    await harness.run()
    assert len(harness.requests) == expected_turns
    assert "<notice>" not in get_request_text(harness.requests[-1])


async def test_answer_on_the_last_turn_completes_the_run():
    harness = await run_script(
        [call("work"), "Done."], tools=[fake_tool("work")], budget=Budget(turns=2)
    )
    assert harness.result.output == "Done."


async def test_prompt_and_context_accept_iterators():
    harness = await run_script(
        ["Done."], prompt=iter(["Go."]), context=(text for text in ["A file."])
    )
    assert get_request_text(harness.requests[0]) == "A file.Go."


async def test_concurrent_runs_on_one_loop_are_isolated():
    loop = AgentLoop(ScriptedProvider(lambda request: Reply(request.messages[0].text, delay=1)))
    spec, results = NodeSpec("echo"), {}

    async def run_echo(index):
        results[index] = await loop.run_node(NodeInput(spec, str(index)))

    async with anyio.create_task_group() as task_group:
        for index in range(100):
            task_group.start_soon(run_echo, index)
    assert all(
        result.output == str(index) and result.usage.model_calls == 1
        for index, result in results.items()
    )
    assert len({result.run_id for result in results.values()}) == 100


async def test_scripted_provider_raises_on_too_few_or_too_many_steps():
    with pytest.raises(ScriptError):
        await Harness([""]).run()
    with pytest.raises(AssertionError, match="1 scripted"), ScriptedProvider(["a", "b"]) as model:
        await AgentLoop(model).run_node(NodeInput(NodeSpec("n"), "Hi."))
