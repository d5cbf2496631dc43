"""Message history: ordering, sanitization and normalization."""

from agentloop import Media, Message
from agentloop.messages import Reasoning, Text, ToolCall, ToolResult
from agentloop.testing import Reply, call, fake_tool
from tests.kernel.support import run_script


async def test_context_is_sent_after_the_history_and_excluded_from_result_messages():
    history = [Message.user("Before."), Message.assistant("Yes.")]
    harness = await run_script(
        ["Done."], instructions="Be brief.", history=history, context=["A file.", " "]
    )
    assert harness.requests[0].preamble.instructions == "Be brief."
    assert harness.requests[0].messages == (*history, Message.user("A file.", "Do the task."))
    assert harness.result.messages[2] == Message.user("Do the task.")


async def test_lone_surrogates_and_nul_characters_are_sanitized_in_all_inputs():
    work = fake_tool("work", "a\ud800b\0", {"k\udc00": "\ud83d"})
    arguments = r'{"s": "\ud800 \ud83d\ude00 \\ud800 \u0000"}'
    script = [[call("work", arguments), call("work")], Reply(["x\ud83d", "\ude00\ud800"])]
    result = (
        await run_script(script, prompt="p\udfff", instructions="\ud800", tools=[work])
    ).result
    assert result.messages[0].text == "p\ufffd"
    assert work.function.calls[0] == {"s": "\ufffd 😀 \\ud800 \ufffd"}
    assert [receipt.result for receipt in result.receipts] == [
        "a\ufffdb\ufffd",
        '{"k\ufffd": "\ufffd"}',
    ]
    assert result.output == "x😀\ufffd"


async def test_malformed_history_is_normalized():
    calls = (ToolCall("x", "work", '{"a'), ToolCall("x", "", "{}"), ToolCall("y", "work", "{}"))
    results = (ToolResult("x", "work", ""), ToolResult("x", "work", "two"))
    history = [
        Message("tool", (ToolResult("orphan", "work", "lost"),)),
        Message.user("Before\0.", Media("image/png", "AAAA")),
        Message("assistant", (Text(" "), Reasoning("only thought"))),
        Message("assistant", calls),
        Message.user("In between."),
        Message("tool", results),
        Message.assistant("After."),
    ]
    messages = (await run_script(["Done."], history=history)).requests[0].messages
    assert [message.role for message in messages] == [
        "user",
        "assistant",
        "tool",
        "user",
        "assistant",
        "user",
    ]
    assert [(tool_result.text[:11], tool_result.status) for tool_result in messages[2].results] == [
        ("(no output)", "ok"),
        ("two", "ok"),
        ("This call h", "unknown"),
    ]


async def test_call_ids_are_unique_across_the_run_and_its_history():
    tools = [fake_tool("work")]
    script = [[*(call("work", {"n": n}, id="call_2") for n in (1, 2)), call("work")], "Done."]
    first_result = (await run_script(script, tools=tools)).result
    second_result = (await run_script(script, tools=tools, history=first_result.messages)).result
    call_ids = [receipt.call_id for receipt in (*first_result.receipts, *second_result.receipts)]
    assert (call_ids[0], len(set(call_ids))) == ("call_2", 6)
